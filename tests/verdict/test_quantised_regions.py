"""Undumped quantisers in a row: each one's flips make the next one's, up to a ceiling."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import tracediff

LAYERS, WIDTH = 12, 256
LAYER = """
    q{n}, s{n}, z{n} = DynamicQuantizeLinear(h{n})
    d{n} = DequantizeLinear(q{n}, s{n}, z{n})
    m{n} = MatMul(d{n}, w)
    h{next} = MatMul(w, m{n})
"""
CHAIN = "h0 = Tanh(x)" + "".join(LAYER.format(n=n, next=n + 1) for n in range(LAYERS))
FLAT = f"{CHAIN} y = Identity(h{LAYERS})"
BRANCH = f"""
    always = Constant<value = bool {{1}}>()
    y = If(always) <
        then_branch = taken () => (float[{WIDTH}, {WIDTH}] h{LAYERS}) {{ {CHAIN} }},
        else_branch = other () => (float[{WIDTH}, {WIDTH}] same) {{ same = Identity(x) }}
    >
"""


@pytest.mark.parametrize("nodes", [FLAT, BRANCH], ids=["main graph", "branch"])
def test_rounding_at_the_ceiling_passes_and_a_fault_does_not(nodes):
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 21]>
        chain (float[{WIDTH}, {WIDTH}] x) => (float[{WIDTH}, {WIDTH}] y) {{ {nodes} }}"""
    )
    rotation = np.linalg.qr(random.normal(size=(WIDTH, WIDTH)))[0].astype(np.float32)
    model.graph.initializer.append(numpy_helper.from_array(rotation, "w"))
    x = random.normal(size=(WIDTH, WIDTH)).astype(np.float32)
    trace = tracediff.record(model, {"x": x})
    # As if the backend's Tanh rounded otherwise.
    nudged = x * (1 + 2.0**-21 * random.choice([-1, 1], x.shape)).astype(np.float32)
    y = tracediff.record(model, {"x": nudged})["y"]

    report = tracediff.compare(trace, {"y": y})
    assert report.drift[0].difference.relative > 0.01
    assert report.passed
    assert tracediff.compare(trace, {"y": y * np.float32(1.04)}).exit_status == 1

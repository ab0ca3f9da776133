"""What the reference assumes of onnx, and that it leaves onnx as it was."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import tracediff
from tests.support.models import make_model, node
from tracediff.reference.onnx_internals import from_its_own_module, from_the_registry
from tracediff.reference.registry import find_kernel


def test_it_finds_the_class_that_the_registry_would():
    found = 0
    for schema in onnx.defs.get_all_schemas_with_history():
        for opset in schema.since_version, onnx.defs.onnx_opset_version():
            is_ours = find_kernel("", schema.name, opset)
            if not is_ours and (quick := from_its_own_module(schema.name, opset)):
                # The registry leaves out ReduceMin_11, a subclass that adds nothing.
                usual = from_the_registry("", schema.name, opset)
                assert quick._run.__code__ == usual._run.__code__, schema.name
                found += 1
    assert found > 300


def test_no_other_file_imports_onnx_reference():
    sources = Path(tracediff.__file__).parent.rglob("*.py")
    users = [
        p.name for p in sources if re.search(rb"(from|import) onnx\.reference", p.read_bytes())
    ]
    assert users == ["onnx_internals.py"]


def test_an_omitted_output_does_not_become_an_omitted_input():
    feeds = {"x": np.float32([[-3, 3]]), "scale": np.float32([1, 1]), "top": np.array(0.5, "f4")}
    nodes = [
        node("LayerNormalization", ["x", "scale"], ["n", "", "inverse"]),
        node("Clip", ["n", "", "top"], ["y"]),
    ]
    with tracediff.record(make_model(nodes, feeds, ["y"]), feeds) as trace:
        np.testing.assert_allclose(trace["y"], [[-1, 0.5]], rtol=1e-5)


PRELUDE = """
import sys
import numpy, onnx, onnx.reference, tracediff

model = onnx.parser.parse_model('''
    <ir_version: 9, opset_import: ["" : 20]>
    g (float[1] x) => (float[1] y) { a = Neg(x)  b = Cos(a)  c = Relu(b)  y = Acos(c) }
''')
feeds = {"x": numpy.ones(1, "f")}

def state():
    modules = {name: module for name, module in sys.modules.items() if name.split(".")[0] == "onnx"}
    names = {name: dict(vars(module)) for name, module in modules.items()}
    classes = {v: dict(vars(v)) for n in names.values() for v in n.values() if isinstance(v, type)}
    identities = {o: {k: id(v) for k, v in held.items()} for o, held in (names | classes).items()}
    schemas = len(onnx.defs.get_all_schemas_with_history())
    return identities, schemas, model.SerializeToString(), numpy.geterr()
"""
AFTERWARDS = """
import onnx.reference.ops as ops
assert ops.op_conv.Conv is ops.load_op("", "Conv", 20)
assert abs(onnx.reference.ReferenceEvaluator(model).run(None, feeds)[0] - 1) < 1e-6
"""


@pytest.mark.parametrize("before", ["", AFTERWARDS], ids=["unused", "used"])
def test_onnx_is_left_as_it_was(before):
    """Where it was unused, this also shows that the registry was never imported."""
    use = """
before = state()
trace = tracediff.record(model, feeds)
assert not tracediff.compare(trace, {name: trace[name] + 1 for name in "abcy"}).passed
assert state() == before
"""
    subprocess.run([sys.executable, "-c", PRELUDE + before + use + AFTERWARDS], check=True)


def test_an_opset_that_onnx_does_not_know_is_refused():
    feeds, newest = {"x": np.float32([1])}, onnx.defs.onnx_opset_version()
    model = make_model([node("Relu", ["x"], ["y"])], feeds, opset=newest + 1)
    with pytest.raises(tracediff.TracediffError, match=f"up to {newest}. Upgrade onnx"):
        tracediff.record(model, feeds)

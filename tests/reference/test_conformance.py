"""onnx's node conformance cases, through `record` and back out of the trace."""

import re
import warnings

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import tracediff
from tests.reference.differential import assert_same

# The cases that fail, and why. Each pattern must still match a failure.
EXCEPTIONS = {
    "test_bernoulli.*": "Random: the expected values are one draw of an unseeded generator.",
    "test_logsoftmax_small_log_probability_.*_expanded(_ver18)?": (
        "The case is at fault. It expects the values of the unexpanded operator, which "
        "log(sum(exp(x))) rounds to 0 in any runtime."
    ),
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "The spec allows two readings. The case counts what ceil_mode lets overhang as padding; "
        "onnxruntime and the reference do not."
    ),
    "test_attention_4d_causal_fp16_expanded": (
        "The case is at fault. Its values come from sums in float16, and are further from the "
        "exact result than ours. Two of them differ from ours by just over its tolerance."
    ),
}


def as_value(value):
    if isinstance(value, list):
        return [as_value(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if value is None:
        return None
    array = np.asarray(value)
    return array.astype(object) if array.dtype.kind == "U" else array


def check(case):
    graph = case.model.graph
    for inputs, outputs in case.data_sets:
        feeds = {v.name: as_value(x) for v, x in zip(graph.input, inputs, strict=True)}
        with tracediff.record(case.model, inputs=feeds) as trace:
            for declared, expected in zip(graph.output, as_value(list(outputs)), strict=True):
                # As onnx's own runner does: 1e-3 is finer than bfloat16 itself.
                coarse = declared.type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16
                rtol = max(case.rtol, 2**-6) if coarse else case.rtol
                assert_same(trace[declared.name], expected, rtol, case.atol)


def test_conformance_cases():
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    assert len(cases) > 2000
    failures = {}
    for case in cases:
        try:
            check(case)
        except (AssertionError, tracediff.TracediffError) as error:
            failures[case.name] = str(error)
    for pattern in EXCEPTIONS:
        excepted = [name for name in failures if re.fullmatch(pattern, name)]
        assert excepted, f"{pattern} passes now"
        for name in excepted:
            del failures[name]
    assert not failures, "\n\n".join(f"{name}: {error}" for name, error in failures.items())

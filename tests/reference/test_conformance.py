"""onnx's node conformance cases, through `record` and back out of the trace."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import tracediff
from tests.reference.differential import assert_same, run_reference
from tests.support.backend import run_onnxruntime
from tracediff.reference.direct import DirectKernels
from tracediff.reference.evaluator import Reference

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
# The cases on which onnxruntime departs from the specification, at some version.
DEPARTURES = (
    "test_(attention.*qk_matmul.*causal|averagepool.*dilations_same|dropout.*mask|mvn_zero_variance"
    "|onehot_(negative|out_of_range)|sce_small_loss|logsoftmax_small)"
)
# Random ones, and types or attribute values that an older version does not have.
NOT_COMPARABLE = "test_(bernoulli|training_dropout|cast.*FLOAT8|scatter.*_mean)"
RUN_DIRECTLY = set()


@pytest.fixture(scope="module")
def cases():
    # Older releases compute some expected values with their own faulty evaluator.
    pytest.importorskip("onnx", minversion="1.24")
    with warnings.catch_warnings(action="ignore"):
        return collect_testcases()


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
            check_direct_replays(trace)


def check_direct_replays(trace):
    """A node that runs from its record alone must give what the reference does, bit for bit."""
    direct, reference = DirectKernels(trace), Reference(trace.model)
    for node in filter(direct.knows, trace.nodes):
        inputs = [
            None if not name else trace[name] if name in trace else trace.model.weights[name]
            for name in node.inputs
        ]
        outputs = direct.run(node, inputs) or []
        rights = reference.run_node(node, inputs) if outputs else []
        for value, right in zip(outputs, rights, strict=True):
            assert (value.dtype, value.shape) == (right.dtype, right.shape), node.outputs
            assert value.tobytes() == right.tobytes(), node.outputs
            RUN_DIRECTLY.add(node.op)


def test_conformance_cases(cases):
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
    assert len(RUN_DIRECTLY) > 80


def at_version(model, schema):
    """A model of one node, moved to another version of its operator."""
    moved = onnx.ModelProto.FromString(model.SerializeToString())
    moved.ir_version = 10
    for opset in moved.opset_import:
        opset.version = max(schema.since_version, 7) if opset.domain == "" else opset.version
    attributes = moved.graph.node[0].attribute
    for attribute in [a for a in attributes if a.name not in schema.attributes]:
        attributes.remove(attribute)
    for output in moved.graph.output:
        output.ClearField("type")
    return moved


@pytest.mark.slow
def test_the_cases_agree_with_onnxruntime_at_every_older_version(cases):
    """The cases themselves cover only each operator's latest version."""
    pytest.importorskip("onnxruntime")
    compared = set()
    for case in cases:
        graph, first = case.model.graph, case.model.graph.node[0]
        if len(graph.node) > 1 or first.domain or "expanded" in case.name:
            continue
        if re.match(f"{DEPARTURES}|{NOT_COMPARABLE}", case.name):
            continue
        feeds = {
            v.name: as_value(x) for v, x in zip(graph.input, case.data_sets[0][0], strict=True)
        }
        opsets = range(7, onnx.defs.onnx_opset_version() + 1)
        schemas = (
            onnx.defs.get_schema(first.op_type, n)
            for n in opsets
            if onnx.defs.has(first.op_type, n)
        )
        for version, schema in {schema.since_version: schema for schema in schemas}.items():
            model = at_version(case.model, schema)
            try:
                expected = run_onnxruntime(model, feeds)
            except Exception:  # The case does not fit this version, or onnxruntime lacks it.
                continue
            for name, value in run_reference(model, feeds).items():
                assert_same(value, expected[name], rtol=2e-3)
            compared.add((first.op_type, version))
    assert len(compared) > 400

"""Faults and shortcuts in other operators, sizes and types than those they were first seen in."""

import numpy as np
import pytest
from onnx import ValueInfoProto, helper

import tracediff
from tests.support.models import make_model, node, normal
from tests.verdict import kernels
from tests.verdict.kernels import TYPES, Single, accepting, rounded, truncated
from tests.verdict.test_shortcuts import PADDED, assert_is_fault, assert_is_shortcut, rms
from tracediff.reference.direct import DirectKernels

EPS = {"fp16": 2.0**-10, "bf16": 2.0**-7}


def record(nodes, x, outputs=None, **weights):
    return tracediff.record(make_model(nodes, {"x": x}, outputs, weights), {"x": x})


def causes(trace, dump, **flags):
    return [cause.name for cause in tracediff.compare(trace, dump, "continue", **flags).causes]


def accepted(trace, dump):
    """The words that are offered, which must make the run pass."""
    report = tracediff.compare(trace, dump)
    assert tracediff.compare(trace, dump, **accepting(report)).passed, str(report)
    return report.accept


@pytest.mark.parametrize("kind", EPS)
@pytest.mark.parametrize("op", ["Sigmoid", "MatMul"])
def test_one_narrow_channel_that_is_a_little_off_is_found(kind, op):
    x, weight = (normal(*shape).astype(TYPES[kind]) for shape in ((8, 20, 96), (96, 40)))
    single = Single(op, x, *[weight] * (op == "MatMul"))
    actual = single.right.astype(np.float32)
    actual[:, 3] += 2.5 * EPS[kind] * rms(actual)
    assert_is_fault(single, actual)


@pytest.mark.parametrize(("op", "shape"), [("Softmax", (2, 3000)), ("Sinh", (40, 96))])
def test_a_few_large_elements_do_not_excuse_a_narrow_factor(op, shape):
    single = Single(op, normal(*shape, scale=2).astype(TYPES["bf16"]))
    assert single.status(single.right.astype(np.float32) * (1 + 3 * EPS["bf16"])) == 1


def test_an_input_may_be_rounded_across_a_pole():
    x = normal(40, 96, scale=2)
    assert (
        Single("Tan", x).status(rounded(np.tan(rounded(x, "bf16")), "bf16"), precision="bf16") == 0
    )


@pytest.mark.parametrize("op", ["Tanh", "AveragePool", "MatMul"])
def test_a_slip_in_fp16_is_not_taken_for_a_coarser_type_or_for_its_sums(op):
    x, weight = normal(1, 8, 14, 256).astype("f2"), normal(256, 24, seed=1).astype("f2")
    window = {"kernel_shape": [3, 3]} if op == "AveragePool" else {}
    single = Single(op, x, *[weight] * (op == "MatMul"), **window)
    right, size = single.right.astype(np.float32), 3 * EPS["fp16"]
    assert_is_fault(single, right * (1 + size))
    assert_is_fault(single, right + size * rms(right))
    noisy = right + normal(*right.shape, scale=size * rms(right))
    assert "--precision" not in single.report(noisy).accept


def test_sums_in_fp16_of_mixed_signs_excuse_no_factor():
    product = Single(
        "MatMul", normal(32, 4096).astype("f2"), normal(4096, 128, seed=1).astype("f2")
    )
    assert product.status(product.right.astype(np.float32) * 1.008, allow="fp16-sums") == 1


@pytest.mark.parametrize(("size", "scale"), [(6, 1), (60, 1), (256, 10)])
def test_a_fitted_function_on_few_or_scattered_inputs(size, scale):
    x = normal(size, scale=scale)
    single = Single("Exp", x)
    actual = single.right * (1 + 1e-4 * np.cos(2 * np.pi * x / np.log(2)))
    assert_is_shortcut(single, actual, "--allow", "fitted-functions")


def test_strassen_with_an_outlier_channel_that_the_weights_make_up_for():
    a, b = normal(64, 128), normal(128, 96, seed=1)
    a[:, 7], b[7] = a[:, 7] * 1000, b[7] / 1000
    assert_is_shortcut(Single("MatMul", a, b), kernels.strassen(a, b), "--allow", "strassen")


def test_weights_that_are_cut_to_fp16_or_only_looked_up():
    x, weight = normal(12, 64), normal(64, 64, seed=1)
    product = Single("MatMul", x, weight)
    assert_is_shortcut(product, x @ truncated(weight, 10), "--allow", "fp16-weights")
    nodes = [node("Gather", ["w", "x"], ["rows"]), node("MatMul", ["rows", "w"], ["y"])]
    half = rounded(weight, "fp16")
    dump = {"rows": half[:9], "y": half[:9] @ half}
    assert accepted(record(nodes, np.arange(9), w=weight), dump) == ["--allow", "fp16-weights"]


def test_all_the_shortcuts_of_a_run_are_offered_at_once():
    x, weight = np.maximum(normal(1, 32, 18, 18), 0), normal(32, 32, 3, 3, seed=1, scale=0.2)
    trace = record(
        [node("Conv", ["x", "w"], ["c"], **PADDED), node("Tanh", ["c"], ["y"])], x, w=weight
    )
    for stored, first in (weight, []), (rounded(weight, "fp16"), ["fp16-weights"]):
        c = kernels.winograd(x, stored, kernels.INTEGER_POINTS)
        dump = {"c": c, "y": kernels.pade_tanh(c).astype(np.float32)}
        assert accepted(trace, dump)[1::2] == [*first, "winograd", "fitted-functions"]


def test_a_region_is_offered_no_precision_that_a_replay_does_not_show():
    x, weight = normal(12, 64), normal(64, 96, seed=1, scale=0.1)
    trace = record([node("MatMul", ["x", "w"], ["m"]), node("Tanh", ["m"], ["y"])], x, w=weight)
    assert tracediff.compare(trace, {"y": trace["y"] + normal(12, 96, scale=2e-4)}).accept == []
    narrow = np.tanh(rounded(x, "fp16") @ rounded(weight, "fp16"))
    assert accepted(trace, {"y": narrow}) == ["--precision", "tf32"]


def test_a_written_out_normalisation_in_one_wrong_kernel_is_blamed_as_one():
    nodes = [
        node("Mul", ["x", "x"], ["squares"]),
        node("ReduceMean", ["squares", "axes"], ["mean"]),
    ]
    nodes += [node("Add", ["mean", "epsilon"], ["sum"]), node("Sqrt", ["sum"], ["root"])]
    nodes.append(node("Div", ["x", "root"], ["y"]))
    x = normal(12, 64, scale=0.03)
    trace = record(nodes, x, axes=np.int64([-1]), epsilon=np.float32(1e-5))
    fused = dict(trace) | {"y": x / np.sqrt(trace["mean"] + np.float32(1e-6))}
    (cause,) = tracediff.compare(trace, fused).causes
    assert len(cause.region) == 4 and "1e-06" in cause.explanation
    noisy = dict(trace) | {"y": trace["y"] + normal(12, 64, seed=1, scale=1e-3)}
    assert tracediff.compare(trace, noisy).causes[0].region == ()


def test_an_overwritten_buffer_is_followed_through_views_and_undumped_writers():
    nodes = [node("Sin", ["x"], ["a"]), node("Flatten", ["a"], ["view"], axis=0)]
    nodes += [node("Relu", ["a"], ["r"]), node("Exp", ["view"], ["e"]), node("Tanh", ["r"], ["t"])]
    trace = record(nodes, normal(4, 16), ["e", "t"])
    dump = dict(trace) | {"e": np.exp(trace["r"]).reshape(1, -1)}
    assert causes(trace, dump) == ["r"]
    assert causes(trace, {name: dump[name] for name in "aet"}) == ["r"]
    assert causes(trace, dump, op_types="Exp") == ["e"]


def test_a_graph_output_must_not_be_written_over():
    trace = record(
        [node("Sin", ["x"], ["a"]), node("Neg", ["a"], ["y"])], normal(4, 16), ["a", "y"]
    )
    assert causes(trace, {"a": trace["y"], "y": trace["y"]}, allow_partial=True) == ["y"]


def test_bf16_values_that_are_whole_by_rounding_are_no_sizes():
    x = np.random.default_rng(0).uniform(0.9, 1.1, 500).astype(TYPES["bf16"])
    nodes = [node("Add", ["x", "k"], ["t"]), node("Sub", ["t", "k"], ["y"])]
    assert causes(record(nodes, x, k=np.asarray(40, x.dtype)), {"y": x}) == []


@pytest.mark.parametrize("level", [0, 4])
def test_packed_weights_on_a_massive_activation(level):
    pytest.importorskip("onnxruntime")
    x, random = normal(5, 256), np.random.default_rng(0)
    x[0, 7] = 2e4
    codes = random.integers(0, 256, (512, 8, 16), np.uint8)
    scales = random.uniform(0.01, 0.1, 512 * 8).astype(np.float32)
    settings = {"K": 256, "N": 512, "block_size": 32, "accuracy_level": level}
    nodes = [node("MatMulNBits", ["x", "b", "s"], ["y"], domain="com.microsoft", **settings)]
    model = make_model(nodes, {"x": x}, None, {"b": codes, "s": scales}, domains=["com.microsoft"])
    assert tracediff.compare(model, runtime="onnxruntime", inputs={"x": x}).passed


def test_a_region_that_passes_through_dumped_nodes_is_replayed_once(monkeypatch):
    nodes = []
    for at in range(12):
        nodes.append(node("Sin", [f"t{at}" if at else "x"], [f"s{at}"]))
        nodes.append(node("Split", [f"s{at}"], [f"cache{at}", f"h{at}"], num_outputs=2))
        nodes.append(node("Concat", [f"h{at}", f"h{at}"], [f"t{at + 1}"], axis=0))
    trace = record(nodes, normal(64), [f"cache{at}" for at in range(12)])
    ops, run = [], DirectKernels.run  # Every replay of a node asks it first.
    monkeypatch.setattr(DirectKernels, "run", lambda *a: ops.append(a[1].op) or run(*a))
    dump = {name: rounded(trace[name], "fp16") + np.float32(2e-4) for name in trace.outputs}
    assert tracediff.compare(trace, dump, precision="fp16").passed
    assert 12 < ops.count("Sin") < 60


def test_a_wrong_sequence_under_a_narrow_precision_is_a_cause():
    nodes = [node("SplitToSequence", ["x", "sizes"], ["parts"])]
    x, result = helper.make_tensor_value_info("part", 1, None), ValueInfoProto(name="result")
    body = helper.make_graph([node("Tanh", ["part"], ["result"])], "body", [x], [result])
    nodes.append(node("SequenceMap", ["parts"], ["y"], body=body))
    trace = record(nodes, normal(8), sizes=np.int64([3, 5]))
    assert causes(trace, {"y": [2 * part for part in trace["y"]]}, precision="fp16") == ["y"]


def test_a_tiny_recurrent_state_is_still_judged():
    x, weights = normal(5, 2, 8, scale=1e-6), (normal(1, 64, 8), normal(1, 64, 16, scale=0.1))
    lstm = Single("LSTM", x, *weights, hidden_size=16)
    assert [lstm.status(actual) for actual in (lstm.right + 1e-7, lstm.right * 0)] == [0, 1]


def test_activations_quantised_inside_a_region():
    x, weight, bias = normal(24, 256), normal(256, 64, seed=1), normal(64, seed=2)
    nodes = [node("Tanh", ["x"], ["a"]), node("MatMul", ["a", "w"], ["m"])]
    trace = record([*nodes, node("Add", ["m", "b"], ["y"])], x, w=weight, b=bias)
    dump = {"y": kernels.in_int8(np.tanh(x), 32) @ weight + bias}
    assert accepted(trace, dump) == ["--allow", "int8-activations"]


@pytest.mark.parametrize("rows", [32, 256])
def test_a_wrong_row_does_not_hide_among_more_right_ones(rows):
    a, b = (np.abs(normal(*shape)).astype("f2") for shape in ((rows, 64), (64, 256)))
    product = Single("MatMul", a, b)
    actual = product.right.astype(np.float32)
    actual[5] *= 1 + 1.5 * EPS["fp16"]
    assert product.status(actual) == 1

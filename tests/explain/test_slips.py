"""Everyday slips, and the hypothesis that each gets."""

import json

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tracediff
from tests.explain.planting import Operator, floats, ints, only_cause
from tests.support.backend import run_backend, write_dump
from tests.support.cli import tracediff_command
from tests.support.models import make_model, node, normal, small_cnn

IMAGE, MATRIX = normal(1, 4, 9, 8), normal(6, 10)
KERNEL, BIAS = normal(4, 4, 3, 3, seed=1), normal(4, seed=2)
WEIGHT = normal(10, 7, seed=1)
OR = "; or, alike on these inputs, "


@pytest.mark.parametrize(
    ("read", "how"),
    [
        (KERNEL[..., ::-1, ::-1], "flipped along its spatial axes"),
        (KERNEL[..., ::-1], "flipped along axis 3"),
        (KERNEL.swapaxes(2, 3), "transposed in its last two axes"),
        (KERNEL.swapaxes(0, 1), "transposed in its first two axes"),
        (
            KERNEL.transpose(0, 2, 3, 1).reshape(KERNEL.shape),
            "transposed in memory to the axis order [0,2,3,1]",
        ),
    ],
)
def test_a_kernel_is_read_in_another_order(read, how):
    conv = Operator("Conv", IMAGE, KERNEL, BIAS)
    assert conv.hypothesis(conv.like(inputs=[IMAGE, read, BIAS])) == f"weight W is read {how}"


@pytest.mark.parametrize("read", [WEIGHT.T.reshape(10, 7), WEIGHT.reshape(7, 10).T])
def test_a_weight_is_transposed_in_memory(read):
    product = Operator("MatMul", MATRIX, WEIGHT)
    assert product.hypothesis(lambda y, x, w: x @ read) == "weight B is read transposed in memory"


def test_hypotheses_that_cannot_be_told_apart_are_both_stated():
    gemm = Operator("Gemm", MATRIX, normal(10, 10, seed=1), transB=1)
    assert gemm.hypothesis(lambda y, x, w: x @ w) == (
        f"attribute transB ignored: behaves as transB=0{OR}weight B is read transposed"
    )


def test_operands_are_swapped():
    other = normal(6, 10, seed=1)
    assert Operator("Div", MATRIX, other).hypothesis(lambda y, a, b: b / a) == "operands swapped"
    assert Operator("Sub", MATRIX, other[0]).hypothesis(lambda y, a, b: b - a) == (
        f"operands swapped{OR}the output is off by a constant factor of -1"
    )


def test_a_bias_is_left_out():
    conv = Operator("Conv", IMAGE, KERNEL, BIAS)
    assert conv.hypothesis(conv.like(inputs=[IMAGE, KERNEL])) == "the bias (input B) is left out"
    add = Operator("Add", MATRIX, normal(10, seed=1))
    assert add.hypothesis(lambda y, x, bias: x).startswith("the bias is left out")


def test_an_optional_input_in_the_middle_is_left_out():
    clip = Operator("Clip", MATRIX, np.float32(-0.5), np.float32(0.5))
    assert clip.hypothesis(lambda y, x, low, high: np.minimum(x, high)) == "input min is left out"


@pytest.mark.parametrize(
    ("right", "wrong"), [(1e-12, 2.5e-5), (1e-5, 1e-3), (1e-5, 0), (1e-5, 1e-6)]
)
def test_a_wrong_epsilon_is_fitted(right, wrong):
    x = normal(8, 32, scale=0.05)
    norm = Operator("LayerNormalization", x, *normal(2, 32, seed=1), epsilon=right)
    explanation = norm.hypothesis(norm.like(epsilon=float(wrong)))
    assert explanation == f"behaves as epsilon={wrong:g}, not {right:g}"


@pytest.mark.parametrize("dumped", [("shifted", "y", "variance"), ("y",)])
def test_the_epsilon_of_a_decomposed_normalisation_is_fitted(dumped):
    feeds = {"x": normal(8, 32, scale=0.05)}
    nodes = [
        node("Mul", ["x", "x"], ["squares"]),
        node("ReduceMean", ["squares"], ["variance"], axes=[1]),
        node("Add", ["variance", "epsilon"], ["shifted"], name="shift"),
        node("Sqrt", ["shifted"], ["root"]),
        node("Div", ["x", "root"], ["y"]),
    ]
    model = make_model(nodes, feeds, weights={"epsilon": np.float32(1e-12)}, opset=17)
    tensors = run_backend(model, feeds, {"shifted": lambda y, v, _: v + np.float32(1e-5)})
    cause = only_cause(model, feeds, {name: tensors[name] for name in dumped}, dumped[0])
    place = "" if "shifted" in dumped else "in shift (Add): "
    assert cause.explanation.startswith(f"{place}behaves as if its epsilon were 1e-05, not 1e-12")


@pytest.mark.parametrize(
    ("operator", "changes", "expected"),
    [
        (Operator("LeakyRelu", MATRIX, alpha=0.1), {"alpha": 0.25}, "alpha=0.25, not 0.1"),
        (Operator("HardSigmoid", MATRIX * 3), {"beta": 0.4}, "beta=0.4, not 0.5"),
        (Operator("Softmax", normal(3, 4, 5)), {"axis": 1}, "axis=1"),
        (Operator("Softmax", normal(3, 4, 5), axis=0), {"axis": 1}, "axis=1"),
        (Operator("Concat", MATRIX, MATRIX + 1, axis=0), {"axis": 1}, "axis=1"),
        (Operator("ReduceMax", normal(3, 4, 5), ints(1)), {"keepdims": 0}, "keepdims=0"),
        (Operator("CumSum", MATRIX, np.int64(0)), {"exclusive": 1}, "exclusive=1"),
        (Operator("Pad", MATRIX, ints(1, 2, 1, 2)), {"mode": "edge"}, "mode=edge"),
        (Operator("Conv", IMAGE, KERNEL, pads=[1] * 4), {"pads": [0, 0, 2, 2]}, "pads=[0,0,2,2]"),
        (Operator("Conv", IMAGE, KERNEL, strides=[1, 2]), {"strides": [2, 1]}, "strides=[2,1]"),
        (Operator("Transpose", normal(4, 4, 4), perm=[1, 2, 0]), {"perm": [2, 0, 1]}, "[2,0,1]"),
        (
            Operator("Resize", IMAGE, floats(), floats(1, 1, 2, 2), mode="linear", opset=11),
            {"coordinate_transformation_mode": "align_corners"},
            "coordinate_transformation_mode=align_corners",
        ),
        (Operator("HardSigmoid", MATRIX), {"op": "Sigmoid"}, "Sigmoid"),
        (Operator("ReduceMean", MATRIX, ints(1)), {"op": "ReduceSum"}, "ReduceSum"),
        (Operator("Round", MATRIX * 9), {"op": "Floor"}, "Floor"),
        (Operator("MaxPool", IMAGE, kernel_shape=[2, 2]), {"op": "AveragePool"}, "AveragePool"),
        (Operator("Less", np.arange(40) % 5, ints(2)), {"op": "LessOrEqual"}, "LessOrEqual"),
        (Operator("Pow", MATRIX, floats(3)), {"inputs": [MATRIX, floats(2)]}, "were 2, not 3"),
        (
            Operator("Pad", MATRIX, ints(1, 2, 1, 2), np.float32(2)),
            {"inputs": [MATRIX, ints(1, 2, 1, 2), np.float32(-7.5)]},
            "input constant_value were -7.5, not 2",
        ),
    ],
    ids=lambda value: value.op if isinstance(value, Operator) else "",
)
def test_the_node_behaves_as_another(operator, changes, expected):
    first = operator.hypothesis(operator.like(**changes)).split(OR)[0]
    assert "behaves as" in first
    assert first.endswith(expected)


def test_softmax_11_takes_one_other_axis():
    softmax = Operator("Softmax", normal(3, 4, 5), opset=11, axis=2)
    explanation = softmax.hypothesis(softmax.like(opset=13, axis=1))
    assert explanation == "behaves as axis=1 does in opset 13"


def test_erf_is_computed_by_its_tanh_form():
    def tanh_form(y, x):
        z = x * np.sqrt(2)
        return np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3)).astype(np.float32)

    assert Operator("Erf", MATRIX).hypothesis(tanh_form) == "behaves as the tanh form of erf"


def test_the_variance_is_unbiased():
    def unbiased(y, x, scale):
        return (x - x.mean(1)[:, None]) / np.sqrt(x.var(1, ddof=1)[:, None] + 1e-5) * scale

    norm = Operator("LayerNormalization", MATRIX, normal(10, seed=1))
    assert norm.hypothesis(unbiased).startswith("the variance is divided by n - 1")


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (lambda y, *_: y.transpose(0, 2, 3, 1), "axis order: transposed by [0,2,3,1]"),
        (
            lambda y, *_: y.transpose(0, 2, 3, 1).reshape(y.shape),
            "axis order: transposed by [0,2,3,1], under the shape [1,4,7,6]",
        ),
        (
            lambda y, *_: y.reshape(1, 7, 6, 4).transpose(0, 3, 1, 2),
            "its memory is read as if transposed by [0,2,3,1]",
        ),
        (lambda y, *_: y[:, ::-1], "the output is reversed along axis 1"),
        (lambda y, *_: y * np.float32(0.125), "constant factor of 0.125"),
        (lambda y, *_: y * np.float32(1.001), "constant factor of 1.001"),
        (lambda y, *_: y - np.float32(0.03), "constant offset of -0.03"),
        (lambda y, *_: y * np.float32(1e-9), "constant factor of 1e-09"),
        (lambda y, *_: y * 0, "the output is all zeros"),
    ],
)
def test_the_output_is_changed_as_a_whole(fault, expected):
    # Another node's output, so that no convention of the dump accounts for the change.
    feeds = {"x": IMAGE}
    nodes = [node("Neg", ["x"], ["a"]), node("Conv", ["a", "w"], ["y"])]
    model = make_model(nodes, feeds, weights={"w": KERNEL})
    cause = only_cause(model, feeds, run_backend(model, feeds, {"y": fault}), "y")
    assert cause.is_reproduced
    assert cause.explanation.endswith(expected)


def through(dtype):
    return lambda values: values.astype(dtype).astype(np.float32)


def cut_to_tf32(values):
    return (values.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)


@pytest.mark.parametrize(
    ("operands", "result", "expected"),
    [
        (np.copy, through(np.float16), "the result is rounded to fp16"),
        (np.copy, through(bfloat16), "the result is rounded to bf16"),
        (through(bfloat16), np.copy, "the operands are rounded to bf16"),
        (
            through(np.float16),
            through(np.float16),
            "the operands and the result are rounded to fp16",
        ),
        (cut_to_tf32, np.copy, "the operands are truncated to TF32"),
    ],
)
def test_one_operator_works_in_lower_precision(operands, result, expected):
    product = Operator("MatMul", normal(32, 64), normal(64, 48, seed=1))
    explanation = product.hypothesis(lambda y, x, w: result(operands(x) @ operands(w)))
    assert explanation == f"lower precision: {expected}"


def test_a_buffer_holds_an_earlier_tensor():
    model, feeds = small_cnn()
    stale = run_backend(model, feeds)["pool_out"]
    tensors = run_backend(model, feeds, {"tanh_out": lambda *_: stale})
    cause = only_cause(model, feeds, tensors, "tanh_out")
    assert cause.explanation == "the output holds the contents of another tensor, pool_out"


def test_a_buffer_was_reused_before_it_was_dumped():
    model, feeds = small_cnn()
    tensors = run_backend(model, feeds)
    tensors["conv2_out"] = tensors["tanh_out"]
    cause = only_cause(model, feeds, tensors, "conv2_out")
    assert cause.explanation == "the output holds the contents of another tensor, tanh_out"


def test_a_node_is_skipped():
    explanation = Operator("Tanh", MATRIX).hypothesis(lambda y, x: x)
    assert explanation == "the output holds the node's own input, unchanged"


def test_a_fault_is_explained_in_an_fp16_model():
    pool = Operator("AveragePool", IMAGE.astype(np.float16), kernel_shape=[3, 3], pads=[1] * 4)
    assert pool.hypothesis(pool.like(count_include_pad=1)) == "behaves as count_include_pad=1"


def test_each_cause_gets_its_own_explanation_on_the_command_line(tmp_path):
    model, feeds = small_cnn()
    tracediff.record(model, feeds, "cnn.h5")
    faults = {
        "conv1_out": lambda y, x, w, b: y - b[:, None, None],
        "conv2_out": lambda y, *_: y * 2,
    }
    write_dump(tmp_path / "dump", run_backend(model, feeds, faults))
    result = tracediff_command("compare", "cnn.h5", "dump", "-f", "continue", "--json", "r.json")
    assert result.returncode == 1
    assert "the bias (input B) is left out" in result.stdout
    tensors = json.loads((tmp_path / "r.json").read_text())["tensors"]
    assert {t["name"]: t["explanation"] for t in tensors if t["verdict"] == "cause"} == {
        "conv1_out": "the bias (input B) is left out",
        "conv2_out": "the output is off by a constant factor of 2",
    }

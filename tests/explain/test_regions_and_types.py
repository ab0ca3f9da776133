"""Each general method finds its fault alone, in fp16, and under a fused bias and Relu."""

import numpy as np
import pytest

import tracediff
from tests.explain.planting import Operator, floats, ints, only_cause
from tests.support.backend import run_onnxruntime
from tests.support.models import make_model, node, normal

RNG = np.random.default_rng(0)
IMAGE, VECTORS = normal(1, 6, 6, 6), [normal(6, seed=seed) ** 2 + 0.5 for seed in range(4)]


def without(values, where):
    values = values.copy()
    values[where] = 0
    return values


def pitched(weight):
    return np.pad(weight.ravel(), (0, weight.size // 3)).reshape(-1, 4)[:, :3].reshape(weight.shape)


# Each fault takes a function that runs the operator, and the operator's inputs.
FAULTS = {
    "the first 64 of 200 terms are left out": (
        ("Gemm", normal(200, 4), normal(6, 200), {"transA": 1, "transB": 1}),
        lambda run, a, b: run(without(a, np.s_[:64]), b),
    ),
    "terms 7, 15, 23, ... of 96 are left out": (
        ("MatMul", normal(4, 96), normal(96, 12), {}),
        lambda run, a, b: run(without(a, np.s_[:, 7::8]), b),
    ),
    "the last 3 of 19 columns are left out": (
        ("ReduceMean", normal(3, 4, 7, 19), ints(2, 3), {}),
        lambda run, x, axes: run(without(x, np.s_[..., 16:]), axes),
    ),
    "the last 3 of 35 terms are counted twice": (
        ("ReduceL2", normal(9, 35), ints(1), {}),
        lambda run, x, axes: run(np.c_[x, x[:, -3:]], axes),
    ),
    "the last 5 of 21 terms are left out in the denominator": (
        ("LpNormalization", normal(6, 21), {}),
        lambda run, x: x / np.linalg.norm(x[:, :16], axis=1, keepdims=True),
    ),
    "its 13 terms are padded to 16 with zeros": (
        ("Softmax", normal(6, 13), {}),
        lambda run, x: run(np.pad(x, [(0, 0), (0, 3)]))[:, :13],
    ),
    "along axis 2 at 2, 4, 6, ..., 16 in place of 2, 5, 8, ..., 23": (
        ("Slice", normal(3, 4, 30), ints(2), ints(26), ints(2), ints(3), {}),
        lambda run, x, *_: x[..., 2:18:2],
    ),
    "(the index wraps at 32)": (
        ("Gather", normal(90, 8), RNG.integers(0, 90, 12), {}),
        lambda run, x, indices: x[indices % 32],
    ),
    "reshaped to [2,3,20] and transposed by [0,2,1]": (
        ("Flatten", normal(2, 3, 4, 5), {}),
        lambda run, x: run(x.transpose(0, 2, 3, 1)),
    ),
    "input W is read as if its rows of 3 lay 4 elements apart": (
        ("Conv", IMAGE, normal(4, 6, 3, 3), {}),
        lambda run, x, weight: run(x, pitched(weight)),
    ),
    "input X is read along axis 1 at 2, 3 in place of 4, 5": (
        ("Conv", IMAGE, normal(9, 2, 3, 3), {"group": 3}),
        lambda run, x, weight: run(x[:, [0, 1, 2, 3, 2, 3]], weight),
    ),
    "input X is read from the first group's part along axis 1, in every group": (
        ("Conv", IMAGE, normal(9, 2, 3, 3), {"group": 3}),
        lambda run, x, weight: run(x[:, [0, 1] * 3], weight),
    ),
    "inputs scale, B, input_mean, input_var are read at 0, 1 in place of 4, 5": (
        ("BatchNormalization", IMAGE, *VECTORS, {}),
        lambda run, x, *vectors: run(x, *(vector[[0, 1, 2, 3, 0, 1]] for vector in vectors)),
    ),
    "the bias (input B) is multiplied by input Scale": (
        ("LayerNormalization", normal(8, 6), *VECTORS[:2], {}),
        lambda run, x, scale, bias: run(x, scale, bias * scale),
    ),
    "the input is clamped to ±2": (
        ("Softmax", normal(9, 30) * 2, {}),
        lambda run, x: run(x.clip(-2, 2)),
    ),
    "behaves as axes=[0,1]": (
        ("ReduceSum", normal(6, 6, 6), ints(0, 2), {"keepdims": 0}),
        lambda run, x, axes: run(x, ints(0, 1)),
    ),
}


@pytest.mark.parametrize("form", ["alone", "fp16", "fused"])
@pytest.mark.parametrize("expected", FAULTS)
def test_a_fault_is_reproduced_in_each_form(expected, form):
    (op, *inputs, attributes), fault = FAULTS[expected]

    def run(x, *weights):
        model = Operator(op, x, *weights, **attributes).model
        return run_onnxruntime(model, {"input": np.ascontiguousarray(x)})["output"]

    def stored(value):
        return value.astype(np.float16) if form == "fp16" and value.dtype == np.float32 else value

    y = stored(fault(run, *(stored(value).astype(value.dtype) for value in inputs)))
    weights = {f"w{at}": stored(value) for at, value in enumerate(inputs[1:])}
    nodes = [
        node(op, ["x", *weights], ["own" if form == "fused" else "y"], name="main", **attributes)
    ]
    if form == "fused":
        weights["bias"] = 1 + normal(y.shape[-1], seed=9) / 2
        nodes += [node("Add", ["own", "bias"], ["sum"]), node("Relu", ["sum"], ["y"])]
        y = np.maximum(y + weights["bias"], 0)
    feeds = {"x": stored(inputs[0])}
    cause = only_cause(make_model(nodes, feeds, weights=weights, opset=20), feeds, {"y": y}, "y")
    assert cause.is_reproduced
    assert expected in cause.explanation
    assert (f"in main ({op}): " in cause.explanation) == (form == "fused")


def test_a_zero_point_that_is_subtracted_in_8_bits():
    x = RNG.integers(0, 255, (4, 16), np.uint8)
    operator = Operator("DequantizeLinear", x, np.float32(0.1), np.uint8(120))
    said = operator.hypothesis(lambda y, x, scale, zero: (x - zero) * scale)
    assert said == "the zero point is subtracted in uint8, which wraps around"


def test_no_number_is_stated_where_many_would_do():
    sign = Operator("Sign", normal(4, 9).round())
    said = sign.hypothesis(lambda y, x: np.where(x == 0, 1, y))
    assert said == "only inputs of zero are wrong; there, the output is always 1"


def test_an_example_is_not_given_where_the_same_input_is_also_right():
    exp = Operator("Exp", np.tile(floats(0, 1), 4))
    assert "gives" not in (exp.pattern(lambda y, x: np.where(np.arange(8) == 3, 5, y)) or "")


def test_every_node_that_could_be_at_fault_is_named():
    x = normal(7, 3)
    nodes = [
        node("Tanh", ["x"], ["bent"], name="bend"),
        node("Neg", ["bent"], ["y"], name="negate"),
    ]
    report = tracediff.compare(
        make_model(nodes, {"x": x}), {"y": -np.tanh(pitched(x))}, inputs={"x": x}
    )
    assert report.causes[0].explanation == (
        "in negate (Neg): the input is read as if its rows of 3 lay 4 elements apart; "
        "a fault in bend (Tanh) could give the same"
    )

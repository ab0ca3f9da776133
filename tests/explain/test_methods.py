"""The general methods: sums, moves, parts and numbers, each on faults of several operators."""

import tracemalloc

import numpy as np
import pytest
from onnx import TensorProto, helper

import tracediff
from tests.explain.planting import Operator, floats, ints, only_cause
from tests.support.backend import run_backend
from tests.support.models import make_model, node, normal
from tracediff.explain import Explainer
from tracediff.explain.suspect import Suspect

A, B = normal(6, 387), normal(387, 10, seed=1)
IMAGE, KERNEL, BIAS = normal(2, 6, 9, 8), normal(4, 6, 3, 3, seed=1), normal(4, seed=2)
MATRIX, ROWS = normal(6, 10), normal(5, 37)
TIES = np.random.default_rng(0).integers(0, 3, (6, 20)).astype(np.float32)
INDICES = np.random.default_rng(0).integers(-3, 10, (6, 8))
WITH_NAN = np.where(normal(12, 10, seed=3) > 1.6, np.float32("nan"), normal(12, 10))

PRODUCT = Operator("MatMul", A, B)
CONV = Operator("Conv", IMAGE, KERNEL, BIAS, pads=[1] * 4)
GROUPED = Operator("Conv", IMAGE, KERNEL[:, :3], BIAS, group=2)
NORM = Operator("LayerNormalization", ROWS, np.ones(37, np.float32))
GATHER = Operator("GatherElements", MATRIX, INDICES, axis=1)
QUANTISE = Operator(
    "QuantizeLinear", np.arange(-300, 300, dtype="f") * 0.7, np.float32(1), np.int8(0)
)


def whole(low, high, dtype=np.int64, seed=0):
    return np.random.default_rng(seed).integers(low, high, (4, 16)).astype(dtype)


def weighted(where, weight=0):
    weights = np.ones(387, np.float32)
    weights[where] = weight
    return lambda y, a, b: (a * weights) @ b


def conv_of(x=IMAGE, kernel=KERNEL, bias=BIAS, **attributes):
    return lambda *_: CONV.like(inputs=[x, kernel, bias], **attributes)()


def in_part(where, fault):
    def partly(y, *inputs):
        y[where] = fault(y, *inputs)[where]
        return y

    return partly


def standardised(x, mean, variance):
    return (x - mean) / np.sqrt(variance + np.float32(1e-5))


def cases(table):
    ids = [f"{operator.op}: {text}" for operator, _, text in table]
    return pytest.mark.parametrize(("operator", "fault", "expected"), table, ids=ids)


SUMS = [
    (
        PRODUCT,
        lambda y, a, b: a[:, :384] @ b[:384] + a[:, 384:] @ b[:3],
        "for the last 3 of 387 terms, input B is read from its start",
    ),
    (
        Operator("ReduceSum", ROWS, ints(1)),
        lambda y, x, _: y + np.pad(x[1:, :3].sum(1), (0, 1))[:, None],
        "it runs 3 past the end of its 37 terms",
    ),
    (PRODUCT, weighted(np.s_[-3:]), "the last 3 of 387 terms are left out"),
    (PRODUCT, weighted(np.s_[100:141]), "terms 100 to 140 of 387 are left out"),
    (PRODUCT, weighted(128, 2), "term 128 of 387 is counted twice"),
    (PRODUCT, weighted([5, 64, 300]), "3 of 387 terms (5, 64, 300) are left out"),
    (
        PRODUCT,
        in_part(np.s_[:, 8:], weighted(np.s_[-3:])),
        "only the last 2 columns are wrong; there, the last 3 of 387 terms are left out",
    ),
    (
        CONV,
        conv_of(kernel=KERNEL * (np.arange(6) < 4)[:, None, None]),
        "the last 2 of 6 input channels are left out",
    ),
    (
        CONV,
        conv_of(kernel=KERNEL * (np.arange(9) != 4).reshape(3, 3)),
        "kernel tap 4 of 9 is left out",
    ),
    (
        CONV,
        conv_of(np.pad(IMAGE, [(0, 0), (0, 0), (1, 1), (1, 1)], "edge"), pads=None),
        "the padding repeats the edge",
    ),
    (
        Operator("ReduceMean", ROWS, ints(1)),
        lambda y, x, _: x[:, :32].sum(1)[:, None] / 37,
        "the last 5 of 37 terms are left out",
    ),
    (
        Operator("ReduceMax", normal(40, 9), ints(1)),
        lambda y, x, _: x[:, :8].max(1)[:, None],
        "the last of 9 terms is left out",
    ),
    (
        Operator("Softmax", ROWS),
        lambda y, x: y / y[:, :-1].sum(1)[:, None],
        "the last of 37 terms is left out in the denominator",
    ),
    (
        NORM,
        lambda y, x, _: standardised(
            x, x.mean(1)[:, None], np.square(x - x.mean(1)[:, None])[:, :36].sum(1)[:, None] / 37
        ),
        "the last of 37 terms is left out in the variance",
    ),
    (
        Operator("AveragePool", IMAGE[..., :8, :], kernel_shape=[2, 2], strides=[2, 2]),
        lambda y, x: y - x[..., 1::2, 1::2] / 4,
        "the last of 4 kernel taps is left out",
    ),
    (
        Operator("MaxPool", IMAGE - 2, kernel_shape=[3, 3], pads=[1] * 4),
        in_part(
            np.s_[..., np.pad(np.zeros((7, 6), bool), 1, constant_values=True)],
            lambda y, x: y.clip(0),
        ),
        "the padding counts as zeros",
    ),
]
MOVES = [
    (
        Operator("Slice", ROWS, ints(1), ints(30), ints(1), ints(3)),
        lambda y, x, *_: x[:, 1:21:2],
        "the input is read along axis 1 at 1, 3, 5, ..., 19 in place of 1, 4, 7, ..., 28",
    ),
    (
        Operator("Tile", MATRIX, ints(2, 1)),
        lambda y, x, _: x.repeat(2, 0),
        "along axis 0 at 0, 0, 1, 1, 2, 2, 3, 3, ... in place of",
    ),
    (
        Operator("Transpose", MATRIX),
        lambda y, x: np.lib.stride_tricks.as_strided(x, (10, 6), (4, 32)).copy(),
        "the input is read with the strides [1,8], not [1,10]",
    ),
    (
        GATHER,
        lambda y, x, i: x.ravel()[i + 10 * np.arange(6)[:, None]],
        "a negative index are wrong; there, the input is read 10 elements too early",
    ),
    (
        GATHER,
        lambda y, x, i: np.take_along_axis(x, i.clip(0), 1),
        "negative indices are taken as 0",
    ),
    (
        Operator("Hardmax", TIES),
        lambda y, x: np.eye(20, dtype="f")[19 - x[:, ::-1].argmax(1)],
        "a tie goes to the last",
    ),
    (CONV, lambda y, *_: y[[0, 0]], "the last sample is a copy of the right sample 0"),
    (
        Operator("Tanh", MATRIX),
        lambda y, x: np.roll(y, 3),
        "the results are stored 3 elements too late in memory",
    ),
    (Operator("Tanh", MATRIX), lambda y, x: y[:, :-1], "some are missing at the end of axis 1"),
]
PARTS = [
    (
        Operator("Relu", ROWS),
        lambda y, x: np.append(y.flat[:128], x.flat[128:]).reshape(x.shape),
        "elements are wrong; there, the output holds the node's own input",
    ),
    (
        NORM,
        lambda y, x, _: standardised(x, x[0].mean(), x[0].var()),
        "the first row's mean and variance are used for every row",
    ),
    (
        CONV,
        in_part(np.s_[:, 3:], conv_of(bias=None)),
        "only the last channel is wrong; there, the bias (input B) is left out",
    ),
    (
        CONV,
        in_part(1, conv_of(kernel=KERNEL[..., ::-1, ::-1])),
        "only the last sample is wrong (axis 0); there, weight W is read flipped",
    ),
    (
        CONV,
        in_part(np.s_[..., -1], lambda y, *_: y * 0),
        "only the last column is wrong; there, the output is all zeros",
    ),
    (CONV, conv_of(bias=2 * BIAS), "the bias (input B) is multiplied by 2"),
    (CONV, conv_of(bias=np.roll(BIAS, -1)), "the bias (input B) is read one index too late"),
    (
        GROUPED,
        lambda *_: GROUPED.like(inputs=[IMAGE[:, [0, 1, 2] * 2], KERNEL[:, :3], BIAS])(),
        "input X is read along axis 1 at 0, 1, 2 in place of 3, 4, 5",
    ),
    (
        Operator("Add", normal(6, 6), normal(6, 1, seed=1)),
        lambda y, a, b: a + b.T,
        "input B is broadcast as if it lay along axis 1",
    ),
    (
        Operator("DequantizeLinear", whole(-99, 99, np.int8), floats(1, 2, 3, 4), axis=0),
        lambda y, x, s: x * s[0],
        "input x_scale is",
    ),
]
NUMBERS = [
    (
        Operator("Log", np.exp(MATRIX * 5)),
        lambda y, x: np.log(x + 1e-6),
        "1e-06 is added to the input",
    ),
    (Operator("Tanh", MATRIX), lambda y, x: 2 * y + 1, "the right one times 2, plus 1"),
    (
        Operator("Mul", whole(2**16, 2**20), whole(2**16, 2**20, seed=1)),
        lambda y, *_: y.astype(np.int32).astype(np.int64),
        "the result wraps around at 32 bits, as int32 does",
    ),
    (
        Operator("Sub", whole(0, 256, np.uint8), whole(0, 256, np.uint8, 1)),
        lambda y, a, b: np.where(a < b, 0, y),
        "the result saturates at the limits of uint8",
    ),
    (
        Operator("Div", whole(2**30, 2**31), ints(7)),
        lambda y, a, b: (a.astype("f") / np.float32(7)).astype(np.int64),
        "pass through float32",
    ),
    (
        Operator("Div", whole(-99, 99), ints(7)),
        lambda y, a, b: a // b,
        "rounds down, not toward zero",
    ),
    (
        Operator("Greater", whole(0, 256, np.uint8), whole(0, 256, np.uint8, 1)),
        lambda y, a, b: a.view(np.int8) > b.view(np.int8),
        "its uint8 operands are read as int8",
    ),
    (
        QUANTISE,
        lambda y, x, *_: np.trunc(x).clip(-128, 127).astype(np.int8),
        "rounds toward zero, not to nearest",
    ),
    (
        QUANTISE,
        lambda y, x, *_: x.round().astype(int).astype(np.int8),
        "wraps around in int8, where it should saturate",
    ),
    (
        Operator("Exp", MATRIX),
        lambda y, x: (y.view(np.uint32) & ~np.uint32(0xFFF)).view("f"),
        "the result is truncated to 12 bits",
    ),
    (
        Operator("Relu", MATRIX * 9),
        lambda y, x: y.clip(0, 6),
        "the results are clamped to at most 6",
    ),
    (
        Operator("Add", MATRIX, normal(10, seed=1, scale=9)),
        lambda y, a, b: a + b.clip(-5, 5),
        "input B is clamped to ±5",
    ),
    (
        Operator("Mul", MATRIX, np.float32(0.50009)),
        lambda y, a, b: a / 2,
        "its constant were 0.5, not 0.50009",
    ),
    (
        Operator("Softmax", MATRIX * 60),
        lambda y, x: np.exp(x) / np.exp(x).sum(1)[:, None],
        "the maximum is not subtracted",
    ),
]
GEMM = Operator("Gemm", MATRIX, normal(10, 7, seed=1), normal(7, seed=2), alpha=0.5, beta=2.0)
SIBLINGS = [
    (GEMM, lambda y, a, b, c: a @ b + c, "attributes alpha and beta ignored"),
    (GEMM, lambda y, a, b, c: 2 * a @ b + c / 2, "attributes beta and alpha are exchanged"),
    (
        Operator("Gelu", MATRIX, approximate="tanh"),
        lambda y, x: x / 2 * (1 + np.tanh(0.7978846 * (x + 0.44715 * x**3))),
        "in the Mul of Gelu's formula: behaves as if its constant were 0.44715, not 0.044715",
    ),
    (
        Operator("Sum", MATRIX, MATRIX * 2, normal(10)),
        lambda y, a, b, c: a + b,
        "only the first 2 of its 3 inputs are used",
    ),
    (
        Operator("SimplifiedLayerNormalization", ROWS + 1, np.ones(37, np.float32)),
        lambda y, x, _: standardised(x, x.mean(1)[:, None], x.var(1)[:, None]),
        "behaves as LayerNormalization",
    ),
    (
        Operator("Resize", IMAGE, None, floats(1, 1, 1.5, 1.5), mode="linear"),
        lambda *_: Operator(
            "Resize", IMAGE, None, None, ints(2, 6, 13, 12), mode="linear"
        ).like()(),
        "the scales are recomputed from the sizes",
    ),
    (
        Operator("MaxPool", IMAGE, kernel_shape=[2, 2]),
        lambda y, x: y[..., ::2, ::2],
        "the strides default to the kernel's shape",
    ),
    (
        Operator("ReduceMean", MATRIX, ints(1)),
        lambda y, x, _: x,
        "the output holds the node's own input data, unchanged",
    ),
    (
        Operator("Conv", IMAGE, KERNEL, dilations=[2, 2]),
        lambda *_: conv_of(bias=None, pads=None)()[..., :5, :4],
        "attribute dilations ignored, and the result is cut to the right shape",
    ),
]


@cases(SUMS + MOVES + PARTS + NUMBERS + SIBLINGS)
def test_a_fault_is_reproduced(operator, fault, expected):
    with np.errstate(all="ignore"):
        assert expected in operator.hypothesis(fault)


@cases(
    [
        (
            Operator("Exp", MATRIX),
            lambda y, x: y * (1 + np.sin(40 * x) / 4096),
            "the function is good to about 12 bits",
        ),
        (
            Operator("Sign", floats(-2, 0, 3)),
            lambda y, x: np.where(x == 0, 1, y),
            "Sign(0) gives 1, not 0",
        ),
        (
            Operator("Softmax", ROWS),
            lambda y, x: y * floats(2, 3, 4, 5, 6)[:, None],
            "each wrong row is off by a factor of its own: from 2 to 6",
        ),
        (
            Operator("Tanh", MATRIX),
            lambda y, x: np.pad(y, [(0, 1), (0, 0)]),
            "there are more at the end: 1 along axis 0",
        ),
    ]
)
def test_a_fault_is_described(operator, fault, expected):
    assert expected in operator.pattern(fault)


def test_a_slip_beside_an_approximation_is_named_as_a_near_miss():
    def rough(y, x, kernel, bias):
        return (y - bias[:, None, None]) * (1 + normal(*y.shape, scale=1e-3))

    assert CONV.pattern(rough) == (
        "this accounts for 99% of the error, not for all: the bias (input B) is left out"
    )


def explained(nodes, feeds, name, changed, drop=(), **options):
    """The cause at `name`, in a dump whose tensors are right but for those that are `changed`."""
    model = make_model(nodes, feeds, **options)
    tensors = run_backend(model, feeds, {key: lambda *_, v=v: v for key, v in changed.items()})
    tensors = {key: value for key, value in tensors.items() if key not in drop}
    report = tracediff.compare(model, tensors, "continue", inputs=feeds)
    return next(cause for cause in report.causes if cause.name == name)


def test_nan_is_skipped():
    model = make_model(
        [node("ReduceSum", ["x", "axes"], ["y"])], {"x": WITH_NAN}, weights={"axes": ints(1)}
    )
    cause = only_cause(model, {"x": WITH_NAN}, {"y": np.nansum(WITH_NAN, 1)[:, None]}, "y")
    assert cause.explanation == "NaN is skipped"


def test_a_hypothesis_gives_every_output_of_the_node():
    x = normal(4, 7)
    nodes = [node("Split", ["x"], ["a", "b", "c"], axis=1, num_outputs=3)]
    cause = explained(nodes, {"x": x}, "a", dict(zip("abc", np.split(x, [2, 4], 1), strict=True)))
    assert (
        cause.explanation
        == "the remainder goes to the last part: behaves as split=[2,2,3], not [3,3,1]"
    )
    parts = dict(zip("abc", (x[:, :2], x[:, 2:4], normal(4, 3, seed=1)), strict=True))
    assert not explained(nodes, {"x": x}, "a", parts).is_reproduced


def test_the_gates_of_an_lstm_are_in_another_order():
    x, w, r = normal(5, 2, 3), normal(1, 16, 3, seed=1), normal(1, 16, 4, seed=2)
    # PyTorch's order, read as it lies.
    read = [v.reshape(1, 4, 4, -1)[:, [0, 3, 1, 2]].reshape(v.shape) for v in (w, r)]
    lstm = Operator("LSTM", x, w, r, hidden_size=4)
    assert "order ifco, not iofc" in lstm.hypothesis(lstm.like(inputs=[x, *read]))


def test_an_if_takes_its_other_branch():
    def branch(op):
        result = helper.make_tensor_value_info(op, TensorProto.FLOAT, None)
        return helper.make_graph([node(op, ["x"], [op])], op, [], [result])

    feeds = {"x": MATRIX, "c": np.array(True)}
    choice = node("If", ["c"], ["y"], then_branch=branch("Sin"), else_branch=branch("Transpose"))
    cause = only_cause(make_model([choice], feeds), feeds, {"y": MATRIX.T.copy()}, "y")
    assert cause.explanation.startswith("takes the other branch: else_branch")


def test_a_dropped_cast_is_named_and_no_undumped_tensor_counts_as_the_input():
    nodes = [
        node("Cast", ["x"], ["whole"], name="cut", to=TensorProto.INT32),
        node("Cast", ["whole"], ["y"], to=TensorProto.BOOL),
    ]
    cause = explained(nodes, {"x": MATRIX + 0.5}, "y", {"y": MATRIX + 0.5 != 0}, ["whole"])
    assert cause.explanation.endswith(
        "reads x in place of whole, as if cut (Cast) had been skipped"
    )


def test_a_wrong_shape_is_explained_inside_a_region():
    nodes = [
        node(
            "MaxPool",
            ["x"],
            ["pooled"],
            name="pool",
            kernel_shape=[2, 2],
            strides=[2, 2],
            ceil_mode=1,
        ),
        node("Conv", ["pooled", "w"], ["y"]),
    ]
    pooled = IMAGE[..., :8, :].reshape(2, 6, 4, 2, 4, 2).max((3, 5))
    cause = explained(
        nodes, {"x": IMAGE}, "y", {"pooled": pooled}, ["pooled"], weights={"w": KERNEL}
    )
    assert cause.explanation.startswith("in pool (MaxPool): attribute ceil_mode ignored")


def test_a_tail_is_found_behind_a_fused_activation():
    nodes = [node("MatMul", ["x", "w"], ["p"], name="dense"), node("Relu", ["p"], ["y"])]
    cause = explained(nodes, {"x": A}, "y", {"p": A[:, :384] @ B[:384]}, ["p"], weights={"w": B})
    assert cause.explanation == "in dense (MatMul): the last 3 of 387 terms are left out"


def test_a_fused_kernel_applies_its_steps_in_another_order():
    nodes = [node("Add", ["x", "b"], ["p"], name="bias"), node("Relu", ["p"], ["y"], name="act")]
    bias = normal(10, seed=1)
    cause = explained(
        nodes, {"x": MATRIX}, "y", {"y": MATRIX.clip(0) + bias}, ["p"], weights={"b": bias}
    )
    assert cause.explanation == "in bias (Add): it is applied after act (Relu), not before"


@pytest.mark.parametrize("width", [4, 8])
@pytest.mark.parametrize("batch", [1, 2])
def test_channels_are_packed_in_blocks(batch, width):
    def packed(y, x):
        return y.reshape(batch, -1, width, 30).swapaxes(2, 3).reshape(y.shape)

    explanation = Operator("Relu", normal(batch, 16, 5, 6)).hypothesis(packed)
    assert explanation.endswith(f"its channels are packed {width} at a time")


def test_a_large_product_is_run_whole_only_for_the_kind_that_its_excerpt_shows(monkeypatch):
    a, b = normal(1100, 131), normal(131, 1024, seed=1)
    run, whole_runs = Suspect.run, []

    def counted(self, *changes):
        whole_runs.extend([changes] * (len(self.inputs[0]) == len(a)))
        return run(self, *changes)

    monkeypatch.setattr(Suspect, "run", counted)
    explanation = Operator("MatMul", a, b).hypothesis(lambda y, a, b: a[:, :128] @ b[:128])
    assert explanation == "the last 3 of 131 terms are left out"
    assert len(whole_runs) == 1


def test_a_huge_tensor_is_explained_from_a_part_in_little_memory(monkeypatch):
    feeds = {"a": normal(2000, 1), "b": normal(1, 4000, seed=1)}
    model = make_model([node("Add", ["a", "b"], ["y"])], feeds)
    explain, peaks = Explainer.explain, []

    def measured(self, case):
        tracemalloc.start()
        explanation = explain(self, case)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        return explanation

    monkeypatch.setattr(Explainer, "explain", measured)
    trace, y = tracediff.record(model, feeds, "huge.h5"), feeds["a"] + feeds["b"]
    y[-1, -1] = 77
    assert tracediff.compare(trace, {"y": y}).causes[0].explanation == "only one element is wrong"
    assert peaks[0] < y.nbytes / 10
    cause = tracediff.compare(trace, {"y": feeds["a"] - feeds["b"]}).causes[0]
    assert cause.explanation == "in [0:65,0:4000], the part examined: behaves as Sub"
    assert peaks[1] < y.nbytes

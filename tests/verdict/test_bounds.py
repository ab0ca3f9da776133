"""What counts as rounding, in each family and precision."""

import ml_dtypes
import numpy as np
import pytest

import tracediff
from tests.support.backend import run_backend
from tests.support.models import make_model, node, normal, small_cnn


def judged(op, inputs, change, allow=(), **attributes):
    """The report on one node, whose recorded output went through `change`."""
    feeds = {f"x{index}": value for index, value in enumerate(inputs)}
    trace = tracediff.record(make_model([node(op, [*feeds], ["y"], **attributes)], feeds), feeds)
    return tracediff.compare(trace, {"y": np.asarray(change(trace["y"].copy()))}, allow=allow)


def changed_at(index, function):
    def change(value):
        value[index] = function(value[index])
        return value

    return change


def test_one_wrong_element_in_millions_is_found():
    report = judged("Tanh", [normal(2000, 2000)], changed_at((1999, 7), lambda v: v + 1e-4))
    assert (report.causes[0].mismatch.wrong, report.causes[0].mismatch.worst.index) == (
        1,
        (1999, 7),
    )


def test_a_move_is_exact_and_arithmetic_is_not():
    one_step = changed_at((1, 1), lambda v: np.nextafter(v, np.float32(9)))
    assert not judged("Transpose", [normal(4, 5)], one_step).passed
    assert judged("Mul", [normal(4, 5), normal(4, 5, seed=1)], one_step).passed


def test_integers_booleans_and_strings_are_exact():
    large = np.array([2**60, 5])
    assert not judged("Add", [large, large], changed_at(0, lambda v: v + 1)).passed
    assert not judged("Not", [np.array([True, False])], changed_at(0, lambda v: ~v)).passed
    words = np.array(["a", "b"], object)
    assert judged("Identity", [words], lambda v: v).passed
    assert not judged("Identity", [words], changed_at(1, str.upper)).passed


def test_nan_and_infinities_match_only_themselves():
    x = [np.float32([-1, 0, 2, np.inf])]
    assert judged("Log", x, changed_at(2, lambda v: v * (1 + 1e-7))).passed
    for index, value in (0, 0.0), (1, np.inf), (2, np.nan), (3, 3e38):
        assert not judged("Log", x, changed_at(index, lambda _, value=value: value)).passed


def test_flushed_denormals_are_no_cause():
    x = [np.float32([1e-40, 1, 2])]
    assert judged("Identity", x, changed_at(0, lambda _: 0)).passed
    assert judged("Log", x, changed_at(0, lambda _: -np.inf)).passed


@pytest.mark.parametrize("mask", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf])
def test_a_mask_does_not_hide_the_scores_beside_it(mask):
    masks = np.triu(np.full((32, 32), mask, np.float32), 1)
    change = changed_at((20, 3), lambda v: v + 1e-3)
    assert not judged("Add", [normal(32, 32), masks], change).passed


def test_a_quantised_value_may_flip_only_at_a_tie():
    inputs = [np.float32([0.35, 0.62]), np.float32(0.1).reshape(()), np.zeros((), np.uint8)]
    assert judged("QuantizeLinear", inputs, changed_at(0, lambda v: 7 - v)).passed
    assert not judged("QuantizeLinear", inputs, changed_at(1, lambda v: v + 1)).passed


@pytest.mark.parametrize("terms", [64, 4096, 60_000])
def test_a_plain_loop_over_terms_of_one_sign_is_rounding(terms):
    a, b = np.abs(normal(8, terms)), np.abs(normal(terms, 4, seed=1))
    looped = np.cumsum(a[:, :, None] * b, axis=1, dtype=np.float32)[:, -1]
    assert judged("MatMul", [a, b], lambda _: looped).passed
    assert not judged("MatMul", [a, b], lambda _: looped * np.float32(1.001)).passed


def test_a_wrong_epsilon_is_found():
    x, scale = normal(16, 384, scale=0.3), np.ones(384, np.float32)
    faulty = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + np.float32(1e-5))
    assert judged("LayerNormalization", [x, scale], lambda _: faulty, epsilon=1e-5).passed
    assert not judged("LayerNormalization", [x, scale], lambda _: faulty, epsilon=1e-12).passed


def test_float64_is_held_to_its_own_precision():
    x = [normal(50, dtype=np.float64)]
    assert judged("Exp", x, lambda v: v * (1 + 1e-15)).passed
    assert not judged("Exp", x, lambda v: v * (1 + 1e-10)).passed


def test_fp16_sums_may_use_an_fp16_accumulator_but_one_wrong_element_shows():
    a, b = normal(16, 512, dtype=np.float16), normal(512, 16, seed=1, dtype=np.float16)
    looped = np.cumsum(a[:, :, None] * b, axis=1, dtype=np.float16)[:, -1]
    assert judged("MatMul", [a, b], lambda _: looped).accept == ["--allow", "fp16-sums"]
    assert judged("MatMul", [a, b], lambda _: looped, "fp16-sums").passed
    lone = judged("MatMul", [a, b], changed_at((3, 3), lambda v: v + 0.5))
    assert (lone.exit_status, lone.accept) == (1, [])


def test_a_sequence_is_compared_item_by_item():
    feeds = {"x": normal(3, 4)}
    trace = tracediff.record(make_model([node("SplitToSequence", ["x"], ["y"])], feeds), feeds)
    rows = [row.copy() for row in trace["y"]]
    assert tracediff.compare(trace, {"y": rows}).passed
    assert not tracediff.compare(trace, {"y": rows[:2]}).passed
    assert not tracediff.compare(trace, {"y": rows[::-1]}).passed


def test_a_random_node_is_unchecked_and_its_readers_are_judged():
    feeds = {"x": normal(8, 8)}
    nodes = [node("RandomNormalLike", ["x"], ["noise"]), node("Add", ["x", "noise"], ["y"])]
    trace = tracediff.record(make_model(nodes, feeds), feeds)
    noise = normal(8, 8, seed=5)
    report = tracediff.compare(trace, {"noise": noise, "y": feeds["x"] + noise})
    assert [tensor.verdict for tensor in report.tensors] == ["unchecked", "inherited"]
    assert report.passed
    assert not tracediff.compare(trace, {"noise": noise, "y": feeds["x"] - noise}).passed
    assert tracediff.compare(trace, {"y": feeds["x"] + noise}).exit_status == 2


MODEL, FEEDS = small_cnn()
NAMES = [each.output[0] for each in MODEL.graph.node]
HALVES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16}


def rounded_to(dtype, names):
    return dict.fromkeys(names, lambda value, *_: value.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("dtype", HALVES.values())
def test_the_precision_is_the_one_that_the_dump_shows(dtype):
    trace = tracediff.record(MODEL, FEEDS)

    def dump(faults):
        tensors = run_backend(MODEL, FEEDS, rounded_to(dtype, NAMES) | faults)
        return {name: value.astype(dtype) for name, value in tensors.items()}

    assert tracediff.compare(trace, dump({})).counts["match"] == len(NAMES)
    report = tracediff.compare(trace, dump({"conv2_out": lambda v, *_: v * 1.2}), "continue")
    assert [cause.name for cause in report.causes] == ["conv2_out"]


@pytest.mark.parametrize(
    ("precision", "dtype", "names"),
    [
        *((name, dtype, NAMES) for name, dtype in HALVES.items()),
        ("tf32", np.float16, ["conv1_out", "conv2_out", "dense_out"]),
    ],
)
def test_a_run_in_lower_precision_is_told_so_once(precision, dtype, names):
    trace = tracediff.record(MODEL, FEEDS)
    actual = run_backend(MODEL, FEEDS, rounded_to(dtype, names))
    report = tracediff.compare(trace, actual, "continue")
    assert len(report.causes) == 1
    assert f"--precision {precision}" in str(report)
    assert "--precision" in str(tracediff.compare(trace, actual))
    assert tracediff.compare(trace, actual, precision=precision).passed


def test_one_operator_in_lower_precision_is_a_cause():
    actual = run_backend(MODEL, FEEDS, rounded_to(np.float16, ["conv2_out"]))
    report = tracediff.compare(tracediff.record(MODEL, FEEDS), actual, "continue")
    assert [cause.name for cause in report.causes] == ["conv2_out"]
    assert "--precision" not in str(report)


def test_an_unsorted_top_k_may_come_in_any_order():
    feeds = {"x": normal(4, 9)}
    nodes = [node("TopK", ["x", "k"], ["values", "indices"], sorted=0)]
    trace = tracediff.record(make_model(nodes, feeds, weights={"k": np.array([3])}), feeds)
    reversed_order = {name: value[:, ::-1] for name, value in trace.items()}
    assert tracediff.compare(trace, reversed_order).passed
    assert not tracediff.compare(trace, reversed_order | {"values": feeds["x"][:, :3]}).passed


def test_an_early_dropout_mask_may_be_boolean():
    feeds = {"x": normal(4)}
    model = make_model([node("Dropout", ["x"], ["y", "mask"])], feeds, opset=7)
    report = tracediff.compare(
        tracediff.record(model, feeds), {"y": feeds["x"], "mask": np.ones(4, bool)}
    )
    assert report.passed


def looped(values):
    return np.cumsum(values, -1, np.float32)[..., -1:]


def test_a_plain_loop_over_equal_terms_is_rounding():
    x = np.full((1, 2, 50_000), 0.1, np.float32)
    mean = looped(x) / np.float32(50_000)
    assert judged("GlobalAveragePool", [x], lambda _: mean).passed
    assert not judged("GlobalAveragePool", [x], lambda _: mean * np.float32(1.01)).passed
    varied = np.abs(normal(*x.shape))
    assert not judged("GlobalAveragePool", [varied], lambda v: v * (mean / x[..., :1])).passed


def test_a_one_pass_variance_is_rounding():
    x, scale = normal(16, 768) + 10, np.ones(768, np.float32)
    mean = looped(x) / np.float32(768)
    result = (x - mean) / np.sqrt(looped(x * x) / np.float32(768) - mean * mean + np.float32(1e-5))
    assert judged("LayerNormalization", [x, scale], lambda _: result).passed
    assert not judged("LayerNormalization", [x, scale], lambda _: result * np.float32(1.002)).passed


def test_outliers_and_poles_do_not_hide_the_other_elements():
    x, one_percent = np.float32([1e7, 1, 2, 3]), changed_at(1, lambda v: v * 1.01)
    assert not judged("Mul", [x, x], one_percent).passed
    angles = np.append(normal(999), np.float32(1.5708))
    assert not judged("Tan", [angles], one_percent).passed


def test_float8_holds_exact_codes():
    codes, scale = np.array([1, 104], ml_dtypes.float8_e4m3fn), np.full((), 2, np.float32)
    assert not judged("DequantizeLinear", [codes, scale], changed_at(1, lambda v: v * 1.01)).passed
    inputs = [np.float32([2, 208]), scale, np.zeros((), codes.dtype)]
    assert not judged("QuantizeLinear", inputs, changed_at(1, lambda _: 112)).passed


@pytest.mark.parametrize(
    "fault", [lambda v: v * np.float32(1.001), lambda v: np.where(v == v.max(), v * 1.002, v)]
)
def test_faint_faults_in_every_product_are_not_taken_for_a_precision(fault):
    products = ["conv1_out", "conv2_out", "dense_out"]
    actual = run_backend(MODEL, FEEDS, dict.fromkeys(products, lambda v, *_: fault(v)))
    report = tracediff.compare(tracediff.record(MODEL, FEEDS), actual, "continue")
    assert [cause.name for cause in report.causes] == products


def test_a_scale_may_be_folded_into_the_product_before_it():
    feeds = {"x": np.abs(normal(64, 2048)) + 5}
    weights = {"w": normal(2048, 16, seed=1), "scale": np.abs(normal(16, seed=2))}
    weights["w"] -= weights["w"].mean(0)
    nodes = [node("MatMul", ["x", "w"], ["product"]), node("Mul", ["product", "scale"], ["y"])]
    trace = tracediff.record(make_model(nodes, feeds, weights=weights), feeds)
    folded = feeds["x"] @ (weights["w"] * weights["scale"])
    assert tracediff.compare(trace, {**trace, "y": folded}, replay_all=True).passed
    assert not tracediff.compare(trace, {**trace, "y": folded * np.float32(1.01)}).passed


def test_an_undumped_fp16_node_may_round_the_other_way():
    feeds = {"x": normal(200, 200, dtype=np.float16)}
    nodes = [node("Add", ["x", "bias"], ["sum"]), node("Transpose", ["sum"], ["y"])]
    trace = tracediff.record(make_model(nodes, feeds, weights={"bias": np.float16(0.3)}), feeds)
    assert tracediff.compare(trace, {"y": np.nextafter(trace["y"], np.float16(99))}).passed
    assert not tracediff.compare(trace, {"y": trace["y"] * np.float16(1.02)}).passed


def test_a_loss_below_the_rounding_of_one_may_be_zero():
    scores, label = np.float32([[0, -17]]), np.array([0])
    assert judged("SoftmaxCrossEntropyLoss", [scores, label], lambda v: v * 0, reduction="sum")
    assert not judged("SoftmaxCrossEntropyLoss", [scores, label], lambda v: v + np.float32(1e-3))


@pytest.mark.parametrize("stand_in", [-np.inf, -1e4])
@pytest.mark.parametrize("mask", [-1e9, np.finfo(np.float32).min])
def test_only_a_narrow_type_excuses_another_mask(mask, stand_in):
    feeds, weights = {"x": normal(2, 4)}, {"mask": np.float32([0, 0, 0, mask])}
    nodes = [node("Add", ["x", "mask"], ["scores"]), node("Softmax", ["scores"], ["y"])]
    trace = tracediff.record(make_model(nodes, feeds, weights=weights), feeds)
    actual = {name: np.array(trace[name]) for name in ("scores", "y")}
    actual["scores"][:, 3] = stand_in
    assert [cause.name for cause in tracediff.compare(trace, actual).causes] == ["scores"]
    assert tracediff.compare(trace, actual, precision="fp16").passed
    actual["scores"][:, 3] = -5e3
    assert tracediff.compare(trace, actual, precision="fp16").exit_status == 1


@pytest.mark.parametrize("deep", [-1e8, -1.00001e9, -2.5e9])
def test_a_deep_value_that_is_no_mask_may_not_overflow_fp16(deep):
    feeds, weights = {"x": normal(4)}, {"w": np.float32([0, 0, 0, deep])}
    model = make_model([node("Add", ["x", "w"], ["y"])], feeds, weights=weights)
    actual = {"y": np.float32([*feeds["x"][:3], -np.inf])}
    assert tracediff.compare(model, actual, inputs=feeds, precision="fp16").exit_status == 1


def test_a_mask_may_overflow_fp16_but_must_not_become_nan():
    feeds = {"x": normal(2, 4)}
    weights = {"mask": np.float32([[0], [np.finfo(np.float32).min]])}
    nodes = [node("Add", ["x", "mask"], ["scores"]), node("Softmax", ["scores"], ["y"])]
    trace = tracediff.record(make_model(nodes, feeds, weights=weights), feeds)
    with np.errstate(over="ignore"):
        actual = {name: value.astype(np.float16) for name, value in trace.items()}
    assert tracediff.compare(trace, actual).passed
    actual["y"][1] = np.nan
    assert [cause.name for cause in tracediff.compare(trace, actual).causes] == ["y"]


def test_a_nan_that_no_node_is_to_blame_for_still_fails_the_output():
    feeds = {"x": np.float32([1, 2]), "z": np.float32([1, 1])}
    nodes = [node("Sub", ["x", "z"], ["gap"]), node("Sqrt", ["gap"], ["y"])]
    actual = {"gap": np.float32([-1e-7, 1]), "y": np.float32([np.nan, 1])}
    report = tracediff.compare(make_model(nodes, feeds), actual, inputs=feeds)
    assert (report.exit_status, report.causes) == (1, [])
    assert "NaN" in report.failures[0]


def test_noise_in_a_region_keeps_small_sums_of_squares_positive():
    feeds = {"x": normal(4096) * np.logspace(-6, 0, 4096, dtype=np.float32)}
    nodes = [
        node("Mul", ["x", "x"], ["square"]),
        node("Sqrt", ["square"], ["size"]),
        node("Log", ["size"], ["y"]),
    ]
    model = make_model(nodes, feeds)
    right = np.log(np.abs(feeds["x"]))
    assert tracediff.compare(model, {"y": right}, inputs=feeds, replay_all=True).passed
    right[0] *= 1.001
    assert tracediff.compare(model, {"y": right}, inputs=feeds).exit_status == 1


def test_an_undumped_tanh_need_not_saturate_at_exactly_one():
    feeds = {"x": np.float32([-30, -20, -9, -8])}
    nodes = [node("Tanh", ["x"], ["t"]), node("Add", ["t", "one"], ["gate"])]
    nodes.append(node("Mul", ["gate", "x"], ["y"]))
    model = make_model(nodes, feeds, weights={"one": np.float32(1)})
    approximated = (np.maximum(np.tanh(feeds["x"]), np.float32(-1 + 4e-7)) + 1) * feeds["x"]
    assert not tracediff.compare(model, {"y": approximated}, inputs=feeds).causes

"""Results that differ from the reference's and are right, each beside its wrong relative."""

import numpy as np
import pytest

import tracediff
from tests.support.backend import run_backend
from tests.support.models import make_model, node, normal
from tests.verdict.kernels import Single, pade_tanh, rounded


def compare(nodes, feeds, dump, outputs=None, weights=None, **flags):
    model = make_model(nodes, feeds, outputs, weights)
    return tracediff.compare(model, dump, "continue", inputs=feeds, **flags)


def causes(report):
    return [cause.name for cause in report.causes]


@pytest.mark.parametrize(
    ("op", "attributes", "right", "wrong"),
    [
        ("RandomUniformLike", {"low": 2.0, "high": 3.0}, 2.5, 3.1),
        ("RandomNormalLike", {"mean": 5.0, "scale": 0.1}, 5.6, 6),
        ("RandomNormalLike", {}, -3, np.inf),
        ("Bernoulli", {}, 1, 0.5),
    ],
)
def test_a_random_operator_has_a_range_a_shape_and_a_type(op, attributes, right, wrong):
    feeds = {"x": np.full(16, 0.5, np.float32)}
    nodes = [node(op, ["x"], ["r"], **attributes), node("Abs", ["r"], ["y"])]

    def report(drawn):
        return compare(nodes, feeds, {"r": drawn, "y": np.abs(drawn)})

    drawn = np.full(16, right, np.float32)
    assert report(drawn).passed and "1 unchecked" in str(report(drawn)).splitlines()[-1]
    for spoilt in (
        np.where(np.arange(16) == 3, np.float32(wrong), drawn),
        drawn * np.nan,
        drawn[:1],
    ):
        assert causes(report(spoilt)) == ["r"]


def test_dropout_keeps_or_drops_each_element_as_its_mask_says():
    feeds = {"x": normal(32) + 5}
    nodes = [node("Dropout", ["x", "ratio", "on"], ["d", "mask"]), node("Neg", ["d"], ["y"])]
    weights, mask = {"ratio": np.float32(0.2), "on": np.True_}, np.arange(32) % 3 > 0

    def status(dropped, **more):
        return compare(
            nodes, feeds, {"d": dropped, "y": -dropped, **more}, ["y", *more], weights
        ).exit_status

    right = feeds["x"] * mask / np.float32(0.8)
    assert status(right) == status(right, mask=mask) == 0
    assert status(feeds["x"] * mask) == status(right, mask=~mask) == 1


def test_multinomial_draws_only_classes_that_exist_and_can_occur():
    feeds = {"x": np.float32([[0, -np.inf, 0]])}
    nodes = [node("Multinomial", ["x"], ["r"], sample_size=4), node("Neg", ["r"], ["y"])]
    for drawn, status in ([0, 2, 2, 0], 0), ([0, 3, 2, 0], 1), ([0, 1, 2, 0], 1):
        dump = {"r": np.int32([drawn]), "y": -np.int32([drawn])}
        assert compare(nodes, feeds, dump).exit_status == status


def test_an_output_that_is_a_weight_is_compared():
    feeds, weights = {"x": normal(4)}, {"w": np.ones(4, np.float32)}
    for dump, status in ({"w": weights["w"]}, 0), ({"w": weights["w"] * 0}, 1), ({}, 2):
        nodes, dump = [node("Neg", ["x"], ["y"])], dump | {"y": -feeds["x"]}
        assert compare(nodes, feeds, dump, ["y", "w"], weights).exit_status == status


def test_an_infinity_that_no_node_is_to_blame_for_still_fails_the_output():
    feeds = {"x": normal(4, 300, scale=4)}
    nodes = [node("Softmax", ["x"], ["p"]), node("Log", ["p"], ["y"])]
    p = np.array(tracediff.record(make_model(nodes, feeds), feeds)["p"])
    p[p < 1e-7] = 0
    with np.errstate(divide="ignore"):
        report = compare(nodes, feeds, {"p": p, "y": np.log(p)})
    assert report.exit_status == 1 and "infinity" in report.failures[0]


@pytest.mark.parametrize(
    ("op", "centre", "kernel"),
    [
        ("Sigmoid", -14, np.zeros_like),
        ("Softplus", -12.3, lambda x: np.log(np.exp(x) + np.float32(1))),
        ("Gelu", -5.5, np.zeros_like),
        ("Tanh", 0, lambda x: 2 / (1 + np.exp(-2 * x)) - 1),
    ],
)
def test_a_tensor_that_is_tiny_all_over_is_held_to_its_own_size(op, centre, kernel):
    x = normal(64, scale=0.1 if centre else 1e-6) + np.float32(centre)
    assert Single(op, x).status(kernel(x)) == 1
    beside_others = np.append(x, np.float32(1))
    single = Single(op, beside_others)
    assert single.status(np.append(kernel(x), single.right[-1])) == 0


def test_fp16_denormals_may_be_flushed_unless_that_is_the_whole_tensor():
    x = np.float16([2e-5, 4e-5, 1e-5, 0.002])
    assert Single("Abs", x).status([0, 0, 0, x[3]]) == 0
    assert Single("Abs", x).status([x[0], 1e-5, x[2], x[3]]) == 1
    x[3] = 2e-4
    assert Single("Abs", x).status([0, 0, 0, x[3]]) == 1


@pytest.mark.parametrize(("scale", "ties"), [(1, 6), (0.25, 6), (0.1, 200), (3, 200)])
def test_ties_that_are_all_rounded_away_are_a_fault(scale, ties):
    steps = np.arange(200, dtype=np.float32) + np.where(np.arange(200) < ties, 0.5, 0.2)
    x, scale = (steps * np.float32(scale)).astype(np.float32), np.float32(scale)
    single = Single("QuantizeLinear", x, scale, np.uint8(0))
    assert single.status(np.floor(steps + 0.5)) == 1
    assert single.status(np.rint(x * (1 / scale))) == 0


def test_a_quantiser_may_add_its_zero_point_before_it_rounds():
    x, scale = normal(400_000), np.float32(0.031)
    single = Single("QuantizeLinear", x, scale, np.uint8(128))
    actual = np.rint(x * (1 / scale) + np.float32(128)).clip(0, 255)
    assert (actual != single.right).any() and single.status(actual) == 0


def test_a_nearest_sample_at_an_exact_tie_goes_to_the_even_side():
    image, grid = normal(1, 1, 1, 8), np.float32([[[[-0.75, 0], [0.125, 0]]]])
    single = Single("GridSample", image, grid, mode="nearest")
    assert single.status([[[[image[0, 0, 0, 1], single.right[0, 0, 0, 1]]]]]) == 1


def near_tie(op, chosen, outputs, *others, **attributes):
    """The verdict on a choice among fp16 values that were rounded only on their way to the dump."""
    feeds = {"x": np.float16([[1, 3, 3.002, 2, 2.9]])}
    weights = {f"w{at}": value for at, value in enumerate(others)}
    nodes = [node("Mul", ["x", "x"], ["a"]), node(op, ["a", *weights], outputs, **attributes)]
    dump = {"a": feeds["x"] ** 2, "i": np.array(chosen)}
    return compare(nodes, feeds, dump, ["i"], weights).exit_status


def test_a_near_tie_may_go_either_way_but_to_no_third_place():
    assert [near_tie("ArgMax", [[at]], ["i"], axis=1) for at in range(5)] == [1, 0, 0, 1, 1]
    orders = [2, 1, 4], [1, 2, 4], [2, 4, 1], [2, 2, 4], [2, 1, 9]
    statuses = [near_tie("TopK", [order], ["v", "i"], np.array([3])) for order in orders]
    assert statuses == [0, 0, 1, 1, 1]


def test_an_exact_tie_in_float32_goes_to_the_first():
    assert Single("ArgMax", np.float32([1, 3, 3])).status([2]) == 1


def test_suppression_may_keep_another_number_of_boxes_after_a_near_tie():
    boxes = np.float32([[[0, 0, 1, 1], [0, 0.1, 1, 1.1], [5, 5, 6, 6], [9, 9, 10, 10]]])
    feeds = {"x": np.float16([[[0.9, 0.8, 0.5, 0.3]]])}
    weights = {
        "b": boxes,
        "most": np.array([9]),
        "iou": np.float32([0.5]),
        "low": np.float32([0.2501]),
    }
    nodes = [node("Mul", ["x", "x"], ["a"]), node("Cast", ["a"], ["s"], to=1)]
    nodes.append(node("NonMaxSuppression", ["b", "s", "most", "iou", "low"], ["y"]))

    def status(*kept):
        dump = {"a": feeds["x"] ** 2, "y": np.array([[0, 0, box] for box in kept]).reshape(-1, 3)}
        return compare(nodes, feeds, dump, weights=weights).exit_status

    assert (status(0), status(0, 2)) == (0, 0)
    assert {status(0, 1), status(1), status(0, 3), status(2, 0), status(0, 0), status(2)} == {1}


def test_a_backend_may_be_more_exact_than_fp16():
    feeds = {"x": normal(30, 30, dtype=np.float16)}
    nodes = [node("Tanh", ["x"], ["a"]), node("Cast", ["a"], ["y"], to=1)]
    exact = np.tanh(feeds["x"].astype(np.float32))
    assert compare(nodes, feeds, {"a": exact.astype(np.float16), "y": exact}).passed
    assert causes(compare(nodes, feeds, {"a": exact.astype(np.float16), "y": exact * 1.003})) == [
        "y"
    ]


def test_float64_normalisation_may_take_the_float32_steps_that_it_asks_for():
    x = normal(8, 32, dtype=np.float64)
    narrow = Single("LayerNormalization", x.astype(np.float32), np.ones(32, np.float32)).right
    assert Single("LayerNormalization", x, np.ones(32)).status(narrow) == 0
    assert Single("LayerNormalization", x, np.ones(32), stash_type=11).status(narrow) == 1


def test_a_value_that_the_specification_leaves_open_is_no_cause():
    single = Single("Cast", np.float32([1e20, 3.7]), to=6)
    assert (single.status([7, 3]), single.status([7, 4])) == (0, 1)


@pytest.mark.parametrize("length", [400, 512, 1000])
def test_a_fast_transform_rounds_by_its_loudest_frequency(length):
    time = np.arange(4000) / 16000
    feeds = {"x": (np.sin(1400 * time) + 1e-4 * normal(4000)).astype(np.float32)[None, :, None]}
    weights = {"hop": np.array(160), "window": np.hanning(length).astype(np.float32)}
    model = make_model([node("STFT", ["x", *weights], ["y"])], feeds, weights=weights)
    y = run_backend(model, feeds)["y"]
    assert tracediff.compare(model, {"y": y}, inputs=feeds).passed
    y[0, 3, 100, 0] += 5e-4 * np.abs(y).max()
    assert tracediff.compare(model, {"y": y}, inputs=feeds).exit_status == 1


@pytest.mark.parametrize(("terms", "status"), [(50_000, 0), (2_000_000, 1)])
def test_a_long_sum_of_equal_terms_has_one_verdict_alone_and_fused(terms, status):
    feeds = {"x": np.full(terms, 0.1, np.float32)}
    nodes = [node("ReduceSum", ["x"], ["sum"]), node("Sqrt", ["sum"], ["y"])]
    total = np.cumsum(feeds["x"], dtype=np.float32)[-1:]
    for dump in ({"sum": total, "y": np.sqrt(total)}, {"y": np.sqrt(total)}):
        assert compare(nodes, feeds, dump).exit_status == status


GELU = [
    node("Div", ["x", "root"], ["d"]),
    node("Erf", ["d"], ["e"]),
    node("Add", ["e", "one"], ["a"]),
    node("Mul", ["x", "a"], ["m"]),
    node("Mul", ["m", "half"], ["y"]),
]
GELU_WEIGHTS = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}


@pytest.mark.parametrize("tanh", [np.tanh, pade_tanh])
def test_a_pattern_that_is_computed_as_one_function_is_blamed_as_one(tanh):
    x = normal(16, 64, scale=2)
    tensors = run_backend(make_model(GELU, {"x": x}, weights=GELU_WEIGHTS), {"x": x})
    fused = (x / 2 * (1 + tanh(0.7978845608 * (x + 0.044715 * x**3)))).astype(np.float32)
    report = compare(GELU, {"x": x}, tensors | {"y": fused}, weights=GELU_WEIGHTS)
    (cause,) = report.causes
    assert [each.op for each in (*cause.region, cause.node)] == [each.op_type for each in GELU]
    assert report.accept == []
    for own_fault in (
        tensors["y"] * np.float32(1.001),
        tensors["y"] + 1e-3 * normal(16, 64, seed=5),
    ):
        (cause,) = compare(GELU, {"x": x}, tensors | {"y": own_fault}, weights=GELU_WEIGHTS).causes
        assert cause.region == ()


def test_a_fused_gate_with_a_fitted_function_is_a_shortcut():
    x = normal(16, 64, scale=5)
    nodes = [node("Sigmoid", ["x"], ["s"]), node("Mul", ["x", "s"], ["y"])]
    dump = {"s": 1 / (1 + np.exp(-x)), "y": (x * (1 + pade_tanh(x / 2)) / 2).astype(np.float32)}
    assert compare(nodes, {"x": x}, dump).accept == ["--allow", "fitted-functions"]
    assert compare(nodes, {"x": x}, dump, allow="fitted-functions").passed


def test_tensors_that_were_dumped_after_an_in_place_relu_are_missing_not_wrong():
    x, w = normal(8, 8), normal(8, 8, seed=1)
    nodes = [node("MatMul", ["x", "w"], ["a"]), node("Relu", ["a"], ["b"])]
    nodes += [node("MatMul", ["b", "w"], ["c"]), node("Relu", ["c"], ["y"])]
    b = np.maximum(x @ w, 0)
    y = np.maximum(b @ w, 0)
    report = compare(nodes, {"x": x}, {"a": b, "b": b, "c": y, "y": y}, weights={"w": w})
    assert report.passed and report.counts["missing"] == 2
    once = compare(nodes, {"x": x}, {"a": b, "b": b, "c": b @ w, "y": y}, weights={"w": w})
    assert causes(once) == ["a"]


def test_a_node_with_several_wrong_outputs_is_one_cause():
    x = normal(4, 6)
    nodes = [node("Split", ["x"], ["a", "b"], axis=1, num_outputs=2)]
    assert causes(compare(nodes, {"x": x}, {"a": x[:, 3:], "b": x[:, :3]})) == ["a"]


def sensitive(phase, error):
    """The sine of a large phase, with only its output dumped."""
    feeds = {"x": normal(2000) + 5}
    nodes = [node("Mul", ["x", "k"], ["p"]), node("Sin", ["p"], ["s"]), node("Neg", ["s"], ["y"])]
    y = -np.sin(feeds["x"] * np.float32(phase)) + normal(2000, seed=3, scale=error * 0.7)
    return compare(nodes, feeds, {"y": y}, weights={"k": np.float32(phase)}, allow_partial=True)


def test_a_tensor_that_only_a_wide_spread_explains_is_unchecked_and_no_pass():
    assert [sensitive(8e4, error).exit_status for error in (0.004, 0.08)] == [0, 2]
    assert sensitive(8e4, 0.08).tensors[-1].verdict == "unchecked"
    assert (sensitive(300, 0.08).exit_status, sensitive(1e4, 3).exit_status) == (1, 1)
    assert sensitive(1e6, 30).exit_status == 2


def test_a_shape_that_rounding_can_change_is_unchecked():
    feeds = {"x": np.float32([1.5, 2.5, 0.7])}
    nodes = [node("Sqrt", ["x"], ["r"]), node("Greater", ["r", "t"], ["g"])]
    nodes += [node("Compress", ["x", "g"], ["c"]), node("Exp", ["c"], ["y"])]
    weights = {"t": np.sqrt(np.float32(1.5))}
    assert compare(nodes, feeds, {"y": np.exp(feeds["x"][:2])}, weights=weights).exit_status == 2


def test_the_storage_type_is_worked_out_from_the_run_and_printed():
    x = normal(20, 20)
    nodes = [node("Tanh", ["x"], ["a"]), node("Exp", ["a"], ["b"]), node("Sin", ["b"], ["y"])]
    a = rounded(np.tanh(x), "fp16")
    b = rounded(np.exp(a), "fp16")
    dump = {"a": a.astype("f2"), "b": b.astype("f2"), "y": rounded(np.sin(b), "fp16")}
    report = compare(nodes, {"x": x}, dump)
    assert report.passed and "fp16 tensors and arithmetic, float32 sums" in str(report)


def test_a_quantiser_may_flip_any_one_near_tie():
    scale, zero = np.float32(0.033902768), np.int8(-5)
    nodes, weights = [node("QuantizeLinear", ["x", "s", "z"], ["y"])], {"s": scale, "z": zero}
    for place in range(40):
        x = normal(40)
        # 52.499996 steps. OpenVINO adds the zero point before it rounds.
        x[[place, place - 2]] = 1.7798952
        codes = (np.rint(x / scale) + zero).astype(np.int8)
        codes[place] += 1
        assert compare(nodes, {"x": x}, {"y": codes}, weights=weights).passed
        codes[place - 1] += 1
        assert causes(compare(nodes, {"x": x}, {"y": codes}, weights=weights)) == ["y"]


@pytest.mark.parametrize(("op", "factor"), [("Div", 2), ("Mul", 0.5)])
def test_an_undumped_half_is_an_exact_tie(op, factor):
    x, weights = normal(200, scale=8), {"factor": np.float32(factor)}
    nodes = [node("Floor", ["x"], ["whole"]), node(op, ["whole", "factor"], ["half"])]
    nodes += [node("Round", ["half"], ["r"]), node("Cast", ["r"], ["y"], to=7)]

    def status(values):
        return compare(nodes, {"x": x}, {"y": values.astype(np.int64)}, weights=weights).exit_status

    assert status(np.rint(np.floor(x) / 2)) == 0
    assert status(np.floor(np.floor(x) / 2 + 0.5)) == 1


def test_a_scale_that_is_folded_into_a_faulty_product_is_not_blamed_too():
    x, w, scale = normal(64, 4096), normal(4096, 64, seed=1), 1 + normal(64, seed=2, scale=0.1)
    nodes = [node("MatMul", ["x", "w"], ["p"]), node("Mul", ["p", "scale"], ["y"])]

    def flipped_product(weight):
        return sum(np.outer(column, row) for column, row in zip(x.T, weight[::-1], strict=True))

    def blamed(y):
        dump = {"p": flipped_product(w), "y": y}
        return causes(compare(nodes, {"x": x}, dump, weights={"w": w, "scale": scale}))

    folded = flipped_product(w * scale)
    assert blamed(folded) == ["p"]
    assert blamed(folded * np.float32(1.001)) == ["p", "y"]

import numpy as np
import pytest

import tracediff
from tests.reference.bodies import BOOL, INT64, call, function, graph, with_functions
from tests.reference.differential import reference_outputs, run_reference, single_node
from tests.support.models import make_model, node, normal

MANY = np.full(20_000, 0.25, np.float32)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "dtype", "mean", "deviation"),
    [
        ("RandomNormal", [], {"shape": [20_000], "mean": 3.0, "scale": 2.0}, "f", 3, 2),
        ("RandomNormalLike", [MANY.astype("e")], {}, "e", 0, 1),
        ("RandomUniform", [], {"shape": [20_000], "low": -3.0, "high": 3.0}, "f", 0, 3**0.5),
        ("RandomUniformLike", [MANY], {"dtype": 11}, "d", 0.5, 12**-0.5),
        ("Bernoulli", [MANY], {}, "f", 0.25, 0.433),
        ("Multinomial", [np.float32([[0, -np.inf, 0]])], {"sample_size": 20_000}, "i", 1, 1),
        ("Dropout", [MANY, np.float32(0.5), True], {}, "f", 0.25, 0.25),
    ],
)
def test_distributions_repeat_and_go_unchecked(op, inputs, attributes, dtype, mean, deviation):
    model, feeds = single_node(op, inputs, attributes)
    trace = tracediff.record(model, inputs=feeds, path="random.h5")
    y = trace["y0"]
    np.testing.assert_array_equal(y, run_reference(model, feeds)["y0"], strict=True)
    assert y.dtype == dtype
    np.testing.assert_allclose([y.mean(dtype="d"), y.std(dtype="d")], [mean, deviation], atol=0.05)
    assert verdicts(trace, {"y0": np.roll(y, 1)}) == {"y0": "unchecked"}


def verdicts(trace, actual):
    report = tracediff.compare(trace, actual, on_failure="continue")
    return {tensor.name: tensor.verdict for tensor in report.tensors if tensor.name in actual}


@pytest.mark.parametrize(("ratio", "training"), [(0.5, False), (0.0, True), (0.5, None)])
def test_dropout_that_drops_nothing_is_checked(ratio, training):
    model, feeds = single_node("Dropout", [normal(8), np.float32(ratio), training])
    trace = tracediff.record(model, inputs=feeds, path="dropout.h5")
    assert verdicts(trace, {"y0": feeds["x0"] * 2}) == {"y0": "cause"}


@pytest.mark.parametrize(("opset", "dtype"), [(7, np.float32), (10, np.bool_)])
def test_the_type_of_the_dropout_mask(opset, dtype):
    _, mask = reference_outputs("Dropout", [normal(2)], None, opset, outputs=2)
    np.testing.assert_array_equal(mask, np.ones(2, dtype), strict=True)


@pytest.mark.parametrize(("opset", "dtype"), [(7, np.float32), (10, np.bool_)])
def test_an_early_dropout_mask_may_be_ones_or_zeros(opset, dtype):
    model, feeds = single_node("Dropout", [normal(2)], None, opset, outputs=2)
    trace = tracediff.record(model, inputs=feeds)
    for mask, passes in (([1, 1], True), ([0, 0], True), ([0, 1], False)):
        actual = {"y0": feeds["x0"], "y1": np.array(mask, dtype)}
        assert tracediff.compare(trace, actual).passed == passes


def test_nodes_and_iterations_draw_afresh():
    draws = [node("RandomNormal", [], [name], shape=[1]) for name in "ab"]
    body = graph(draws, [("i", INT64, []), ("go", BOOL, [])], ["go", "a", "b"])
    feeds = {"n": np.array(3)}
    model = make_model([node("Loop", ["n", ""], ["as", "bs"], body=body)], feeds)
    assert len(np.unique(list(run_reference(model, feeds).values()))) == 6


def test_a_function_that_holds_a_random_operator_is_unchecked_and_later_nodes_are_judged():
    feeds = {"x": normal(50)}
    noise = function("Noise", ["a"], ["b"], [node("RandomNormalLike", ["a"], ["b"])])
    nodes = [call("Noise", ["x"], ["noise"]), node("Neg", ["noise"], ["y"])]
    trace = tracediff.record(with_functions(nodes, feeds, [noise]), inputs=feeds, path="f.h5")
    theirs = normal(50, seed=7)
    assert verdicts(trace, {"noise": theirs, "y": theirs}) == {"noise": "unchecked", "y": "cause"}
    assert verdicts(trace, {"noise": theirs, "y": -theirs})["y"] != "cause"

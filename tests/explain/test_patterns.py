"""Faults that no hypothesis reproduces get a true description, or none."""

import numpy as np
import pytest

from tests.explain.planting import Operator, changed, floats, ints, only_cause
from tests.support.backend import run_backend
from tests.support.models import normal, small_cnn
from tracediff import explain

CONV = Operator("Conv", normal(2, 4, 14, 12), normal(12, 4, 3, 3, seed=1), pads=[1, 1, 1, 1])
BORDER = np.pad(np.zeros((12, 10), bool), 1, constant_values=True)
SIGMOID = Operator("Sigmoid", normal(20, 30, scale=3))


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        (np.s_[1, 3, 4, 5], "only one element is wrong"),
        (np.s_[:, :, BORDER], "only the border is wrong"),
        (np.s_[:, -1], "only the last channel is wrong"),
        (np.s_[:, 4:7], "only channels 4 to 6 are wrong"),
        (np.s_[:, 3::4], "only channels 3, 7, 11, ... are wrong"),
        (np.s_[:, :, :2], "only the first 2 rows are wrong"),
        (np.s_[..., -1], "only the last column is wrong"),
        (np.s_[1], "only the last sample is wrong (axis 0)"),
        (np.s_[-1, -1, -1, -5:], "only the last 5 elements are wrong"),
    ],
)
def test_the_place_of_the_wrong_elements(where, expected):
    assert CONV.pattern(changed(where)) == expected


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        (lambda x: x < 0, "only negative inputs are wrong"),
        (lambda x: x > 0, "only positive inputs are wrong"),
        (lambda x: x > 4, "only inputs above 4 are wrong"),
        (lambda x: x < -5, "only inputs below -5 are wrong"),
        (lambda x: abs(x) > 6, "only inputs above 6 or below -6 are wrong"),
    ],
)
def test_the_inputs_of_the_wrong_elements(where, expected):
    assert SIGMOID.pattern(changed(where)) == expected


def test_ties():
    rounding = Operator("Round", floats(0.2, 0.5, 1.5, 1.7, 2.5, 3.1, 3.9, 4.2, 5))
    assert rounding.pattern(changed(np.s_[[1, 2]])).startswith(
        "only inputs at x.5 are wrong; Round(0.5) gives"
    )


def test_elements_that_were_never_written():
    def unwritten(y, *_):
        y[:, -2:] = 0
        return y

    assert CONV.hypothesis(unwritten) == (
        "only the last 2 channels are wrong; there, the output is all zeros"
    )


def test_an_infinity_where_nothing_overflows():
    assert (
        CONV.pattern(changed(np.s_[0, 0, 0, 0], np.inf)) == "first Inf; only one element is wrong"
    )


@pytest.mark.parametrize("size", [1e-4, 1e-2, 1])
@pytest.mark.parametrize("share", [0.01, 0.3, 1])
def test_scattered_errors_get_no_explanation_at_any_node(size, share):
    model, feeds = small_cnn()
    random = np.random.default_rng(0)

    def scatter(y, *_):
        places = random.permutation(y.size)[: max(2, int(y.size * share))]
        y.flat[places] += size * random.uniform(1, 3, places.size) * (-1) ** places
        return y

    for name in (node.output[0] for node in model.graph.node):
        cause = only_cause(model, feeds, run_backend(model, feeds, {name: scatter}), name)
        if (name, size, share) == ("tanh_out", 1e-4, 1):
            assert "good to about 12 bits" in cause.explanation
        else:
            assert cause.explanation is None, name


def test_one_changed_element_is_no_fitted_constant():
    total = Operator("ReduceSum", normal(5, 4), ints(0, 1))
    assert total.pattern(lambda y, *_: y * 2) is None
    x = np.abs(normal(40))
    x[7] = -1
    leaky = Operator("LeakyRelu", x, alpha=0.1)
    assert leaky.pattern(changed(7, 0.3)).startswith("only one element is wrong")


def test_a_hypothesis_must_reproduce_every_element():
    def doubled_but_for_one(y, *_):
        y *= 2
        y[1, 5, 6, 7] += 0.01
        return y

    assert CONV.pattern(doubled_but_for_one) is None


def test_an_error_barely_above_the_bound_is_not_explained():
    """Within rounding, a factor or another epsilon would `reproduce` it."""
    norm = Operator("LayerNormalization", normal(16, 32), np.ones(32, np.float32))
    noise = np.random.default_rng(0).uniform(0, 9e-6, (16, 32))
    cause = norm.cause(lambda y, *_: (y * (1 + noise)).astype(np.float32))
    assert cause.explanation is None


def test_an_error_that_grows_with_the_input_has_no_threshold():
    gains = np.random.default_rng(0).uniform(1.0001, 1.0003, (20, 30)).astype(np.float32)
    assert Operator("Tanh", normal(20, 30)).pattern(lambda y, x: y * gains) == (
        "lower precision: the function is good to about 12 bits, with a relative error of up to "
        "0.0003"
    )


def test_one_flipped_boolean_names_no_other_operator():
    assert (
        Operator("Less", floats(1), floats(2)).pattern(lambda y, *_: ~y)
        == "Less(1, 2) gives False, not True"
    )


def test_a_later_copy_of_the_wrong_output_does_not_explain_it():
    assert SIGMOID.pattern(lambda y, x: normal(20, 30, seed=5)) is None


def test_an_operator_that_works_in_fp16_throughout():
    def in_fp16(y, x):
        return (1 / (1 + np.exp(-x.clip(-10).astype(np.float16)))).astype(np.float32)

    assert SIGMOID.pattern(in_fp16).startswith("lower precision: every value is one that fp16")


def test_patterns_outlast_the_time_budget(monkeypatch):
    monkeypatch.setattr(explain, "_SECONDS_FOR_ONE", 0)
    pool = Operator("AveragePool", normal(1, 4, 9, 8), kernel_shape=[3, 3], pads=[1, 1, 1, 1])
    assert pool.pattern(pool.like(count_include_pad=1)).startswith("only the border is wrong")


def test_a_part_that_was_never_written_is_named_among_other_errors():
    conv = Operator("Conv", normal(1, 3, 6, 6), normal(8, 3, 3, 3, seed=1))
    written = (np.arange(8) < 6)[:, None, None]
    said = conv.pattern(lambda y, *_: normal(*y.shape, seed=5) * written)
    assert said == "the last 2 channels are all zeros"

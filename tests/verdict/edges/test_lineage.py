"""What an earlier difference does to the verdicts after it."""

import numpy as np
import pytest

import tracediff
from tests.support.models import make_model, node, normal
from tests.verdict.edges.support import EPS, EPS16, Chain, assert_edge, near_one, one_off, signs

X = near_one(32, 32)
ONE, ALL = one_off(0 * X, 1, at=5), signs(32, 32)


@pytest.mark.parametrize(
    ("step", "before", "pattern", "inside", "outside"),
    [
        pytest.param(("Mul", 1), 6 * ONE, one_off(0 * X, 1), 24, 80, id="one element jumps"),
        pytest.param(("Mul", 1), 3 * ALL + 24 * ONE, ALL * (1 - ONE), 20, 40, id="all jump"),
        pytest.param(("Mul", 1), 600 * ONE, one_off(0 * X, 1), 24, 300, id="after a large error"),
        pytest.param(
            ("MatMul", np.eye(32, dtype="f")), 1200 * ONE, one_off(0 * X, 1), 80, 900, id="product"
        ),
    ],
)
def test_rounding_in_an_input_does_not_hide_a_fault(step, before, pattern, inside, outside):
    terms = np.stack([X + 100, np.full_like(X, -100)])
    chain = Chain(terms, ("ReduceSum", np.array([0]), {"keepdims": 0}), step)
    rounded = chain.tensors["t1"] + before * np.float32(EPS)

    def passes(n):
        return chain.passes(rounded + n * EPS * pattern, {"t1": rounded})

    assert_edge(passes, inside, outside)


@pytest.mark.parametrize(
    ("dtype", "eps", "inside", "outside"), [("f4", EPS, 64, 256), ("f2", EPS16, 8, 32)]
)
def test_a_tensor_after_a_cause_matches_only_if_it_is_barely_touched(dtype, eps, inside, outside):
    chain = Chain(X.astype(dtype), ("Identity",), ("Neg",))

    def matches(n):
        wrong = one_off(chain.tensors["t1"], n * eps)
        report = chain.report(-wrong, {"t1": wrong}, on_failure="continue")
        assert [cause.name for cause in report.causes] == ["t1"]
        return report.tensors[-1].verdict == "match"

    assert_edge(matches, inside, outside)


@pytest.mark.parametrize(("dtype", "inside", "outside"), [("f4", 4000, 16000), ("f2", 16, 64)])
def test_rounding_that_has_grown_large_is_drift_and_no_match(dtype, inside, outside):
    def matches(gain):
        x = (1 + X / gain).astype(dtype)
        chain = Chain(x, ("Mul", 1), ("Sub", 1))
        rounded = np.nextafter(x, 2 * x)
        report = chain.report(rounded - 1, {"t1": rounded})
        assert report.passed
        return report.tensors[-1].verdict == "match"

    assert_edge(matches, inside, outside)


def test_only_a_value_near_overflow_excuses_the_integers_made_from_it():
    chain = Chain(X, ("Identity",), ("Greater", 0))

    def is_excused(value):
        dumped = {"t1": one_off(X, value)}
        return len(chain.report(~chain.right, dumped, on_failure="continue").causes) == 1

    assert_edge(is_excused, 3e18, 3e17)


def test_a_selection_does_not_hide_a_faint_fault_that_reaches_an_output():
    chain = Chain(X, ("Mul", 3), ("Neg",))

    def passes(n):
        scaled = chain.tensors["t1"] * np.float32(1 + n * EPS)
        return chain.passes(-scaled, {"t1": scaled}, op_types="Neg")

    assert_edge(passes, 16, 128)


@pytest.mark.parametrize(("inside", "outside"), [(0.6, 0.15), (1.4, 4)])
def test_other_inputs_are_suspected_only_of_errors_of_the_tensors_own_size(inside, outside):
    x = normal(32, 32)
    model = make_model([node("Neg", ["x"], ["a"]), node("Neg", ["x"], ["b"])], {"x": x}, "ab")
    trace = tracediff.record(model, {"x": x})

    def is_suspected(error):
        dump = {name: normal(32, 32, seed=ord(name), scale=error) - x for name in "ab"}
        return "other inputs" in "".join(tracediff.compare(trace, dump, "continue").notes)

    assert_edge(is_suspected, inside, outside)


def test_a_known_cause_may_not_grow_by_half():
    chain = Chain(X, ("Neg",))
    chain.report(chain.right * 1.01, baseline="known.toml", update_baseline=True)
    assert_edge(lambda off: chain.passes(-X * (1 + off), baseline="known.toml"), 0.011, 0.015)

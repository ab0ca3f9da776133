"""How far rounding may take nodes that are undumped or fused."""

import numpy as np
import pytest

import tracediff
from tests.verdict.edges.support import EPS, EPS16, Chain, assert_edge, near_one, one_off, signs
from tests.verdict.kernels import TYPES

X = near_one(32, 32)


def cancelling(offset, *later, x=X):
    """Adding an offset and taking it away leaves the rounding of a number of that size."""
    return Chain(x, ("Add", offset), ("Sub", offset), *later)


@pytest.mark.parametrize(
    ("pattern", "inside", "outside"),
    [
        pytest.param(one_off(0 * X, 1), 25, 70, id="one element"),
        pytest.param(signs(32, 32), 4, 12, id="all elements"),
    ],
)
def test_a_region_may_be_off_by_the_rounding_inside_it(pattern, inside, outside):
    region = cancelling(100, ("Identity",))
    assert_edge(lambda n: region.passes(region.right + n * 100 * EPS * pattern), inside, outside)


@pytest.mark.parametrize(
    ("kind", "offset", "inside", "outside"),
    [("float32", 1e5, 0.025, 0.1), ("bf16", 40.5, 0.06, 0.25)],
)
def test_a_large_error_is_no_pass_even_if_rounding_could_cause_it(kind, offset, inside, outside):
    region = cancelling(offset, ("Identity",), x=X.astype(TYPES[kind]))

    def passes(error):
        status = region.report(region.right.astype("f") + error * signs(32, 32)).exit_status
        assert status in (0, 2)
        return status == 0

    assert_edge(passes, inside, outside)


def test_a_gross_fault_is_blamed_unless_rounding_swamps_the_tensor():
    def is_blamed(offset):
        region = cancelling(offset, ("Identity",))
        return region.report(region.right * -5).causes

    assert_edge(is_blamed, 2.5e5, 3e6)


def test_a_few_swamped_elements_do_not_shield_a_gross_fault():
    def is_blamed(share):
        is_swamped = np.random.default_rng(1).random(X.shape) < share
        region = cancelling(np.where(is_swamped, 3e6, 0.5).astype("f"), ("Identity",))
        return region.report(region.right * -5).causes

    assert_edge(is_blamed, 0.04, 0.25)


def test_whole_numbers_have_no_rounding_to_fall_below_themselves_by():
    def may_fall(count_of_whole):
        x = np.where(np.arange(40) < count_of_whole, 20, near_one(40) + 20.2).astype("f")
        region = Chain(x, ("Mul", 3), ("Floor",))
        return region.passes(one_off(region.right, -1, at=0))

    assert_edge(may_fall, 4, 20)


def test_a_few_whole_numbers_in_bf16_are_sizes_and_many_are_rounded_values():
    def may_fall(count):
        region = Chain(np.full(round(count), 20, TYPES["bf16"]), ("Mul", 2), ("Floor",))
        return region.passes(one_off(region.right, -1))

    assert_edge(may_fall, 16, 4)


@pytest.mark.parametrize(("level", "step"), [(2, 2.0**-11), (3, 2.0**-8), (4, 1 / 254)])
def test_undumped_activations_may_be_rounded_as_the_accuracy_level_says(level, step):
    codes = np.random.default_rng(0).integers(0, 256, (16, 1, 16), np.uint8)
    settings = {"K": 32, "N": 16, "bits": 4, "block_size": 32, "accuracy_level": level}
    product = "MatMulNBits", codes, np.ones(16, "f"), {"domain": "com.microsoft", **settings}
    region = Chain(X, ("Neg",), product)
    # 32 terms, with weights of about 4.6.
    unit = step * 32**0.5 * 4.6
    assert_edge(lambda n: region.passes(one_off(region.right, n * unit)), 4, 16)


def test_only_a_short_chain_may_be_computed_again_from_its_start():
    def may_fuse(length):
        chain = cancelling(1000, *[("Mul", 1.01)] * round(length))
        return chain.passes(X * 1.01 ** round(length), chain.tensors)

    assert_edge(may_fuse, 3, 10)


def test_a_fusion_excuses_no_element_that_is_far_off():
    chain = cancelling(2e5, ("Mul", 1.01))
    assert_edge(lambda error: chain.passes(one_off(chain.right, error), chain.tensors), 0.05, 0.2)


@pytest.mark.parametrize(
    ("flags", "eps", "inside", "outside"),
    [({}, EPS, 700, 1500), ({"precision": "fp16"}, EPS16, 11, 24)],
)
def test_a_golden_output_may_be_off_by_what_a_model_piles_up(flags, eps, inside, outside):
    chain = Chain(X, ("Mul", 1.01))
    golden = tracediff.record(chain.model, {"x": X}, outputs_only=True)

    def passes(n):
        return tracediff.compare(golden, {"y": one_off(chain.right, n * eps)}, **flags).passed

    assert_edge(passes, inside, outside)

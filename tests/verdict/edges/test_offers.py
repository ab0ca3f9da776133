"""How clearly an error must show a shortcut's sign before that shortcut is offered."""

import numpy as np
import pytest

from tests.support.models import normal
from tests.verdict.edges.support import Chain, assert_edge, near_one, one_off, rms, signs
from tests.verdict.kernels import in_int8, rounded, strassen

A, B = normal(16, 32), normal(32, 16, seed=1)
FITTED = "fitted-functions"


@pytest.mark.parametrize(
    ("offer", "result", "inside", "outside"),
    [
        pytest.param("int8-activations", in_int8(A, 32) @ B, 0.1, 0.5, id="int8"),
        pytest.param("tf32", rounded(A, "fp16") @ rounded(B, "fp16"), 0.7, 2, id="tf32"),
    ],
)
def test_a_replay_of_the_shortcut_must_give_most_of_the_error(offer, result, inside, outside):
    product = Chain(A, ("MatMul", B))
    other = rms(result - product.right) * signs(16, 16)

    def is_offered(ratio):
        mixed = (result - product.right + ratio * other) / np.hypot(1, ratio)
        return product.offer(product.right + mixed) == offer

    assert_edge(is_offered, inside, outside)


def test_a_shortcut_that_ruins_the_result_is_a_fault():
    x = np.repeat(A, 2, axis=1)

    def is_offered(gap):
        """Pairs of weights nearly cancel, and fp16 loses much of what is left."""
        weight = np.repeat(near_one(32, 16), 2, axis=0) + normal(64, 16, seed=1, scale=gap)
        weight[::2] *= -1
        return Chain(x, ("MatMul", weight)).offer(x @ rounded(weight, "fp16"))

    assert_edge(is_offered, 5e-3, 1e-3)


def test_an_error_far_below_fp16_is_not_put_down_to_it():
    region = Chain(near_one(16, 16), *[("Mul", 1.01)] * 10)

    def is_suggested(error):
        return "fp16" in str(region.report(region.right * (1 + error * signs(16, 16))))

    assert_edge(is_suggested, 2e-4, 4e-5)


def test_a_long_region_shows_no_sign():
    outlying = A.copy()
    outlying[3] *= 20_000

    def is_offered(length):
        region = Chain(outlying, ("MatMul", B), *[("Mul", 1.01)] * round(length))
        return region.offer(strassen(outlying, B) * 1.01 ** round(length))

    assert_edge(is_offered, 4, 12)


def test_a_few_products_in_low_precision_are_faults_and_more_are_a_precision():
    weight = normal(32, 32, seed=1, scale=0.2)
    chain = Chain(A, *[("MatMul", weight)] * 7)

    def is_offered(count):
        value, dump = A, {}
        for at, name in enumerate(chain.tensors):
            is_low = at < count
            value = rounded(value, "fp16") @ rounded(weight, "fp16") if is_low else value @ weight
            dump[name] = value
        return chain.offer(value, dump)

    assert_edge(is_offered, 4, 2)


def test_an_error_in_one_row_is_not_the_rounding_of_a_precision():
    product = Chain(near_one(32, 32), ("Mul", 1.3))
    in_one_row = signs(32, 32) * (np.arange(32) == 5)[:, None]

    def is_offered(error):
        return product.offer(rounded(product.right * (1 + error * in_one_row), "fp16")) == "fp16"

    assert_edge(is_offered, 3e-4, 1.2e-3)


def wavy_tanh(count, period, roughness=0.0, width=1):
    """Whether a tanh is taken for a fitted one, if its error is a wave over the sorted inputs."""
    count = round(count)
    tanh = Chain(np.linspace(0.5, 0.5 + width, count, dtype="f"), ("Tanh",))
    wave = np.sin(2 * np.pi * np.arange(count) / period) + roughness * normal(count)
    return tanh.offer(tanh.right + 1e-4 * wave / np.abs(wave).max()) == FITTED


def test_a_fitted_function_has_a_smooth_error():
    assert_edge(lambda roughness: wavy_tanh(300, 100, roughness), 0.1, 1)


@pytest.mark.parametrize(("width", "inside", "outside"), [(1, 200, 40), (20, 50, 10)])
def test_a_fitted_function_has_an_error_that_turns_slowly(width, inside, outside):
    assert_edge(lambda period: wavy_tanh(4000, period, width=width), inside, outside)


def test_an_error_that_is_nearly_a_factor_is_no_curve():
    x = np.linspace(-1, 1, 200, dtype="f")
    exp = Chain(x, ("Exp",))

    def is_offered(ripple):
        return exp.offer(exp.right * (1 + 1.1e-4 * (1 + ripple * np.sin(9 * x)))) == FITTED

    assert_edge(is_offered, 0.3, 0.12)


def test_only_a_short_pattern_shares_the_blame_for_a_curve():
    x = np.linspace(0.5, 1.5, 200, dtype="f")

    def shares_blame(length):
        chain = Chain(x, ("Tanh",), *[("Mul", 1.01)] * round(length))
        return chain.report(chain.right + 1e-2 * np.sin(9 * x), chain.tensors).causes[0].region

    assert_edge(shares_blame, 7, 14)


def test_an_approximation_touches_many_elements():
    softmax = Chain(near_one(20, 20), ("Softmax",))

    def is_offered(share):
        touched = np.random.default_rng(0).random((20, 20)) < share
        return softmax.offer(softmax.right * (1 + 1e-4 * signs(20, 20) * touched)) == FITTED

    assert_edge(is_offered, 0.3, 0.05)


def test_plain_rounding_around_one_wrong_element_is_no_approximation():
    softmax = Chain(near_one(20, 20), ("Softmax",))

    def is_offered(error):
        return softmax.offer(softmax.right * one_off(1 + error * signs(20, 20), 1e-4)) == FITTED

    assert_edge(is_offered, 4e-6, 8e-7)


def tiled_noise(tile=4, contrast=6.0, scatter=0.0, channels=8, length=192):
    """Whether noise that is stronger at the start of each tile is taken for Winograd's."""
    conv = Chain(normal(1, 2, length + 2), ("Conv", normal(channels, 2, 3, seed=1)))
    shape = conv.right.shape
    sizes = np.where(np.arange(length) % round(tile), 1 / contrast, 1)
    sizes = sizes * np.exp(-scatter * np.random.default_rng(0).random(shape))
    return conv.offer(conv.right + 2e-4 * sizes * signs(*shape)) == "winograd"


def test_winograds_noise_differs_clearly_within_a_tile():
    assert_edge(lambda contrast: tiled_noise(contrast=contrast), 4, 1.6)


def test_a_handful_of_errors_show_no_tiles():
    assert_edge(lambda channels: tiled_noise(channels=round(channels), length=24), 8, 1)


def test_winograds_tiles_are_small():
    assert_edge(lambda tile: tiled_noise(tile=tile), 7, 13)


def test_winograds_noise_is_alike_at_one_place_of_every_tile():
    assert_edge(lambda scatter: tiled_noise(scatter=scatter), 3, 12)


def leaking(contrast, columns=32):
    """Whether noise in one row, beside an outlying one, is taken for Strassen's."""
    x, columns = normal(32, 32), round(columns)
    x[3] *= 200_000
    product = Chain(x, ("MatMul", normal(32, columns, seed=1)))
    sizes = np.where(np.arange(32) == 0, 1, 1 / contrast)[:, None]
    return product.offer(product.right + 0.2 * sizes * (-1) ** np.arange(columns)) == "strassen"


def test_strassens_leak_stands_out_from_the_other_rows():
    assert_edge(leaking, 16, 4)


def test_a_handful_of_errors_show_no_leak():
    assert_edge(lambda columns: leaking(1e6, columns), 16, 4)

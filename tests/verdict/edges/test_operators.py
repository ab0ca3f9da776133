"""How far rounding may take one node."""

import numpy as np
import pytest

import tracediff
from tests.support.models import normal
from tests.verdict.edges.support import (
    EPS,
    EPS16,
    Chain,
    assert_edge,
    near_one,
    one_off,
    rms,
    signs,
)
from tests.verdict.kernels import Single

X = near_one(4, 16)
IMAGE, ONES, ZEROS = near_one(1, 2, 8, 8), np.ones(2, "f"), np.zeros(2, "f")
CONTRIB, HIDDEN = {"domain": "com.microsoft"}, {"hidden_size": 1}
PACKED = {"K": 64, "N": 4, "bits": 4, "block_size": 64, **CONTRIB}
# A node, and the error in eps of the result's root mean square at which one element turns wrong.
FAMILIES = {
    "Abs": (X, [], 32),
    "Div": (X, [3], 32),
    "Add": (X, [0.5], 32),
    "Range": (np.array(1, "f"), [1.16, 0.01], 64),
    "Sqrt": (X, [], 64),
    "Tanh": (X, [], 75),
    "Gelu": (X, [], 70),
    "Sin": (X, [], 75),
    "Exp": (X, [], 70),
    "Cosh": (X, [], 75),
    "ReduceSum": (X, [np.array([1])], 96),
    "AveragePool": (IMAGE, [{"kernel_shape": [4, 4]}], 96),
    "CumSum": (X, [np.array(1)], 80),
    "MatMul": (X, [near_one(16, 4, seed=1)], 96),
    "Conv": (IMAGE, [near_one(2, 2, 3, 3, seed=1), {"strides": [2, 2]}], 96),
    "Einsum": (X, [near_one(16, 4, seed=1), {"equation": "ij,jk->ik"}], 96),
    "Softmax": (near_one(4, 64), [], 96),
    "LogSoftmax": (near_one(4, 64), [], 110),
    "BatchNormalization": (IMAGE, [ONES, ZEROS, ZEROS, ONES], 32),
    "LayerNormalization": (normal(4, 256), [np.ones(256, "f")], 64),
    "InstanceNormalization": (normal(1, 2, 256), [ONES, ZEROS], 64),
    "SimplifiedLayerNormalization": (near_one(4, 256), [np.ones(256, "f")], 90),
    "Resize": (IMAGE, [np.zeros(0, "f"), np.float32([1, 1, 2, 2]), {"mode": "linear"}], 70),
    "SoftmaxCrossEntropyLoss": (
        normal(16, 64, scale=4),
        [np.arange(16), {"reduction": "none"}],
        220,
    ),
    "DFT": (normal(1, 16, 1), [], 200),
    "FusedGemm": (near_one(4, 64), [signs(64, 4) * np.eye(64, 4, dtype="f"), CONTRIB], 260),
    "RNN": (
        near_one(1, 64, 1),
        [np.full((1, 1, 1), 0.5, "f"), np.zeros((1, 1, 1), "f"), HIDDEN],
        360,
    ),
    "MatMulNBits": (
        near_one(4, 64),
        [np.full((4, 1, 32), 0x99, "u1"), np.ones(4, "f"), PACKED],
        170,
    ),
    "LpNormalization": (near_one(4, 64), [], 260),
}


@pytest.mark.parametrize("op", FAMILIES)
def test_one_element_may_be_off_by_its_familys_rounding(op):
    x, rest, turn = FAMILIES[op]
    single = Chain(x, (op, *rest))
    unit = EPS * rms(single.right)
    assert_edge(lambda n: single.passes(one_off(single.right, n * unit)), turn / 1.4, turn * 1.4)


def test_a_quantisers_scale_is_held_to_rounding():
    x = near_one(64)
    single = Single("DynamicQuantizeLinear", x, outputs=("y", "scale", "zero"))

    def passes(n):
        dump = {**single.trace, "scale": single.trace["scale"] * np.float32(1 + n * EPS)}
        return tracediff.compare(single.trace, dump).passed

    assert_edge(passes, 40, 110)


def test_a_quantised_value_flips_only_very_near_a_tie():
    def may_flip(distance):
        x = np.float32([10.05 * (1 - distance * EPS), 10.01, 10.02])
        single = Chain(x, ("QuantizeLinear", 0.1))
        return single.passes(one_off(single.right, 1, at=0))

    assert_edge(may_flip, 8, 70)


def test_many_flipped_ties_are_a_wrong_rule_and_not_chance():
    x = ((np.arange(60) + 0.5 - 1e-5) * np.float32(0.1)).astype("f")
    single = Chain(x, ("QuantizeLinear", 0.1))
    assert_edge(lambda count: single.passes(single.right + (np.arange(60) > 59 - count)), 6, 24)


def test_a_function_of_tiny_values_is_held_to_their_size():
    tanh = Chain(X * np.float32(1e-5), ("Tanh",))
    assert_edge(lambda share: tanh.passes(one_off(tanh.right, share * 1e-5)), 5e-4, 2e-3)


def test_a_faint_recurrent_state_may_be_off_by_a_gates_rounding():
    x, weights, _ = FAMILIES["RNN"]
    cell = Chain(x * np.float32(1e-5), ("RNN", *weights))
    assert_edge(lambda error: cell.passes(one_off(cell.right, error)), 3e-7, 1e-6)


def test_a_sine_loses_digits_with_its_angle():
    sine = Chain(X * 1000, ("Sin",))
    assert_edge(lambda error: sine.passes(one_off(sine.right, error)), 2.5e-4, 1e-3)


def test_no_mean_excuses_a_variance_that_is_a_percent_off():
    norm = Chain(normal(4, 256) + 300, ("LayerNormalization", np.ones(256, "f")))
    assert_edge(lambda share: norm.passes(norm.right * (1 + share)), 3e-3, 1.5e-2)


@pytest.mark.parametrize(
    "x",
    [
        pytest.param(np.float32([1, 1.1, 0.9, 4000]), id="an outlier"),
        pytest.param(np.float32([1, -4000, -4000, -4000]), id="a shallow mask"),
        pytest.param(np.float32([1, 80, -1e4, -1e4, -1e4]), id="a mask beside high scores"),
    ],
)
def test_large_values_do_not_widen_the_bound_of_a_small_one(x):
    product = Chain(x, ("Mul", 1.01))
    assert_edge(lambda error: product.passes(one_off(product.right, error, at=0)), 2e-6, 4e-4)


def test_a_normal_draw_stays_within_what_chance_gives():
    draw = Chain(X, ("RandomNormalLike",))
    assert_edge(lambda far: not draw.report(one_off(normal(4, 16) / 10, far)).causes, 6, 12)


def test_a_box_may_be_kept_only_if_its_overlap_ties_with_the_threshold():
    boxes, scores = np.float32([[[0, 0, 1, 1], [0, 0, 1, 0.5]]]), np.float32([[[0.9, 0.8]]])

    def may_keep_both(n):
        threshold = np.float32([0.5 * (1 - n * EPS)])
        nms = Chain(boxes, ("NonMaxSuppression", scores, np.array([2]), threshold))
        return nms.passes([[0, 0, 0], [0, 0, 1]])

    assert_edge(may_keep_both, 8, 40)


def fp16_product(rows):
    return Chain(near_one(rows, 64), ("MatMul", near_one(64, 16, seed=1)))


def test_one_fp16_element_may_be_a_few_steps_off():
    product = fp16_product(16)
    unit = EPS16 * rms(product.right)
    assert_edge(lambda n: product.passes(one_off(product.right, n * unit), precision="fp16"), 2, 4)


@pytest.mark.parametrize(
    ("pattern", "inside", "outside"),
    [pytest.param(signs(16, 16), 0.35, 0.8, id="noise"), pytest.param(1, 0.7, 1.3, id="a bias")],
)
def test_all_fp16_elements_together_may_be_off_by_far_less(pattern, inside, outside):
    product = fp16_product(16)

    def passes(n):
        return product.passes(product.right * (1 + n * EPS16 * pattern), precision="fp16")

    assert_edge(passes, inside, outside)


def test_one_fp16_row_may_be_off_by_less_than_one_element():
    product = fp16_product(32)
    in_one_row = signs(32, 16) * (np.arange(32) == 5)[:, None]

    def passes(n):
        return product.passes(product.right * (1 + n * EPS16 * in_one_row), precision="fp16")

    assert_edge(passes, 1, 1.9)


def test_a_few_fp16_values_near_a_pole_excuse_no_bias_in_the_others():
    x = near_one(400) * np.float32(0.3)
    x[::70] = 1.568
    tan = Chain(x, ("Tan",))
    assert_edge(lambda n: tan.passes(tan.right * (1 + n * EPS16), precision="fp16"), 4, 9)


def test_flushing_may_not_wipe_out_a_faint_fp16_tensor():
    smallest_normal = 2.0**-14

    def may_flush(largest):
        x = np.float16(np.array([0.5, largest]) * smallest_normal)
        return Chain(x, ("Neg",)).passes([0, -x[1]])

    assert_edge(may_flush, 32, 8)

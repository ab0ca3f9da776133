"""Bugs that real backends have had: each is blamed on its node alone, and explained."""

import numpy as np
import pytest

from benchmarks.explanations import FAULTS, Fault, model_of, single
from tests.explain.planting import Operator, changed, floats, ints, only_cause
from tests.support.backend import run_backend
from tests.support.models import make_model, node, normal

IMAGE = normal(1, 4, 9, 8)


def test_gelu_uses_erf_under_approximate_tanh():
    gelu = Operator("Gelu", normal(4, 32), approximate="tanh")
    assert (
        gelu.hypothesis(gelu.like(approximate="none"))
        == "attribute approximate ignored: behaves as approximate=none"
    )


def test_average_pool_counts_padding():
    pool = Operator("AveragePool", IMAGE, kernel_shape=[3, 3], pads=[1, 1, 1, 1])
    assert pool.hypothesis(pool.like(count_include_pad=1)) == "behaves as count_include_pad=1"


@pytest.mark.parametrize(("right", "wrong"), [("CRD", "DCR"), ("DCR", "CRD")])
def test_depth_to_space_mixes_up_its_modes(right, wrong):
    shuffle = Operator("DepthToSpace", normal(1, 12, 3, 5), blocksize=2, mode=right)
    assert shuffle.hypothesis(shuffle.like(mode=wrong)).endswith(f"behaves as mode={wrong}")


def test_gru_loses_linear_before_reset():
    weights = normal(1, 12, 3, seed=1), normal(1, 12, 4, seed=2), normal(1, 24, seed=3)
    gru = Operator("GRU", normal(5, 2, 3), *weights, hidden_size=4, linear_before_reset=1)
    assert gru.hypothesis(gru.like(linear_before_reset=0)).startswith(
        "attribute linear_before_reset ignored"
    )


@pytest.mark.parametrize(("own", "axis"), [({"axis": 1}, 1), ({}, 1), ({}, -1)])
def test_softmax_11_is_not_flattened(own, axis):
    softmax = Operator("Softmax", normal(2, 3, 5), opset=11, **own)
    assert softmax.hypothesis(softmax.like(opset=13, axis=axis)).startswith("follows opset 13")


@pytest.mark.parametrize(
    ("pads", "read"), [([0, 2, 0, 2], [0, 0, 2, 2]), ([1, 0, 2, 1], [1, 2, 0, 1])]
)
def test_conv_reads_pads_as_pairs(pads, read):
    conv = Operator("Conv", IMAGE, normal(5, 4, 3, 3, seed=1), pads=pads)
    assert conv.hypothesis(conv.like(pads=read)) == (
        f"pads in another order: behaves as pads={str(read).replace(' ', '')}"
    )


def test_pad_reads_its_input_as_pairs():
    pad = Operator("Pad", normal(3, 4), ints(0, 1, 2, 3))
    explanation = pad.hypothesis(pad.like(inputs=[normal(3, 4), ints(0, 2, 1, 3)]))
    assert explanation == "pads in another order: behaves as pads=[0,2,1,3]"


def test_reflect_pad_has_the_wrong_period():
    pad = Operator("Pad", IMAGE, ints(0, 0, 2, 3, 0, 0, 2, 3), mode="reflect")
    symmetric = np.pad(IMAGE, [(0, 0), (0, 0), (2, 2), (3, 3)], "symmetric")
    assert pad.hypothesis(lambda *_: symmetric).endswith("mirrors the input, edge included")


def test_resize_extrapolates_at_the_top_and_left():
    def extrapolated(y, x, *_):
        for axis in (2, 3):
            places = np.minimum(np.arange(2 * x.shape[axis]) / 2 - 0.25, x.shape[axis] - 1)
            low = np.clip(places.astype(int), 0, x.shape[axis] - 2)
            share = (places - low).reshape(-1, *[1] * (3 - axis))
            x = x.take(low, axis) * (1 - share) + x.take(low + 1, axis) * share
        return x.astype(np.float32)

    resize = Operator("Resize", IMAGE, None, floats(1, 1, 2, 2), mode="linear")
    assert resize.pattern(extrapolated) == "only the first row and column are wrong"


def test_resize_rounds_a_tie_the_wrong_way():
    resize = Operator("Resize", normal(1, 2, 6, 6), None, None, ints(1, 2, 15, 15))
    explanation = resize.hypothesis(resize.like(nearest_mode="round_prefer_ceil"))
    assert "behaves as nearest_mode=round_prefer_ceil" in explanation


def test_round_sends_halves_away_from_zero():
    rounding = Operator("Round", np.arange(-20, 20, dtype=np.float32) / 4)
    explanation = rounding.hypothesis(lambda y, x: np.trunc(x + np.copysign(0.5, x), dtype="f"))
    assert explanation == "only inputs at x.5 are wrong: they are rounded away from zero"


def test_mod_takes_the_dividends_sign():
    mod = Operator("Mod", np.arange(-9, 9), ints(4))
    assert mod.hypothesis(lambda y, a, b: np.fmod(a, b)) == "behaves as fmod=1"


def test_pow_breaks_on_negative_bases():
    power = Operator("Pow", normal(6, 10), floats(3))
    assert (
        power.hypothesis(lambda y, x, p: np.abs(x) ** p)
        == "only negative inputs are wrong: their sign is dropped"
    )
    assert power.hypothesis(lambda y, x, p: np.where(x < 0, np.nan, y)).startswith(
        "first NaN; only negative inputs are wrong; computed as exp(y * log(x))"
    )


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_square_overflows_in_layer_normalisation(dtype):
    x = normal(2, 4, 16, dtype=dtype)
    x[1, 2, 5] = 300

    def overflowing(y, x, scale, bias):
        y[1, 2] = bias
        return y

    norm = Operator("LayerNormalization", x, *normal(2, 16, seed=1, dtype=dtype))
    assert norm.hypothesis(overflowing) == (
        "first overflow: the square of 300 at [1,2,5] is past fp16's largest value, 65504"
    )


def test_a_square_overflows_in_an_undumped_node():
    feeds = {"x": normal(4, 16)}
    feeds["x"][2, 5] = 300
    nodes = [
        node("Mul", ["x", "x"], ["squares"], name="square"),
        node("ReduceMean", ["squares"], ["mean"], axes=[1]),
        node("Sqrt", ["mean"], ["root"]),
        node("Div", ["x", "root"], ["y"]),
    ]
    model = make_model(nodes, feeds, opset=17)
    tensors = run_backend(model, feeds, {"squares": lambda y, *_: np.where(y > 65504, np.inf, y)})
    cause = only_cause(model, feeds, {"y": tensors["y"]}, "y")
    assert cause.explanation == (
        "in square (Mul): first overflow: 90000 at [2,5] is past fp16's largest value, 65504"
    )


def test_tanh_gives_nan_for_large_inputs():
    tanh = Operator("Tanh", np.linspace(-60, 60, 241, dtype=np.float32))
    explanation = tanh.hypothesis(lambda y, x: np.where(x > 44.3, np.nan, y))
    assert explanation.startswith("first NaN; only inputs above 44 are wrong; computed as (exp")


def test_leftover_channels_are_wrong():
    conv = Operator("Conv", IMAGE, normal(11, 4, 3, 3, seed=1))
    assert conv.pattern(changed(np.s_[:, 8:])) == "only the last 3 channels are wrong"


def test_gemms_alpha_also_scales_the_bias():
    gemm = Operator("Gemm", normal(4, 6), normal(6, 5, seed=1), normal(5, seed=2), alpha=0.5)
    assert gemm.hypothesis(gemm.like(beta=0.5)) == "alpha also scales the bias: behaves as beta=0.5"


def test_a_fused_region_is_named_with_the_node_at_fault():
    feeds = {"x": normal(4, 6)}
    nodes = [
        node("Gemm", ["x", "w", "b"], ["product"], name="dense", alpha=0.5),
        node("Relu", ["product"], ["y"]),
    ]
    model = make_model(nodes, feeds, weights={"w": normal(6, 5, seed=1), "b": normal(5, seed=2)})
    tensors = run_backend(model, feeds, {"product": lambda y, x, w, b: (x @ w + b) / 2})
    cause = only_cause(model, feeds, {"y": tensors["y"]}, "y")
    assert [fused.name for fused in cause.region] == ["dense"]
    assert cause.explanation == "in dense (Gemm): alpha also scales the bias: behaves as beta=0.5"


def windows(x, size, pads=0, fill=0, stride=1):
    """Indexed [image, channel, row, column, kernel row, kernel column]."""
    widths = [(0, 0), (0, 0), *np.broadcast_to(pads, (2, 2))]
    padded = np.pad(x, widths, constant_values=fill)
    every = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (2, 3))
    return every[:, :, ::stride, ::stride]


def convolved(x, kernel):
    return np.asarray(np.einsum("ncijab,mcab->nmij", windows(x, kernel.shape[-1]), kernel))


def celu_gives_nan_for_large_inputs():
    """github.com/PINTO0309/onnx2tf/pull/603"""
    x = normal(4, 64) * 45
    return single("Celu", x, x * (x > 0) + (np.exp(x) - 1) * (x <= 0))


def pad_is_fused_into_a_pool_that_does_not_count_it():
    """github.com/microsoft/onnxruntime/issues/22177"""
    x = normal(1, 3, 8, 8)
    nodes = [
        node("Pad", ["x", "pads"], ["padded"]),
        node("AveragePool", ["padded"], ["y"], kernel_shape=[3, 3]),
    ]
    actual = np.nanmean(windows(x, 3, 1, np.nan), (4, 5))
    return Fault(nodes, x, {"pads": np.array([0, 0, 1, 1] * 2)}, actual)


def bias_is_multiplied():
    """github.com/onnx/onnx-mlir/pull/154"""
    x, kernel, bias = normal(1, 3, 8, 8), normal(4, 3, 3, 3), normal(4)
    return single("Conv", x, convolved(x, kernel) * bias[:, None, None], kernel, bias)


def weights_are_packed_16_wide_and_read_4_wide():
    """github.com/microsoft/onnxruntime/issues/20030"""
    x, weight = normal(5, 12), normal(12, 16)
    read = weight.reshape(4, 12, 4).swapaxes(0, 1).reshape(12, 16)
    return single("MatMul", x, x @ read, weight)


def requantised_result_is_not_clamped():
    """github.com/tinygrad/tinygrad/pull/8574"""
    x = (normal(1, 3, 8, 8) * 40 + 128).clip(0, 255).astype(np.uint8)
    kernel, zero = (normal(4, 3, 3, 3) * 30).astype(np.int8), np.uint8(128)
    scales = np.array([0.02, 0.01, 0.0137], np.float32)
    exact = convolved(x - 128.0, kernel) * scales[0] * scales[1] / scales[2]
    actual = (exact.round() + 128).astype(np.int64).astype(np.uint8)
    weights = scales[0], zero, kernel, scales[1], np.int8(0), scales[2], zero
    return single("QLinearConv", x, actual, *weights)


def zero_point_is_added_before_rounding():
    """github.com/intel/onnxruntime/issues/707"""
    x = np.arange(-32, 32, dtype=np.float32) / 4
    return single("QuantizeLinear", x, (x + 23).round().astype(np.int8), np.float32(1), np.int8(23))


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (bias_is_multiplied, "the bias (input B) is multiplied with the result"),
        (pad_is_fused_into_a_pool_that_does_not_count_it, "it is merged into the pads of"),
        (
            weights_are_packed_16_wide_and_read_4_wide,
            "panels of 16 columns, but read in panels of 4",
        ),
        (requantised_result_is_not_clamped, "wraps around in uint8, where it should saturate"),
        (celu_gives_nan_for_large_inputs, "its overflow leaks through as NaN"),
        (zero_point_is_added_before_rounding, "the zero point is added before the rounding"),
        (FAULTS["onnx/onnx/issues/7805"], "there, behaves as alpha=0, not 0.2"),
        (FAULTS["onnx/onnx/issues/7570"], "rounds down, not toward zero"),
        (FAULTS["microsoft/onnxruntime/issues/6906"], "the function that ONNX gives for it"),
        (FAULTS["openvinotoolkit/openvino/issues/37766"], "and then pass through float32"),
        (FAULTS["NervanaSystems/ngraph/pull/3176"], "reversed together with its padding"),
    ],
)
def test_a_fault_that_is_rebuilt_in_numpy(build, expected):
    with np.errstate(all="ignore"):
        fault = build()
    cause = only_cause(model_of(fault), {"x": fault.x}, {"y": fault.actual}, "y")
    assert cause.is_reproduced
    assert expected in cause.explanation


def test_nan_is_no_offset():
    product = Operator("MatMul", normal(4, 6), normal(6, 5))
    assert product.pattern(lambda y, *_: y * np.nan) == "first NaN; every element is NaN"

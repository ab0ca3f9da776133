"""The faults to plant, and what each should be explained as."""

from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from benchmarks.accuracy.planting import Fault, Site

FAULTS: list[Fault] = []
Plant = Callable[[Site], str | None]


def fault(ops: str, explanation: str | None, known: bool = True) -> Callable[[Plant], Plant]:
    """Register a fault of these operators; "" means any."""

    def register(plant: Plant) -> Plant:
        def where_it_applies(site: Site) -> str | None:
            return plant(site) if not ops or site.op in ops.split() else None

        FAULTS.append(Fault(plant.__name__.replace("_", " "), where_it_applies, explanation, known))
        return plant

    return register


@fault("Gelu", "approximate")
def gelu_in_its_other_form(site: Site) -> str | None:
    return site.again(
        approximate="none" if site.attributes.get("approximate") == "tanh" else "tanh"
    )


@fault("AveragePool", "count_include_pad=1")
def padding_counted(site: Site) -> str | None:
    return site.again(count_include_pad=1)


@fault("DepthToSpace", "mode")
def depth_order_mixed_up(site: Site) -> str | None:
    return site.again(mode="DCR" if site.attributes.get("mode") == "CRD" else "CRD")


@fault("GRU", "linear_before_reset")
def linear_before_reset_lost(site: Site) -> str | None:
    return site.again(linear_before_reset=0)


@fault("Softmax", "opset 13")
def softmax_not_flattened(site: Site) -> str | None:
    axis = site.attributes.get("axis", 1) % site.result.ndim
    if site.opset >= 13 or axis == site.result.ndim - 1:
        return None
    powers = site.add("Exp", site.inputs[0])
    return site.add("Div", powers, site.add("ReduceSum", powers, axes=[axis]))


@fault("Conv MaxPool", "pads")
def pads_read_as_pairs(site: Site) -> str | None:
    pads = site.attributes.get("pads", [])
    if len(pads) != 4 or pads[1] == pads[2]:
        return None
    return site.again(pads=[pads[0], pads[2], pads[1], pads[3]])


@fault("Conv MaxPool", "pads", known=False)
def padding_all_at_the_end(site: Site) -> str | None:
    pads = site.attributes.get("pads", [])
    if len(pads) != 4 or not pads[0]:
        return None
    return site.again(pads=[0, 0, pads[0] + pads[2], pads[1] + pads[3]])


@fault("Pad", "border")
def reflection_has_the_wrong_period(site: Site) -> str | None:
    if site.attributes.get("mode") != "reflect":
        return None
    pads = site.values[site.inputs[1]]
    indices = np.arange(site.values[site.inputs[0]].size).reshape(site.values[site.inputs[0]].shape)
    mirrored = np.pad(indices, pads.reshape(2, -1).T, "symmetric")
    return site.add("Gather", site.add("Reshape", site.inputs[0], np.array([-1])), mirrored)


@fault("Resize", "first row and column")
def coordinates_extrapolated(site: Site) -> str | None:
    if site.attributes.get("mode") != "linear" or site.result.ndim != 4:
        return None
    edge = np.zeros(site.result.shape, bool)
    edge[..., 0, :] = edge[..., 0] = True
    inner = np.roll(site.result, (-1, -1), (2, 3))
    return site.add("Add", site.again(), edge * (site.result - inner) / 4)


@fault("Resize", "nearest_mode")
def tie_rounded_the_wrong_way(site: Site) -> str | None:
    is_nearest = site.attributes.get("mode", "nearest") == "nearest"
    return site.again(nearest_mode="round_prefer_ceil") if is_nearest else None


@fault("Round", r"x\.5|away from zero")
def halves_rounded_away(site: Site) -> str | None:
    size = site.add("Floor", site.add("Add", site.add("Abs", site.inputs[0]), 0.5))
    return site.add("Mul", size, site.add("Sign", site.inputs[0]))


@fault("Mod", "fmod=1")
def mod_takes_the_dividends_sign(site: Site) -> str | None:
    a, b = site.inputs
    return site.add("Sub", a, site.add("Mul", site.add("Div", a, b), b))


@fault("Pow", "negative")
def pow_breaks_on_negative_bases(site: Site) -> str | None:
    base, exponent = site.inputs
    if site.values[exponent].dtype != np.float32:
        return None
    return site.add("Exp", site.add("Mul", site.add("Log", base), exponent))


@fault("Tanh", "NaN")
def tanh_overflows(site: Site) -> str | None:
    limit = float(np.quantile(site.values[site.inputs[0]], 0.99))
    is_large = site.add("Greater", site.inputs[0], limit)
    return site.add("Where", is_large, float("nan"), site.again())


@fault("Conv Relu Add", "last .*channel")
def leftover_channels_wrong(site: Site) -> str | None:
    if site.result.ndim != 4 or site.result.shape[1] < 8 or site.result.min() < -1e30:
        return None
    noise = np.zeros_like(site.result)
    noise[:, -3:] = site.random.normal(0, site.result.std(), noise[:, -3:].shape)
    return site.add("Add", site.again(), noise)


@fault("Gemm", "alpha|beta")
def alpha_scales_the_bias(site: Site) -> str | None:
    alpha = site.attributes.get("alpha", 1.0)
    return site.again(beta=alpha) if alpha != 1 else None


@fault("MatMul Gemm Conv", "transposed|transB")
def weight_transposed(site: Site) -> str | None:
    weight = site.values[site.inputs[1]]
    if not site.is_fixed(site.inputs[1]) or not weight.shape[-1] == weight.shape[-2] > 1:
        return None
    return site.again(site.inputs[0], weight.swapaxes(-1, -2).copy(), *site.inputs[2:])


@fault("Conv", "flipped")
def kernel_flipped(site: Site) -> str | None:
    weight = site.values[site.inputs[1]]
    flipped = np.flip(weight, tuple(range(2, weight.ndim))).copy()
    return site.again(site.inputs[0], flipped, *site.inputs[2:]) if weight.shape[-1] > 1 else None


@fault("Sub Div", "swapped")
def operands_swapped(site: Site) -> str | None:
    return site.again(*reversed(site.inputs)) if site.result.dtype == np.float32 else None


@fault("Conv Gemm LayerNormalization", "left out|dropped|beta=0|ignored")
def bias_left_out(site: Site) -> str | None:
    return site.again(*site.inputs[:2]) if len(site.inputs) == 3 else None


@fault("LayerNormalization BatchNormalization InstanceNormalization Add", "epsilon|1e-05|0.001")
def wrong_epsilon(site: Site) -> str | None:
    if site.op != "Add":
        return site.again(epsilon=1e-5 if site.attributes.get("epsilon", 1e-5) < 1e-6 else 1e-3)
    constant = site.values[site.inputs[1]]
    return site.again(site.inputs[0], 1e-5) if constant.size == 1 and 0 < constant < 1e-6 else None


@fault("Conv MatMul Relu Softmax", "order|transposed")
def output_in_another_axis_order(site: Site) -> str | None:
    if site.result.ndim != 4 or min(site.result.shape[1:]) < 2:
        return None
    channels_last = site.add("Transpose", site.again(), perm=[0, 2, 3, 1])
    return site.add("Reshape", channels_last, np.array(site.result.shape))


@fault("", "factor|times|1.02|alpha")
def constant_factor(site: Site) -> str | None:
    return site.add("Mul", site.again(), 1.02) if _is_wide(site) else None


@fault("", "contents|holds|input|nothing")
def buffer_holds_another_tensor(site: Site) -> str | None:
    if not _is_wide(site) or not site.inputs or site.is_fixed(site.inputs[0]):
        return None
    return site.inputs[0] if site.values[site.inputs[0]].shape == site.result.shape else None


@fault("Erf", "tanh", known=False)
def erf_by_its_tanh_form(site: Site) -> str | None:
    x = site.inputs[0]
    cubic = site.add("Mul", site.add("Mul", site.add("Mul", x, x), x), 0.08943)
    return site.add("Tanh", site.add("Mul", site.add("Add", x, cubic), 2 / np.pi**0.5))


@fault("", "one element", known=False)
def one_element_a_percent_off(site: Site) -> str | None:
    if not _is_wide(site):
        return None
    return site.scaled_where(tuple(site.random.integers(site.result.shape)), 1.01)


@fault("", "offset|plus|added", known=False)
def constant_offset(site: Site) -> str | None:
    usual = np.abs(site.result[np.abs(site.result) < 1e4]) if _is_wide(site) else np.zeros(0)
    return site.add("Add", site.again(), float(usual.mean()) / 100) if usual.size else None


@fault("Conv MatMul Gemm Softmax LayerNormalization Add", "fp16|float16", known=False)
def result_rounded_to_fp16(site: Site) -> str | None:
    if not _is_wide(site) or np.abs(site.result).max() > 6e4:
        return None
    half = site.add("Cast", site.again(), to=TensorProto.FLOAT16)
    return site.add("Cast", half, to=TensorProto.FLOAT)


@fault("MatMul", "terms is left out", known=False)
def last_term_of_the_sum_skipped(site: Site) -> str | None:
    keep = np.ones(site.values[site.inputs[0]].shape[-1], np.float32)
    keep[-1] = 0
    return site.again(site.add("Mul", site.inputs[0], keep), site.inputs[1])


@fault("", "all zero", known=False)
def one_row_left_zero(site: Site) -> str | None:
    if not _is_wide(site) or site.result.ndim < 2:
        return None
    return site.scaled_where(tuple(site.random.integers(site.result.shape[:-1])), 0)


@fault("Relu", "LeakyRelu|negative", known=False)
def relu_leaks(site: Site) -> str | None:
    return site.again(op="LeakyRelu", alpha=0.01)


@fault("Gelu", "sigmoid|Sigmoid|QuickGelu", known=False)
def gelu_by_its_sigmoid_form(site: Site) -> str | None:
    x = site.inputs[0]
    return site.add("Mul", x, site.add("Sigmoid", site.add("Mul", x, 1.702)))


def _is_wide(site: Site) -> bool:
    return site.result.dtype == np.float32 and site.result.size >= 16 and site.op != "Constant"

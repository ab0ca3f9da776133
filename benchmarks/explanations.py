"""What tracediff says of twenty faults from public bug reports: python -m benchmarks.explanations

Each is rebuilt from its report as a small model, with numpy in the place of the faulty kernel.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

import tracediff
from tracediff.core.dtypes import Array


class Fault(NamedTuple):
    # The last node gives `y`, from the input `x` and the weights.
    nodes: list[NodeProto]
    x: Array
    weights: dict[str, Array]
    # What the backend gave for `y`.
    actual: Array
    opset: int = 19


# By the address of the report, under github.com.
FAULTS: dict[str, Callable[[], Fault]] = {}


def reported(address: str) -> Callable[[Callable[[], Fault]], Callable[[], Fault]]:
    return lambda build: FAULTS.setdefault(address, build)


def normal(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def single(op: str, x: Array, actual: Any, *weights: Any, opset: int = 19, **given: Any) -> Fault:
    names = ["" if value is None else f"w{at}" for at, value in enumerate(weights)]
    named = {name: np.asarray(value) for name, value in zip(names, weights, strict=True) if name}
    node = helper.make_node(op, ["x", *names], ["y"], **given)
    return Fault([node], x, named, np.asarray(actual), opset)


def windows(x: Array, size: int, pads: Any = 0, fill: float = 0, stride: int = 1) -> Array:
    """Indexed [image, channel, row, column, kernel row, kernel column]."""
    widths = [(0, 0), (0, 0), *np.broadcast_to(pads, (2, 2))]
    padded = np.pad(x, widths, constant_values=fill)
    every = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (2, 3))
    return every[:, :, ::stride, ::stride]


def convolved(x: Array, kernel: Array) -> Array:
    return np.asarray(np.einsum("ncijab,mcab->nmij", windows(x, kernel.shape[-1]), kernel))


@reported("PINTO0309/onnx2tf/pull/603")
def celu_gives_nan_for_large_inputs() -> Fault:
    x = normal(4, 64) * 45
    return single("Celu", x, x * (x > 0) + (np.exp(x) - 1) * (x <= 0))


@reported("apache/tvm/issues/18698")
def axes_attribute_is_lost_to_a_later_opset() -> Fault:
    x = normal(1, 6, 4, 9)
    return single("ReduceMean", x, x.mean(), opset=11, axes=[2], keepdims=0)


@reported("microsoft/onnxruntime/issues/22177")
def pad_is_fused_into_a_pool_that_does_not_count_it() -> Fault:
    x = normal(1, 3, 8, 8)
    nodes = [
        helper.make_node("Pad", ["x", "pads"], ["padded"]),
        helper.make_node("AveragePool", ["padded"], ["y"], kernel_shape=[3, 3]),
    ]
    actual = np.nanmean(windows(x, 3, 1, np.nan), (4, 5))
    return Fault(nodes, x, {"pads": np.array([0, 0, 1, 1] * 2)}, actual)


@reported("microsoft/onnxruntime/pull/2366")
def size_is_one_short_after_a_round_trip_through_the_scale() -> Fault:
    length, size = next(
        (length, size)
        for length in range(5, 50)
        for size in range(length, 99)
        if int(np.float32(size) / np.float32(length) * np.float32(length)) < size
    )
    x = normal(1, 2, 4, length)
    places = np.ceil((np.arange(size - 1) + 0.5) * length / size - 1).astype(int)
    return single("Resize", x, x[..., places.clip(0)], None, None, [1, 2, 4, size])


@reported("onnx/onnx-mlir/pull/1957")
def scales_are_cast_to_integers() -> Fault:
    x, scales = normal(1, 2, 4, 6), np.array([1, 1, 2.5, 2.5], np.float32)
    return single("Resize", x, x.repeat(2, 2).repeat(2, 3), None, scales)


@reported("PINTO0309/onnx2tf/pull/121")
def max_pool_is_padded_with_zeros() -> Fault:
    x = normal(1, 4, 9, 9)
    return single("MaxPool", x, windows(x, 3, 1).max((4, 5)), kernel_shape=[3, 3], pads=[1] * 4)


@reported("PINTO0309/onnx2tf/pull/151")
def divisor_overlooks_the_padding_on_the_far_side() -> Fault:
    x = normal(1, 8, 3, 12)
    counts = windows(np.ones_like(x), 9, 4, stride=4).sum((4, 5)) / 3 * 5
    actual = windows(x, 9, 4, stride=4).sum((4, 5)) / counts
    return single("AveragePool", x, actual, kernel_shape=[9, 9], pads=[4] * 4, strides=[4, 4])


@reported("root-project/root/pull/22438")
def pads_are_read_as_pairs() -> Fault:
    x = normal(1, 2, 6, 6)
    actual = windows(x, 2, [(0, 1), (0, 1)], -np.inf).max((4, 5))
    return single("MaxPool", x, actual, kernel_shape=[2, 2], pads=[0, 1, 0, 1])


@reported("onnx/onnx/issues/5236")
def ceil_mode_reads_past_the_input() -> Fault:
    x = np.abs(normal(1, 3, 7, 7)) % 1
    beyond = np.abs(normal(1, 3, 8, 8)) * 1e20
    beyond[..., :7, :7] = x
    actual = windows(beyond, 2, stride=2).max((4, 5))
    return single("MaxPool", x, actual, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)


@reported("onnx/onnx-mlir/pull/154")
def bias_is_multiplied() -> Fault:
    x, kernel, bias = normal(1, 3, 8, 8), normal(4, 3, 3, 3), normal(4)
    return single("Conv", x, convolved(x, kernel) * bias[:, None, None], kernel, bias)


@reported("microsoft/onnxruntime/issues/2247")
def nothing_is_reduced_without_axes() -> Fault:
    x = normal(4, 6)
    return single("ReduceMin", x, x, opset=11, keepdims=0)


@reported("microsoft/onnxruntime/issues/20030")
def weights_are_packed_16_wide_and_read_4_wide() -> Fault:
    x, weight = normal(5, 12), normal(12, 16)
    read = weight.reshape(4, 12, 4).swapaxes(0, 1).reshape(12, 16)
    return single("MatMul", x, x @ read, weight)


@reported("onnx/onnx-mlir/issues/3522")
def normalisation_returns_its_input() -> Fault:
    x = np.array([[1, 2, 3], [2, 4, 8]], np.float32)
    return single("LpNormalization", x, x, axis=1)


@reported("onnx/onnx-mlir/pull/367")
def hidden_state_is_updated_while_it_is_read() -> Fault:
    x, w, r = normal(5, 2, 3), normal(1, 6, 3) / 2, normal(1, 6, 6) / 2
    state, states = np.zeros((2, 6), np.float32), []
    for inputs in x:
        for unit in range(6):
            state[:, unit] = np.tanh(inputs @ w[0, unit] + state @ r[0, unit])
        states.append(state[None].copy())
    return single("RNN", x, states, w, r, hidden_size=6)


@reported("tinygrad/tinygrad/pull/4319")
def largest_end_becomes_zero() -> Fault:
    x = normal(4, 10)
    return single("Slice", x, x[:, :0], [2], [2**63 - 1], [1])


@reported("microsoft/onnxruntime/pull/24603")
def scalar_index_keeps_its_axis() -> Fault:
    x = normal(4, 5, 6)
    return single("Gather", x, x[:, [2]], 2, axis=1)


@reported("iree-org/iree/issues/20803")
def a_difference_is_folded_with_the_wrong_sign() -> Fault:
    x = normal(4, 8)
    nodes = [
        helper.make_node("Add", ["x", "one"], ["more"]),
        helper.make_node("Sub", ["x", "more"], ["y"]),
    ]
    return Fault(nodes, x, {"one": np.ones((), np.float32)}, np.ones_like(x))


@reported("root-project/root/issues/21539")
def alpha_is_outside_the_brackets() -> Fault:
    x = normal(4, 16)
    return single("Elu", x, np.where(x < 0, 0.5 * np.exp(x) - 1, x), alpha=0.5)


@reported("tinygrad/tinygrad/pull/8574")
def requantised_result_is_not_clamped() -> Fault:
    x = (normal(1, 3, 8, 8) * 40 + 128).clip(0, 255).astype(np.uint8)
    kernel, zero = (normal(4, 3, 3, 3) * 30).astype(np.int8), np.uint8(128)
    scales = np.array([0.02, 0.01, 0.0137], np.float32)
    exact = convolved(x - 128.0, kernel) * scales[0] * scales[1] / scales[2]
    actual = (exact.round() + 128).astype(np.int64).astype(np.uint8)
    weights = scales[0], zero, kernel, scales[1], np.int8(0), scales[2], zero
    return single("QLinearConv", x, actual, *weights)


@reported("intel/onnxruntime/issues/707")
def zero_point_is_added_before_rounding() -> Fault:
    x = np.arange(-32, 32, dtype=np.float32) / 4
    return single("QuantizeLinear", x, (x + 23).round().astype(np.int8), np.float32(1), np.int8(23))


def model_of(fault: Fault) -> ModelProto:
    kind = helper.np_dtype_to_tensor_dtype(fault.x.dtype)
    inputs = [helper.make_tensor_value_info("x", kind, fault.x.shape)]
    weights = [numpy_helper.from_array(value, name) for name, value in fault.weights.items()]
    graph = helper.make_graph(fault.nodes, "fault", inputs, [ValueInfoProto(name="y")], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", fault.opset)])


def main() -> None:
    reproduced = 0
    for address, build in FAULTS.items():
        with np.errstate(all="ignore"):
            fault = build()
        report = tracediff.compare(model_of(fault), {"y": fault.actual}, inputs={"x": fault.x})
        said = "no cause"
        for cause in report.causes:
            reproduced += cause.is_reproduced
            said = f"{'reproduced' if cause.is_reproduced else 'pattern'}: {cause.explanation}"
        print(f"{address}: {build.__name__.replace('_', ' ')}\n    {said}")
    print(f"{reproduced} of {len(FAULTS)} reproduced")


if __name__ == "__main__":
    main()

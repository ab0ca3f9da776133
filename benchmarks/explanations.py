"""What tracediff says of twenty faults from public bug reports: python -m benchmarks.explanations

Each is rebuilt from its report as a small model, with numpy in the place of the fault.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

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


def correct(op: str, *inputs: Array, **given: Any) -> Array:
    """What a sound kernel gives, for faults in how it is called."""
    fault = single(op, inputs[0], 0, *inputs[1:], **given)
    return np.asarray(ReferenceEvaluator(model_of(fault)).run(None, {"x": fault.x})[0])  # type: ignore[index]


def recurrent_operands(gates: int) -> tuple[Array, Array, Array]:
    return normal(7, 3, 9), normal(1, gates * 5, 9) / 2, normal(1, gates * 5, 5) / 2


def within(lengths: Array) -> Array:
    """Which of a recurrent operator's results belong to a sequence."""
    return (np.arange(7)[:, None] < lengths)[:, None, :, None]


@reported("NVIDIA/TensorRT/issues/4756")
def one_group_is_normalised_by_channel() -> Fault:
    x, scale, bias = normal(2, 4, 5, 5), normal(4), normal(1, 4)[0]
    actual = correct("InstanceNormalization", x, scale, bias)
    return single("GroupNormalization", x, actual, scale, bias, opset=21, num_groups=1)


@reported("onnx/onnx/issues/7805")
def loop_over_channels_counts_samples() -> Fault:
    x = normal(1, 5, 5, 5)
    squares = np.zeros_like(x)
    squares[:, 0] = np.square(x[:, :2]).sum(1)
    actual = x / (2 + 0.2 / 3 * squares) ** 0.5
    return single("LRN", x, actual, size=3, alpha=0.2, beta=0.5, bias=2.0)


@reported("onnx/onnx-tensorrt/issues/1034")
def two_sums_share_one_axis() -> Fault:
    x = normal(4, 2)
    nodes = [
        helper.make_node("CumSum", ["x", "down"], ["other"]),
        helper.make_node("CumSum", ["x", "across"], ["y"]),
    ]
    return Fault(nodes, x, {"down": np.array(0), "across": np.array(1)}, x.cumsum(0))


@reported("apache/tvm/issues/19437")
def axis_is_always_zero() -> Fault:
    x = np.arange(1, 13, dtype=np.float32).reshape(3, 4)
    return single("CumSum", x, x.cumsum(0), np.int32(1))


@reported("NVIDIA/TensorRT/issues/4513")
def reverse_makes_no_difference() -> Fault:
    x = normal(3, 4, 5)
    return single("CumSum", x, x.cumsum(0), 0, reverse=1)


@reported("apple/coremltools/pull/1004")
def k_is_ignored() -> Fault:
    x, nodes = normal(4, 10), [helper.make_node("TopK", ["x", "k"], ["y", "indices"])]
    return Fault(nodes, x, {"k": np.array([3])}, x.max(1, keepdims=True))


@reported("apache/tvm/pull/7364")
def indices_are_int32() -> Fault:
    x = normal(6, 10)
    return single("ArgMax", x, x.argmax(1, keepdims=True).astype(np.int32), axis=1)


@reported("microsoft/onnxruntime/issues/10726")
def sides_are_joined_by_max_and_min() -> Fault:
    x = normal(1, 2, 3, 4)
    actual = -3 * (np.maximum(x, 0) + np.minimum(-2 * np.expm1(x), 0))
    return single("Selu", x, actual, alpha=-2.0, gamma=-3.0)


@reported("openvinotoolkit/openvino/issues/37766")
def int64_is_cut_to_int32_and_divided_in_float32() -> Fault:
    x = np.array([2**62, 2**40, 2**31, 2**31 - 1])
    actual = x.astype(np.int32).astype(np.float32) / np.float32(11)
    return single("Div", x, actual.astype(np.int64), [11] * 4)


@reported("openvinotoolkit/openvino/issues/35838")
def integer_power_is_taken_in_float32() -> Fault:
    x, powers = np.array([13, 17, 19, 23]), np.array([8, 7, 7, 6])
    return single("Pow", x, (x**powers).astype(np.float32).astype(np.int64), powers)


@reported("onnx/onnx/issues/7570")
def integer_division_rounds_down() -> Fault:
    x, divisors = np.array([8, -8, 7, -7]), np.array([-3, 3, -2, 2])
    return single("Div", x, x // divisors, divisors)


@reported("microsoft/onnxruntime/issues/19298")
def integer_power_falls_just_short() -> Fault:
    x, powers = np.random.default_rng(0).integers(1, 6, (2, 1, 1, 64, 64), np.int32)
    actual = np.where(x == 3, np.nextafter(x**powers, 0), x**powers)
    return single("Pow", x, actual.astype(np.int32), powers)


@reported("onnx/tensorflow-onnx/issues/600")
def transpose_is_moved_past_a_concat_whose_axis_becomes_1() -> Fault:
    x, other = normal(2, 3, 4, 5), normal(2, 4, 5, 3)
    nodes = [
        helper.make_node("Transpose", ["x"], ["moved"], perm=[0, 2, 3, 1]),
        helper.make_node("Concat", ["moved", "other"], ["y"], axis=0),
    ]
    return Fault(nodes, x, {"other": other}, np.concatenate([x.transpose(0, 2, 3, 1), other], 3))


@reported("microsoft/onnxruntime/issues/6906")
def negative_alpha_exchanges_the_sides() -> Fault:
    x = normal(4, 16)
    return single("Celu", x, np.where(x < 0, x, -0.5 * np.expm1(x / -0.5)), alpha=-0.5)


@reported("tracel-ai/burn-onnx/pull/121")
def alpha_and_gamma_are_ignored() -> Fault:
    x = normal(4, 16)
    return single("Selu", x, correct("Selu", x), alpha=2.0, gamma=3.0)


@reported("ai-on-browser/ai-on-browser.github.io/issues/503")
def alpha_has_no_default() -> Fault:
    return single("Gemm", normal(4, 6), np.full((4, 5), np.nan, "f"), normal(6, 5), normal(5))


@reported("onnx/onnx-tensorflow/issues/342")
def reverse_run_starts_in_the_padding_and_stops_early() -> Fault:
    (x, w, r), lengths = recurrent_operands(3), np.array([7, 4, 5], np.int32)
    actual = (correct("GRU", x[::-1], w, r, hidden_size=5) * within(lengths))[::-1]
    return single("GRU", x, actual, w, r, None, lengths, hidden_size=5, direction="reverse")


@reported("microsoft/onnxruntime/pull/1193")
def steps_past_the_longest_sequence_are_not_written() -> Fault:
    (x, w, r), lengths = recurrent_operands(4), np.array([5, 3, 4], np.int32)
    actual = correct("LSTM", x, w, r, hidden_size=5) * within(lengths)
    actual[5:] = normal(2, 1, 3, 5)
    return single("LSTM", x, actual, w, r, None, lengths, hidden_size=5)


@reported("PINTO0309/onnx2tf/pull/287")
def reverse_run_is_not_turned_back() -> Fault:
    x, w, r = recurrent_operands(4)
    actual = correct("LSTM", x[::-1], w, r, hidden_size=5)
    return single("LSTM", x, actual, w, r, hidden_size=5, direction="reverse")


@reported("NervanaSystems/ngraph/pull/3176")
def padding_is_reversed_with_the_sequence() -> Fault:
    (x, w, r), lengths = recurrent_operands(4), np.array([7, 4, 5], np.int32)
    actual = (correct("LSTM", x[::-1], w, r, hidden_size=5) * within(lengths))[::-1]
    return single("LSTM", x, actual, w, r, None, lengths, hidden_size=5, direction="reverse")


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

"""The size of what an operator adds up for each element, which its rounding error follows."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tracediff.core.dtypes import Array, computable
from tracediff.core.graph import Node

if TYPE_CHECKING:
    from tracediff.verdict.operation import Operation

# An approximation of a bounded function, such as tanh, aims at an absolute error, as if every
# result were 1. That would excuse anything in a tensor of tiny results, so the magnitude is also
# capped at this many times the largest result.
_FLOOR_REACH = 256
# The least magnitude of a recurrent state. A sigmoid that is computed from tanh is off by about an
# eps, even where its result is near zero.
_LEAST_GATE = 1 / 16
# The weight of the error that comes from rounding a function's argument. It is small, since the
# rule's limit, which multiplies it, is many roundings.
_ARGUMENT_SHARE = 1 / 8


def of_result(operation: Operation) -> Array:
    return np.abs(operation.result)


def of_operands(operation: Operation) -> Array:
    return sum(map(operation.size, range(len(operation.inputs))), np.zeros((), np.float32))


def of_one(operation: Operation) -> Array:
    return np.maximum(np.abs(operation.result), 1)


def of_bounded_function(operation: Operation) -> Array:
    return np.maximum(np.abs(operation.result), _floor(operation))


def of_gated_state(operation: Operation) -> Array:
    return np.maximum(of_bounded_function(operation), _LEAST_GATE)


def of_gate(operation: Operation) -> Array:
    """The input times a bounded function of it."""
    return np.maximum(np.abs(operation.result), of_operands(operation) * _floor(operation))


def _floor(operation: Operation) -> float:
    return min(1.0, _FLOOR_REACH * operation.largest)


def of_angle(operation: Operation) -> Array:
    return _floor(operation) + operation.size(0) * _ARGUMENT_SHARE


def of_exponential(operation: Operation) -> Array:
    size = np.abs(operation.result)
    return size * (1 + np.abs(np.log(size)) * _ARGUMENT_SHARE)


def of_hyperbolic(operation: Operation) -> Array:
    """Half the sum of the two exponentials."""
    return np.hypot(operation.result, 1) * of_angle(operation)


def of_terms(operation: Operation) -> Array:
    """The operator on the absolute values of its inputs: for MatMul, abs(a) @ abs(b)."""
    return np.abs(operation.rerun(operation.changed(np.abs)))


def of_random_terms(operation: Operation) -> Array:
    """What independent errors in the terms add up to: the root of their squares."""
    squares = operation.changed(np.square)
    for position, factor in (0, "alpha"), (2, "beta"):  # Gemm applies each only once.
        if factor in operation.node.attributes and position < len(squares):
            squares[position] = operation.size(position) ** 2 * abs(
                operation.node.attributes[factor]
            )
    return np.sqrt(np.abs(operation.rerun(squares)))


def of_packed_terms(operation: Operation) -> Array:
    """A kernel may multiply by the unsigned codes, and take the zero point off the sum."""
    _, codes, _, _, groups, *_ = *operation.inputs, None, None
    squares = [np.square(operation.size(at)) for at in (0, 2)]
    # With codes of zero, every weight is its scale times the default zero point.
    sums = operation.rerun([squares[0], np.zeros_like(codes), squares[1], None, groups])
    return np.sqrt(np.abs(sums) * 2 ** (operation.node.attributes.get("bits", 4) - 1))


def of_batch_normalisation(operation: Operation) -> Array:
    x, scale, bias, mean, variance = map(operation.size, range(5))
    return np.abs(operation.rerun([x, scale, bias, -mean, variance]))


def of_spectrum(operation: Operation) -> Array:
    """A fast transform spreads its rounding over all frequencies, however little each holds."""
    node = operation.node
    axis = (
        -2 if node.op == "STFT" else node.attributes.get("axis", 1 if operation.opset < 20 else -2)
    )
    if node.op == "DFT" and len(operation.inputs) > 2 and operation.inputs[2] is not None:
        axis = operation.inputs[2].item()
    bins = operation.result.shape[axis]
    length = 2 * (bins - 1) if node.attributes.get("onesided", node.op == "STFT") else bins
    # Other lengths than powers of two go by Bluestein's chirp, whose angle grows with the length.
    angle = length * _ARGUMENT_SHARE / 8 if length & (length - 1) else 0
    return (1 + angle) * np.abs(operation.result).max((axis, -1), keepdims=True, initial=0)


def of_softmax(operation: Operation) -> Array:
    axes = softmax_axes(operation.node, operation.opset, operation.result.ndim)
    return operation.result.max(axes, keepdims=True)


def of_log_softmax(operation: Operation) -> Array:
    return 1 + operation.size(0) + np.abs(operation.result)


def softmax_axes(node: Node, opset: int, rank: int) -> tuple[int, ...]:
    if opset >= 13:
        return (node.attributes.get("axis", -1),)
    return tuple(range(node.attributes.get("axis", 1) % rank, rank))


def of_layer_normalisation(operation: Operation) -> Array:
    x = computable(operation.inputs[0])
    if operation.result.shape != x.shape:  # The mean or the inverse deviation.
        return np.abs(operation.result) + np.abs(x).mean()
    axes = tuple(range(operation.node.attributes.get("axis", -1) % x.ndim, x.ndim))
    return _standardised(x, axes, operation) * operation.size(1) + operation.size(2)


def of_channel_normalisation(operation: Operation) -> Array:
    x = computable(operation.inputs[0])
    groups = x.reshape(len(x), operation.node.attributes.get("num_groups", x.shape[1]), -1)
    scale, bias = operation.size(1)[:, None], operation.size(2)[:, None]
    sizes = _standardised(groups, (2,), operation).reshape(len(x), len(scale), -1)
    return (sizes * scale + bias).reshape(x.shape)


def _standardised(x: Array, axes: tuple[int, ...], operation: Operation) -> Array:
    variance = x.var(axes, np.float64, keepdims=True)
    deviation = np.sqrt(variance + float(operation.node.attributes.get("epsilon", 1e-5)))
    return (np.abs(x) + np.abs(x).mean(axes, keepdims=True)) / deviation.astype(x.dtype)


def of_interpolation(operation: Operation) -> Array:
    """A coordinate is rounded as a float, which moves the result along the steepest slope."""
    x = computable(operation.inputs[0]).astype(np.float64)
    slopes = [
        length * np.abs(np.diff(x, axis=axis)).max(initial=0)
        for axis, length in enumerate(x.shape)
        if length != operation.result.shape[axis]
    ]
    return np.abs(operation.result) + sum(slopes) * _ARGUMENT_SHARE / 2

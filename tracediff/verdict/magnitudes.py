"""The size of what an operator adds up for each element, which its rounding error follows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tracediff.core.dtypes import Array, Value, computable, is_float
from tracediff.core.graph import Node


@dataclass(frozen=True)
class Operation:
    """One output of a node, on known inputs."""

    node: Node
    opset: int
    inputs: Sequence[Value]
    result: Array
    # The same output on other inputs.
    rerun: Callable[[Sequence[Value]], Array]

    def size(self, index: int) -> Array:
        """The absolute values of an input; zero if it is omitted."""
        value = self.inputs[index] if index < len(self.inputs) else None
        return np.zeros((), np.float32) if value is None else np.abs(computable(value))

    def on_floats(self, change: Callable[[Array], Array]) -> Array:
        """The size of the result when every float input is changed."""
        changed = [
            change(computable(value)) if value is not None and is_float(value.dtype) else value
            for value in self.inputs
        ]
        return np.abs(computable(self.rerun(changed)))


# A function's slope times its argument's rounding counts for far less than its own error may.
_ARGUMENT_SHARE = 1 / 8


def of_result(operation: Operation) -> Array:
    return np.abs(operation.result)


def of_operands(operation: Operation) -> Array:
    return sum(map(operation.size, range(len(operation.inputs))), np.zeros((), np.float32))


def of_one(operation: Operation) -> Array:
    """Approximations of bounded functions and logarithms aim at an absolute error."""
    return np.maximum(np.abs(operation.result), 1)


def of_angle(operation: Operation) -> Array:
    return 1 + operation.size(0) * _ARGUMENT_SHARE


def of_exponential(operation: Operation) -> Array:
    size = np.abs(operation.result)
    return size * (1 + np.abs(np.log(size)) * _ARGUMENT_SHARE)


def of_hyperbolic(operation: Operation) -> Array:
    """Half the sum of the two exponentials."""
    return np.hypot(operation.result, 1) * of_angle(operation)


def of_terms(operation: Operation) -> Array:
    return operation.on_floats(np.abs)


def of_random_terms(operation: Operation) -> Array:
    """What independent errors in the terms add up to: the root of their squares."""
    return np.sqrt(operation.on_floats(np.square))


def of_batch_normalisation(operation: Operation) -> Array:
    x, scale, bias, mean, variance = map(operation.size, range(5))
    return np.abs(operation.rerun([x, scale, bias, -mean, variance]))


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

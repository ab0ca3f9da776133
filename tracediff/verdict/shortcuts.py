"""Accuracy that backends give up on purpose, and how much error each way can explain."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from tracediff.core.dtypes import Array, computable
from tracediff.core.graph import Node
from tracediff.core.precision import FLOAT32, FP16, Precision
from tracediff.verdict.allowance import Allowance, finite_or_zero, noise
from tracediff.verdict.magnitudes import of_random_terms
from tracediff.verdict.operation import Operation
from tracediff.verdict.rules import rule_for

# Winograd's error, in units of eps * sqrt(input channels) * the size of a tile's terms. This much
# counts as rounding: tiles up to 6 wide on the points 0, ±1, ±2 and ±1/2 stay within it.
_TEXTBOOK_WINOGRAD = 56
# The root mean square that `--allow winograd` accepts, in the same units. MNN's tiles, on the
# points 0, ±1, ±2 and ±3, reach 125.
_WINOGRAD_DEVIATION = 200
# The transforms themselves round as much as a sum over this many channels.
_TRANSFORM_CHANNELS = 16
# The same for a narrow type, in its eps. Backends use only small tiles there.
_NARROW_WINOGRAD_DEVIATION = 4
# The worst element, as a multiple of the root mean square. It is high because a tile's corner is
# five times as noisy as the tile's average.
_WINOGRAD_PEAK = 32
_LONGEST_TILE = 8
# A root mean square, in units of eps * the size of the largest element's terms.
_STRASSEN_DEVIATION = 4
# The root mean square error allowed for rounding one partial sum, in eps of fp16.
_FP16_DEVIATION = 0.42
# The worst element of noise that sums many roundings, as a multiple of its root mean square.
_SUM_PEAK = 4
# A function that is off by more than this share of its largest result is wrong, not approximate.
_MOST_APPROXIMATION = 0.01

# The absolute errors that WGSL and Vulkan allow.
_GPU_SINE, _GPU_ARCSINE, _GPU_TANH, _GPU_LOG = 2.0**-11, 6.8e-5, 1e-5, 2.0**-21
_GPU_ARCTANGENT = 4096 * FLOAT32.eps
# The absolute error that a fitted function may have. It admits a Pade tanh that is clamped at ±5
# (1e-4 off), but not Erf computed by the tanh form of Gelu (3.6e-4 off), which is a slip.
_FITTED = 1.5e-4


class KnownBound(Protocol):
    """What a shortcut may ask of the bound that it widens."""

    @property
    def operation(self) -> Operation: ...
    @property
    def precision(self) -> Precision: ...
    @property
    def terms(self) -> float: ...
    @property
    def size(self) -> Array: ...
    @property
    def random_terms(self) -> Array: ...


class Shortcut(NamedTuple):
    # What the backend does, as the report says it.
    description: str
    applies_to: Callable[[Node], bool]
    allowance: Callable[[KnownBound], Allowance]


def _is_tiled(node: Node) -> bool:
    steps = (*node.attributes.get("strides", ()), *node.attributes.get("dilations", ()))
    kernel = node.attributes.get("kernel_shape", (2,))
    return node.op == "Conv" and set(steps) <= {1} and max(kernel) > 1


def _tile_eps(operation: Operation) -> float:
    channels = operation.inputs[1].shape[1] + _TRANSFORM_CHANNELS
    return float(np.finfo(operation.result.dtype).eps) * math.sqrt(channels)


def _tile_terms(operation: Operation) -> Array | float:
    """The size of the terms in each element's tile, since rounding leaks within one."""
    x, weight = map(computable, operation.inputs[:2])
    if max(weight.shape[2:]) == 1:
        return 0.0
    # Fourth powers, so that one outlier counts for its whole tile. Halved, they are about the
    # mean square of data that has none.
    energy = np.square(np.square(x, dtype=np.float64))
    for axis in range(2, x.ndim):
        energy = _moving_mean(energy, axis, _LONGEST_TILE - 1)
    squares = [
        (np.sqrt(np.abs(energy)) / 2).astype(x.dtype),
        np.square(weight),
        *[None] * len(operation.inputs[2:]),
    ]
    return finite_or_zero(np.sqrt(np.abs(operation.rerun(squares))))


def _moving_mean(values: Array, axis: int, reach: int) -> Array:
    length = values.shape[axis]
    sums = np.insert(np.cumsum(finite_or_zero(values), axis), 0, 0, axis)
    starts = np.maximum(np.arange(length) - reach, 0)
    ends = np.minimum(np.arange(length) + reach + 1, length)
    counts = (ends - starts).reshape(-1, *[1] * (values.ndim - 1 - axis))
    return (sums.take(ends, axis) - sums.take(starts, axis)) / counts


def likely_winograd(bound: KnownBound) -> Array | float:
    """The usual error of the textbook forms."""
    if not _is_tiled(bound.operation.node):
        return 0.0
    return _TEXTBOOK_WINOGRAD / 8 * _tile_eps(bound.operation) * bound.random_terms


def textbook_winograd(operation: Operation) -> Array | float:
    """The error of Winograd's textbook forms, which counts as rounding and needs no flag."""
    if not _is_tiled(operation.node):
        return 0.0
    return _TEXTBOOK_WINOGRAD * _tile_eps(operation) * _tile_terms(operation)


def _winograd(bound: KnownBound) -> Allowance:
    narrow = _NARROW_WINOGRAD_DEVIATION * bound.precision.eps
    deviation = max(_WINOGRAD_DEVIATION * _tile_eps(bound.operation), narrow)
    return noise(deviation * _tile_terms(bound.operation), _WINOGRAD_PEAK)


def _is_matrix_product(node: Node) -> bool:
    is_pointwise = node.op == "Conv" and max(node.attributes.get("kernel_shape", (1,))) == 1
    return is_pointwise or node.op in ("Gemm", "MatMul")


def _strassen(bound: KnownBound) -> Allowance:
    """Strassen's product adds rows and columns before it multiplies.

    So the rounding of the largest values leaks into other rows, and a value meets other factors
    than its own. Every element is therefore allowed the error of the largest.
    """
    operation = bound.operation
    usual = np.sqrt(np.mean(np.square(operation.size(1), dtype=np.float64)))
    evened = [operation.inputs[0], np.full_like(operation.inputs[1], usual), *operation.inputs[2:]]
    mixed = finite_or_zero(of_random_terms(replace(operation, inputs=evened, whole=None)))
    largest = max(float(each.max(initial=0)) for each in (bound.random_terms, bound.size, mixed))
    return noise(_STRASSEN_DEVIATION * bound.precision.eps * largest, _SUM_PEAK)


def _is_long_sum(node: Node) -> bool:
    rule = rule_for(node)
    return rule.terms is not None and not rule.is_exact


def _fp16_sums(bound: KnownBound) -> Allowance:
    """Each partial sum is rounded. It grows from nothing to the result, or wanders by chance."""
    if bound.precision != FP16:
        return Allowance()
    partial_sums = np.hypot(bound.size / 3**0.5, bound.random_terms / 2**0.5)
    lost = FP16.eps * _FP16_DEVIATION * math.sqrt(bound.terms)
    # Only terms of one sign give a bias. Past this one, the sum has stopped growing.
    one_signed = bound.size.sum() / (bound.random_terms.sum() * math.sqrt(bound.terms))
    return noise(lost * partial_sums, _SUM_PEAK, lost / 2 * float(np.fmin(one_signed, 1)))


def _nothing(bound: KnownBound) -> Allowance:
    """No allowance, for a shortcut that replays imitate: exactly, or as noise in a region."""
    return Allowance()


# The absolute error of an approximated function, from its first input and its result's size.
FunctionError = Callable[[Array, Array], Any]


def _through_tanh(error: float) -> dict[str, FunctionError]:
    gates = ("BiasGelu", "FastGelu", "Gelu", "QuickGelu", "Swish")
    return {
        "Tanh": lambda x, size: error,
        "Sigmoid": lambda x, size: error / 2,
        "Mish": lambda x, size: error * np.abs(x),
        **dict.fromkeys(gates, lambda x, size: error / 2 * np.maximum(np.abs(x), size)),
    }


def _gpu_power(x: Array, size: Array) -> Array:
    """exp2(y * log2(x)): the exponent multiplies the logarithm's absolute error."""
    exponent = finite_or_zero(np.abs(np.log2(size) / np.log2(np.abs(x))))
    return size * exponent * _GPU_LOG


_GPU_FUNCTIONS: dict[str, FunctionError] = {
    **_through_tanh(_GPU_TANH),
    **dict.fromkeys(("Sin", "Cos"), lambda x, size: _GPU_SINE),
    **dict.fromkeys(("Asin", "Acos"), lambda x, size: _GPU_ARCSINE),
    "Tan": lambda x, size: _GPU_SINE * (1 + size) * np.hypot(1, size),
    "Atan": lambda x, size: _GPU_ARCTANGENT * size,
    "Log": lambda x, size: _GPU_LOG,
    "Pow": _gpu_power,
}
_FITTED_FUNCTIONS: dict[str, FunctionError] = {
    **_through_tanh(_FITTED),
    **dict.fromkeys(("Erf", "Elu", "Celu", "Selu", "Softplus"), lambda x, size: _FITTED),
    **dict.fromkeys(("Exp", "Softmax"), lambda x, size: _FITTED * size),
    "LogSoftmax": lambda x, size: _FITTED,
}


def _approximated(errors: dict[str, FunctionError], bound: KnownBound) -> Allowance:
    operation = bound.operation
    error = errors[operation.node.op](computable(operation.inputs[0]), bound.size)
    return Allowance(np.minimum(error, _MOST_APPROXIMATION * operation.largest))


def _functions(description: str, errors: dict[str, FunctionError]) -> Shortcut:
    return Shortcut(description, lambda node: node.op in errors, partial(_approximated, errors))


SHORTCUTS = {
    "fp16-weights": Shortcut(
        "weights stored in fp16, with float32 arithmetic",
        lambda node: not rule_for(node).picks,
        _nothing,
    ),
    "int8-activations": Shortcut(
        "activations quantised to int8 on the fly",
        lambda node: node.op in ("Gemm", "MatMul", "MatMulNBits"),
        _nothing,
    ),
    "fp16-sums": Shortcut("sums accumulated in fp16", _is_long_sum, _fp16_sums),
    "winograd": Shortcut("Winograd convolution with large tiles", _is_tiled, _winograd),
    "strassen": Shortcut("Strassen's matrix product", _is_matrix_product, _strassen),
    "gpu-functions": _functions("GPU functions, as exact as WGSL and Vulkan ask", _GPU_FUNCTIONS),
    "fitted-functions": _functions("fitted forms of tanh, erf or exp", _FITTED_FUNCTIONS),
}
APPROXIMATIONS = ("gpu-functions", "fitted-functions")

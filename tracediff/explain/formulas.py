"""Hypotheses: another well-known formula for the operator, or one that cancels or overflows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from tracediff.core.dtypes import Array, computable, is_float
from tracediff.explain.hypothesis import Hypothesis
from tracediff.explain.suspect import Suspect
from tracediff.explain.target import Target


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _erf_by_tanh(x: Array) -> Array:
    """What Gelu's tanh form puts in the place of erf."""
    return np.tanh(2 / math.sqrt(math.pi) * x * (1 + 2 * 0.044715 * x * x))


def _softplus(x: Array) -> Array:
    return np.log(np.exp(x) + 1)


def _softmax(x: Array, axes: tuple[int, ...], shift: Any = 0) -> Array:
    powers = np.exp(x - shift)
    return powers / powers.sum(axes, keepdims=True)


def _largest(x: Array, axes: tuple[int, ...]) -> Array:
    return np.asarray(x.max(axes, keepdims=True))


def _divisor(suspect: Suspect) -> Any:
    return suspect.attributes["alpha"] if suspect.node.op == "Celu" else 1


def _toward_zero(exact: Array, nearest: Array) -> Array:
    """`nearest`, moved one step toward zero where it was rounded away from it."""
    return np.where(
        abs(computable(nearest)) > abs(exact), np.nextafter(nearest, nearest * 0), nearest
    )


_TIES = "only inputs at x.5 are wrong: they are rounded"
_UNSHIFTED = "the maximum is not subtracted before exp, which overflows or underflows"
_PLAIN_SOFTPLUS = "log(1 + exp(x)) with no log1p, which overflows, and loses very negative inputs"
_Formulas = dict[str, dict[str, Callable[..., Any]]]
# By operator, then by explanation: a function of the operands that computes in their type.
_OF_OPERANDS: _Formulas = {
    "Erf": {
        "behaves as the tanh form of erf": _erf_by_tanh,
        "behaves as the sigmoid form of erf": lambda x: 2 * _sigmoid(1.702 * math.sqrt(2) * x) - 1,
    },
    "Gelu": {
        "behaves as its sigmoid form, x * sigmoid(1.702 x)": lambda x: x * _sigmoid(1.702 * x)
    },
    "Sigmoid": {
        "behaves as HardSigmoid with alpha=1/6": lambda x: np.clip(x / 6 + 0.5, 0, 1),
        "computed as exp(x) / (1 + exp(x)), which overflows": lambda x: np.exp(x) / (1 + np.exp(x)),
    },
    "Tanh": {
        "computed as (exp(2x) - 1) / (exp(2x) + 1), which overflows and cancels": lambda x: (
            (np.exp(2 * x) - 1) / (np.exp(2 * x) + 1)
        ),
        "computed as sinh(x) / cosh(x), which overflows": lambda x: (
            (np.exp(x) - np.exp(-x)) / (np.exp(x) + np.exp(-x))
        ),
    },
    "Softplus": {f"computed as {_PLAIN_SOFTPLUS}": _softplus},
    "Mish": {f"its softplus is {_PLAIN_SOFTPLUS}": lambda x: x * np.tanh(_softplus(x))},
    "Asinh": {
        "computed as log(x + sqrt(x * x + 1)), which cancels and overflows": lambda x: np.log(
            x + np.sqrt(x * x + 1)
        )
    },
    "Sqrt": {"behaves as 1 / Sqrt": lambda x: 1 / np.sqrt(x)},
    "Log": {
        "behaves as log2": np.log2,
        "behaves as log10": np.log10,
        "behaves as log1p": np.log1p,
    },
    "Exp": {"behaves as exp2": np.exp2},
    "Pow": {
        "only negative inputs are wrong: their sign is dropped": lambda x, y: abs(x) ** y,
        "computed as exp(y * log(x)), which gives NaN for negative inputs": lambda x, y: np.exp(
            y * np.log(x)
        ),
    },
    "Mod": {
        "the remainder is never negative, as in Euclidean division": lambda a, b: a % abs(b),
        "the remainder takes the divisor's sign": np.mod,
        "the quotient is rounded to nearest, as in IEEE's remainder": lambda a, b: (
            a - np.rint(a / b) * b
        ),
    },
    "Clip": {
        "the lower bound is applied last, so it wins where min > max": lambda x, low, high: (
            np.maximum(np.minimum(x, high), low)
        )
    },
    "BitShift": {
        "the amount is taken modulo the type's width (shifting left)": lambda x, amount: (
            x << (amount % (8 * x.itemsize))
        ),
        "the amount is taken modulo the type's width (shifting right)": lambda x, amount: (
            x >> (amount % (8 * x.itemsize))
        ),
    },
    "Concat": {
        "the inputs are joined end to end in memory, whatever the axis": lambda *parts: (
            np.concatenate(parts, None)
        )
    },
    "PRelu": {"computed as max(x, slope * x)": lambda x, slope: np.maximum(x, slope * x)},
    "Where": {
        "computed by multiplying with the mask, so NaN and Inf leak from the other side": (
            lambda condition, a, b: condition * a + ~condition * b
        )
    },
    "Floor": {"rounds toward zero": np.trunc},
    "Ceil": {"rounds toward zero": np.trunc},
    "Round": {
        f"{_TIES} away from zero": lambda x: np.where(
            abs(x) % 1 == 0.5, x + np.sign(x) / 2, x.round()
        ),
        f"{_TIES} up": lambda x: np.where(abs(x) % 1 == 0.5, x + 0.5, x.round()),
        "rounds toward zero": np.trunc,
    },
}
# Likewise, a function of the first input and of the axes that the operator works over.
_OVER_AXES: _Formulas = {
    "Softmax": {
        _UNSHIFTED: _softmax,
        "the whole tensor's maximum is subtracted, not each row's": lambda x, axes: _softmax(
            x, axes, x.max()
        ),
        "the division by the sum is left out": lambda x, axes: np.exp(x - _largest(x, axes)),
    },
    "LogSoftmax": {
        "computed as log(softmax(x)), which underflows to -Inf": lambda x, axes: np.log(
            _softmax(x, axes, _largest(x, axes))
        ),
        _UNSHIFTED: lambda x, axes: x - np.log(np.exp(x).sum(axes, keepdims=True)),
    },
    "ReduceLogSumExp": {_UNSHIFTED: lambda x, axes: np.log(np.exp(x).sum(axes))},
    "ReduceL2": {"the squares overflow or underflow": lambda x, axes: np.sqrt((x * x).sum(axes))},
    "Hardmax": {"every maximum of a tie gets a 1": lambda x, axes: x == _largest(x, axes)},
}


def other_formulas(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    op, operands = suspect.node.op, [computable(value) for value in suspect.operands.values()]
    if not operands or len(operands) < len(suspect.inputs) or (op == "Clip" and len(operands) < 3):
        return
    if any(value.dtype.kind not in "fiub" for value in operands):
        return
    for text, formula in _OF_OPERANDS.get(op, {}).items():
        yield Hypothesis(text, suspect.with_output(partial(formula, *operands)), "formula")
    x, right = operands[0], suspect.outputs[0]
    if op in ("Elu", "Celu", "Selu"):
        text = (
            "the negative side is computed for every input, and its overflow leaks through as NaN"
        )
        yield Hypothesis(
            text, suspect.with_output(lambda: right + 0 * np.exp(x / _divisor(suspect)))
        )
    if op == "LeakyRelu":
        largest = partial(np.maximum, x, suspect.attributes["alpha"] * x)
        yield Hypothesis("computed as max(x, alpha * x)", suspect.with_output(largest))
    if op == "Cast" and is_float(right.dtype) and x.dtype.kind == "f":
        yield Hypothesis(
            "rounds toward zero, not to nearest",
            suspect.with_output(partial(_toward_zero, x, right)),
        )
    for text, formula in _OVER_AXES.get(op, {}).items():
        yield Hypothesis(text, suspect.with_output(partial(formula, x, suspect.axes)), "formula")

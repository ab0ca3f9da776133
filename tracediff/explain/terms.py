"""The sums that an operator works out, each as terms that can be given weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tracediff.core.dtypes import Array, Value, computable, is_float
from tracediff.explain.normalisations import Normalisation
from tracediff.explain.operators import RECURRENT
from tracediff.explain.suspect import Suspect
from tracediff.explain.windows import sweeps_of
from tracediff.reference.ops.sliding import all_taps

_PRODUCTS = ("MatMul", "Gemm", "FusedMatMul", "FusedGemm", "MatMulNBits")
# Each with the position of its first input's zero point.
_INTEGER_PRODUCTS = {"MatMulInteger": 2, "QLinearMatMul": 2, "MatMulIntegerToFloat": 4}
# Each with the positions of its kernel and of the kernel's zero point.
_CONVOLUTIONS = dict.fromkeys(("Conv", "FusedConv", "ConvTranspose"), (1, 0))
_CONVOLUTIONS |= {"ConvInteger": (1, 3), "QLinearConv": (3, 5)}
_MEANS = ("ReduceMean", "GlobalAveragePool")
_GRID_AXES = ("plane", "row", "column")
_MOST_PRODUCTS = 1 << 23


class Terms(NamedTuple):
    """One of the sums that an operator computes. `noun` is what a term is called."""

    noun: str
    count: int  # type: ignore[assignment]
    # The cause's tensor if each term counted as often as its weight says.
    weighted: Callable[[Array], Value]
    # Which sum it is, where an operator has several.
    remark: str = ""
    # The terms of the results at these flat indices, if they are known without a run.
    products: Callable[[Array], Array | None] | None = None


def sums_in(suspect: Suspect) -> Iterator[Terms]:
    op, x = suspect.node.op, suspect.operands.get(0)
    if x is None or not x.ndim or computable(x).dtype.kind not in "fiu":
        return
    if op in _PRODUCTS:
        terms = _along(suspect, 0, [x.ndim - 1 - bool(suspect.attributes.get("transA"))])
        yield terms._replace(products=partial(_products, suspect) if op in _PRODUCTS[:2] else None)
    elif op in _INTEGER_PRODUCTS:
        zero = suspect.operands.get(_INTEGER_PRODUCTS[op], np.asarray(0))
        yield _along(suspect, 0, [x.ndim - 1], zero[:, None] if zero.ndim == 1 < x.ndim else zero)
    elif op in _CONVOLUTIONS and (position := _CONVOLUTIONS[op][0]) in suspect.operands:
        kernel, zero = suspect.operands[position], np.asarray(0)
        if op in ("ConvInteger", "QLinearConv"):
            zero = suspect.operands.get(_CONVOLUTIONS[op][1], zero).reshape(-1, *[1] * (x.ndim - 1))
        along = partial(_along, suspect, position, neutral=zero)
        yield along([int(op != "ConvTranspose")], noun="input channel")
        yield from _grid_terms(kernel.shape[2:], along(range(2, x.ndim)).weighted, "kernel ", "tap")
        if op != "ConvTranspose" and math.prod(kernel.shape[2:]) > 1:
            yield along(range(1, x.ndim))
    elif op in ("AveragePool", "MaxPool", "LpPool"):
        pooled = partial(_pooled, suspect)
        yield from _grid_terms(suspect.attributes["kernel_shape"], pooled, "kernel ", "tap")
    elif op in RECURRENT and suspect.operands.keys() >= {1, 2}:
        yield _along(suspect, 1, [2])._replace(remark=" in the product with W")
        yield _along(suspect, 2, [2])._replace(remark=" in the product with R")
    elif op == "Einsum":
        left, _, result = suspect.attributes["equation"].replace(" ", "").partition("->")
        letters = left.split(",")[0].rpartition(".")[2]
        for back, letter in enumerate(reversed(letters), 1):
            if letter not in result:
                yield _along(suspect, 0, [x.ndim - back])
    elif op in ("Softmax", "LogSoftmax", "LpNormalization"):
        count = math.prod(x.shape[axis] for axis in suspect.axes)
        yield Terms("term", count, partial(_renormalised, suspect), " in the denominator")
        yield _along(suspect, 0, suspect.axes, _neutral(op, x))
    elif normalisation := Normalisation.of(suspect):
        for remark, weighted in normalisation.weighted_forms().items():
            yield Terms("term", normalisation.rows.shape[1], weighted, remark)
    elif suspect.axes:
        terms = _along(suspect, 0, suspect.axes, _neutral(op, x))
        grid = [*_grid_terms([x.shape[axis] for axis in suspect.axes], terms.weighted)]
        yield from grid
        for terms in grid if op in _MEANS and is_float(x.dtype) else ():
            yield terms._replace(
                weighted=partial(_recounted, terms), remark=", also in their count"
            )


def _recounted(terms: Terms, weights: Array) -> Value:
    """A mean that also divides by the number of terms that it really summed."""
    return terms.weighted(weights * weights.size / weights.sum())


def _neutral(op: str, x: Array) -> Any:
    """The value of a term that changes nothing."""
    is_integer = x.dtype.kind in "iu"
    if "Max" in op or op.endswith(("LogSumExp", "max", "TopK")):
        return np.iinfo(x.dtype).min if is_integer else -np.inf
    if "Min" in op:
        return np.iinfo(x.dtype).max if is_integer else np.inf
    return int("Prod" in op)


def _power(suspect: Suspect) -> int:
    """The power to which an operator raises its terms before it adds them."""
    return (
        2 if suspect.node.op in ("ReduceL2", "ReduceSumSquare") else suspect.attributes.get("p", 1)
    )


def _spread(weights: Array, shape: Sequence[int], axes: Sequence[int]) -> Array:
    return weights.reshape([size if axis in axes else 1 for axis, size in enumerate(shape)])


def _along(
    suspect: Suspect, position: int, axes: Sequence[int], neutral: Any = 0, noun: str = "term"
) -> Terms:
    """The terms that lie along some axes of an operand. `neutral` replaces one that is left out."""
    operand = suspect.operands[position]

    def weighted(weights: Array) -> Value:
        spread, values = _spread(weights, operand.shape, axes), computable(operand)
        if not np.isin(weights, (0, 1)).all():
            # Only the terms of a plain sum, or of a sum of powers, can count twice.
            if np.any(neutral):
                return None
            values = values * (spread if _power(suspect) == 1 else spread ** (1 / _power(suspect)))
        changed = np.where(spread == 0, np.asarray(neutral, values.dtype), values)
        return suspect.with_input(position, changed.view)()

    return Terms(noun, math.prod(operand.shape[axis] for axis in axes), weighted)


def _products(suspect: Suspect, places: Array) -> Array | None:
    a, b = (computable(suspect.inputs[position]) for position in range(2))
    a = a.T if suspect.attributes.get("transA") else np.atleast_2d(a)
    b = b if suspect.attributes.get("transB") else b.mT if b.ndim > 1 else b[None]
    if places.size * a.shape[-1] > _MOST_PRODUCTS:
        return None
    rows, columns = np.broadcast_arrays(a[..., :, None, :], b[..., None, :, :])
    at = np.unravel_index(places, rows.shape[:-1])
    return np.asarray(
        rows[at].astype(np.float64) * columns[at] * suspect.attributes.get("alpha", 1)
    )


def _grid_terms(
    shape: Sequence[int], weighted: Callable[[Array], Value], of: str = "", noun: str = "term"
) -> Iterator[Terms]:
    """A sum over several axes is a loop over each, and any one of those may go wrong."""

    def over(axes: Sequence[int], weights: Array) -> Value:
        return weighted(np.broadcast_to(_spread(weights, shape, axes), shape))

    if 1 < len(shape) <= len(_GRID_AXES):
        for axis, name in enumerate(_GRID_AXES[-len(shape) :]):
            yield Terms(of + name, shape[axis], partial(over, [axis]))
    yield Terms(of + noun, math.prod(shape), partial(over, range(len(shape))))


def _pooled(suspect: Suspect, weights: Array) -> Value:
    x, shape = computable(suspect.operands[0]), suspect.outputs[0].shape
    is_max, is_norm = suspect.node.op == "MaxPool", suspect.node.op == "LpPool"
    x = np.abs(x) ** _power(suspect) if is_norm else x
    pooled, counts = np.full(shape, -np.inf if is_max else 0.0), np.zeros(shape[2:])
    for tap, stops, covered in all_taps(sweeps_of(suspect)):
        counts[stops] += 1
        if not is_max:
            pooled[..., *stops] += x[..., *covered] * weights[tap]
        elif weights[tap]:
            pooled[..., *stops] = np.maximum(pooled[..., *stops], x[..., *covered])
    if is_norm:
        pooled **= 1 / _power(suspect)
    elif not is_max:
        pooled /= weights.size if suspect.attributes.get("count_include_pad") else counts
    return suspect.with_output(pooled.view)()


def _renormalised(suspect: Suspect, weights: Array) -> Value:
    """A softmax or an Lp norm whose denominator has these weights."""
    right, is_log = computable(suspect.outputs[0]), suspect.node.op == "LogSoftmax"
    shares = np.exp(right) if is_log else np.abs(right) ** _power(suspect)
    total = (shares * _spread(weights, right.shape, suspect.axes)).sum(suspect.axes, keepdims=True)
    return suspect.with_output(
        lambda: right - np.log(total) if is_log else right / total ** (1 / _power(suspect))
    )()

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
# With the position of the first input's zero point.
_INTEGER_PRODUCTS = {"MatMulInteger": 2, "QLinearMatMul": 2, "MatMulIntegerToFloat": 4}
# With the positions of the kernel and of its zero point.
_CONVOLUTIONS = dict.fromkeys(("Conv", "FusedConv", "ConvTranspose"), (1, 0))
_CONVOLUTIONS |= {"ConvInteger": (1, 3), "QLinearConv": (3, 5)}
_MEANS = ("ReduceMean", "GlobalAveragePool")
_GRID_AXES = ("plane", "row", "column")
_MOST_PRODUCTS = 1 << 23


class Terms(NamedTuple):
    noun: str
    count: int  # type: ignore[assignment]
    # The cause's tensor if each term counted as often as its weight says.
    weighted: Callable[[Array], Value]
    # Which sum it is, where an operator has several.
    remark: str = ""
    # The terms of the results at these flat indices, if they are known without a run.
    products: Callable[[Array], Array | None] | None = None


def sums_in(step: Suspect) -> Iterator[Terms]:
    op, x = step.node.op, step.operands.get(0)
    if x is None or not x.ndim or computable(x).dtype.kind not in "fiu":
        return
    if op in _PRODUCTS:
        terms = _along(step, 0, [x.ndim - 1 - bool(step.attributes.get("transA"))])
        yield terms._replace(products=partial(_products, step) if op in _PRODUCTS[:2] else None)
    elif op in _INTEGER_PRODUCTS:
        zero = step.operands.get(_INTEGER_PRODUCTS[op], np.asarray(0))
        yield _along(step, 0, [x.ndim - 1], zero[:, None] if zero.ndim == 1 < x.ndim else zero)
    elif op in _CONVOLUTIONS and (position := _CONVOLUTIONS[op][0]) in step.operands:
        kernel, zero = step.operands[position], np.asarray(0)
        if op in ("ConvInteger", "QLinearConv"):
            zero = step.operands.get(_CONVOLUTIONS[op][1], zero).reshape(-1, *[1] * (x.ndim - 1))
        along = partial(_along, step, position, neutral=zero)
        yield along([int(op != "ConvTranspose")], noun="input channel")
        yield from _grid_terms(kernel.shape[2:], along(range(2, x.ndim)).weighted, "kernel ", "tap")
        if op != "ConvTranspose" and math.prod(kernel.shape[2:]) > 1:
            yield along(range(1, x.ndim))
    elif op in ("AveragePool", "MaxPool", "LpPool"):
        pooled = partial(_pooled, step)
        yield from _grid_terms(step.attributes["kernel_shape"], pooled, "kernel ", "tap")
    elif op in RECURRENT and step.operands.keys() >= {1, 2}:
        yield _along(step, 1, [2])._replace(remark=" in the product with W")
        yield _along(step, 2, [2])._replace(remark=" in the product with R")
    elif op == "Einsum":
        left, _, result = step.attributes["equation"].replace(" ", "").partition("->")
        letters = left.split(",")[0].rpartition(".")[2]
        for back, letter in enumerate(reversed(letters), 1):
            if letter not in result:
                yield _along(step, 0, [x.ndim - back])
    elif op in ("Softmax", "LogSoftmax", "LpNormalization"):
        count = math.prod(x.shape[axis] for axis in step.axes)
        yield Terms("term", count, partial(_renormalised, step), " in the denominator")
        yield _along(step, 0, step.axes, _neutral(op, x))
    elif normalisation := Normalisation.of(step):
        for remark, weighted in normalisation.weighted_forms().items():
            yield Terms("term", normalisation.rows.shape[1], weighted, remark)
    elif step.axes:
        terms = _along(step, 0, step.axes, _neutral(op, x))
        grid = [*_grid_terms([x.shape[axis] for axis in step.axes], terms.weighted)]
        yield from grid
        for terms in grid if op in _MEANS and is_float(x.dtype) else ():
            yield terms._replace(
                weighted=partial(_recounted, terms), remark=", also in their count"
            )


def _recounted(terms: Terms, weights: Array) -> Value:
    return terms.weighted(weights * weights.size / weights.sum())


def _neutral(op: str, x: Array) -> Any:
    """The value of a term that changes nothing."""
    is_integer = x.dtype.kind in "iu"
    if "Max" in op or op.endswith(("LogSumExp", "max", "TopK")):
        return np.iinfo(x.dtype).min if is_integer else -np.inf
    if "Min" in op:
        return np.iinfo(x.dtype).max if is_integer else np.inf
    return int("Prod" in op)


def _power(step: Suspect) -> int:
    """To which an operator raises its terms before it adds them."""
    return 2 if step.node.op in ("ReduceL2", "ReduceSumSquare") else step.attributes.get("p", 1)


def _spread(weights: Array, shape: Sequence[int], axes: Sequence[int]) -> Array:
    return weights.reshape([size if axis in axes else 1 for axis, size in enumerate(shape)])


def _along(
    step: Suspect, position: int, axes: Sequence[int], neutral: Any = 0, noun: str = "term"
) -> Terms:
    operand = step.operands[position]

    def weighted(weights: Array) -> Value:
        spread, values = _spread(weights, operand.shape, axes), computable(operand)
        if not np.isin(weights, (0, 1)).all():
            # Only the terms of a plain sum, or of a sum of powers, can count twice.
            if np.any(neutral):
                return None
            values = values * (spread if _power(step) == 1 else spread ** (1 / _power(step)))
        changed = np.where(spread == 0, np.asarray(neutral, values.dtype), values)
        return step.reading(position, changed.view)()

    return Terms(noun, math.prod(operand.shape[axis] for axis in axes), weighted)


def _products(step: Suspect, places: Array) -> Array | None:
    a, b = (computable(step.inputs[position]) for position in range(2))
    a = a.T if step.attributes.get("transA") else np.atleast_2d(a)
    b = b if step.attributes.get("transB") else b.mT if b.ndim > 1 else b[None]
    if places.size * a.shape[-1] > _MOST_PRODUCTS:
        return None
    rows, columns = np.broadcast_arrays(a[..., :, None, :], b[..., None, :, :])
    at = np.unravel_index(places, rows.shape[:-1])
    return np.asarray(rows[at].astype(np.float64) * columns[at] * step.attributes.get("alpha", 1))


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


def _pooled(step: Suspect, weights: Array) -> Value:
    x, shape = computable(step.operands[0]), step.outputs[0].shape
    is_max, is_norm = step.node.op == "MaxPool", step.node.op == "LpPool"
    x = np.abs(x) ** _power(step) if is_norm else x
    pooled, counts = np.full(shape, -np.inf if is_max else 0.0), np.zeros(shape[2:])
    for tap, stops, covered in all_taps(sweeps_of(step)):
        counts[stops] += 1
        if not is_max:
            pooled[..., *stops] += x[..., *covered] * weights[tap]
        elif weights[tap]:
            pooled[..., *stops] = np.maximum(pooled[..., *stops], x[..., *covered])
    if is_norm:
        pooled **= 1 / _power(step)
    elif not is_max:
        pooled /= weights.size if step.attributes.get("count_include_pad") else counts
    return step.giving(pooled.view)()


def _renormalised(step: Suspect, weights: Array) -> Value:
    right, is_log = computable(step.outputs[0]), step.node.op == "LogSoftmax"
    shares = np.exp(right) if is_log else np.abs(right) ** _power(step)
    total = (shares * _spread(weights, right.shape, step.axes)).sum(step.axes, keepdims=True)
    return step.giving(
        lambda: right - np.log(total) if is_log else right / total ** (1 / _power(step))
    )()

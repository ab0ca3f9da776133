"""Reductions, and running sums and products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tracediff.core.dtypes import Array, finite_or, is_float
from tracediff.reference.registry import Call, operator

Axes = tuple[int, ...]


def _sum(x: Array, axes: Axes) -> Array:
    # numpy sums pairwise along one axis only. Along the others, float32 drifts with the length.
    return np.add.reduce(x, axes, np.float64 if is_float(x.dtype) else None, keepdims=True)


def _mean(x: Array, axes: Axes) -> Array:
    total, count = np.asarray(_sum(x, axes)), math.prod(x.shape[axis] for axis in axes)
    if not is_float(x.dtype):
        return (total - np.fmod(total, count)) // count
    if np.isinf(total).any():  # The sum may overflow where the mean does not.
        return np.where(np.isinf(total), _sum(x / count, axes), total / count)
    return total / count


def _l2(x: Array, axes: Axes) -> Array:
    if x.dtype != np.float64:
        return np.sqrt(_sum(np.square(x, dtype=np.float64), axes))
    scale = finite_or(np.abs(x).max(axes, keepdims=True, initial=0), 1)
    scale = np.where(scale == 0, 1, scale)
    return scale * np.sqrt(_sum(np.square(x / scale), axes))


def _log_sum_exp(x: Array, axes: Axes) -> Array:
    x = x if is_float(x.dtype) else x.astype(np.float64)
    peak = finite_or(x.max(axes, keepdims=True, initial=-np.inf), 0)
    return np.log(_sum(np.exp(x - peak), axes)) + peak


def _max(x: Array, axes: Axes) -> Array:
    lowest = -np.inf if is_float(x.dtype) else False if x.dtype == bool else np.iinfo(x.dtype).min
    return x.max(axes, keepdims=True, initial=lowest)


_REDUCTIONS: dict[str, Callable[[Array, Axes], Array]] = {
    "ReduceSum": _sum,
    "ReduceMean": _mean,
    "ReduceMax": _max,
    "ReduceL1": lambda x, axes: _sum(np.abs(x), axes),
    "ReduceL2": _l2,
    "ReduceSumSquare": lambda x, axes: _sum(np.square(x), axes),
    "ReduceLogSum": lambda x, axes: np.log(_sum(x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


@operator(*_REDUCTIONS)
def reduce(
    x: Array,
    axes: Array | Sequence[int] | None = None,
    *,
    call: Call,
    keepdims: int,
    noop_with_empty_axes: int = 0,
) -> Array:
    listed = [] if axes is None else np.ravel(axes).tolist()
    if not listed and not noop_with_empty_axes:
        listed = list(range(x.ndim))
    chosen = tuple(set(normalize_axis_tuple(listed, x.ndim, allow_duplicate=True)))
    result = np.asarray(_REDUCTIONS[call.op](x, chosen))
    return result if keepdims else result.squeeze(chosen)


@operator("Mean", since=6)
def mean_of_inputs(*inputs: Array) -> Array:
    return sum(inputs[1:], inputs[0]) / len(inputs)


def _accumulate(ufunc: np.ufunc, x: Array, axis: Array, *, exclusive: int, reverse: int) -> Array:
    """In the data's own type and in order, which is the one way that backends compute it."""
    order = slice(None, None, -1 if reverse else 1)
    y = np.full(x.shape, ufunc.identity, x.dtype)
    terms, results = (np.moveaxis(array, axis.item(), 0)[order] for array in (x, y))
    if exclusive:
        terms, results = terms[:-1], results[1:]
    ufunc.accumulate(terms, dtype=x.dtype, out=results)
    return y


operator("CumSum")(partial(_accumulate, np.add))
operator("CumProd")(partial(_accumulate, np.multiply))

"""The output elements whose values an operator's specification leaves open.

Every marked element goes unchecked, so an element is marked only if any value is right for it.
Where a few values are right, see `readings.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tracediff.core.dtypes import (
    Array,
    Value,
    computable,
    integer_limits,
    is_float,
    is_integer,
    is_string,
)
from tracediff.core.graph import Node
from tracediff.reference.element_types import numbered_type
from tracediff.reference.ops.early_broadcasting import aligned
from tracediff.reference.ops.scatter import element_targets, tuple_targets
from tracediff.reference.registry import one_per_output

_Masks = Sequence[Array | None]


def open_elements(node: Node, inputs: Sequence[Value], opset: int) -> list[Array | None]:
    """For each of `node.outputs`, a read-only mask of its shape, or None if nothing is open."""
    find = _FINDERS.get((node.domain, node.op))
    masks: _Masks = []
    if find:
        with np.errstate(all="ignore"):
            masks = find(*inputs, **_attributes(node, opset))
    found = [np.asarray(mask) if mask is not None and mask.any() else None for mask in masks]
    return one_per_output(found, node.outputs)


def _attributes(node: Node, opset: int) -> Mapping[str, Any]:
    """Rounding often flips a Cast in a right run. It needs no default, and so no onnx."""
    if node.op == "Cast":
        return node.attributes
    from tracediff.reference.schemas import attributes_with_defaults

    return attributes_with_defaults(node, opset)


def _cast(x: Array, *, to: int | str, **_: Any) -> _Masks:
    # Before opset 6 the type is given by its name, and the reference does not run it.
    return [] if isinstance(to, str) else _converted(x, numbered_type(to))


def _cast_like(x: Array, like: Array, **_: Any) -> _Masks:
    return _converted(x, like.dtype)


def _converted(x: Array, dtype: np.dtype[Any]) -> _Masks:
    if is_string(x.dtype) and is_integer(dtype):  # Such as "2.718".
        return [np.reshape([not text.strip(" +-").isdigit() for text in x.flat], x.shape)]
    if not is_float(x.dtype):
        return []
    if dtype.name == "float8_e8m0fnu":
        return [np.signbit(computable(x)) & ~np.isnan(computable(x))]
    if not is_integer(dtype):
        return []
    limits, whole = integer_limits(dtype), np.trunc(computable(x))
    # Both bounds are powers of two, or 0, so a float holds them exactly. NaN fails both tests.
    return [~((whole >= float(limits.min)) & (whole < float(limits.max + 1)))]


def _quantize(
    x: Array, scale: Array, zero_point: Array | None = None, *, output_dtype: int = 0, **_: Any
) -> _Masks:
    """No integer stands for NaN."""
    dtype = numbered_type(output_dtype) if output_dtype else np.dtype(np.uint8)
    to_integers = is_integer(dtype if zero_point is None else zero_point.dtype)
    return [np.isnan(computable(x))] if to_integers else []


def _division(a: Array, b: Array, *, axis: int | None = None, **_: Any) -> _Masks:
    if not is_integer(a.dtype):
        return []
    by_zero = aligned(b, a, axis) == 0
    return [np.broadcast_to(by_zero, np.broadcast_shapes(a.shape, by_zero.shape))]


def _power(base: Array, exponent: Array, **_: Any) -> _Masks:
    """An integer 0 to a negative power is a division by zero."""
    return [(base == 0) & (exponent < 0)] if is_integer(base.dtype) else []


def _mean(
    x: Array,
    given_axes: Array | None = None,
    *,
    axes: Sequence[int] = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> _Masks:
    """The mean of no values."""
    over = tuple(axes if given_axes is None else given_axes.reshape(-1))
    if x.size or (noop_with_empty_axes and not over):
        return []
    return [np.asarray(np.ones(x.shape, bool).all(axis=over or None, keepdims=bool(keepdims)))]


def _log_of_sum(x: Array, *axes: Array, **attributes: Any) -> _Masks:
    """Over no values it is minus infinity, which integers lack."""
    return _mean(x, *axes, **attributes) if is_integer(x.dtype) else []


def _scatter_elements(
    data: Array, indices: Array, updates: Array, *, axis: int, reduction: str = "none"
) -> _Masks:
    return _contested(data, element_targets(indices, axis), updates, reduction)


def _scatter_nd(data: Array, indices: Array, updates: Array, *, reduction: str = "none") -> _Masks:
    return _contested(data, tuple_targets(indices), updates[None], reduction)


def _contested(data: Array, targets: tuple[Array, ...], updates: Array, reduction: str) -> _Masks:
    """The elements that updates of different values go to: their order is open."""
    if reduction != "none":
        return []
    winners = np.empty_like(data)
    winners[targets] = updates
    written = winners[targets]
    lost = (written != updates) & ((written == written) | (updates == updates))  # NaN is NaN.
    contested = np.zeros(data.shape, bool)
    np.logical_or.at(contested, targets, lost)
    return [contested]


def _group_query_attention(*inputs: Value, **attributes: Any) -> _Masks:
    from tracediff.reference.contrib.group_query import unused_elements

    return unused_elements(*inputs, **attributes)


_FINDERS: dict[tuple[str, str], Callable[..., _Masks]] = {
    ("", "Cast"): _cast,
    ("", "CastLike"): _cast_like,
    ("", "Div"): _division,
    ("", "Mod"): _division,
    ("", "Pow"): _power,
    ("", "QuantizeLinear"): _quantize,
    ("", "ReduceLogSum"): _log_of_sum,
    ("", "ReduceLogSumExp"): _log_of_sum,
    ("", "ReduceMean"): _mean,
    ("", "Scatter"): _scatter_elements,
    ("", "ScatterElements"): _scatter_elements,
    ("", "ScatterND"): _scatter_nd,
    ("com.microsoft", "GroupQueryAttention"): _group_query_attention,
    ("com.microsoft", "QuantizeLinear"): _quantize,
}

"""Writing by index."""

from __future__ import annotations

import numpy as np

from tracediff.core.dtypes import Array, is_float
from tracediff.reference.registry import operator

_UFUNCS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


@operator("Scatter", "ScatterElements")
def scatter_elements(
    data: Array, indices: Array, updates: Array, *, axis: int, reduction: str = "none"
) -> Array:
    return _scattered(data, element_targets(indices, axis), updates, reduction)


def element_targets(indices: Array, axis: int) -> tuple[Array, ...]:
    targets: list[Array] = list(np.indices(indices.shape, sparse=True))
    targets[axis] = indices
    return tuple(targets)


@operator("ScatterND")
def scatter_nd(data: Array, indices: Array, updates: Array, reduction: str = "none") -> Array:
    return _scattered(data, tuple_targets(indices), updates[None], reduction)


def tuple_targets(indices: Array) -> tuple[Array, ...]:
    """ScatterND's indices as a numpy index.

    The selection gets an extra first axis, so that even a single tuple indexes with arrays.
    """
    return tuple(np.moveaxis(indices[None], -1, 0))


@operator("TensorScatter")
def tensor_scatter(
    cache: Array, update: Array, starts: Array | None = None, *, axis: int, mode: str
) -> Array:
    positions: Array = np.arange(update.shape[axis]) + (0 if starts is None else starts[:, None])
    if mode == "circular":
        positions %= cache.shape[axis]
    y = cache.copy()
    np.moveaxis(y, axis, 1)[np.arange(len(y))[:, None], positions] = np.moveaxis(update, axis, 1)
    return y


def _scattered(data: Array, targets: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    if reduction == "mean":
        return _mean(data, targets, updates)
    y = data.copy()
    if reduction == "none":
        y[targets] = updates
    else:
        _UFUNCS[reduction].at(y, targets, updates)
    return y


def _mean(data: Array, targets: tuple[Array, ...], updates: Array) -> Array:
    counts = np.ones(data.shape, np.int64)
    np.add.at(counts, targets, 1)
    if is_float(data.dtype):
        # Divided first, the terms cannot overflow.
        return _scattered(data / counts, targets, updates / counts[targets], "add")
    return _scattered(data.astype(object), targets, updates.astype(object), "add") // counts

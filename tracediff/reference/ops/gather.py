"""Reading by index."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracediff.core.dtypes import Array
from tracediff.reference.ops.scatter import element_targets
from tracediff.reference.registry import operator


@operator("Gather")
def gather(data: Array, indices: Array, axis: int = 0) -> Array:
    if data.flags.aligned and data.flags.c_contiguous and indices.ndim:
        return data.take(indices, axis)
    # `take` would first copy the whole of a mapped embedding table.
    index: list[Any] = [slice(None)] * data.ndim
    index[axis] = indices
    return data[(*index, ...)]


@operator("GatherND")
def gather_nd(data: Array, indices: Array, batch_dims: int = 0) -> Array:
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return data[(*batches, *np.moveaxis(indices, -1, 0), ...)]


@operator("GatherElements")
def gather_elements(data: Array, indices: Array, axis: int = 0) -> Array:
    return data[element_targets(indices, axis)]


@operator("ReverseSequence")
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int, time_axis: int) -> Array:
    steps = np.arange(x.shape[time_axis])[:, None]
    sources = np.where(steps < lengths, lengths - 1 - steps, steps)
    entries = np.arange(x.shape[batch_axis])
    return x[sources, entries] if time_axis == 0 else x[entries[:, None], sources.T]

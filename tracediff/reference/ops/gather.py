"""Reading by index."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracediff.core.dtypes import Array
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

"""A stored tensor as a model's input. With no trace to go by, no convention is undone."""

from __future__ import annotations

import math

import numpy as np

from tracediff.core.dtypes import Array, Value, dtype_named, is_float
from tracediff.core.graph import TensorInfo
from tracediff.core.source import Unjudgeable
from tracediff.sources.dumps.conventions.types import as_written
from tracediff.sources.dumps.entry import Entry, Items
from tracediff.sources.dumps.formats.raw import RawFile, decode
from tracediff.sources.dumps.naming.collisions import some
from tracediff.sources.dumps.naming.pairing import Group


def read_input(group: Group, wanted: TensorInfo) -> Value:
    """Raises Unjudgeable."""
    if len(group.tensors) > 1 or len(group.entries) > 1:
        raise Unjudgeable(
            f"names collide: cannot tell which of {some(group.tensors)} is in "
            f"{some([entry.label for entry in group.entries])}. Give each input one file"
        )
    entry = group.entries[0]
    if isinstance(entry, Items):
        return [as_written(item.read(wanted), None, item) for item in entry.items]
    value = entry.read(wanted)
    if not isinstance(value, np.ndarray) or not wanted.is_tensor:
        return value
    if entry.has_header:
        return as_written(value, dtype_named(wanted.dtype), entry)
    return _shaped(_typed(value, wanted, entry), wanted, entry)


def _typed(data: Array, wanted: TensorInfo, entry: Entry) -> Array:
    dtype = dtype_named(wanted.dtype)
    if isinstance(entry, RawFile):
        count = data.size // dtype.itemsize if -1 in wanted.shape else math.prod(wanted.shape)
        if dtype.kind == "O" or (array := decode(data, dtype, count)) is None:
            raise entry.damaged(f"its {data.size:,} bytes do not make {wanted}")
        return array
    with np.errstate(invalid="ignore", over="ignore"):
        array = data.astype(dtype)
    if not is_float(dtype) and not np.array_equal(array, data):
        raise entry.damaged(f"it has values that {wanted.dtype} cannot hold")
    return array


def _shaped(array: Array, wanted: TensorInfo, entry: Entry) -> Array:
    if wanted.shape.count(-1) > 1:
        raise entry.damaged(
            f"it has no shape, and {wanted} leaves several sizes open. Fix them with --shape or "
            "--dim, or use .npy"
        )
    if not array.size and -1 in wanted.shape:
        raise entry.damaged("it is empty")
    try:
        return array.reshape(wanted.shape)
    except ValueError as error:
        raise entry.damaged(f"its {array.size:,} values do not make {wanted}") from error

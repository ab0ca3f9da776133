"""Stored tensors as a model's inputs. With no trace to go by, no convention is undone."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from tracediff.core.dtypes import Array, Value, dtype_named, is_float
from tracediff.core.errors import TracediffError
from tracediff.core.graph import TensorInfo
from tracediff.core.source import Unjudgeable
from tracediff.sources.dumps.conventions.types import as_written
from tracediff.sources.dumps.entry import Entry, Items
from tracediff.sources.dumps.formats.raw import RawFile, decode
from tracediff.sources.dumps.listing import NoTensors, list_dump
from tracediff.sources.dumps.naming.collisions import some
from tracediff.sources.dumps.naming.pairing import Group, Pairer
from tracediff.sources.dumps.naming.targets import Targets
from tracediff.sources.dumps.runs import NUMBERED, pair_listings


def read_inputs(
    path: Path, wanted: Mapping[str, TensorInfo], *, optional: Collection[str] = ()
) -> dict[str, Value]:
    """Those of the wanted inputs that a dump has, as stored. Sizes of -1 are unknown.

    `optional` are those among them for which the model has a value of its own.
    """
    try:
        return _read_inputs(path, wanted, optional)
    except NoTensors as error:
        raise TracediffError(
            f"there are no inputs at {path}. Name a file or a folder that holds them."
        ) from error
    except Unjudgeable as error:
        raise TracediffError(f"{error}. Check the inputs in {path}.") from error


def _read_inputs(
    path: Path, wanted: Mapping[str, TensorInfo], optional: Collection[str]
) -> dict[str, Value]:
    listings = list_dump(path)
    entries = listings[0].entries
    needed = [name for name in wanted if name not in optional]
    is_single = path.is_file() and len(entries) == len(needed) == 1
    if is_single and entries[0].name not in optional:
        groups = {needed[0]: Group(needed, entries)}
    else:
        sequences = frozenset(name for name, info in wanted.items() if info.dtype == "sequence")
        pairer = Pairer(Targets(list(wanted), sequences=sequences))
        groups = pair_listings(listings, pairer, wanted, "Name each after its input.")[0][1].groups
    return {name: _read_input(groups[name], wanted[name]) for name in wanted if name in groups}


def numbered_parts(archive: Path) -> list[str]:
    """The runs inside one file, such as `turn_0` and `turn_1`, if it holds nothing else."""
    parts = [entry.name.partition("/") for entry in list_dump(archive)[0].entries]
    matches = [slash and NUMBERED.fullmatch(part) for part, slash, _ in parts]
    numbered = {int(match[2]): match for match in matches if match}
    if not all(matches) or len({match[1] for match in numbered.values()}) > 1:
        return []
    return [numbered[number][0] for number in sorted(numbered)]


def _read_input(group: Group, wanted: TensorInfo) -> Value:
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

"""Opening a backend's dump, and reading inputs from one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from tracediff.dtypes import Array, Value, dtype_named, is_float
from tracediff.dumps.dump import Dump
from tracediff.dumps.entry import Entry, Items
from tracediff.dumps.formats.raw import RawFile, decode
from tracediff.dumps.listing import Listing, list_dump, open_archives
from tracediff.dumps.names_file import NamesFile
from tracediff.dumps.pairing import Group, Pairer, Pairing
from tracediff.dumps.rules import Targets
from tracediff.dumps.runs import pair_run
from tracediff.dumps.types import as_written
from tracediff.errors import TracediffError
from tracediff.graph import TensorInfo
from tracediff.source import Source, Unjudgeable
from tracediff.trace.reader import Trace

# RKNN writes its names file beside the tensors.
_OWN_NAMES_FILE = "map_name_to_file.txt"


def open_dump(
    actual: Path | Mapping[str, Any],
    trace: Trace,
    *,
    names: Path | None = None,
    layout: str | None = None,
    fresh: Callable[[Path], bool] | None = None,
) -> Source:
    """A dump folder or file, a trace or a mapping, under the names and in the forms of `trace`.

    `layout` is "nchw" or "nhwc". Files for which `fresh` is false are not seen.
    """
    layout = layout and layout.lower()
    if layout not in (None, "nchw", "nhwc"):
        raise TracediffError(f"the layout is nchw or nhwc, not {layout!r}.")
    header = trace.header
    targets = Targets(
        header.inputs,
        header.outputs,
        [name for name in header.weights if name not in header.tensors],
        trace.nodes,
        frozenset(name for name, info in header.tensors.items() if info.dtype == "sequence"),
    )
    listings = list_dump(actual, fresh)
    if names is None and isinstance(actual, Path) and listings[0].is_folder:
        own = actual / _OWN_NAMES_FILE
        names = own if own.is_file() and not own.is_symlink() else None
    names_file = NamesFile(Path(names), targets) if names else None
    pairer = Pairer(targets, names_file)
    paired = _pair(listings, pairer, targets.made)
    dumps = {one.runner: Dump(one, pairing, trace, layout) for one, pairing in paired}
    if len(dumps) == 1:
        return dumps.popitem()[1]
    # The other runner is usually the reference, and would hide the backend's faults.
    runner = max(reversed(dumps), key=lambda runner: dumps[runner].distance_from_trace())
    others = [other for other in dumps if other != runner]
    dumps[runner].notes.append(
        f"Read only the runner {runner}, the farthest from the trace, and not {', '.join(others)}. "
        f"Choose one as in {dumps[runner].label}/{others[0]}."
    )
    return dumps[runner]


def read_inputs(
    path: Path | Mapping[str, Any], wanted: Mapping[str, TensorInfo]
) -> dict[str, Value]:
    """Those of the wanted inputs that a dump has, as stored. Sizes of -1 are unknown."""
    listings = list_dump(path)
    entries = listings[0].entries
    if len(entries) == len(wanted) == 1 and isinstance(path, Path) and path.is_file():
        groups = {name: Group([name], entries) for name in wanted}
    else:
        sequences = frozenset(name for name, info in wanted.items() if info.dtype == "sequence")
        pairer = Pairer(Targets(list(wanted), sequences=sequences))
        groups = _pair(listings, pairer, wanted)[0][1].groups
    try:
        return {name: _input(groups[name], wanted[name]) for name in wanted if name in groups}
    except Unjudgeable as error:
        raise TracediffError(f"{listings[0].label}: {error}.") from error


def _pair(
    listings: list[Listing], pairer: Pairer, needed: Mapping[str, Any]
) -> list[tuple[Listing, Pairing]]:
    """The listings in which at least one of the needed tensors pairs."""

    def suffices(pairing: Pairing) -> bool:
        return any(name in needed for name in pairing.groups)

    tried = [(listing, pair_run(listing, pairer, suffices)) for listing in listings]
    if paired := [(listing, pairing) for listing, pairing in tried if suffices(pairing)]:
        return paired
    listing = listings[0]
    if listing.archives:
        return _pair(open_archives(listing), pairer, needed)
    if not listing.entries:
        raise TracediffError(
            f"{listing.label} holds no tensors. Have the backend write one file for each."
        )
    problems = "".join(f" {problem}" for problem in listing.problems[:3])
    by_file = f", even by {pairer.names.path}" if pairer.names else ""
    raise TracediffError(
        f"nothing in {listing.label} pairs with a tensor of the model{by_file}.{problems}\n"
        f"  it has:      {_few(entry.label for entry in listing.entries)}\n"
        f"  the model's: {_few(needed)}\n"
        "Check that both come from one model. Name each file after its tensor, or map the names "
        "with --names FILE."
    )


def _few(names: Iterable[str]) -> str:
    first = list(islice(names, 6))
    return ", ".join(first[:5] + ["..."] * len(first[5:]))


def _input(group: Group, wanted: TensorInfo) -> Value:
    if len(group.tensors) > 1 or len(group.entries) > 1:
        raise Unjudgeable(
            f"names collide: cannot tell which of {_few(group.tensors)} is in "
            f"{_few(entry.label for entry in group.entries)}. Give each input one file"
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

"""Further files that claim a tensor: in another format, an archive, or another folder.

One file is judged, so the others must agree with it. If they do not, they are of two runs.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np

from tracediff.core.dtypes import Value, float_limits, is_float, is_floats
from tracediff.core.source import Resolution
from tracediff.sources.dumps.entry import Entry
from tracediff.sources.dumps.formats.text import TextFile
from tracediff.sources.dumps.listing import Listing, open_archives
from tracediff.sources.dumps.naming.pairing import EntryPairing, Pairer
from tracediff.sources.dumps.runs import DEEPEST, pair_run
from tracediff.trace.reader import Trace


class Copy(NamedTuple):
    entry: Entry
    # The folder or archive of the copies that come from one run.
    place: str


def take_copies(
    listing: Listing, pairing: EntryPairing, pairer: Pairer, trace: Trace
) -> dict[str, list[Copy]]:
    """The copies by tensor. A tensor that alone pairs with several entries keeps the first."""
    used = {entry.label for entry in pairing.used()}
    copies: dict[str, list[Copy]] = {}
    tensors = {
        name: group
        for name, group in pairing.groups.items()
        if len(group.tensors) == 1 and name in trace and trace.info(name).is_tensor
    }
    for name, group in tensors.items():
        if group.entries[1:]:
            copies[name] = [Copy(entry, "") for entry in group.entries[1:]]
            del group.entries[1:]
    rest = [e for e in listing.entries if e.label not in used and e.label not in listing.archives]
    if rest and listing.entries[0].path:
        spellings = {_plain(name): name for name in (*trace.header.inputs, *tensors)}
        spellings |= {_plain(group.entries[0].name): name for name, group in tensors.items()}
        for name, copy in _by_name(rest, spellings, trace):
            copies.setdefault(name, []).append(copy)
    for name, copy in _in_archives(listing, pairer):
        if name in tensors or name in trace.header.inputs:
            copies.setdefault(name, []).append(copy)
    return copies


def _by_name(
    entries: list[Entry], spellings: dict[str, str], trace: Trace
) -> Iterator[tuple[str, Copy]]:
    for entry in entries:
        parts = entry.name.split("/")
        for depth in range(min(len(parts), DEEPEST + 1)):
            name = spellings.get(_plain("/".join(parts[depth:])))
            if name is None:
                continue
            is_log = isinstance(entry, TextFile) and entry.is_prose()
            is_junk = depth > 0 and entry.has_header and not entry.form(trace.info(name))
            if not (is_log or is_junk):
                yield name, Copy(entry, "/".join(parts[:depth]))
            break


def _in_archives(listing: Listing, pairer: Pairer) -> Iterator[tuple[str, Copy]]:
    for label, path in listing.archives.items():
        for archive in open_archives(Listing(listing.label, [], archives={label: path})):
            listing.problems += archive.problems
            if archive.entries:
                pairing = pair_run(archive, pairer, lambda found: bool(found.groups))
                for name, group in pairing.groups.items():
                    if len(group.tensors) == 1:
                        yield from ((name, Copy(entry, label)) for entry in group.entries)


def _plain(name: str) -> str:
    """A name as most rules spell it alike."""
    return re.sub(r"\W", "_", unquote(name)).removeprefix("_")


def agree(one: Value, other: Value, resolutions: tuple[Resolution, Resolution]) -> bool:
    """Whether two stored tensors can be the same one, given how each was rounded."""
    if not isinstance(one, np.ndarray) or not isinstance(other, np.ndarray):
        return False
    if one.shape != other.shape or not (is_floats(one) and is_floats(other)):
        return np.array_equal(one, other)
    relative = sum(resolution.relative for resolution in resolutions)
    absolute = sum(float(np.max(resolution.absolute)) for resolution in resolutions)
    if one.dtype != other.dtype:
        limits = [float_limits(side.dtype) for side in (one, other) if is_float(side.dtype)]
        relative += max(float(limit.eps) for limit in limits)
        absolute += max(float(limit.smallest_subnormal) for limit in limits)
    wide = one.astype(np.float64), other.astype(np.float64)
    return bool(np.isclose(*wide, 2 * relative, 2 * absolute, equal_nan=True).all())

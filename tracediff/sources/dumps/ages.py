"""What the files' times show: that some are left from an earlier run, or are being rewritten."""

from __future__ import annotations

import os
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, pairwise
from typing import NamedTuple

from tracediff.trace.reader import Trace

# A pause that no writer makes between two files of one run, other than to compute.
_PAUSE_SECONDS = 2.0
_SLOWEST_COPY = 5e6  # In bytes a second.
# A pause that no node takes either.
_LONG_PAUSE_SECONDS = 3600.0


class FileAge(NamedTuple):
    modified: float
    size: int


def age_of(path: str) -> FileAge | None:
    with suppress(OSError):
        status = os.stat(path)
        return FileAge(status.st_mtime, status.st_size)
    return None


def left_over(ages: Mapping[str, FileAge], trace: Trace) -> dict[str, str]:
    """The tensors whose files are of an earlier run, each with one whose file is newer.

    Pauses split the files into batches. A slow run has many, but in it no tensor comes in an
    earlier batch than one that it is computed from. Copying a dump, in any order, makes one.
    """
    pauses = _pauses(ages.values())
    if not pauses:
        return {}
    starts = [start for start, _ in pauses]
    batches = {name: bisect_right(starts, age.modified) for name, age in ages.items()}
    newest = max(ages, key=ages.__getitem__)
    since = max((start for start, length in pauses if length > _LONG_PAUSE_SECONDS), default=None)
    old = {name: newest for name, age in ages.items() if since and age.modified < since}
    # For each tensor, the latest batch that it rests on, and a tensor in that batch.
    latest: dict[str, tuple[int, str]] = {}
    for node in trace.nodes:
        before = max((latest[name] for name in node.reads if name in latest), default=(-1, ""))
        for name in node.outputs:
            if batches.get(name, before[0]) < before[0]:
                old.setdefault(name, before[1])
            latest[name] = max(before, (batches.get(name, -1), name))
    return old


def runs_left_over(ages: Mapping[int, Sequence[FileAge]], is_in_order: bool) -> dict[int, int]:
    """As `left_over`, for the runs of one dump. With `is_in_order`, each rests on the last."""
    pauses = _pauses(chain.from_iterable(ages.values()))
    newest = {number: max(files).modified for number, files in sorted(ages.items()) if files}
    old = {}
    for start, length in pauses:
        later = next(number for number, time in newest.items() if time >= start)
        for number, time in newest.items():
            if time < start and (length > _LONG_PAUSE_SECONDS or (is_in_order and number > later)):
                old[number] = later
    return old


def _pauses(ages: Iterable[FileAge]) -> list[tuple[float, float]]:
    """When each ended, and its length."""
    return [
        (later.modified, later.modified - earlier.modified)
        for earlier, later in pairwise(sorted(ages))
        if later.modified - earlier.modified > _PAUSE_SECONDS + later.size / _SLOWEST_COPY
    ]

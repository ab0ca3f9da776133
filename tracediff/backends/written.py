"""Telling the files that a command writes from those that were there before it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# In nanoseconds. FAT keeps times to 2 s, so every file system can store this difference.
_SET_BACK = 2 * 10**9


@contextmanager
def watching(place: Path) -> Iterator[set[Path]]:
    """Yields a set that, after the block, has the files at `place` that were written in it.

    Neither timestamp shows that by itself: ctime also moves with `chmod` or a new link, and `cp -p`
    can leave mtime as it was. So the old files' mtimes are set back for the block, and any write
    undoes that.
    """
    before = {path: status for path in files_at(place) if (status := _status(path))}
    for path, status in before.items():
        with suppress(OSError):  # Another user's file. An ordinary write still shows.
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns - _SET_BACK))
    old = {_stamp(path): status for path, status in before.items()}
    written: set[Path] = set()
    try:
        yield written
    finally:
        for path, stamp in [(path, _stamp(path)) for path in files_at(place)]:
            if stamp in old:
                with suppress(OSError):
                    os.utime(path, ns=(old[stamp].st_atime_ns, old[stamp].st_mtime_ns))
            else:
                written.add(path)


def files_at(place: Path) -> list[Path]:
    if place.is_file():
        return [place]
    return [Path(root, name) for root, _, names in os.walk(place) for name in names]


def _status(path: Path) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError:
        return None


def _stamp(path: Path) -> tuple[int, ...] | None:
    status = _status(path)
    return status and (status.st_mtime_ns, status.st_size, status.st_ino)

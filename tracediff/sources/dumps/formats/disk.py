"""A file's bytes: small files are read, large ones mapped."""

from __future__ import annotations

import mmap
import os
import weakref

_SMALLEST_MAPPED = 256 << 10
# Each map holds a descriptor for as long as its array lives, and macOS allows 256 in all.
_MOST_MAPS = 128
_READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0)

_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def file_bytes(path: str) -> memoryview:
    descriptor = os.open(path, _READ_ONLY)
    try:
        size = os.fstat(descriptor).st_size
        if size < _SMALLEST_MAPPED:
            return memoryview(os.read(descriptor, size))
        if len(_maps) < _MOST_MAPS:
            mapped = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
            _maps.add(mapped)
            return memoryview(mapped)
        with open(descriptor, "rb", closefd=False) as file:
            return memoryview(file.read())
    finally:
        os.close(descriptor)


def first_bytes(path: str, count: int) -> bytes:
    with open(path, "rb") as file:
        return file.read(count)

"""Streaming tensors into a trace file."""

from __future__ import annotations

import io
import itertools
import json
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from tracediff.core.dtypes import Array, Value, as_text, is_extension, is_string, type_name
from tracediff.core.files import replacing
from tracediff.core.graph import Node, TensorInfo
from tracediff.trace.filler import BackgroundWriter
from tracediff.trace.header import FORMAT_ATTRIBUTE, TRACE_FORMAT, Header

# An item of a sequence: its type, its shape and its number in /items.
Item = tuple[str, tuple[int, ...], int]

_ALIGNMENT = 64


class TraceWriter:
    """HDF5 lays out each dataset; a second thread fills it while the next node computes."""

    def __init__(self, file: h5py.File, filler: BackgroundWriter, header: Header) -> None:
        self.header = header
        self._file = file
        self._filler = filler
        self._tensors = file.create_group("tensors")
        self._items = file.create_group("items")
        self._item_numbers = itertools.count()
        self._written_items: dict[int, tuple[weakref.ref[Array], Item]] = {}
        self._layout = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        self._layout.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        self._layout.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
        self._layout.set_obj_track_times(False)

    def add_model(self, data: memoryview) -> None:
        array = np.frombuffer(data, np.uint8)
        self._filler.put_when_idle(self._lay_out(self._file, "model", array), array)

    def add_node(self, node: Node) -> None:
        self.header.nodes.append(node)

    def add(self, name: str, value: Value) -> None:
        """Append a value, which must not change afterwards."""
        key = str(len(self.header.tensors))
        self.header.tensors[name] = self._write(self._tensors, key, value)

    def _write(self, group: h5py.Group, key: str, value: Value) -> TensorInfo:
        if value is None:
            self._write_array(group, key, np.zeros(0, np.uint8))
            return TensorInfo("none", ())
        if isinstance(value, dict):
            self._write_items(group, key, [np.array(list(value)), np.array(list(value.values()))])
            return TensorInfo("map", (len(value),))
        if isinstance(value, list):
            self._write_items(group, key, value)
            return TensorInfo("sequence", (len(value),))
        if is_string(value.dtype):
            # HDF5's own strings end at the first NUL.
            strings = [as_text(item) for item in value.flat]
            self._write_bytes(group, key, json.dumps(strings).encode())
        else:
            bits = value.view(f"u{value.itemsize}") if is_extension(value.dtype) else value
            self._write_array(group, key, bits)
        return TensorInfo(type_name(value.dtype), value.shape)

    def _write_items(self, group: h5py.Group, key: str, items: list[Value]) -> None:
        self._write_bytes(group, key, json.dumps(list(map(self._item_entry, items))).encode())

    def _item_entry(self, item: Value) -> Item:
        """Write an item once, however many sequences hold it: a loop's grows by one each time."""
        seen, entry = self._written_items.get(id(item), (None, None))
        if seen is None or entry is None or seen() is not item:
            number = next(self._item_numbers)
            entry = (*self._write(self._items, str(number), item), number)
            if isinstance(item, np.ndarray):
                self._written_items[id(item)] = weakref.ref(item), entry
        return entry

    def _write_bytes(self, group: h5py.Group, key: str, data: bytes) -> None:
        self._write_array(group, key, np.array(data))

    def _write_array(self, group: h5py.Group, key: str, array: Array) -> None:
        offset = self._lay_out(group, key, array)
        if array.size:
            self._filler.put(offset, array)

    def _lay_out(self, group: h5py.Group, key: str, array: Array) -> int:
        """Make an unfilled dataset, and return where its bytes go."""
        space, dtype = h5py.h5s.create_simple(array.shape), _hdf5_type(array.dtype)
        return h5py.h5d.create(group.id, key.encode(), dtype, space, self._layout).get_offset()

    def _finish(self) -> None:
        self._write_bytes(self._file, "index", self.header.to_json())
        self._file.attrs[FORMAT_ATTRIBUTE] = TRACE_FORMAT
        self._filler.finish()


class _ForgivingFile(io.FileIO):
    """Keeps a write error for later: HDF5 crashes when it closes a file that it cannot write."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        try:
            while rest and not self.error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = error
            return 0


@contextmanager
def write_trace(path: Path, header: Header) -> Iterator[TraceWriter]:
    """Write a trace that takes the place of `path` only once it is whole."""
    with replacing(path) as partial, _ForgivingFile(partial, "w+") as metadata:
        with (
            open(partial, "r+b") as raw,
            _create(metadata) as file,
            closing(BackgroundWriter(raw)) as filler,
        ):
            writer = TraceWriter(file, filler, header)
            yield writer
            writer._finish()
        if metadata.error:
            raise metadata.error


@contextmanager
def _create(metadata: _ForgivingFile) -> Iterator[h5py.File]:
    creation = h5py.h5p.create(h5py.h5p.FILE_CREATE)
    # Otherwise HDF5 searches every gap that alignment has left, for each new dataset.
    creation.set_file_space_strategy(h5py.h5f.FSPACE_STRATEGY_NONE, False, 1)
    # If a traceback kept this list alive until Python exits, HDF5 would crash freeing it.
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    try:
        access.set_fileobj_driver(h5py.h5fd.fileobj_driver, metadata)
        access.set_alignment(1, _ALIGNMENT)
        # Without a sieve buffer, HDF5 never rewrites bytes next to a dataset.
        access.set_sieve_buf_size(0)
        access.set_fclose_degree(h5py.h5f.CLOSE_STRONG)
        file = h5py.File(h5py.h5f.create(b"trace", h5py.h5f.ACC_TRUNC, creation, access))
    finally:
        del access
    try:
        yield file
    finally:
        # Closing writes through Python, and Ctrl-C must not land inside HDF5.
        with ThreadPoolExecutor(1) as uninterrupted:
            uninterrupted.submit(file.close).result()


@cache
def _hdf5_type(dtype: np.dtype[Any]) -> h5py.h5t.TypeID:
    return h5py.h5t.py_create(dtype, logical=True)

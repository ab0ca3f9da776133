"""Streaming tensors into a trace file."""

from __future__ import annotations

import io
import json
import os
import time
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from tracediff.core.blocks import in_row_order
from tracediff.core.dtypes import Array, Value, as_text, is_extension, is_string, type_name
from tracediff.core.files import replacing
from tracediff.core.graph import Node, TensorInfo
from tracediff.trace.checksums import Span, checksum, make_seal
from tracediff.trace.filler import BackgroundWriter
from tracediff.trace.header import FORMAT_ATTRIBUTE, TRACE_FORMAT, Header

# An item of a sequence: its type, its shape and its number in /items.
Item = tuple[str, tuple[int, ...], int]

_ALIGNMENT = 64
# Below this, describing another shape of the same bytes takes longer than writing them again.
_SMALLEST_RESHAPED = 64 << 10
_RUN_FIELDS = ("inputs", "notes", "tensors")


class _Dataset(NamedTuple):
    path: bytes
    shape: tuple[int, ...]
    span: Span


class TraceWriter:
    """HDF5 lays out each dataset; a second thread fills it while the next node computes.

    Equal bytes are stored once: a reshaped tensor, or one that a later run has too.
    """

    def __init__(self, file: h5py.File, filler: BackgroundWriter) -> None:
        self._runs: list[tuple[Header, list[Span]]] = []
        self._file = file
        self._filler = filler
        file.create_group("tensors")
        file.create_group("items")
        self._model: tuple[int, int, Future[str]] | None = None
        self._item_spans: list[Span] = []
        self._written_items: dict[int, tuple[weakref.ref[Array], Item]] = {}
        self._datasets: dict[tuple[str, np.dtype[Any]], _Dataset] = {}
        self._layout = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        self._layout.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        self._layout.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
        self._layout.set_obj_track_times(False)

    @property
    def header(self) -> Header:
        """That of the run being written."""
        return self._runs[-1][0]

    def begin(self, header: Header) -> None:
        self._runs.append((header, []))

    def add_model(self, data: memoryview) -> None:
        array = np.frombuffer(data, np.uint8)
        offset = self._lay_out(b"/model", array)
        self._model = offset, len(data), self._filler.compute(checksum, data)
        self._filler.put_when_idle(offset, array)

    def begin_run(self, inputs: Sequence[str], notes: Sequence[str] = ()) -> None:
        """End this run. What is added from here on belongs to the next."""
        header = replace(self.header, inputs=list(inputs), notes=list(notes), nodes=[], tensors={})
        self._file.create_group(f"runs/{len(self._runs)}/tensors")
        self.begin(header)

    def add_node(self, node: Node) -> None:
        self.header.nodes.append(node)

    def add(self, name: str, value: Value) -> None:
        """Append a value, which must not change afterwards."""
        run, spans = len(self._runs) - 1, self._runs[-1][1]
        path = f"/runs/{run}/tensors/{len(spans)}" if run else f"/tensors/{len(spans)}"
        info, array = self._encoded(value)
        spans.append(self._write(path, array))
        self.header.tensors[name] = info

    def _encoded(self, value: Value) -> tuple[TensorInfo, Array]:
        if value is None:
            return TensorInfo("none", ()), np.zeros(0, np.uint8)
        if isinstance(value, dict):
            items = [np.array(list(value)), np.array(list(value.values()))]
            return TensorInfo("map", (len(value),)), _as_json(list(map(self._item_entry, items)))
        if isinstance(value, list):
            entries = list(map(self._item_entry, value))
            return TensorInfo("sequence", (len(value),)), _as_json(entries)
        info = TensorInfo(type_name(value.dtype), value.shape)
        if is_string(value.dtype):
            # HDF5's own strings end at the first NUL.
            return info, _as_json([as_text(item) for item in value.flat])
        return info, value.view(f"u{value.itemsize}") if is_extension(value.dtype) else value

    def _item_entry(self, item: Value) -> Item:
        """List an item once, however many sequences hold it: a loop's grows by one each time."""
        seen, entry = self._written_items.get(id(item), (None, None))
        if seen is None or entry is None or seen() is not item:
            info, array = self._encoded(item)
            number = len(self._item_spans)
            self._item_spans.append(self._write(f"/items/{number}", array))
            entry = (*info, number)
            if isinstance(item, np.ndarray):
                self._written_items[id(item)] = weakref.ref(item), entry
        return entry

    def _write(self, name: str, array: Array) -> Span:
        path, array = name.encode(), in_row_order(array)
        data = array.reshape(-1).view(np.uint8)
        digest = checksum(data.data)
        earlier = self._datasets.get((digest, array.dtype))
        if earlier and earlier.shape == array.shape:
            self._file.id.links.create_hard(path, self._file.id, earlier.path)
            return earlier.span
        if earlier and array.nbytes >= _SMALLEST_RESHAPED:
            self._add_reshaped(path, array, earlier)
            return earlier.span
        span = Span(self._lay_out(path, array), array.nbytes, digest)
        if array.size:
            self._filler.put(span.offset, data)
        self._datasets[digest, array.dtype] = _Dataset(path, array.shape, span)
        return span

    def _lay_out(self, path: bytes, array: Array) -> int:
        """Make an unfilled dataset, and return where its bytes go."""
        space, dtype = h5py.h5s.create_simple(array.shape), _hdf5_type(array.dtype)
        return h5py.h5d.create(self._file.id, path, dtype, space, self._layout).get_offset() or 0

    def _add_reshaped(self, path: bytes, array: Array, earlier: _Dataset) -> None:
        """A virtual dataset, which other programs read like any other."""
        space = h5py.h5s.create_simple(array.shape)
        layout = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        layout.set_obj_track_times(False)
        layout.set_virtual(space, b".", earlier.path, h5py.h5s.create_simple(earlier.shape))
        h5py.h5d.create(self._file.id, path, _hdf5_type(array.dtype), space, layout)

    def _finish(self, written_ns: int | None) -> Span:
        """Write the indexes, and return the place of the main one."""
        (first, spans), *later = self._runs
        later_runs = []
        for run, (header, run_spans) in enumerate(later, 1):
            # Only control flow makes one run's nodes differ from another's.
            is_alike = header.nodes == first.nodes
            fields = (replace(header, nodes=[]) if is_alike else header).to_fields()
            keys = _RUN_FIELDS if is_alike else (*_RUN_FIELDS, "nodes", "definitions")
            index = {key: fields[key] for key in keys} | {"spans": run_spans}
            later_runs.append(self._write(f"/runs/{run}/index", _as_json(index)))
        index = first.to_fields() | {
            "spans": spans,
            "item_spans": self._item_spans,
            "model_span": self._model and Span(*self._model[:2], self._model[2].result()),
            "later_runs": later_runs,
            "written_ns": written_ns,
        }
        span = self._write("/index", _as_json(index))
        self._file.attrs[FORMAT_ATTRIBUTE] = TRACE_FORMAT
        self._filler.finish()
        return span


def _as_json(value: Any) -> Array:
    return np.array(json.dumps(value, separators=(",", ":")).encode())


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


class Draft(ExitStack):
    """A trace that is being written. The end of a `with` finishes it, or removes it after an error.

    With no `model`, the trace holds none. A timeless one has the same bytes each time.
    """

    def __init__(self, path: Path, model: memoryview | None, is_timeless: bool = False) -> None:
        super().__init__()
        self.path = path
        with ExitStack() as stack:
            self.writer = stack.enter_context(_write_trace(path, is_timeless))
            if model is not None:
                self.writer.add_model(model)
            self.push(stack.pop_all())

    def discard(self) -> None:
        """Remove the file, unless it has been finished."""
        self.__exit__(GeneratorExit, GeneratorExit(), None)


@contextmanager
def _write_trace(path: Path, is_timeless: bool) -> Iterator[TraceWriter]:
    """Write a trace that takes the place of `path` only once it is whole.

    Nothing waits for the disk: what a power cut loses fails its checksum.
    """
    with replacing(path) as partial:
        with (
            _ForgivingFile(partial, "w+") as metadata,
            open(partial, "r+b") as raw,
            _create(metadata, is_timeless) as file,
            closing(BackgroundWriter(raw)) as filler,
        ):
            writer = TraceWriter(file, filler)
            yield writer
            # In whole microseconds, which most file systems keep. A golden trace has no time,
            # so that recording it again changes nothing in a repository.
            written_ns = None if is_timeless else time.time_ns() // 1000 * 1000
            index = writer._finish(written_ns)
        if metadata.error:
            raise metadata.error
        with open(partial, "ab") as end:
            end.write(make_seal(index))
        if written_ns:
            with suppress(OSError):
                os.utime(partial, ns=(written_ns, written_ns))


@contextmanager
def _create(metadata: _ForgivingFile, is_timeless: bool) -> Iterator[h5py.File]:
    creation = h5py.h5p.create(h5py.h5p.FILE_CREATE)
    # Otherwise HDF5 searches every gap that alignment has left, for each new dataset.
    creation.set_file_space_strategy(h5py.h5f.FSPACE_STRATEGY_NONE, False, 1)
    # If a traceback kept this list alive until Python exits, HDF5 would crash freeing it.
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    try:
        access.set_fileobj_driver(h5py.h5fd.fileobj_driver, metadata)
        if is_timeless:  # HDF5's later headers hold the time, and no setting reaches the first.
            access.set_libver_bounds(h5py.h5f.LIBVER_EARLIEST, h5py.h5f.LIBVER_LATEST)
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

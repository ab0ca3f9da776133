"""The bytes of a trace file's parts, in each format."""

from __future__ import annotations

import json
import os
import threading
from pathlib import Path
from typing import Any

from tracediff.core.dtypes import dtype_named
from tracediff.core.errors import TracediffError
from tracediff.core.files import map_file
from tracediff.trace.checksums import SEAL_BYTES, Span, checksum, read_seal
from tracediff.trace.hdf5 import open_hdf5
from tracediff.trace.header import FORMAT_ATTRIBUTE, TRACE_FORMAT, Header


class SealedFile:
    """Format 2. The index says where everything lies, so reading needs no HDF5.

    No bytes are handed out before their checksum has been compared. Damage is a ValueError.
    """

    def __init__(self, data: memoryview, index: Span, modified_ns: int) -> None:
        self._data = data
        self._checked: set[tuple[Any, ...]] = set()
        self._model_lock = threading.Lock()
        self._index = json.loads(bytes(self._read(index, "the index")))
        self._indexes = {0: self._index}
        self._is_untouched = self._index["written_ns"] == modified_ns
        self.identity = index.checksum
        self.run_count = 1 + len(self._index["later_runs"])
        self.model_checksum: str | None = (self._index["model_span"] or [None])[-1]

    def header(self, run: int) -> Header:
        return Header.from_fields(self._index | self._run_index(run))

    def tensor(self, run: int, number: int) -> memoryview:
        return self._read(self._run_index(run)["spans"][number], f"tensor {number}")

    def item(self, number: int) -> memoryview:
        return self._read(self._index["item_spans"][number], f"item {number}")

    def model(self) -> memoryview:
        with self._model_lock:  # Its checksum may be under way in the background.
            return self._read(self._index["model_span"], "the model")

    def check_if_touched(self) -> None:
        """Compare every checksum, unless the file still has the time that its writer gave it."""
        if self._is_untouched:
            return
        if self.model_checksum:
            self.model()
        for number in range(len(self._index["item_spans"])):
            self.item(number)
        for run in range(self.run_count):
            for number in range(len(self._run_index(run)["spans"])):
                self.tensor(run, number)

    def close(self) -> None:
        # The map goes with the last array that views it.
        self._data.release()

    def _run_index(self, run: int) -> dict[str, Any]:
        if run not in self._indexes:
            stored = self._read(self._index["later_runs"][run - 1], f"the index of run {run}")
            self._indexes[run] = json.loads(bytes(stored))
        return self._indexes[run]

    def _read(self, place: Any, what: str) -> memoryview:
        offset, size, digest = span = tuple(place)
        data = self._data[offset : offset + size]
        if span not in self._checked:
            if checksum(data) != digest:
                raise ValueError(f"the checksum of {what} is wrong")
            self._checked.add(span)
        return data


class Format1File:
    """The first release's format: one run and no checksums."""

    run_count = 1
    model_checksum = None

    def __init__(self, data: memoryview, file: Any) -> None:
        self._data = data
        self._file = file
        self._located: dict[tuple[str, ...], tuple[int, int]] = {}

    @property
    def identity(self) -> str:
        return checksum(self._data)

    def header(self, run: int) -> Header:
        header = Header.from_fields(json.loads(bytes(self._read("index"))))
        # With no checksum, only what contradicts itself shows damage.
        for info in (*header.tensors.values(), *header.weights.values()):
            if info.is_tensor:
                dtype_named(info.dtype)
        made = {name for node in header.nodes for name in node.outputs}
        if unmade := header.tensors.keys() - made - set(header.inputs):
            raise ValueError(f"no node makes {min(unmade)!r}")
        return header

    def tensor(self, run: int, number: int) -> memoryview:
        return self._read("tensors", str(number))

    def item(self, number: int) -> memoryview:
        return self._read("items", str(number))

    def model(self) -> memoryview:
        return self._read("model")

    def check_if_touched(self) -> None:
        """There is nothing to compare."""

    def close(self) -> None:
        self._file.close()
        self._data.release()

    def _read(self, *keys: str) -> memoryview:
        if keys not in self._located:
            self._located[keys] = self._locate(keys)
        offset, size = self._located[keys]
        return self._data[offset : offset + size]

    def _locate(self, keys: tuple[str, ...]) -> tuple[int, int]:
        """Mapping a dataset also rules out those that point to other files."""
        import h5py

        found = self._file.id
        for key in keys:
            if found.links.get_info(key.encode()).type != h5py.h5l.TYPE_HARD:
                raise ValueError(f"{key} is a link")
            found = h5py.h5o.open(found, key.encode())
        offset = found.get_offset()
        if offset is None and 0 not in found.shape:
            raise ValueError(f"dataset {keys[-1]} is not contiguous")
        return offset or 0, found.get_storage_size()


TraceFile = SealedFile | Format1File


def open_trace_file(path: Path) -> TraceFile:
    try:
        data, modified_ns = map_file(path), path.stat().st_mtime_ns
    except OSError as error:
        raise TracediffError(
            f"cannot read {path}: {error.strerror}. Check its permissions and the disk."
        ) from error
    if index := read_seal(data):
        return SealedFile(data, index, modified_ns)
    file = open_hdf5(path)
    version = file.attrs.get(FORMAT_ATTRIBUTE)
    if version == 1:
        return Format1File(data, file)
    file.close()
    if version is None:
        raise ValueError("it is an HDF5 file of another kind")
    if version == TRACE_FORMAT:
        raise ValueError("it is cut off, or another program has changed it")
    raise TracediffError(
        f"{path} has trace format {version}, and this tracediff reads formats up to "
        f"{TRACE_FORMAT}. Upgrade tracediff, or record again."
    )


def is_trace(path: Path) -> bool:
    """Whether a file is a trace, as opposed to any other HDF5 file."""
    try:
        with open(path, "rb") as stream:
            stream.seek(-SEAL_BYTES, os.SEEK_END)
            if read_seal(stream.read()):
                return True
        with open_hdf5(path) as file:
            return FORMAT_ATTRIBUTE in file.attrs
    except (OSError, KeyError, RuntimeError):
        return False

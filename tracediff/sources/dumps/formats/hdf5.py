"""HDF5 files other than traces: one dataset a tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from tracediff.core.dtypes import Array
from tracediff.core.graph import TensorInfo
from tracediff.sources.dumps.entry import Entry, Form, Refused, check_expansion

if TYPE_CHECKING:
    import h5py


class Hdf5Member(Entry):
    def __init__(self, label: str, file: Callable[[], h5py.File], key: str) -> None:
        super().__init__(key, f"{key} in {label}")
        self._file = file
        self._key = key

    def _read(self, expected: TensorInfo) -> Array:
        import h5py

        dataset = self._file()[self._key]
        if dataset.external or dataset.is_virtual:
            raise ValueError("its data lies in other files, which are never read")
        chunk_bytes = dataset.dtype.itemsize * np.prod(dataset.chunks or (), dtype=object)
        check_expansion(max(dataset.nbytes, chunk_bytes), expected)
        if dataset.size and not dataset.id.get_storage_size():
            raise ValueError("it was never written")
        if h5py.check_string_dtype(dataset.dtype):
            return np.array(dataset.asstr("utf-8")[()], object)
        if dataset.dtype.hasobject or dataset.dtype.names or dataset.shape is None:
            raise ValueError("it holds no tensor of an ONNX type")
        return np.asarray(dataset[()])

    def _form(self, expected: TensorInfo) -> Form:
        dataset = self._file()[self._key]
        return Form(dataset.dtype, tuple(dataset.shape))


def hdf5_entries(label: str, file: Callable[[], h5py.File]) -> list[Entry]:
    import h5py

    root = file()
    links: list[tuple[bytes, int]] = []
    root.id.links.visit(lambda key, link: links.append((key, link.type)), info=True)
    entries: list[Entry] = []
    for encoded, kind in links:
        key = encoded.decode(errors="surrogateescape")
        if kind != h5py.h5l.TYPE_HARD:
            entries.append(Refused(key, f"{key} in {label}", "it is a link, which is not followed"))
        elif h5py.h5o.get_info(root.id, encoded).type == h5py.h5o.TYPE_DATASET:
            entries.append(Hdf5Member(label, file, key))
    return entries

"""numpy's .npy, alone or inside an .npz archive."""

from __future__ import annotations

import io
import math
import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tracediff.core.dtypes import Array
from tracediff.core.graph import TensorInfo
from tracediff.sources.dumps.entry import Entry, Form, check_expansion
from tracediff.sources.dumps.formats.disk import file_bytes, first_bytes

if TYPE_CHECKING:
    from zipfile import ZipFile

MAGIC = b"\x93NUMPY"
_LONGEST_HEADER = 4096


class _NpyHeader(NamedTuple):
    form: Form
    fortran_order: bool
    length: int
    data_bytes: int


class NpyFile(Entry):
    is_mapped = True

    def _read(self, expected: TensorInfo) -> Array:
        return parse_npy(file_bytes(self.path))

    def _form(self, expected: TensorInfo) -> Form:
        return _header(first_bytes(self.path, _LONGEST_HEADER)).form


class NpzMember(Entry):
    def __init__(self, label: str, archive: Callable[[], ZipFile], member: str) -> None:
        super().__init__(member.removesuffix(".npy"), f"{member} in {label}")
        self._archive = archive
        self._member = member

    def _read(self, expected: TensorInfo) -> Array:
        size = self._archive().getinfo(self._member).file_size
        check_expansion(size, expected)
        return parse_npy(self._first_bytes(size))

    def _form(self, expected: TensorInfo) -> Form:
        return _header(self._first_bytes(_LONGEST_HEADER)).form

    def _first_bytes(self, count: int) -> bytes:
        import zipfile

        archive = self._archive()
        # zipfile puts no bound on what one step of bzip2 or LZMA expands to.
        if archive.getinfo(self._member).compress_type > zipfile.ZIP_DEFLATED:
            raise ValueError("it is compressed by another method than deflate")
        with archive.open(self._member) as member:
            return member.read(count)


def open_npz(path: str) -> ZipFile:
    import zipfile

    try:
        return zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise ValueError("it is cut off, or its writer did not finish the archive") from error


def npz_entries(label: str, archive: Callable[[], ZipFile]) -> list[Entry]:
    members = dict.fromkeys(archive().namelist())
    return [NpzMember(label, archive, member) for member in members if not member.endswith("/")]


def parse_npy(data: bytes | memoryview) -> Array:
    (dtype, shape), fortran_order, length, data_bytes = _header(data)
    held = len(data) - length
    if held != data_bytes:
        fault = "it is cut off" if held < data_bytes else "it is too long"
        raise ValueError(f"{fault}: its header promises {data_bytes:,} bytes, and {held:,} follow")
    return np.ndarray(shape, dtype, data, length, order="F" if fortran_order else "C")


def _header(data: bytes | memoryview) -> _NpyHeader:
    if data[:6] != MAGIC or len(data) < 12:
        raise ValueError("it does not start as an .npy file does" if data else "it is empty")
    start = 10 if data[6] == 1 else 12
    length = start + int.from_bytes(data[8:start], "little")
    if length > _LONGEST_HEADER:
        raise ValueError(f"its header claims {length:,} bytes; the limit is {_LONGEST_HEADER:,}")
    if length > len(data):
        raise ValueError("it is cut off inside its header")
    return _parse_header(bytes(data[:length]))


# Parsing a header takes several times as long as reading a small file, and few are distinct.
@lru_cache(4096)
def _parse_header(header: bytes) -> _NpyHeader:
    # numpy writes float8_e5m2 as `<f1`, and cannot read that back.
    stream = io.BytesIO(header.replace(b"'<f1'", b"'|V1'"))
    major, _ = np.lib.format.read_magic(stream)
    read = (
        np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    )
    with warnings.catch_warnings(action="ignore"):
        shape, fortran_order, dtype = read(stream)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are never loaded. Save a plain array")
    if dtype.names or dtype.shape or dtype.kind in "mM" or not dtype.itemsize:
        raise ValueError(f"its type, {dtype}, is not an ONNX type")
    if min(shape, default=0) < 0:
        raise ValueError("its shape has a negative size")
    return _NpyHeader(
        Form(dtype, shape), fortran_order, len(header), math.prod(shape) * dtype.itemsize
    )

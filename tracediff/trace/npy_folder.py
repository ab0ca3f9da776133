"""A trace's tensors as a folder of .npy files, for programs that read no HDF5."""

from __future__ import annotations

import io
import os
import string
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from urllib.parse import quote

import numpy as np

from tracediff.core.dtypes import Array, Value, describe, is_extension, is_string
from tracediff.core.files import FileContents, write_files
from tracediff.trace.reader import Trace

# In bytes, on every common file system.
_LONGEST_FILE_NAME = 255


def write_npy_folder(
    folder: str | os.PathLike[str], trace: Trace, force: bool = False
) -> list[str]:
    """Write the inputs and every tensor. Returns sentences on what no .npy file can hold.

    Each of several runs gets a folder, `step_0` and so on.
    """
    files: dict[str, FileContents] = {}
    left_out = []
    for run in map(trace.run, range(trace.run_count)):
        prefix = f"step_{run.run_number}/" * (trace.run_count > 1)
        own, sentences = npy_files({**run.inputs, **run})
        files.update((prefix + name, contents) for name, contents in own.items())
        left_out += sentences
    write_files(Path(folder), files, force)
    return list(dict.fromkeys(left_out))


def npy_files(values: Mapping[str, Value]) -> tuple[dict[str, FileContents], list[str]]:
    """The files by name, and a sentence for each value that has none.

    A sequence becomes `name.0`, `name.1`..., as dump folders hold one.
    """
    files: dict[str, FileContents] = {}
    left_out = []
    alike = Counter(name.lower() for name in values)
    for name, value in values.items():
        arrays = {name: value}
        if isinstance(value, list) and value:
            arrays = {f"{name}.{index}": item for index, item in enumerate(value)}
        named = {_file_name(key, alike[name.lower()] > 1): array for key, array in arrays.items()}
        if not all(isinstance(array, np.ndarray) for array in arrays.values()):
            reason = f"the format cannot hold it ({describe(value)})"
        elif any(key != name and key in values for key in arrays):
            reason = "other tensors have the names of its items"
        elif max(map(len, named)) > _LONGEST_FILE_NAME:
            reason = "its name is too long for one"
        else:
            files.update((file, partial(_npy_pieces, array)) for file, array in named.items())
            continue
        left_out.append(f"{name} has no .npy file: {reason}.")
    return files, left_out


def _file_name(name: str, has_twin: bool) -> str:
    """Windows and macOS take `X` and `x` for one file, so then capitals are encoded too."""
    capitals = string.ascii_uppercase if has_twin else ""
    return "".join(f"%{ord(c):X}" if c in capitals else quote(c, safe="") for c in name) + ".npy"


def _npy_pieces(array: Array) -> Iterator[bytes | memoryview]:
    if is_string(array.dtype):
        array = array.astype(str)  # An object array would need a pickle.
    elif is_extension(array.dtype):
        array = array.view(f"V{array.itemsize}")
    array = np.asarray(array, order="C")
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(array))
    yield header.getvalue()
    yield array.reshape(-1).view(np.uint8).data

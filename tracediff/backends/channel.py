"""Messages between tracediff and its worker. Large tensors cross in a mapped file."""

from __future__ import annotations

import mmap
import os
import pickle
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from tracediff.core.files import write_error

# Fewer bytes than this go down the pipe. A file is slower for them, and holds a descriptor open.
_SMALLEST_MAPPED = 2**20
# Each array starts at a multiple of this, as vector instructions prefer.
_ALIGNMENT = 64


def send(pipe: IO[bytes], message: Any, folder: str) -> None:
    buffers: list[pickle.PickleBuffer] = []
    outline = pickle.dumps(message, 5, buffer_callback=buffers.append)
    views = [buffer.raw() for buffer in buffers]
    if sum(map(len, views)) < _SMALLEST_MAPPED:
        packet: Any = outline, None, list(map(bytearray, views))
    else:
        packet = outline, *_write(views, folder)
    pipe.write(pickle.dumps(packet, 5))
    pipe.flush()


def receive(pipe: IO[bytes]) -> Any:
    """The arrays in it are the receiver's own. Raises EOFError once the other side is gone."""
    try:
        outline, path, parts = pickle.load(pipe)
    except pickle.UnpicklingError as error:
        raise EOFError from error
    if path:
        with open(path, "rb") as file:
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        with suppress(OSError):  # Windows keeps a mapped file, until its folder goes.
            os.unlink(path)
        parts = [data[start : start + length] for start, length in parts]
    return pickle.loads(outline, buffers=parts)


def _write(views: list[memoryview], folder: str) -> tuple[str, list[tuple[int, int]]]:
    places = []
    try:
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            for view in views:
                places.append((file.tell(), len(view)))
                file.writelines([view, bytes(-len(view) % _ALIGNMENT)])
    except OSError as error:
        raise write_error(Path(folder, "tracediff-tensors"), error) from error
    return file.name, places

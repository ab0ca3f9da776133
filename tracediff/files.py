"""Mapping files, and replacing them without a half-written moment."""

from __future__ import annotations

import errno
import glob
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath

from tracediff.errors import TracediffError


def map_file(path: Path) -> memoryview:
    """A file's bytes, read-only and paged in on demand."""
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size == 0:
            return memoryview(b"")
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` on success, and is removed otherwise."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(path)
        yield partial
        os.replace(partial, path)
    except OSError as error:
        raise write_error(path, error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def named_folder(parent: Path, name: str) -> Path:
    """The folder of a model's name, which comes from a trace and may be a stranger's."""
    if name in ("", "..") or "\0" in name or PureWindowsPath(name).name != name:
        raise TracediffError(f"the model's name, {name!r}, is no folder name. Give the folder.")
    return parent / name


def write_error(path: Path, error: OSError) -> TracediffError:
    reason = os.strerror(error.errno) if error.errno else str(error)
    if isinstance(error, FileExistsError | NotADirectoryError):
        reason = "a file stands where a folder belongs"
    other = "set TMPDIR to another folder" if _is_scratch(path) else "choose another path"
    is_full = error.errno in (None, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    remedy = f"Make room, or {other}" if is_full else other[0].upper() + other[1:]
    return TracediffError(f"cannot write {path}: {reason}. {remedy}.")


def _is_scratch(path: Path) -> bool:
    """Whether tracediff chose the path, in the system's temporary folder."""
    import tempfile

    return str(path).startswith(os.path.join(tempfile.tempdir or os.devnull, "tracediff-"))


def _remove_abandoned(path: Path) -> None:
    """Delete what killed runs left of `path`: it can be gigabytes."""
    if os.name != "posix":  # Elsewhere, signal 0 is no harmless probe.
        return
    for partial in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        with suppress(ValueError, OverflowError, OSError):
            try:
                os.kill(int(partial.suffixes[-2][1:]), 0)
            except ProcessLookupError:
                partial.unlink()

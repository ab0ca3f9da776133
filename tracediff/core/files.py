"""Mapping files, and writing them atomically without overwriting a user's own."""

from __future__ import annotations

import errno
import mmap
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath

from tracediff.core.errors import TracediffError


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
    if os.name != "posix":  # On Windows, signal 0 is not a harmless check.
        return
    import glob

    for partial in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        with suppress(ValueError, OverflowError, OSError):
            try:
                os.kill(int(partial.suffixes[-2][1:]), 0)
            except ProcessLookupError:
                partial.unlink()


# Gives a file's bytes in pieces. It is called when they are needed, to hold one file at a time.
FileContents = Callable[[], Iterable[bytes | memoryview]]
_BLOCK = 1 << 20


def write_files(
    folder: Path, files: Mapping[str, FileContents], force: bool, obsolete: Iterable[Path] = ()
) -> None:
    """Write all of `files`, by relative path, or none of them.

    A file that holds the right bytes already is left alone. Replacing any other, or deleting
    an `obsolete` one, takes `force`.
    """
    try:
        changed = {
            folder / name: contents
            for name, contents in files.items()
            if not _holds(folder / name, contents)
        }
        obsolete = list(obsolete)
        _check_way_is_clear([*filter(os.path.lexists, changed), *obsolete], force)
        if changed:
            _stage_and_move(folder, changed)
        for path in obsolete:
            path.unlink()
    except OSError as error:
        raise write_error(folder, error) from error


def _holds(path: Path, contents: FileContents) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        for piece in contents():
            for start in range(0, len(piece), _BLOCK):
                block = bytes(piece[start : start + _BLOCK])
                if file.read(len(block)) != block:
                    return False
        return not file.read(1)


def _check_way_is_clear(existing: list[Path], force: bool) -> None:
    for path in existing:
        if path.is_dir():
            raise TracediffError(f"the folder {path} is where a file belongs. Move it away.")
    if existing and not force:
        more = f" (and {len(existing) - 1} more)" if len(existing) > 1 else ""
        raise TracediffError(
            f"{existing[0]}{more} exists and would be lost. "
            "Choose another folder with -o, or pass --force."
        )


def _stage_and_move(folder: Path, files: Mapping[Path, FileContents]) -> None:
    import tempfile

    parents = {parent for path in files for parent in path.parents}
    new_folders = sorted(parent for parent in parents if not parent.is_dir())
    for parent in filter(os.path.lexists, new_folders):
        raise TracediffError(f"{parent} is not a folder. Move it away, or choose another path.")
    try:
        for parent in new_folders:
            parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".tracediff-", folder) as staging:
            for index, contents in enumerate(files.values()):
                with open(Path(staging, str(index)), "wb") as file:
                    file.writelines(contents())
            for index, path in enumerate(files):
                os.replace(Path(staging, str(index)), path)
    except BaseException:
        for parent in reversed(new_folders):
            with suppress(OSError):
                parent.rmdir()
        raise

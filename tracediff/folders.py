"""Writing a set of files into a folder that may hold a user's own."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from tracediff.errors import TracediffError
from tracediff.files import write_error

# Gives a file's bytes in pieces. It is called when they are needed, to hold one file at a time.
Contents = Callable[[], Iterable[bytes | memoryview]]
_BLOCK = 1 << 20


def write_files(
    folder: Path, files: Mapping[str, Contents], force: bool, obsolete: Iterable[Path] = ()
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


def _holds(path: Path, contents: Contents) -> bool:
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


def _stage_and_move(folder: Path, files: Mapping[Path, Contents]) -> None:
    parents = {parent for path in files for parent in path.parents}
    new_folders = sorted(parent for parent in parents if not parent.is_dir())
    for parent in filter(os.path.lexists, new_folders):
        raise TracediffError(f"{parent} is no folder. Move it away, or choose another path.")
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

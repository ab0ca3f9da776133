"""Finding the entries of a dump, without reading a tensor."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import field
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

from tracediff.core.errors import TracediffError
from tracediff.core.light_dataclass import light_dataclass
from tracediff.sources.dumps.entry import Entry, Refused, reason_of
from tracediff.sources.dumps.formats.disk import first_bytes
from tracediff.sources.dumps.formats.hdf5 import hdf5_entries
from tracediff.sources.dumps.formats.memory import mapping_entries
from tracediff.sources.dumps.formats.npy import NpyFile, npz_entries, open_npz
from tracediff.sources.dumps.formats.polygraphy import polygraphy_runners
from tracediff.sources.dumps.formats.proto import ProtoFile
from tracediff.sources.dumps.formats.raw import RawFile
from tracediff.sources.dumps.formats.safetensors import open_safetensors, safetensors_entries
from tracediff.sources.dumps.formats.text import TextFile
from tracediff.trace.hdf5 import open_hdf5
from tracediff.trace.reader import Trace
from tracediff.trace.storage import is_trace

FILE_FORMATS: dict[str, Callable[[str, str, str], Entry]] = {
    "npy": NpyFile,
    **dict.fromkeys(("pb", "tensorproto"), ProtoFile),
    **dict.fromkeys(("bin", "raw"), RawFile),
    **dict.fromkeys(("txt", "csv", "tsv"), TextFile),
}
_ARCHIVE_FORMATS: dict[str, tuple[Callable[[str], Any], Callable[[str, Any], list[Entry]]]] = {
    "npz": (open_npz, npz_entries),
    "safetensors": (open_safetensors, safetensors_entries),
    **dict.fromkeys(("h5", "hdf5"), (open_hdf5, hdf5_entries)),
}
_MOST_OPEN_ARCHIVES = 16
_MOST_FILES = 1_000_000
# What operating systems leave in a folder.
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini", "__MACOSX", ".git")


class NoTensors(TracediffError):
    """A dump is absent or empty. What to do about it depends on who should have written it."""


@light_dataclass
class Listing:
    """The entries of one dump."""

    label: str
    entries: list[Entry]
    # Names of files lose characters, so two tensors can land on one. Keys do not.
    is_folder: bool = False
    # Archives in a folder, by label. They are the dump only if no loose file pairs.
    archives: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    # The trace that the entries are the tensors of.
    trace: Trace | None = None
    # The Polygraphy runner that made the entries.
    runner: str = ""


def list_dump(
    dump: Path | Mapping[str, Any], fresh: Callable[[Path], bool] | None = None
) -> list[Listing]:
    """One listing, or one for each runner of a Polygraphy file."""
    if isinstance(dump, Mapping):
        if isinstance(dump, Trace):
            return [Listing(str(dump.path), mapping_entries(dump), trace=dump)]
        return [Listing("the given mapping", mapping_entries(dump))]
    try:
        if dump.is_dir():
            return [_list_folder(dump, fresh)]
        file = dump_file(dump)
    except OSError as error:
        raise TracediffError(f"cannot read {dump}: {reason_of(error)}.") from error
    if file is None:
        raise NoTensors(
            f"there is no dump at {dump}. Have the backend write its tensors there, or name the "
            "folder or file that holds them."
        )
    if fresh and not fresh(file):
        return [Listing(str(dump), [])]
    listings = _list_file(file)
    return listings if file == dump else [_part(listings, dump.relative_to(file).as_posix())]


def dump_file(path: Path) -> Path | None:
    """The file that a path names, itself or by one of its parts: `steps.npz/turn_1`."""
    return next((file for file in (path, *path.parents) if file.is_file()), None)


def open_archives(folder: Listing) -> list[Listing]:
    """A folder as the archives in it, which add up to one dump."""
    entries = [entry for entry in folder.entries if entry.label not in folder.archives]
    merged = Listing(folder.label, entries, notes=folder.notes, problems=list(folder.problems))
    opened = _archive_cache()
    if results := [label for label, path in folder.archives.items() if is_polygraphy(path)]:
        return _open_polygraphy(folder, results)
    for label, path in folder.archives.items():
        stem, extension = split_extension(label)
        if extension == "json":
            continue
        if extension in ("h5", "hdf5") and is_trace(Path(path)):
            continue  # Probably the reference, which would match itself.
        try:
            listings = _list_archive(label, path, opened)
        except Exception as error:
            merged.problems.append(f"Cannot read {label}: {reason_of(error)}.")
            continue
        entries = listings[0].entries
        for entry in entries:
            unnamed = len(entries) == 1 and entry.name in ("arr_0", "data", "tensor")
            entry.name = stem if unnamed else label[: label.rfind("/") + 1] + entry.name
        merged.entries += entries
    if not merged.entries:  # So that a message can say what the folder does hold.
        merged.entries = folder.entries
    return [merged]


def _open_polygraphy(folder: Listing, labels: list[str]) -> list[Listing]:
    """Given a folder, Polygraphy numbers its files, one an iteration."""
    first = min(labels)
    is_numbered = all(split_extension(label)[0].isdigit() for label in labels)
    if labels[1:] and not is_numbered:
        raise TracediffError(
            f"{folder.label} holds more than one dump: {', '.join(labels[:5])}. Name one of them."
        )
    listings = _list_file(Path(folder.archives[first]))
    for listing in listings if labels[1:] else ():
        listing.problems.append(
            f"{folder.label} holds {len(labels):,} iterations, and the trace has one run. Record "
            "them all, with a folder of --inputs, or name one file."
        )
    return listings


def split_extension(label: str) -> tuple[str, str]:
    stem, dot, extension = label.rpartition(".")
    return (stem, extension.lower()) if dot else (label, "")


def _is_archive(extension: str) -> bool:
    return extension in _ARCHIVE_FORMATS or extension == "json"


def _list_file(path: Path) -> list[Listing]:
    _, extension = split_extension(path.name)
    if extension not in FILE_FORMATS and is_trace(path):
        return list_dump(Trace(path))
    if not _is_archive(extension):
        return [Listing(str(path), [_file_entry(path.name, str(path))], is_folder=True)]
    try:
        return _list_archive(str(path), str(path), _archive_cache())
    except Exception as error:
        raise TracediffError(f"cannot read {path}: {reason_of(error)}. Write it again.") from error


def _list_archive(label: str, path: str, opened: Callable[..., Any]) -> list[Listing]:
    _, extension = split_extension(path)
    if extension == "json":
        runners = polygraphy_runners(label, path) or {"": []}
    else:
        open_archive, list_entries = _ARCHIVE_FORMATS[extension]
        runners = {"": list_entries(label, lambda: opened(open_archive, path))}
    for entry in chain.from_iterable(runners.values()):
        entry.path = path
    return [Listing(label, entries, runner=runner) for runner, entries in runners.items()]


def _archive_cache() -> Callable[..., Any]:
    return lru_cache(_MOST_OPEN_ARCHIVES)(lambda open_archive, path: open_archive(path))


def is_polygraphy(path: str) -> bool:
    """Whether a file is its results, or one iteration of its inputs."""
    stem, extension = split_extension(os.path.basename(path))
    if extension != "json":
        return False
    try:
        head = first_bytes(path, 1024)
        return b'"lst"' in head[:64] or (stem.isdigit() and b'"array"' in head)
    except OSError:
        return False


def _part(listings: list[Listing], part: str) -> Listing:
    """One runner, or the entries under one prefix."""
    for listing in listings:
        if listing.runner == part:
            return listing
    whole = listings[0]
    entries = [entry for entry in whole.entries if entry.name.startswith(f"{part}/")]
    if not entries:
        runners = ", ".join(listing.runner for listing in listings)
        hint = f" Its runners are {runners}." if whole.runner else ""
        raise TracediffError(f"{whole.label} is a file, and has no part named {part}.{hint}")
    for entry in entries:
        entry.name = entry.name[len(part) + 1 :]
    return Listing(f"{whole.label}/{part}", entries)


def _list_folder(folder: Path, fresh: Callable[[Path], bool] | None) -> Listing:
    listing = Listing(str(folder), [], is_folder=True)
    for label, file in _walk(folder, listing.problems):
        if fresh and not fresh(Path(file.path)):
            continue
        entry = _file_entry(label, file.path)
        if file.is_symlink() and not Path(os.path.realpath(file)).is_relative_to(folder.resolve()):
            entry = Refused(entry.name, label, "it is a link that leaves the dump's folder")
        elif not os.path.isfile(file) if file.is_symlink() else not file.is_file():
            entry = Refused(entry.name, label, "it is no regular file")
        elif isinstance(entry, TextFile) and _is_archive(split_extension(label)[1]):
            listing.archives[label] = file.path
        listing.entries.append(entry)
    return listing


def _walk(folder: Path, problems: list[str]) -> Iterator[tuple[str, os.DirEntry[str]]]:
    pending = [("", str(folder))]
    count = 0
    while pending:
        prefix, path = pending.pop()
        try:
            with os.scandir(path) as scan:
                files = sorted(scan, key=lambda file: file.name)
        except OSError as error:
            if not prefix:
                raise
            problems.append(f"Cannot read the folder {prefix}: {reason_of(error)}.")
            continue
        count += len(files)
        if count > _MOST_FILES:
            raise TracediffError(
                f"{folder} holds over {_MOST_FILES:,} files. Name the folder of the dump itself."
            )
        for file in files:
            if file.name in _LITTER or file.name.startswith("._"):
                continue
            if file.is_dir(follow_symlinks=False):
                pending.append((f"{prefix}{file.name}/", file.path))
            else:
                yield prefix + file.name, file


def _file_entry(label: str, path: str) -> Entry:
    stem, extension = split_extension(label)
    if extension in FILE_FORMATS:
        return FILE_FORMATS[extension](stem, label, path)
    # MNN's text files have no extension, and their names may have dots.
    return TextFile(label, label, path)

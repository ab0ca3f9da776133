"""External weight files: where they may lie, and whether they have changed."""

from __future__ import annotations

from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from tracediff.core.errors import TracediffError
from tracediff.core.files import map_file


class WeightFile(NamedTuple):
    """An external weight file as it was when a trace was recorded."""

    path: str
    size: int
    stamp: str
    sha256: str

    @classmethod
    def of(cls, path: Path) -> WeightFile:
        return cls(str(path), path.stat().st_size, file_stamp(path), _sha256(path))

    def is_at(self, path: Path) -> bool:
        """Whether `path` holds these very weights."""
        if not path.is_file() or path.stat().st_size != self.size:
            return False
        return file_stamp(path) == self.stamp or _sha256(path) == self.sha256


def relative_location(location: str) -> Path:
    """A model's name for a weight file as a path, refused if it leaves the model's folder."""
    windows = PureWindowsPath(location)  # Reads both kinds of separator.
    if not windows.parts or windows.anchor or ".." in windows.parts or "\0" in location:
        raise TracediffError(
            f"the model keeps weights in {location!r}, outside its own folder. "
            "Save the model again with its weights beside it."
        )
    return Path(*windows.parts)


def find_weight_file(model_path: Path, location: str) -> Path:
    """The real path of a weight file, which must lie with the model."""
    path = model_path.parent / relative_location(location)
    if not path.is_file():
        raise TracediffError(
            f"{model_path} keeps weights in {path}, which is missing. Copy it beside the model."
        )
    real = path.resolve()
    is_beside = real.parent == model_path.resolve().parent
    if not (
        real.is_relative_to(model_path.parent.resolve())
        or is_beside
        or is_hub_blob(real, model_path)
    ):
        raise TracediffError(
            f"{path} is a link that leaves the model's folder. Copy the weights beside the model."
        )
    return real


def is_hub_blob(real: Path, model_path: Path) -> bool:
    """Whether a link beside a model in Hugging Face's cache leads to that cache's own store.

    Each repository has a folder of blobs, which may in turn link into one that all share.
    """
    for snapshots in model_path.parent.resolve().parents:
        repository = snapshots.parent
        if snapshots.name == "snapshots" and repository.name.startswith("models--"):
            return (
                real.parent == repository / "blobs"
                or real.parent.parent == repository.parent / "blobs"
            )
    return False


class MappedFile(NamedTuple):
    data: memoryview
    stamp: str

    @classmethod
    def of(cls, path: Path) -> MappedFile:
        stamp = file_stamp(path)  # First, so that it is never that of a later file.
        return cls(map_file(path), stamp)


def file_stamp(path: Path) -> str:
    """A text that changes with any write. While it is the same, the file need not be hashed."""
    status = path.stat()
    return f"{status.st_ino}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def _sha256(path: Path) -> str:
    import hashlib

    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

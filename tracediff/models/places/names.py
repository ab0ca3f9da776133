"""What a MODEL argument refers to, worked out without loading it or importing onnx."""

from __future__ import annotations

import os
import re
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple
from urllib.parse import unquote

from tracediff.core.errors import TracediffError
from tracediff.models.places.folder import MANIFEST, is_model_folder

MODELS_FOLDER = Path("models")
BUILT_IN = "resnet"
HUB_PREFIX = "hf:"
# Where a repository keeps its model, in the order tried.
DEFAULT_HUB_FILES = ("onnx/model.onnx", "model.onnx")


class Place(NamedTuple):
    form: Literal["file", "folder", "built-in", "hub"]
    # Meaningful for a file or a folder.
    path: Path


def find_place(spec: str) -> Place | None:
    """The first form of MODEL that fits."""
    path = Path(spec)
    if not spec:
        return None
    # Unlike Path's methods, these take a name too long for any file.
    if os.path.isfile(path):
        return Place("folder", path.parent) if path.name == MANIFEST else Place("file", path)
    for folder in (path, MODELS_FOLDER / path):
        if os.path.isdir(folder) and is_model_folder(folder):
            return Place("folder", folder)
    if spec == BUILT_IN:
        return Place("built-in", path)
    return Place("hub", path) if spec.startswith(HUB_PREFIX) else None


def model_name(spec: str) -> str:
    """The name in traces/<name>.h5. The model need not exist any more."""
    place = find_place(spec)
    if place and place.form == "hub":
        repository, revision, file = split_hub_spec(spec)
        name = repository.partition("/")[2]
        if revision:
            name += "-" + re.sub(r"[^\w.-]", "_", revision)[:40]
        default = not file or file in DEFAULT_HUB_FILES
        return name if default else f"{name}-{PurePosixPath(file).stem}"
    path = Path(os.path.abspath(place.path if place else spec))
    is_file = place.form == "file" if place else _has_model_suffix(spec)
    return (path.stem if is_file else path.name) or "model"


def is_model(spec: str) -> bool:
    """Whether an argument names a model, as opposed to a dump or a trace."""
    if os.path.isdir(spec):
        # A dump folder called `resnet` is still a dump folder.
        return is_model_folder(Path(spec))
    place = find_place(spec)
    return _has_model_suffix(spec) or (place is not None and place.form != "file")


def split_hub_spec(spec: str) -> tuple[str, str, str]:
    """The repository, the revision and the file. The last two are empty if left out.

    As in the hub's own hf:// paths, a revision such as refs/pr/1 has its slashes encoded.
    """
    parts = spec.removeprefix(HUB_PREFIX).rstrip("/").split("/")
    repository, at, revision = "/".join(parts[:2]).partition("@")
    revision = unquote(revision)
    words = [*repository.split("/"), *parts[2:], *(revision.split("/") if at else ())]
    if "/" not in repository or {"", ".", ".."}.intersection(words) or "\\" in spec + revision:
        raise TracediffError(f"{spec!r} names no hub model. Write hf:OWNER/REPO[@REVISION][/FILE].")
    return repository, revision, "/".join(parts[2:])


def _has_model_suffix(spec: str) -> bool:
    return spec.lower().endswith(".onnx")

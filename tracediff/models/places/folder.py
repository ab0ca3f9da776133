"""Which files make up a model folder: inputs.json's, or those of ONNX's test layout."""

from __future__ import annotations

import json
import os
import re
import unicodedata
from dataclasses import field
from pathlib import Path, PureWindowsPath
from typing import Any

from tracediff.core.errors import TracediffError
from tracediff.core.light_dataclass import light_dataclass
from tracediff.models.storage.external import is_hub_blob

MANIFEST = "inputs.json"
MODEL_FILE = "model.onnx"
DATA_SET_PREFIX = "test_data_set_"
_MODEL_FILES = (MODEL_FILE, f"onnx/{MODEL_FILE}")
_MANIFEST_FORM = '{"modelpath": "model.onnx", "inputs": ["x.pb"], "outputs": ["y.pb"]}'
_LARGEST_JSON = 64 << 20


@light_dataclass
class ModelFolder:
    model: Path
    # The .pb files, by their position in the graph.
    inputs: dict[int, Path] = field(default_factory=dict)
    outputs: dict[int, Path] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def is_model_folder(folder: Path) -> bool:
    try:
        return bool(_usual_model(folder) or _read_manifest(folder))
    except TracediffError:  # Loading it will say what is wrong with its inputs.json.
        return True


def read_model_folder(folder: Path, data_set: int | None) -> ModelFolder:
    """inputs.json comes first, unless a data set is asked for."""
    manifest = _read_manifest(folder)
    notes: list[str] = []
    if "modelpath" in manifest:
        model = _listed_file(folder, manifest["modelpath"], notes)
    elif usual := _usual_model(folder):
        model = usual
    else:
        raise TracediffError(f'{folder / MANIFEST} has no "modelpath". Write {_MANIFEST_FORM}.')
    layout = ModelFolder(model, notes=notes)
    if not manifest and os.path.isfile(folder / MANIFEST):
        notes.append(f"{folder / MANIFEST} is not used: its form is not {_MANIFEST_FORM}.")
    data_sets = numbered(folder, DATA_SET_PREFIX, "")
    if data_set is None and ("inputs" in manifest or "outputs" in manifest):
        layout.inputs = _listed_tensors(layout, folder, manifest, "inputs")
        layout.outputs = _listed_tensors(layout, folder, manifest, "outputs")
        used = MANIFEST
    elif data_set is not None or data_sets:
        number = min(data_sets) if data_set is None else data_set
        if number not in data_sets:
            raise TracediffError(
                f"{folder} has no test_data_set_{number}. Its data sets: {_numbers(data_sets)}."
            )
        layout.inputs = numbered(data_sets[number], "input_", ".pb")
        layout.outputs = numbered(data_sets[number], "output_", ".pb")
        for path in (*layout.inputs.values(), *layout.outputs.values()):
            _check_tensor_file(path, folder, model)
        used = data_sets[number].name
    if data_set is None and len(data_sets) > 1:
        notes.append(f"Took {used}; --data-set picks one of {_numbers(data_sets)}.")
    return layout


def numbered(folder: Path, prefix: str, suffix: str) -> dict[int, Path]:
    """The entries called prefix, a number, suffix; in the numbers' order."""
    pattern = re.compile(f"{prefix}([0-9]+){re.escape(suffix)}")
    matches = ((pattern.fullmatch(path.name), path) for path in folder.glob(f"{prefix}*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > _LARGEST_JSON:
            raise TracediffError(f"{path} is over the limit of {_LARGEST_JSON >> 20} MB.")
        return json.loads(path.read_bytes())
    except OSError as error:
        raise TracediffError(f"cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise TracediffError(f"{path} is not Unicode text. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        remedy = r"Write / or \\ for each \." if "escape" in str(error) else "Correct it."
        raise TracediffError(f"{path} is not valid JSON ({error}). {remedy}") from error


def _usual_model(folder: Path) -> Path | None:
    return next(filter(os.path.isfile, (folder / name for name in _MODEL_FILES)), None)


def _read_manifest(folder: Path) -> dict[str, Any]:
    """Empty if there is none. Polygraphy's users give its own files the same name."""
    if not os.path.isfile(folder / MANIFEST):
        return {}
    manifest = read_json(folder / MANIFEST)
    keys = {"modelpath", "inputs", "outputs"}
    if not isinstance(manifest, dict) or keys.isdisjoint(map(str.lower, manifest)):
        return {}
    for key in manifest.keys() - keys:
        if (meant := key.strip().lower()) in keys or (meant := f"{meant}s") in keys:
            raise TracediffError(f'{folder / MANIFEST} has the key {key!r}. Write "{meant}".')
    return manifest


def _listed_tensors(
    layout: ModelFolder, folder: Path, manifest: dict[str, Any], key: str
) -> dict[int, Path]:
    entries = manifest.get(key, [])
    if not isinstance(entries, list):
        raise TracediffError(
            f'"{key}" in {folder / MANIFEST} is not a list. Write {_MANIFEST_FORM}.'
        )
    paths = [_listed_file(folder, entry, layout.notes) for entry in entries]
    for entry, path in zip(entries, paths, strict=True):
        if not os.path.isabs(_portable(entry)):
            _check_tensor_file(path, folder, layout.model)
    return dict(enumerate(paths))


def _listed_file(folder: Path, entry: Any, notes: list[str]) -> Path:
    """Only an absolute path may leave the folder, and the output shows each one that does."""
    manifest = folder / MANIFEST
    if not isinstance(entry, str):
        raise TracediffError(
            f"{manifest} has {json.dumps(entry)[:60]} where a path belongs. Write {_MANIFEST_FORM}."
        )
    # macOS stores accents apart from their letters, and finds a file under either spelling.
    spellings = (entry, unicodedata.normalize("NFC", entry), unicodedata.normalize("NFD", entry))
    paths = [folder / _portable(spelling) for spelling in spellings]
    path = next(filter(os.path.isfile, paths), paths[0])
    absolute = os.path.isabs(_portable(entry))
    outside = not Path(os.path.abspath(path)).is_relative_to(os.path.abspath(folder))
    if outside and not absolute:
        raise TracediffError(
            f"{manifest} names {entry!r}, outside its folder. "
            "Copy the file into the folder, or write its absolute path."
        )
    if not os.path.isfile(path):
        remedy = "Correct the path."
        if not entry.isprintable():
            remedy = r"In JSON, write / or \\ for each \."
        elif absolute or PureWindowsPath(entry).drive:
            remedy = "Write the path relative to the folder, so that the folder can move."
        raise TracediffError(f"{manifest} names {entry!r}, and there is no such file. {remedy}")
    if outside:
        notes.append(f"{manifest} names {path}, outside its folder.")
    return path


def _portable(entry: str) -> str:
    return entry.replace("\\", "/")


def _check_tensor_file(path: Path, folder: Path, model: Path) -> None:
    if not os.path.isfile(path):
        raise TracediffError(f"{path} is not a file. Replace it with the tensor, or remove it.")
    real = path.resolve()
    in_blobs = real.parent.name == "blobs" and real.parent == model.resolve().parent
    if not (real.is_relative_to(folder.resolve()) or in_blobs or is_hub_blob(real, model)):
        raise TracediffError(f"{path} is a link that leaves {folder}. Copy the file there.")


def _numbers(data_sets: dict[int, Path]) -> str:
    return ", ".join(map(str, data_sets)) or "none"

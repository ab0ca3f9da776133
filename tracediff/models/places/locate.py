"""From a MODEL argument to a loaded model and what comes with it."""

from __future__ import annotations

import os
from dataclasses import field
from pathlib import Path
from typing import Any

import onnx

from tracediff.core.dtypes import Value
from tracediff.core.errors import TracediffError
from tracediff.core.light_dataclass import light_dataclass
from tracediff.models.model import Model
from tracediff.models.places import resnet
from tracediff.models.places.folder import MANIFEST, MODEL_FILE, read_json, read_model_folder
from tracediff.models.places.hub import download_model
from tracediff.models.places.names import BUILT_IN, MODELS_FOLDER, find_place, model_name
from tracediff.models.storage.external import MappedFile
from tracediff.models.storage.protos import read_values


@light_dataclass
class Located:
    """A loaded model, and what came with it."""

    model: Model
    # Which form of MODEL was taken, as a noun phrase.
    description: str
    # A model folder's tensors, by the graph's names.
    inputs: dict[str, Value] | None = None
    outputs: dict[str, Value] | None = None
    # Hugging Face's config.json.
    config: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def locate_model(
    spec: str | os.PathLike[str] | onnx.ModelProto,
    data_set: int | None = None,
    mapped: MappedFile | None = None,
) -> Located:
    """Load a model in any form. `data_set` picks a folder's test_data_set_N.

    `mapped` is the model's file, if `spec` is one and the caller has it open already.
    """
    if isinstance(spec, onnx.ModelProto):
        _refuse_data_set(data_set, "a ModelProto")
        return Located(Model.from_proto(spec), "a ModelProto")
    if not isinstance(spec, str | os.PathLike):
        raise TracediffError(
            f"a {type(spec).__name__} is not a model. Give a path or a ModelProto. A mapping of "
            "tensors can only be the inputs or ACTUAL."
        )
    spec = os.fspath(spec)
    place = find_place(spec)
    if place is None:
        raise _not_found(spec)
    if place.form == "folder":
        return _from_folder(place.path, model_name(spec), data_set)
    _refuse_data_set(data_set, spec)
    if place.form == "built-in":
        model = Model.from_proto(resnet.build_resnet18(), BUILT_IN)
        return Located(model, f"the built-in {resnet.DESCRIPTION}")
    if place.form == "hub":
        model, full_name = download_model(spec)
        description = f"the hub model {full_name}"
    else:
        model, description = Model.load(place.path, mapped=mapped), f"the file {place.path}"
    notes: list[str] = []
    return Located(model, description, config=_config(model, notes), notes=notes)


def overridable_inputs(model: Model) -> list[onnx.ValueInfoProto]:
    """The initializers that are also listed as inputs: fed only if the user gives them."""
    return [value for value in model.proto.graph.input if value.name in model.weights]


def _from_folder(folder: Path, name: str, data_set: int | None) -> Located:
    layout = read_model_folder(folder, data_set)
    model = Model.load(layout.model, name)
    description = f"the folder {folder}"
    if model.proto.doc_string == resnet.DESCRIPTION:
        description += f" ({resnet.DESCRIPTION})"
    notes = layout.notes
    inputs = read_values(layout.inputs, model.inputs + overridable_inputs(model), notes)
    outputs = read_values(layout.outputs, model.proto.graph.output, notes)
    return Located(
        model, description, inputs or None, outputs or None, _config(model, notes), notes
    )


def _config(model: Model, notes: list[str]) -> dict[str, Any]:
    """A broken config.json is not an error: most models need nothing from it."""
    # Not resolved: in Hugging Face's cache, the real file lies among nameless blobs.
    folder = Path(os.path.abspath(model.path or "")).parent
    for path in filter(os.path.isfile, (folder / "config.json", folder.parent / "config.json")):
        try:
            config = read_json(path)
        except TracediffError as error:
            notes.append(f"No sizes come from config.json: {error}")
            break
        if isinstance(config, dict):
            return config
        notes.append(f"No sizes come from config.json: {path} holds no JSON object.")
        break
    return {}


def _refuse_data_set(data_set: int | None, spec: str) -> None:
    if data_set is not None:
        raise TracediffError(
            f"--data-set picks from a model folder, and {spec} is not one. Name the folder."
        )


def _not_found(spec: str) -> TracediffError:
    for folder in filter(os.path.isdir, (Path(spec), MODELS_FOLDER / spec) if spec else ()):
        files = sorted(map(str, (*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx"))))
        remedy = f"Name one of its files: {', '.join(files[:5])}." if files else "Name a model."
        return TracediffError(
            f"{folder} is not a model folder: it has no {MODEL_FILE} and no {MANIFEST} with a "
            f'"modelpath". {remedy}'
        )
    return TracediffError(
        f"there is no model {spec!r}. Name an .onnx file, a model folder, a folder in "
        f"{MODELS_FOLDER}/, the built-in {BUILT_IN}, or hf:OWNER/REPO[/FILE]."
    )

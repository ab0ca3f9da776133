"""Writing a model folder, in both of its layouts at once."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from onnx import TypeProto, ValueInfoProto

from tracediff.core.dtypes import Value
from tracediff.core.errors import TracediffError
from tracediff.core.files import FileContents, map_file, write_files
from tracediff.models.model import Model
from tracediff.models.places.folder import MANIFEST, MODEL_FILE, numbered
from tracediff.models.places.locate import overridable_inputs
from tracediff.models.storage.external import relative_location
from tracediff.models.storage.protos import serialize

DATA_SET = "test_data_set_0"


def write_model_folder(
    folder: str | os.PathLike[str],
    model: Model,
    inputs: Mapping[str, Value],
    outputs: Mapping[str, Value],
    force: bool = False,
) -> None:
    """Write the model byte for byte, its weight files and its tensors, or nothing at all.

    Of `inputs` and `outputs`, only the graph's own are read. Files that are there already and
    differ, or that would pass for further tensors, are replaced or deleted only under `force`.
    """
    folder = Path(folder)
    input_files = _tensor_files("input", model.inputs + overridable_inputs(model), inputs)
    output_files = _tensor_files("output", model.proto.graph.output, outputs)
    manifest = {"modelpath": MODEL_FILE, "inputs": [*input_files], "outputs": [*output_files]}
    files: dict[str, FileContents] = {
        **input_files,
        **output_files,
        MODEL_FILE: lambda: [model.data],
        MANIFEST: lambda: [json.dumps(manifest, indent=2).encode(), b"\n"],
    }
    weights = {
        relative_location(name).as_posix(): path for name, path in model.weight_files.items()
    }
    if clashes := weights.keys() & files.keys():
        raise TracediffError(
            f"the model keeps weights in {min(clashes)}, a name that a model folder needs. "
            "Save the model again with another name for them."
        )
    obsolete = [
        path
        for prefix in ("input_", "output_")
        for path in numbered(folder / DATA_SET, prefix, ".pb").values()
        if f"{DATA_SET}/{path.name}" not in files
    ]
    # The model and inputs.json come last, since they mark the folder as one.
    copies = {name: partial(_copy, path) for name, path in weights.items()}
    write_files(folder, {**copies, **files}, force, obsolete)


def _tensor_files(
    role: str, declared: Sequence[ValueInfoProto], values: Mapping[str, Value]
) -> dict[str, FileContents]:
    # A graph may list an output twice.
    types = {value.name: value.type for value in declared if value.name in values}
    return {
        f"{DATA_SET}/{role}_{position}.pb": partial(_serialized, values, name, declared_type)
        for position, (name, declared_type) in enumerate(types.items())
    }


def _serialized(values: Mapping[str, Value], name: str, declared: TypeProto) -> list[bytes]:
    return [serialize(name, values[name], declared)]


def _copy(path: Path) -> list[memoryview]:
    return [map_file(path)]

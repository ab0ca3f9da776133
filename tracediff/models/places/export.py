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
from tracediff.models.places.folder import DATA_SET_PREFIX, MANIFEST, MODEL_FILE, numbered
from tracediff.models.places.locate import overridable_inputs
from tracediff.models.storage.external import relative_location
from tracediff.models.storage.protos import serialize

DATA_SET = f"{DATA_SET_PREFIX}0"


def write_model_folder(
    folder: str | os.PathLike[str],
    model: Model,
    inputs: Mapping[str, Value],
    outputs: Mapping[str, Value],
    force: bool = False,
    later: Sequence[tuple[Mapping[str, Value], Mapping[str, Value]]] = (),
) -> None:
    """Write the model byte for byte, its weight files and its tensors, or nothing at all.

    Of `inputs` and `outputs`, only the graph's own are read. Files that are there already and
    differ, or that would pass for further tensors, are replaced or deleted only under `force`.
    `later` are the inputs and outputs of further data sets, from test_data_set_1 on.
    """
    folder = Path(folder)
    declared_inputs, declared_outputs = (
        model.inputs + overridable_inputs(model),
        model.proto.graph.output,
    )
    input_files = _tensor_files(f"{DATA_SET}/input", declared_inputs, inputs)
    output_files = _tensor_files(f"{DATA_SET}/output", declared_outputs, outputs)
    later_files: dict[str, FileContents] = {}
    for number, (fed, made) in enumerate(later, 1):
        later_files |= _tensor_files(f"{DATA_SET_PREFIX}{number}/input", declared_inputs, fed)
        later_files |= _tensor_files(f"{DATA_SET_PREFIX}{number}/output", declared_outputs, made)
    manifest = {"modelpath": MODEL_FILE, "inputs": [*input_files], "outputs": [*output_files]}
    files: dict[str, FileContents] = {
        **input_files,
        **output_files,
        **later_files,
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
    data_sets = numbered(folder, DATA_SET_PREFIX, "").values() if later else [folder / DATA_SET]
    obsolete = [
        path
        for data_set in data_sets
        for prefix in ("input_", "output_")
        for path in numbered(data_set, prefix, ".pb").values()
        if f"{data_set.name}/{path.name}" not in files
    ]
    # The model and inputs.json come last, since they mark the folder as one.
    copies = {name: partial(_copy, path) for name, path in weights.items()}
    write_files(folder, {**copies, **files}, force, obsolete)


def _tensor_files(
    stem: str, declared: Sequence[ValueInfoProto], values: Mapping[str, Value]
) -> dict[str, FileContents]:
    # A graph may list an output twice.
    types = {value.name: value.type for value in declared if value.name in values}
    return {
        f"{stem}_{position}.pb": partial(_serialized, values, name, declared_type)
        for position, (name, declared_type) in enumerate(types.items())
    }


def _serialized(values: Mapping[str, Value], name: str, declared: TypeProto) -> list[bytes]:
    return [serialize(name, values[name], declared)]


def _copy(path: Path) -> list[memoryview]:
    return [map_file(path)]

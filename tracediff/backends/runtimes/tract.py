"""tract, which compiles a model for each set of input shapes."""

from __future__ import annotations

from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import tract
from onnx import GraphProto

from tracediff.backends.model_files import ModelFiles
from tracediff.backends.plug_in import RunFunction
from tracediff.core.dtypes import Array, Value
from tracediff.models.model import Model


def load(model_path: str) -> RunFunction:
    # tract's own names for inputs and outputs are those of its nodes.
    model = Model.load(Path(model_path))
    inputs, outputs = [value.name for value in model.inputs], model.outputs

    # Symbolic sizes of inner tensors and outputs clash with the inputs' fixed ones, so they go.
    annotated = (value.type.tensor_type.shape.dim for value in model.proto.graph.value_info)
    is_symbolic = any(dim.dim_param for dims in annotated for dim in dims)
    files = ModelFiles()

    @cache
    def compiled(facts: tuple[str, ...]) -> Any:
        changed = files.written(model, GraphProto(), [GraphProto.VALUE_INFO_FIELD_NUMBER])
        with changed if is_symbolic else nullcontext(model_path) as path:
            graph = tract.onnx().load(path)
            for index, fact in enumerate(facts):
                graph.set_input_fact(index, fact)
            for index in range(graph.output_count()):
                graph.set_output_fact(index, None)
            return graph.into_model().into_runnable()

    def run(feeds: dict[str, Value]) -> dict[str, Value]:
        arrays = [feeds[name] for name in inputs]
        results = map(_array, compiled(tuple(map(_fact, arrays))).run(arrays))
        named = zip(outputs, results, strict=True)
        return {name: value for name, value in named if value is not None}

    return run


def _fact(array: Array) -> str:
    kind = "bool" if array.dtype == np.bool_ else f"{array.dtype.kind}{array.dtype.itemsize * 8}"
    return ",".join([*map(str, array.shape), kind])


def _array(tensor: Any) -> Array | None:
    """None for a type that tract's Python binding cannot hand over."""
    try:
        return tensor.to_numpy()
    except (tract.TractError, ValueError):
        pass
    try:  # Shapes have a symbolic integer type of tract's own.
        return tensor.convert_to(tract.DatumType.I64).to_numpy()
    except (tract.TractError, ValueError):
        return None

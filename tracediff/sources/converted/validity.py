"""Refusing a converted model that no runtime would load, although the reference might run it."""

from __future__ import annotations

import onnx

from tracediff.core.errors import TracediffError, first_line
from tracediff.models.model import Model
from tracediff.models.nodes import all_nodes, subgraphs


def require_valid(converted: Model, original: Model) -> None:
    """Refuse a model with a type error, unless the original has one too."""
    if (error := _type_error(converted)) and not _type_error(original):
        raise TracediffError(
            f"the converted model {converted.path or converted.name} is not a valid ONNX model: "
            f"{error.rstrip('.')}. Convert it again, with that node left as it is."
        )


def _type_error(model: Model) -> str | None:
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    inner = (graph for node in all_nodes(proto.graph.node) for graph in subgraphs(node))
    for graph in (proto.graph, *inner):
        # Runtimes forgive a declared shape that is out of date.
        for value in (*graph.value_info, *graph.output):
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
    try:
        onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        return first_line(error).rpartition("Inference error(s): ")[2]
    return None

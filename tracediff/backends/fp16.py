"""Converting a model to fp16 with onnxruntime's converter."""

from __future__ import annotations

import onnx

from tracediff.backends.plug_in import BUILT_INS, require_installed, turn_off_telemetry
from tracediff.core.errors import TracediffError, first_line
from tracediff.models.model import Model
from tracediff.models.nodes import execution_order, given_names, node_record


def convert_to_fp16(model: Model) -> Model:
    """Inputs and outputs keep their types."""
    turn_off_telemetry()
    require_installed(BUILT_INS["onnxruntime"])
    from onnxruntime.transformers.float16 import convert_float_to_float16

    try:
        proto = _with_weights(model)
        proto = convert_float_to_float16(proto, keep_io_types=True)
        _sort(proto.graph)
        return Model.from_proto(proto, model.name)
    except Exception as error:
        raise TracediffError(
            f"onnxruntime cannot convert {model.name} to fp16: {first_line(error)}. "
            "Convert it yourself, and name the converted model."
        ) from error


def _with_weights(model: Model) -> onnx.ModelProto:
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    for tensor in proto.graph.initializer:
        tensor.CopyFrom(onnx.numpy_helper.from_array(model.weights[tensor.name], tensor.name))
    return proto


def _sort(graph: onnx.GraphProto) -> None:
    """The converter appends its Casts, and some runtimes run nodes in the file's order."""
    records = [node_record(node, position) for position, node in enumerate(graph.node)]
    order = execution_order(records, given_names(graph))
    ordered = onnx.GraphProto(node=[graph.node[position] for position in order])
    del graph.node[:]
    graph.node.extend(ordered.node)

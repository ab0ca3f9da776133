"""Cutting some nodes out of a model, as a model of their own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import FunctionProto, NodeProto, TypeProto, helper

from tracediff.core.dtypes import Array, Value, is_string
from tracediff.core.errors import TracediffError
from tracediff.core.graph import Node
from tracediff.models.model import Model
from tracediff.models.nodes import all_nodes

# Before this version, every initializer also had to be a graph input.
_IR_WITH_PLAIN_WEIGHTS = 4


def cut_inputs(model: Model, nodes: Sequence[Node]) -> list[str]:
    """What the nodes read that is neither a weight nor made by one of them."""
    made = {name for node in nodes for name in node.outputs}
    read = dict.fromkeys(name for node in nodes for name in node.reads)
    return [name for name in read if name not in made and name not in model.weights]


def cut_weights(model: Model, nodes: Sequence[Node]) -> dict[str, Array]:
    """The weights that the nodes read."""
    read = dict.fromkeys(name for node in nodes for name in node.reads)
    return {name: model.weights[name] for name in read if name in model.weights}


def optional_names(model: Model) -> set[str]:
    """The values of optional type. One that has an element looks like that element in a trace."""
    names = {value.name for value in model.inputs if value.type.HasField("optional_type")}
    return names.union(node.outputs[0] for node in model.nodes if node.op == "Optional")


def cut_graph(
    model: Model, nodes: Sequence[Node], inputs: Mapping[str, Value], outputs: Mapping[str, Value]
) -> onnx.ModelProto:
    """`nodes` alone, with the functions and opsets that they need. `with_weights` completes it.

    The values of `inputs` and `outputs` only give their types and shapes.
    """
    nodes = sorted(nodes, key=lambda node: node.position)
    protos = [
        NodeProto.FromString(node.definition)
        if node.definition
        else model.proto.graph.node[node.position]
        for node in nodes
    ]
    functions = _needed_functions(model, protos)
    domains = {""} | {node.domain for node in all_nodes(protos)}
    domains.update(entry.domain for function in functions for entry in function.opset_import)
    optionals = optional_names(model)

    def typed(name: str, value: Value) -> onnx.ValueInfoProto:
        if isinstance(value, np.ndarray | np.generic) and name not in optionals:
            return helper.make_value_info(name, _tensor_type(value, value.shape))
        return _declared(model, name, value)

    return helper.make_model(
        helper.make_graph(
            protos,
            f"part of {model.name}",
            [typed(name, value) for name, value in inputs.items()],
            [typed(name, value) for name, value in outputs.items()],
        ),
        producer_name="tracediff",
        ir_version=max(model.proto.ir_version, _IR_WITH_PLAIN_WEIGHTS),
        opset_imports=[
            helper.make_opsetid(domain, version)
            for domain, version in model.opsets.items()
            if domain in domains
        ],
        functions=functions,
    )


def _needed_functions(model: Model, protos: Sequence[NodeProto]) -> list[FunctionProto]:
    defined = {(f.domain, f.name, f.overload): f for f in model.proto.functions}
    needed = set()
    pending = list(all_nodes(protos))
    while pending:
        node = pending.pop()
        key = (node.domain, node.op_type, node.overload)
        if key in defined and key not in needed:
            needed.add(key)
            pending += all_nodes(defined[key].node)
    return [function for key, function in defined.items() if key in needed]


def _declared(model: Model, name: str, value: Value) -> onnx.ValueInfoProto:
    """The value does not tell the type of an optional, or of an empty sequence."""
    graph = onnx.shape_inference.infer_shapes(model.proto).graph
    for known in (*graph.input, *graph.output, *graph.value_info):
        if known.name == name and known.type.WhichOneof("value"):
            return known
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        sequence = helper.make_sequence_type_proto(_tensor_type(value[0], None))
        return helper.make_value_info(name, sequence)
    raise TracediffError(
        f"the model does not tell the type of {name!r}, so it cannot be cut there. "
        "Add the type to its value_info."
    )


def _tensor_type(value: Value, shape: Sequence[int] | None) -> TypeProto:
    dtype = np.dtype(object) if is_string(value.dtype) else value.dtype
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), shape)

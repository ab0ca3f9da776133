"""The same model with other names for its tensors."""

from __future__ import annotations

from collections.abc import Mapping

from onnx import GraphProto, NodeProto

from tracediff.models.model import Model
from tracediff.models.nodes import given_names, subgraphs
from tracediff.models.splice import spliced_model

_NAMED_FIELDS = (
    GraphProto.NODE_FIELD_NUMBER,
    GraphProto.INPUT_FIELD_NUMBER,
    GraphProto.OUTPUT_FIELD_NUMBER,
    GraphProto.VALUE_INFO_FIELD_NUMBER,
)


def renamed(model: Model, names: Mapping[str, str]) -> Model:
    """`names` are new ones for inputs and for nodes' outputs. A node is called after its output."""
    if not names:
        return model
    old = model.proto.graph
    graph = GraphProto(node=old.node, input=old.input, output=old.output, value_info=old.value_info)
    for node in graph.node:
        first = next(filter(None, node.output), "")
        node.name = names.get(first, node.name)
        node.output[:] = [names.get(name, name) for name in node.output]
        rename_reads(node, names)
    for value in (*graph.input, *graph.output, *graph.value_info):
        value.name = names.get(value.name, value.name)
    return spliced_model(model, graph, _NAMED_FIELDS)


def rename_reads(node: NodeProto, names: Mapping[str, str]) -> None:
    """Rename a node's inputs, and the outer tensors that its subgraphs read."""
    node.input[:] = [names.get(name, name) for name in node.input]
    for graph in subgraphs(node):
        local = given_names(graph).union(*(inner.output for inner in graph.node))
        outer = {name: new for name, new in names.items() if name not in local}
        for inner in graph.node:
            rename_reads(inner, outer)
        for output in graph.output:
            output.name = outer.get(output.name, output.name)

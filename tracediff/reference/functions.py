"""Local functions, and the nodes of a function as one call binds them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, MutableSequence

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, OperatorSetIdProto

from tracediff.models.nodes import given_names, subgraphs
from tracediff.reference.custom import find_custom
from tracediff.reference.schemas import find_schema


class Functions:
    """A model's local functions."""

    def __init__(self, functions: Iterable[FunctionProto]) -> None:
        self._functions = {(_domain(f.domain), f.name, f.overload): f for f in functions}
        self._names = {(domain, name) for domain, name, _ in self._functions}

    def may_define(self, domain: str, op: str) -> bool:
        """The user's operators and the standard ones come before a function of their name."""
        return (
            (domain, op) in self._names
            and not find_custom(domain, op)
            and not find_schema(domain, op, 1)
        )

    def called_by(self, proto: NodeProto) -> FunctionProto | None:
        if not self.may_define(proto.domain, proto.op_type):
            return None
        return self._functions.get((proto.domain, proto.op_type, proto.overload))


def imported_opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def bound_nodes(
    function: FunctionProto, call: NodeProto, defaults: Iterable[AttributeProto] = ()
) -> list[NodeProto]:
    """Copies of the nodes, with the call's attributes and without the inputs that it omits."""
    attributes = {a.name: a for a in (*defaults, *function.attribute_proto, *call.attribute)}
    passed = {formal for formal, actual in zip(function.input, call.input, strict=False) if actual}
    nodes = GraphProto(node=function.node).node
    _bind(nodes, attributes, set(function.input) - passed)
    return list(nodes)


def _bind(
    nodes: MutableSequence[NodeProto], attributes: Mapping[str, AttributeProto], omitted: set[str]
) -> None:
    for node in nodes:
        if not omitted.isdisjoint(node.input):
            node.input[:] = ["" if name in omitted else name for name in node.input]
        for graph in subgraphs(node):
            _bind(graph.node, attributes, omitted - given_names(graph))
        for index, attribute in reversed(list(enumerate(node.attribute))):
            if attribute.ref_attr_name in attributes:
                name = attribute.name
                attribute.CopyFrom(attributes[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                del node.attribute[index]


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name

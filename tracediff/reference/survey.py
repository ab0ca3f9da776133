"""What a node holds, at any depth, found without running it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import field

from onnx import FunctionProto, GraphProto, NodeProto

from tracediff.core.errors import OperatorError
from tracediff.core.light_dataclass import light_dataclass
from tracediff.models.nodes import subgraphs
from tracediff.reference import limits
from tracediff.reference.body import fixed_flag
from tracediff.reference.functions import imported_opsets
from tracediff.reference.loader import Loader
from tracediff.reference.ops.random import ALWAYS_RANDOM
from tracediff.reference.schemas import find_schema
from tracediff.reference.scopes import has_bodies


@light_dataclass
class Inventory:
    # Names of operators that cannot be loaded, in order of appearance.
    unsupported: dict[str, None] = field(default_factory=dict)
    random: bool = False
    # With every function call expanded, and every body counted once.
    nodes: int = 0

    def add(self, other: Inventory) -> None:
        self.unsupported |= other.unsupported
        self.random |= other.random
        self.nodes += other.nodes


class Survey:
    """Looks into each function once."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        # None while a function is being looked into.
        self._functions: dict[tuple[str, str, str], Inventory | None] = {}

    def refuse_unsupported(self, protos: Iterable[NodeProto]) -> None:
        names: dict[str, None] = {}
        for proto in protos:
            contents = self.of(proto)
            names |= contents.unsupported
            if contents.nodes > limits.MOST_INNER_NODES:
                raise limits.too_many_inner_nodes(f"node {proto.name or proto.op_type}")
        if names:
            raise OperatorError(
                f"the reference has no operator{'s' * (len(names) > 1)} {', '.join(names)}. "
                "Supply numpy functions with tracediff.register_operator, in a file that "
                "--ops FILE.py loads, or record with a runtime that has them: record --runtime R."
            )

    def of(self, proto: NodeProto) -> Inventory:
        return self._node(proto, GraphProto(), self._loader.for_definition(proto), 0)

    def _node(self, proto: NodeProto, graph: GraphProto, loader: Loader, depth: int) -> Inventory:
        if depth > limits.DEEPEST_NESTING:
            raise limits.too_deep(proto.name or proto.op_type)
        contents = Inventory(nodes=1)
        if function := loader.functions.called_by(proto):
            contents.add(self._function(function, loader, depth))
        elif not loader.supports(proto):
            name = ".".join(filter(None, [proto.domain, proto.op_type]))
            if proto.overload:
                name += f":{proto.overload}"
            if find_schema(proto.domain, proto.op_type, 1):
                name += f" at opset {loader.opset(proto.domain)}"
            contents.unsupported[name] = None
        elif not proto.domain:
            contents.random = proto.op_type in ALWAYS_RANDOM or _may_drop(proto, graph)
        if function or has_bodies(proto.domain, proto.op_type):
            for body in subgraphs(proto):
                contents.add(self._graph(body, loader, depth))
        return contents

    def _graph(self, graph: GraphProto, loader: Loader, depth: int) -> Inventory:
        contents = Inventory()
        for proto in graph.node:
            contents.add(self._node(proto, graph, loader, depth + 1))
        return contents

    def _function(self, function: FunctionProto, loader: Loader, depth: int) -> Inventory:
        key = function.domain, function.name, function.overload
        if key not in self._functions:
            self._functions[key] = None
            inner = loader.importing(imported_opsets(function.opset_import))
            self._functions[key] = self._graph(GraphProto(node=function.node), inner, depth)
        contents = self._functions[key]
        if contents is None:
            raise OperatorError(
                f"the function {function.name} calls itself, which ONNX forbids. "
                "Export the model again, with a Loop in its place."
            )
        return contents


def _may_drop(proto: NodeProto, graph: GraphProto) -> bool:
    if proto.op_type != "Dropout" or len(proto.input) < 3 or not proto.input[2]:
        return False
    return all(fixed_flag(graph, name) is not False for name in proto.input[1:] if name)

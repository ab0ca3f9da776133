"""A subgraph, run inside its owner.

No node of the model computes a body's inputs and initializers. Each is shown to the visitor as
the output of an added node, so that every tensor that an inner node reads can be traced back.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, helper, numpy_helper

from tracediff.core.dtypes import Array, Value
from tracediff.core.graph import Node
from tracediff.models.nodes import captures, given_names, node_record
from tracediff.reference.ops.constants import constant
from tracediff.reference.program import Invocation, NamedValue, Program
from tracediff.reference.schemas import attribute_values

# Makes a program from nodes, the names of the tensors that they are fed, and their outputs.
MakeProgram = Callable[[Sequence[NodeProto], set[str], Iterable[str]], Program]


class Scope:
    """Adds nodes to one execution of a body."""

    def __init__(self, owner: Invocation, prefix: str) -> None:
        self.owner, self.prefix = owner, prefix

    def constant(self, name: str, value: Array) -> NamedValue:
        proto = helper.make_node("Constant", [], ["y"], value=numpy_helper.from_array(value))
        return self.add(name, _template(proto), [], value)

    def identity(self, name: str, source: NamedValue) -> NamedValue:
        return self.add(name, _moving("Identity", 1), [source], source.value)

    def part(
        self,
        name: str,
        source: NamedValue,
        index: int | list[int],
        take: Callable[[Value, Any], Value],
        op: str,
        **attributes: int,
    ) -> NamedValue:
        """A part of `source`, as the operator `op` and its kernel `take` select it."""
        where = self.constant(f"{name}#index", np.array(index, np.int64))
        value = take(source.value, where.value, **attributes)
        return self.add(name, _moving(op, 2, **attributes), [source, where], value)

    def add(
        self, name: str, template: Node, sources: Sequence[NamedValue], value: Value
    ) -> NamedValue:
        node = template._replace(
            name=name,
            inputs=tuple(source.name for source in sources),
            outputs=(self.prefix + name,),
            position=self.owner.node.position,
            scope=self.prefix,
        )
        (carried,) = self.owner.run.show(node, [source.value for source in sources], [value])
        return NamedValue(self.prefix + name, carried)


class Body:
    def __init__(
        self, owner: NodeProto, name: str, graph: GraphProto, compile: MakeProgram
    ) -> None:
        self.graph = graph
        self._name = name
        self._captures = captures(owner)
        self._weights = {t.name: _weight("value", t) for t in graph.initializer} | {
            sparse.values.name: _weight("sparse_value", sparse)
            for sparse in graph.sparse_initializer
        }
        # Before IR version 4, initializers are listed as inputs too.
        self.inputs = [value.name for value in graph.input if value.name not in self._weights]
        # A body may reuse a name that only its sibling reads from outside.
        self._local = given_names(graph).union(*(node.output for node in graph.node))
        given = given_names(graph) | (set(self._captures) - self._local)
        self._program = compile(graph.node, given, [value.name for value in graph.output])

    def scope(self, owner: Invocation, iteration: object = None) -> Scope:
        suffix = "" if iteration is None else f"[{iteration}]"
        return Scope(owner, f"{owner.node.scope}{self._name}{suffix}/")

    def enter(self, owner: Invocation) -> dict[str, NamedValue]:
        """What all iterations share: outer tensors and initializers."""
        outer = zip(
            self._captures, map(NamedValue, owner.node.captures, owner.captured), strict=True
        )
        shared = {name: tensor for name, tensor in outer if name not in self._local}
        scope = self.scope(owner)
        for name, (template, value) in self._weights.items():
            shared[name] = scope.add(name, template, [], value)
        return shared

    def run(
        self, scope: Scope, shared: Mapping[str, NamedValue], inputs: Sequence[NamedValue] = ()
    ) -> list[NamedValue]:
        feeds = {**shared, **dict(zip(self.inputs, inputs, strict=True))}
        return self._program.run_inside(scope.owner, scope.prefix, feeds)

    def expect_inputs(self, count: int) -> None:
        if len(self.inputs) != count:
            raise ValueError(f"its body takes {len(self.inputs)} inputs, not {count}")


def fixed_flag(graph: GraphProto, name: str) -> bool | str:
    """The value of a boolean tensor if it is a constant of the graph.

    Otherwise its name, followed back through any Identity nodes.
    """
    for node in reversed(graph.node):
        if name in node.output and not node.domain:
            if node.op_type == "Constant" and not any(a.ref_attr_name for a in node.attribute):
                return all(np.all(value) for value in attribute_values(node.attribute).values())
            if node.op_type == "Identity":
                name = node.input[0]
    if all(value.name != name for value in graph.input):
        for tensor in graph.initializer:
            if tensor.name == name:
                return bool(numpy_helper.to_array(tensor).all())
    return name


def _weight(attribute: str, tensor: Any) -> tuple[Node, Array]:
    proto = helper.make_node("Constant", [], ["y"], **{attribute: tensor})
    return _template(proto), constant(**attribute_values(proto.attribute))


@cache
def _moving(op: str, inputs: int, **attributes: Any) -> Node:
    return _template(helper.make_node(op, ["x", "index"][:inputs], ["y"], **attributes))


def _template(proto: NodeProto) -> Node:
    return node_record(proto, 0)._replace(definition=proto.SerializeToString())

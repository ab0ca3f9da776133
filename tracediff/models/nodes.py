"""From NodeProtos to plain records, in an order that can run."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, NodeProto

from tracediff.core.dtypes import format_shape
from tracediff.core.errors import TracediffError
from tracediff.core.graph import Node

_LONGEST_SHOWN_LIST = 32


def node_record(proto: NodeProto, position: int) -> Node:
    return Node(
        name=proto.name,
        op=proto.op_type,
        domain=proto.domain,
        inputs=tuple(proto.input),
        outputs=tuple(proto.output),
        attributes=shown_attributes(proto.attribute),
        position=position,
        captures=captures(proto),
    )


def shown_attributes(attributes: Iterable[AttributeProto]) -> dict[str, Any]:
    """As JSON values. Tensors, graphs and long lists are described, not held."""
    return {attribute.name: _shown(attribute) for attribute in attributes}


def subgraphs(proto: NodeProto) -> Iterator[GraphProto]:
    for attribute in proto.attribute:
        if attribute.type == AttributeProto.GRAPH:
            yield attribute.g
        elif attribute.type == AttributeProto.GRAPHS:
            yield from attribute.graphs


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes, and those of their subgraphs at any depth."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def captures(proto: NodeProto) -> tuple[str, ...]:
    """The outer tensors that a node's subgraphs read, in a fixed order."""
    outer: dict[str, None] = {}
    for graph in subgraphs(proto):
        local = {"", *given_names(graph), *(name for node in graph.node for name in node.output)}
        read = [name for node in graph.node for name in (*node.input, *captures(node))]
        read += [output.name for output in graph.output]
        outer.update(dict.fromkeys(name for name in read if name not in local))
    return tuple(outer)


def given_names(graph: GraphProto) -> set[str]:
    """The graph's inputs and weights: what no node of it computes."""
    names = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    return names | {sparse.values.name for sparse in graph.sparse_initializer}


def execution_order(nodes: Sequence[Node], given: set[str]) -> list[int]:
    """Node positions, in the file's order as far as it can run: converters append their nodes."""
    available = set(given)
    waiting: dict[str, list[int]] = defaultdict(list)
    lacking = []
    for position, node in enumerate(nodes):
        needed = set(node.reads) - available
        lacking.append(len(needed))
        for name in needed:
            waiting[name].append(position)
    ready = [position for position, count in enumerate(lacking) if not count]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for name in filter(None, nodes[order[-1]].outputs):
            if name in available:
                raise TracediffError(f"the tensor {name!r} is defined twice")
            available.add(name)
            for position in waiting.pop(name, ()):
                lacking[position] -= 1
                if not lacking[position]:
                    heapq.heappush(ready, position)
    if waiting:
        made = {name for node in nodes for name in node.outputs}
        name = min(waiting, key=made.__contains__)
        fault = "depends on a cycle of nodes" if name in made else "nothing makes"
        raise TracediffError(f"node {nodes[waiting[name][0]].label} reads {name!r}, which {fault}")
    return order


def _shown(attribute: AttributeProto) -> Any:
    if attribute.type == AttributeProto.TENSOR:
        return "tensor" + format_shape(attribute.t.dims)
    if attribute.type == AttributeProto.GRAPH:
        return f"graph of {len(attribute.g.node)} nodes"
    value = onnx.helper.get_attribute_value(attribute)
    if not isinstance(value, list):
        return _shown_item(value)
    if len(value) > _LONGEST_SHOWN_LIST:
        return f"list of {len(value)}"
    return [_shown_item(item) for item in value]


def _shown_item(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, float):
        # The shortest digits that name the float32: 1e-05, not 9.999999747378752e-06.
        digits = str(np.float32(value))
        return float(digits) if np.isfinite(value) else digits
    return value if isinstance(value, int) else type(value).__name__

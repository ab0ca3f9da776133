"""An elementwise operator as the nodes of its definition, so that each can be suspected in turn."""

from __future__ import annotations

from tracediff.core.graph import Node
from tracediff.explain.operators import ELEMENTWISE
from tracediff.models.nodes import node_record
from tracediff.reference.functions import bound_nodes
from tracediff.reference.schemas import default_attributes, has_function, schema_function
from tracediff.verdict.case import Case


def defining_nodes(case: Case) -> list[Node]:
    """They read the node's inputs, and the last gives its output. Empty if it has no definition."""
    node, reference = case.run.node, case.replay.reference
    call, opset = reference.definition(node), reference.opset(node)
    if node.op not in ELEMENTWISE or not has_function(node.domain, node.op, opset):
        return []
    function = schema_function(call, opset, case.run.inputs)
    if not function.node:  # Some schemas have a definition at other opsets only.
        return []
    outer = dict(zip(function.input, node.inputs, strict=False))
    outer |= {"": "", function.output[0]: node.outputs[0]}
    protos = bound_nodes(function, call, default_attributes(node.domain, node.op, opset))
    for proto in protos:
        for names in (proto.input, proto.output):
            names[:] = [outer.get(name, f"{node.op}'s {name}") for name in names]
    return [
        node_record(proto, node.position)._replace(definition=proto.SerializeToString())
        for proto in protos
    ]

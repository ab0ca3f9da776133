"""The nodes that a trace ran, with branches and functions replaced by the nodes inside them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from onnx import NodeProto

from tracediff.core.graph import Node, start_of_bodies
from tracediff.models.model import Model
from tracediff.models.nodes import captures
from tracediff.models.rename import rename_reads
from tracediff.trace.reader import Trace

# A loop is unrolled up to this many nodes.
_MOST_UNROLLED = 2000


class FlatGraph:
    """`nodes` can be cut out as they are, under the names that their tensors have in the trace.

    An If is replaced by the branch that it took, and a call by its function's nodes, unless the
    function imports another opset. A loop stays whole, unless the main graph's node that holds it
    has its position in `unrolled`; no node then makes the loop's outputs.

    `aliases` maps each tensor that only hands another one on, such as an If's output, to that one.
    """

    def __init__(self, trace: Trace, unrolled: Collection[int] = ()) -> None:
        self._trace, self._model = trace, trace.model
        self.aliases: dict[str, str] = {}
        self.nodes: list[Node] = self._model.nodes
        if not any(node.scope for node in trace.nodes):
            return
        # Importing the reference is slow, and a flat model that passes does not need it.
        from tracediff.reference.evaluator import Reference
        from tracediff.reference.functions import Functions

        self._reference = Reference(self._model)
        self._functions = Functions(self._model.proto.functions)
        self._unrolled = unrolled
        kept = self._laid_out(trace.nodes)
        for name, source in self.aliases.items():  # In execution order, so chains are resolved.
            self.aliases[name] = self.aliases.get(source, source)
        handed_on = set(self.aliases.values())
        self.nodes = [
            standing_alone(self._model, node, self.aliases)
            for node in kept
            # A body's weights are recorded as Constants. In a cut they become weights again.
            if not (node.scope and node.op == "Constant") or node.outputs[0] in handed_on
        ]

    @property
    def is_main_graph(self) -> bool:
        return not any(node.scope for node in self.nodes) and not self.aliases

    def _laid_out(self, nodes: Sequence[Node]) -> list[Node]:
        kept: list[Node] = []
        for node, inner in _with_inner_nodes(nodes):
            is_copy = node.scope and (node.domain, node.op) == ("", "Identity")
            if is_copy and node.inputs[0] in self._trace.producers:
                self.aliases[node.outputs[0]] = node.inputs[0]
            elif not inner or not all(map(self._has_the_models_opset, inner)):
                kept.append(node)
            elif results := self._results(node, inner[-1].scope):
                kept += self._laid_out(inner)
                self.aliases.update(results)
            elif node.position in self._unrolled:
                kept += self._laid_out(inner)[:_MOST_UNROLLED]
            else:
                kept.append(node)
        return kept

    def _has_the_models_opset(self, node: Node) -> bool:
        """One graph cannot import two versions of a domain."""
        return self._reference.opset(node) == self._model.opsets.get(node.domain)

    def _results(self, owner: Node, scope: str) -> dict[str, str] | None:
        """The inner tensor that each output of a branch or a function is."""
        proto = self._reference.definition(owner)
        if function := self._functions.called_by(proto):
            names = list(function.output)
        elif (owner.domain, owner.op) == ("", "If"):
            branch = next(each.g for each in proto.attribute if scope.endswith(f"/{each.name}/"))
            names = [value.name for value in branch.output]
        else:
            return None
        results = {
            out: scope + name for out, name in zip(owner.outputs, names, strict=False) if out
        }
        return results if all(name in self._trace for name in results.values()) else None


def standing_alone(model: Model, node: Node, aliases: Mapping[str, str]) -> Node:
    """A node whose definition uses the trace's names, and reads past `aliases`."""
    if not node.definition and not any(name in aliases for name in node.reads):
        return node
    source = node.definition or model.proto.graph.node[node.position].SerializeToString()
    proto = NodeProto.FromString(source)
    inputs, captured = (
        tuple(aliases.get(name, name) for name in names) for names in (node.inputs, node.captures)
    )
    rename_reads(proto, dict(zip(captures(proto), captured, strict=True)))
    proto.name = proto.name and node.scope + proto.name
    proto.input[:], proto.output[:] = inputs, node.outputs
    del proto.metadata_props[:]
    return node._replace(inputs=inputs, captures=captured, definition=proto.SerializeToString())


def _with_inner_nodes(nodes: Sequence[Node]) -> list[tuple[Node, Sequence[Node]]]:
    """The outermost nodes, each with those that ran inside it, which come just before it."""
    outermost, end = [], len(nodes)
    while end:
        end -= 1
        start = start_of_bodies(nodes, end)
        outermost.append((nodes[end], nodes[start:end]))
        end = start
    return outermost[::-1]

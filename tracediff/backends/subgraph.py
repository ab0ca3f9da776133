"""Some nodes of a trace as a model of their own, with the trace's values at its edges."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tracediff.core.dtypes import Array, Value
from tracediff.core.errors import TracediffError
from tracediff.core.graph import Node
from tracediff.models.cut import cut_graph, cut_inputs, cut_weights
from tracediff.models.model import Model
from tracediff.models.splice import with_weights
from tracediff.trace.reader import Trace


class CannotCut(TracediffError):
    """The nodes make no model of their own, which says nothing about a backend."""


@dataclass(frozen=True)
class Subgraph:
    nodes: Sequence[Node]
    model: Model
    feeds: dict[str, Value]
    # What it reads from the trace, as feeds or as weights.
    given: dict[str, Value]
    expected: dict[str, Value]


class Cutter:
    """Cuts subgraphs out of one trace."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._model = trace, trace.model

    def loose_ends(self, nodes: Sequence[Node]) -> list[str]:
        """The outputs to give a subgraph so that nothing inside it is exposed."""
        read = {name for node in nodes for name in node.reads}.difference(self._model.outputs)
        ends = [name for node in nodes for name in node.outputs if name and name not in read]
        return [name for name in ends if name in self._used] or ends

    def cut(self, nodes: Sequence[Node], outputs: Iterable[str] | None = None) -> Subgraph:
        """By default its outputs are the loose ends. Raises CannotCut."""
        trace, model = self._trace, self._model
        expected = {name: trace[name] for name in outputs or self.loose_ends(nodes)}
        given = {name: trace[name] for name in cut_inputs(model, nodes)}
        # Constants, and tensors computed from shapes alone, become weights. A backend fuses only
        # around what it knows to be constant, and may demand that a shape is.
        constants = {
            name: value
            for name, value in given.items()
            if name not in self._varying and isinstance(value, np.ndarray)
        }
        weights = weights_as_run(trace, nodes) | constants
        feeds = {name: value for name, value in given.items() if name not in constants}
        # Many backends cannot run a model without inputs. A first operand is safe to feed as one.
        first = next((node.inputs[0] for node in nodes if node.inputs), "")
        if not feeds and first in weights:
            feeds[first] = weights.pop(first)
        hidden = {name for node in nodes for name in node.outputs if name not in expected}
        try:
            proto = cut_graph(model, nodes, feeds, expected)
            # Some backends infer no shapes, and rely on those that the model came with.
            declared = model.proto.graph.value_info
            proto.graph.value_info.extend(value for value in declared if value.name in hidden)
            return Subgraph(nodes, with_weights(proto, weights, model.name), feeds, given, expected)
        except TracediffError as error:
            raise CannotCut(str(error)) from error

    @cached_property
    def _used(self) -> set[str]:
        """The tensors that the model needs, unlike a Dropout's unread mask."""
        nodes = self._trace.nodes
        # A body's outputs are used too, though no node reads them.
        inner = (name for node in nodes if node.scope for name in node.outputs)
        return {name for node in nodes for name in node.reads}.union(self._model.outputs, inner)

    @cached_property
    def _varying(self) -> set[str]:
        """The tensors that depend on the inputs' values, and not just on their shapes."""
        varying = set(self._trace.header.inputs)
        for node in self._trace.nodes:
            if node.op not in ("Shape", "Size") and varying.intersection(node.reads):
                varying.update(node.outputs)
        return varying


def weights_as_run(trace: Trace, nodes: Sequence[Node]) -> dict[str, Array]:
    """The weights that the nodes read. An input of the run may have replaced one."""
    weights = cut_weights(trace.model, nodes)
    return weights | {name: trace[name] for name in weights if name in trace.header.inputs}


def ancestors(nodes: Sequence[Node], names: Iterable[str]) -> list[Node]:
    """Those of `nodes` that the named tensors depend on."""
    wanted, kept = set(names), []
    for node in reversed(nodes):
        if wanted.intersection(node.outputs):
            wanted.update(node.reads)
            kept.append(node)
    return kept[::-1]

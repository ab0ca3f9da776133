"""Some nodes of a trace as a model of their own, with the trace's values at its edges."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnx import helper, numpy_helper

from tracediff.core.dtypes import Value
from tracediff.core.errors import TracediffError
from tracediff.core.graph import Node
from tracediff.models.cut import cut_inputs, cut_model
from tracediff.models.model import Model
from tracediff.trace.reader import Trace

# Protobuf holds no more than 2 GiB in one message.
_MOST_WEIGHT_BYTES = 2_000_000_000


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
    def __init__(self, trace: Trace) -> None:
        self._trace, self._model = trace, trace.model

    def loose_ends(self, nodes: Sequence[Node]) -> list[str]:
        """The outputs that expose nothing inside: tensors that only other nodes read."""
        read = {name for node in nodes for name in node.reads}.difference(self._model.outputs)
        ends = [name for node in nodes for name in node.outputs if name and name not in read]
        return [name for name in ends if name in self._used] or ends

    def cut(self, nodes: Sequence[Node], outputs: Iterable[str] | None = None) -> Subgraph:
        """By default its outputs are the loose ends. Raises CannotCut."""
        trace, model = self._trace, self._model
        expected = {name: trace[name] for name in outputs or self.loose_ends(nodes)}
        given = {name: trace[name] for name in cut_inputs(model, nodes)}
        # A backend fuses only around what it knows to be constant, and may demand it of a shape.
        constants = {
            name: value
            for name, value in given.items()
            if name not in self._varying and isinstance(value, np.ndarray)
        }
        self._check_size(nodes, constants.values())
        try:
            proto = cut_model(model, nodes, given, expected)
        except TracediffError as error:
            raise CannotCut(str(error)) from error
        graph = proto.graph
        for weight in graph.initializer:
            if weight.name in trace.header.inputs:  # An input that overrode its default.
                weight.CopyFrom(numpy_helper.from_array(trace[weight.name], weight.name))
        for value in [value for value in graph.input if value.name in constants]:
            graph.initializer.append(numpy_helper.from_array(constants[value.name], value.name))
            graph.input.remove(value)
        # Some backends infer no shapes, and rely on those that the model came with.
        hidden = {name for node in nodes for name in node.outputs if name not in expected}
        graph.value_info.extend(v for v in model.proto.graph.value_info if v.name in hidden)
        feeds = {name: value for name, value in given.items() if name not in constants}
        # Many backends cannot run a model without inputs. A first operand is safe to feed as one.
        first = next((node.inputs[0] for node in nodes if node.inputs), None)
        for weight in [w for w in graph.initializer if w.name == first and not feeds]:
            feeds[weight.name] = numpy_helper.to_array(weight)
            graph.input.append(
                helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
            )
            graph.initializer.remove(weight)
        return Subgraph(nodes, Model.from_proto(proto, model.name), feeds, given, expected)

    def _check_size(self, nodes: Sequence[Node], constants: Iterable[Value]) -> None:
        weights = self._model.weights
        read = {name for node in nodes for name in node.reads}
        held = [*constants, *(weights[name] for name in read if name in weights)]
        if sum(each.nbytes for each in held) > _MOST_WEIGHT_BYTES:
            raise CannotCut(
                f"the weights of {len(nodes):,} nodes, {nodes[0].label} to {nodes[-1].label}, "
                "exceed the 2 GB that a subgraph can hold."
            )

    @cached_property
    def _used(self) -> set[str]:
        nodes = self._trace.nodes
        # What leaves a body is read by no node.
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


def ancestors(nodes: Sequence[Node], names: Iterable[str]) -> list[Node]:
    """Those of `nodes` that the named tensors depend on."""
    wanted, kept = set(names), []
    for node in reversed(nodes):
        if wanted.intersection(node.outputs):
            wanted.update(node.reads)
            kept.append(node)
    return kept[::-1]

"""A suspect node, and what the cause's tensor becomes when that node behaves otherwise."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from onnx import NodeProto, helper
from onnx.defs import OpSchema

from tracediff.core.dtypes import Array, Value
from tracediff.core.errors import OperatorError
from tracediff.core.graph import Node
from tracediff.explain.hypothesis import Budget
from tracediff.reference.region import run_region
from tracediff.reference.schemas import attributes_of, find_schema
from tracediff.reference.scopes import has_bodies
from tracediff.verdict.case import Case

_OPTIONS = OpSchema.FormalParameterOption
# Past this, a region is no fused kernel but a stretch of the model that went undumped.
_LARGEST_REGION = 24
# A changed input of these could ask for any amount of memory or time.
_SIZED_BY_INPUTS = frozenset(
    """
    AffineGrid BlackmanWindow CenterCropPad Col2Im ConstantOfShape DFT Expand HammingWindow
    HannWindow MaxUnpool MelWeightMatrix OneHot Range STFT Tile
    """.split()  # noqa: SIM905
)


class Suspect:
    def __init__(self, region: SuspectRegion, node: Node, values: Mapping[str, Value]) -> None:
        self._region, self._reference = region, region.case.replay.reference
        self.node = node
        self.inputs: list[Value] = [values[name] if name else None for name in node.inputs]
        self.outputs: list[Value] = [values[name] if name else None for name in node.outputs]
        self._captured = [values[name] for name in node.captures]
        self.definition = self._reference.definition(node)
        self.opset = self._reference.opset(node)
        self.schema = find_schema(node.domain, node.op, self.opset)

    @cached_property
    def attributes(self) -> dict[str, Any]:
        """With the schema's defaults."""
        return attributes_of(self.definition, self.opset)

    @cached_property
    def operands(self) -> dict[int, Array]:
        """By position, the tensors that a hypothesis may change."""
        if _is_sized_by_inputs(self.node):
            return {}
        inputs = enumerate(self.inputs)
        return {at: value for at, value in inputs if isinstance(value, np.ndarray) and value.size}

    def formal_name(self, position: int) -> str:
        """The schema's name for an input. Unlike a tensor's, it is the same at every node."""
        formals = self.schema.inputs if self.schema else []
        if position < len(formals) and formals[position].option != _OPTIONS.Variadic:
            return str(formals[position].name)
        return str(position)

    def may_omit(self, position: int) -> bool:
        formals = self.schema.inputs if self.schema else None
        if formals is None:
            return True
        return position < len(formals) and formals[position].option == _OPTIONS.Optional

    def is_weight(self, position: int) -> bool:
        replay, name = self._region.case.replay, self.node.inputs[position]
        if name in replay.producer:
            return replay.nodes[replay.producer[name]].op == "Constant"
        return name in replay.backend.model.weights

    def variant(
        self,
        inputs: Mapping[int, Value] | None = None,
        attributes: Mapping[str, Any] | None = None,
        op: str | None = None,
        opset: int | None = None,
    ) -> Callable[[], Value]:
        """The cause's tensor with these changes. None drops an input or an attribute."""
        return lambda: self.carried_on(self.run(inputs, attributes, op, opset))

    def giving(self, output: Callable[[], Value]) -> Callable[[], Value]:
        """The cause's tensor, if the node's first output were this."""

        def carry_on() -> Value:
            value = np.asarray(output()).astype(self.outputs[0].dtype, copy=False)
            return self.carried_on([value, *self.outputs[1:]])

        return carry_on

    def run(
        self,
        inputs: Mapping[int, Value] | None = None,
        attributes: Mapping[str, Any] | None = None,
        op: str | None = None,
        opset: int | None = None,
    ) -> list[Value] | None:
        """The node's own outputs with these changes; None if the reference refuses them."""
        self._region.budget.check()
        values = [(inputs or {}).get(at, value) for at, value in enumerate(self.inputs)]
        dropped = [at for at, value in (inputs or {}).items() if value is None]
        definition = None
        if attributes or op or dropped:
            definition = self._changed(attributes or {}, op, dropped)
            del values[len(definition.input) :]
        try:
            return self._reference.run_node(
                self.node, values, self._captured, definition=definition, opset=opset
            )
        except OperatorError:
            return None

    def carried_on(self, outputs: Sequence[Value] | None) -> Value:
        return None if outputs is None else self._region.carry_on(self.node, outputs)

    def _changed(self, attributes: Mapping[str, Any], op: str | None, dropped: list[int]) -> Any:
        proto = NodeProto()
        proto.CopyFrom(self.definition)
        proto.op_type = op or proto.op_type
        del proto.attribute[:]
        proto.attribute.extend(a for a in self.definition.attribute if a.name not in attributes)
        proto.attribute.extend(
            helper.make_attribute(name, value)
            for name, value in attributes.items()
            if value is not None
        )
        for position in dropped:
            proto.input[position] = ""
        while proto.input and not proto.input[-1]:
            del proto.input[-1]
        return proto


class SuspectRegion:
    """The cause's node, after the undumped nodes that share its blame if those are few."""

    def __init__(self, case: Case, budget: Budget) -> None:
        self.case, self.budget = case, budget
        replay, run = case.replay, case.run
        before = [replay.nodes[index] for index in replay.region(case.index)]
        suspects = [node for node in before if node.op != "Constant"]
        self.is_fused = bool(suspects)
        self._values: dict[str, Value] = {}
        if 0 < len(suspects) <= _LARGEST_REGION:
            run_region(before, self._run, self._known, self._values)
        else:
            suspects = []
        self._nodes = [*suspects, run.node]
        names = (*run.node.inputs, *run.node.captures, *run.node.outputs)
        self._values.update(zip(names, (*run.inputs, *run.captured, *run.outputs), strict=True))
        self.steps = [Suspect(self, node, self._values) for node in reversed(self._nodes)]

    def carry_on(self, start: Node, outputs: Sequence[Value]) -> Value:
        """The cause's tensor, given other outputs of one node."""
        changed = dict(zip(start.outputs, outputs, strict=True))
        for node in self._nodes[self._nodes.index(start) + 1 :]:
            if changed.keys().isdisjoint(node.reads):
                continue
            if self._could_blow_up(node, changed):
                return None
            try:
                run_region([node], self._run, self._values.__getitem__, changed)
            except OperatorError:
                return None
        return changed.get(self.case.run.node.outputs[self.case.output])

    def _could_blow_up(self, node: Node, changed: Mapping[str, Value]) -> bool:
        """Whether the node would read other sizes, or broadcast other shapes."""
        if _is_sized_by_inputs(node):
            return True
        if node.op in ("Pad", "Resize", "Upsample") and changed.keys() & node.reads[1:]:
            return True
        return len(node.reads) > 1 and any(
            changed[name].shape != self._values[name].shape
            for name in node.reads
            if isinstance(changed.get(name), np.ndarray)
        )

    def _known(self, name: str) -> Value:
        if name not in self._values:
            backend = self.case.replay.backend
            self._values[name] = (backend.find(name) or backend.given(name)).value
        return self._values[name]

    def _run(self, node: Node, inputs: list[Value], captured: list[Value]) -> list[Value]:
        self.budget.check()
        return self.case.replay.reference.run_node(node, inputs, captured)


def _is_sized_by_inputs(node: Node) -> bool:
    return node.op in _SIZED_BY_INPUTS or has_bodies(node.domain, node.op)

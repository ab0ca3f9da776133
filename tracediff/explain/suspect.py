"""A suspect node, and what the cause's tensor becomes when that node behaves otherwise."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import zip_longest
from typing import Any

import numpy as np
from onnx import NodeProto, helper
from onnx.defs import OpSchema

from tracediff.core.dtypes import Array, Value
from tracediff.core.errors import OperatorError
from tracediff.core.graph import Node
from tracediff.explain.hypothesis import Budget
from tracediff.explain.operators import ELEMENTWISE, axes_worked_over
from tracediff.reference.region import run_region
from tracediff.reference.schemas import attributes_of, find_schema
from tracediff.reference.scopes import has_bodies
from tracediff.verdict.case import Case
from tracediff.verdict.rules import rule_for

_OPTIONS = OpSchema.FormalParameterOption
# A region of more nodes is no fused kernel, but an undumped stretch of the model. Only its last
# node is a suspect.
_LARGEST_REGION = 24
# A node whose operands have this many elements is *heavy*: it is run only until one hypothesis
# fits.
_HEAVY_PRODUCT = 1 << 17
_HEAVY_OTHER = 1 << 22
# No hypothesis is run that would make a tensor this many times larger.
MOST_GROWTH = 16
# The inputs that say how to work, rather than what to work on.
_SETTINGS = frozenset(
    """
    axes axis ends K k pads roi scales sequence_lens shape sizes split starts steps
    max_output_boxes_per_class total_sequence_length seqlens_k
    """.split()  # noqa: SIM905
)
# Operators with inputs that give a size, and the position of the first such input. Changing one
# could ask for any amount of memory.
_SIZED_BY_INPUTS = {
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Col2Im", "DFT", "Expand", "MaxUnpool"), 1),
    **dict.fromkeys(("OneHot", "STFT", "Tile"), 1),
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"), 0),
    **dict.fromkeys(("ConstantOfShape", "Range"), 0),
}


class Suspect:
    """One node that may be at fault, with the values that it read and should have made.

    `variant`, `with_input` and `with_output` each give a Hypothesis its `output`.
    """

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
        if has_bodies(self.node.domain, self.node.op):
            return {}
        kept = _SIZED_BY_INPUTS.get(self.node.op, len(self.inputs))
        inputs = [*enumerate(self.inputs)]
        inputs = inputs[:kept] + inputs[2:] * (self.node.op == "OneHot")
        return {at: value for at, value in inputs if isinstance(value, np.ndarray) and value.size}

    @cached_property
    def axes(self) -> tuple[int, ...]:
        return axes_worked_over(self.node.op, self.opset, self.attributes, self.inputs)

    @property
    def is_last(self) -> bool:
        return self is self._region.suspects[0]

    @property
    def has_elementwise_tail(self) -> bool:
        """Whether other nodes of the region follow it, and all of them are elementwise."""
        later = self._region.suspects[: self._region.suspects.index(self)]
        return bool(later) and all(suspect.node.op in ELEMENTWISE for suspect in later)

    @property
    def is_heavy(self) -> bool:
        size = sum(value.size for value in self.inputs if isinstance(value, np.ndarray))
        return size > (_HEAVY_PRODUCT if rule_for(self.node).is_product else _HEAVY_OTHER)

    @property
    def reader(self) -> Suspect | None:
        return self._region.reader_of(self.node)

    def is_setting(self, position: int) -> bool:
        return self.formal_name(position) in _SETTINGS

    def is_bias(self, position: int) -> bool:
        return position > 1 and self.formal_name(position) in ("B", "C", "bias")

    def data_operands(self, most: int) -> list[tuple[int, Array]]:
        """The first operands that hold data and no setting, with their positions."""
        return [item for item in self.operands.items() if not self.is_setting(item[0])][:most]

    def subject(self, position: int) -> str:
        """An input as a sentence names it."""
        name = self.formal_name(position)
        if self.is_bias(position):
            return f"the bias (input {name})"
        return "the input" if len(self.inputs) == 1 or name == "input" else f"input {name}"

    def earlier_nodes(self, position: int, most: int) -> Iterator[tuple[Node, Value]]:
        """The nodes that an input came through, the nearest first, each with its first input."""
        replay, name = self._region.case.replay, self.node.inputs[position]
        for _ in range(most):
            node = replay.nodes[replay.producer[name]] if name in replay.producer else None
            if node is None or not node.inputs or not (name := node.inputs[0]):
                return
            yield node, self._region.value_of(name)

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
        case, name = self._region.case, self.node.inputs[position]
        is_constant = name in self._region.constants or _is_constant(case, name)
        return is_constant or name in case.replay.backend.model.weights

    def variant(
        self,
        inputs: Mapping[int, Value] | None = None,
        attributes: Mapping[str, Any] | None = None,
        op: str | None = None,
        opset: int | None = None,
    ) -> Callable[[], Value]:
        """The cause's tensor with these changes. None drops an input or an attribute."""
        return lambda: self.continued_from(self.run(inputs, attributes, op, opset))

    def with_input(self, position: int, operand: Callable[[], Array]) -> Callable[[], Value]:
        """The cause's tensor, if one input had the value that `operand` computes."""
        dtype = self.inputs[position].dtype
        return lambda: self.variant({position: np.asarray(operand()).astype(dtype, copy=False)})()

    def with_output(self, output: Callable[[], Value]) -> Callable[[], Value]:
        """The cause's tensor, if the node's first output had the values that `output` computes."""

        def continue_from() -> Value:
            right, value = self.outputs[0], np.asarray(output())
            if value.size != right.size:
                return None
            value = value.astype(right.dtype, copy=False).reshape(right.shape)
            return self.continued_from([value, *self.outputs[1:]])

        return continue_from

    def run(
        self,
        inputs: Mapping[int, Value] | None = None,
        attributes: Mapping[str, Any] | None = None,
        op: str | None = None,
        opset: int | None = None,
    ) -> list[Value] | None:
        """The node's own outputs with these changes; None if the reference refuses them."""
        self._region.budget.check()
        changed = dict(enumerate(self.inputs)) | dict(inputs or {})
        values = [changed.get(at) for at in range(max(changed, default=-1) + 1)]
        while values and values[-1] is None and inputs:
            del values[-1]
        # An empty optional is None too, but keeps its name.
        names = [*self.node.inputs, *[""] * len(values)][: len(values)]
        for at, value in (inputs or {}).items():
            if at < len(names):
                names[at] = "" if value is None else names[at] or f"input {at}"
        definition = None
        if attributes or op or tuple(names) != self.node.inputs:
            definition = self._changed(attributes or {}, op, names)
        try:
            return self._reference.run_node(
                self.node, values, self._captured, definition=definition, opset=opset
            )
        except OperatorError:
            return None

    def continued_from(self, outputs: Sequence[Value] | None) -> Value:
        """The outputs of the cause's node, if this node had given `outputs`."""
        return None if outputs is None else self._region.continue_from(self.node, outputs)

    def _changed(self, attributes: Mapping[str, Any], op: str | None, inputs: list[str]) -> Any:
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
        proto.input[:] = inputs
        return proto


class SuspectRegion:
    """The nodes that may be at fault: the cause's, and a few undumped ones before it.

    `suspects` has them from the last to the first.
    """

    def __init__(self, case: Case, budget: Budget, nodes: Sequence[Node]) -> None:
        """`nodes` lead up to the cause's tensor, from tensors that are known."""
        self.case, self.budget, run = case, budget, case.run
        names = (*run.node.inputs, *run.node.captures, *run.node.outputs)
        self._values = dict(zip(names, (*run.inputs, *run.captured, *run.outputs), strict=True))
        inner = [node for node in nodes if node is not run.node]
        self._values = run_region(inner, self._run, self._known, {}) | self._values
        self.constants = {
            name for node in nodes if _makes_constant(node, nodes) for name in node.outputs
        }
        self._nodes = [node for node in inner if self.constants.isdisjoint(node.outputs)]
        self._nodes += [run.node] * (len(inner) < len(nodes))
        self.suspects = [Suspect(self, node, self._values) for node in reversed(self._nodes)]

    @classmethod
    def of(cls, case: Case, budget: Budget, alone: bool) -> SuspectRegion:
        before = undumped_nodes(case)
        is_small = sum(node.op != "Constant" for node in before) <= _LARGEST_REGION
        return cls(case, budget, [*(before if is_small and not alone else ()), case.run.node])

    def reader_of(self, node: Node) -> Suspect | None:
        """The one node of the region that reads this one's first output."""
        readers = [suspect for suspect in self.suspects if node.outputs[0] in suspect.node.inputs]
        return readers[0] if len(readers) == 1 else None

    def continue_from(self, start: Node, outputs: Sequence[Value]) -> Value:
        """The outputs of the cause's node, as a tuple, given other outputs of one node."""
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
        return tuple(map(changed.get, self.case.run.node.outputs))

    def value_of(self, name: str) -> Value:
        """As the backend held it, or as the region computes it; None if neither is known."""
        is_known = name in self._values or _is_known(self.case, name)
        return self._known(name) if is_known else None

    def _could_blow_up(self, node: Node, changed: Mapping[str, Value]) -> bool:
        """Whether the node would read other sizes, or broadcast to a far larger shape."""
        first_size = (
            1 if node.op in ("Pad", "Resize", "Upsample") else _SIZED_BY_INPUTS.get(node.op)
        )
        if first_size is not None and not changed.keys().isdisjoint(node.inputs[first_size:]):
            return True
        if has_bodies(node.domain, node.op):
            return True
        values = [changed.get(name, self._values[name]) for name in node.reads]
        shapes = [value.shape for value in values if isinstance(value, np.ndarray)]
        before = [self._values.get(name) for name in (*node.reads, *node.outputs)]
        tensors = (value for value in (*before, self.case.actual) if isinstance(value, np.ndarray))
        largest = max((value.size for value in tensors), default=0)
        lengths = zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
        size = (
            math.prod(map(max, lengths))
            if node.op in ELEMENTWISE
            else max(map(math.prod, shapes), default=0)
        )
        return size > MOST_GROWTH * largest

    def _known(self, name: str) -> Value:
        if name not in self._values:
            self._values[name] = _as_held(self.case, name)
        return self._values[name]

    def _run(self, node: Node, inputs: list[Value], captured: list[Value]) -> list[Value]:
        self.budget.check()
        return self.case.replay.reference.run_node(node, inputs, captured)


def _makes_constant(node: Node, nodes: Sequence[Node]) -> bool:
    if node.op == "CastLike":
        return any(other.op == "Constant" and node.inputs[0] in other.outputs for other in nodes)
    return node.op == "Constant"


def undumped_nodes(case: Case) -> list[Node]:
    return [case.replay.nodes[index] for index in case.replay.region(case.index)]


def known_inputs(case: Case) -> dict[str, Array]:
    """The tensors that enter the cause's node or its region, as the backend held them."""
    run = case.run
    own = dict(zip(run.node.inputs, run.inputs, strict=True))
    found = {}
    for node in (run.node, *undumped_nodes(case)[:_LARGEST_REGION]):
        for name in filter(None, node.inputs):
            if name in own and (_is_known(case, name) or _is_constant(case, name)):
                found[name] = own[name]
            elif _is_known(case, name):
                found[name] = _as_held(case, name)
    return {name: value for name, value in found.items() if isinstance(value, np.ndarray)}


def _as_held(case: Case, name: str) -> Value:
    return case.replay.backend.found_or_given(name).value


def _is_known(case: Case, name: str) -> bool:
    return name not in case.replay.producer or case.replay.backend.find(name) is not None


def _is_constant(case: Case, name: str) -> bool:
    replay = case.replay
    return name in replay.producer and replay.nodes[replay.producer[name]].op == "Constant"

"""Running a node again on the backend's own inputs, from the nearest tensors that it dumped."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import field
from functools import cache, partial
from typing import TYPE_CHECKING

from tracediff.core.dtypes import Array, Value, computable
from tracediff.core.errors import OperatorError
from tracediff.core.forms import as_array, form_difference
from tracediff.core.graph import Node, start_of_bodies
from tracediff.core.light_dataclass import light_dataclass
from tracediff.core.precision import EXACT, Precision, precision_of
from tracediff.core.scan import scan
from tracediff.core.source import Unjudgeable
from tracediff.reference.direct import DirectKernels
from tracediff.reference.inner_precision import inner_precision
from tracediff.reference.region import Regions
from tracediff.verdict.backend import BackendTensor, BackendTensors
from tracediff.verdict.bounds import Bound
from tracediff.verdict.noise import RoundingNoise
from tracediff.verdict.operation import Operation
from tracediff.verdict.profile import Profile
from tracediff.verdict.rules import rule_for

if TYPE_CHECKING:
    from tracediff.reference.evaluator import Reference, Visit


@light_dataclass
class NodeRun:
    """One node's replay."""

    node: Node
    inputs: list[Value]
    captured: list[Value]
    outputs: list[Value]
    # The coarsest precision in which the backend held an input narrower than the model does.
    narrowed_to: Precision = EXACT
    # Whether any noise went into this run; if not, every other would give the same.
    noisy: bool = False
    # Whether two right backends may differ on the node.
    is_random: bool = False


@light_dataclass
class _Estimates:
    """The undumped tensors of one run: exact in run 0, and with rounding noise in any other."""

    run: int
    # What the undumped nodes work in, where each tensor declares its own type.
    precision: Precision
    values: dict[str, Value] = field(default_factory=dict)
    computed: set[int] = field(default_factory=set)
    noisy: bool = False


class Replay:
    # A node is asked about once for each of its outputs: the last one, and its runs so far.
    _last: tuple[int, dict[tuple[int, Precision], NodeRun]]
    _last_region: tuple[int, list[int]]

    def __init__(self, backend: BackendTensors, nodes: Sequence[Node]) -> None:
        self.backend = backend
        self.nodes = nodes
        self._direct = DirectKernels(backend.trace)
        self._reference = cache(partial(_reference_for, backend))
        self._regions = Regions(nodes)
        self.producer = self._regions.producer
        self.readers: dict[str, list[int]] = defaultdict(list)
        for index, node in enumerate(nodes):
            for name in dict.fromkeys(node.reads):
                self.readers[name].append(index)
        self._start_afresh()

    @property
    def reference(self) -> Reference:
        """Loaded on first use, since that imports onnx."""
        return self._reference()

    def supposing(
        self,
        profile: Profile | None = None,
        hidden: Collection[str] = (),
        replaced: Mapping[str, Value] | None = None,
    ) -> Replay:
        """A replay under another profile, or with some tensors hidden or replaced."""
        view = copy.copy(self)
        view.backend = self.backend.supposing(profile, frozenset(hidden), replaced)
        view._start_afresh()
        return view

    def region(self, index: int, known: Collection[str] = ()) -> list[int]:
        """The nodes between the dumped tensors and node `index`, in execution order."""
        if not known and self._last_region[0] == index:
            return self._last_region[1]
        region = self._regions.before(
            index,
            lambda node, name: name in known or self.backend.operand(node, name) is not None,
        )
        if not known:
            self._last_region = index, region
        return region

    def undumped_inside(self, index: int) -> list[int]:
        """The undumped nodes that ran in a node's bodies."""
        start = start_of_bodies(self.nodes, index)
        return [step for step in range(start, index) if not self._is_dumped(step)]

    def disown(self, name: str, reason: str) -> None:
        self.backend.disown(name, reason)
        self._start_afresh()

    def is_weight(self, name: str) -> bool:
        if name in self.producer:
            return self.nodes[self.producer[name]].op == "Constant"
        header = self.backend.trace.header
        return name in (self.backend.model.weights if header.outputs_only else header.weights)

    def run(self, index: int, run: int = 0, precision: Precision = EXACT) -> NodeRun:
        """Replay a node, and first its region. Any `run` but 0 is perturbed by rounding noise.

        Raises OperatorError if the reference fails, and Unjudgeable after a random one.
        """
        if self._last[0] != index:
            self._last = index, {}
        kept = self._last[1]
        if (run, precision) in kept:
            return kept[run, precision]
        state = self._estimates.setdefault((run, precision), _Estimates(run, precision))
        region = self.region(index, state.values)
        steps = (*region, index)
        needed = {name: step for step in steps for name in self.nodes[step].reads}
        state.noisy = bool(run) and not needed.keys().isdisjoint(state.values)
        for step in region:
            inner = self._run(self.nodes[step], state, is_judged=False)
            outputs = self._with_own_error(inner, state) if run else inner.outputs
            state.values.update(zip(inner.node.outputs, outputs, strict=True))
            state.computed.add(step)
            self._free([name for name in inner.node.reads if needed[name] == step], state, index)
        judged = self._run(self.nodes[index], state, is_judged=True)
        for other in self._estimates.values():
            self._free(list(other.values), other, index)
        # A perturbed run is kept only where making it again would mean running a whole body.
        if not run or (len(judged.outputs) > 1 and self.undumped_inside(index)):
            kept[run, precision] = judged
        return judged

    def local_error(self, index: int, name: str, actual: Value) -> float | None:
        """The relative L2 error that the node added to an output, if it can be replayed."""
        with suppress(OperatorError, Unjudgeable):
            run = self.run(index)
            expected = run.outputs[run.node.outputs.index(name)]
            if not run.is_random and not form_difference(expected, actual):
                return scan(as_array(expected), as_array(actual)).relative
        return None

    def bound(self, run: NodeRun, output: int, precision: Precision = EXACT) -> Bound:
        """The rounding of one output, for a backend that holds it in `precision`."""
        node, rule = run.node, rule_for(run.node)
        opset = self._direct.opset if self._direct.knows(node) else self.reference.opset(node)
        result = as_array(run.outputs[output])
        own = precision_of(result.dtype)
        if own is EXACT or own.is_quantised:
            precision = EXACT
        else:
            precision = max(own, precision, run.narrowed_to, self.backend.profile.of(node))
            if inner := inner_precision(node, opset):
                precision = max(precision, precision_of(inner))

        def rerun(inputs: Sequence[Value]) -> Array:
            return computable(as_array(self._outputs(node, inputs, run.captured)[output]))

        operation = Operation(node, opset, run.inputs, computable(result), rerun)
        return Bound(rule, operation, self.backend.profile, precision, precision.eps > own.eps)

    def _start_afresh(self) -> None:
        self._last = -1, {}
        self._last_region = -1, []
        self._estimates: dict[tuple[int, Precision], _Estimates] = {}
        self._rounding = RoundingNoise(self.backend, self.producer, self.is_weight)

    def _run(self, node: Node, state: _Estimates, is_judged: bool) -> NodeRun:
        operands = [self._operand(node, name, state) for name in node.inputs + node.captures]
        narrowed_to = max((each.precision for each in operands if each.narrowed), default=EXACT)
        values = [each.value for each in operands]
        if state.run:
            moved = self._rounding.of_operands(
                node, operands, state.run, state.precision, is_judged
            )
            state.noisy |= any(new is not old for new, old in zip(moved, values, strict=True))
            values = moved
        inputs, captured = values[: len(node.inputs)], values[len(node.inputs) :]
        if is_judged and state.run and not (state.noisy or rule_for(node).nudge):
            return NodeRun(node, inputs, captured, [])  # It would give what run 0 did.
        is_random = not self._direct.knows(node) and self.reference.is_random(node, inputs)
        if is_random and not is_judged:
            raise Unjudgeable(f"{node.op} is random, and its result is not in the dump")
        outputs = self._outputs(node, inputs, captured, self._inner_visit(state))
        return NodeRun(node, inputs, captured, outputs, narrowed_to, state.noisy, is_random)

    def _outputs(
        self, node: Node, inputs: Sequence[Value], captured: list[Value], visit: Visit | None = None
    ) -> list[Value]:
        outputs = self._direct.run(node, inputs)
        return outputs or self.reference.run_node(node, inputs, captured, visit=visit)

    def _operand(self, node: Node, name: str, state: _Estimates) -> BackendTensor:
        if not name:
            return BackendTensor(None, EXACT)
        operand = self.backend.operand(node, name)
        if operand is None and name in self.producer:
            operand = BackendTensor(state.values.get(name), EXACT)
        operand = operand or self.backend.given(name)
        return operand._replace(value=self.backend.source.as_read(node, name, operand.value))

    def _inner_visit(self, state: _Estimates) -> Callable[..., list[Value]]:
        """Inside a body, carry on with the backend's values where it dumped them."""

        def visit(node: Node, inputs: Sequence[Value], outputs: list[Value]) -> list[Value]:
            if state.run and not node.captures:
                run = NodeRun(node, [*inputs], [], outputs)
                outputs = self._with_own_error(run, state, is_stored=True)
            dumped = map(self.backend.find, node.outputs)
            return [
                each.value if each else made for each, made in zip(dumped, outputs, strict=True)
            ]

        return visit

    def _with_own_error(
        self, run: NodeRun, state: _Estimates, is_stored: bool = False
    ) -> list[Value]:
        outputs = list(run.outputs)
        for output, (name, value) in enumerate(zip(run.node.outputs, run.outputs, strict=True)):
            bound = partial(self.bound, run, output, state.precision)
            key = name, state.precision
            outputs[output] = self._rounding.of_result(key, value, bound, state.run, is_stored)
            state.noisy |= outputs[output] is not value
        return outputs

    def _free(self, names: list[str], state: _Estimates, cursor: int) -> None:
        """Drop estimates that no replay from `cursor` on is likely to need."""
        for name in names:
            if name in state.values and not any(
                reader >= cursor or not (reader in state.computed or self._is_dumped(reader))
                for reader in reversed(self.readers[name])
            ):
                del state.values[name]

    def _is_dumped(self, index: int) -> bool:
        """Whether no later region will run the node again, for an output that is missing."""
        outputs = self.nodes[index].outputs
        return all(self.backend.has(name) or not self.readers.get(name) for name in outputs)


def _reference_for(backend: BackendTensors) -> Reference:
    from tracediff.reference.evaluator import Reference

    return Reference(backend.model)

"""Running a node again on the backend's own inputs, from the nearest tensors that it dumped."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tracediff.core.dtypes import Array, Value, computable, is_floats
from tracediff.core.forms import as_array
from tracediff.core.graph import Node
from tracediff.core.precision import EXACT, FLOAT32, TF32, Precision, precision_of
from tracediff.core.source import Resolution, Unjudgeable
from tracediff.reference.evaluator import Reference
from tracediff.reference.region import Regions
from tracediff.verdict.backend import BackendTensor, BackendTensors
from tracediff.verdict.bounds import Bound
from tracediff.verdict.magnitudes import Operation
from tracediff.verdict.noise import block_maxima, perturbed, unless_whole
from tracediff.verdict.rules import ARITHMETIC, rule_for


@dataclass
class NodeRun:
    """One node's replay."""

    node: Node
    inputs: list[Value]
    captured: list[Value]
    outputs: list[Value]
    # The coarsest precision in which the backend held an input narrower than the model does.
    narrowed_to: Precision
    # Whether any noise went into this run; if not, other worlds would give the same.
    noisy: bool


@dataclass
class PerturbedRun:
    """Estimates of undumped tensors: exact in world 0, with rounding noise in any other."""

    number: int
    precision: Precision
    distrusted: Collection[str] = ()
    estimates: dict[str, Value] = field(default_factory=dict)
    computed: set[int] = field(default_factory=set)
    noisy: bool = False


class Replay:
    def __init__(self, backend: BackendTensors, nodes: Sequence[Node]) -> None:
        self.backend = backend
        self.nodes = nodes
        self.reference = Reference(backend.model)
        self._regions = Regions(nodes)
        self.producer = self._regions.producer
        self._worlds: dict[tuple[int, Precision], PerturbedRun] = {}

    @cached_property
    def _readers(self) -> dict[str, list[int]]:
        readers = defaultdict(list)
        for index, node in enumerate(self.nodes):
            for name in node.reads:
                readers[name].append(index)
        return readers

    def region(
        self, index: int, distrusted: Collection[str] = (), known: Collection[str] = ()
    ) -> list[int]:
        """The nodes between the dumped tensors and node `index`, in execution order."""
        return self._regions.before(
            index,
            lambda name: (
                name in known or (name not in distrusted and self.backend.find(name) is not None)
            ),
        )

    def run(
        self,
        index: int,
        world: int = 0,
        precision: Precision = EXACT,
        distrusted: Collection[str] = (),
    ) -> NodeRun:
        """Replay a node, and first its region, which is taken to work in `precision`.

        Dumped tensors that are `distrusted` count as missing. Raises OperatorError if the
        reference cannot run a node, and Unjudgeable for a random one.
        """
        state = PerturbedRun(world, precision, distrusted)
        if not distrusted:
            state = self._worlds.setdefault((world, precision), state)
        state.noisy = bool(world and state.estimates)
        region = self.region(index, distrusted, state.estimates)
        needed = {name: step for step in (*region, index) for name in self.nodes[step].reads}
        for step in region:
            run = self._run(self.nodes[step], state)
            outputs = self._with_rounding(run, state) if world else run.outputs
            state.estimates.update(zip(run.node.outputs, outputs, strict=True))
            state.computed.add(step)
            done = [name for name in run.node.reads if needed[name] == step]
            self._free(done, state, index)
        run = self._run(self.nodes[index], state)
        for other in self._worlds.values():
            self._free(list(other.estimates), other, index)
        return run

    def bound(self, run: NodeRun, output: int, precision: Precision) -> Bound:
        """The rounding of one output, for a backend that shows `precision`."""
        node, rule = run.node, rule_for(run.node)
        result = as_array(run.outputs[output])
        own = precision_of(result.dtype)
        if own is EXACT or own.is_quantised:
            precision = EXACT
        elif self.backend.stated is not TF32 or rule.is_product:
            precision = max(own, precision, run.narrowed_to, self.backend.stated)
        else:
            precision = max(own, precision, run.narrowed_to)

        def rerun(inputs: Sequence[Value]) -> Array:
            return as_array(self.reference.run_node(node, inputs, run.captured)[output])

        opset = self.reference.opset(node)
        operation = Operation(node, opset, run.inputs, computable(result), rerun)
        return Bound(rule, operation, precision, precision.eps > own.eps)

    def _run(self, node: Node, world: PerturbedRun) -> NodeRun:
        narrowed_to = EXACT
        rule = rule_for(node)
        values: list[Value] = []
        for position, name in enumerate(node.inputs + node.captures):
            shown = None if name in world.distrusted else self.backend.find(name)
            if shown is None and (not name or name in self.producer):
                estimate = world.estimates.get(name) if name else None
                shown = BackendTensor(estimate, EXACT)
            shown = shown or self.backend.given(name)
            if name:
                shown = shown._replace(value=self.backend.source.as_read(node, name, shown.value))
            if shown.narrowed:
                narrowed_to = max(narrowed_to, shown.precision)
            is_setting = rule.first_setting is not None and position >= rule.first_setting
            nudged = world.number and not is_setting and _holds_floats(shown.value)
            values.append(self._nudged(name, shown, node, world) if nudged else shown.value)
        inputs, captured = values[: len(node.inputs)], values[len(node.inputs) :]
        if self.reference.is_random(node, inputs):
            raise Unjudgeable(f"{node.op} is random")
        outputs = self.reference.run_node(node, inputs, captured, visit=self._inner_visit(world))
        return NodeRun(node, inputs, captured, outputs, narrowed_to, world.noisy)

    def _inner_visit(self, world: PerturbedRun) -> Callable[..., list[Value]]:
        """Inside a body, carry on with the backend's values where it dumped them."""

        def visit(node: Node, inputs: Sequence[Value], outputs: list[Value]) -> list[Value]:
            if world.number and not node.captures:
                outputs = self._with_rounding(
                    NodeRun(node, [*inputs], [], outputs, EXACT, True), world
                )
            dumped = [self.backend.find(name) for name in node.outputs]
            return [
                shown.value if shown and name not in world.distrusted else output
                for name, shown, output in zip(node.outputs, dumped, outputs, strict=True)
            ]

        return visit

    def _nudged(self, name: str, shown: BackendTensor, reader: Node, world: PerturbedRun) -> Value:
        """A known input, moved by as much as what the backend really read may differ from it."""
        rule, precision = rule_for(reader), shown.precision
        relative = rule.nudge * min(precision_of(shown.value.dtype).eps, FLOAT32.eps)
        if shown.narrowed or (
            precision.is_narrow and not (rule.is_exact or precision.is_quantised)
        ):
            relative += precision.eps / 2
        elif world.precision.is_narrow and name not in self.producer:
            relative += world.precision.eps / 2  # A weight, which the backend has rounded.
        # An estimate has been moved by its resolution already.
        is_estimate = precision is EXACT
        resolution = Resolution() if is_estimate else self.backend.source.read_resolution(name)
        is_blocked = rule.block_rounding and name == reader.inputs[0]
        if not (relative or resolution or is_blocked):
            return shown.value
        world.noisy = True
        size = np.abs(computable(shown.value))
        amplitude = unless_whole(shown.value, relative * size, precision) + resolution.at(size)
        if is_blocked:
            largest = block_maxima(size, reader.attributes["block_size"])
            amplitude = amplitude + rule.block_rounding * largest
        return perturbed(shown.value, amplitude, name, world.number)

    def _with_rounding(self, run: NodeRun, world: PerturbedRun) -> list[Value]:
        outputs = list(run.outputs)
        for output, (name, value) in enumerate(zip(run.node.outputs, outputs, strict=True)):
            if not name or not _holds_floats(value):
                continue
            bound = self.bound(run, output, world.precision)
            resolution = self.backend.source.read_resolution(name)
            if bound.rule.is_exact and not bound.narrowed and not resolution:
                continue
            world.noisy = True
            amplitude = bound.likely()
            # A function that saturates gives whole numbers too, and its approximations do not.
            if bound.rule.limit <= ARITHMETIC.limit or not np.any(computable(value) % 1):
                amplitude = unless_whole(value, amplitude, bound.precision)
            amplitude = amplitude + resolution.at(np.abs(computable(value)))
            outputs[output] = perturbed(value, amplitude, name, world.number)
        return outputs

    def _free(self, names: list[str], world: PerturbedRun, cursor: int) -> None:
        """Drop estimates that no replay from `cursor` on is likely to need."""
        for name in names:
            if name in world.estimates and not any(
                reader >= cursor or not (reader in world.computed or self._is_dumped(reader))
                for reader in reversed(self._readers[name])
            ):
                del world.estimates[name]

    def _is_dumped(self, index: int) -> bool:
        return any(name in self.backend.source for name in self.nodes[index].outputs)


def _holds_floats(value: Value) -> bool:
    return is_floats(value) and value.size > 0

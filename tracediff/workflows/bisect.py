"""Finding the smallest subgraph that a runtime gets wrong with nothing inside it exposed."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx import ModelProto, numpy_helper

from tracediff.backends.expose import run_exposed
from tracediff.backends.runtime import Runtime
from tracediff.core.dtypes import Value
from tracediff.core.errors import TracediffError
from tracediff.core.graph import Node
from tracediff.core.report import TensorResult
from tracediff.models.cut import cut_inputs, cut_model
from tracediff.models.model import Model
from tracediff.trace.reader import Trace
from tracediff.verdict.options import Options
from tracediff.workflows.live import for_outputs, judge_with

# A set of nodes, as their positions in the main graph, in order.
Part = tuple[int, ...]

# The search gives up shrinking after this many runs for each doubling of the graph.
_RUNS_PER_DOUBLING = 10
# Protobuf holds no more than 2 GiB in one message.
_MOST_WEIGHT_BYTES = 2_000_000_000


@dataclass(frozen=True)
class Subgraph:
    """Some nodes as a model of their own, with the trace's values at its edges."""

    nodes: list[Node]
    proto: ModelProto
    feeds: dict[str, Value]
    expected: dict[str, Value]


@dataclass(frozen=True)
class Bisection:
    node_count: int
    runs: int
    # None if no subgraph goes wrong, not even all the nodes when they are run again.
    subgraph: Subgraph | None = None
    # None if the untouched model is right.
    cause: TensorResult | None = None
    # Whether the subgraph is right once its inner tensors are exposed.
    vanishes: bool = False
    # False if the search ran out of runs.
    smallest: bool = True


def bisect_runtime(trace: Trace, runtime: Runtime, options: Options) -> Bisection:
    search = _Search(trace, runtime, replace(for_outputs(options), on_failure="continue"))
    node_count = len(search.model.nodes)
    whole = search.judge(run_exposed(runtime, search.model, trace.inputs, ()))
    if not whole.causes:
        if not whole.passed:
            raise TracediffError(" ".join(whole.failures + whole.problems))
        return Bisection(node_count, search.runs)
    part = start = search.start(whole.causes[0])
    while (smaller := search.shrink(part)) != part:
        part = smaller
    smallest = not search.spent
    subgraph = search.cut(part)
    if part == start and not search.fault_in(subgraph, exposed=()):
        return Bisection(node_count, search.runs, cause=whole.causes[0])
    try:
        vanishes = len(part) > 1 and search.fault_in(subgraph, exposed=None) is None
    except TracediffError:
        vanishes = False
    return Bisection(node_count, search.runs, subgraph, search.faults[part], vanishes, smallest)


class _Search:
    """Every part that it settles on has been seen to go wrong."""

    def __init__(self, trace: Trace, runtime: Runtime, options: Options) -> None:
        self.trace, self.runtime, self.model = trace, runtime, trace.model
        self.judge = judge_with(trace, runtime, options, self.model)
        self.runs = 1
        self.faults: dict[Part, TensorResult | None] = {}
        self._most_runs = _RUNS_PER_DOUBLING * math.ceil(math.log2(len(self.model.nodes) + 2))
        self._used = {name for node in self.model.nodes for name in node.reads}
        self._used.update(self.model.outputs)
        self._varying = _varying_tensors(self.model, trace.header.inputs)

    @property
    def spent(self) -> bool:
        return self.runs >= self._most_runs

    def start(self, cause: TensorResult) -> Part:
        nodes = self.model.nodes
        part = tuple(n.position for n in nodes if n.op != "Constant" or cause.name in n.outputs)
        self.faults[part] = cause
        return part

    def shrink(self, part: Part) -> Part:
        """Find the last node that is needed, then each needed node from the first onwards."""
        part = self._ancestors_only(part)
        part = self._ancestors_only(self._shortest(len(part), lambda count: part[:count]))
        needed: Part = ()
        rest, last = part[:-1], part[-1:]
        while rest and not (needed and self._is_wrong(needed + last)):
            if self.spent:
                return needed + rest + last
            # The nodes of a fusion lie together, so the next one is likely to be needed too.
            if not needed or self._is_wrong(needed + rest[1:] + last):
                found = self._shortest(len(rest) + 1, _with_tail(needed, rest + last))
                rest = found[len(needed) : -1]
            needed, rest = needed + rest[:1], rest[1:]
        return needed + last

    def cut(self, part: Part) -> Subgraph:
        nodes = [self.model.nodes[position] for position in part]
        read = {name for node in nodes for name in node.reads}
        weights = (self.model.weights[name] for name in read if name in self.model.weights)
        if sum(weight.nbytes for weight in weights) > _MOST_WEIGHT_BYTES:
            raise TracediffError(
                f"the fault lies within {len(nodes):,} nodes, {nodes[0].label} to "
                f"{nodes[-1].label}, whose weights pass the 2 GB that a subgraph can hold. "
                "Bisect a smaller model of the same kind."
            )
        inner = read.difference(self.model.outputs)
        made = (name for node in nodes for name in node.outputs if name in self._used)
        expected = {name: self.trace[name] for name in made if name not in inner}
        feeds = {name: self.trace[name] for name in cut_inputs(self.model, nodes)}
        proto = cut_model(self.model, nodes, feeds, expected)
        # A runtime fuses only around what it knows to be constant.
        for value in list(proto.graph.input):
            if value.name not in self._varying and isinstance(feeds[value.name], np.ndarray):
                constant = numpy_helper.from_array(feeds.pop(value.name), value.name)
                proto.graph.initializer.append(constant)
                proto.graph.input.remove(value)
        return Subgraph(nodes, proto, feeds, expected)

    def fault_in(self, subgraph: Subgraph, exposed: Sequence[str] | None) -> TensorResult | None:
        self.runs += 1
        model = Model.from_proto(subgraph.proto, self.model.name)
        tensors = run_exposed(self.runtime, model, subgraph.feeds, exposed)
        # With the inputs known, the walk replays these nodes and no others.
        given = {name: self.trace[name] for name in cut_inputs(self.model, subgraph.nodes)}
        causes = self.judge(given | tensors).causes
        return next((cause for cause in causes if cause.name in tensors), None)

    def _is_wrong(self, part: Part) -> bool:
        if part not in self.faults and not self.spent:
            try:
                self.faults[part] = self.fault_in(self.cut(part), exposed=())
            except TracediffError:  # A part that cannot be cut out or run shows nothing.
                self.faults[part] = None
        return self.faults.get(part) is not None

    def _shortest(self, most: int, part_of: Callable[[int], Part]) -> Part:
        """The first of part_of(1) ... part_of(most) that goes wrong, as the last one does."""
        count = bisect_left(range(most), True, 1, key=lambda count: self._is_wrong(part_of(count)))
        return part_of(count)

    def _ancestors_only(self, part: Part) -> Part:
        """Without the nodes that the wrong tensor does not depend on, if it stays wrong."""
        fault = self.faults[part]
        assert fault is not None
        wanted, kept = {fault.name}, []
        for node in (self.model.nodes[position] for position in reversed(part)):
            if wanted.intersection(node.outputs):
                wanted.update(node.reads)
                kept.append(node.position)
        ancestors = tuple(reversed(kept))
        return ancestors if ancestors and self._is_wrong(ancestors) else part


def _with_tail(head: Part, rest: Part) -> Callable[[int], Part]:
    return lambda count: head + rest[-count:]


def _varying_tensors(model: Model, inputs: Iterable[str]) -> set[str]:
    """Those that depend on the inputs' values, and not just on their shapes."""
    varying = set(inputs)
    for node in model.nodes:
        if node.op not in ("Shape", "Size") and varying.intersection(node.reads):
            varying.update(node.outputs)
    return varying

"""Finding the smallest subgraph that a backend fails on with nothing inside it exposed.

Each subgraph is fed the trace's values, and short ones are tried first. One that fails in another
way than the model did shows nothing, so a slightly longer one is tried in its place.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher

from tracediff.backends.backend import Backend
from tracediff.backends.failure import BackendFailure
from tracediff.backends.flat import FlatGraph
from tracediff.backends.follows import follows_model
from tracediff.backends.outputs import Outputs
from tracediff.backends.subgraph import CannotCut, Cutter, Subgraph, ancestors
from tracediff.core.errors import TracediffError
from tracediff.core.graph import Node
from tracediff.core.report import BackendFault, Report, TensorResult
from tracediff.trace.reader import Trace
from tracediff.verdict.options import Options
from tracediff.workflows.live.closeness import are_the_same
from tracediff.workflows.live.judge import LiveJudge, describe_wrong

# Some of the nodes that are searched, as their sorted indices.
Part = tuple[int, ...]
# How a run went wrong: a report with status 1, or a failure.
Symptom = Report | BackendFailure

# The search gives up shrinking after this many runs for each doubling of the graph.
_RUNS_PER_DOUBLING = 12
# Or after this much of tracediff's own processor time: a long subgraph is replayed many times.
_MOST_JUDGING_SECONDS = 300
# Each part is at most this many times as long as the last one that was right.
_GROWTH = 4
# How many longer parts are tried in the place of one that shows nothing.
_MOST_SKIPPED = 3
# Two messages that are this similar report one failure, with other numbers or temporary paths.
_ALIKE = 0.6


@dataclass(frozen=True)
class Bisection:
    node_count: int
    runs: int
    # None if the untouched model is right.
    symptom: Symptom | None = None
    # None if no subgraph goes wrong, not even all the nodes when they are run again.
    subgraph: Subgraph | None = None
    # Whether the subgraph is right once its inner tensors are exposed.
    vanishes: bool = False
    # False if the search ran out of runs or time.
    smallest: bool = True
    # The parts that could not be cut out or run, and so showed nothing.
    unjudged: int = 0

    @property
    def cause(self) -> TensorResult | None:
        return next(iter(self.symptom.causes), None) if isinstance(self.symptom, Report) else None

    @property
    def fault(self) -> BackendFault:
        nodes = tuple(self.subgraph.nodes) if self.subgraph else ()
        return fault_of(self.symptom, nodes, "fused" if self.vanishes else "untouched")


def fault_of(symptom: Symptom | None, nodes: tuple[Node, ...], when: str) -> BackendFault:
    if isinstance(symptom, BackendFailure):
        return BackendFault(symptom.kind, when, nodes, symptom.words)
    assert symptom is not None
    error = max((cause.local_error or 0.0 for cause in symptom.causes), default=0.0)
    return BackendFault("wrong", when, nodes, describe_wrong(symptom), error)


def bisect_backend(trace: Trace, backend: Backend, options: Options) -> Bisection:
    """Run the untouched model, and search it if it goes wrong."""
    judge = LiveJudge(backend, trace, options)
    symptom: Symptom
    try:
        symptom = judge.for_outputs()(backend.run(trace.model, trace.inputs))
    except BackendFailure as failure:
        symptom = failure
    if isinstance(symptom, Report) and symptom.exit_status != 1:
        if not symptom.passed:
            raise TracediffError(" ".join(symptom.problems))
        return Bisection(len(trace.model.nodes), 1)
    if not follows_model(backend, trace):
        if isinstance(symptom, BackendFailure):
            raise symptom
        raise TracediffError(
            f"{backend.name} is wrong, but runs no other model, so it cannot be bisected. "
            "Have it load the model that it is handed, which for a command is $TRACEDIFF_MODEL."
        )
    found = search(judge, symptom)
    return replace(found, runs=found.runs + 1)


def search(judge: LiveJudge, symptom: Symptom, left_out: Collection[str] = ()) -> Bisection:
    """Look for the untouched model's `symptom`, without the nodes that make `left_out`.

    Branches and functions are searched from the inside first. If all is well there, the fault is
    in how the backend enters or leaves them.
    """
    flat = FlatGraph(judge.trace)
    runs = 0
    for nodes in [flat.nodes] if flat.is_main_graph else [flat.nodes, judge.trace.model.nodes]:
        kept = [node for node in nodes if not any(name in left_out for name in node.outputs)]
        found = _SubgraphSearch(judge, kept, symptom).run()
        runs += found.runs
        if found.subgraph:
            break
    return replace(found, runs=runs)


class _SubgraphSearch:
    """It only ever narrows down to a part that it has run and seen to go wrong."""

    def __init__(self, judge: LiveJudge, nodes: Sequence[Node], symptom: Symptom) -> None:
        self._judge = judge.for_outputs().with_options(on_failure="continue")
        self._explains = judge.options.explain
        self._nodes, self._symptom = nodes, symptom
        self._cutter = Cutter(judge.trace)
        self._runs = 0
        self._deadline = time.process_time() + _MOST_JUDGING_SECONDS
        self._most_runs = _RUNS_PER_DOUBLING * math.ceil(math.log2(len(nodes) + 2))
        self._symptoms: dict[Part, Symptom | None] = {}
        self._unjudged: set[Part] = set()

    def run(self) -> Bisection:
        outputs = set(self._judge.trace.outputs)
        part = tuple(
            place
            for place, node in enumerate(self._nodes)
            if node.op != "Constant" or outputs.intersection(node.outputs)
        )
        start, part = part, self._wrong_beginning(part) or part
        # Go on even if it shows nothing: all the nodes together may be too large to cut out.
        if part and self._is_wrong(part) is not False:
            while (smaller := self._shrink(part)) != part:
                part = smaller
        found = Bisection(len(self._nodes), self._runs, self._symptom, unjudged=len(self._unjudged))
        if part == start and self._symptoms.get(part) is None:
            return found
        return self._conclude(part, replace(found, smallest=not self._is_spent))

    @property
    def _is_spent(self) -> bool:
        return self._runs >= self._most_runs or time.process_time() > self._deadline

    def _wrong_beginning(self, part: Part) -> Part | None:
        """Some first nodes that go wrong. Finding them spares a replay of the whole model."""
        count = _GROWTH
        while 2 * count <= len(part):
            if self._is_wrong(part[:count]):
                return part[:count]
            count = _GROWTH * (count + 1)  # As `_shortest` goes on, so that it finds these known.
        return None

    def _shrink(self, part: Part) -> Part:
        """Find the last node that is needed, then each needed node from the first onwards."""
        part = self._ancestors_only(part)
        part = self._ancestors_only(self._shortest(len(part), lambda count: part[:count]))
        needed: Part = ()
        rest, last = part[:-1], part[-1:]
        while rest and not (needed and self._is_wrong(needed + last)):
            if self._is_spent:
                return needed + rest + last
            # The nodes of a fusion lie together, so the next one is likely to be needed too.
            if not needed or self._is_wrong(needed + rest[1:] + last):
                found = self._shortest(len(rest) + 1, _with_tail(needed, rest + last))
                rest = found[len(needed) : -1]
            needed, rest = needed + rest[:1], rest[1:]
        return needed + last

    def _conclude(self, part: Part, found: Bisection) -> Bisection:
        """Explain the symptom, and see whether it stays once every tensor is exposed."""
        nodes, symptom = self._pick(part), self._symptoms[part]
        subgraph, judge = self._cutter.cut(nodes), self._judge
        fused, vanishes = Outputs({}), False
        try:
            if isinstance(symptom, Report):
                fused = self._run(subgraph)
                explained = judge.with_options(explain=self._explains)(fused, given=subgraph.given)
                symptom = explained if explained.exit_status == 1 else symptom
            if len(nodes) > 1:
                every = [name for node in nodes for name in node.outputs if name]
                exposed = self._run(self._cutter.cut(nodes, every))
                vanishes = judge(exposed, given=subgraph.given).exit_status != 1
                if vanishes and are_the_same(fused, exposed, subgraph.expected):
                    return replace(found, runs=self._runs, symptom=None)
        except (BackendFailure, CannotCut):
            pass
        return replace(
            found, runs=self._runs, symptom=symptom, subgraph=subgraph, vanishes=vanishes
        )

    def _pick(self, part: Part) -> list[Node]:
        return [self._nodes[place] for place in part]

    def _run(self, subgraph: Subgraph) -> Outputs:
        self._runs += 1
        return self._judge.backend.run(subgraph.model, subgraph.feeds)

    def _is_wrong(self, part: Part) -> bool | None:
        """None if the part shows nothing, since it fails in another way than the model does."""
        if part not in self._symptoms and not self._is_spent:
            self._symptoms[part] = None
            try:
                subgraph = self._cutter.cut(self._pick(part))
                # With the inputs known, the walk replays these nodes and no others.
                report = self._judge(self._run(subgraph), given=subgraph.given)
                self._symptoms[part] = report if report.exit_status == 1 else None
            except (BackendFailure, CannotCut) as error:
                if isinstance(error, BackendFailure) and self._is_sought(error):
                    self._symptoms[part] = error
                else:
                    self._unjudged.add(part)
        return None if part in self._unjudged else self._symptoms.get(part) is not None

    def _is_sought(self, failure: BackendFailure) -> bool:
        sought = self._symptom
        if not isinstance(sought, BackendFailure) or sought.kind != failure.kind:
            return False
        likeness = SequenceMatcher(None, sought.words, failure.words, autojunk=False).ratio()
        return failure.kind != "refused" or likeness >= _ALIKE

    def _shortest(self, most: int, part_of: Callable[[int], Part]) -> Part:
        """The first of part_of(1) ... part_of(most) that goes wrong, as the last one does."""
        low, high, best = 1, most, most
        while low < high:
            # Short parts first: they cost little, and a fusion that is wrong soon recurs.
            middle = min((low + high) // 2, _GROWTH * low)
            counts = range(middle, min(middle + 1 + _MOST_SKIPPED, high))
            count = next((n for n in counts if self._is_wrong(part_of(n)) is not None), None)
            if count and not self._is_wrong(part_of(count)):
                low = count + 1
            else:
                high, best = middle, count or best
        return part_of(best)

    def _ancestors_only(self, part: Part) -> Part:
        """Without the nodes that the wrong tensor does not depend on, if it stays wrong."""
        symptom, nodes = self._symptoms.get(part), self._pick(part)
        causes = symptom.causes if isinstance(symptom, Report) else []
        names = [causes[0].name] if causes else nodes[-1].outputs
        kept = {node.outputs for node in ancestors(nodes, names)}
        fewer = tuple(place for place in part if self._nodes[place].outputs in kept)
        return fewer if fewer and self._is_wrong(fewer) else part


def _with_tail(head: Part, rest: Part) -> Callable[[int], Part]:
    return lambda count: head + rest[-count:]

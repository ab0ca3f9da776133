"""`probe`: every operator alone and in groups, on the inputs that break backends.

1. Nodes as they are found: each distinct node of the models on its recorded values, so that one
   missing operator hides nothing. With no model, onnx's own node cases and a few of ours.
2. Variations of the nodes that ran rightly, made small: one change at a time, then several.
3. Groups of connected nodes, which an optimiser may fuse: untouched, then with one thing changed.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tracediff.backends.backend import Backend
from tracediff.core.errors import TracediffError
from tracediff.core.probe_report import ProbeReport
from tracediff.models.model import Model
from tracediff.models.places.locate import locate_model
from tracediff.probing.case import ProbeCase
from tracediff.probing.folders import CaseFolders
from tracediff.probing.from_models import plan_for_models
from tracediff.probing.groups import near_misses
from tracediff.probing.plan import Plan
from tracediff.probing.standard import standard_plan
from tracediff.probing.validity import SolvedCase
from tracediff.probing.variations import (
    USUAL_CASES,
    at_full_size,
    in_every_style,
    other_forms,
    variations,
)
from tracediff.reference.recording import Progress
from tracediff.verdict.options import Options
from tracediff.workflows.actual import Actual
from tracediff.workflows.probe.tally import Tally
from tracediff.workflows.probe.trials import Trials
from tracediff.workflows.recording.inputs import Inputs
from tracediff.workflows.recording.schedule import Schedule

_MOST_CASES = 100_000
# Of a model's distinct nodes of one operator, this many get every style of values.
_MOST_RESTYLED = 6
# The length of the progress bar.
_STEPS = 1000


@dataclass(frozen=True)
class ProbeRequest:
    # Each in any form that `record` takes. With none, the standard operators.
    models: Sequence[Any] = ()
    op_types: Sequence[str] = ()
    # About how many variations each operator gets.
    cases: int | None = None
    inputs: Inputs = field(default_factory=Inputs)
    output: Path | None = None
    force: bool = False

    def __post_init__(self) -> None:
        if self.cases is not None and not 0 <= self.cases <= _MOST_CASES:
            raise TracediffError(f"--cases is {self.cases}. Give 0 to {_MOST_CASES:,}.")
        if not self.models and replace(
            self.inputs, request=replace(self.inputs.request, seed=None)
        ):
            raise TracediffError(
                "inputs, shapes and fills are for a model. Name one, or drop them."
            )
        if self.inputs.steps or self.inputs.carry:
            raise TracediffError("probe takes the nodes of one run. Leave out --steps and --carry.")

    @property
    def seed(self) -> int:
        return self.inputs.request.seed or 0

    def is_wanted(self, op: str) -> bool:
        if not self.op_types:  # onnx's other domains are for training and for classical learning.
            return bool(self.models) or "." not in op
        return op in self.op_types or op.rpartition(".")[2] in self.op_types


def run_probe(
    request: ProbeRequest, actual: Actual, options: Options, progress: Progress | None = None
) -> ProbeReport:
    """With no backend, it writes the cases as a test suite."""
    backend = actual.backend()
    with backend or nullcontext(), np.errstate(all="ignore"):
        return _probe(request, backend, options, progress)


def _probe(
    request: ProbeRequest, backend: Backend | None, options: Options, progress: Progress | None
) -> ProbeReport:
    if backend is None and request.output is None:
        raise TracediffError(
            "probe needs a backend. Give --runtime or --exec, or -o DIR to write the cases."
        )
    if backend is None and options.baseline:
        raise TracediffError("a baseline holds a backend's faults. Give --runtime or --exec.")
    folders = CaseFolders(request.output, request.force) if request.output else None
    # A first run shows a wrong name or setting at once, and teaches how long to wait for a hang.
    runs_a_relu = backend is None or backend.relu_answer.is_right
    plan, names = _plan(request)
    report = ProbeReport(
        backend.name if backend else None, names, notes=plan.notes, problems=plan.problems
    )
    cases = _Cases(plan, request, progress or (lambda done, total: None))
    if backend is None:
        assert folders
        for solved in cases.all():
            folders.write(solved)
        report.written = folders.count
        return report
    trials = Trials(backend, options)
    tally = Tally(report, plan, trials)
    _run(cases, trials, tally)
    if not runs_a_relu and tally.has_no_right_case:
        said = f": {tally.first_words.rstrip('.')}" if tally.first_words else ""
        raise TracediffError(
            f"{backend.name} ran none of the cases rightly, nor a single Relu{said}. "
            "Check that it runs the model that it is given."
        )
    for proven in tally.conclude(options.baseline, lambda items: cases.counted(items, 0.8, 1)):
        if folders and not (proven.finding.status == "refused" and len(proven.finding.ops) == 1):
            proven.finding.repro = folders.write(proven.solved).as_posix()
    return report


def _run(cases: _Cases, trials: Trials, tally: Tally) -> None:
    """Vary only the cases that passed: variations of the others would fail the same way."""
    plan = cases.plan
    tally.add(trials.of(cases.found()), keep=False)
    starts: dict[str, list[ProbeCase]] = defaultdict(list)
    ran: dict[str, list[ProbeCase]] = defaultdict(list)

    def try_as_starts(candidates: Iterable[SolvedCase]) -> None:
        for trial in tally.add(trials.of(candidates)):
            case = trial.solved.case
            if trial.has_run:
                (starts if trial.status == "right" else ran)[case.ops[0]].append(case)

    try_as_starts(solved for operator in plan.operators.values() for solved in operator.starts)
    never_ran = (o for op, o in plan.operators.items() if op not in starts and op not in ran)
    first = (start.case for operator in never_ran for start in operator.starts[:2])
    try_as_starts(solved for case in first for solved in other_forms(case, cases.seed))
    order = {s.case: n for o in plan.operators.values() for n, s in enumerate(o.starts)}
    chosen = {
        op: sorted(starts.get(op) or ran[op], key=lambda c: (order.get(c, -1), c.origin, c.changes))
        for op in plan.operators
    }
    tally.add(trials.of(cases.varied(chosen)), keep=False)
    runnable = (s for s, _ in plan.groups if not any(map(tally.is_missing, s.case.ops)))
    sound = {t.solved for t in tally.add(trials.of(runnable)) if t.status in ("right", "shortcut")}
    tally.add(trials.of(cases.near_misses(sound)), keep=False)


class _Cases:
    """The cases of each stage, made as they are asked for."""

    def __init__(self, plan: Plan, request: ProbeRequest, progress: Progress) -> None:
        self.plan, self.seed = plan, request.seed
        self._count = USUAL_CASES if request.cases is None else request.cases
        self._progress = progress
        if not self._count:
            plan.groups.clear()
            for operator in plan.operators.values():
                del operator.starts[: None if operator.found else 0]

    def all(self) -> Iterator[SolvedCase]:
        operators = self.plan.operators
        yield from self.found()
        yield from (start for operator in operators.values() for start in operator.starts)
        yield from self.varied({op: [s.case for s in o.starts] for op, o in operators.items()})
        yield from (group for group, _ in self.plan.groups)
        yield from self.near_misses({group for group, _ in self.plan.groups})

    def found(self) -> Iterator[SolvedCase]:
        for operator in self.counted(list(self.plan.operators.values()), 0, 0.1):
            yield from operator.found

    def varied(self, starts: dict[str, list[ProbeCase]]) -> Iterator[SolvedCase]:
        for op in self.counted(list(starts), 0.1, 0.6) if self._count else ():
            if self.plan.models and starts[op]:
                for start in starts[op][:_MOST_RESTYLED]:
                    yield from in_every_style(start, self.seed)
                yield from at_full_size([s.case for s in self.plan.operators[op].found], self.seed)
            yield from variations(starts[op], self._count, self.seed)

    def near_misses(self, sound: set[SolvedCase]) -> Iterator[SolvedCase]:
        for group, share in self.counted(self.plan.groups, 0.6, 0.8):
            if group in sound:
                yield from near_misses(group, round(share * self._count), self.seed)

    def counted(self, items: Sequence[Any], start: float, end: float) -> Iterator[Any]:
        """The items, while the progress goes from `start` to `end`."""
        for done, item in enumerate(items):
            self._progress(int(_STEPS * (start + (end - start) * done / len(items))), _STEPS)
            yield item


def _plan(request: ProbeRequest) -> tuple[Plan, list[str]]:
    names: list[str] = []
    notes: list[str] = []
    present: set[str] = set()

    def runs() -> Iterator[tuple[Model, Any]]:
        located = [locate_model(spec, request.inputs.data_set) for spec in request.models]
        repeated = Counter(one.model.name for one in located)
        for number, one in enumerate(located, 1):
            if repeated[one.model.name] > 1:
                one.model.name = str(one.model.path or f"{one.model.name} {number}")
            names.append(one.model.name)
            present.update(node.op for node in one.model.nodes)
            schedule = Schedule(one, request.inputs)
            if schedule.count > 1:
                notes.append(f"{one.model.name} ran on the first set of inputs alone.")
            yield one.model, schedule.first

    if request.models:
        plan = plan_for_models(runs(), request.is_wanted, request.seed)
    else:
        present.update(schema.name for schema in onnx.defs.get_all_schemas())
        _refuse_unknown(request.op_types, present, "onnx has")
        plan = standard_plan(request.is_wanted, request.seed)
    plan.operators = {op: o for op, o in sorted(plan.operators.items()) if o.found or o.starts}
    probed = {name for op in plan.operators for name in (op, op.rpartition(".")[2])}
    _refuse_unknown(request.op_types, probed | present, "the models have")
    if lacking := [op for op in request.op_types if op not in probed]:
        raise TracediffError(f"there is no case for {lacking[0]}. Name a model that has one.")
    if not plan.operators:
        raise TracediffError("the model has no nodes to probe. Name another.")
    plan.notes += notes
    return plan, names


def _refuse_unknown(ops: Sequence[str], known: set[str], holder: str) -> None:
    for op in ops:
        if op not in known and op.rpartition(".")[2] not in known:
            close = get_close_matches(op.capitalize(), known, 1) or get_close_matches(op, known, 1)
            advice = f"Did you mean {close[0]}?" if close else "Check --op-type."
            raise TracediffError(f"{holder} no operator {op!r}. {advice}")

"""Running a probe's cases on a backend, many to a model, and judging each by itself."""

from __future__ import annotations

import copy
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from onnx import helper

from tracediff.backends.backend import Backend
from tracediff.backends.failure import BackendFailure
from tracediff.backends.outputs import Outputs
from tracediff.core.report import Report, ShortcutFinding, TensorResult
from tracediff.models.model import Model
from tracediff.probing.batches import CaseBatcher
from tracediff.probing.case import ProbeCase, side_by_side
from tracediff.probing.validity import SolvedCase, solve
from tracediff.probing.versions import USUAL_OPSET
from tracediff.verdict.options import Options
from tracediff.verdict.rules import rule_for
from tracediff.workflows.live.judge import LiveJudge

NOT_RUN = ("refused", "crashed", "hung")
# An operator gets no more cases once it has hung, or crashed, this often.
_MOST_FAILURES = {"hung": 3, "crashed": 24}
# A batch that does not run is split into this many.
_PARTS = 4
# Sizes, positions and the names of tensors and nodes, which differ between like failures.
_PARTICULARS = re.compile(r"""\w*\d\w*|"[^"]*"|'[^']*'|\[[^\]]*\]|[^\w\s]""")


@dataclass(frozen=True, eq=False)
class Trial:
    """What became of one case."""

    solved: SolvedCase
    # One of STATUSES, "shortcut" or "unchecked".
    status: str
    # The backend's last words, or why the case is wrong or unchecked where no cause says so.
    words: str = ""
    cause: TensorResult | None = None
    shortcuts: Sequence[ShortcutFinding] = ()
    # For a wrong case, all that were in its model.
    batch: Sequence[SolvedCase] = field(default=(), repr=False)

    # Whether the backend ran it, but left an output out. It may, as for a type that it cannot
    # hand over, so the report counts this "refused" case as unchecked.
    is_withheld: bool = False

    @property
    def has_run(self) -> bool:
        return self.status not in NOT_RUN

    @property
    def symptom(self) -> tuple[str, str]:
        """Equal for two cases that fail in the same way."""
        if self.cause is None or self.cause.mismatch is None:
            return self.status, " ".join(dict.fromkeys(_PARTICULARS.sub(" ", self.words).split()))
        return self.status, "shape or type" if self.cause.mismatch.form else "values"


class Trials:
    def __init__(self, backend: Backend, options: Options) -> None:
        self._backend = backend
        self._options = replace(options, baseline=None, on_failure="continue", explain=False)
        self._batcher = CaseBatcher()
        self._failures: Counter[tuple[tuple[str, ...], str]] = Counter()
        self._proven_shortcuts: set[Hashable] = set()
        # The operators and groups that were cut short, and why.
        self.abandoned: dict[tuple[str, ...], str] = {}
        # Batches that crashed or hung, although each of their cases runs.
        self.failed_together: list[Sequence[SolvedCase]] = []

    def of(self, cases: Iterable[SolvedCase]) -> Iterator[Trial]:
        """Run the cases in batches. Their trials come in no fixed order."""
        wanted = (solved for solved in cases if solved.case.ops not in self.abandoned)
        for batch in self._batcher.batches(wanted):
            for trial in self._split_on_failure(batch):
                ops, status = trial.solved.case.ops, trial.status
                self._batcher.learn(trial.solved.case, status)
                self._failures[ops, status] += 1
                if self._failures[ops, status] == _MOST_FAILURES.get(status):
                    self.abandoned[ops] = status
                yield trial

    def alone(self, solved: SolvedCase, explain: bool = False) -> Trial:
        return self.together([solved], explain)[0]

    def together(self, batch: Sequence[SolvedCase], explain: bool = False) -> list[Trial]:
        """All in one model. If that does not run, each has its failure."""
        joined, names = side_by_side([solved.case for solved in batch])
        results = {
            own[name]: solved.trace[name]
            for solved, own in zip(batch, names, strict=True)
            for name in solved.case.outputs
        }
        # Variations share arrays, and a backend may write to its inputs.
        feeds = {name: copy.copy(value) for name, value in joined.feeds.items()}
        try:
            outputs = self._backend.run(Model.from_proto(joined.proto(results)), feeds)
        except BackendFailure as failure:
            return [Trial(solved, failure.kind, failure.words) for solved in batch]
        trials = []
        for solved, own in zip(batch, names, strict=True):
            wanted = {name: own[name] for name in solved.case.outputs if own[name] in outputs}
            given = Outputs({name: outputs.stored[there] for name, there in wanted.items()})
            trial = self._judged(solved, given, explain)
            trials.append(replace(trial, batch=batch) if trial.status == "wrong" else trial)
        return trials

    def _split_on_failure(self, batch: Sequence[SolvedCase]) -> list[Trial]:
        trials = self.together(batch)
        if len(batch) == 1:
            return trials
        if any(trial.has_run for trial in trials):
            # A backend may withhold all outputs for the sake of one.
            return [trial if trial.has_run else self.alone(trial.solved) for trial in trials]
        is_refusal = trials[0].status == "refused"
        # Splitting in stages meets the failure again at each stage. A hang or a crash costs as
        # much as many runs, so its batch mostly goes straight to single cases.
        is_cheap = is_refusal or (trials[0].status == "crashed" and len(batch) > _PARTS**2)
        step = -(-len(batch) // _PARTS) if is_cheap else 1
        parts = (batch[start : start + step] for start in range(0, len(batch), step))
        trials = [trial for part in parts for trial in self._split_on_failure(part)]
        if not is_refusal and all(trial.has_run for trial in trials):
            self.failed_together.append(batch)
        return trials

    def _judged(self, solved: SolvedCase, outputs: Outputs, explain: bool) -> Trial:
        trace = solved.trace
        if all(_is_identical(outputs.stored.get(name), trace[name]) for name in trace.outputs):
            return Trial(solved, "right")
        if any(_is_for_a_sequence(outputs.stored.get(name), trace[name]) for name in trace.outputs):
            return Trial(solved, "refused", "it hands over one tensor in place of a sequence")
        judge = LiveJudge(self._backend, trace, replace(self._options, explain=explain))
        report = judge(outputs)
        kind = solved.case.ops, repr([n.attributes for n in trace.nodes]), tuple(report.accept)
        if report.shortcuts and not explain and kind not in self._proven_shortcuts:
            # Only the search for an explanation tells a shortcut from a slip of the same size.
            report = judge.with_options(explain=True)(outputs)
            self._proven_shortcuts.update([kind] if report.shortcuts else [])
        has_product = any(rule_for(node).is_product for node in trace.nodes)
        if "--precision" in report.accept and not has_product and self._is_full_precision:
            return _as_wrong(solved, report)
        if report.shortcuts and report.causes[0].info.dtype == "float64":
            return _as_wrong(solved, report)  # The shortcuts are those of float32 kernels.
        return _trial(solved, report, outputs)

    @cached_property
    def _is_full_precision(self) -> bool:
        """Whether a plain Mul is right. If so, lower precision is a shortcut only in products."""
        x, z = np.random.default_rng(0).standard_normal((2, 8, 8), np.float32)
        node, opsets = helper.make_node("Mul", ["x", "z"], ["y"]), {"": USUAL_OPSET}
        control = solve(
            ProbeCase((node,), opsets, {"x": x, "z": z}, frozenset(), ("y",), "a control")
        )
        assert control
        try:
            outputs = self._backend.run(Model.from_proto(control.proto()), control.case.feeds)
        except BackendFailure:
            return False
        return LiveJudge(self._backend, control.trace, self._options)(outputs).passed


def _as_wrong(solved: SolvedCase, report: Report) -> Trial:
    cause = replace(report.causes[0], shortcut=None)
    if not cause.is_reproduced:  # It has the shortcut's description.
        cause.explanation = f"it loses digits, and is {cause.local_error:.1g} off in relative L2"
    return Trial(solved, "wrong", cause=cause)


def _is_for_a_sequence(actual: object, expected: object) -> bool:
    """Whether a tensor stands where a sequence belongs, as from a binding that has none."""
    return isinstance(actual, np.ndarray) and isinstance(expected, list)


def _is_identical(actual: object, expected: object) -> bool:
    if not isinstance(actual, np.ndarray) or not isinstance(expected, np.ndarray):
        return False
    is_alike = (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    return is_alike and actual.dtype != object and actual.tobytes() == expected.tobytes()


def _trial(solved: SolvedCase, report: Report, outputs: Outputs) -> Trial:
    causes = [cause for cause in report.causes if not cause.shortcut]
    if causes or report.failures:
        return Trial(solved, "wrong", " ".join(report.failures), next(iter(causes), None))
    if report.shortcuts:
        return Trial(solved, "shortcut", shortcuts=report.shortcuts)
    if any(name not in outputs for name in solved.case.outputs):
        return Trial(solved, "refused", "it did not hand over every output.", is_withheld=True)
    # Of a random operator, all has been checked that can be: the shape, the type and the range.
    is_random = len(solved.case.nodes) == 1 and not report.uncompared_outputs
    if report.problems and not is_random:
        return Trial(solved, "unchecked", report.problems[0])
    return Trial(solved, "right")

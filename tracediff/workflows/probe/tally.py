"""Counting a probe's trials, and turning them into its report."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tracediff.core.probe_report import (
    FAULTS,
    OperatorResult,
    ProbeFinding,
    ProbeReport,
    RefusedCases,
)
from tracediff.core.report import ShortcutFinding
from tracediff.probing.plan import Plan
from tracediff.probing.shrinking import traits
from tracediff.verdict.baseline import Baseline, KnownCause
from tracediff.workflows.probe.findings import Investigator, Proven, refusal_finding
from tracediff.workflows.probe.trials import NOT_RUN, Trial, Trials

_MOST_EXAMPLES = 6
_ORDER = (*FAULTS, "refused")


class Tally:
    def __init__(self, report: ProbeReport, plan: Plan, trials: Trials) -> None:
        self._report, self._plan, self._trials = report, plan, trials
        self._investigator = Investigator(trials)
        self._results = {op: OperatorResult(op) for op in plan.operators}
        self._failed: dict[str, list[Trial]] = defaultdict(list)
        self._failed_groups: list[Trial] = []
        self._shortcuts: dict[tuple[str, ...], ShortcutFinding] = {}
        self._unchecked: dict[str, str] = {}
        # Controls, and the nodes of groups, that have been added as cases.
        self._added: set[Trial] = set()
        # How many cases failed on a tensor that even an Identity gets wrong.
        self._lost = 0
        self.first_words = ""

    def add(self, trials: Iterable[Trial], keep: bool = True) -> list[Trial]:
        """Gives the trials back, if told to `keep` them."""
        kept = []
        for trial in trials:
            self._count(trial)
            kept += [trial] * keep
        return kept

    @property
    def has_no_right_case(self) -> bool:
        """False for a probe of a single operator with wrong cases, which may just be faulty."""
        total = sum((result.counts for result in self._results.values()), Counter[str]())
        is_one_wrong = len(self._results) == 1 and total["wrong"]
        return not (total["right"] or total["shortcut"] or is_one_wrong)

    def is_missing(self, op: str) -> bool:
        """Whether the operator has been probed, and has never run."""
        counts = self._results[op].counts if op in self._results else None
        return counts is not None and counts.total() == sum(map(counts.__getitem__, NOT_RUN))

    def conclude(
        self, baseline: Baseline | None, counted: Callable[[Sequence[Any]], Iterator[Any]]
    ) -> list[Proven]:
        """Fill in the report. `counted` shows the progress."""
        report, investigator = self._report, self._investigator
        patterns = investigator.of_groups(self._failed_groups)
        proven = [one for op in counted(sorted(self._failed)) for one in self._findings_of(op)]
        unrepeated = sum(not investigator.of_batch(b) for b in self._trials.failed_together[:3])
        patterns += investigator.in_company
        for one in (*proven, *patterns):
            one.finding.cases = max(len(one.trials), 1)
        report.operators = [self._results[op] for op in sorted(self._results)]
        report.patterns = sorted((one.finding for one in patterns), key=_severity)
        report.shortcuts = sorted(self._shortcuts.values(), key=lambda one: one.largest_error)
        self._add_remarks(unrepeated)
        if baseline:
            self._apply(baseline)
        return proven + patterns

    def _count(self, trial: Trial) -> None:
        case, status = trial.solved.case, "unchecked" if trial.is_withheld else trial.status
        self.first_words = self.first_words or trial.words
        is_group = len(case.nodes) > 1
        if status in FAULTS and (control := self._investigator.failing_identity(trial)):
            self._add_once(control)
            self._lost += 1
            status = "unchecked"
        elif is_group and status in _ORDER and (node := self._investigator.failing_node(trial)):
            if node.status != "refused" and node.solved.case.ops[0] in self._plan.operators:
                self._add_once(node)
            status = "refused" if node.status == "refused" else "unchecked"
        elif status in _ORDER:
            (self._failed_groups if is_group else self._failed[case.ops[0]]).append(trial)
        elif status == "unchecked" and case in self._plan.models:
            self._report.problems.append(f"{case.origin} could not be judged: {trial.words}")
        elif status == "unchecked" and not is_group:
            self._unchecked.setdefault(case.ops[0], trial.words)
        for shortcut in trial.shortcuts:
            self._add_shortcut(shortcut, "+".join(case.ops))
        self._counts_of(trial)[status] += 1

    def _counts_of(self, trial: Trial) -> Counter[str]:
        op, *others = trial.solved.case.ops
        if others:
            return self._report.pattern_counts
        return self._results.setdefault(op, OperatorResult(op)).counts

    def _add_once(self, trial: Trial) -> None:
        if trial not in self._added:
            self._added.add(trial)
            self._count(trial)

    def _add_shortcut(self, found: ShortcutFinding, where: str) -> None:
        blank = ShortcutFinding(found.name, found.description, found.accept)
        shortcut = self._shortcuts.setdefault(found.accept, blank)
        shortcut.tensors += [where] * (where not in shortcut.tensors)
        shortcut.largest_error = max(shortcut.largest_error, found.largest_error)

    def _findings_of(self, op: str) -> list[Proven]:
        result, failed, models = self._results[op], self._failed[op], self._plan.models
        refused = [trial for trial in failed if trial.status == "refused"]
        result.refusals = _refusals(refused)
        proven = self._investigator.of_operator([t for t in failed if t.status != "refused"])
        # A refused variation is no finding. A refused node of a model is, and so is an operator.
        needed = [trial for trial in refused if trial.solved.case in models]
        if needed := needed or (refused if self.is_missing(op) else []):
            proven.append(refusal_finding(needed[0]))
            proven[-1].trials = needed
        for one in proven:
            cases = (trial.solved.case for trial in one.trials)
            one.finding.models = sorted({name for case in cases for name in models.get(case, ())})
        proven.sort(key=lambda one: _severity(one.finding))
        result.findings = [one.finding for one in proven]
        stuck = (finding for finding in result.findings if finding.status != "wrong")
        result.blocks = sorted({name for finding in stuck for name in finding.models})
        return proven

    def _add_remarks(self, unrepeated_batches: int) -> None:
        report, investigator = self._report, self._investigator
        alone = [trial for one in investigator.in_company for trial in one.trials]
        for trials, status in (alone, "right"), (investigator.unrepeated, "unchecked"):
            for trial in trials:
                self._counts_of(trial).update({trial.status: -1, status: 1})
        if investigator.unrepeated or unrepeated_batches:
            ops = sorted({"+".join(trial.solved.case.ops) for trial in investigator.unrepeated})
            report.problems.append(
                f"the backend failed on cases of {', '.join(ops) or 'several operators'}, but not "
                "when they were run again. Look for memory that is uninitialised or overwritten."
            )
        if self._lost:
            report.notes.append(
                f"{self._lost:,} failed cases count as unchecked: Identity fails on their tensors "
                "too, so the fault is not their operator's."
            )
        for group, status in self._trials.abandoned.items():
            report.notes.append(f"{'+'.join(group)} {status} so often that it got no more cases.")
        for result in report.operators:
            if result.status == "unchecked":
                why = self._unchecked.get(
                    result.op, "the backend fails on its tensors even in an Identity."
                )
                report.problems.append(f"no case of {result.op} could be judged: {why}")

    def _apply(self, baseline: Baseline) -> None:
        report = self._report
        for finding in report.findings:
            finding.is_known, finding.growth = baseline.admits(self._entry(finding))
        for shortcut in list(report.shortcuts):
            why = shortcut.description
            answers = [
                baseline.admits(KnownCause(f"{op}: {shortcut.name}", op, why=why))
                for op in shortcut.tensors
            ]
            if all(is_known for is_known, _ in answers):
                report.shortcuts.remove(shortcut)
                report.notes.append(f"The baseline knows the shortcut: {shortcut.description}.")
        listed = list(baseline.causes.values())
        probed = {c.name for c in listed if set(c.op.split("+")) <= self._plan.operators.keys()}
        report.gone = [cause.name for cause in baseline.gone(probed)]
        if baseline.is_updated:
            baseline.write(cause.name for cause in listed if cause.name not in probed)

    def _entry(self, finding: ProbeFinding) -> KnownCause:
        op = "+".join(finding.ops)
        name = ", ".join([f"{op}: {finding.status}", *finding.needs])
        is_counted = op in self._results and finding.status != "refused"
        share = finding.cases / self._results[op].cases if is_counted else 1.0
        return KnownCause(name, op, 0.0, share, why=finding.explanation)


def _severity(finding: ProbeFinding) -> tuple[int, bool, int]:
    """Within a status, first what a model meets as it is, and then what needs least."""
    return _ORDER.index(finding.status), not finding.models, len(finding.needs)


def _refusals(refused: Sequence[Trial]) -> list[RefusedCases]:
    alike: dict[tuple[str, str], list[Trial]] = defaultdict(list)
    for trial in refused:
        alike[trial.symptom].append(trial)
    return [
        RefusedCases(trials[0].words, len(trials), _examples(trials)) for trials in alike.values()
    ]


def _examples(trials: Sequence[Trial]) -> list[str]:
    """What sets the simplest cases apart. One with all the changes of another is left out."""
    described = (frozenset(t.solved.case.changes) or traits(t.solved) for t in trials)
    kept: list[frozenset[str]] = []
    for found in sorted(dict.fromkeys(described), key=len):
        if not any(plainer and plainer <= found for plainer in kept):
            kept.append(found)
    return [" + ".join(sorted(found)) or "plain cases" for found in kept[:_MOST_EXAMPLES]]

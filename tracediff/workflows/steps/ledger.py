"""One report over several runs, in which each tensor stands once, with its worst verdict."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tracediff.core.errors import TracediffError
from tracediff.core.report import (
    BackendFault,
    Report,
    ShortcutFinding,
    StepSummary,
    TensorResult,
    Verdict,
)
from tracediff.trace.reader import Trace
from tracediff.verdict.baseline import KnownCause
from tracediff.verdict.options import Options, Selection
from tracediff.workflows.steps.handover import Handover
from tracediff.workflows.steps.known import StepBaseline
from tracediff.workflows.steps.pooled import PooledMeasures, distance_of

_SEVERITY = [Verdict.MATCH, Verdict.INHERITED, Verdict.MISSING, Verdict.UNCHECKED, Verdict.CAUSE]
# Words by which two sentences are recognised that another step may make untrue.
_UNTAKEN = "was not taken on these inputs"
_NO_CAUSE = "no cause was found"
_FIGURE = re.compile(r"\d[\d,.]*(e[-+]?\d+)?")


class Ledger:
    """Takes each step's report as it comes, and keeps no more of it than the whole needs.

    `only` is the one step to judge, if the user has chosen one. `options` are those under which
    each step must be judged.
    """

    def __init__(self, trace: Trace, options: Options, only: int | None) -> None:
        self._trace, self.only = trace, only
        # What the report calls the backend, where that is not what each step's report does.
        self.actual = ""
        self._baseline = StepBaseline.over(options.baseline) if options.baseline else None
        self.options = replace(options, baseline=self._baseline)
        # Sentences on the whole run, and the one on the step in which the backend took another
        # token.
        self.notes: list[str] = []
        self.problems: list[str] = []
        self.divergence_note: str | None = None
        self._steps: list[StepSummary] = []
        self.extend_to(trace.run_count)
        self._is_stopped = False
        self._report = Report(trace.name, trace.label, "")
        self._tensors: dict[str, TensorResult] = {}
        self._latest: dict[str, TensorResult] = {}
        self._measures = PooledMeasures()
        self._shortcuts: dict[object, ShortcutFinding] = {}
        self._faults: dict[object, BackendFault] = {}
        # By "notes", "problems" or "failures", then by their words without the figures: the
        # sentences of the first step that has them, and all such steps.
        self._sentences: dict[str, dict[str, tuple[list[str], list[int]]]] = {}

    def extend_to(self, count: int) -> None:
        names = self._trace.header.run_names
        for number in range(len(self._steps), count):
            outcome = "not reached" if self.wants(number) else "not selected"
            self._steps.append(StepSummary(number, "".join(names[number : number + 1]), outcome))

    def wants(self, number: int) -> bool:
        return self.only in (None, number)

    def numbers(self, from_start: bool = False) -> Iterator[int]:
        """The steps to judge, until the comparison stops. `from_start` adds those before `only`."""
        if self.only is not None and not 0 <= self.only < len(self._steps):
            raise TracediffError(
                f"there is no step {self.only}. Give --step 0 to {len(self._steps) - 1}."
            )
        end = len(self._steps) if self.only is None else self.only + 1
        for number in range(0 if from_start else self.only or 0, end):
            if not self._is_stopped:
                yield number

    @contextmanager
    def tentatively(self) -> Iterator[None]:
        """Within the block, a judgement is not explained and leaves no mark on the baseline."""
        options = self.options
        self.options = replace(
            options, baseline=None, explain=False, on_cause=None, on_failure="continue"
        )
        try:
            yield
        finally:
            self.options = options

    def options_for(self, run: Trace) -> Options:
        """The options for one run.

        A selection may lie wholly in a branch that only other steps take. This run's outputs are
        then selected instead.
        """
        selection = self.options.selection

        def has_any(trace: Trace) -> bool:
            return any(selection.admits(name, node) for name, node in trace.producers.items())

        others = map(self._trace.run, range(self._trace.run_count))
        if not selection or has_any(run) or not any(map(has_any, others)):
            return self.options
        return replace(self.options, selection=Selection(only=tuple(run.outputs)))

    def known_so_far(self) -> dict[tuple[str, str], KnownCause]:
        return dict(self._baseline.seen) if self._baseline else {}

    def forget_all_but(self, known: dict[tuple[str, str], KnownCause]) -> None:
        """Take back the causes of a judgement that rested on a wrong guess."""
        if self._baseline:
            self._baseline.seen.clear()
            self._baseline.seen.update(known)

    def has_wrong_state(self, number: int) -> bool:
        """Whether a step may have left a state that is off by more than rounding."""
        step = self._steps[number]
        has_fault = any(not self._tensors[name].shortcut for name in step.causes)
        return has_fault or step.outcome == "incomplete"

    def add(self, number: int, report: Report) -> None:
        whole, step = self._report, self._steps[number]
        if not whole.node_count:
            self._report = whole = replace(
                report, unpaired=[], gone=[], uncompared_outputs=[], not_reached=0
            )
        has_failed = step.outcome == "failed" or report.exit_status == 1
        is_incomplete = step.outcome == "incomplete" or bool(report.problems)
        step.outcome = "failed" if has_failed else "incomplete" if is_incomplete else "passed"
        step.counts = report.counts
        step.drift = max(map(distance_of, report.drift), default=None)
        self._add_shortcuts(report)
        self._add_tensors(number, report.tensors)
        self._measures.add(number, report)
        for fault in report.backend_faults:
            key = fault.kind, fault.when, tuple(node.outputs for node in fault.nodes)
            if key not in self._faults or self._faults[key].is_known > fault.is_known:
                self._faults[key] = fault._replace(step=number)
        for kind in "notes", "problems", "failures":
            self._add_sentences(kind, number, getattr(report, kind))
        for kind in "unpaired", "gone", "uncompared_outputs":
            setattr(whole, kind, list(dict.fromkeys(getattr(whole, kind) + getattr(report, kind))))
        whole.not_selected = max(whole.not_selected, report.not_selected)
        # A conversion's failure is its drift, which is wanted over all steps.
        is_wrong = report.failures and not report.is_conversion
        if is_wrong or any(not cause.shortcut for cause in report.new_causes):
            self._stop(number, report.not_reached)

    def add_handover(self, number: int, handover: Handover, run: Trace) -> bool:
        """Take what is wrong with a step's inputs. Returns whether that ends the comparison."""
        results, problems = handover.results, handover.problems
        for result in results:
            if self._baseline:
                self._baseline.look_up(result)
        self._add_tensors(number, results)
        self._add_sentences("problems", number, problems)
        if any(result.verdict is Verdict.CAUSE and not result.is_known for result in results):
            self._steps[number].outcome = "failed"
            self._stop(number, sum(not run.producers[name].scope for name in run))
        elif problems:
            self._steps[number].outcome = "incomplete"
        return self._is_stopped

    def add_missing(self, number: int) -> None:
        if self.wants(number):
            self._steps[number].outcome = "missing"

    def give_up(self, number: int, reason: str) -> None:
        """Neither this step nor any later one can be judged."""
        sentence = f"step {number} cannot be judged: {reason}."
        has_failed = any(step.outcome == "failed" for step in self._steps)
        (self.notes if has_failed else self.problems).append(sentence)
        self._is_stopped = True

    def report(self) -> Report:
        report = self._report
        report.steps, report.actual = self._steps, self.actual or report.actual
        # A branch that only a later step takes lies before its If too.
        report.tensors = sorted(
            self._tensors.values(), key=lambda tensor: (tensor.node.position, not tensor.node.scope)
        )
        report.shortcuts = list(self._shortcuts.values())
        report.backend_faults = list(self._faults.values())
        self._measures.write_to(report)
        report.notes = [
            *self.notes,
            *filter(None, [self.divergence_note]),
            *self._with_step_labels("notes"),
        ]
        report.failures = self._with_step_labels("failures")
        report.problems = [
            *self._with_step_labels("problems"),
            *self.problems,
            *self._on_missing_steps(),
        ]
        causes = {name for step in self._steps for name in step.causes}
        causes.update(name for f in report.backend_faults for n in f.nodes for name in n.outputs)
        is_whole = all(step.counts for step in self._steps)
        report.gone = [name for name in report.gone if is_whole and name not in causes]
        return report

    def _stop(self, number: int, not_reached: int) -> None:
        if self.options.on_failure != "terminate":
            return
        self._is_stopped, self._report.not_reached = True, not_reached
        # What the last step has not reached must not read as a match.
        self._tensors = {
            name: tensor
            for name, tensor in self._tensors.items()
            if name in self._latest or tensor.verdict is Verdict.CAUSE
        }

    def _add_tensors(self, number: int, tensors: Sequence[TensorResult]) -> None:
        self._latest = {tensor.name: tensor for tensor in tensors}
        for tensor in tensors:
            tensor.step = number
            kept = self._tensors.setdefault(tensor.name, tensor)
            if tensor.verdict is Verdict.CAUSE:
                self._steps[number].causes.append(tensor.name)
                kept.steps = tensor.steps = (*kept.steps, number)
            if _severity(tensor) > _severity(kept):
                self._tensors[tensor.name] = tensor

    def _add_shortcuts(self, report: Report) -> None:
        """A shortcut has one cause in all: the first tensor that showed it, in any step."""
        for found in report.shortcuts:
            whole = self._shortcuts.setdefault((found.name, found.accept), found)
            if whole is found:
                continue
            leader = self._tensors[whole.tensors[0]]
            whole.tensors = list(dict.fromkeys(whole.tensors + found.tensors))
            whole.largest_error = max(whole.largest_error, found.largest_error)
            for tensor in report.tensors if found.tensors[0] != leader.name else ():
                if tensor.name == found.tensors[0]:
                    if leader.is_known and not tensor.is_known:
                        leader.is_known = False
                        leader.growth = tensor.growth or f"it now shows in {tensor.name} too"
                    tensor.verdict, tensor.origin = Verdict.INHERITED, leader.name
                elif tensor.origin == found.tensors[0]:
                    tensor.origin = leader.name

    def _add_sentences(self, kind: str, number: int, sentences: Iterable[str]) -> None:
        """Of sentences that differ only in their figures, the first step's stand for the rest."""
        for sentence in sentences:
            alike = self._sentences.setdefault(kind, {})
            first, steps = alike.setdefault(_FIGURE.sub("", sentence), ([], [number]))
            if number == steps[0]:
                first.append(sentence)
            elif number != steps[-1]:
                steps.append(number)

    def _with_step_labels(self, kind: str) -> list[str]:
        """The sentences of one kind. Each starts with its step, but for a note on every step."""
        judged = sum(bool(step.counts) for step in self._steps)
        worded = []
        for sentences, steps in self._sentences.get(kind, {}).values():
            more = f" and {len(steps) - 1:,} more" * (len(steps) > 1)
            is_general = kind == "notes" and len(steps) == judged
            if sentences[0].startswith(_NO_CAUSE) and self._report.new_causes:
                continue  # Another step has one.
            if _UNTAKEN in sentences[0] and not is_general:
                continue  # Another step took that branch.
            start = "" if is_general else f"{self._steps[steps[0]].label}{more}: "
            worded += [start + sentence for sentence in sentences]
        return worded

    def _on_missing_steps(self) -> list[str]:
        missing = [step for step in self._steps if step.outcome == "missing"]
        is_accepted = self.options.allow_partial and any(step.counts for step in self._steps)
        if not missing or is_accepted or any(step.outcome == "failed" for step in self._steps):
            return []
        more = f" (and {len(missing) - 1:,} more)" * (len(missing) > 1)
        return [
            f"{missing[0].label}{more} is not in {self.actual}. Dump every step, or pass "
            "--allow-partial to accept those that were compared."
        ]


def _severity(tensor: TensorResult) -> tuple[int, float]:
    """The key by which a tensor's worst step is chosen.

    Of two equal verdicts the earlier stays, but of two matches the one that is further off.
    """
    rank = _SEVERITY.index(tensor.verdict)
    if tensor.verdict is Verdict.CAUSE:
        return rank + (not tensor.is_known) * (1 + (not tensor.shortcut)), 0.0
    is_measured = tensor.verdict is Verdict.MATCH and tensor.difference
    return rank, tensor.difference.relative if is_measured and tensor.difference else 0.0

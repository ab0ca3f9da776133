"""From failed cases to findings: each is run again, shrunk, explained and grouped."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from onnx import helper

from tracediff.core.dtypes import Array, computable, is_integer, type_name
from tracediff.core.probe_report import FAULTS, ProbeFinding
from tracediff.probing import shrinking
from tracediff.probing.case import ProbeCase, side_by_side
from tracediff.probing.cutting import cut_out
from tracediff.probing.shapes import SMALL_CASE
from tracediff.probing.validity import SolvedCase, solve
from tracediff.probing.variations import fingerprint
from tracediff.probing.versions import USUAL_OPSET
from tracediff.workflows.probe.trials import Trial, Trials

# The most findings for one operator. Further failures join the last finding of their status.
_MOST_FINDINGS = 5
# How often one case may fail while it is shrunk, in each of the two rounds.
_MOST_RERUNS = {"wrong": 12, "refused": 12, "crashed": 3, "hung": 0}
_TRIES_TO_REPEAT = 3
# A shrunk case must keep a quarter of its error, or at least this much in relative L2.
_PLAIN_ERROR = 0.01
# A float64 result that is off by less than this was probably computed in float32.
_FLOAT32_ERROR = 1e-6


@dataclass
class Proven:
    """A finding, its case, and the failed trials that it stands for."""

    finding: ProbeFinding
    solved: SolvedCase
    trials: list[Trial] = field(default_factory=list)


class Investigator:
    """Turns failures into findings, if they come again alone and are the operator's own fault."""

    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self._passing_through: dict[Hashable, Trial | None] = {}
        self._nodes: dict[Hashable, Trial | None] = {}
        # Findings on cases that pass alone, and fail beside others in one model.
        self.in_company: list[Proven] = []
        self.unrepeated: list[Trial] = []

    def failing_identity(self, trial: Trial) -> Trial | None:
        """A failure of Identity on one of the case's tensors: no operator could get that right."""
        plain = self._identity(np.arange(6, dtype=np.float32).reshape(2, 3), False)
        case = trial.solved.case
        if not plain or plain.status != "right" or case.ops == ("Identity",):
            return None
        for value in (*case.feeds.values(), *(trial.solved.trace[name] for name in case.outputs)):
            if isinstance(value, np.ndarray) and value.dtype != object:
                control = self._identity(value, is_weight=not case.feeds)
                if control and control.status == trial.status:
                    return control
        return None

    def failing_node(self, trial: Trial) -> Trial | None:
        """A node of the group that fails alone too. One that is refused excuses no fault."""
        failures = FAULTS if trial.status in FAULTS else (*FAULTS, "refused")
        case, trace = trial.solved.case, trial.solved.trace
        values = {**trace, **case.given}
        for node in case.nodes:
            alone = cut_out([node], values, case.weights, case.opsets, case.origin)
            # Only the group's own weights stay weights. What it computes is fed, even a setting.
            stored = (
                own
                for own, name in zip(alone.node.input, node.input, strict=False)
                if name in case.weights
            )
            alone = replace(alone, weights=frozenset(stored))
            mark = fingerprint(alone)
            if mark not in self._nodes:
                solved = solve(replace(alone, changes=case.changes), trusted=True)
                self._nodes[mark] = self._trials.alone(solved) if solved else None
            if (found := self._nodes[mark]) and found.status in failures:
                return found
        return None

    def of_operator(self, failed: Sequence[Trial]) -> list[Proven]:
        """One operator's findings. A failure joins one whose symptom and needed traits it has."""
        traits = {trial: shrinking.with_implied(shrinking.traits(trial.solved)) for trial in failed}
        proven: list[Proven] = []
        for trial in sorted(failed, key=lambda t: (len(traits[t]), t.solved.case.size)):
            alike = [p for p in proven if p.trials[0].symptom == trial.symptom]
            is_placed = "panicked at" in trial.words  # Panics at one line are one fault.
            fitting = (p for p in alike if is_placed or traits[trial].issuperset(p.finding.needs))
            home = next(fitting, None)
            if home is None and len(proven) >= _MOST_FINDINGS:
                home = next((p for p in proven[::-1] if p.finding.status == trial.status), None)
            if home is None and (new := self._prove(trial, shrinking.traits)):
                home = next((p for p in alike if _is_same(p.finding, new.finding)), new)
                proven += [new] * (home is new)
            if home:
                home.trials.append(trial)
        return proven

    def of_groups(self, failed: Sequence[Trial]) -> list[Proven]:
        """The groups' findings. A failure joins one with its symptom, nodes and kind of change."""
        proven: list[Proven] = []
        for trial in sorted(failed, key=lambda t: (len(t.solved.case.nodes), t.solved.case.size)):
            case = trial.solved.case
            alike = [
                p
                for p in proven
                if p.trials[0].symptom == trial.symptom
                and (
                    not trial.has_run
                    or _kind_of_change(p.solved.case) in ((), _kind_of_change(case))
                )
            ]
            home = next((p for p in alike if _lies_in(p.finding.ops, case.ops)), None)
            if home is None and (new := self._prove(trial, lambda solved: solved.case.changes)):
                home = next((p for p in alike if p.finding.ops == new.finding.ops), new)
                proven += [new] * (home is new)
            if home:
                home.trials.append(trial)
        return proven

    def of_batch(self, batch: Sequence[SolvedCase], victim: Trial | None = None) -> bool:
        """Whether a batch fails again. If so, the few cases that it takes become a finding."""
        kept = victim.solved if victim else None

        def failure(cases: Sequence[SolvedCase]) -> Trial | None:
            trial = self._trials.together(cases)[cases.index(kept) if kept else 0]
            return trial if trial.status in FAULTS and trial.has_run == bool(victim) else None

        if len(batch) < 2 or not (found := failure(batch)):
            return False
        step = len(batch)
        while step > 1 and found.status != "hung":
            step = -(-step // 2)
            for part in [batch[start : start + step] for start in range(0, len(batch), step)]:
                rest = [solved for solved in batch if solved is kept or solved not in part]
                if 1 < len(rest) < len(batch) and (again := failure(rest)):
                    batch, found = rest, again
        joined = solve(side_by_side([solved.case for solved in batch])[0], trusted=True)
        if joined:
            finding = _finding(found, joined, ["unconnected nodes in one model"])
            self.in_company.append(Proven(finding, joined, [victim] if victim else []))
        return joined is not None

    def _set_aside(self, trial: Trial) -> None:
        """For a failure that does not come again alone."""
        ops = trial.solved.case.ops
        known = next(
            (p for p in self.in_company if any(t.solved.case.ops == ops for t in p.trials)), None
        )
        if known and trial.batch[1:]:
            known.trials.append(trial)
        elif not self.of_batch(trial.batch, trial):
            self.unrepeated.append(trial)

    def _identity(self, value: Array, is_weight: bool) -> Trial | None:
        key = (*_kind_of_tensor(value), is_weight)
        if key not in self._passing_through:
            node, opset = helper.make_node("Identity", ["x"], ["y"]), {"": USUAL_OPSET}
            weights = frozenset(["x"] * is_weight)
            case = ProbeCase((node,), opset, {"x": value}, weights, ("y",), "a control", key[2])
            solved = solve(case, trusted=True) if value.dtype.kind != "V" else None
            self._passing_through[key] = self._trials.alone(solved) if solved else None
        return self._passing_through[key]

    def _prove(
        self, trial: Trial, needs: Callable[[SolvedCase], Sequence[str] | frozenset[str]]
    ) -> Proven | None:
        tries = 1 if trial.status == "hung" else _TRIES_TO_REPEAT
        reruns = (self._trials.alone(trial.solved) for _ in range(tries))
        again = next((rerun for rerun in reruns if rerun.status == trial.status), None)
        if again is None:
            self._set_aside(trial)
            return None
        plain = self._shrunk(again, shrinking.plainer)
        shown = self._shrunk(plain, shrinking.smaller)
        if trial.status == "wrong":
            shown = self._explained(shown)
            # Too small a case fits several explanations, or none. The larger one is then kept.
            if shown.solved is not plain.solved and plain.solved.case.size <= SMALL_CASE:
                larger = self._explained(plain)
                if _hypothesis(larger) not in (None, _hypothesis(shown)):
                    shown = larger
        return Proven(_finding(shown, shown.solved, sorted(needs(plain.solved))), shown.solved)

    def _explained(self, trial: Trial) -> Trial:
        explained = self._trials.alone(trial.solved, explain=True)
        return explained if explained.status == trial.status else trial

    def _shrunk(self, trial: Trial, steps: shrinking.Steps) -> Trial:
        failures = [trial]

        def still_fails(solved: SolvedCase) -> bool | None:
            if len(failures) > _MOST_RERUNS[trial.status]:
                return None
            if len(solved.case.nodes) == 1 < len(trial.solved.case.nodes):
                return False  # Each node has been found right alone.
            rerun = self._trials.alone(solved)
            is_plain = _error_of(rerun) >= min(_error_of(trial) / 4, _PLAIN_ERROR)
            is_same = rerun.symptom == trial.symptom and is_plain
            is_same = is_same and not self.failing_identity(rerun)
            failures.extend([rerun] * is_same)
            return is_same

        shrinking.shrunk(trial.solved, steps, still_fails)
        return failures[-1]


def _hypothesis(trial: Trial) -> str | None:
    """The explanation, without its figures, if it reproduces the backend's result."""
    cause = trial.cause
    return re.sub(r"[\d.,]", "", cause.explanation or "") if cause and cause.is_reproduced else None


def _error_of(trial: Trial) -> float:
    error = trial.cause.local_error if trial.cause else None
    return math.inf if error is None else error


def _kind_of_tensor(value: Array) -> tuple[str, Hashable, tuple[str, ...]]:
    """What may be lost as a tensor goes into a backend and out: its type, its form, its range."""
    largest = np.abs(value.astype(np.float64)).max(initial=0) if is_integer(value.dtype) else 0
    size = ("integers past 2^31",) if largest >= 2**31 else ()
    size = size or (("integers past 2^24",) if largest > 2**24 else ())
    if value.dtype == np.float64:  # Whole numbers survive float32.
        size = () if np.array_equal(value, computable(value).astype(np.float32)) else ("digits",)
    return type_name(value.dtype), (min(value.ndim, 2), value.ndim > 4, not value.size), size


def _finding(trial: Trial, solved: SolvedCase, needs: list[str]) -> ProbeFinding:
    case, cause, why = solved.case, trial.cause, trial.words
    if cause and (mismatch := cause.mismatch):
        count = f"{mismatch.wrong:,} of {mismatch.total:,} elements are wrong"
        why = cause.explanation or mismatch.form or count
        if (
            cause.info.dtype == "float64"
            and _error_of(trial) < _FLOAT32_ERROR
            and not cause.is_reproduced
        ):
            why = f"float64 results are only as exact as float32's: {_error_of(trial):.1g} off"
    text = shrinking.described(case)
    attributes = {} if case.nodes[1:] else dict(solved.trace.nodes[-1].attributes)
    return ProbeFinding(
        list(case.ops),
        trial.status,
        needs,
        why,
        text,
        attributes,
        case.opset,
        case.origin,
        cause=cause,
    )


def refusal_finding(trial: Trial) -> Proven:
    """For an operator that does not run."""
    return Proven(_finding(trial, trial.solved, []), trial.solved, [trial])


def _is_same(one: ProbeFinding, other: ProbeFinding) -> bool:
    is_reproduced = one.cause is not None and one.explanation == other.explanation
    return set(one.needs) <= set(other.needs) or (is_reproduced and one.status == "wrong")


def _kind_of_change(case: ProbeCase) -> tuple[str, ...]:
    """The changes without numbers and node: overlooking one constant or another is one fault."""
    changes = (re.sub(r"\[.*| in .*", "", change) for change in case.changes)
    return tuple("".join(filter(str.isalpha, change)) for change in changes)


def _lies_in(ops: Sequence[str], longer: Sequence[str]) -> bool:
    """Whether `ops` is a subsequence of `longer`."""
    rest: Iterator[str] = iter(longer)
    return all(op in rest for op in ops)

"""Running a runtime with and without faults, and scoring each judge's answer."""

import re
from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import tracediff
from benchmarks.accuracy.faults import FAULTS
from benchmarks.accuracy.planting import Fault, Site, with_faults
from benchmarks.accuracy.rows import Row
from tracediff.backends.backend import Backend
from tracediff.backends.expose import exposed_outputs, run_exposed
from tracediff.backends.failure import BackendFailure
from tracediff.core.graph import Node
from tracediff.models.cut import cut_graph, cut_inputs, cut_weights
from tracediff.models.model import Model
from tracediff.models.splice import with_weights

# These rules say which planted faults count. They are simpler than tracediff's bounds, and
# independent of them. In float32, a fault counts if it moves some element by this share of the
# element's size plus the rms: 128 eps.
BEYOND_ROUNDING = 128 * 2.0**-23
# In a narrow type, and in a tensor that comes from undumped ones, its relative L2 error must also
# be this many times that of rounding: the larger of one rounding and the correct run's error.
TIMES_ROUNDING = 3
# In relative L2, that of textbook Winograd.
WIDEST_FLOAT32_ROUNDING = 5e-6
# A cause in an unchanged model is a bug of the runtime if a slip reproduces it, or if onnxruntime
# differs by this share.
CONFIRMED_BUG = 0.01
# Polygraphy's default tolerances, and numpy.testing's decimal=5, as (rtol, atol).
FIXED_RULES = {"Polygraphy's defaults": (1e-5, 1e-5), "decimal=5": (0.0, 1.5e-5)}
JUDGES = ("tracediff", *FIXED_RULES)
# MNN cannot hand over the tensors that it turns into views.
_VIEWS = ("Flatten", "GlobalAveragePool", "ReduceMean", "Reshape")


@dataclass
class Score:
    correct_runs: int = 0
    correct_tensors: int = 0
    # By judge: tensors failed in correct runs.
    false_alarms: Counter[str] = field(default_factory=Counter)
    faults: int = 0
    within_rounding: int = 0
    # By judge: faults flagged at their node; those in a run where no other node was; other nodes.
    flagged: Counter[str] = field(default_factory=Counter)
    exact: Counter[str] = field(default_factory=Counter)
    bystanders: Counter[str] = field(default_factory=Counter)
    # By kind of fault: how often it was found, and rightly explained.
    found: Counter[Fault] = field(default_factory=Counter)
    explained: Counter[Fault] = field(default_factory=Counter)
    # What went wrong, as lines.
    errors: list[str] = field(default_factory=list)
    other_hypotheses: list[str] = field(default_factory=list)
    real_bugs: list[str] = field(default_factory=list)
    # Runs with a fault that counts, and status 0.
    false_passes: int = 0
    # Partial dumps with a fault that moves single elements only, by whether it was found.
    fainter: Counter[bool] = field(default_factory=Counter)
    # Runs whose causes change when every node is replayed.
    changed_by_replay: int = 0
    refused_runs: int = 0
    # The runtimes that ran, and the words that accepted their shortcuts.
    runtimes: set[str] = field(default_factory=set)
    accepted: set[str] = field(default_factory=set)


class Trials:
    """One model on one set of inputs, in one runtime and one row."""

    def __init__(
        self, trace: tracediff.Trace, row: Row, backend: Backend, judge: Backend, score: Score
    ) -> None:
        """`judge` is onnxruntime, which says how large a fault is."""
        self.trace, self.row, self.score = trace, row, score
        self._backend, self._judge = backend, judge
        self._names = row.exposed(trace.model)
        self.flags = {"allow": (), **row.flags}
        # The tensors that the runtime really gets wrong, which count against no judge.
        self.bugs: set[str] = set()
        self._correct: Mapping[str, Any] = {}
        self._rounding: dict[str, float] = {}

    def correct(self, name: str) -> None:
        """Raises BackendFailure if the runtime cannot run the model."""
        try:
            tensors = self._run(self.trace.model)
        except BackendFailure:
            producers = self.trace.producers
            self._names = [name for name in self._names if producers[name].op not in _VIEWS]
            tensors = self._run(self.trace.model)
        report = self._compare(tensors, replay_all=True)
        if shortcuts := [each.name for each in report.shortcuts if each.accept[0] == "--allow"]:
            self.flags["allow"] = (*self.flags["allow"], *shortcuts)
            self.score.accepted.update(f"{name}: {shortcut}" for shortcut in shortcuts)
            report = self._compare(tensors, replay_all=True)
        self._correct = tensors
        self._rounding = {each.name: each.local_error or 0 for each in report.tensors}
        self.score.runtimes.add(name)
        self.score.correct_runs += 1
        self.score.correct_tensors += len(tensors)
        for cause in report.causes:
            if self.bugs & self._made_by(cause) or self._is_a_real_bug(cause, tensors):
                self.bugs |= {cause.name} | self._made_by(cause)
                self.score.real_bugs.append(self._line(cause.explanation or "wrong", cause.node))
            else:
                self.score.errors.append(self._line("false alarm", cause.node))
        for judge, names in self._failed(report, tensors).items():
            self.score.false_alarms[judge] += len(names)

    def faulty(self, count: int, random: np.random.Generator, check_scan: bool = False) -> None:
        score = self.score
        planted = list(self._choose(count, random))
        try:
            tensors = self._run(with_faults(self.trace.model, [each[1:] for each in planted]))
        except tracediff.TracediffError:
            score.refused_runs += 1
            return
        report = self._compare(tensors)
        if check_scan:
            replayed = self._compare(tensors, replay_all=True)
            names = [[cause.name for cause in each.causes] for each in (report, replayed)]
            score.changed_by_replay += names[0] != names[1]
        guilty = {name for _, site, _ in planted for name in site.node.outputs}
        failed = self._failed(report, tensors)
        bystanders = {judge: names - guilty for judge, names in failed.items()}
        blamed = {name: cause for cause in report.causes for name in self._made_by(cause)}
        for cause in report.causes:  # Such as one that only a planted fault's values reach.
            if (
                not guilty & self._made_by(cause)
                and self.row.is_full_dump
                and self._is_a_real_bug(cause, tensors)
            ):
                score.real_bugs.append(self._line(cause.explanation or "wrong", cause.node))
                bystanders = {judge: names - {cause.name} for judge, names in bystanders.items()}
        bystanders["tracediff"] -= {blamed[name].name for name in guilty & blamed.keys()}
        for judge in JUDGES:
            score.bystanders[judge] += len(bystanders[judge])
        for name in bystanders["tracediff"]:
            kinds = ", ".join(f"{fault.name} at {site.node.label}" for fault, site, _ in planted)
            score.errors.append(self._line(f"blamed beside {kinds}", blamed[name].node))
        counted = [each for each in planted if self._counts(each[1].node, tensors)]
        score.within_rounding += len(planted) - len(counted)
        if not counted and not self.row.is_full_dump and self._shows(tensors, 0):
            score.fainter[not report.passed] += 1
        score.false_passes += bool(counted) and report.passed
        for fault, site, _ in counted:
            name = site.node.outputs[0]
            score.faults += 1
            for judge in JUDGES:
                is_flagged = name in (blamed if judge == "tracediff" else failed[judge])
                score.flagged[judge] += is_flagged
                score.exact[judge] += is_flagged and not bystanders[judge]
            if name in blamed:
                self._score_explanation(fault, blamed[name])
            else:
                what = f"missed {fault.name} (status {report.exit_status})"
                score.errors.append(self._line(what, site.node))

    def _run(self, model: Model) -> dict[str, Any]:
        given = self.row.converted(model)
        made = {name for node in given.nodes for name in node.outputs}
        names = [name for name in self._names if name in made]
        # A conversion changes the types, which then come from shape inference.
        exposed = exposed_outputs(given, names, self.trace if given is model else None)
        outputs = self._backend.run(given, self.trace.inputs, exposed)
        return {name: np.array(value) for name, value in outputs.items() if value is not None}

    def _compare(self, tensors: Mapping[str, Any], **flags: Any) -> tracediff.Report:
        return tracediff.compare(self.trace, tensors, "continue", **self.flags, **flags)

    def _is_a_real_bug(self, cause: tracediff.TensorResult, tensors: Mapping[str, Any]) -> bool:
        """By a slip that reproduces it, or a wide margin, and by onnxruntime's own result."""
        is_slip = cause.is_reproduced and "precision" not in (cause.explanation or "")
        share = BEYOND_ROUNDING / 16 if is_slip else max(CONFIRMED_BUG, 16 * self.row.rounding)
        if cause.region:  # Only a named slip, as large as a planted fault must be.
            is_named = is_slip or "behaves as" in (cause.explanation or "")
            nodes = (*cause.region, cause.node)
            return is_named and self._is_off(nodes, tensors, BEYOND_ROUNDING, self.row.rounding)
        return self._is_off([cause.node], tensors, share)

    def _made_by(self, cause: tracediff.TensorResult) -> set[str]:
        return {name for node in (cause.node, *cause.region) for name in node.outputs}

    def _counts(self, node: Node, tensors: Mapping[str, Any]) -> bool:
        name = node.outputs[0]
        if self.row.is_full_dump:
            is_narrow = self.row.rounding > BEYOND_ROUNDING
            least = max(self.row.rounding, self._rounding.get(name, 0)) * is_narrow
            return name in tensors and self._is_off([node], tensors, BEYOND_ROUNDING, least)
        return self._shows(tensors, WIDEST_FLOAT32_ROUNDING)

    def _shows(self, tensors: Mapping[str, Any], least: float) -> bool:
        """Whether any tensor differs from the correct run's by more than its rounding."""
        return any(
            _differs(
                right, tensors[name], BEYOND_ROUNDING, max(least, _error(self.trace[name], right))
            )
            for name, right in self._correct.items()
            if name in tensors
        )

    def _choose(self, count: int, random: np.random.Generator) -> Iterator[tuple[Fault, Site, str]]:
        """Kinds of fault in random order, each at a random node that it applies to."""
        model = self.trace.model
        values = ChainMap(self.trace, model.weights)
        free = [node for node in model.nodes if len(node.outputs) == 1 and node.op != "Constant"]
        free = [node for node in free if node.outputs[0] not in self.bugs]
        for kind in random.permutation(len(FAULTS)):
            for index in random.permutation(len(free)):
                site = Site(model, free[index], values, int(random.integers(2**31)))
                if count and (output := FAULTS[kind].plant(site)):
                    yield FAULTS[kind], site, output
                    del free[index]
                    count -= 1
                    break
            if not count:
                return

    def _failed(self, report: tracediff.Report, tensors: Mapping[str, Any]) -> dict[str, set[str]]:
        failed = {"tracediff": {cause.name for cause in report.causes}}
        for judge, (rtol, atol) in FIXED_RULES.items():
            failed[judge] = {
                name
                for name, actual in tensors.items()
                if np.shape(actual) != np.shape(self.trace[name])
                or not np.allclose(
                    actual.astype(self.trace[name].dtype),
                    self.trace[name],
                    rtol,
                    atol,
                    equal_nan=True,
                )
            }
        return {judge: names - self.bugs for judge, names in failed.items()}

    def _is_off(
        self, nodes: Sequence[Node], tensors: Mapping[str, Any], share: float, rounding: float = 0
    ) -> bool:
        """Whether onnxruntime, running the nodes alone on the same inputs, gives something else."""
        trace, name = self.trace, nodes[-1].outputs[0]
        reads = {read for node in nodes for read in node.reads}
        own = {read: tensors[read].astype(trace[read].dtype) for read in reads if read in tensors}
        values = ChainMap(own, trace)
        feeds = {read: values[read] for read in cut_inputs(trace.model, nodes)}
        graph = cut_graph(trace.model, nodes, feeds, {name: trace[name]})
        alone = with_weights(graph, cut_weights(trace.model, nodes), "the nodes")
        return _differs(
            run_exposed(self._judge, alone, feeds)[name], tensors[name], share, rounding
        )

    def _score_explanation(self, fault: Fault, cause: tracediff.TensorResult) -> None:
        self.score.found[fault] += 1
        if fault.explanation and re.search(fault.explanation, cause.explanation or ""):
            self.score.explained[fault] += 1
        elif cause.is_reproduced:
            what = f"{fault.name} explained as {cause.explanation!r}"
            self.score.other_hypotheses.append(self._line(what, cause.node))

    def _line(self, what: str, node: Node) -> str:
        runtime = self._backend.name.rpartition(".")[2]
        return f"{self.trace.name}, {runtime}: {what} at {node.label} ({node.op})"


def _unmasked(right: np.ndarray, actual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    right, actual = right.astype(np.float64), actual.astype(np.float64)
    kept = np.abs(right) < 1e30
    return right[kept], actual[kept]


def _error(right: np.ndarray, actual: np.ndarray) -> float:
    """In relative L2."""
    right, actual = _unmasked(right, actual.reshape(right.shape))
    with np.errstate(all="ignore"):
        error = np.linalg.norm(actual - right)
        return float(np.nan_to_num(error / np.linalg.norm(right), nan=np.inf)) if error else 0.0


def _differs(right: np.ndarray, actual: np.ndarray, share: float, rounding: float) -> bool:
    if right.shape != actual.shape:
        return True
    if _error(right, actual) < TIMES_ROUNDING * rounding:
        return False
    right, actual = _unmasked(right, actual)
    rms = np.sqrt(np.mean(right**2)) if right.size else 0
    return not np.all(np.abs(actual - right) <= share * (np.abs(right) + rms))

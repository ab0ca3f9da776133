"""Running a runtime with and without faults, and scoring each judge's answer."""

import re
from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import tracediff
from benchmarks.accuracy.faults import FAULTS
from benchmarks.accuracy.planting import Fault, Site, with_faults
from tracediff.backends.expose import run_exposed, tensor_names
from tracediff.backends.registry import find_runtime
from tracediff.core.graph import Node
from tracediff.models.cut import cut_model
from tracediff.models.model import Model

# A fault counts if it moves some element by this share of the element's size plus the rms:
# 128 float32 eps. The rule is simpler than tracediff's bounds, and independent of them.
BEYOND_ROUNDING = 128 * 2.0**-23
# A cause in an unchanged model is a bug of the runtime if onnxruntime differs by this share.
CONFIRMED_BUG = 0.01
# Polygraphy's default tolerances, and numpy.testing's decimal=5, as (rtol, atol).
FIXED_RULES = {"Polygraphy's defaults": (1e-5, 1e-5), "decimal=5": (0.0, 1.5e-5)}
JUDGES = ("tracediff", *FIXED_RULES)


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
    hidden_by_scan: int = 0


class Trials:
    """One model on one set of inputs."""

    def __init__(self, trace: tracediff.Trace, score: Score, seed: int, check_scan: bool) -> None:
        self.trace, self.score, self.check_scan = trace, score, check_scan
        self.random = np.random.default_rng(seed)
        # By runtime: tensors that it really gets wrong, which count against no judge.
        self._bugs: dict[str, set[str]] = defaultdict(set)

    def correct(self, runtime: str) -> None:
        tensors = run_exposed(find_runtime(runtime), self.trace.model, self.trace.inputs)
        report = tracediff.compare(self.trace, tensors, "continue")
        self.score.correct_runs += 1
        self.score.correct_tensors += len(tensors)
        for cause in report.causes:
            if self._is_off(cause.node, tensors, CONFIRMED_BUG):
                self._bugs[runtime].add(cause.name)
                self.score.real_bugs.append(self._line(runtime, "wrong", cause.node))
            else:
                self.score.errors.append(self._line(runtime, "false alarm", cause.node))
        for judge, names in self._failed(report, tensors, runtime).items():
            self.score.false_alarms[judge] += len(names)

    def faulty(self, runtime: str, count: int) -> None:
        model, score = self.trace.model, self.score
        planted = list(self._choose(count, runtime))
        faulty = with_faults(model, [(site, output) for _, site, output in planted])
        names = tensor_names(model)
        tensors = run_exposed(find_runtime(runtime), faulty, self.trace.inputs, names)
        report = tracediff.compare(self.trace, tensors, "continue")
        failed = self._failed(report, tensors, runtime)
        if self.check_scan:
            replayed = tracediff.compare(self.trace, tensors, "continue", replay_all=True)
            score.hidden_by_scan += len(
                {c.name for c in replayed.causes} - {c.name for c in report.causes}
            )
        guilty = {name for _, site, _ in planted for name in site.node.outputs}
        for judge in JUDGES:
            score.bystanders[judge] += len(failed[judge] - guilty)
        causes = {cause.name: cause for cause in report.causes}
        for name in failed["tracediff"] - guilty:
            kinds = ", ".join(fault.name for fault, _, _ in planted)
            score.errors.append(self._line(runtime, f"blamed beside {kinds}", causes[name].node))
        for fault, site, _ in planted:
            name = site.node.outputs[0]
            if not self._is_off(site.node, tensors, BEYOND_ROUNDING):
                score.within_rounding += 1
                continue
            score.faults += 1
            for judge in JUDGES:
                score.flagged[judge] += name in failed[judge]
                score.exact[judge] += name in failed[judge] and failed[judge] <= guilty
            if name in causes:
                self._score_explanation(fault, causes[name], runtime)
            else:
                score.errors.append(self._line(runtime, f"missed {fault.name}", site.node))

    def _choose(self, count: int, runtime: str) -> Iterator[tuple[Fault, Site, str]]:
        """Kinds of fault in random order, each at a random node that it applies to."""
        model = self.trace.model
        values = ChainMap(self.trace, model.weights)
        free = [node for node in model.nodes if len(node.outputs) == 1 and node.op != "Constant"]
        free = [node for node in free if node.outputs[0] not in self._bugs[runtime]]
        for kind in self.random.permutation(len(FAULTS)):
            for index in self.random.permutation(len(free)):
                site = Site(model, free[index], values, int(self.random.integers(2**31)))
                if count and (output := FAULTS[kind].plant(site)):
                    yield FAULTS[kind], site, output
                    del free[index]
                    count -= 1
                    break
            if not count:
                return

    def _failed(
        self, report: tracediff.Report, tensors: Mapping[str, Any], runtime: str
    ) -> dict[str, set[str]]:
        failed = {"tracediff": {cause.name for cause in report.causes}}
        for judge, (rtol, atol) in FIXED_RULES.items():
            failed[judge] = {
                name
                for name, actual in tensors.items()
                if np.shape(actual) != np.shape(self.trace[name])
                or not np.allclose(actual, self.trace[name], rtol, atol, equal_nan=True)
            }
        return {judge: names - self._bugs[runtime] for judge, names in failed.items()}

    def _is_off(self, node: Node, tensors: Mapping[str, Any], share: float) -> bool:
        """Whether onnxruntime, running the node alone on the same inputs, gives something else."""
        model, name = self.trace.model, node.outputs[0]
        values = ChainMap(tensors, self.trace)
        alone = Model.from_proto(cut_model(model, [node], values, {name: self.trace[name]}))
        feeds = {value.name: values[value.name] for value in alone.inputs}
        right = run_exposed(find_runtime("onnxruntime"), alone, feeds)[name]
        actual = tensors[name]
        if right.shape != actual.shape:
            return True
        finite = np.isfinite(right)
        right, actual = right[finite].astype(np.float64), actual[finite]
        unmasked = right[np.abs(right) < 1e30]
        rms = np.sqrt(np.mean(unmasked**2)) if unmasked.size else 0
        return not np.all(np.abs(actual - right) <= share * (np.abs(right) + rms))

    def _score_explanation(self, fault: Fault, cause: tracediff.TensorResult, runtime: str) -> None:
        self.score.found[fault] += 1
        if fault.explanation and re.search(fault.explanation, cause.explanation or ""):
            self.score.explained[fault] += 1
        elif cause.is_reproduced:
            what = f"{fault.name} explained as {cause.explanation!r}"
            self.score.other_hypotheses.append(self._line(runtime, what, cause.node))

    def _line(self, runtime: str, what: str, node: Node) -> str:
        return f"{self.trace.name}, {runtime}: {what} at {node.label} ({node.op})"

"""The one comparison: walk a trace against a source, then conclude on the whole run."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tracediff.core.dtypes import Value
from tracediff.core.forms import as_array, form_difference
from tracediff.core.graph import Node
from tracediff.core.precision import FLOAT32
from tracediff.core.report import Mismatch, Report, TensorResult, Verdict
from tracediff.core.scan import INCOMPARABLE, Scan, scan
from tracediff.core.source import Source, Unjudgeable
from tracediff.trace.reader import Trace
from tracediff.verdict import conclusions
from tracediff.verdict.backend import BackendTensor, BackendTensors
from tracediff.verdict.findings import Ledger
from tracediff.verdict.golden import GoldenJudge
from tracediff.verdict.judgement import Explain, Judgement, Question
from tracediff.verdict.lineage import CLEAN, Lineage, Origin
from tracediff.verdict.low_precision import fold_low_precision
from tracediff.verdict.options import Options, Selection
from tracediff.verdict.rules import rule_for
from tracediff.verdict.statistics import statistics

if TYPE_CHECKING:
    from tracediff.models.model import Model
    from tracediff.verdict.judge import Judge

# Correct float32 runtimes end within about 35 eps of the reference.
_USUAL_DRIFT = 64 * FLOAT32.eps


def walk_trace(
    trace: Trace,
    source: Source,
    options: Options,
    *,
    model: Model | None = None,
    explain: Explain | None = None,
) -> Report:
    """Give every tensor its verdict. `model` is that of a golden trace, if it is at hand."""
    if trace.header.weight_files:
        _ = trace.weight_files  # Refuses changed weights, even if no replay would read them.
    walk = Walk(trace, source, options, model, explain)
    report = walk.run()

    def walk_again(**changes: Any) -> Report:
        plain = replace(options, explain=False, statistics=False, replay_all=False, on_cause=None)
        return Walk(trace, source, replace(plain, **changes), model).run()

    if report.causes:
        conclusions.fold_shared_regions(report, trace)
        if not options.precision and not options.tolerance:
            fold_low_precision(report, walk.ledger.fit_lower_precision, walk_again)
    else:
        conclusions.add_new_nans(report, trace, walk.new_nans)
    conclusions.add_drift(report, trace)
    outputs_differ = any(drift.difference.relative > _USUAL_DRIFT for drift in report.drift)
    if options.selection and not report.causes and outputs_differ:
        for cause in walk_again(selection=Selection(), on_failure="terminate").causes:
            report.failures.append(
                f"A graph output differs because of {cause.node.label} ({cause.node.op}), which "
                "the selection left out. Compare without a selection to see it."
            )
    conclusions.add_other_inputs(report, trace, walk.other_inputs, source)
    conclusions.add_coverage(report, trace, options, walk.ledger)
    report.notes[:0] = source.notes
    report.problems[:0] = source.problems
    report.unpaired = source.unpaired
    return report


_REARRANGING = frozenset(("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"))


class Walk:
    def __init__(
        self,
        trace: Trace,
        source: Source,
        options: Options,
        model: Model | None = None,
        explain: Explain | None = None,
    ) -> None:
        self.trace, self.source, self.options, self.model = trace, source, options, model
        self.backend = BackendTensors(trace, source, options.precision, lambda: trace.model)
        header = trace.header
        self.report = Report(
            model=trace.name,
            expected=trace.label,
            actual=source.label,
            is_golden=header.outputs_only,
            node_count=max((node.position + 1 for node in trace.nodes), default=0),
            inputs={name: trace.info(name) for name in header.inputs},
            weights=header.weights,
        )
        self.ledger = Ledger(self.report, options, explain)
        # Dumped graph inputs that are not the trace's.
        self.other_inputs: list[str] = []
        # In order, the tensors with a NaN that the trace does not have.
        self.new_nans: dict[str, None] = {}
        self._lineages: dict[str, Lineage] = {}
        self._scans: dict[str, Scan] = {}
        self._causes: set[str] = set()

    @cached_property
    def judge(self) -> Judge | GoldenJudge:
        if self.trace.header.outputs_only:
            return GoldenJudge(self.backend, self.model, self.options)
        from tracediff.verdict.judge import Judge
        from tracediff.verdict.replay import Replay

        return Judge(Replay(self.backend, self.trace.nodes), self.options.tolerance)

    def run(self) -> Report:
        nodes, report = self.trace.nodes, self.report
        selection = self.options.selection
        selected = selection.pick(self.trace) if selection else None
        last_reader = {name: index for index, node in enumerate(nodes) for name in node.reads}
        self._check_inputs()
        # What the nodes inside a body pass on to its owner.
        inner = CLEAN
        for index, node in enumerate(nodes):
            parents = [self._lineages.get(name, CLEAN) for name in node.reads]
            lineage = Lineage.joined(parents if node.scope else [*parents, inner])
            inner = inner if node.scope else CLEAN
            for name in node.outputs:
                if not name or name not in self.trace:
                    continue
                if self._causes and self.options.on_failure == "terminate":
                    report.not_reached += not node.scope
                elif selected is not None and name not in selected:
                    report.not_selected += not node.scope
                    self._pass_on(name, node, lineage)
                else:
                    self._visit(index, node, name, lineage)
                    if node.scope and self._lineages[name].origin:
                        inner = Lineage.joined([inner, self._lineages[name]])
            for name in node.reads + node.outputs:
                if last_reader.get(name, index) <= index:
                    self.backend.forget(name)
        return report

    def _check_inputs(self) -> None:
        for name in self.trace.header.inputs:
            if shown := self.backend.find(name):
                found = _scan(self.trace[name], shown.value)
                resolution = self.source.resolution(name)
                allowed = shown.precision.eps * shown.narrowed + resolution.relative
                if found.peak > allowed and found.largest > np.max(resolution.absolute):
                    self.other_inputs.append(name)
                    self._lineages[name] = Lineage.of(found, shown, Origin(False, -1, name))

    def _visit(self, index: int, node: Node, name: str, lineage: Lineage) -> None:
        result = TensorResult(name, node, self.trace.info(name), Verdict.MISSING)
        if name not in self.source:
            self._pass_on(name, node, lineage)
            if not node.scope:
                self.report.tensors.append(result)
            return
        self.report.tensors.append(result)
        try:
            shown = self.backend.read(name)
        except Unjudgeable as error:
            self.ledger.add_unchecked(result, error)
            self._pass_on(name, node, lineage)
            return
        question = Question(index, name, shown, lineage.poisoned, self._causes)
        if found := self._scan_of_rearranged(node, name, shown):
            result.local_error = 0.0
            origin = self._decide_if_inherited(result, question, found, lineage)
        else:
            expected = self.trace[name]
            found = _scan(expected, shown.value)
            if self.options.statistics and not form_difference(expected, shown.value):
                result.statistics = statistics(as_array(expected), as_array(shown.value), found)
            origin = self._decide(result, question, found, lineage)
        if result.verdict is Verdict.CAUSE and (maker := self.source.maker(name)):
            result.node, result.region = maker, tuple(n for n in result.region if n is not maker)
        result.difference = found.difference
        self._scans[name] = found
        self._lineages[name] = Lineage.of(found, shown, origin)
        if math.isinf(found.largest) and _has_new_nan(self.trace[name], shown.value):
            self.new_nans[name] = None

    def _scan_of_rearranged(self, node: Node, name: str, shown: BackendTensor) -> Scan | None:
        """An input that is rightly reshaped or transposed differs from the trace just as it did."""
        if node.op not in _REARRANGING or node.domain or self.options.statistics:
            return None
        found, info = self._scans.get(node.inputs[0]), self.trace.info(name)
        if found in (None, INCOMPARABLE) or self.options.tolerance or not info.is_tensor:
            return None
        right = self.backend.read(node.inputs[0]).value
        if node.op == "Transpose":
            right = right.transpose(node.attributes.get("perm"))
        right = right.reshape(info.shape)
        is_right = not form_difference(right, shown.value) and np.array_equal(right, shown.value)
        return found if is_right else None

    def _decide(
        self, result: TensorResult, question: Question, found: Scan, lineage: Lineage
    ) -> Origin | None:
        """Set the verdict, and return where the tensor's difference began, if it has one."""
        name, shown, node = result.name, question.shown, result.node
        result.verdict = Verdict.MATCH
        if fault := self.source.fault_at(name):
            size = math.prod(result.info.shape)
            result.verdict, result.explanation = Verdict.CAUSE, fault
            result.mismatch = Mismatch(size, size, form=fault)
            self._causes.add(name)
            return Origin(False, question.index, name)
        if self._is_cleared(node, name, shown, found, lineage):
            return None
        try:
            judgement = self.judge.judge(question)
        except Unjudgeable as error:
            if found.identical:
                return None
            self.ledger.add_unchecked(result, error)
            return lineage.origin or Origin(True, question.index, name)
        result.local_error = judgement.local_error
        self.ledger.add_note(judgement.note)
        if self.options.tolerance and not judgement.mismatch and not lineage.origin:
            # A fixed rule fails the first tensor past it, however the error came about.
            judgement = self._judge_by_tolerance(name, shown)
        if judgement.mismatch and not found.identical:
            self._causes.add(name)
            self.ledger.add_cause(result, judgement)
            return Origin(False, question.index, name)
        return self._decide_if_inherited(result, question, found, lineage)

    def _decide_if_inherited(
        self, result: TensorResult, question: Question, found: Scan, lineage: Lineage
    ) -> Origin | None:
        """For a tensor that is right given its inputs."""
        name, precision = result.name, question.shown.precision
        result.verdict = Verdict.MATCH
        if precision.eps:
            precision = max(precision, self.backend.stated)
        is_coarse = self.source.resolution(name) and not lineage.origin
        if not self.options.tolerance and (is_coarse or not lineage.differs(found, precision)):
            return None
        origin = lineage.origin or Origin(True, question.index, name)
        result.verdict, result.origin = Verdict.INHERITED, origin.name
        return origin

    def _is_cleared(
        self, node: Node, name: str, shown: BackendTensor, found: Scan, lineage: Lineage
    ) -> bool:
        if self.options.tolerance:
            return found.identical or not self._judge_by_tolerance(name, shown).mismatch
        if self.options.replay_all:
            return False
        return found.identical or lineage.clears(found, shown.precision, self._limit(node, name))

    def _judge_by_tolerance(self, name: str, shown: BackendTensor) -> Judgement:
        return GoldenJudge(self.backend, None, self.options).judge(Question(0, name, shown, False))

    def _pass_on(self, name: str, node: Node, lineage: Lineage) -> None:
        self._lineages[name] = lineage.through_missing(self._limit(node, name))

    def _limit(self, node: Node, name: str) -> float:
        """The least error, in eps, that a replay of the node would allow."""
        rule, header = rule_for(node), self.trace.header
        if rule.terms is None:
            return rule.limit
        infos = (header.tensors.get(read) or header.weights.get(read) for read in node.inputs)
        shapes = [info.shape if info else () for info in infos]
        return rule.limit + rule.length_limit(
            rule.count_terms(node, shapes, header.tensors[name].shape)
        )


def _has_new_nan(expected: Value, actual: Value) -> bool:
    if form_difference(expected, actual):
        return False
    return bool(np.any(np.isnan(as_array(actual)) & ~np.isnan(as_array(expected))))


def _scan(expected: Value, actual: Value) -> Scan:
    if form_difference(expected, actual):
        return INCOMPARABLE
    return scan(as_array(expected), as_array(actual))

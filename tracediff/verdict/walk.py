"""The one comparison: walk a trace against a source, and give each tensor its verdict."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from tracediff.core.dtypes import Value
from tracediff.core.forms import as_array, form_difference
from tracediff.core.graph import Node
from tracediff.core.precision import FLOAT32
from tracediff.core.report import Report, TensorResult, Verdict
from tracediff.core.scan import INCOMPARABLE, Scan, scan
from tracediff.core.source import Source, Unjudgeable
from tracediff.trace.reader import Trace
from tracediff.verdict.backend import BackendTensor, BackendTensors
from tracediff.verdict.bit_exact import REARRANGING, is_bit_exact
from tracediff.verdict.blame import Blame
from tracediff.verdict.case import Explain, Judgement, Question
from tracediff.verdict.conclusions import Gaps, conclude
from tracediff.verdict.lineage import CLEAN, Lineage, Origin
from tracediff.verdict.look_ahead import LookAhead
from tracediff.verdict.options import Options, Selection
from tracediff.verdict.profile import Profile
from tracediff.verdict.rules import Rule, rule_for

if TYPE_CHECKING:
    from tracediff.models.model import Model
    from tracediff.verdict.replay import Replay
    from tracediff.verdict.tolerance import Tolerance

# A relative L2 error. If an output is further off under a selection, the whole model is compared
# too. Correct float32 runtimes end within about 35 eps of the reference.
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
    report = Walk(trace, source, options, model, explain).run()
    outputs_differ = any(drift.difference.relative > _USUAL_DRIFT for drift in report.drift)
    if options.selection and report.exit_status != 1 and outputs_differ:
        plain = replace(options, statistics=False, replay_all=False, on_cause=None)
        everything = replace(plain, selection=Selection(), on_failure="terminate")
        whole = Walk(trace, source, everything, model, explain).run()
        report.failures += [
            f"A graph output differs because of {cause.node.label} ({cause.node.op}), which "
            "the selection left out. Compare without a selection to see it."
            for cause in whole.new_causes[:1]
        ]
        report.problems += [problem for problem in whole.problems if problem not in report.problems]
    return report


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
        profile = Profile.stated(options.precision, options.allow)
        self.backend = BackendTensors(trace, source, profile, lambda: model or trace.model)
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
        self.blame = Blame(self.report, source, options, lambda: self.replay, explain)
        self.gaps = Gaps()
        self._lineages: dict[str, Lineage] = {}
        self._origins: dict[str, Origin] = {}
        # Tensors that are right by a second reading or with denormals flushed, even if infinite.
        self._read_otherwise: set[str] = set()
        self._scans: dict[str, Scan] = {}
        self._golden_replay: Replay | None = None
        self._selected = options.selection.pick(trace) if options.selection else None
        scanned = (
            name
            for name, node in trace.producers.items()
            if node.op not in REARRANGING and name in trace
            if self._selected is None or name in self._selected
        )
        self._ahead = LookAhead(trace, source, scanned)

    @cached_property
    def replay(self) -> Replay:
        if not self.model:
            self.trace.check_model_soon()
        from tracediff.verdict.replay import Replay

        return Replay(self.backend, self.trace.nodes)

    def _whole_model(self) -> Replay:
        """For a golden trace. One replay serves all its outputs, each going on from the last."""
        from tracediff.verdict.replay import Replay

        replay = self._golden_replay
        if replay is None or replay.backend.profile != self.backend.profile:
            model = self.backend.model
            replay = Replay(self.backend, model.nodes).supposing(hidden=model.outputs)
        self._golden_replay = replay
        return replay

    def run(self) -> Report:
        self._check_given()
        with self._ahead:
            self._visit_all()
        conclude(self.report, self.backend, self.options, self.gaps)
        return self.report

    def _visit_all(self) -> None:
        nodes, report, source, selected = self.trace.nodes, self.report, self.source, self._selected
        last_reader = {name: index for index, node in enumerate(nodes) for name in node.reads}
        # What the nodes inside a body pass on to its owner.
        inner = CLEAN
        for index, node in enumerate(nodes):
            reads = all_reads = node.reads
            if source.is_cut:
                reads = tuple(name for name in reads if not source.was_fed(node, name))
            parents = [self._lineages.get(name, CLEAN) for name in reads]
            lineage = Lineage.joined(parents if node.scope else [*parents, inner])
            inner = inner if node.scope else CLEAN
            for name in node.outputs:
                if not name or name not in self.trace:
                    continue
                if self.blame.has_new_fault and self.options.on_failure == "terminate":
                    report.not_reached += not node.scope
                elif selected is not None and name not in selected:
                    report.not_selected += not node.scope
                    self._pass_on(name, node, lineage)
                else:
                    self._visit(index, node, name, lineage)
                    self.blame.blame_for_lost_output(name)
                    if node.scope and self._lineages[name].origin:
                        inner = Lineage.joined([inner, self._lineages[name]])
            for name in all_reads + node.outputs:
                if last_reader.get(name, index) <= index:
                    self.backend.forget(name)

    def _check_given(self) -> None:
        """What no node makes: the graph's inputs, and outputs that are weights."""
        trace = self.trace
        unmade = [name for name in trace.outputs if name not in trace.producers]
        for name in dict.fromkeys([*trace.header.inputs, *unmade]):
            if (held := self.backend.find(name)) is None:
                continue
            found, resolution = _scan(trace[name], held.value), self.source.resolution(name)
            allowed = held.precision.eps * held.narrowed + resolution.relative
            if found.peak <= allowed or found.largest <= np.max(resolution.absolute):
                self.gaps.right_as_given.add(name)
            elif name in trace.header.inputs and not self.source.ran_on_given_inputs:
                self.gaps.other_inputs.append(name)
                self._lineages[name] = Lineage.of(found, held, Origin(False, -1, name))
            elif name in unmade:
                self.report.failures.append(
                    f"The graph output {name} is wrong. No node makes it: the backend has only "
                    "to hand back what it was given."
                )

    def _visit(self, index: int, node: Node, name: str, lineage: Lineage) -> None:
        result = TensorResult(name, node, self.trace.info(name), Verdict.MISSING)
        is_given = name in self.source
        if is_given or not node.scope:
            self.report.tensors.append(result)
        if not is_given:
            self._pass_on(name, node, lineage)
            return
        self._ahead.reach(name)
        try:
            held = self.backend.read(name)
        except Unjudgeable as error:
            result.verdict, result.reason = Verdict.UNCHECKED, str(error)
            self.gaps.damaged += [str(error)] * error.damaged
            self._pass_on(name, node, lineage)
            return
        rearranged = self._scan_of_rearranged(node, name, held)
        found = (
            rearranged
            or self._ahead.scan_of(name, held.value)
            or _scan(self.trace[name], held.value)
        )
        if self.options.statistics and not form_difference(self.trace[name], held.value):
            from tracediff.verdict.statistics import statistics

            result.statistics = statistics(as_array(self.trace[name]), as_array(held.value), found)
        origin: Origin | None
        if fault := self.source.fault_at(name):
            origin = self._origin(self.blame.blame_outright(result, fault), index)
        elif rearranged:
            result.local_error = 0.0
            origin = self._match_or_inherit(result, index, held, found, lineage)
        else:
            question = Question(index, name, lineage.poisoned, self.blame.wrong)
            origin = self._decide(result, question, held, found, lineage)
        if result.verdict is Verdict.MISSING:  # What the source holds is another tensor.
            self._pass_on(name, node, lineage)
            return
        result.difference, self._scans[name] = found.difference, found
        self._lineages[name] = Lineage.of(found, held, origin)
        if math.isinf(found.largest) and name not in self._read_otherwise:
            from tracediff.verdict.residual import new_non_finite

            if kind := new_non_finite(self.trace[name], held.value):
                self.gaps.non_finite[name] = kind

    def _scan_of_rearranged(self, node: Node, name: str, held: BackendTensor) -> Scan | None:
        """A correct reshape or transpose differs from the trace exactly as its input did."""
        found = self._scans.get(node.inputs[0]) if node.op in REARRANGING else None
        if found in (None, INCOMPARABLE) or self.options.tolerance:
            return None
        return found if is_bit_exact(self.backend, node, name, held.value) else None

    def _decide(
        self,
        result: TensorResult,
        question: Question,
        held: BackendTensor,
        found: Scan,
        lineage: Lineage,
    ) -> Origin | None:
        """Set the verdict, and return where the tensor's difference began, if it has one."""
        name, index, tolerance = result.name, question.index, self.options.tolerance
        by_record = self._judge_by_record(name, tolerance) if tolerance else None
        if by_record:
            is_cleared = by_record.mismatch is None
        elif not (is_cleared := found.identical):
            rule = rule_for(result.node)
            limit = self._limit(rule, result.node, name)
            is_cleared = lineage.clears(found, held.precision, limit, rule.is_product)
        if found.stand_ins and not max(held.precision, self.backend.profile.compute).is_narrow:
            is_cleared = False
        if is_cleared:
            result.verdict = Verdict.MATCH
            self.blame.vouch_for(result.node)
            if self.options.replay_all and not self.report.is_golden:
                result.local_error = self.replay.local_error(index, name, held.value)
            return None
        try:
            judgement = self._judge(result.node, question, held, by_record)
        except Unjudgeable as error:
            from tracediff.verdict.randomness import IsRandom

            result.verdict, result.reason = Verdict.UNCHECKED, str(error)
            (self.gaps.random if isinstance(error, IsRandom) else self.gaps.in_doubt).append(result)
            return lineage.origin or Origin(True, index, name)
        result.local_error = judgement.local_error
        if judgement.note and judgement.note not in self.report.notes:
            self.report.notes.append(judgement.note)
        if judgement.note and not held.precision.is_narrow and not lineage.origin:
            self._read_otherwise.add(name)
        if by_record and not judgement.mismatch and not lineage.origin:
            # A fixed rule fails the first tensor past it, however the error came about.
            judgement = by_record
        if judgement.mismatch:
            cause = self.blame.settle(result, question, judgement)
            return self._origin(cause, index) if cause else None
        self.blame.vouch_for(result.node)
        return self._match_or_inherit(result, index, held, found, lineage)

    def _judge(
        self, node: Node, question: Question, held: BackendTensor, by_record: Judgement | None
    ) -> Judgement:
        if self.report.is_golden:
            return by_record or self._judge_by_record(question.name, None)
        if is_bit_exact(self.backend, node, question.name, held.value):
            return Judgement(0.0)
        replay = self.replay
        from tracediff.verdict.judge import judge

        return judge(replay, question, self.options.tolerance)

    def _judge_by_record(self, name: str, tolerance: Tolerance | None) -> Judgement:
        from tracediff.verdict.recorded import judge_by_record

        whole_model = self._whole_model if self.model and self.report.is_golden else None
        return judge_by_record(self.backend, name, tolerance, whole_model)

    def _match_or_inherit(
        self, result: TensorResult, index: int, held: BackendTensor, found: Scan, lineage: Lineage
    ) -> Origin | None:
        """For a tensor that is right given its inputs."""
        name, precision = result.name, held.precision
        result.verdict = Verdict.MATCH
        if precision.eps:
            precision = max(precision, self.backend.profile.compute)
        is_coarse = self.source.resolution(name) and not lineage.origin
        if not self.options.tolerance and (is_coarse or not lineage.differs(found, precision)):
            return None
        origin = lineage.origin or Origin(True, index, name)
        result.verdict, result.origin = Verdict.INHERITED, origin.name
        return origin

    def _origin(self, cause: str, index: int) -> Origin:
        return self._origins.setdefault(cause, Origin(False, index, cause))

    def _pass_on(self, name: str, node: Node, lineage: Lineage) -> None:
        self._lineages[name] = lineage.through_missing(self._limit(rule_for(node), node, name))

    def _limit(self, rule: Rule, node: Node, name: str) -> float:
        """The least error, in eps, that a replay of the node would allow."""
        header = self.trace.header
        if rule.terms is None:
            return rule.limit
        infos = (header.tensors.get(read) or header.weights.get(read) for read in node.inputs)
        shapes = [info.shape if info else () for info in infos]
        return rule.limit + rule.length_limit(
            rule.count_terms(node, shapes, header.tensors[name].shape)
        )


def _scan(expected: Value, actual: Value) -> Scan:
    if form_difference(expected, actual):
        return INCOMPARABLE
    return scan(as_array(expected), as_array(actual))

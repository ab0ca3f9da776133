"""Writing causes and unchecked tensors into a report."""

from __future__ import annotations

from tracediff.core.errors import OperatorError
from tracediff.core.report import Evidence, Report, TensorResult, Verdict
from tracediff.core.source import Unjudgeable
from tracediff.verdict.judgement import Explain, Judgement
from tracediff.verdict.low_precision import fits_lower_precision
from tracediff.verdict.options import Options

_EVIDENCE_BYTES = 256 << 20


class Ledger:
    def __init__(self, report: Report, options: Options, explain: Explain | None) -> None:
        self._report = report
        self._options = options
        self._evidence_room = _EVIDENCE_BYTES
        self._explain = explain
        self.damaged: list[str] = []
        # Tensors that differ from the trace, and whose nodes the reference could not run.
        self.unreplayed: list[TensorResult] = []
        # Causes that a lower precision's rounding would explain.
        self.fit_lower_precision: set[str] = set()

    def add_note(self, note: str | None) -> None:
        if note and note not in self._report.notes:
            self._report.notes.append(note)

    def add_unchecked(self, result: TensorResult, error: Unjudgeable) -> None:
        result.verdict, result.reason = Verdict.UNCHECKED, str(error)
        if error.damaged:
            self.damaged.append(str(error))
        elif isinstance(error.__cause__, OperatorError):
            self.unreplayed.append(result)

    def add_cause(self, result: TensorResult, judgement: Judgement) -> None:
        result.verdict, result.mismatch = Verdict.CAUSE, judgement.mismatch
        residual, case = judgement.residual, judgement.case
        if residual is not None and self._evidence_room > 0:
            result.evidence = Evidence(residual.expected, residual.actual, residual.wrong)
            self._evidence_room -= 2 * residual.expected.nbytes + residual.wrong.nbytes
        if case is None:
            return
        region = (case.replay.nodes[step] for step in case.replay.region(case.index))
        result.region = tuple(node for node in region if node.op != "Constant")
        if fits_lower_precision(case, judgement.local_error):
            self.fit_lower_precision.add(result.name)
        if self._explain and (explanation := self._explain(case)):
            result.explanation, result.is_reproduced = explanation.text, explanation.is_reproduced
        if self._options.on_cause:
            self._options.on_cause(result, case)

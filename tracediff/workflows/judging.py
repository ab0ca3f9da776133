"""Judging a Source: the one step that every kind of backend comes to."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

from tracediff.core.report import Report
from tracediff.core.source import Source
from tracediff.trace.reader import Trace
from tracediff.verdict.options import Options
from tracediff.verdict.walk import walk_trace

if TYPE_CHECKING:
    from tracediff.explain import Explainer
    from tracediff.models.model import Model
    from tracediff.sources.dumps.dump import Dump


def compare_tensors(
    trace: Trace, source: Source, options: Options, *, model: Model | None = None
) -> Report:
    """Give every tensor its verdict, and every cause its explanation.

    `model` is that of a golden trace, if it is at hand.
    """

    @cache
    def explainer() -> Explainer:
        from tracediff.explain import Explainer  # It imports onnx, which a pass seldom needs.

        return Explainer()

    explain = (lambda case: explainer().explain(case)) if options.explain else None
    report = walk_trace(trace, source, options, model=model, explain=explain)
    if report.causes and not report.is_golden:
        from tracediff.models.provenance import add_provenance

        add_provenance(report.causes, trace.model)
    return report


def compare_dump(
    trace: Trace, dump: Dump, options: Options, *, model: Model | None = None
) -> Report:
    """A file may hold several runners. The report is on the first that does not pass."""
    passes = []
    for runner in (dump, *dump.other_runners):
        report = compare_tensors(trace, runner, options, model=model)
        if not report.passed:
            runner.check_unchanged()
            return report
        passes.append(report)
    return passes[0]

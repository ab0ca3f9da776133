"""The one comparison: walk a trace against a source, then conclude on the whole run."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tracediff.source import Source
from tracediff.trace.reader import Trace
from tracediff.verdict import conclusions
from tracediff.verdict.low_precision import fold_low_precision
from tracediff.verdict.options import Options, Selection
from tracediff.verdict.precision import FLOAT32
from tracediff.verdict.report import Report
from tracediff.verdict.walker import Walk

if TYPE_CHECKING:
    from tracediff.models.model import Model

# Correct float32 runtimes end within about 35 eps of the reference.
_USUAL_DRIFT = 64 * FLOAT32.eps


def compare_tensors(
    trace: Trace,
    source: Source,
    options: Options,
    *,
    model: Model | None = None,
) -> Report:
    """Give every tensor its verdict. `model` is that of a golden trace, if it is at hand."""
    if trace.header.weight_files:
        _ = trace.weight_files  # Refuses changed weights, even if no replay would read them.
    walk = Walk(trace, source, options, model)
    report = walk.run()

    def walk_again(**changes: Any) -> Report:
        plain = replace(options, explain=False, statistics=False, replay_all=False, on_cause=None)
        return Walk(trace, source, replace(plain, **changes), model).run()

    if report.causes:
        conclusions.fold_shared_regions(report, trace)
        if not options.precision and not options.tolerance:
            fold_low_precision(report, walk.findings.fit_lower_precision, walk_again)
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
    conclusions.add_coverage(report, trace, options, walk.findings)
    report.notes[:0] = source.notes
    report.problems[:0] = source.problems
    report.unpaired = source.unpaired
    return report

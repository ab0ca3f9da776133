"""What only the whole run shows: drift, what went unchecked, and other inputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import field

from tracediff.core.dtypes import dtype_named
from tracediff.core.light_dataclass import light_dataclass
from tracediff.core.precision import FLOAT32, precision_of
from tracediff.core.report import Drift, Report, TensorResult, Verdict
from tracediff.core.source import Source
from tracediff.trace.reader import Trace
from tracediff.verdict.backend import BackendTensors
from tracediff.verdict.options import Options
from tracediff.verdict.rules import READ_NO_VALUES

_JUDGED = (Verdict.MATCH, Verdict.CAUSE, Verdict.INHERITED)
# The range of relative L2 errors that suggests other inputs. Such output is unrelated to the right
# one but of about its size, which gives an error near 1.4.
_UNRELATED_ERRORS = 0.3, 2.0


@light_dataclass
class Gaps:
    """What the walk found besides the tensors' verdicts."""

    # Graph inputs, and outputs that are weights, which the source has right.
    right_as_given: set[str] = field(default_factory=set)
    # Dumped graph inputs that are not the trace's.
    other_inputs: list[str] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)
    # Unchecked tensors: those that differ from the trace, and those that may.
    in_doubt: list[TensorResult] = field(default_factory=list)
    random: list[TensorResult] = field(default_factory=list)
    # In order, the tensors with "a NaN" or "an infinity" that the trace does not have.
    non_finite: dict[str, str] = field(default_factory=dict)


def conclude(report: Report, backend: BackendTensors, options: Options, gaps: Gaps) -> None:
    """Add the sentences on the whole run. No tensor's verdict changes."""
    trace, source = backend.trace, backend.source
    results = {result.name: result for result in report.tensors}
    _add_profile(report, backend, options)
    _add_drift(report, trace, results)
    _add_new_non_finite(report, trace, results, gaps)
    _add_other_inputs(report, trace, gaps.other_inputs, source)
    _add_coverage(report, trace, source, options, gaps)
    if options.baseline:
        right = (r.name for r in report.tensors if r.verdict in _JUDGED and not r.shortcut)
        report.gone = [cause.name for cause in options.baseline.gone(right)]
    report.notes[:0] = source.notes
    report.problems[:0] = source.problems
    report.unpaired = source.unpaired


def _add_profile(report: Report, backend: BackendTensors, options: Options) -> None:
    if options.tolerance:
        return
    types = Counter(result.info.dtype for result in report.tensors if "float" in result.info.dtype)
    own = precision_of(dtype_named(types.most_common(1)[0][0])) if types else FLOAT32
    report.profile = backend.profile.summary(own, backend.source.layout())


def _add_drift(report: Report, trace: Trace, results: dict[str, TensorResult]) -> None:
    for output in trace.outputs:
        result = results.get(output)
        if result is None or result.difference is None:
            continue
        start = results.get(result.origin or "")
        if start and start.verdict is not Verdict.CAUSE and start.difference:
            drift = Drift(output, result.difference, start.name, start.difference.relative)
        else:
            drift = Drift(output, result.difference)
        report.drift.append(drift)


def _add_new_non_finite(
    report: Report, trace: Trace, results: dict[str, TensorResult], gaps: Gaps
) -> None:
    """Rounding may explain every step on the way to a NaN, but no output may end as one."""
    if report.new_causes or gaps.other_inputs:
        return
    for output in filter(gaps.non_finite.__contains__, trace.outputs):
        first = results[next(iter(gaps.non_finite))]
        if first.verdict is not Verdict.CAUSE and not results[output].is_known:
            report.failures.append(
                f"{output} has {gaps.non_finite[output]} that the reference does not. The first "
                f"is in {first.name} ({first.node.op}), and no fault was found that explains it."
            )
            return


def _add_coverage(
    report: Report, trace: Trace, source: Source, options: Options, gaps: Gaps
) -> None:
    """What was not checked never counts as a match."""
    if damaged := gaps.damaged:
        more = f" ({len(damaged) - 1} more tensors are damaged too)" if len(damaged) > 1 else ""
        report.problems.append(f"{damaged[0].rstrip('.')}{more}. Write the dump again.")
    if report.new_causes:
        return
    checked = {result.name for result in report.tensors if result.verdict in _JUDGED}
    seen = checked | gaps.right_as_given | {result.name for result in gaps.random}
    uncompared = [name for name in trace.outputs if name not in seen]
    selected = [r for r in report.tensors if options.selection.admits(r.name, r.node)]
    if gaps.in_doubt:
        first = gaps.in_doubt[0]
        report.problems.append(
            f"{first.name} differs from the trace and may hide a fault, but "
            f"{(first.reason or '').rstrip('.')}."
        )
    elif gaps.damaged or source.problems:
        pass  # They say why tensors went uncompared.
    elif not checked and (trace.producers or uncompared):
        reason = next((f": {result.reason}" for result in report.tensors if result.reason), None)
        advice = ". Dump the nodes' outputs under the names that `tracediff show` lists"
        report.problems.append(
            f"no tensor of {report.actual} could be compared{(reason or advice).rstrip('.')}."
        )
    elif selected and not any(result.name in seen for result in selected):
        report.problems.append(
            f"none of the selected tensors could be compared: {_listed([r.name for r in selected])}"
            f" is {selected[0].verdict.value}. Dump them, or select others."
        )
    elif uncompared and not options.allow_partial and not report.failures:
        report.problems.append(
            f"no cause was found, but the graph output {_listed(uncompared)} went uncompared. "
            "Dump it too, or pass --allow-partial to accept what was compared."
        )
    report.uncompared_outputs = uncompared


def _add_other_inputs(report: Report, trace: Trace, dumped: Sequence[str], source: Source) -> None:
    remedy = "Run it on those that `tracediff export` writes, or record with --inputs."
    if dumped:
        report.problems.append(
            f"the backend ran on other inputs than the trace: {_listed(dumped)} differs. {remedy}"
        )
        return
    if source.ran_on_given_inputs or not report.causes:
        return
    suspects = [
        name
        for name in trace.header.inputs
        if name not in source and _all_readers_fail(name, report, trace)
    ]
    if suspects:
        report.notes.append(
            f"Everything that reads {_listed(suspects)} is wrong: the backend may have run on "
            f"other inputs. {remedy}"
        )


def _all_readers_fail(name: str, report: Report, trace: Trace) -> bool:
    def reads_it(result: TensorResult) -> bool:
        return any(name in node.reads for node in (result.node, *result.region))

    readers = [
        result
        for result in report.tensors
        if result.verdict in _JUDGED
        and (result.mismatch or result.node.op not in READ_NO_VALUES)
        and reads_it(result)
    ]
    # One wrong reader alone does not suggest other inputs. It takes a second one, or later nodes
    # that are right for their inputs and so show that the backend works.
    works = report.counts["inherited"] > 0 or len(readers) > 1
    return bool(readers) and all(_is_unrelated(reader, works) for reader in readers)


def _is_unrelated(result: TensorResult, works: bool) -> bool:
    """Whether a wrong tensor looks like the right result for other inputs."""
    mismatch = result.mismatch
    if mismatch is None or result.is_reproduced:
        return False
    # Other sizes give another shape, and two masks or lists of tokens may differ in few places.
    if mismatch.form or result.node.op in ("Cast", "Reshape", "Shape", "Unsqueeze"):
        return True
    least, most = _UNRELATED_ERRORS
    return (
        works and least < (result.local_error or 0) < most and mismatch.wrong > mismatch.total / 4
    )


def _listed(names: Sequence[str]) -> str:
    more = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
    return f"{names[0]}{more}"

"""What only the whole run shows: drift, gaps in coverage, other inputs, one fault seen twice."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

from tracediff.core.report import Drift, Report, TensorResult, Verdict
from tracediff.core.source import Source
from tracediff.trace.reader import Trace
from tracediff.verdict.findings import Ledger
from tracediff.verdict.options import Options
from tracediff.verdict.rules import READ_NO_VALUES

_JUDGED = (Verdict.MATCH, Verdict.CAUSE, Verdict.INHERITED)
# Output made from other inputs is unrelated to the right one, as that of few bugs is.
_UNRELATED_ERROR = 0.3


def add_drift(report: Report, trace: Trace) -> None:
    results = {result.name: result for result in report.tensors}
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


def add_new_nans(report: Report, trace: Trace, poisoned: Collection[str]) -> None:
    """Rounding may explain every step on the way to a NaN, but no output may end as one."""
    results = {result.name: result for result in report.tensors}
    for output in filter(poisoned.__contains__, trace.outputs):
        start = results.get(results[output].origin or output)
        if start and start.verdict is not Verdict.UNCHECKED:
            first = results[next(iter(poisoned))]
            report.failures.append(
                f"{output} has a NaN that the reference does not. The first is in "
                f"{first.name} ({first.node.op}), whose inputs are off by no more than rounding."
            )
            return


def add_coverage(report: Report, trace: Trace, options: Options, findings: Ledger) -> None:
    """What was not checked never counts as a match."""
    if damaged := findings.damaged:
        more = f" ({len(damaged) - 1} more tensors are damaged too)" if len(damaged) > 1 else ""
        report.problems.append(f"{damaged[0].rstrip('.')}{more}. Write the dump again.")
    if report.causes:
        return
    judged = {result.name for result in report.tensors if result.verdict in _JUDGED}
    uncompared = [name for name in trace.outputs if name not in judged and name in trace.producers]
    if not judged:
        reason = next((f" ({result.reason})" for result in report.tensors if result.reason), "")
        report.problems.append(
            f"no tensor of {report.actual} could be compared{reason}. Dump the nodes' outputs "
            "under the names that `tracediff show` lists."
        )
    elif findings.unreplayed and not options.allow_partial:
        first = findings.unreplayed[0]
        report.problems.append(
            f"{first.name} differs from the trace and may hide a fault, but {first.reason}"
        )
    elif uncompared and not options.allow_partial:
        report.problems.append(
            f"no cause was found, but the graph output {_listed(uncompared)} went uncompared. "
            "Dump it too, or pass --allow-partial to accept what was compared."
        )


def add_other_inputs(report: Report, trace: Trace, dumped: Sequence[str], source: Source) -> None:
    remedy = "Run it on those that `tracediff export` writes, or record with --inputs."
    if dumped:
        report.problems.append(
            f"the backend ran on other inputs than the trace: {_listed(dumped)} differs. {remedy}"
        )
        return
    if source.ran_on_given_inputs:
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
    return bool(readers) and all(map(_is_unrelated, readers))


def _is_unrelated(result: TensorResult) -> bool:
    mismatch = result.mismatch
    if mismatch is None or result.is_reproduced:
        return False
    # Other sizes give another shape, and two masks or lists of tokens may differ in few places.
    if mismatch.form or result.node.op in ("Cast", "Reshape", "Shape", "Unsqueeze"):
        return True
    return (result.local_error or 0) > _UNRELATED_ERROR and mismatch.wrong > mismatch.total / 4


def fold_shared_regions(report: Report, trace: Trace) -> None:
    """A fault in an undumped node shows in every dumped tensor that it feeds. Blame the first."""
    if sum(bool(cause.region) for cause in report.causes) < 2:
        return
    missing = {result.name for result in report.tensors if result.verdict is Verdict.MISSING}
    steps = {result.name: step for step, result in enumerate(report.tensors)}
    # Undumped tensors that a right tensor was replayed from, and from which step on that counts:
    # a fault may fade, so a right tensor far down says nothing about the wrong ones before it.
    vouched: dict[str, float] = defaultdict(lambda: math.inf)
    for result in reversed(report.tensors):
        is_right = result.verdict in (Verdict.MATCH, Verdict.INHERITED)
        if result.node.op not in READ_NO_VALUES:
            for name in missing.intersection(result.node.reads):
                since = steps[name] if is_right else vouched[result.name]
                vouched[name] = min(vouched[name], since)
    blamed: dict[str, str] = {}
    withdrawals = {}
    for cause in report.causes:
        made = (name for node in cause.region for name in node.outputs if name)
        suspects = {name for name in made if vouched[name] > steps[cause.name]}
        first = next((blamed[name] for name in sorted(suspects) if name in blamed), None)
        if first is None:
            blamed.update(dict.fromkeys(suspects, cause.name))
        else:
            reason = f"it is computed from undumped nodes that are blamed with {first}"
            withdrawals[cause.name] = reason, first
    report.withdraw(withdrawals)


def _listed(names: Sequence[str]) -> str:
    more = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
    return f"{names[0]}{more}"

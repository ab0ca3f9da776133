"""Comparing a trace with what an --exec command dumps."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from tracediff.backends.command import Command
from tracediff.core.errors import TracediffError
from tracediff.core.report import Report, Verdict
from tracediff.core.source import Source
from tracediff.sources.dumps.listing import NoTensors
from tracediff.trace.reader import Trace
from tracediff.verdict.options import Options
from tracediff.workflows.actual import Actual
from tracediff.workflows.expected import Expected
from tracediff.workflows.judging import compare_tensors

if TYPE_CHECKING:
    pass


def compare_command(expected: Expected, actual: Actual, command: str, options: Options) -> Report:
    trace = expected.trace
    dump = None if actual.place is None else Path(actual.place)
    backend = Command(command, place=dump, timeout=actual.timeout)
    run = backend.execute(expected.model or trace.model, trace.inputs, keep=True)
    failure = str(run.failure or "")
    try:
        source = actual.open_dump(run.dump, trace, run.is_fresh)
    except NoTensors as error:
        place = dump or "$TRACEDIFF_DUMP"
        advice = "Have it dump there, or give the folder that it writes to as ACTUAL."
        raise TracediffError(
            f"the backend wrote nothing to {place}. {failure or advice}"
        ) from error
    except TracediffError as error:
        raise TracediffError("\n".join(filter(None, (str(error), failure)))) from error
    report = compare_tensors(trace, source, options, model=expected.model)
    report.actual = command
    if failure:
        report.problems.insert(0, f"{_where_it_stopped(trace, source, report)} {failure}")
    return report


def _where_it_stopped(trace: Trace, source: Source, report: Report) -> str:
    """The first node after the last tensor that was written whole."""
    unchecked = {result.name for result in report.tensors if result.verdict is Verdict.UNCHECKED}
    stopped = None
    for name in reversed(list(trace)):
        if name in source and name not in unchecked:
            break
        node = trace.producers[name]
        if not node.scope and node.op != "Constant":
            stopped = node
    if stopped is None:
        return "the backend failed after its last node."
    return f"the backend stopped at node {stopped.label} ({stopped.op})."

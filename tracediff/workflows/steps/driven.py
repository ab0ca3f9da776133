"""Judging a backend that tracediff runs itself, once for each step."""

from __future__ import annotations

from collections.abc import Callable

from tracediff.backends.kept import KeptSessions
from tracediff.backends.source import LiveSource
from tracediff.core.errors import TracediffError
from tracediff.core.report import Report
from tracediff.core.source import Source
from tracediff.trace.reader import Trace
from tracediff.workflows.steps.course import CannotFollow, Course
from tracediff.workflows.steps.ledger import Ledger
from tracediff.workflows.steps.slips import Slack, find_slip, growing_axis, where_it_differs


def judge_on_recorded_inputs(
    trace: Trace, judge: Callable[[Trace], Report], ledger: Ledger
) -> None:
    for number in ledger.numbers():
        ledger.add(number, _judged(judge, trace.run(number), number))


def judge_on_own_state(
    trace: Trace,
    backend: KeptSessions,
    course: Course,
    judge: Callable[[Trace], Report],
    ledger: Ledger,
) -> None:
    """Each step is fed the backend's own state and token, or after a fault the reference's."""
    for number in ledger.numbers():
        run = trace.run(0)
        if number:
            try:
                run = course.reference(course.due())
            except CannotFollow as reason:
                ledger.give_up(number, str(reason))
                return
        backend.latest = None
        report = _judged(judge, run, number)
        ledger.add(number, report)
        source: Source | None = None
        if backend.latest and not report.failures and not ledger.has_wrong_state(number):
            source = LiveSource(backend, backend.latest, run)
        course.end_step(run, source)
        ledger.divergence_note = course.divergence_note


def _judged(judge: Callable[[Trace], Report], run: Trace, number: int) -> Report:
    try:
        report = judge(run)
    except TracediffError as error:
        if not number:
            raise
        raise TracediffError(f"in step {number}, {error}") from error
    if number and run.header.generation:
        _explain_caches(report, run, run.header.generation["carried"], number)
    return report


def _explain_caches(report: Report, run: Trace, carried: dict[str, str], number: int) -> None:
    """Where a cache is wrong only in the part that earlier steps made, say so, and how."""
    inputs = {output: name for name, output in carried.items()}
    for cause in report.causes:
        name = inputs.get(cause.name.removeprefix(cause.node.scope))
        if name is None or cause.evidence is None:
            continue
        past, made = run[name], cause.evidence
        if (axis := growing_axis(past, made.expected)) is None:
            continue
        right, held, wrong = (
            each.take(range(past.shape[axis]), axis)
            for each in (made.expected, made.actual, made.wrong)
        )
        if Slack().same(past, right) and wrong.sum() == made.wrong.sum():
            slip = find_slip(right, held, Slack(), axis, {})
            cause.explanation = (
                f"step {number}: {name}, as {carried[name]} shows it, is not step {number - 1}'s "
                f"{carried[name]}; {slip or where_it_differs(right, held, Slack(), axis)}"
            )
            cause.is_reproduced = bool(slip)

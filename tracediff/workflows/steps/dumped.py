"""Judging a dump that has a folder for each run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import chain
from typing import NamedTuple

from tracediff.core.dtypes import Value
from tracediff.core.errors import TracediffError
from tracediff.core.report import Report
from tracediff.sources.dumps.dump import Dump
from tracediff.trace.reader import Trace
from tracediff.verdict.baseline import KnownCause
from tracediff.workflows.steps.course import CannotFollow, Course
from tracediff.workflows.steps.handover import Handover
from tracediff.workflows.steps.ledger import Ledger

# Opens one run of a dump, under the names and in the forms of a run of the trace.
Opener = Callable[[Trace], Dump]
# Judges a source against a run, under the ledger's options.
Judge = Callable[[Trace, Dump], Report]

# A dump may go on past the trace's last step, with gaps of up to this many steps. Each step in a
# gap costs a run of the reference.
_MOST_SKIPPED = 16


class _Trial(NamedTuple):
    """A step's report on one guess at the inputs that the backend did not dump."""

    feeds: dict[str, Value]
    source: Dump
    report: Report
    known: dict[tuple[str, str], KnownCause]

    def severity(self) -> tuple[int, int]:
        return len(self.report.causes), self.report.not_reached


def judge_dumped_runs(
    runs: Mapping[int, Opener],
    is_numbered: bool,
    trace: Trace,
    course: Course | None,
    judge: Judge,
    ledger: Ledger,
) -> None:
    """`runs` are by their numbers in the dump if it `is_numbered`, and else by their steps."""
    if is_numbered:
        runs = _counted_from_0(runs, trace, judge, ledger)
    last = trace.run_count - 1
    for number in sorted(runs):
        if course and last < number <= last + _MOST_SKIPPED:
            last = number
    if surplus := [number for number in runs if number > last]:
        ledger.problems.append(
            f"{ledger.actual} has a run {min(surplus)}, and the trace has none to judge it by. "
            "Record as many as the backend runs."
        )
    ledger.extend_to(last + 1)
    for number in ledger.numbers(from_start=course is not None):
        if course is None or number == 0:
            run = trace.run(number)
            source = _opened(runs[number], run, number) if number in runs else None
            if source is not None and ledger.wants(number):
                ledger.add(number, judge(run, source))
        else:
            try:
                run, source = _follow(runs.get(number), course, judge, ledger)
            except CannotFollow as reason:
                ledger.give_up(number, str(reason))
                return
        if source is None:
            ledger.add_missing(number)
        if course:
            course.end_step(run, source)
            course.has_wrong_state |= ledger.has_wrong_state(number)
            ledger.divergence_note = course.divergence_note


def _opened(opener: Opener, run: Trace, number: int) -> Dump:
    try:
        return opener(run)
    except TracediffError as error:
        raise TracediffError(f"in step {number}, {error}") from error


def _follow(
    opener: Opener | None, course: Course, judge: Judge, ledger: Ledger
) -> tuple[Trace, Dump | None]:
    """Judge a step after the first, and return the run and the source that it came to."""
    number, due = course.number, course.due()
    if opener is None:
        return course.reference(due), None
    run = opened_against = course.reference(due)
    source = _opened(opener, run, number)
    handover = Handover(course, due, source, ledger.options)
    if not handover.has_wrong_state:
        run = course.reference(handover.feeds)
    handover.check_caches_in_outputs(run)
    course.has_wrong_state |= handover.has_wrong_state
    if ledger.wants(number) and ledger.add_handover(number, handover, run):
        return run, source
    handover.check_can_be_run()

    feeds = _with_exact_state(handover, course)
    if not ledger.wants(number):
        return course.reference(feeds), source
    # An input that was not dumped is a guess. No node is blamed if another guess clears it.
    before, best = ledger.known_so_far(), None
    for guess in chain([{}], handover.other_guesses()):
        ledger.forget_all_but(before)
        run = course.reference(feeds | guess)
        if not run.is_same_recording(opened_against):
            source, opened_against = _opened(opener, run, number), run
        tried = _Trial(feeds | guess, source, judge(run, source), ledger.known_so_far())
        best = min(best or tried, tried, key=_Trial.severity)
        if not best.report.causes:
            break
    assert best is not None
    ledger.forget_all_but(best.known)
    run, source, report = course.reference(best.feeds), best.source, best.report
    if report.new_causes and handover.assumed and not course.has_wrong_state:
        more = f" and {len(handover.assumed) - 1:,} more" * (len(handover.assumed) > 1)
        report.notes.append(
            f"The dump lacks {handover.assumed[0]}{more}, taken to follow from the step before. "
            "If the backend fed the step anything else, that is the fault. Dump the inputs to see."
        )
    ledger.add(number, report)
    return run, source


def _with_exact_state(handover: Handover, course: Course) -> dict[str, Value]:
    """The feeds, with the reference's state where the backend's is known to a few digits only."""
    coarse = [name for name in handover.assumed if course.seen.get(course.origin_of(name) or "")]
    right = course.right_feeds() if coarse and not course.has_wrong_state else handover.feeds
    return handover.feeds | {name: right[name] for name in coarse}


def _counted_from_0(
    runs: Mapping[int, Opener], trace: Trace, judge: Judge, ledger: Ledger
) -> Mapping[int, Opener]:
    """The runs by their steps.

    A dump whose first folder is 1 either counts from 1 or lacks step 0. That folder is taken for
    the step that it matches better.
    """
    if min(runs) != 1:
        return runs
    if max(runs) != trace.run_count:
        with ledger.tentatively():
            first, second = (
                judge(run, runs[1](run)).counts["match"]
                for run in (trace.run(0), trace.run(min(1, trace.run_count - 1)))
            )
        if second > first:
            return runs
    ledger.notes.append("The dump counts its runs from 1, and this report from 0.")
    return {number - 1: opener for number, opener in runs.items()}

"""Comparing a trace that has several runs, with any kind of backend."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tracediff.core.errors import TracediffError
from tracediff.core.report import Report
from tracediff.core.source import Source
from tracediff.models.feeds.generation import Generation
from tracediff.sources.dumps.dump import Dump
from tracediff.sources.dumps.listing import NoTensors
from tracediff.sources.dumps.several import DumpedRun, split_runs
from tracediff.trace.reader import Trace
from tracediff.verdict.options import Options
from tracediff.workflows.actual import Actual, dump_place
from tracediff.workflows.expected import Expected
from tracediff.workflows.judging import compare_dump
from tracediff.workflows.steps.course import Course
from tracediff.workflows.steps.dumped import judge_dumped_runs
from tracediff.workflows.steps.ledger import Ledger

if TYPE_CHECKING:
    from tracediff.backends.backend import Backend
    from tracediff.backends.command import Command

# Compares one run with a backend, or with a converted model, under some options.
CompareRun = Callable[[Expected, Options, "Backend | None"], Report]


class StepComparison:
    """Has one method for each kind of backend. `only` is the one step to judge, if any."""

    def __init__(
        self, expected: Expected, actual: Actual, options: Options, only: int | None
    ) -> None:
        self._expected, self._trace, self._actual = expected, expected.trace, actual
        self._ledger = Ledger(self._trace, options, only)
        generation = self._trace.header.generation
        self._course = Course(expected, Generation(**generation)) if generation else None
        # The first run that was opened, which has shown the conventions of the dump.
        self._earlier: Source | None = None

    def with_dump(self, place: Any) -> Report:
        ledger = self._ledger
        is_list = isinstance(place, list | tuple) and all(isinstance(p, Mapping) for p in place)
        runs = split_runs(place if is_list else dump_place(place), self._trace, self._actual.names)
        if not runs:
            # Something that is not a dump at all gets its own message.
            self._actual.open_dump(place, self._trace.run(ledger.only or 0))
            if ledger.only is None and not ledger.options.allow_partial:
                raise TracediffError(
                    f"the dump holds one run, and {self._trace.label} has "
                    f"{self._trace.run_count:,}. Dump each into its own folder, step_0, step_1 and "
                    "so on, or say which step this is with --step N."
                )
        label = str(place) if isinstance(place, Path | str) else "the given tensors"
        return self._judge_dumped(runs or {ledger.only or 0: place}, label, is_numbered=bool(runs))

    def with_command(self, command: Command, compare_run: CompareRun) -> Report:
        """A command that dumps several runs generates by itself. Any other is run for each step."""
        from tracediff.workflows.live.command import compare_command

        if self._course is None:
            return self.on_recorded_inputs(command, compare_run)
        first = self._trace.run(0)
        command.steps = self._trace.run_count
        run = command.execute(self._expected.model or first.model, first.inputs, keep=True)
        command.steps = 1
        try:
            runs = split_runs(run.dump, self._trace, self._actual.names, run.is_fresh)
        except NoTensors:
            runs = {}
        if len(runs) > 1:
            if run.failure:
                self._ledger.problems.append(f"the backend stopped early. {run.failure}")
            return self._judge_dumped(runs, command.name)

        def compare(expected: Expected, options: Options, _: Backend | None) -> Report:
            done = None if expected.trace.run_number else run
            return compare_command(expected, self._actual, command, options, done)

        return self.on_recorded_inputs(command, compare)

    def with_runtime(self, runtime: Backend, compare_run: CompareRun) -> Report:
        from tracediff.backends.kept import KeptSessions
        from tracediff.workflows.steps.driven import judge_on_own_state

        with KeptSessions(runtime, self._expected.model or self._trace.model) as kept:
            # A golden output's bound covers the rounding of one run, not of all the steps before
            # it, so each such step is fed the trace's state.
            is_fed = self._ledger.only is not None or self._trace.header.outputs_only
            if self._course is None or is_fed:
                return self.on_recorded_inputs(kept, compare_run)
            judge = partial(self._compare_run, kept, compare_run)
            judge_on_own_state(self._trace, kept, self._course, judge, self._ledger)
        return self._ledger.report()

    def on_recorded_inputs(self, backend: Backend | None, compare_run: CompareRun) -> Report:
        """Feed each step the trace's inputs, and not the backend's own state."""
        from tracediff.workflows.steps.driven import judge_on_recorded_inputs

        judge = partial(self._compare_run, backend, compare_run)
        judge_on_recorded_inputs(self._trace, judge, self._ledger)
        return self._ledger.report()

    def _compare_run(self, backend: Backend | None, compare_run: CompareRun, run: Trace) -> Report:
        options = self._ledger.options_for(run)
        return compare_run(replace(self._expected, trace=run), options, backend)

    def _judge_dumped(
        self, runs: Mapping[int, DumpedRun], label: str, is_numbered: bool = True
    ) -> Report:
        ledger = self._ledger
        ledger.actual = label
        openers = {number: partial(self._open, run) for number, run in runs.items()}
        judge_dumped_runs(openers, is_numbered, self._trace, self._course, self._judge, ledger)
        return ledger.report()

    def _open(self, place: Any, run: Trace) -> Dump:
        dump = self._actual.open_dump(place, run, earlier=self._earlier)
        dump.ran_on_given_inputs = bool(self._actual.command) and self._earlier is None
        self._earlier = dump if self._earlier is None else self._earlier
        return dump

    def _judge(self, run: Trace, dump: Dump) -> Report:
        return compare_dump(run, dump, self._ledger.options_for(run), model=self._expected.model)

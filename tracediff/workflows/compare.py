"""The comparison: open the expected side, get the backend's tensors, and judge them.

Each kind of backend is imported only when it is used, to keep a small comparison quick.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tracediff.core.files import named_folder
from tracediff.core.light_dataclass import light_dataclass
from tracediff.core.report import Report
from tracediff.trace.reader import Trace
from tracediff.verdict.options import Options
from tracediff.workflows.actual import Actual
from tracediff.workflows.drift_limit import DriftLimit
from tracediff.workflows.expected import Expected, open_expected
from tracediff.workflows.judging import compare_dump
from tracediff.workflows.recording.inputs import Inputs

if TYPE_CHECKING:
    from tracediff.backends.backend import Backend
    from tracediff.models.model import Model
    from tracediff.reference.recording import Progress

OUTPUTS = Path("outputs")


@contextmanager
def open_comparison(
    expected: Any,
    actual: Actual,
    inputs: Inputs,
    *,
    model: str | None = None,
    variant: str | None = None,
    step: int | None = None,
    progress: Progress | None = None,
) -> Iterator[Comparison]:
    # First, so that a runtime is imported in its process while the trace is opened in this one.
    with actual.backend() or nullcontext() as backend:
        converted = actual.converted_model()
        opened = open_expected(
            expected,
            inputs,
            model=model,
            variant=variant,
            converted=converted,
            dump=actual.place,
            progress=progress,
        )
        yield Comparison(opened, actual, backend, converted, step)


@light_dataclass
class Comparison:
    """Both sides, opened."""

    expected: Expected
    actual: Actual
    backend: Backend | None
    converted: Model | None
    # The one run to judge, of a trace that has several.
    step: int | None = None

    def run(self, options: Options, max_drift: float | None = None) -> Report:
        limit = DriftLimit(max_drift)
        if self.expected.trace.has_several_runs:
            report = self._run_steps(options)
        else:
            self.expected.trace.run(self.step or 0)  # Refuses a step that it does not have.
            report = self._run_once(self.expected, options, self.backend)
        report.notes[:0] = self.expected.notes
        if options.baseline and options.baseline.is_updated:
            options.baseline.update_from(report)
        limit.apply(report, self.expected.trace)
        return report

    def _run_once(self, expected: Expected, options: Options, backend: Backend | None) -> Report:
        """Get the backend's tensors in the way that it has, and judge them."""
        trace, actual = expected.trace, self.actual
        if self.converted:
            from tracediff.workflows.conversion.compare import compare_conversion

            return compare_conversion(trace, self.converted, options, backend)
        if backend is None:
            dump = actual.open_dump(_dump_place(actual, trace), trace)
            return compare_dump(trace, dump, options, model=expected.model)
        from tracediff.backends.command import Command
        from tracediff.workflows.live.command import compare_command
        from tracediff.workflows.live.compare import compare_live

        if isinstance(backend, Command):
            return compare_command(expected, actual, backend, options)
        return compare_live(trace, backend, options, actual.repeat, model=expected.model)

    def _run_steps(self, options: Options) -> Report:
        from tracediff.workflows.steps.compare import StepComparison

        steps = StepComparison(self.expected, self.actual, options, self.step)
        if self.converted:
            return steps.on_recorded_inputs(self.backend, self._run_once)
        if self.backend is None:
            return steps.with_dump(_dump_place(self.actual, self.expected.trace))
        from tracediff.backends.command import Command

        if isinstance(self.backend, Command):
            return steps.with_command(self.backend, self._run_once)
        return steps.with_runtime(self.backend, self._run_once)


def _dump_place(actual: Actual, trace: Trace) -> Any:
    return named_folder(OUTPUTS, trace.name) if actual.place is None else actual.place

"""Judging what a live backend gives for a trace's model, or for a part of it."""

from __future__ import annotations

import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from tracediff.backends.backend import Backend
from tracediff.backends.outputs import Outputs
from tracediff.backends.source import Edge, LiveSource
from tracediff.core.dtypes import Value
from tracediff.core.report import Report, TensorResult
from tracediff.core.source import Source
from tracediff.models.model import Model
from tracediff.trace.reader import Trace
from tracediff.verdict.options import Options, Selection
from tracediff.workflows.judging import compare_tensors


@dataclass
class LiveJudge:
    """Call it with a run's outputs to get the report on them. LiveSource has `fed` and `given`."""

    backend: Backend
    trace: Trace
    options: Options
    # The model of a golden trace, which holds none.
    model: Model | None = None
    # An earlier run with many tensors. The conventions that its files showed hold for later runs.
    earlier: Source | None = None

    def __call__(
        self,
        outputs: Outputs,
        *,
        fed: Collection[Edge] = (),
        given: Mapping[str, Value] | None = None,
    ) -> Report:
        return self.verdict_on(self.source(outputs, fed=fed, given=given))

    def source(
        self,
        outputs: Outputs,
        *,
        fed: Collection[Edge] = (),
        given: Mapping[str, Value] | None = None,
    ) -> Source:
        return LiveSource(
            self.backend, outputs, self.trace, earlier=self.earlier, fed=fed, given=given
        )

    def verdict_on(self, source: Source) -> Report:
        return compare_tensors(self.trace, source, self.options, model=self.model)

    def with_options(self, **changes: object) -> LiveJudge:
        return replace(self, options=replace(self.options, **changes))  # type: ignore[arg-type]

    def for_outputs(self) -> LiveJudge:
        """The same rules, for a run of which only the verdict on its outputs is wanted."""
        return self.with_options(
            selection=Selection(),
            replay_all=False,
            statistics=False,
            explain=False,
            on_cause=None,
            baseline=None,
        )


@contextmanager
def scratch_trace(
    model: Model, feeds: Mapping[str, Value], outputs_only: bool = False
) -> Iterator[Trace]:
    """A trace that lasts for the block."""
    from tracediff.reference.recording import record_trace  # It imports h5py.

    with (
        tempfile.TemporaryDirectory(prefix="tracediff-", ignore_cleanup_errors=True) as folder,
        record_trace(model, feeds, Path(folder, "trace.h5"), outputs_only=outputs_only) as trace,
    ):
        yield trace


def describe_cause(cause: TensorResult) -> str:
    """Such as `'logits' is wrong in 3 of 1,000 elements`."""
    mismatch = cause.mismatch
    if mismatch is None or mismatch.form:
        text = f"{cause.name!r} is wrong" + (f" ({mismatch.form})" if mismatch else "")
    else:
        text = f"{cause.name!r} is wrong in {mismatch.wrong:,} of {mismatch.total:,} elements"
    return f"{text}: {cause.explanation}" if cause.explanation else text


def describe_wrong(report: Report) -> str:
    """What a report with status 1 has found first."""
    found = [*map(describe_cause, report.causes[:1]), *report.failures]
    return "; ".join(text.rstrip(".") for text in found)

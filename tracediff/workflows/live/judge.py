"""Judging what a live backend gives for a trace's model, or for a part of it."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from tracediff.backends.backend import Backend
from tracediff.backends.outputs import Outputs
from tracediff.backends.source import Edge, LiveSource
from tracediff.core.dtypes import Value
from tracediff.core.forms import as_array, form_difference
from tracediff.core.report import Report, TensorResult
from tracediff.core.scan import scan
from tracediff.core.source import Source, Unjudgeable
from tracediff.models.model import Model
from tracediff.trace.reader import Trace
from tracediff.verdict.options import Options, Selection
from tracediff.workflows.judging import compare_tensors

# Results this many eps apart are the same result, but for the order of a last few operations.
_SAME = 8
# A drift in relative L2 that no float type's rounding gives unless the model amplifies it, and by
# how much the drifts of two right runs may differ.
_CHAOTIC, _DRIFTS_VARY = 0.05, 2


@dataclass
class LiveJudge:
    backend: Backend
    trace: Trace
    options: Options
    # That of a golden trace.
    model: Model | None = None
    # A source with many tensors, which has shown the conventions of a command's files.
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


def are_the_same(
    one: Mapping[str, Value], other: Mapping[str, Value], names: Iterable[str]
) -> bool:
    """Whether two runs gave the same values, so that one verdict must serve for both."""
    try:
        return all(
            name in one and name in other and _same(one[name], other[name]) for name in names
        )
    except Unjudgeable:
        return False


def is_lost_in_drift(untouched: Source, exposed: Report, trace: Trace) -> bool:
    """Whether outputs are no further off than a run that is right node by node shows they can be.

    Some models grow rounding without bound, as where the phase of a faint signal flips. Their
    outputs then say nothing about a fusion, and a replay of the whole model would blame one.
    """
    drifts = {drift.output: drift.difference.relative for drift in exposed.drift}
    if exposed.causes or not _CHAOTIC < max(drifts.values(), default=0.0) < math.inf:
        return False
    try:
        for name in trace.outputs:
            if name not in untouched or form_difference(trace[name], untouched[name]):
                return False
            off = scan(as_array(trace[name]), as_array(untouched[name])).relative
            if not off <= _DRIFTS_VARY * drifts.get(name, 0.0):
                return False
    except Unjudgeable:
        return False
    return True


def _same(one: Value, other: Value) -> bool:
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_same, one, other))
    if not isinstance(one, np.ndarray) or not isinstance(other, np.ndarray):
        return type(one) is type(other) and one == other
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    if one.dtype in (np.float32, np.float64):
        return np.allclose(one, other, _SAME * np.finfo(one.dtype).eps, 0, equal_nan=True)
    return np.array_equal(one, other)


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

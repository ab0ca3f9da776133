"""Running a loaded model again on inputs of another shape, where the model leaves sizes open.

Open sizes of 16 or more are quartered, and smaller ones grow by one. Many backends compile for the
first shape that they meet, and refuse that. Two sizes are then exchanged, which a backend that
keeps stale shapes gets wrong in silence.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from tracediff.backends.backend import Session
from tracediff.backends.decoys import decoy_feeds
from tracediff.backends.expose import exposed_outputs, tensor_names, with_open_sizes
from tracediff.backends.failure import BackendFailure
from tracediff.backends.outputs import Outputs
from tracediff.core.dtypes import Value, format_shape
from tracediff.core.errors import TracediffError
from tracediff.core.report import BackendFault, Report, TensorResult
from tracediff.models.model import Model
from tracediff.workflows.live.bisect import fault_of, search
from tracediff.workflows.live.closeness import (
    are_plainly_right,
    are_the_same,
    is_as_right,
    is_lost_in_drift,
)
from tracediff.workflows.live.faults import add_faults
from tracediff.workflows.live.judge import LiveJudge, describe_cause, scratch_trace

# Smaller sizes keep the reference quick, and a power of two keeps them divisible by strides.
_SHRINK, _SMALLEST_SHRUNK = 4, 16

# For each input, its open axes with their symbols.
_OpenAxes = dict[str, dict[int, str]]
# By symbol.
_Sizes = dict[str, int]
_Values = dict[str, Value]


@dataclass(frozen=True)
class SecondRun:
    feeds: dict[str, Value]
    expected: dict[str, Value]
    result: Outputs | BackendFailure

    @property
    def is_refused(self) -> bool:
        return isinstance(self.result, BackendFailure) and self.result.kind == "refused"

    @property
    def is_plainly_right(self) -> bool:
        return isinstance(self.result, Outputs) and are_plainly_right(self.result, self.expected)

    @property
    def shapes(self) -> str:
        arrays = [(name, feed) for name, feed in self.feeds.items() if hasattr(feed, "shape")]
        listed = ", ".join(f"{name}{format_shape(feed.shape)}" for name, feed in arrays[:3])
        return listed + " and more" * (len(arrays) > 3)


class SecondShape:
    """Other inputs for a model. The reference runs on them at once, while the backend loads."""

    def __init__(self, model: Model, feeds: Mapping[str, Value]) -> None:
        self._model, self._feeds = model, feeds
        self._axes = axes = _open_axes(model, feeds)
        self._sizes = {s: feeds[n].shape[axis] for n in axes for axis, s in axes[n].items()}
        leading = {symbols[0] for symbols in axes.values() if 0 in symbols}
        # The inputs and right outputs of the shape that is tried first.
        self.usual = self._first_valid(_other_sizes(self._sizes, leading))

    def run(self, session: Session) -> SecondRun | None:
        """None if the model, as the reference runs it, takes none of the shapes that are tried."""
        first = _run(session, *self.usual) if self.usual else None
        if first and first.is_refused and (other := self._first_valid(_same_count(self._sizes))):
            again = _run(session, *other)
            if not again.is_refused and not again.is_plainly_right:
                return again
        return first

    def _first_valid(self, choices: Iterable[_Sizes]) -> tuple[_Values, _Values] | None:
        """The inputs and the right outputs, for the first sizes that the reference can run."""
        for chosen in choices:
            from tracediff.reference.evaluator import Reference  # Slow, and not always needed.

            feeds = dict(self._feeds)
            for name, symbols in self._axes.items():
                sizes = {axis: chosen[symbol] for axis, symbol in symbols.items()}
                feeds[name] = _resized(feeds[name], sizes)
            with suppress(TracediffError):
                return feeds, Reference(self._model).run(feeds)
        return None


def _run(session: Session, feeds: _Values, expected: _Values) -> SecondRun:
    try:
        return SecondRun(feeds, expected, session.run(feeds))
    except BackendFailure as failure:
        return SecondRun(feeds, expected, failure)


def add_second_shape(report: Report, run: SecondRun, judge: LiveJudge) -> None:
    """A refusal is not a fault: many backends compile for the first shape that they meet."""
    if isinstance(run.result, BackendFailure) and run.is_refused:
        report.notes.append(f"The backend refuses a second shape, {run.shapes}: {run.result.words}")
        return
    faults: list[BackendFault] = []
    if not run.is_plainly_right:
        with scratch_trace(judge.trace.model, run.feeds) as trace:
            second = replace(judge.for_outputs(), trace=trace)
            explained = second.with_options(explain=judge.options.explain)
            faults = _faults(run, judge.trace.inputs, explained)
    worded = (fault._replace(words=f"for {run.shapes}, {fault.words}") for fault in faults)
    add_faults(report, worded, judge.options.baseline)
    if not faults:
        report.notes.append(f"No fault shows on a second shape, {run.shapes}.")


def _faults(run: SecondRun, first: Mapping[str, Value], judge: LiveJudge) -> list[BackendFault]:
    """Do both runs again with tensors exposed, then see whether a fresh session goes wrong too."""
    backend, trace, model = judge.backend, judge.trace, judge.trace.model
    exposed = list(map(with_open_sizes, exposed_outputs(model, tensor_names(model), trace)))
    causes: list[TensorResult] = []
    with suppress(BackendFailure), backend.load(model, exposed) as session:
        session.run(first)
        source = judge.source(session.run(run.feeds))
        report = judge.verdict_on(source)
        causes = report.causes
        if not causes and isinstance(run.result, Outputs):
            untouched = judge.source(run.result)
            is_right = is_as_right(untouched, source, report, judge)
            if is_right or is_lost_in_drift(untouched, report, trace):
                return []
    symptom = run.result if isinstance(run.result, BackendFailure) else judge(run.result)
    if not causes and isinstance(symptom, Report) and symptom.exit_status != 1:
        return []
    try:
        fresh = backend.run(model, run.feeds)
    except BackendFailure as failure:
        return [search(judge, failure).fault._replace(when="second shape")]
    is_stale = not isinstance(run.result, Outputs) or (
        not are_the_same(fresh, run.result, model.outputs) and judge(fresh).exit_status != 1
    )
    when = "second run" if is_stale else "second shape"
    if causes:
        return [
            BackendFault(
                "wrong", when, (*c.region, c.node), describe_cause(c), c.local_error or 0.0
            )
            for c in causes
        ]
    if is_stale:
        return [fault_of(symptom, (), when)]
    found = search(judge, symptom)
    return [] if found.symptom is None else [found.fault._replace(when=when)]


def _other_sizes(sizes: _Sizes, leading: set[str]) -> Iterator[_Sizes]:
    """All sizes changed, and then only some: models declare sizes open that really are fixed."""
    choices: list[Callable[[str], bool]] = [
        lambda symbol: True,
        # Not the colour channels, say.
        lambda symbol: symbol in leading or sizes[symbol] >= _SMALLEST_SHRUNK,
        lambda symbol: symbol in leading,
        lambda symbol: symbol not in leading,
    ]
    tried = [sizes]
    for changes in choices:
        other = {s: _other_size(size) if changes(s) else size for s, size in sizes.items()}
        if other not in tried:
            tried.append(other)
            yield other


def _same_count(sizes: _Sizes) -> Iterator[_Sizes]:
    """The last two sizes exchanged, or one doubled and the other halved."""
    if len(sizes) > 1 and all(sizes.values()):
        *_, (one, a), (other, b) = sizes.items()
        if a != b:
            yield sizes | {one: b, other: a}
        elif a % 2 == 0:
            yield sizes | {one: a * 2, other: b // 2}


def _open_axes(model: Model, feeds: Mapping[str, Value]) -> _OpenAxes:
    """Unnamed axes of one place and size are taken for one, as those of ids and their mask are."""
    return {
        value.name: {
            axis: dim.dim_param or f"{axis}:{size}"
            for axis, (dim, size) in enumerate(
                zip(value.type.tensor_type.shape.dim, feeds[value.name].shape, strict=False)
            )
            if not dim.HasField("dim_value") or dim.dim_value < 0
        }
        for value in model.inputs
        if isinstance(feeds[value.name], np.ndarray)
    }


def _other_size(size: int) -> int:
    return size // _SHRINK if size >= _SMALLEST_SHRUNK else size + (size > 0)


def _resized(value: Value, sizes: Mapping[int, int]) -> Value:
    """Cut short, or lengthened with other values: equal samples would hide their being mixed up."""
    for axis, size in sizes.items():
        while size > value.shape[axis] > 0:
            value = np.concatenate([value, decoy_feeds({"": value})[""]], axis)
        value = value.take(range(size), axis) if size else value
    return value

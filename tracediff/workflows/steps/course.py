"""Following a backend through a generation, where it may take other tokens than the trace."""

from __future__ import annotations

import shutil
import tempfile
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from tracediff.core.dtypes import Value, is_floats
from tracediff.core.errors import OperatorError
from tracediff.core.forms import as_array, form_difference
from tracediff.core.source import Resolution, Source, Unjudgeable
from tracediff.models.feeds.generation import Generation, is_placeholder, last_scores
from tracediff.trace.reader import Trace
from tracediff.workflows.expected import Expected


class CannotFollow(Exception):
    """There is no reference for a step. The message is the reason."""


class Course:
    """What the backend has read and made so far, and the reference's run for its next step.

    That run is the trace's while the backend takes the trace's tokens. After another token it is
    recorded anew, on the backend's tokens and the reference's own state, so that drift still adds
    up over the steps. Once a fault has made the backend's state wrong, it is recorded on that
    state, so that later steps are not blamed for it.
    """

    def __init__(self, expected: Expected, generation: Generation) -> None:
        self.generation = generation
        self._trace, self._model = expected.trace, expected.model
        # The number of the step to come, and the trace's own run of it if it has one.
        self.number = 0
        self.recorded: Trace | None = None
        # The last step: the backend's inputs and outputs, or the reference's where it gave none.
        self.feeds: dict[str, Value] = {}
        self.outputs: dict[str, Value] = {}
        # The outputs that the backend did give, each with the rounding of its stored values.
        self.seen: dict[str, Resolution] = {}
        self.has_wrong_state = False
        # A sentence on the first step in which the backend took another token than the reference.
        self.divergence_note: str | None = None
        # The reference's runs of the last step and of the step to come.
        self._last: Trace = self._trace
        self._next: Trace | None = None

    def is_derived(self, name: str) -> bool:
        """Whether an input follows from the last step. Only a stream's new data does not."""
        generation = self.generation
        return bool(generation.tokens) or name in generation.carried or name in generation.counters

    def due(self) -> dict[str, Value]:
        """The inputs that the backend should have, given its own last step."""
        return self.generation.next_feeds(self.feeds, self.outputs) | self._new_stream_inputs()

    def right_feeds(self) -> dict[str, Value]:
        """The inputs that follow from the reference's last step."""
        return self.generation.next_feeds(self._last.inputs, self._last) | self._new_stream_inputs()

    def reference(self, feeds: Mapping[str, Value]) -> Trace:
        """The run against which a step on `feeds` is judged. Raises CannotFollow."""
        own = {name: cast_like(value, self.feeds[name]) for name, value in feeds.items()}
        feeds = own
        if not self.has_wrong_state:
            feeds = self.right_feeds()
            if tokens := self.generation.tokens:
                feeds[tokens] = own[tokens]
        if self._next is None or not are_equal(self._next.inputs, feeds):
            run = self.recorded
            self._next = (
                run if run is not None and are_equal(run.inputs, feeds) else self._record(feeds)
            )
        return self._next.with_inputs(own)

    def end_step(self, run: Trace, source: Source | None) -> None:
        """`run` is what the step was judged against. `source` has what the backend made."""
        if self._next is not None:
            self._note_divergence(self._next)
        self._last, self._next = run if self._next is None else self._next, None
        self.number += 1
        is_recorded = self.number < self._trace.run_count
        self.recorded = self._trace.run(self.number) if is_recorded else None
        self.feeds, self.outputs, self.seen = run.inputs, {}, {}
        made = [*self.generation.carried.values(), *filter(None, [self.generation.logits])]
        for name in made:
            self.outputs[name] = run[name]
            with suppress(Unjudgeable):
                if source is not None and name in source and self._can_be_fed(name, source[name]):
                    self.outputs[name], self.seen[name] = source[name], source.resolution(name)

    def origin_of(self, name: str) -> str | None:
        """The last step's output that an input takes over; None if the input keeps its value."""
        output = self.generation.carried.get(name)
        return (
            None if not output or is_placeholder(self.outputs[output], self.feeds[name]) else output
        )

    def _can_be_fed(self, name: str, value: Value) -> bool:
        """Whether the next step can follow from a backend's output: not if its form is wrong."""
        right = self.outputs[name]
        if name == self.generation.logits or not isinstance(right, np.ndarray):
            return not form_difference(right, value)
        is_alike = isinstance(value, np.ndarray) and is_floats(value) == is_floats(right)
        return is_alike and value.ndim == right.ndim

    def _new_stream_inputs(self) -> dict[str, Value]:
        names = [name for name in self.feeds if not self.is_derived(name)]
        if not names:
            return {}
        if (run := self.recorded) is None:
            raise CannotFollow("the trace has no inputs for it. Record more steps")
        return {name: run[name] for name in names}

    def _note_divergence(self, run: Trace) -> None:
        tokens, logits = self.generation.tokens, self.generation.logits
        if self.divergence_note or self.has_wrong_state or not tokens or not logits:
            return
        scores, taken = last_scores(self._last[logits]), run[tokens].ravel()
        for row, token in zip(scores[-len(taken) :], taken, strict=True):
            if token != row.argmax():
                self.divergence_note = (
                    f"In step {self.number} the backend takes the token {token}. The reference "
                    f"takes {row.argmax()}, whose score leads by {row.max() - row[token]:.2g}. "
                    "From there on, the steps are judged on the backend's own tokens."
                )
                return

    def _record(self, feeds: Mapping[str, Value]) -> Trace:
        from tracediff.reference.recording import record_trace

        is_golden = self._trace.header.outputs_only
        if is_golden and self._model is None:
            raise CannotFollow("its inputs are not the trace's. Name the model with -m")
        folder = tempfile.mkdtemp(prefix="tracediff-")
        try:
            run = record_trace(
                self._model or self._trace.model,
                feeds,
                Path(folder, "step.h5"),
                outputs_only=is_golden,
                borrows_model=True,
            )
        except BaseException as error:
            shutil.rmtree(folder, ignore_errors=True)
            if isinstance(error, OperatorError):
                reason = f"the reference cannot run on the backend's inputs ({error})"
                raise CannotFollow(reason) from error
            raise
        weakref.finalize(run.file, shutil.rmtree, folder, ignore_errors=True)
        run.label, run.header.generation = self._trace.label, self._trace.header.generation
        return run


def cast_like(value: Value, like: Value) -> Value:
    """`value` in the type of `like`. A backend may hold floats and integers in other widths."""
    is_array = isinstance(value, np.ndarray) and isinstance(like, np.ndarray)
    return value.astype(like.dtype, copy=False) if is_array else value


def are_equal(one: Mapping[str, Value], other: Mapping[str, Value]) -> bool:
    return all(
        not form_difference(value, other[name])
        and np.array_equal(as_array(value), as_array(other[name]), equal_nan=is_floats(value))
        for name, value in one.items()
    )

"""The runs of a recording: one, one for each set of inputs, or the steps of a generation."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tracediff.core.dtypes import Value
from tracediff.core.errors import TracediffError
from tracediff.models.feeds.carried import carried_tensors, plan_generation
from tracediff.models.feeds.declared import DeclaredInput
from tracediff.models.feeds.generation import Generation
from tracediff.models.feeds.make import make_feeds
from tracediff.models.places.locate import Located
from tracediff.workflows.recording.inputs import Inputs

_MOST_RUNS = 10_000


class Schedule:
    """`first` are the feeds of run 0, and `next_feeds` gives those of each later run in turn."""

    def __init__(self, located: Located, inputs: Inputs) -> None:
        self._located, self._request = located, inputs.request
        sets = _given_sets(located, inputs)
        self._sets = list(sets.values())
        self.names = list(sets) if len(sets) > 1 else []
        self.count = inputs.steps or len(sets)
        if self.count > _MOST_RUNS:
            raise TracediffError(f"a trace holds at most {_MOST_RUNS:,} runs. Ask for fewer.")
        self._number = 0
        self.generation: Generation | None = None
        if inputs.steps is None and not inputs.carry:
            self.first, self.notes = self._feeds_of(0)
        else:
            self._start_generation(inputs)
        self._feeds = self.first

    def next_feeds(self, outputs: Mapping[str, Value]) -> dict[str, Value] | None:
        self._number += 1
        if self._number == self.count:
            return None
        if self.generation is None:
            return self._feeds_of(self._number)[0]
        # An output may be a weight, or an input that is handed back.
        made = ChainMap[str, Value](dict(outputs), self._feeds, self._located.model.weights)  # type: ignore[arg-type]
        self._feeds = self._checked(self.generation.next_feeds(self._feeds, made))
        if not self.generation.tokens:
            self._feeds |= self._next_chunk(self.generation)
        return self._feeds

    def _feeds_of(
        self, number: int, carried: Mapping[str, str] | None = None
    ) -> tuple[dict[str, Value], list[str]]:
        try:
            return make_feeds(self._located, self._sets[number], self._request, carried or {})
        except TracediffError as error:
            if not self.names:
                raise
            raise TracediffError(f"in the set {self.names[number]}, {error}") from error

    def _start_generation(self, inputs: Inputs) -> None:
        model = self._located.model
        if inputs.steps is None and not self.names:
            raise TracediffError("--carry joins several steps. Say how many: --steps N.")
        carried = carried_tensors(model, inputs.carry)
        self.first, self.notes = self._feeds_of(0, carried)
        self.generation = generation = plan_generation(model, carried, self.first)
        if self.names and generation.tokens:
            raise TracediffError(
                f"a generation starts from one prompt, and there are {len(self.names):,} sets of "
                "inputs. Name one of them, or drop --steps to get one run of each."
            )
        if self.names and self.count > len(self.names):
            raise TracediffError(
                f"--steps is {self.count:,}, but there are only {len(self.names):,} sets of "
                "inputs, one a step. Ask for fewer steps."
            )
        del self.names[self.count :]
        name, output = next(iter(carried.items()))
        more = f" (and {len(carried) - 1:,} more such pairs)" * (len(carried) > 1)
        token = f", and the best token of {generation.logits} as {generation.tokens}"
        self.notes.append(
            f"Each step takes the last one's {output} as {name}{more}"
            f"{token * bool(generation.tokens)}."
        )

    def _next_chunk(self, generation: Generation) -> dict[str, Value]:
        """A stream's new inputs: the next set, or else other generated ones beside those given."""
        if self.names:
            feeds, _ = self._feeds_of(self._number, generation.carried)
        else:
            request = self._request
            if self._sets[0] is not None or request or not self._located.inputs:
                request = replace(request, seed=(request.seed or 0) + self._number)
            feeds, _ = make_feeds(self._located, self._sets[0], request, generation.carried)
        derived = generation.carried | generation.counters
        return {name: value for name, value in feeds.items() if name not in derived}

    def _checked(self, feeds: dict[str, Value]) -> dict[str, Value]:
        for declared in map(DeclaredInput.of, self._located.model.inputs):
            try:
                declared.accept(feeds[declared.name])
            except TracediffError as error:
                raise TracediffError(
                    f"step {self._number} cannot follow step {self._number - 1}: "
                    f"{str(error).partition('. Give')[0]}. Check the pairs of --carry, or export "
                    "the model with that size left open."
                ) from error
        return feeds


def _given_sets(located: Located, inputs: Inputs) -> Mapping[str, Mapping[str, Any] | None]:
    given = inputs.given
    if isinstance(given, Path):
        from tracediff.workflows.recording.input_sets import InputReader

        return InputReader(located.model, inputs.request).sets(given)
    if given is None or isinstance(given, Mapping):
        return {"": given}
    return {str(number): each for number, each in enumerate(given)}

"""A paired dump as the source of a comparison."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property

import ml_dtypes
import numpy as np

from tracediff.core.dtypes import Array, Value, is_float
from tracediff.core.graph import TensorInfo
from tracediff.core.source import FULL_RESOLUTION, Resolution, Source, Unjudgeable
from tracediff.sources.dumps.conventions.evidence import ConventionSamples, sample_distance
from tracediff.sources.dumps.conventions.headerless import Headerless
from tracediff.sources.dumps.conventions.layout import AmbiguousLayout, LayoutConvention
from tracediff.sources.dumps.conventions.shapes import Shapes
from tracediff.sources.dumps.conventions.types import Types, as_written
from tracediff.sources.dumps.entry import Entry, Items
from tracediff.sources.dumps.formats.memory import MappingItem
from tracediff.sources.dumps.listing import Listing
from tracediff.sources.dumps.naming.collisions import Attribution, settle
from tracediff.sources.dumps.naming.pairing import EntryPairing, Group
from tracediff.sources.dumps.provenance import Provenance
from tracediff.trace.reader import Trace

# The error that a backend piles up, in units of its type's precision.
_ROUNDINGS = 8
# A difference counts as inherited if one of the last few tensors had a fair part of it.
_MOST_LOOKED_BACK = 8
_MOST_GROWTH = 30


class Dump(Source):
    def __init__(
        self,
        listing: Listing,
        pairing: EntryPairing,
        trace: Trace,
        layout: str | None,
        provenance: Provenance,
        known: Collection[str],
    ) -> None:
        used = {entry.label for entry in pairing.used()}
        _leave_out_weights(pairing, trace)
        self._groups = pairing.groups
        names = (name for name in (*trace.header.tensors, *trace.outputs) if name in self._groups)
        super().__init__(dict.fromkeys(names), listing.label)
        self.notes += pairing.notes
        self.problems += listing.problems
        self.unpaired += [entry.label for entry in listing.entries if entry.label not in used]
        self._trace = trace
        self._attributions: dict[int, Attribution] = {}
        self._samples = ConventionSamples(trace, pairing, self.notes, provenance, known)
        self._headerless = Headerless(self._samples)
        self._types = Types(self._samples)
        # Looking at a mapping's value can mean computing it; a file's header is nearly free.
        looks_ahead = not isinstance(listing.entries[0], MappingItem)
        self._shapes = Shapes(
            self._samples, LayoutConvention(self._samples, self._stored, layout), looks_ahead
        )
        self._note_collisions()

    def __getitem__(self, name: str) -> Value:
        try:
            return self._fitted(name, self._entry(name))
        except AmbiguousLayout:
            self._add_problem("The layout of headerless files is unclear. Give it with --layout.")
            raise

    def resolution(self, name: str) -> Resolution:
        group = self._groups.get(name)
        if group is None or all(entry.has_header for entry in group.entries):
            return FULL_RESOLUTION
        with suppress(Unjudgeable):
            return self._headerless.resolution(name, self._entry(name))
        return FULL_RESOLUTION

    def distance_from_trace(self) -> float:
        """The mean over all tensors that have an entry to themselves."""
        distances = [self._distance(name) for name in self._uncollided]
        return sum(distances) / max(len(distances), 1)

    def _drift_before(self, group: Group) -> float:
        """How far from the trace's the last tensors before the group's end already are."""
        end = max(self._places.get(name, 0) for name in group.tensors)
        count = bisect_left(self._uncollided, end, key=self._places.__getitem__)
        earlier = self._uncollided[max(count - _MOST_LOOKED_BACK, 0) : count]
        return max(map(self._distance, earlier), default=0.0)

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self._trace)}

    @cached_property
    def _uncollided(self) -> list[str]:
        return [name for name, _, _ in self._samples.entries(lambda info: True)]

    def _distance(self, name: str) -> float:
        try:
            return self._measure(name, self._groups[name].entries[0])[0]
        except Unjudgeable:
            return 1.0

    def _entry(self, name: str) -> Entry:
        group = self._groups[name]
        if len(group.tensors) == len(group.entries) == 1:
            return group.entries[0]
        if id(group) not in self._attributions:
            self._attributions[id(group)] = self._settle(group)
        attribution = self._attributions[id(group)]
        if name not in attribution.held:
            raise Unjudgeable(attribution.reason)
        return attribution.held[name]

    def _settle(self, group: Group) -> Attribution:
        attribution = settle(group, self._measure)
        # An earlier difference is judged where it begins. A new one would be judged nowhere.
        unexplained = attribution.unexplained
        if unexplained and unexplained > _MOST_GROWTH * self._drift_before(group):
            self._add_problem(f"A fault may hide where {attribution.reason}.")
        return attribution

    def _measure(self, name: str, entry: Entry) -> tuple[float, float]:
        if name not in self._trace:
            weight = self._trace.model.weights[name]
            stored = entry.read(self._trace.header.weights[name])
            return sample_distance(weight, as_written(stored, weight.dtype, entry)), 0.0
        info = self._trace.info(name)
        if not info.is_tensor:
            return 1.0, 0.0
        form = entry.form(info) if entry.has_header else None
        if form and math.prod(form.shape) != math.prod(info.shape):
            entry.read(info)  # Raises if it is damaged.
            return 1.0, 0.0
        try:
            value = self._fitted(name, entry)
        except Unjudgeable:
            if entry.has_header:
                raise
            return 1.0, 0.0  # The size of another tensor.
        if not isinstance(value, np.ndarray):
            return 1.0, 0.0
        coarseness = 0.0 if entry.has_header else self._headerless.resolution(name, entry).relative
        if is_float(value.dtype):
            coarseness += float(ml_dtypes.finfo(value.dtype).eps)
        return sample_distance(self._trace[name], value), min(_ROUNDINGS * coarseness, 0.02)

    def _fitted(self, name: str, entry: Entry) -> Value:
        if not self._trace.info(name).is_tensor:
            return self._container(name, entry)
        value = self._stored(name, entry)
        if not isinstance(value, np.ndarray):
            return value
        return self._shapes.fit(name, value, entry)

    def _stored(self, name: str, entry: Entry) -> Value:
        """A tensor in the trace's type where a convention allows, but shaped as it is stored."""
        if entry.has_header:
            value = entry.read(self._trace.info(name))
        else:
            value = self._headerless.read(name, entry)
        return self._types.fit(name, value, entry) if isinstance(value, np.ndarray) else value

    def _container(self, name: str, entry: Entry) -> Value:
        info = self._trace.info(name)
        if not isinstance(entry, Items):
            value = entry.read(info)
            if isinstance(value, np.ndarray) and not isinstance(entry, MappingItem):
                raise Unjudgeable(
                    f"{entry.label} holds one tensor, not a {info.dtype}. Write a sequence as "
                    "NAME.0, NAME.1 and so on"
                )
            return value
        expected = self._trace[name]
        likes = (
            expected + expected[-1:] * len(entry.items) if expected else [None] * len(entry.items)
        )
        return [_item(item, like) for item, like in zip(entry.items, likes, strict=False)]

    def _note_collisions(self) -> None:
        groups = {id(g): g for g in self._groups.values() if len(g.tensors) + len(g.entries) > 2}
        if groups:
            tensors = sum(len(group.tensors) for group in groups.values())
            files = sum(len(group.entries) for group in groups.values())
            largest = max(groups.values(), key=lambda group: len(group.tensors))
            self.notes.append(
                f"Names collide: {tensors:,} tensor{'s' * (tensors != 1)} and {files:,} "
                f"file{'s' * (files != 1)}, such as {largest.entries[0].label}, pair only where "
                "values tell them apart. Keep whole names in the file names, percent-encoded, or "
                "give --names."
            )

    def _add_problem(self, sentence: str) -> None:
        if sentence not in self.problems:
            self.problems.append(sentence)


def _item(entry: Entry, like: Value) -> Array:
    if not entry.has_header:
        raise Unjudgeable(f"{entry.label} has no header, which the items of a sequence need")
    dtype = like.dtype if isinstance(like, np.ndarray) else None
    return as_written(entry.read(TensorInfo("sequence", ())), dtype, entry)


def _leave_out_weights(pairing: EntryPairing, trace: Trace) -> None:
    """A weight stays in a collision only if a file there could be it."""
    weights = trace.header.weights
    for name in [name for name in pairing.groups if name not in trace]:
        group = pairing.groups.pop(name)
        forms = (entry.form(weights[name]) for entry in group.entries if entry.has_header)
        if len(group.tensors) > 1 and all(not f or f.shape != weights[name].shape for f in forms):
            group.tensors.remove(name)

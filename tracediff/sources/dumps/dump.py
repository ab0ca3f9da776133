"""A paired dump as the source of a comparison."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property
from itertools import chain, islice
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import numpy as np

from tracediff.core.dtypes import Array, Value, float_limits, is_float
from tracediff.core.errors import TracediffError
from tracediff.core.graph import TensorInfo
from tracediff.core.source import FULL_RESOLUTION, Resolution, Source, Unjudgeable
from tracediff.sources.dumps.ages import age_of, left_over
from tracediff.sources.dumps.conventions.evidence import ConventionSamples, sample_distance
from tracediff.sources.dumps.conventions.layout import NHWC_NOTE, AmbiguousLayout, LayoutConvention
from tracediff.sources.dumps.conventions.shapes import Shapes
from tracediff.sources.dumps.conventions.types import Types, as_written
from tracediff.sources.dumps.copies import Copy, agree
from tracediff.sources.dumps.entry import Entry, Items
from tracediff.sources.dumps.formats.memory import MappingItem
from tracediff.sources.dumps.fused_names import FusedNames
from tracediff.sources.dumps.listing import Listing
from tracediff.sources.dumps.naming.pairing import EntryPairing, Group
from tracediff.sources.dumps.provenance import Provenance
from tracediff.trace.reader import Trace

if TYPE_CHECKING:
    from tracediff.sources.dumps.conventions.headerless import Headerless
    from tracediff.sources.dumps.naming.collisions import Attribution

# The error that a backend piles up, in units of its type's precision.
_ROUNDINGS = 8
# A difference counts as inherited if one of the last few tensors had a fair part of it.
_MOST_LOOKED_BACK = 8
_MOST_GROWTH = 30
_FUSED_NOTE = "Fused results are filed under the name of their first node"
_TWO_RUNS = "Delete the files of the earlier run, or name the folder or file of one run."


class Dump(Source):
    def __init__(
        self,
        listing: Listing,
        pairing: EntryPairing,
        copies: Mapping[str, list[Copy]],
        trace: Trace,
        layout: str | None,
        provenance: Provenance,
        known: Collection[str],
    ) -> None:
        used = {entry.label for entry in pairing.used()}
        for copy in chain.from_iterable(copies.values()):
            used |= {copy.entry.label, copy.place}
        _leave_out_weights(pairing, trace)
        super().__init__({}, listing.label)
        self.notes += listing.notes + pairing.notes
        self.problems += listing.problems
        self.unpaired += [entry.label for entry in listing.entries if entry.label not in used]
        # The further backends in one file, all of which must pass.
        self.other_runners: list[Dump] = []
        self._groups = pairing.groups
        self._copies = copies
        self._trace = trace
        self._attributions: dict[int, Attribution] = {}
        self._samples = ConventionSamples(trace, pairing, self.notes, provenance, known)
        self._types = Types(self._samples)
        # Looking at a mapping's value can mean computing it; a file's header is nearly free.
        looks_ahead = not isinstance(listing.entries[0], MappingItem)
        self._shapes = Shapes(
            self._samples, LayoutConvention(self._samples, self._stored, layout), looks_ahead
        )
        # A runtime was asked for each tensor by its name, and must give that one.
        filed = () if provenance is Provenance.RUNTIME else self._groups
        self._fused = FusedNames(trace, filed, self._read_ahead)
        self._ahead: dict[str, Value] = {}
        self._peeked: WeakValueDictionary[Entry, Array] = WeakValueDictionary()
        self._filed_as = cache(self._find_filed)
        self._has_other_inputs = cache(self._differs_in_inputs)
        self._ages = {
            name: age
            for name, _, entry in self._samples.entries(lambda info: True)
            if provenance is Provenance.STORED and entry.path and (age := age_of(entry.path))
        }
        self._left_over = left_over(self._ages, trace)
        self._note_collisions()
        self._report_left_over()

    def __getitem__(self, name: str) -> Value:
        filed = self._filed_as(name)
        if filed is None:
            raise KeyError(name)
        try:
            value = self._ahead.pop(filed) if filed in self._ahead else self._read(filed)
        except Unjudgeable as error:
            # An input has no verdict of its own, in which this would show.
            if error.damaged and name not in self._trace.producers:
                self._add_problem(f"{error}. Write it again, or delete it.")
            raise
        if (entry := self._entry(filed)).has_header:
            return value
        try:
            self._headerless.check_digits(name, value, entry)
        except Unjudgeable as error:
            # An inner tensor is judged with the nodes after it, but nothing follows an output.
            if name in self._trace.outputs:
                self._add_problem(f"{error}.")
            raise
        return value

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._filed_as(name) is not None

    def __iter__(self) -> Iterator[str]:
        names = dict.fromkeys((*self._trace.header.tensors, *self._trace.outputs))
        return filter(self.__contains__, names)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def resolution(self, name: str) -> Resolution:
        filed = self._filed_as(name)
        if filed is None or all(entry.has_header for entry in self._groups[filed].entries):
            return FULL_RESOLUTION
        with suppress(Unjudgeable):
            return self._headerless.resolution(filed, self._entry(filed))
        return FULL_RESOLUTION

    def is_mapped(self, name: str) -> bool:
        entry = self._samples.single.get(name)
        return bool(entry and entry.is_mapped)

    def peek(self, name: str) -> Array:
        entry = self._samples.single[name]
        self._peeked[entry] = array = entry.read(self._trace.info(name))
        return array

    def check_unchanged(self) -> None:
        """Raise if a file has been written to since the dump was opened."""
        for name, age in self._ages.items():
            entry = self._groups[name].entries[0]
            if age_of(entry.path) != age:
                raise TracediffError(
                    f"{entry.label} changed while it was compared. Wait for the backend to finish."
                )

    def _find_filed(self, name: str) -> str | None:
        """The name under which the dump holds a tensor."""
        if name in self._groups:
            is_own = self._fused.held_under(name) == name and not self._is_idle_mask(name)
            return name if is_own else None
        filed = self._fused.filed_as(name)
        if filed and not any(note.startswith(_FUSED_NOTE) for note in self.notes):
            self.notes.append(f"{_FUSED_NOTE}, as {name} is under {filed}.")
        return filed

    def _is_idle_mask(self, name: str) -> bool:
        """A backend need not compute the mask of a Dropout that nothing reads, and many do not."""
        node = self._trace.producers.get(name)
        if node is None or node.op != "Dropout" or name == node.outputs[0]:
            return False
        if name in self._trace.outputs or name in self._read_by_nodes:
            return False
        with suppress(Unjudgeable):
            value, right = self._read(name), self._trace[name]
            return not (np.array_equal(value, right) and value.dtype == right.dtype)
        return True

    @cached_property
    def _headerless(self) -> Headerless:
        from tracediff.sources.dumps.conventions.headerless import Headerless

        return Headerless(self._samples)

    @cached_property
    def _read_by_nodes(self) -> set[str]:
        return {name for node in self._trace.nodes for name in node.reads}

    def _read_ahead(self, filed: str) -> Value:
        """Keeps the value for the comparison, which asks for it next: text is slow to read."""
        self._ahead = {filed: self._read(filed)}
        return self._ahead[filed]

    def _read(self, filed: str) -> Value:
        entry = self._entry(filed)
        if filed in self._left_over:
            raise Unjudgeable(f"{entry.label} is left from an earlier run")
        try:
            value = self._fitted(filed, entry)
        except AmbiguousLayout:
            self._add_problem("The layout of headerless files is unclear. Give it with --layout.")
            raise
        for copy in self._copies.get(filed, ()):
            if not self._has_other_inputs(copy.place) and not self._agree(
                filed, value, entry, copy.entry
            ):
                reason = f"{entry.label} and {copy.entry.label} both claim {filed}, and differ"
                if not any(_TWO_RUNS in problem for problem in self.problems):
                    self.problems.append(f"{reason}. {_TWO_RUNS}")
                raise Unjudgeable(reason)
        return value

    def _agree(self, name: str, value: Value, entry: Entry | None, copy: Entry) -> bool:
        own = self._headerless.resolution(name, entry) if entry else FULL_RESOLUTION
        try:
            other = self._fitted(name, copy)
        except Unjudgeable:
            return False
        return agree(value, other, (own, self._headerless.resolution(name, copy)))

    def _differs_in_inputs(self, place: str) -> bool:
        """Whether the copies in a place come from a run on other inputs than the trace's."""
        for name in self._trace.header.inputs if place else ():
            for copy in self._copies.get(name, ()):
                if copy.place == place and not self._agree(
                    name, self._trace[name], None, copy.entry
                ):
                    self._add_problem(
                        f"{self.label} also holds runs on other inputs than the trace's. Record "
                        "them all, with --steps or a folder of --inputs, or name one run's folder."
                    )
                    return True
        return False

    def _report_left_over(self) -> None:
        for name, newer in islice(self._left_over.items(), 1):
            more = len(self._left_over) - 1
            self.problems.append(
                f"{self._entry(name).label}{f' (and {more:,} more)' * bool(more)} is older than "
                f"{self._entry(newer).label}, so it is left from an earlier run. Empty "
                f"{self.label} and run the backend again."
            )

    def layout(self) -> str | None:
        return "nhwc" if NHWC_NOTE in self.notes else None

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
            return self._measure(self._fused.held_under(name), self._groups[name].entries[0])[0]
        except Unjudgeable:
            return 1.0

    def _entry(self, name: str) -> Entry:
        if entry := self._samples.single.get(name):
            return entry
        group = self._groups[name]
        if id(group) not in self._attributions:
            self._attributions[id(group)] = self._settle(group)
        attribution = self._attributions[id(group)]
        if name not in attribution.held:
            raise Unjudgeable(attribution.reason)
        return attribution.held[name]

    def _settle(self, group: Group) -> Attribution:
        from tracediff.sources.dumps.naming.collisions import settle

        attribution = settle(group, self._measure)
        # An inherited difference is judged where it began. A new one here would go unjudged.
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
            coarseness += float(float_limits(value.dtype).eps)
        return sample_distance(self._trace[name], value), min(_ROUNDINGS * coarseness, 0.02)

    def _fitted(self, name: str, entry: Entry) -> Value:
        if not self._trace.info(name).is_tensor:
            return self._container(name, entry)
        value = self._stored(name, entry)
        return self._shapes.fit(name, value, entry) if isinstance(value, np.ndarray) else value

    def _stored(self, name: str, entry: Entry) -> Value:
        """A tensor in the trace's type where a convention allows, but shaped as it is stored."""
        value: Value = self._peeked.get(entry)
        if not entry.has_header:
            value = self._headerless.read(name, entry)
        elif value is None:
            value = entry.read(self._trace.info(name))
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
    """Keep a weight among the colliding names only if one of the files could hold it."""
    weights = trace.header.weights
    for name in [name for name in pairing.groups if name not in trace]:
        group = pairing.groups.pop(name)
        forms = (entry.form(weights[name]) for entry in group.entries if entry.has_header)
        if len(group.tensors) > 1 and all(not f or f.shape != weights[name].shape for f in forms):
            group.tensors.remove(name)

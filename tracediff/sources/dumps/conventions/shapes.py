"""Conventions of shape: NHWC, flat buffers, a dropped batch axis, scalars as `(1,)`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache, cached_property

import numpy as np

from tracediff.core.dtypes import Array
from tracediff.sources.dumps.conventions.evidence import ConventionSamples, holds, only_exception
from tracediff.sources.dumps.conventions.layout import (
    NHWC_NOTE,
    LayoutConvention,
    from_channels_last,
    is_cubic,
    order_matters,
)
from tracediff.sources.dumps.conventions.packing import Packing, Shape, readings
from tracediff.sources.dumps.conventions.unit_axes import is_padded, rightly_padded
from tracediff.sources.dumps.entry import Entry
from tracediff.sources.dumps.provenance import Provenance


class Shapes:
    """Undoes what holds across the dump, and leaves any other shape as it is stored.

    Unless `looks_ahead`, no other tensor is touched until one differs from the trace.
    """

    def __init__(
        self, samples: ConventionSamples, layout: LayoutConvention, looks_ahead: bool
    ) -> None:
        self._samples = samples
        self._trace = samples.trace
        self._layout = layout
        self._looks_ahead = looks_ahead or bool(layout.stated)
        self._packs = cache(self._vote_on_packing)

    def fit(self, name: str, array: Array, entry: Entry) -> Array:
        if self._samples.provenance is Provenance.RUNTIME and entry.has_header:
            return array
        shape = self._trace.info(name).shape
        if array.shape == shape and not self._may_be_odd_one_out(shape):
            return array
        is_trusted = array.shape == shape and not self._looks_ahead
        if is_trusted and not (is_cubic(shape) and self._layout.looks_channels_last(name, array)):
            return array
        self._looks_ahead = True
        if is_padded(shape, array.shape) and name in self._rightly_padded:
            self._samples.note("Some inner tensors are stored with four axes, padded with 1.")
            return array.reshape(shape)
        ways = readings(shape, array.shape)
        if not entry.has_header and array.size == math.prod(shape):
            orders = {False, len(shape) == 4}
        else:
            orders = {last for last, packing in ways if self._allows(name, packing)}
        if not orders:
            return array
        if self._layout.is_channels_last(name, array, orders, entry):
            self._samples.note(NHWC_NOTE)
            return from_channels_last(array, shape)
        if False not in orders:
            return array
        if array.shape == shape and self._keeps_batch_alone(name, shape):
            self._samples.note(f"Only {name} keeps its batch axis, so it has one too many.")
            return array[np.newaxis]
        return array if array.shape == shape else array.reshape(shape)

    def _may_be_odd_one_out(self, shape: Shape) -> bool:
        """Whether the trace's own shape may be wrong, as the only one to break a convention."""
        if len(shape) == 4:
            return order_matters(shape) or shape[0] == 1
        is_batched = len(shape) > 1 and shape[0] == 1
        return is_batched and self._looks_ahead and bool(self._packs(Packing.BATCHLESS))

    def _allows(self, name: str, packing: Packing) -> bool:
        if packing is Packing.WHOLE:
            return True
        is_input = name not in self._trace.producers
        verdict = self._packs(packing)
        # `[1,N]` stored as `[N]` fits both; only the first is reported.
        if verdict and (packing is Packing.BATCHLESS or not self._is_implied(name, packing)):
            self._samples.note(packing.value)
        return is_input or verdict is not False

    def _is_implied(self, name: str, packing: Packing) -> bool:
        shape = self._trace.info(name).shape
        other = Packing.FLAT if packing is Packing.BOXED else Packing.BATCHLESS
        return other.of(shape) == packing.of(shape) and bool(self._packs(other))

    def _vote_on_packing(self, packing: Packing) -> bool | None:
        """A reduction that drops its axis, and hands that on, must not pass for a convention."""
        if packing.value in self._samples.known:
            return True
        fewest = self._samples.fewest_witnesses
        shapes = (self._trace.info(name).shape for name in self._trace.header.inputs)
        if packing is Packing.BATCHLESS and not any(shape[:1] == (1,) for shape in shapes):
            return False
        votes = self._packing_votes(packing)
        if packing is Packing.FLAT:
            # With one long axis, a flat tensor is merely squeezed.
            telling = holds(vote for name, vote in votes if self._has_two_long_axes(name))
            if telling is False:
                return False
            votes = self._packing_votes(packing)
            if telling:
                return sum(vote for _, vote in votes) >= fewest
        return holds((vote for _, vote in votes), fewest)

    def _has_two_long_axes(self, name: str) -> bool:
        return sum(size > 1 for size in self._trace.info(name).shape) > 1

    def _packing_votes(self, packing: Packing) -> Iterator[tuple[str, bool]]:
        first, doubted = True, None
        for name, info, form in self._samples.forms(packing.shows_in):
            packings = {one for _, one in readings(info.shape, form.shape)}
            if packing in packings and first:
                first = False
                # The first to have the form may be an Unsqueeze or Reshape that did nothing.
                idle = form.shape in self._samples.operand_shapes(name)
                idle = idle and packing is not Packing.BOXED
                if idle and self._samples.provenance is Provenance.COMMAND:
                    doubted = info.shape  # Those that only hand this shape on show no more.
                yield name, not idle
            elif packings and info.shape != doubted:
                yield name, packing in packings

    def _keeps_batch_alone(self, name: str, shape: Shape) -> bool:
        return (
            len(shape) > 1
            and shape[0] == 1
            and bool(self._packs(Packing.BATCHLESS))
            and self._only_batched == name
        )

    @cached_property
    def _rightly_padded(self) -> set[str]:
        return rightly_padded(self._samples)

    @cached_property
    def _only_batched(self) -> str | None:
        return only_exception(self._trace.outputs, self._packing_votes(Packing.BATCHLESS))

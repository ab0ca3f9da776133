"""Whether a dump holds tensors of four axes as NCHW or as NHWC."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain, islice

import numpy as np

from tracediff.core.dtypes import Array
from tracediff.core.graph import TensorInfo
from tracediff.core.source import Unjudgeable
from tracediff.sources.dumps.conventions.evidence import (
    ConventionSamples,
    holds,
    only_exception,
    sample_distance,
)
from tracediff.sources.dumps.conventions.packing import Shape, readings
from tracediff.sources.dumps.entry import Entry

NHWC_NOTE = "Tensors of four axes are stored as NHWC."

_MOST_READ_FOR_LAYOUT = 16
# Contents show a layout if they are this much nearer in it. Few elements can be so by chance.
_CLEARLY_NEARER = 0.7
_CLEARLY_NEARER_WHEN_FEW = 0.1
_FEW_ELEMENTS = 200


class LayoutConvention:
    """Shapes tell where they can, and otherwise values. `stated` overrules both."""

    def __init__(
        self, samples: ConventionSamples, values: Callable[[str, Entry], Array], stated: str | None
    ) -> None:
        self._samples = samples
        self._trace = samples.trace
        self._values = values
        self.stated = stated

    def is_channels_last(self, name: str, array: Array, orders: set[bool], entry: Entry) -> bool:
        """`orders` has the answers that the stored shape allows."""
        shape = self._trace.info(name).shape
        if len(shape) != 4 or (orders == {False} and array.shape != shape):
            return False
        if len(orders) == 2 and not order_matters(shape):
            return False
        if name not in self._trace.producers:
            return orders == {True} or (True in orders and self._input_is_last(name, array))
        if self._channels_last is None:
            if len(orders) == 2 and not entry.has_header:
                self._check_layout_is_idle(name, array, entry)
            return orders == {True}
        if not self._channels_last:
            return False
        if orders == {True} or (len(orders) == 2 and self.stated):
            return True
        if len(orders) == 2 and self.looks_channels_last(name, array) is not False:
            return True
        if self._only_channels_first != name:
            return False
        self._samples.note(f"Only {name} is stored as NCHW, so it is judged as NHWC too.")
        return True

    def _input_is_last(self, name: str, array: Array) -> bool:
        looks = self.looks_channels_last(name, array)
        return bool(self._channels_last) if looks is None else looks

    def _check_layout_is_idle(self, name: str, array: Array, entry: Entry) -> None:
        shape = self._trace.info(name).shape
        if not np.array_equal(array.reshape(shape), from_channels_last(array, shape)):
            raise AmbiguousLayout(
                f"neither the shape nor the values of {entry.label} show whether it is NCHW or "
                "NHWC. Say which with --layout"
            )

    @cached_property
    def _channels_last(self) -> bool | None:
        if self.stated:
            return self.stated == "nhwc"
        if NHWC_NOTE in self._samples.known:
            return True
        by_shape = self._holds_as_layout(self._layout_votes_by_shape)
        if by_shape is not None:
            return by_shape
        votes = list(self._layout_votes_by_contents(_MOST_READ_FOR_LAYOUT, enough=5))
        if len(votes) == 1 and any(self._samples.forms(_has_order)):
            return False  # One tensor's values do not overrule its header.
        if votes:
            return self._holds_as_layout(lambda: iter(votes))
        inputs = self._layout_votes_by_contents(_MOST_READ_FOR_LAYOUT, inputs=True)
        return holds(vote for _, vote in inputs)

    def _holds_as_layout(self, votes: Callable[[], Iterator[tuple[str, bool]]]) -> bool | None:
        verdict = holds((vote for _, vote in votes()), self._samples.fewest_witnesses)
        if not verdict:
            return verdict
        # A Transpose that does nothing also gives NHWC, but no convolution would work on it.
        ops = [self._samples.op(name) for name, vote in votes() if vote]
        return ops[0] != "Transpose" or any("Conv" in op or "Pool" in op for op in ops)

    @cached_property
    def _only_channels_first(self) -> str | None:
        by_shape = dict(self._layout_votes_by_shape())
        by_contents = (vote for vote in self._layout_votes_by_contents() if vote[0] not in by_shape)
        return only_exception(self._trace.outputs, chain(by_shape.items(), by_contents))

    def _layout_votes_by_shape(self) -> Iterator[tuple[str, bool]]:
        for name, info, form in self._samples.forms(lambda info: len(info.shape) == 4):
            orders = {last for last, _ in readings(info.shape, form.shape)}
            if len(orders) == 1:
                yield name, orders.pop()

    def _layout_votes_by_contents(
        self, most: int | None = None, *, enough: int | None = None, inputs: bool = False
    ) -> Iterator[tuple[str, bool]]:
        def votes() -> Iterator[tuple[str, bool]]:
            for name, _, entry in islice(self._samples.entries(_has_order, inputs=inputs), most):
                try:
                    looks = self.looks_channels_last(name, self._values(name, entry))
                except Unjudgeable:
                    continue
                if looks is not None:
                    yield name, looks

        return islice(votes(), enough)

    def looks_channels_last(self, name: str, array: Array) -> bool | None:
        expected = self._trace[name]
        if not isinstance(array, np.ndarray) or array.size != expected.size:
            return None
        first = sample_distance(expected, array)
        last = sample_distance(expected, from_channels_last(array, expected.shape))
        margin = _CLEARLY_NEARER if array.size > _FEW_ELEMENTS else _CLEARLY_NEARER_WHEN_FEW
        return last < first if min(first, last) < margin * max(first, last) else None


class AmbiguousLayout(Unjudgeable):
    """A headerless tensor does not resemble the trace's in either layout."""


def from_channels_last(array: Array, shape: Shape) -> Array:
    if array.shape == shape and not is_cubic(shape):
        return array.transpose(0, 3, 1, 2)  # The one exception, which gets a wrong shape.
    return array.reshape(shape[0], *shape[2:], shape[1]).transpose(0, 3, 1, 2)


def order_matters(shape: Shape) -> bool:
    return len(shape) == 4 and shape[1] > 1 and shape[2] * shape[3] > 1 and shape[0] > 0


def _has_order(info: TensorInfo) -> bool:
    return order_matters(info.shape)


def is_cubic(shape: Shape) -> bool:
    return len(shape) == 4 and shape[1] == shape[2] == shape[3]

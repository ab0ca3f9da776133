"""Conventions of shape: NHWC, flat buffers, a dropped batch axis, scalars as `(1,)`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from enum import StrEnum
from functools import cache, cached_property
from itertools import chain, islice

import numpy as np

from tracediff.dtypes import Array
from tracediff.dumps.entry import Entry
from tracediff.dumps.evidence import distance, holds
from tracediff.dumps.witnesses import Witnesses
from tracediff.graph import TensorInfo
from tracediff.source import Unjudgeable

Shape = tuple[int, ...]

# A convention needs this many tensors before the one that does not keep it is blamed.
_FEWEST_AGAINST_ONE = 3
_MOST_READ_FOR_LAYOUT = 16
# Contents show a layout if they are this much nearer in it. Few elements can be so by chance.
_CLEARLY_NEARER = 0.7
_CLEARLY_NEARER_WHEN_FEW = 0.1
_FEW_ELEMENTS = 200


class Packing(StrEnum):
    """How a shape is shortened. Each value is the sentence that reports it."""

    WHOLE = ""
    BATCHLESS = "Tensors are stored without their batch axis of 1."
    FLAT = "Tensors are stored as flat buffers."
    BOXED = "Scalars are stored with the shape [1]."

    def of(self, shape: Shape) -> Shape:
        if self is Packing.FLAT or (self is Packing.BOXED and not shape):
            return (math.prod(shape),)
        return shape[1:] if self is Packing.BATCHLESS and shape[:1] == (1,) else shape

    def shows_in(self, info: TensorInfo) -> bool:
        if self is Packing.BOXED:
            return not info.shape
        return len(info.shape) > 1 and self.of(info.shape) != info.shape


class Shapes:
    """Undoes what holds across the dump, and leaves any other shape as it is stored.

    Unless `looks_ahead`, no other tensor is touched until one differs from the trace.
    """

    def __init__(
        self,
        witnesses: Witnesses,
        values: Callable[[str, Entry], Array],
        layout: str | None,
        looks_ahead: bool,
    ) -> None:
        self._witnesses = witnesses
        self._trace = witnesses.trace
        self._values = values
        self._layout = layout
        self._looks_ahead = looks_ahead
        self._packs = cache(self._vote_on_packing)

    def fit(self, name: str, array: Array, entry: Entry) -> Array:
        shape = self._trace.info(name).shape
        if array.shape == shape and not (_order_matters(shape) or shape[:1] == (1,)):
            return array
        is_trusted = array.shape == shape and not self._looks_ahead and not self._layout
        if is_trusted and not (_is_cubic(shape) and self._looks_channels_last(name, array)):
            return array
        self._looks_ahead = True
        readings = _readings(shape, array.shape)
        if not entry.has_header and array.size == math.prod(shape):
            orders = {False, len(shape) == 4}
        else:
            orders = {last for last, packing in readings if self._allows(name, packing)}
        if not orders:
            return array
        if self._is_channels_last(name, array, orders, entry):
            self._witnesses.note("Tensors of four axes are stored as NHWC.")
            return _from_channels_last(array, shape)
        if False not in orders:
            return array
        if array.shape == shape and self._keeps_batch_alone(name, shape):
            self._witnesses.note(f"Only {name} keeps its batch axis, so it has one too many.")
            return array[np.newaxis]
        return array.reshape(shape)

    def _allows(self, name: str, packing: Packing) -> bool:
        if packing is Packing.WHOLE:
            return True
        is_input = name not in self._trace.producers
        verdict = self._packs(packing)
        # `[1,N]` stored as `[N]` is a witness of both; only the first is reported.
        if verdict and not (packing is not Packing.BATCHLESS and self._is_implied(name, packing)):
            self._witnesses.note(packing.value)
        return is_input or verdict is not False

    def _is_implied(self, name: str, packing: Packing) -> bool:
        shape = self._trace.info(name).shape
        other = Packing.FLAT if packing is Packing.BOXED else Packing.BATCHLESS
        return other.of(shape) == packing.of(shape) and bool(self._packs(other))

    def _vote_on_packing(self, packing: Packing) -> bool | None:
        return holds(vote for _, vote in self._packing_votes(packing))

    def _packing_votes(self, packing: Packing) -> Iterator[tuple[str, bool]]:
        first = True
        for name, info, form in self._witnesses.forms(packing.shows_in):
            packings = {one for _, one in _readings(info.shape, form.shape)}
            if packing in packings and first:
                first = False
                # The first to have the form may be an Unsqueeze or Reshape that did nothing.
                operand = self._witnesses.operand(name)
                idle = operand is not None and operand.shape == form.shape
                yield name, packing is Packing.BOXED or not idle
            elif packings:
                yield name, packing in packings

    def _keeps_batch_alone(self, name: str, shape: Shape) -> bool:
        return (
            len(shape) > 1
            and shape[0] == 1
            and bool(self._packs(Packing.BATCHLESS))
            and self._only_batched == name
        )

    @cached_property
    def _only_batched(self) -> str | None:
        return self._only_exception(self._packing_votes(Packing.BATCHLESS))

    def _only_exception(self, votes: Iterator[tuple[str, bool]]) -> str | None:
        """Several exceptions make a mixed dump. Runtimes hand out graph outputs in ONNX's form."""
        exception, keepers = None, 0
        for name, vote in votes:
            keepers += vote
            if not vote and name not in self._trace.outputs:
                if exception:
                    return None
                exception = name
        return exception if keepers >= _FEWEST_AGAINST_ONE else None

    def _is_channels_last(self, name: str, array: Array, orders: set[bool], entry: Entry) -> bool:
        shape = self._trace.info(name).shape
        if len(shape) != 4 or (orders == {False} and array.shape != shape):
            return False
        if len(orders) == 2 and not _order_matters(shape):
            return False
        if name not in self._trace.producers:
            return orders == {True} or (True in orders and self._input_is_last(name, array))
        if self._channels_last is None:
            if len(orders) == 2 and not entry.has_header:
                self._check_layout_is_idle(name, array, entry)
            return orders == {True}
        if not self._channels_last:
            return False
        if orders == {True} or (len(orders) == 2 and self._layout):
            return True
        if len(orders) == 2 and self._looks_channels_last(name, array) is not False:
            return True
        if self._only_channels_first != name:
            return False
        self._witnesses.note(f"Only {name} is stored as NCHW, so it is judged as NHWC too.")
        return True

    def _input_is_last(self, name: str, array: Array) -> bool:
        looks = self._looks_channels_last(name, array)
        return bool(self._channels_last) if looks is None else looks

    def _check_layout_is_idle(self, name: str, array: Array, entry: Entry) -> None:
        shape = self._trace.info(name).shape
        if not np.array_equal(array.reshape(shape), _from_channels_last(array, shape)):
            raise AmbiguousLayout(
                f"neither the shape nor the values of {entry.label} show whether it is NCHW or "
                "NHWC. Say which with --layout"
            )

    @cached_property
    def _channels_last(self) -> bool | None:
        if self._layout:
            return self._layout == "nhwc"
        by_shape = self._holds_as_layout(self._layout_votes_by_shape)
        if by_shape is not None:
            return by_shape
        votes = list(self._layout_votes_by_contents(_MOST_READ_FOR_LAYOUT, enough=5))
        if len(votes) == 1 and any(self._witnesses.forms(_has_order)):
            return False  # One tensor's values do not overrule its header.
        if votes:
            return self._holds_as_layout(lambda: iter(votes))
        inputs = self._layout_votes_by_contents(_MOST_READ_FOR_LAYOUT, inputs=True)
        return holds(vote for _, vote in inputs)

    def _holds_as_layout(self, votes: Callable[[], Iterator[tuple[str, bool]]]) -> bool | None:
        verdict = holds(vote for _, vote in votes())
        if not verdict:
            return verdict
        # A Transpose that does nothing also gives NHWC, but no convolution would work on it.
        ops = [self._witnesses.op(name) for name, vote in votes() if vote]
        return ops[0] != "Transpose" or any("Conv" in op or "Pool" in op for op in ops)

    @cached_property
    def _only_channels_first(self) -> str | None:
        by_shape = dict(self._layout_votes_by_shape())
        by_contents = (vote for vote in self._layout_votes_by_contents() if vote[0] not in by_shape)
        return self._only_exception(chain(by_shape.items(), by_contents))

    def _layout_votes_by_shape(self) -> Iterator[tuple[str, bool]]:
        for name, info, form in self._witnesses.forms(lambda info: len(info.shape) == 4):
            orders = {last for last, _ in _readings(info.shape, form.shape)}
            if len(orders) == 1:
                yield name, orders.pop()

    def _layout_votes_by_contents(
        self, most: int | None = None, *, enough: int | None = None, inputs: bool = False
    ) -> Iterator[tuple[str, bool]]:
        def votes() -> Iterator[tuple[str, bool]]:
            for name, _, entry in islice(self._witnesses.entries(_has_order, inputs=inputs), most):
                try:
                    looks = self._looks_channels_last(name, self._values(name, entry))
                except Unjudgeable:
                    continue
                if looks is not None:
                    yield name, looks

        return islice(votes(), enough)

    def _looks_channels_last(self, name: str, array: Array) -> bool | None:
        expected = self._trace[name]
        if not isinstance(array, np.ndarray) or array.size != expected.size:
            return None
        first = distance(expected, array)
        last = distance(expected, _from_channels_last(array, expected.shape))
        margin = _CLEARLY_NEARER if array.size > _FEW_ELEMENTS else _CLEARLY_NEARER_WHEN_FEW
        return last < first if min(first, last) < margin * max(first, last) else None


class AmbiguousLayout(Unjudgeable):
    """A headerless tensor is like the trace's in neither layout."""


@cache
def _readings(shape: Shape, stored: Shape) -> tuple[tuple[bool, Packing], ...]:
    """The ways in which `shape` can come to be stored so: channels last or not, and packed how."""
    ordered = {False: shape}
    if len(shape) == 4:
        ordered[True] = (shape[0], *shape[2:], shape[1])
    return tuple(
        (last, packing)
        for last, whole in ordered.items()
        for packing in Packing
        if packing.of(whole) == stored and (packing is Packing.WHOLE or stored != whole)
    )


def _from_channels_last(array: Array, shape: Shape) -> Array:
    if array.shape == shape and not _is_cubic(shape):
        return array.transpose(0, 3, 1, 2)  # The one exception, which gets a wrong shape.
    return array.reshape(shape[0], *shape[2:], shape[1]).transpose(0, 3, 1, 2)


def _order_matters(shape: Shape) -> bool:
    return len(shape) == 4 and shape[1] > 1 and shape[2] * shape[3] > 1 and shape[0] > 0


def _has_order(info: TensorInfo) -> bool:
    return _order_matters(info.shape)


def _is_cubic(shape: Shape) -> bool:
    return len(shape) == 4 and shape[1] == shape[2] == shape[3]

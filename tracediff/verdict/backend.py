"""What the backend's nodes read and wrote, as far as its tensors show."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tracediff.core.dtypes import Array, Value, dtype_named, is_float
from tracediff.core.forms import as_array
from tracediff.core.graph import Node
from tracediff.core.masks import masks_agree
from tracediff.core.precision import EXACT, Precision, precision_of
from tracediff.core.source import Source, Unjudgeable
from tracediff.trace.reader import Trace
from tracediff.verdict.profile import Profile

if TYPE_CHECKING:
    from tracediff.models.model import Model

# At most this many tensors, from all over the run, are sampled to find the backend's storage type.
_VOTERS = 24
# In elements. A larger weight is read from the trace only once, and from the model after that.
_LARGEST_READ_AGAIN = 1 << 16


class BackendTensor(NamedTuple):
    """A value in the model's own type, and the precision in which the backend held it."""

    value: Value
    precision: Precision
    # Whether that is less than the model's type has.
    narrowed: bool = False


class ChangedOnRead(Mapping[str, Value]):
    """Stand-ins for tensors, each made when it is read. All at once, they would double a model."""

    def __init__(self, names: Collection[str], changed: Callable[[str], Value]) -> None:
        # A node that is replayed alone asks for its few operands again and again.
        self._names, self._changed = names, lru_cache(3)(changed)

    def __getitem__(self, name: str) -> Value:
        if name not in self._names:
            raise KeyError(name)
        return self._changed(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class BackendTensors:
    def __init__(
        self, trace: Trace, source: Source, profile: Profile, model: Callable[[], Model]
    ) -> None:
        self.trace, self.source, self.profile = trace, source, profile
        self._model = model
        self._has_voted = source.types_are_declared
        self._kept: dict[str, tuple[Value, Precision]] = {}
        self._unjudgeable: dict[str, Unjudgeable] = {}
        # The latest supposition comes first.
        self._replaced: tuple[Mapping[str, Value], ...] = ()
        self._weights_read: set[str] = set()
        self._hidden: frozenset[str] = frozenset()

    @property
    def model(self) -> Model:
        """Loaded only once a replay needs it, since that imports onnx."""
        return self._model()

    def supposing(
        self,
        profile: Profile | None = None,
        hidden: frozenset[str] = frozenset(),
        replaced: Mapping[str, Value] | None = None,
    ) -> BackendTensors:
        """The same tensors under another profile, with some left out or with other values."""
        view = copy.copy(self)
        view.profile = profile or self.profile
        view._hidden = self._hidden | hidden
        view._replaced = (replaced, *self._replaced) if replaced else self._replaced
        return view

    def read(self, name: str) -> BackendTensor:
        """A tensor that is in the source. Raises Unjudgeable."""
        if name in self._unjudgeable:
            raise self._unjudgeable[name]
        if name not in self._kept:
            try:
                self._kept[name] = self._conform(name, self.source[name])
            except Unjudgeable as error:
                self._unjudgeable[name] = error
                raise
        return self._held(*self._kept[name])

    def find(self, name: str) -> BackendTensor | None:
        """The backend's own value of a tensor, if it can be had."""
        for replaced in self._replaced:
            if name in replaced:
                return self._held(replaced[name])
        if not self.has(name) or name not in self.trace:
            return None
        try:
            return self.read(name)
        except Unjudgeable:
            return None

    def has(self, name: str) -> bool:
        """Whether the source has a tensor that is not hidden, without reading it."""
        return name not in self._hidden and name in self.source

    def given(self, name: str) -> BackendTensor:
        """The trace's own value: a graph input or a weight."""
        if name in self.trace:
            return self._held(self.trace[name])
        weight = self.trace.unparsed_weight(name) if name not in self._weights_read else None
        # The model keeps a weight that is read again and again in a form that is quicker to use.
        if weight is not None and weight.size > _LARGEST_READ_AGAIN:
            self._weights_read.add(name)
        return self._held(self.model.weights.for_kernels(name) if weight is None else weight)

    def found_or_given(self, name: str) -> BackendTensor:
        """The backend's own value of a tensor, or else the trace's."""
        return self.find(name) or self.given(name)

    def operand(self, node: Node, name: str) -> BackendTensor | None:
        """As `find`, for one reader: where the model was cut, it read the trace's value."""
        return self.given(name) if self.source.was_fed(node, name) else self.find(name)

    def disown(self, name: str, reason: str) -> None:
        """From now on, what the source holds under this name is not that tensor."""
        self._unjudgeable[name] = Unjudgeable(reason)

    def forget(self, name: str) -> None:
        """Free a tensor. It is read again if a replay still needs it."""
        self._kept.pop(name, None)

    def _held(self, value: Value, stored: Precision = EXACT) -> BackendTensor:
        own = precision_of(as_array(value).dtype)
        if own is EXACT:
            return BackendTensor(value, EXACT)
        declared = stored if self.source.types_are_declared else EXACT
        precision = max(own, declared, self.profile.between_nodes)
        return BackendTensor(value, precision, precision.eps > own.eps)

    def _conform(self, name: str, value: Value) -> tuple[Value, Precision]:
        stored, info = precision_of(as_array(value).dtype), self.trace.info(name)
        if isinstance(value, np.ndarray) and stored.eps and info.is_tensor:
            dtype = dtype_named(info.dtype)
            if value.dtype != dtype and is_float(dtype) and is_float(value.dtype):
                if not self._has_voted and stored.eps > precision_of(dtype).eps:
                    self._has_voted = True
                    self.profile = self.profile._replace(storage=self._storage())
                with np.errstate(all="ignore"):
                    value = self._with_masks(name, value.astype(dtype))
        return value, stored

    def _storage(self) -> Precision:
        """The narrow type that half of the float tensors have, and at least two.

        One tensor cannot widen its own bound by its type.
        """
        names = [
            name
            for name, node in self.trace.producers.items()
            if name in self.source and node.reads and "float" in self.trace.info(name).dtype
        ]
        votes = [self._narrowing(name) for name in names[:: len(names) // _VOTERS + 1]]
        median = sorted(votes)[len(votes) // 2] if votes else EXACT
        return median if sum(vote >= median for vote in votes) >= 2 else EXACT

    def _narrowing(self, name: str) -> Precision:
        try:
            stored = precision_of(as_array(self.source[name]).dtype)
        except Unjudgeable:
            return EXACT
        own = precision_of(dtype_named(self.trace.info(name).dtype))
        return stored if stored.eps > own.eps and not stored.is_quantised else EXACT

    def _with_masks(self, name: str, value: Array) -> Array:
        """`value`, with the trace's mask wherever that has overflowed to -inf.

        A mask overflows a narrow type, and may have done so only on its way into the dump.
        """
        overflowed = np.isneginf(value)
        if not overflowed.any() or self.trace.info(name).shape != value.shape:
            return value
        recorded = self.trace[name]
        return np.where(overflowed & masks_agree(recorded, value), recorded, value)

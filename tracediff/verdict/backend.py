"""What the backend's nodes read and wrote, as far as its tensors show."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tracediff.core.dtypes import Array, Value, dtype_named, is_float
from tracediff.core.forms import as_array
from tracediff.core.masks import masks_agree
from tracediff.core.precision import EXACT, NAMED, TF32, Precision, precision_of
from tracediff.core.source import Source, Unjudgeable
from tracediff.trace.reader import Trace

if TYPE_CHECKING:
    from tracediff.models.model import Model


class BackendTensor(NamedTuple):
    """A value in the model's own type, and the precision in which the backend held it."""

    value: Value
    precision: Precision
    # Whether that is less than the model's type has.
    narrowed: bool = False


class BackendTensors:
    def __init__(
        self, trace: Trace, source: Source, precision: str | None, model: Callable[[], Model]
    ) -> None:
        self.trace = trace
        self.source = source
        self.stated = NAMED[precision] if precision else EXACT
        self._model = model
        self._kept: dict[str, BackendTensor] = {}
        self._unjudgeable: dict[str, Unjudgeable] = {}

    @cached_property
    def model(self) -> Model:
        """Loaded only once a replay needs it, since that imports onnx."""
        return self._model()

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
        return self._kept[name]

    def find(self, name: str) -> BackendTensor | None:
        """The backend's own value of a tensor, if it can be had."""
        if name not in self.source or name not in self.trace:
            return None
        try:
            return self.read(name)
        except Unjudgeable:
            return None

    def given(self, name: str) -> BackendTensor:
        """A graph input or a weight."""
        value = self.trace[name] if name in self.trace else self.model.weights[name]
        return self.held(value, precision_of(as_array(value).dtype))

    def held(self, value: Value, shown: Precision) -> BackendTensor:
        """The value as the backend held it: in `shown`, or in what the user stated."""
        own = precision_of(as_array(value).dtype)
        if own is EXACT:
            return BackendTensor(value, EXACT)
        # TF32 rounds the operands of a product, and no stored tensor.
        precision = max(own, shown, EXACT if self.stated is TF32 else self.stated)
        return BackendTensor(value, precision, precision.eps > own.eps)

    def forget(self, name: str) -> None:
        """Free a tensor. It is read again if a replay still needs it."""
        self._kept.pop(name, None)

    def _conform(self, name: str, value: Value) -> BackendTensor:
        shown = precision_of(as_array(value).dtype)
        info = self.trace.info(name)
        if isinstance(value, np.ndarray) and info.is_tensor:
            dtype = dtype_named(info.dtype)
            if value.dtype != dtype and is_float(dtype) and is_float(value.dtype):
                with np.errstate(all="ignore"):
                    value = self._with_masks(name, value.astype(dtype))
        return self.held(value, shown)

    def _with_masks(self, name: str, value: Array) -> Array:
        """A mask overflows a narrow type, and may have done so only on its way into the dump."""
        overflowed = np.isneginf(value)
        if not overflowed.any() or self.trace.info(name).shape != value.shape:
            return value
        recorded = self.trace[name]
        return np.where(overflowed & masks_agree(recorded, value), recorded, value)

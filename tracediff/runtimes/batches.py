"""A model's inputs at several batch sizes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tracediff.dtypes import Value
from tracediff.errors import TracediffError
from tracediff.models.declared import Declared
from tracediff.models.inputs import make_feeds
from tracediff.models.locate import Located
from tracediff.models.request import InputRequest
from tracediff.models.roles import axis_roles


class Batcher:
    """Generated inputs are generated at each size; given ones are repeated to fill it."""

    def __init__(
        self, located: Located, feeds: dict[str, Value], request: InputRequest, given: bool
    ) -> None:
        self._located, self._base, self._request = located, feeds, request
        self._generated = not given and (bool(request) or not located.inputs)
        self._inputs = [Declared.of(value) for value in located.model.inputs]
        self._axes = _batch_axes(self._inputs)
        sizes = [self._base[name].shape[axis] for name, axis in self._axes.items()]
        firsts = [value.shape[0] for value in self._base.values() if getattr(value, "ndim", 0) > 1]
        # The batch size of the inputs as they are.
        self.size: int = next(iter(sizes + firsts), 1)

    def check(self, batches: Sequence[int]) -> None:
        if not (self._axes and self.size) and set(batches) - {self.size}:
            inputs = ", ".join(f"{each.name} {each}" for each in self._inputs[:4]) or "none"
            raise TracediffError(
                f"the model's inputs ({inputs}) have no open batch size. Drop --batch, or export "
                "the model with a symbolic first dimension."
            )

    def feeds(self, batch: int) -> dict[str, Value]:
        if batch == self.size:
            return self._base
        rows = np.arange(batch) % self.size
        repeated = {
            name: value.take(rows, self._axes[name]) if name in self._axes else value
            for name, value in self._base.items()
        }
        if not self._generated:
            return repeated
        # Listed values fill one shape only.
        listed = {name for name, fill in self._request.fills.items() if "," in fill}
        given = {name: repeated[name] for name in listed}
        fills = {name: fill for name, fill in self._request.fills.items() if name not in listed}
        shapes = {
            name: value.shape
            for name, value in repeated.items()
            if name not in listed and isinstance(value, np.ndarray)
        }
        request = replace(self._request, shapes=shapes, dims={}, fills=fills)
        return make_feeds(self._located, given or None, request)[0]


def _batch_axes(inputs: Sequence[Declared]) -> dict[str, int]:
    """The open axis along which each input holds its samples, where it has one."""
    tensors = [each for each in inputs if each.kind == "tensor" and each.dims]
    axes, symbols = {}, set()
    for each in tensors:
        dims = each.dims or ()
        for axis, role in enumerate(axis_roles(each, len(dims), recurrent=False)):
            if role == "batch" and not isinstance(dims[axis], int):
                axes[each.name] = axis
                symbols.add(dims[axis])
                break
    for each in tensors:
        for axis, dim in enumerate(each.dims or ()):
            if dim is not None and dim in symbols:
                axes.setdefault(each.name, axis)
    return axes

"""A model's inputs at several batch sizes."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np
from onnx import GraphProto

from tracediff.core.dtypes import Value
from tracediff.core.errors import OperatorError, TracediffError
from tracediff.models.feeds.declared import DeclaredInput
from tracediff.models.feeds.make import make_feeds
from tracediff.models.feeds.request import InputRequest
from tracediff.models.feeds.roles import axis_roles
from tracediff.models.model import Model
from tracediff.models.places.locate import Located
from tracediff.models.splice import spliced_model
from tracediff.reference.evaluator import Reference


class Batcher:
    """Generated inputs are generated at each size; given ones are repeated to fill it."""

    def __init__(
        self, located: Located, feeds: dict[str, Value], request: InputRequest, given: bool
    ) -> None:
        self._located, self._base, self._request = located, feeds, request
        self._generated = not given and (bool(request) or not located.inputs)
        self._axes = _batch_axes(located.model)
        sizes = [feeds[name].shape[axis] for name, axis in self._axes.items()]
        firsts = [value.shape[0] for value in feeds.values() if getattr(value, "ndim", 0) > 1]
        # The batch size of the inputs as they are.
        self.size: int = next(iter(sizes + firsts), 1)

    @property
    def model(self) -> Model:
        return self._located.model

    def allow(self, batches: Sequence[int]) -> str | None:
        """Open the model's batch size if it is fixed, and return a sentence that says so."""
        if set(batches) <= {self.size} or (self._axes and self.size):
            return None
        fixed = self.model
        self._axes = {
            value.name: 0
            for value in fixed.inputs
            if len(dims := DeclaredInput.of(value).dims or ()) > 1 and dims[0] == self.size
        }
        self._located = replace(self._located, model=_with_open_batch(fixed, self._axes))
        if not (self._axes and self.size and self._outputs_grow_with_batch(fixed)):
            inputs = ", ".join(
                f"{value.name} {DeclaredInput.of(value)}" for value in fixed.inputs[:4]
            )
            raise TracediffError(
                f"the model works on one batch size only ({inputs or 'it has no inputs'}). Drop "
                "--batch, or export it with a symbolic first dimension."
            )
        return f"The model fixes its batch size at {self.size}, so a copy with an open one is run."

    def _outputs_grow_with_batch(self, fixed: Model) -> bool:
        """A Reshape to a constant shape may have the size built in."""
        one = Reference(fixed).run(self._base)
        try:
            two = Reference(self.model).run(self.feeds(2 * self.size))
        except OperatorError:
            return False
        shapes = [(np.shape(one[name]), np.shape(two[name])) for name in fixed.outputs]
        return all(single and double == (2 * single[0], *single[1:]) for single, double in shapes)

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


def _with_open_batch(model: Model, names: Container[str]) -> Model:
    graph = model.proto.graph
    edges = GraphProto(input=graph.input, output=graph.output)
    for value in (*(value for value in edges.input if value.name in names), *edges.output):
        for dim in value.type.tensor_type.shape.dim[:1]:
            dim.dim_param = "batch"
    shaped = (
        GraphProto.INPUT_FIELD_NUMBER,
        GraphProto.OUTPUT_FIELD_NUMBER,
        GraphProto.VALUE_INFO_FIELD_NUMBER,
    )
    return spliced_model(model, edges, shaped)


def _batch_axes(model: Model) -> dict[str, int]:
    """The open axis along which each input holds its samples, where it has one."""
    tensors = [
        each for each in map(DeclaredInput.of, model.inputs) if each.kind == "tensor" and each.dims
    ]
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

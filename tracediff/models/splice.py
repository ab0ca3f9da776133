"""Changing a serialised model without passing its weights through protobuf, which copies them."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper

from tracediff.core.dtypes import Array, is_extension, is_string
from tracediff.core.errors import TracediffError
from tracediff.models.model import Model
from tracediff.models.storage.wire import field_header, fields_of

Bytes = bytes | memoryview

# Protobuf holds no more than 2 GiB in one message.
_MOST_WEIGHT_BYTES = 2_000_000_000


def spliced(model: memoryview, added: GraphProto, dropped: Container[int] = ()) -> Iterator[Bytes]:
    """The model's bytes, with the graph's fields numbered in `dropped` out and `added`'s in."""
    return _with_graph_fields(model, [added.SerializeToString()], dropped)


def spliced_model(model: Model, added: GraphProto, dropped: Container[int] = ()) -> Model:
    if not dropped and not added.ByteSize():
        return model
    data = memoryview(b"".join(spliced(model.data, added, dropped)))
    return Model(data, model.name, model.weight_files.__getitem__)


def with_weights(proto: ModelProto, weights: Mapping[str, Array], name: str) -> Model:
    """The model of `proto`, with `weights` as further initializers."""
    if sum(weight.nbytes for weight in weights.values()) > _MOST_WEIGHT_BYTES:
        raise TracediffError("its weights exceed the 2 GB that a model file holds.")
    fields = [piece for item in weights.items() for piece in _initializer_field(*item)]
    pieces = _with_graph_fields(memoryview(proto.SerializeToString()), fields)
    data = memoryview(b"".join(pieces))
    return Model(data, name, Path)  # It has no external weights to locate.


def _with_graph_fields(
    model: memoryview, added: Sequence[Bytes], dropped: Container[int] = ()
) -> Iterator[Bytes]:
    for number, field, graph in fields_of(model):
        if number != ModelProto.GRAPH_FIELD_NUMBER:
            yield field
            continue
        # A second graph field would do for protobuf, but tinygrad's parser keeps only the last.
        kept = [graph]
        if dropped:
            kept = [part for inner, part, _ in fields_of(graph) if inner not in dropped]
        yield from _field(number, [*kept, *added])
        added = ()


def _initializer_field(name: str, weight: Array) -> list[Bytes]:
    tensor: list[Bytes]
    if is_string(weight.dtype) or is_extension(weight.dtype):  # These are encoded or packed.
        tensor = [numpy_helper.from_array(weight, name).SerializeToString()]
    else:
        element = helper.np_dtype_to_tensor_dtype(weight.dtype)
        header = TensorProto(name=name, dims=weight.shape, data_type=element)
        raw = _field(TensorProto.RAW_DATA_FIELD_NUMBER, [weight.ravel().view(np.uint8).data])
        tensor = [header.SerializeToString(), *raw]
    return _field(GraphProto.INITIALIZER_FIELD_NUMBER, tensor)


def _field(number: int, payload: Sequence[Bytes]) -> list[Bytes]:
    return [field_header(number, sum(map(len, payload))), *payload]

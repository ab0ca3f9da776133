"""Changing a serialised model's inputs and outputs without parsing its weights."""

from __future__ import annotations

from collections.abc import Container, Iterator

from onnx import GraphProto, ModelProto

from tracediff.models.wire import encode_field, fields_of


def spliced(
    model: memoryview, added: GraphProto, dropped: Container[int] = ()
) -> Iterator[bytes | memoryview]:
    """The model's bytes, with the graph's fields numbered in `dropped` out and `added`'s in."""
    extra = added.SerializeToString()
    for number, field, graph in fields_of(model):
        if number == ModelProto.GRAPH_FIELD_NUMBER:
            # A second graph field would do for protobuf, but tinygrad's parser keeps only the last.
            kept = [part for inner, part, _ in fields_of(graph) if inner not in dropped]
            yield encode_field(number, b"".join([*kept, extra]))
            extra = b""
        else:
            yield field

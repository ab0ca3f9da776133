"""Finding the weights in a serialised model, so that they can be mapped instead of parsed.

Protobuf's parser copies every byte, and has no way to skip a field.
"""

from __future__ import annotations

from collections.abc import Iterator

_MODEL_GRAPH = 7
_GRAPH_INITIALIZER = 5
_TENSOR_RAW_DATA = 9
_LENGTH_DELIMITED = 2
_FIXED_SIZES = {1: 8, 5: 4}
# In bytes. Shape inference and the checker need the values of smaller tensors, such as axes.
_SMALLEST_MAPPED = 1024


def split_weights(model: memoryview) -> tuple[bytes, dict[int, memoryview]]:
    """The model without its large raw weights, and their bytes by initializer index.

    Raises ValueError or IndexError if the bytes are not a protobuf message.
    """
    kept: list[bytes | memoryview] = []
    weights: dict[int, memoryview] = {}
    index = 0
    for number, field, graph in fields_of(model):
        if number != _MODEL_GRAPH:
            kept.append(field)
            continue
        parts: list[bytes | memoryview] = []
        for graph_number, graph_field, tensor in fields_of(graph):
            if graph_number == _GRAPH_INITIALIZER and len(tensor) >= _SMALLEST_MAPPED:
                header = []
                for tensor_number, tensor_field, data in fields_of(tensor):
                    if tensor_number == _TENSOR_RAW_DATA:
                        weights[index] = data
                    else:
                        header.append(tensor_field)
                parts.append(encode_field(_GRAPH_INITIALIZER, b"".join(header)))
            else:
                parts.append(graph_field)
            index += graph_number == _GRAPH_INITIALIZER
        kept.append(encode_field(_MODEL_GRAPH, b"".join(parts)))
    return b"".join(kept), weights


def fields_of(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each field's number, its whole encoding and its payload."""
    end = 0
    while end < len(message):
        start = end
        key, payload = _varint(message, start)
        kind = key & 7
        if kind == _LENGTH_DELIMITED:
            length, payload = _varint(message, payload)
            end = payload + length
        elif kind == 0:
            _, end = _varint(message, payload)
        elif kind in _FIXED_SIZES:
            end = payload + _FIXED_SIZES[kind]
        else:
            raise ValueError("unknown wire type")
        if end > len(message) or key < 8:
            raise ValueError("broken field")
        yield key >> 3, message[start:end], message[payload:end]


def _varint(data: memoryview, offset: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = data[offset]
        offset += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, offset
    raise ValueError("overlong varint")


def encode_field(number: int, payload: bytes) -> bytes:
    return field_header(number, len(payload)) + payload


def field_header(number: int, length: int) -> bytes:
    header = bytearray([number << 3 | _LENGTH_DELIMITED])
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    header.append(length)
    return bytes(header)

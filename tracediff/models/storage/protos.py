"""Values as .pb files, the way ONNX's test data holds them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError, EncodeError
from onnx import (
    MapProto,
    OptionalProto,
    SequenceProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    numpy_helper,
)

from tracediff.core.dtypes import Value
from tracediff.core.errors import TracediffError, first_line

_MESSAGES: dict[str, Any] = {
    "tensor_type": TensorProto,
    "sequence_type": SequenceProto,
    "optional_type": OptionalProto,
    "map_type": MapProto,
}
# Protobuf's own limit.
_LARGEST_FILE = 2**31 - 1
_DAMAGE = (DecodeError, ValueError, TypeError, KeyError, IndexError, OverflowError)


def read_values(
    files: Mapping[int, Path], declared: Sequence[ValueInfoProto], notes: list[str]
) -> dict[str, Value]:
    """Each file under the graph's name that it carries, or else under that of its position."""
    types = {value.name: value.type for value in declared}
    values: dict[str, Value] = {}
    origins: dict[str, Path] = {}
    for position, path in files.items():
        try:
            data = _read_file(path)
            proto = _named_message(data, types)
            if proto is not None:
                name = proto.name
            elif position < len(declared):
                name = declared[position].name
                proto = _messages_of(types[name])[0].FromString(data)
                if proto.name:
                    notes.append(f"{path} calls itself {proto.name!r}; it is taken as {name!r}.")
            else:
                raise TracediffError(
                    f"{path} is one file too many: the model lists only {', '.join(types)}. "
                    "Check that the files belong to this model."
                )
            values[name] = from_proto(proto)
        except _DAMAGE as error:
            raise TracediffError(
                f"{path} is cut off or is not an ONNX .pb value ({first_line(error)}). "
                "Write it again."
            ) from error
        if name in origins:
            raise TracediffError(f"{origins[name]} and {path} both hold {name!r}. Remove one.")
        origins[name] = path
    return values


def from_proto(proto: Any) -> Value:
    if isinstance(proto, TensorProto):
        if proto.data_location == TensorProto.EXTERNAL:
            raise ValueError("its data is in another file")
        if not proto.data_type or min(proto.dims, default=0) < 0:
            raise ValueError("it has no element type or no valid shape")
        if math.prod(proto.dims) > 8 * proto.ByteSize():
            raise ValueError(f"its shape, {proto.dims}, claims more than it holds")
        return numpy_helper.to_array(proto)
    if isinstance(proto, MapProto):
        keys = [*proto.keys, *(key.decode() for key in proto.string_keys)]
        return dict(zip(keys, (item.item() for item in from_proto(proto.values)), strict=True))
    held = [value for field, value in proto.ListFields() if field.message_type]
    if isinstance(proto, OptionalProto):
        return from_proto(held[0]) if held else None
    return [from_proto(item) for items in held for item in items]


def serialize(name: str, value: Value, declared: TypeProto) -> bytes:
    try:
        proto = _to_proto(value, declared)
        proto.name = name
        return bytes(proto.SerializeToString())
    except (EncodeError, ValueError, TypeError) as error:
        raise TracediffError(
            f"{name!r} does not fit a .pb file, which holds up to 2 GB ({first_line(error)}). "
            "Record the model on smaller inputs."
        ) from error


def _to_proto(value: Value, declared: TypeProto) -> Any:
    if value is None or declared.HasField("optional_type"):
        optional = OptionalProto()
        if value is not None:
            item = _to_proto(value, declared.optional_type.elem_type)
            getattr(optional, f"{_kind(item)}_value").CopyFrom(item)
            optional.elem_type = getattr(OptionalProto, _kind(item).upper())
        return optional
    if isinstance(value, list):
        sequence = SequenceProto(elem_type=SequenceProto.TENSOR)
        for element in value:
            item = _to_proto(element, declared.sequence_type.elem_type)
            getattr(sequence, f"{_kind(item)}_values").append(item)
            sequence.elem_type = getattr(SequenceProto, _kind(item).upper())
        return sequence
    if isinstance(value, dict):
        return _map_proto(value, declared.map_type)
    return numpy_helper.from_array(value)


def _map_proto(value: dict[Any, Any], declared: TypeProto.Map) -> MapProto:
    texts = [key.encode() for key in value if isinstance(key, str)]
    single = declared.value_type.tensor_type.elem_type == TensorProto.FLOAT
    items = [np.asarray(item, np.float32 if single else None) for item in value.values()]
    return MapProto(
        key_type=TensorProto.STRING if texts else TensorProto.INT64,
        keys=[] if texts else list(map(int, value)),
        string_keys=texts,
        values=_to_proto(items, TypeProto()),
    )


def _kind(proto: Any) -> str:
    return type(proto).__name__.removesuffix("Proto").lower()


def _read_file(path: Path) -> bytes:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError("it is over 2 GB")
        return path.read_bytes()
    except OSError as error:
        raise TracediffError(f"cannot read {path}: {error.strerror}.") from error


def _named_message(data: bytes, types: Mapping[str, TypeProto]) -> Any:
    """The message in a .pb file, if it has the name and the kind of one of `types`.

    The file does not say whether it holds a tensor, a sequence, an optional or a map, so each is
    tried.
    """
    for message in _MESSAGES.values():
        try:
            proto = message.FromString(data)
        except DecodeError:
            continue
        if proto.name in types and message in _messages_of(types[proto.name]):
            return proto
    return None


def _messages_of(declared: TypeProto) -> list[Any]:
    kind = declared.WhichOneof("value")
    return [_MESSAGES[kind]] if kind in _MESSAGES else list(_MESSAGES.values())

"""ONNX's TensorProto, SequenceProto and OptionalProto files."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from tracediff.core.dtypes import Array, Value
from tracediff.core.graph import TensorInfo
from tracediff.models.storage.external import find_weight_file
from tracediff.models.storage.wire import fields_of
from tracediff.sources.dumps.entry import Entry
from tracediff.sources.dumps.formats.disk import file_bytes

_TENSOR_NAME = 8
_TENSOR_RAW_DATA = 9
# Fields that SequenceProto and OptionalProto share.
_HELD_TENSOR = 3
_HELD_SEQUENCE = 5
# An unpacked list of numbers is one field an element, and protobuf's parser is then quicker.
_MOST_FIELDS_SCANNED = 100


class ProtoFile(Entry):
    rank = 1

    @cached_property
    def inner_name(self) -> str:  # type: ignore[override]
        with suppress(OSError, ValueError, IndexError):
            for number, _, payload in _first_fields(file_bytes(self.path)):
                if number == _TENSOR_NAME:
                    return str(payload, "utf-8")
        return ""

    def _read(self, expected: TensorInfo) -> Value:
        data = file_bytes(self.path)
        if expected.dtype == "none" and not _held(data, _HELD_TENSOR, _HELD_SEQUENCE):
            return None
        if not data:
            raise ValueError("it is empty")
        try:
            return self._value(data, expected)
        except IndexError as error:
            raise ValueError("it is cut off") from error

    def _value(self, data: memoryview, expected: TensorInfo) -> Value:
        if expected.dtype not in ("sequence", "map"):
            return self._tensor(data)
        from onnx import MapProto, SequenceProto

        from tracediff.models.storage.protos import from_proto

        if expected.dtype == "map":
            return from_proto(MapProto.FromString(bytes(data)))
        in_optional = _held(data, _HELD_SEQUENCE)
        return from_proto(SequenceProto.FromString(bytes(in_optional[0] if in_optional else data)))

    def _tensor(self, data: memoryview) -> Array:
        """Mapped and not copied, since a dump's tensors can be gigabytes."""
        from onnx import GraphProto, TensorProto

        from tracediff.models.storage.weights import Weights

        try:
            fields = list(_first_fields(data))
        except ValueError as error:
            raise ValueError("it is cut off, or is not a TensorProto") from error
        payloads = {number: payload for number, _, payload in fields}
        if _HELD_TENSOR in payloads:  # An optional.
            return self._tensor(payloads[_HELD_TENSOR])
        raw = payloads.get(_TENSOR_RAW_DATA) if len(fields) < _MOST_FIELDS_SCANNED else None
        header = (field for number, field, _ in fields if number != _TENSOR_RAW_DATA)
        proto = TensorProto.FromString(bytes(data) if raw is None else b"".join(header))
        if min(proto.dims, default=0) < 0 or not proto.data_type:
            raise ValueError("it has no valid shape and type")
        if raw is not None and math.prod(proto.dims) > 8 * len(raw):
            raise ValueError(f"its shape, {proto.dims}, claims more than its {len(raw):,} bytes")
        # As a graph's one initializer, the tensor is mapped and its external data confined.
        weights = Weights(
            GraphProto(initializer=[proto]),
            {} if raw is None else {0: raw},
            lambda location: find_weight_file(Path(self.path), location),
        )
        try:
            array = weights[proto.name]
        except Exception as error:
            raise error.__cause__ or error from None
        if raw is not None and len(raw) > array.nbytes:
            raise ValueError(f"it holds {len(raw):,} bytes, and its shape takes {array.nbytes:,}")
        return array


def _first_fields(data: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    return (field for _, field in zip(range(_MOST_FIELDS_SCANNED), fields_of(data), strict=False))


def _held(data: memoryview, *numbers: int) -> list[memoryview]:
    return [payload for number, _, payload in fields_of(data) if number in numbers]

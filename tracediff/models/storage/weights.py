"""A model's initializers as arrays, mapped from their files where the type allows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, SparseTensorProto, TensorProto

from tracediff.core.dtypes import (
    Array,
    DType,
    float_limits,
    integer_limits,
    is_extension,
    is_float,
    type_name,
)
from tracediff.core.errors import TracediffError, first_line
from tracediff.core.files import map_file
from tracediff.core.graph import TensorInfo

# In elements, once the tensor is dense.
_LARGEST_SPARSE = 2**31
# Each mapped file holds a file descriptor. macOS allows 256, and torch writes one file a weight.
_MOST_MAPPED_FILES = 64
_MOST_ALIGNED_BYTES = 512 << 20


class Weights(Mapping[str, Array]):
    """The main graph's initializers. Arrays are read-only, and may be unaligned."""

    def __init__(
        self, graph: GraphProto, embedded: Mapping[int, memoryview], locate: Callable[[str], Path]
    ) -> None:
        self._protos: dict[str, TensorProto | SparseTensorProto] = {
            **{tensor.name: tensor for tensor in graph.initializer},
            **{sparse.values.name: sparse for sparse in graph.sparse_initializer},
        }
        self._embedded = {graph.initializer[index].name: data for index, data in embedded.items()}
        self._locate = locate
        self._mapped: dict[str, memoryview] = {}
        # None for a weight that has been computed with only once.
        self._aligned: dict[str, Array | None] = {}
        self._aligned_room = _MOST_ALIGNED_BYTES

    def for_kernels(self, name: str) -> Array:
        """A weight to compute with.

        BLAS needs an aligned copy of most. It is kept from the second use on, up to a limit.
        """
        if (kept := self._aligned.get(name)) is not None:
            return kept
        weight, is_used_again = self[name], name in self._aligned
        self._aligned[name] = None
        if is_used_again and not weight.flags.aligned and weight.nbytes <= self._aligned_room:
            self._aligned[name] = weight = weight.copy()
            weight.flags.writeable = False
            self._aligned_room -= weight.nbytes
        return weight

    def info(self, name: str) -> TensorInfo:
        proto = self._protos[name]
        values = proto.values if isinstance(proto, SparseTensorProto) else proto
        return TensorInfo(type_name(_element_type(values)), tuple(proto.dims))

    def offsets_in(self, model: memoryview) -> dict[str, int]:
        """The offset in the model's bytes of each weight that numpy can read in place."""
        start = np.frombuffer(model, np.uint8).ctypes.data
        return {
            name: np.frombuffer(data, np.uint8).ctypes.data - start
            for name, data in self._embedded.items()
            if self._protos[name].data_location != TensorProto.EXTERNAL
            and not is_extension(_element_type(self._protos[name]))
        }

    def external_bytes(self, tensor: TensorProto) -> memoryview:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = entries.get("location", ""), int(entries.get("offset", 0))
        length = int(entries["length"]) if "length" in entries else _stored_bytes(tensor)
        if location not in self._mapped and len(self._mapped) < _MOST_MAPPED_FILES:
            self._mapped[location] = map_file(self._locate(location))
        if location in self._mapped:
            return self._mapped[location][offset : offset + length]
        return memoryview(bytes(map_file(self._locate(location))[offset : offset + length]))

    def __getitem__(self, name: str) -> Array:
        proto = self._protos[name]
        try:
            if isinstance(proto, SparseTensorProto):
                return densify(proto)
            if proto.data_location == TensorProto.EXTERNAL:
                return _view(proto, self.external_bytes(proto))
            if name in self._embedded:
                return _view(proto, self._embedded[name])
            return onnx.numpy_helper.to_array(proto)
        except (ValueError, TypeError, KeyError, IndexError) as error:
            raise TracediffError(
                f"the weight {name!r} is damaged or cut off ({first_line(error)}). "
                "Export or download the model again."
            ) from error

    def __contains__(self, name: object) -> bool:
        return name in self._protos

    def __iter__(self) -> Iterator[str]:
        return iter(self._protos)

    def __len__(self) -> int:
        return len(self._protos)


def _element_type(tensor: TensorProto) -> DType:
    try:
        return onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    except KeyError:
        raise TracediffError(
            f"the weight {tensor.name!r} has the type {tensor.data_type}, which onnx "
            f"{onnx.__version__} does not know. Upgrade onnx, or export the model again."
        ) from None


def _stored_bytes(tensor: TensorProto) -> int:
    dtype = _element_type(tensor)
    bits = 8 * dtype.itemsize
    if is_extension(dtype):
        bits = (float_limits(dtype) if is_float(dtype) else integer_limits(dtype)).bits
    return (math.prod(tensor.dims) * bits + 7) // 8


def densify(sparse: SparseTensorProto) -> Array:
    if math.prod(sparse.dims) > _LARGEST_SPARSE:
        raise ValueError(f"a sparse tensor of more than {_LARGEST_SPARSE:,} elements")
    values = onnx.numpy_helper.to_array(sparse.values)
    indices = onnx.numpy_helper.to_array(sparse.indices)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    if indices.ndim == 1:
        dense.reshape(-1)[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return dense


def _view(header: TensorProto, data: memoryview) -> Array:
    dtype = _element_type(header)
    count = math.prod(header.dims)
    if is_extension(dtype) and dtype.itemsize == 1:
        # Types of under eight bits are packed.
        packed = TensorProto(dims=header.dims, data_type=header.data_type)
        packed.raw_data = bytes(data[:count])
        return onnx.numpy_helper.to_array(packed)
    return np.frombuffer(data, dtype, count).reshape(tuple(header.dims))

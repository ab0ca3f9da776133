"""What a model declares of an input, and checking a given value against that."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import TypeProto

from tracediff.core.dtypes import (
    Array,
    Value,
    describe,
    format_shape,
    is_float,
    is_string,
    type_name,
)
from tracediff.core.errors import TracediffError, first_line
from tracediff.core.light_dataclass import light_dataclass

# Exporters write these for any unknown size, so two axes with such a name need not be equal.
_NO_NAMES = ("", "?", "None", "-1")
# The kinds of element, as numpy letters them, that Python's int and float may stand for.
_FITTING_KINDS = {"i": "iuf", "f": "f"}


@light_dataclass
class DeclaredInput:
    name: str
    # "tensor", "sequence", "map" or "sparse_tensor".
    kind: str
    optional: bool
    # Of the tensor, or of a sequence's tensors. None stands for unknown, as a rank or a size.
    dtype: np.dtype[Any] | None
    dims: tuple[int | str | None, ...] | None

    @classmethod
    def of(cls, value: onnx.ValueInfoProto) -> DeclaredInput:
        optional = value.type.HasField("optional_type")
        inner: TypeProto = value.type.optional_type.elem_type if optional else value.type
        kind = (inner.WhichOneof("value") or "tensor").removesuffix("_type")
        tensor = (inner.sequence_type.elem_type if kind == "sequence" else inner).tensor_type
        known = tensor.elem_type in onnx.helper.get_all_tensor_dtypes()
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) if known else None
        dims = tuple(map(_dim, tensor.shape.dim)) if tensor.HasField("shape") else None
        return cls(value.name, kind, optional, dtype, dims)

    def __str__(self) -> str:
        if self.kind not in ("tensor", "sequence"):
            return f"a {self.kind}"
        text = "a tensor" if self.dtype is None else type_name(self.dtype)
        if self.dims is not None:
            text += format_shape("?" if dim is None else dim for dim in self.dims)
        return f"a sequence of {text}" if self.kind == "sequence" else text

    @property
    def holds_floats(self) -> bool:
        return self.dtype is not None and is_float(self.dtype)

    def allows(self, shape: tuple[int, ...]) -> bool:
        if self.dims is None:
            return True
        return len(shape) == len(self.dims) and all(
            dim == size or not isinstance(dim, int)
            for dim, size in zip(self.dims, shape, strict=True)
        )

    def accept(self, value: Any) -> Value:
        """A given value in the form that the reference takes. No array is cast or reshaped."""
        if value is None:
            if not self.optional:
                raise self._refusal(describe(value))
            return None
        if self.kind == "map" or isinstance(value, dict):
            if self.kind != "map" or not isinstance(value, dict):
                raise self._refusal(f"a {type(value).__name__}")
            return value
        if self.kind != "sequence":
            return self._accept_tensor(value)
        if not isinstance(value, list | tuple):
            raise self._refusal(describe(np.asarray(value)))
        return list(value) if self.dtype is None else list(map(self._accept_tensor, value))

    def _accept_tensor(self, value: Any) -> Array:
        try:
            array = np.asarray(value)
            # Python's own numbers and lists have no width to get wrong.
            kinds = "" if hasattr(value, "dtype") else _FITTING_KINDS.get(array.dtype.kind, "")
            if self.dtype is not None and self.dtype.kind in kinds:
                array = np.asarray(value, self.dtype)
            if is_string(array.dtype):
                array = np.array([_text(item) for item in array.flat], object).reshape(array.shape)
        except (ValueError, TypeError, OverflowError, RuntimeError) as error:
            raise self._refusal(f"a {type(value).__name__} ({first_line(error)})") from error
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
        if (self.dtype is not None and array.dtype != self.dtype) or not self.allows(array.shape):
            raise self._refusal(describe(array))
        return array

    def _refusal(self, given: str) -> TracediffError:
        return TracediffError(
            f"the model's input {self.name!r} is {self}, but the given value is {given}. "
            "Give it in the model's type and shape."
        )


def _dim(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return None if dim.dim_param in _NO_NAMES else dim.dim_param


def _text(item: Any) -> str:
    if not isinstance(item, str | bytes):
        raise TypeError("it holds neither numbers nor text")
    return item.decode() if isinstance(item, bytes) else str(item)

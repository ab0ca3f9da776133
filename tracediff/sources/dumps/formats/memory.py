"""A mapping of array-likes."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from tracediff.core.dtypes import Array, Value, dtype_named, is_float
from tracediff.core.graph import TensorInfo
from tracediff.sources.dumps.entry import Entry, Form
from tracediff.trace.reader import Trace


class MappingItem(Entry):
    def __init__(self, tensors: Mapping[Any, Any], key: Any) -> None:
        super().__init__(str(key), repr(key))
        self._tensors = tensors
        self._key = key

    def read(self, expected: TensorInfo) -> Value:
        # An error from the mapping itself is the caller's, and is passed on as it is.
        value = self._tensors[self._key]
        try:
            return _value(value, expected)
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise self.damaged(
                f"a {type(value).__name__} that is not an array ({error})"
            ) from error

    def _form(self, expected: TensorInfo) -> Form:
        if isinstance(self._tensors, Trace):
            info = self._tensors.info(self._key)
            return Form(dtype_named(info.dtype), info.shape)
        value = self.read(expected)
        return Form(value.dtype, value.shape)


class NamedEntries(dict[str, Any]):
    """Values, or entries that have been paired already, under their tensors' names."""

    def entry(self, name: str) -> Entry:
        if not isinstance(self[name], Entry):
            return MappingItem(self, name)
        entry: Entry = copy.copy(self[name])
        entry.name, entry.inner_name = name, ""
        return entry


def mapping_entries(tensors: Mapping[Any, Any]) -> list[Entry]:
    if isinstance(tensors, NamedEntries):
        return list(map(tensors.entry, tensors))
    keys = tensors.header.tensors if isinstance(tensors, Trace) else tensors
    return [MappingItem(tensors, key) for key in keys]


def _value(value: Any, expected: TensorInfo) -> Value:
    if value is None or isinstance(value, dict):
        return value
    if not expected.is_tensor and isinstance(value, list | tuple):
        return [item if isinstance(item, dict) else _array(item) for item in value]
    array = _array(value)
    if expected.is_tensor and type(value) in (list, tuple, int, float):
        return _with_literal_type(array, dtype_named(expected.dtype))
    return array


def _array(value: Any) -> Array:
    if hasattr(value, "detach") and hasattr(value, "cpu"):  # torch
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":
            return value.float().numpy().astype(dtype_named("bfloat16"))
    if not hasattr(value, "__array__") and hasattr(value, "numpy"):  # tinygrad
        value = value.numpy()
    array = np.asarray(value)
    if array.dtype == object and not all(isinstance(item, str | bytes) for item in array.flat):
        raise TypeError("it holds neither numbers nor strings")
    return array


def _with_literal_type(array: Array, wanted: np.dtype[Any]) -> Array:
    """Python's numbers have no width, so they take the wanted type where that holds them."""
    if array.dtype in (np.float64, np.int64) and wanted.kind != "O":
        with suppress(FloatingPointError), np.errstate(over="raise", invalid="raise"):
            typed = array.astype(wanted)
            if is_float(wanted) or (array.dtype.kind == "i" and np.array_equal(typed, array)):
                return typed
    return array

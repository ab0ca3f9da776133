"""Conventions of type: int32 for int64, u8 for bool, widened floats, bare bits."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

import numpy as np

from tracediff.core.dtypes import (
    Array,
    DType,
    as_text,
    dtype_named,
    is_extension,
    is_float,
    is_integer,
    is_string,
    type_name,
)
from tracediff.core.graph import TensorInfo
from tracediff.sources.dumps.conventions.evidence import ConventionSamples, holds
from tracediff.sources.dumps.entry import Entry
from tracediff.sources.sentinels import is_narrowed_sentinel

# Models say "to the end" with the largest int64, which a backend with less clamps or wraps.
_MOST_AXES = 32
_INT32_ENDS = {sign * end for sign in (1, -1) for end in (2**31 - 1, 2**31)}
# Text usually gives a float six digits.
_SMALLEST_ROUNDED_IN_TEXT = 10**6
_SIX_DIGITS = 5e-6


class Types:
    """Undoes what holds across the dump, and leaves any other type as it is stored."""

    def __init__(self, samples: ConventionSamples) -> None:
        self._samples = samples
        self._trace = samples.trace
        self._stands_for = cache(self._vote)

    def fit(self, name: str, array: Array, entry: Entry) -> Array:
        wanted = dtype_named(self._trace.info(name).dtype)
        if array.dtype == wanted and wanted.kind != "O":
            if wanted == np.int64 and _may_hold_clamped_ends(array):
                return _as_integers(array, self._trace[name], from_text=False)
            return array
        array = as_written(array, wanted, entry)
        stored = array.dtype
        if stored == wanted or not _can_stand_for(stored, wanted):
            return array
        is_input = name not in self._trace.producers
        if entry.has_header and not is_input and self._stands_for(stored, wanted) is False:
            return array
        if entry.has_header or stored not in (np.int64, np.float64):
            self._samples.note(f"{type_name(wanted)} tensors are stored as {type_name(stored)}.")
        if not is_float(wanted):
            return _as_integers(array, self._trace[name], from_text=not entry.has_header)
        if not is_float(stored):
            return array.view(wanted)
        with np.errstate(over="ignore", invalid="ignore"):
            narrowed = array.astype(wanted)
        # Values that need the wider type show that the backend computed in it.
        return narrowed if np.array_equal(narrowed.astype(stored), array, equal_nan=True) else array

    def _vote(self, stored: DType, wanted: DType) -> bool | None:
        return holds(self._votes(stored, wanted))

    def _votes(self, stored: DType, wanted: DType) -> Iterator[bool]:
        # A writer that makes floats of integers does so for every type of them.
        all_as_floats = is_float(stored) and not is_float(wanted)

        def is_witness(info: TensorInfo) -> bool:
            dtype = dtype_named(info.dtype)
            return _is_discrete(dtype) if all_as_floats else dtype == wanted

        first = all_as_floats
        for name, _, form in self._samples.forms(is_witness):
            agrees = form.dtype.newbyteorder("=") == stored
            if agrees and first:
                first = False
                # The first to be a float may be a Cast that did nothing.
                agrees = self._samples.op(name) not in ("Cast", "CastLike", "QuantizeLinear")
            yield agrees


def as_written(array: Array, wanted: DType | None, entry: Entry) -> Array:
    """The array that the writer had: the file may lack its type, or have another byte order."""
    stored = array.dtype
    if is_string(stored):
        texts = [as_text(item) for item in array.flat]
        return np.array(texts, object).reshape(array.shape)
    if stored.kind == "V" and not is_extension(stored):
        if wanted is not None and is_extension(wanted) and wanted.itemsize == stored.itemsize:
            return array.view(wanted)
        if stored.itemsize == 2:
            return array.view(dtype_named("bfloat16"))
        raise entry.damaged(f"its type, {stored.str}, does not say what the bits are")
    return array if stored.isnative else array.astype(stored.newbyteorder("="))


def _may_hold_clamped_ends(array: Array) -> bool:
    """OpenVINO computes in int32 and hands back int64. Such a tensor has one value an axis."""
    return array.size <= _MOST_AXES and not _INT32_ENDS.isdisjoint(array.ravel().tolist())


def _is_discrete(dtype: DType) -> bool:
    return dtype.kind == "b" or is_integer(dtype)


def _can_stand_for(stored: DType, wanted: DType) -> bool:
    if is_float(wanted):
        if is_float(stored):
            return stored.itemsize > wanted.itemsize
        return stored.kind in "iu" and stored.itemsize == wanted.itemsize <= 2
    if not _is_discrete(wanted):
        return False
    if is_float(stored):
        return stored.itemsize >= 4
    if wanted.kind == "b" or is_extension(wanted):
        return is_integer(stored)
    # Mixing up int8 and uint8 is a fault; usize or u32 for int64 is not.
    return is_integer(stored) and stored.itemsize >= 4


def _as_integers(array: Array, expected: Array, from_text: bool) -> Array:
    wanted = expected.dtype
    if wanted.kind == "b":
        is_truth = array.dtype.kind != "f" or np.isin(array, (0, 1)).all()
        return np.asarray(array != 0) if is_truth else array
    if is_extension(wanted) and array.dtype == np.uint8 and array.max(initial=0) < 16:
        return array.view(wanted)
    with np.errstate(invalid="ignore", over="ignore"):
        fitted = array.astype(wanted)
        exact = (fitted.astype(array.dtype) == array) & ((fitted < 0) == (array < 0))
    if expected.size == array.size and wanted.itemsize >= 4:
        right = expected.reshape(array.shape)
        lost = _is_nearest_storable(array, right, from_text)
        fitted, exact = np.where(lost, right, fitted), exact | lost
    return np.asarray(fitted) if exact.all() else array


def _is_nearest_storable(array: Array, right: Array, from_text: bool) -> Array:
    """Where the stored type cannot hold the right value, and has what is nearest to it."""
    if array.dtype.kind == "f":
        rounded = right.astype(array.dtype)
        close = np.isclose(array, rounded, rtol=_SIX_DIGITS if from_text else 0, atol=0)
        return close & (np.abs(rounded) >= _SMALLEST_ROUNDED_IN_TEXT)
    # usize holds -1 as its largest value.
    wrapped = (array == right.astype(array.dtype)) & (array.dtype.kind == "u") & (right < 0)
    return is_narrowed_sentinel(array, right) | wrapped

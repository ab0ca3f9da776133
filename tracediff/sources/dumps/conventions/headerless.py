"""Raw and text files, whose type and shape come from the trace."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from functools import cache, cached_property
from itertools import islice
from typing import TypeVar

import numpy as np

from tracediff.core.dtypes import (
    Array,
    DType,
    Value,
    dtype_named,
    is_float,
    is_floats,
    type_name,
)
from tracediff.core.graph import TensorInfo
from tracediff.core.source import FULL_RESOLUTION, Resolution, Unjudgeable
from tracediff.sources.dumps.conventions.digits import (
    NO_DECIMALS,
    Spelling,
    are_whole,
    digits_of,
    spellings,
)
from tracediff.sources.dumps.conventions.evidence import ConventionSamples, sample, sample_distance
from tracediff.sources.dumps.entry import Entry
from tracediff.sources.dumps.formats.raw import RawFile, decode
from tracediff.sources.dumps.formats.text import TextFile

EntryType = TypeVar("EntryType", bound=Entry)

_MOST_VOTES = 3
_MOST_FILES_CONSULTED = 16
# Bytes read as the wrong type are at a distance of nearly 1.
_PLAUSIBLE = 0.3
# Text cannot be judged if its rounding is more than this part of a tensor's usual value.
_COARSEST = 0.1


class Headerless:
    """Reads files as flat arrays. One that is too short cannot be told from one that is cut off."""

    def __init__(self, samples: ConventionSamples) -> None:
        self._samples = samples
        self._trace = samples.trace
        self._stored_type = cache(self._vote_on_type)
        self.resolution = cache(self._resolution)

    def read(self, name: str, entry: Entry) -> Array:
        info = self._trace.info(name)
        array, held = self._numbers(name, entry)
        count = math.prod(info.shape)
        if array is not None and array.size == count:
            if isinstance(entry, TextFile) and self._is_cut_in_last_number(name, entry, array):
                raise entry.damaged("it is cut off inside its last number")
            return array
        if array is not None and array.size > count and self._has_preface(name, entry, array):
            raise entry.damaged(
                f"{array.size - count:,} whole numbers, such as a shape, stand before the "
                f"{count:,} elements of {info}. Leave them out, or start their line with #"
            )
        if array is not None and array.size > count and self._some_file_fits:
            return array
        if array is not None and not array.size:
            raise entry.damaged("it is empty")
        fault = "it is cut off, or " if array is None or array.size < count else ""
        raise entry.damaged(f"{fault}its {held} are not the {count:,} elements of {info}")

    def check_digits(self, name: str, value: Value, entry: Entry) -> None:
        """Raise if text agrees with the trace only because it has too few digits to differ."""
        if not isinstance(entry, TextFile) or not is_floats(value):
            return
        resolution, right = self.resolution(name, entry), self._trace[name].astype(np.float64)
        finite = np.isfinite(right)
        if value.shape != right.shape or not finite.any():
            return
        right = right[finite]
        size = np.linalg.norm(right) / math.sqrt(right.size)
        if not size or resolution.at(size) <= _COARSEST * size:
            return
        # What is wrong even at these digits is a cause.
        if (np.abs(value[finite] - right) <= 2 * resolution.at(np.abs(right))).all():
            raise Unjudgeable(
                f"{entry.label} has too few digits to judge values of about {size:.1g}. "
                "Write them with %.9g"
            )

    def _has_preface(self, name: str, entry: Entry, array: Array) -> bool:
        right = self._trace[name]
        if not isinstance(entry, TextFile) or not is_floats(right) or not right.size:
            return False
        preface, rest = array[: -right.size], array[-right.size :]
        return (preface % 1 == 0).all() and sample_distance(right, rest) < _PLAUSIBLE

    def _numbers(self, name: str, entry: Entry) -> tuple[Array | None, str]:
        """The values if they are a whole number, and the file's size in words."""
        info = self._trace.info(name)
        data = entry.read(info)
        wanted = dtype_named(info.dtype)
        if isinstance(entry, TextFile):
            with np.errstate(over="ignore"):
                return data.astype(wanted) if is_float(wanted) else data, f"{data.size:,} values"
        if wanted.kind == "O":
            raise entry.damaged("bare bytes cannot hold strings")
        dtype = self._stored_type(wanted)
        array = decode(data, dtype, math.prod(info.shape))
        if array is None:
            array = decode(data, dtype, data.size // dtype.itemsize)
        return array, f"{data.size:,} bytes"

    @cached_property
    def _some_file_fits(self) -> bool:
        """If none does, the files have some header or padding, which is no operator's fault."""
        for name, info, entry in self._files(lambda info: True, Entry):
            if entry.has_header:
                return True
            try:
                array, _ = self._numbers(name, entry)
            except Unjudgeable:
                continue
            if array is not None and array.size == math.prod(info.shape):
                return True
        return False

    def _files(
        self, wanted: Callable[[TensorInfo], bool], kind: type[EntryType]
    ) -> list[tuple[str, TensorInfo, EntryType]]:
        """The first few witnesses in one format."""
        entries = self._samples.entries(wanted)
        files = ((name, info, one) for name, info, one in entries if isinstance(one, kind))
        return list(islice(files, _MOST_FILES_CONSULTED))

    def _vote_on_type(self, wanted: DType) -> DType:
        """The type in which raw files hold the trace's tensors of one type."""
        by_contents: Counter[DType] = Counter()
        by_size: Counter[DType] = Counter()
        for name, info, entry in self._files(lambda info: info.dtype == wanted.name, RawFile):
            distances = self._distances(name, info, entry)
            nearest = sorted(distances, key=distances.__getitem__)
            by_size.update(nearest[:1])
            best, second, *_ = (*sorted(distances.values()), 1.0, 1.0)
            # Zeros are the same in any type of their width.
            if best < min(second, _PLAUSIBLE):
                by_contents[nearest[0]] += 1
            if by_contents.total() == _MOST_VOTES:
                break
        stored = wanted
        if by_contents:
            stored = max(by_contents, key=lambda dtype: (by_contents[dtype], dtype == wanted))
        elif by_size and not any(dtype.itemsize == wanted.itemsize for dtype in by_size):
            commonest, files = by_size.most_common(1)[0]
            # One float file of half the size is cut off; several are a convention.
            if files > 1 or not is_float(wanted):
                stored = commonest
        if is_float(stored) and stored.itemsize < wanted.itemsize and is_float(wanted):
            self._samples.note(f"{type_name(wanted)} tensors are stored as {type_name(stored)}.")
        return stored

    def _distances(self, name: str, info: TensorInfo, entry: Entry) -> dict[DType, float]:
        """For each type that fits the file's size, its distance from the trace's tensor."""
        try:
            data = entry.read(info)
        except Unjudgeable:
            return {}
        wanted = dtype_named(info.dtype)
        # Sorted, values are alike in any layout.
        expected = np.sort(sample(self._trace[name]))
        distances = {}
        for dtype in _possible_types(wanted) if data.size else ():
            array = decode(data, dtype, math.prod(info.shape))
            if array is None:
                continue
            values = np.sort(sample(array))
            found = sample_distance(expected, values)
            if not is_float(wanted) and is_float(dtype):
                # Integers' bits would not read as whole floats, so these are floats, however wrong.
                if np.array_equal(values, np.round(values)):
                    distances[dtype] = min(found, _PLAUSIBLE / 2)
            elif found < _PLAUSIBLE or not _is_half_of_int64(array, wanted):
                distances[dtype] = found
        return distances

    def _is_cut_in_last_number(self, name: str, entry: TextFile, array: Array) -> bool:
        if array.dtype.kind == "O" or not entry.ends_in_a_digit():
            return False
        others = [other for *_, other in self._files(lambda info: True, TextFile) if other != entry]
        if not others or 2 * sum(other.ends_in_a_digit() for other in others) >= len(others):
            return False
        resolution = self.resolution(name, entry)
        last, right = float(array[-1]), float(self._trace[name].flat[-1])
        return bool(abs(last - right) > 2 * resolution.relative * abs(right) + resolution.absolute)

    def _resolution(self, name: str, entry: Entry) -> Resolution:
        info = self._trace.info(name)
        if not isinstance(entry, TextFile) or not _holds_floats(info):
            return FULL_RESOLUTION
        own, common = spellings(entry.sample(info)[:256]), self._common_spellings
        digits = digits_of(own, common)
        overall = digits_of(common, []) if common else digits
        if are_whole(own + common) and (np.nan_to_num(sample(self._trace[name])) % 1).any():
            digits = overall = NO_DECIMALS
        self._samples.note(f"Text is judged at the digits that it has: {overall.words}.")
        # Reading the text rounds once more: by under an ulp, and by no more than writing did.
        relative, absolute = digits.resolution.relative, digits.resolution.absolute
        dtype = dtype_named(info.dtype)
        if dtype.itemsize < 4:
            return Resolution(2 * relative, 2 * absolute)
        return Resolution(relative + float(np.finfo(dtype).eps), absolute)

    @cached_property
    def _common_spellings(self) -> list[Spelling]:
        files = self._files(
            lambda info: _holds_floats(info) and math.prod(info.shape) > 1, TextFile
        )
        files = files or self._files(_holds_floats, TextFile)
        return [number for _, info, entry in files for number in spellings(entry.sample(info)[:32])]


def _holds_floats(info: TensorInfo) -> bool:
    return info.is_tensor and is_float(dtype_named(info.dtype))


def _is_half_of_int64(array: Array, wanted: DType) -> bool:
    """Whether what reads as int32 is int64 that was cut off: every other word is a sign."""
    signs = array[1::2]
    is_narrow = array.dtype == np.int32 and wanted.itemsize == 8
    return is_narrow and signs.size > 0 and bool(np.isin(signs, (0, -1)).all())


def _possible_types(wanted: DType) -> list[DType]:
    """The earlier wins a tie."""
    others = ["f4", "f2", "bfloat16", "f8"] if is_float(wanted) else ["i4", "f4", "i8"]
    swapped = [wanted.newbyteorder()] if wanted.kind in "fiu" else []
    return list(dict.fromkeys([wanted, *map(dtype_named, others), *swapped]))

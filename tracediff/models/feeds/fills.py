"""The contents of a generated input, from its name, its type and its use in the graph."""

from __future__ import annotations

import math
import re
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from tracediff.core.dtypes import (
    Array,
    computable,
    integer_limits,
    is_integer,
    is_string,
    type_name,
)
from tracediff.core.errors import TracediffError
from tracediff.models.feeds.declared import DeclaredInput
from tracediff.models.feeds.roles import configured_size, is_waveform, name_words
from tracediff.models.feeds.sizes import InputShapes
from tracediff.models.feeds.usage import InputUsage

# Each is an operator with the position of an input. These must be positive.
_POSITIVE = {
    *(("Div", 1), ("Mod", 1), ("Sqrt", 0), ("Log", 0), ("Reciprocal", 0)),
    *(("BatchNormalization", 4), ("QuantizeLinear", 1), ("DequantizeLinear", 1)),
}
# These are counts or sizes, for which 1 is always safe.
_COUNTS = {
    *(("Reshape", 1), ("Expand", 1), ("Tile", 1), ("ConstantOfShape", 0), ("TopK", 1)),
    *(("Range", 1), ("Range", 2), ("Resize", 2), ("Resize", 3), ("Slice", 4), ("OneHot", 1)),
}
# These are the lengths of sequences.
_LENGTHS = {("LSTM", 4), ("GRU", 4), ("RNN", 4), ("ReverseSequence", 1)}
_WORDS = ("the", "quick", "brown", "fox", "jumps", "over", "lazy", "dogs")
# An input such as `speed` or `scales` is a setting, and gets ones, if it has no more elements.
_MOST_SETTINGS = 8

# The values, which broadcast to the input's shape, and a few words on what they are.
Filling = tuple[Any, str]


class InputFiller:
    """Fills one input. Its values depend only on the seed, its name and its shape.

    They are meant to let the model run as it does in use: token ids lie within their table, a mask
    hides nothing, and a divisor stays away from zero.
    """

    def __init__(
        self,
        declared: DeclaredInput,
        sizes: InputShapes,
        usage: InputUsage,
        config: Mapping[str, Any],
        seed: int,
    ) -> None:
        assert declared.dtype is not None
        self._declared = declared
        self._dtype = declared.dtype
        self._is_bool = declared.dtype.kind == "b"
        self._shape = sizes.shapes[declared.name]
        self._sizes = sizes
        self._config = config
        self._uses = usage.uses(declared.name)
        self._table = usage.table_size(declared.name)
        self._words = name_words(declared.name)
        self._random = np.random.default_rng([seed, zlib.crc32(declared.name.encode())])

    def fill(self, request: str | None) -> tuple[Array, str]:
        """The values, and words on what they are. `request` is what --fill says of the input."""
        if request is None:
            values, text = self._by_meaning() or self._at_random()
        elif request == "rand":
            values, text = self._at_random()
        else:
            values, text = self._as_written(str(request)), request
        if np.shape(values) != self._shape:
            values = np.broadcast_to(values, self._shape).copy()
        return np.asarray(values).astype(self._dtype, copy=False), text

    def _named(self, pattern: str) -> bool:
        return bool(re.search(rf"\b({pattern})\b", self._words))

    def _by_meaning(self) -> Filling | None:
        if is_string(self._dtype):
            return None
        if self._named("masks?"):
            return self._mask()
        if self._is_bool:
            return _constant(self._sizes.past > 0) if self._named("cache") else None
        if self._uses & _COUNTS:
            return _constant(1)
        if is_integer(self._dtype):
            return self._integer_by_meaning()
        factor = self._named("speed|scales?|rate|temperature|penalty|factor")
        small = len(self._shape) < 2 and math.prod(self._shape) <= _MOST_SETTINGS
        return _constant(1) if factor and small else None

    def _mask(self) -> Filling:
        """A mask that hides nothing: zeros if it is added to scores or marks padding, else ones."""
        added = not self._is_bool and not is_integer(self._dtype) and ("Add", 1) in self._uses
        hides_if_true = self._is_bool and self._named("padding")
        return _constant(0 if added or hides_if_true else 1)

    def _integer_by_meaning(self) -> Filling | None:
        past = self._sizes.past
        if self._named("positions?|pos ids") and self._shape:
            positions = np.arange(past, past + self._shape[-1])
            return positions % self._table if self._table else positions, f"positions from {past}"
        if self._named("sr|sampl(e|ing) rate"):
            return _constant(16000)
        if self._named("lengths?|lens?|seqlens?") or self._uses & _LENGTHS:
            length = self._sizes.length(self._declared.name)
            if self._named("seqlens k"):  # GroupQueryAttention's index of the last token.
                return _constant(past + length - 1)
            if self._named("past"):
                return _constant(past)
            return _constant(past + length if self._named("total") else length)
        return None

    def _at_random(self) -> Filling:
        if is_string(self._dtype):
            return self._random.choice(np.array(_WORDS, object), self._shape), "random words"
        if self._is_bool or self._named("masks?"):
            bits = self._random.integers(0, 2, self._shape, np.uint8)
            if self._named("masks?") and self._shape:
                bits[..., :1] = self._mask()[0]  # A row that hides everything gives NaN.
            return bits, "random 0 and 1"
        if is_integer(self._dtype) or self._table:
            low, high = self._integer_range()
            return self._random.integers(low, high, self._shape), f"random in {low}..{high - 1}"
        if self._uses & _POSITIVE or "e8m0" in self._dtype.name:
            return self._random.random(self._shape, np.float32) + 0.5, "random in 0.5..1.5"
        # Sound lies within -1..1, and the vectors that stand for a voice are about as small.
        quiet = is_waveform(self._declared) or self._named("style|speaker|voice")
        deviation = 0.1 if quiet else 1
        values = self._random.standard_normal(self._shape, np.float32)
        values *= deviation
        return values, f"normal with deviation {deviation}"

    def _integer_range(self) -> tuple[int, int]:
        """The least value, and one more than the greatest."""
        limits = integer_limits(self._dtype if is_integer(self._dtype) else np.dtype(np.int32))
        low = 1 if self._uses & _POSITIVE else 0
        if self._table:
            return 0, min(self._table, limits.max + 1)
        if self._named("type|segment"):
            high = configured_size(self._config, "type_vocab_size") or 1
        elif self._named("sid|speaker"):
            high = 1
        elif self._named("ids|tokens?"):
            high = configured_size(self._config, "vocab_size") or 10
        elif self._dtype.itemsize == 1:  # Pixels, or quantised values.
            return low or limits.min, limits.max + 1
        else:
            high = 10
        return min(low, high - 1), min(high, limits.max + 1)

    def _as_written(self, request: str) -> Array:
        texts = {"ones": "1", "zeros": "0"}.get(request, request).split(",")
        flag = f"--fill {self._declared.name}={request}"
        if len(texts) > 1 and (len(texts),) not in (self._shape[-1:], (math.prod(self._shape),)):
            raise TracediffError(
                f"{flag} has {len(texts)} numbers, and the input's shape is {list(self._shape)}. "
                "Give one number, one row or every element."
            )
        whole = is_integer(self._dtype) or self._is_bool
        try:
            numbers = [(int if whole else float)(text) for text in texts]
            values = np.array(texts if is_string(self._dtype) else numbers).astype(self._dtype)
            if whole and computable(values).tolist() != numbers:
                raise ValueError(request)
        except (ValueError, OverflowError) as error:
            raise TracediffError(
                f"{flag} does not fit the input's type, {type_name(self._dtype)}. "
                "Give ones, zeros, rand or numbers of that type."
            ) from error
        if len(texts) == math.prod(self._shape):
            return values.reshape(self._shape)
        return values if len(texts) > 1 else values.reshape(())


def _constant(value: int) -> Filling:
    return value, f"all {value:d}"

"""The keys or values that GroupQueryAttention keeps from step to step."""

from __future__ import annotations

from typing import NamedTuple

import ml_dtypes
import numpy as np

from tracediff.core.dtypes import Array
from tracediff.reference.contrib.block_quantised import unpack
from tracediff.reference.ops.quantisation import dequantise, round_steps


class CacheStep(NamedTuple):
    # For each entry of the batch, the number of tokens before this step and after it.
    starts: Array
    ends: Array
    # No entry has more tokens than this.
    total: int
    # Above 0 if the cache need only keep that many recent tokens.
    window: int
    # Whether a chunk's padding is cached too, after its tokens.
    keeps_padding: bool
    bits: int

    def apply(self, past: Array | None, new: Array, scale: Array | None) -> tuple[Array, Array]:
        """What the queries see, indexed by position, and the cache after the step."""
        if scale is None:
            return self._extend(past, new)
        if past is None or past.dtype.kind not in "iu":
            raise NotImplementedError("only a quantised cache of integers is implemented")
        scale = scale.reshape(()) if scale.size == 1 else scale.reshape(new.shape[1], 1, -1)
        if self.bits != 4:
            seen, present = self._extend(past, round_steps(new / scale, np.zeros((), np.int8)))
            return dequantise(seen, scale, None), present
        middle = np.array(8, ml_dtypes.uint4)
        levels = round_steps(new / scale, middle).astype(np.uint8)
        seen, present = self._extend(past, levels[..., ::2] | levels[..., 1::2] << 4)
        return dequantise(unpack(seen, 4), scale, middle), present

    def _extend(self, past: Array | None, new: Array) -> tuple[Array, Array]:
        """Rows that hold no token are 0."""
        batch, heads, length, size = new.shape
        past = new[:, :, :0] if past is None else past
        capacity = past.shape[2]
        rows = max(self.total, capacity, self.starts.max(initial=0) + length)
        tokens = np.zeros((batch, heads, rows, size), new.dtype)
        for entry, start in enumerate(self.starts):
            held = self.held(start, capacity)
            if held > capacity:
                raise ValueError(f"seqlens_k counts {start} earlier tokens, the past {capacity}")
            tokens[entry, :, start - held : start] = past[entry, :, :held]
            count = length if self.keeps_padding else self.ends[entry] - start
            tokens[entry, :, start : start + count] = new[entry, :, :count]
        if not self.window:
            return tokens[:, :, : self.total], tokens[:, :, : max(self.total, capacity)]
        present = np.zeros_like(past)
        for entry, end in enumerate(self.ends):
            held = self.held(end, capacity)
            present[entry, :, :held] = tokens[entry, :, end - held : end]
        return tokens[:, :, : self.total], present

    def held(self, count: int, capacity: int) -> int:
        """How many of `count` tokens are kept. A full cache drops all that the window allows."""
        if not self.window or count <= capacity:
            return count
        return capacity - (capacity - count) % (capacity - self.window + 1)

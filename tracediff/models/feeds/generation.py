"""How each step of a generation gets its inputs from the step before.

A trace holds this, so that `compare` can follow a backend's own tokens without importing onnx.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field

import numpy as np

from tracediff.core.dtypes import Array, Value, computable
from tracediff.core.light_dataclass import light_dataclass


@light_dataclass
class Generation:
    # For each carried input, the output that it takes over.
    carried: dict[str, str]
    # The input that takes the greedy token, and the output that it is chosen from.
    tokens: str | None = None
    logits: str | None = None
    # The inputs that keep count of the tokens, each with its rule in `_advanced`.
    counters: dict[str, str] = field(default_factory=dict)
    # How many tokens each step after the first adds.
    stride: int = 1

    def next_feeds(
        self, feeds: Mapping[str, Value], outputs: Mapping[str, Value]
    ) -> dict[str, Value]:
        """The inputs of the step after one that had these. Those with no rule stay as they are."""
        following = dict(feeds)
        for name, output in self.carried.items():
            if not is_placeholder(outputs[output], feeds[name]):
                following[name] = outputs[output]
        consumed = self.stride
        if self.tokens and self.logits:
            consumed = feeds[self.tokens].shape[-1]
            following[self.tokens] = greedy_tokens(outputs[self.logits], feeds[self.tokens])
        for name, rule in self.counters.items():
            following[name] = np.asarray(
                _advanced(rule, feeds[name], consumed, self.stride), feeds[name].dtype
            )
        return following


def is_placeholder(output: Value, fed: Value) -> bool:
    """Whether an output is empty, and so means that the input is to be kept.

    A merged decoder gives the encoder's cache once, and an empty tensor from then on.
    """
    return isinstance(output, np.ndarray) and not output.size and bool(np.size(fed))


def last_scores(logits: Array) -> Array:
    """One row of scores for each sequence of the batch: that of its last position."""
    return computable(logits[:, -1] if logits.ndim == 3 else logits).reshape(-1, logits.shape[-1])


def greedy_tokens(logits: Array, earlier_tokens: Array) -> Array:
    shape = (*earlier_tokens.shape[:-1], 1)
    best = last_scores(logits).argmax(-1)
    # With no batch axis, the rows are positions.
    return best[-np.prod(shape) :].reshape(shape).astype(earlier_tokens.dtype)


def _advanced(rule: str, value: Array, consumed: int, stride: int) -> Array:
    """A counter's next value. The last step read `consumed` tokens, and the next reads `stride`."""
    if rule == "cache flag":
        return np.ones_like(value)
    if rule == "past length":
        return value + consumed
    if rule == "total length":
        return value + stride
    if rule == "positions":
        return value[..., -1:] + np.arange(1, stride + 1) if value.ndim else value + consumed
    # A mask. Its largest value hides nothing, whether it is multiplied or added.
    rows = value[..., -stride:, :] if value.ndim > 2 else value
    visible = np.full((*rows.shape[:-1], stride), rows.max())
    if rule == "mask":
        return np.concatenate([rows, visible], -1)
    # One of a fixed length fills up, and then slides.
    seen = (rows == rows.max()).reshape(-1, rows.shape[-1]).any(0)
    end = np.flatnonzero(seen)[-1] + 1
    grown = np.concatenate([rows[..., :end], visible, rows[..., end + stride :]], -1)
    return grown[..., -rows.shape[-1] :]

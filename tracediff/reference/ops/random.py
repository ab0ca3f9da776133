"""Random operators. Each node has a seed of its own, so a model always gives the same trace."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracediff.core.dtypes import Array
from tracediff.reference.element_types import FLOAT, numbered_type
from tracediff.reference.registry import Call, operator

ALWAYS_RANDOM = frozenset(
    {
        "Bernoulli",
        "Multinomial",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
    }
)


@operator("RandomNormal", "RandomNormalLike")
def random_normal(
    like: Array | None = None,
    *,
    call: Call,
    mean: float,
    scale: float,
    shape: Sequence[int] = (),
    dtype: int = 0,
    seed: float | None = None,
) -> Array:
    values = _generator(call, seed).normal(mean, scale, shape if like is None else like.shape)
    return np.asarray(values).astype(_result_type(dtype, like))


@operator("RandomUniform", "RandomUniformLike")
def random_uniform(
    like: Array | None = None,
    *,
    call: Call,
    low: float,
    high: float,
    shape: Sequence[int] = (),
    dtype: int = 0,
    seed: float | None = None,
) -> Array:
    values = _generator(call, seed).uniform(low, high, shape if like is None else like.shape)
    return np.asarray(values).astype(_result_type(dtype, like))


@operator("Bernoulli")
def bernoulli(p: Array, *, call: Call, dtype: int = 0, seed: float | None = None) -> Array:
    ones = _generator(call, seed).uniform(size=p.shape) < p.astype(np.float64)
    return np.asarray(ones).astype(_result_type(dtype, p))


@operator("Multinomial")
def multinomial(
    logits: Array, *, call: Call, sample_size: int, dtype: int, seed: float | None = None
) -> Array:
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    totals = np.cumsum(weights, axis=1, dtype=np.float64)
    draws = _generator(call, seed).uniform(size=(len(logits), sample_size)) * totals[:, -1:]
    classes = [row.searchsorted(drawn, "right") for row, drawn in zip(totals, draws, strict=True)]
    return np.array(classes, _result_type(dtype, None)).reshape(draws.shape)


@operator("Dropout", until=11)
def dropout_for_inference(x: Array, kept: bool = True, **_: Any) -> tuple[Array, Array]:
    """`kept` is no attribute: before opset 12, the spec does not say what fills the mask."""
    return x, np.full(x.shape, kept)


@operator("Dropout", since=12)
def dropout(
    x: Array,
    ratio: Array | None = None,
    training_mode: Array | None = None,
    *,
    call: Call,
    seed: int | None = None,
) -> tuple[Array, Array]:
    if not drops(ratio, training_mode):
        return x, np.ones(x.shape, bool)
    dropped = 0.5 if ratio is None else ratio.item()
    mask = np.asarray(_generator(call, seed).uniform(size=x.shape) >= dropped)
    return x * mask / (1 - dropped), mask


def drops(ratio: Array | None = None, training_mode: Array | None = None) -> bool:
    """Whether Dropout is random with these inputs."""
    training = training_mode is not None and bool(training_mode.any())
    return training and (ratio is None or bool((ratio > 0).any()))


def _generator(call: Call, seed: float | None) -> np.random.RandomState:
    """RandomState, because numpy never changes its streams. Each iteration draws afresh."""
    if seed is not None and np.isfinite(seed) and not call.scope:
        return np.random.RandomState(int(seed) % 2**32)
    return np.random.RandomState(zlib.crc32(f"{call.scope}{call.outputs[0]}{seed}".encode()))


def _result_type(dtype: int, like: Array | None) -> np.dtype[Any]:
    if dtype or like is None:
        return numbered_type(dtype or FLOAT)
    return like.dtype

"""Rounding-sized noise, whose spread through a replay shows what rounding can do to a result."""

from __future__ import annotations

import zlib

import numpy as np

from tracediff.core.dtypes import Array, computable
from tracediff.core.precision import FP16, Precision
from tracediff.verdict.bounds import finite_or_zero


def perturbed(value: Array, amplitude: Array | float, name: str, world: int) -> Array:
    """`value`, each element moved by one to two times `amplitude`.

    Worlds n and -n move the opposite way, so one of them carries a near tie to its other side.
    """
    seed = abs(world), zlib.crc32(name.encode(errors="replace"))
    noise = np.random.default_rng(seed).random(value.shape, np.float32) * 2 - 1
    noise = (noise + np.copysign(np.float32(1), noise)) * (1 if world > 0 else -1)
    wide = computable(value)
    moved = np.asarray(wide + finite_or_zero(np.asarray(noise * amplitude))).astype(value.dtype)
    return np.where(np.isfinite(computable(moved)), moved, value)


def unless_whole(value: Array, amplitude: Array | float, precision: Precision) -> Array:
    """Small whole numbers are sizes, exponents and masks, which no rounding has touched."""
    wide = computable(value)
    whole = (np.rint(wide) == wide) & (np.abs(wide) * min(precision.eps, FP16.eps) <= 1 / 8)
    return np.where(whole, wide.dtype.type(0), amplitude)


def block_maxima(sizes: Array, block: int) -> Array:
    """For each element, the largest of its block along the last axis."""
    length = sizes.shape[-1]
    maxima = np.maximum.reduceat(sizes, np.arange(0, length, block), axis=-1)
    return np.repeat(maxima, block, axis=-1)[..., :length]

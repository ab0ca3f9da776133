"""Strategies for quantised tensors."""

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

BYTES = st.sampled_from([np.uint8, np.int8])
# The types of activations and weights that onnxruntime multiplies.
OPERAND_TYPES = st.sampled_from([(np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8)])
SEEDS = st.integers(0, 9999)


def levels(seed, shape, dtype):
    """Values from the type's whole range."""
    limits = ml_dtypes.iinfo(dtype)
    values = np.random.default_rng(seed).integers(limits.min, limits.max + 1, shape)
    return np.asarray(values).astype(dtype)


def weight_levels(seed, shape, dtype):
    """7 bits: without VNNI, onnxruntime's x86 kernels saturate on the products of larger ones."""
    return np.asarray(levels(seed, shape, dtype) // 2)


def scales(seed, shape=(), size=0.02, dtype=np.float32):
    return np.asarray(np.random.default_rng(seed).uniform(0.5, 1.5, shape) * size).astype(dtype)


def maybe(data, value):
    return value if data.draw(st.booleans()) else None


def assert_at_most_rare_flips(actual, expected):
    """Rounding may move a value that lies near the middle of two levels to the other one."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    difference = np.abs(actual.astype(int) - expected)
    assert difference.max(initial=0) <= 1
    assert difference.sum() <= 1 + difference.size // 100

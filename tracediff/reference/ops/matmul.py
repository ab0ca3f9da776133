"""Matrix products, kept on BLAS whatever the layout of their operands."""

from __future__ import annotations

import math

import numpy as np

from tracediff.core import threads
from tracediff.core.dtypes import Array
from tracediff.reference.registry import operator

# Threads share out work by elements. BLAS adds this many terms in the time of one such element.
_TERMS_AN_ELEMENT = 16


@operator("MatMul")
def matmul(a: Array, b: Array) -> Array:
    if a.ndim > 2 and b.ndim == 2:
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return matmul(rows, b).reshape(*a.shape[:-1], b.shape[1])
    return product(for_blas(a), for_blas(b))


def product(a: Array, b: Array, out: Array | None = None) -> Array:
    """`np.matmul`, on all cores."""
    is_plain = min(a.ndim, b.ndim) > 1 and a.size and b.size and a.shape[-1] == b.shape[-2]
    if not (threads.shares_products and is_plain):
        return np.asarray(np.matmul(a, b, out=out, order="C"))
    rows, columns = a.shape[-2], b.shape[-1]
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    y = np.empty((*batch, rows, columns), np.result_type(a, b)) if out is None else out

    def fill(part: slice) -> None:
        if rows > columns:
            np.matmul(a[..., part, :], b, out=y[..., part, :])
        else:
            np.matmul(a, b[..., part], out=y[..., part])

    count = max(rows, columns)
    threads.in_shares(fill, count, y.size // count * a.shape[-1] // _TERMS_AN_ELEMENT, most=count)
    return y


@operator("Gemm")
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 1,
) -> Array:
    y = matmul(a.mT if transA and a.ndim > 1 else a, b.T if transB else b)
    if alpha != 1:
        y = y * alpha
    if c is not None and beta != 0:
        term = c if beta == 1 else c * beta
        y = y.astype(np.result_type(y, term), copy=False)
        y += term
    return y.astype(a.dtype, copy=False)


def for_blas(x: Array) -> Array:
    """`x`, copied unless BLAS can read its last two axes as they lie, by rows or by columns."""
    if x.flags.aligned and x.ndim > 1:
        for along, across in (-1, -2), (-2, -1):
            if x.strides[along] == x.itemsize and x.strides[across] >= x.itemsize * x.shape[along]:
                return x
    return np.require(x, requirements=["C", "A"])

"""Matrix products and convolutions, fused with transposes, a scale or an activation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tracediff.core.dtypes import Array
from tracediff.reference.contrib import microsoft
from tracediff.reference.contrib.activations import fast_gelu, plus
from tracediff.reference.ops.activations import ACTIVATIONS_BY_NAME
from tracediff.reference.ops.convolution import conv
from tracediff.reference.ops.matmul import gemm, matmul


@microsoft("FusedMatMul", "TransposeMatMul")
def fused_matmul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    y = matmul(_transposed(a, transA, transBatchA), _transposed(b, transB, transBatchB))
    return y if alpha == 1 else y * alpha


def _transposed(x: Array, matrices: int, batches: int) -> Array:
    if batches:
        x = np.moveaxis(x, 0, -2)
    return x.mT if matrices and x.ndim > 1 else x


@microsoft("FusedGemm")
def fused_gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Array:
    given = [p for p in (activation_alpha, activation_beta, activation_gamma) if p is not None]
    return _activate(gemm(a, b, c, **attributes), activation, given)


@microsoft("GemmFastGelu")
def gemm_fast_gelu(x: Array, w: Array, bias: Array | None = None) -> Array:
    return fast_gelu(matmul(x, w), bias)


@microsoft("FusedConv")
def fused_conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Array:
    return _activate(plus(conv(x, w, bias, **geometry), residual), activation, activation_params)


def _activate(x: Array, name: str, parameters: Sequence[float]) -> Array:
    if not name:
        return x
    if name.lower() not in ACTIVATIONS_BY_NAME:
        raise NotImplementedError(f"the fused activation {name} is not implemented")
    return ACTIVATIONS_BY_NAME[name.lower()](x, *parameters)

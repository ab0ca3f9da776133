"""Matrix products and convolutions, fused with transposes, a scale or an activation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracediff.dtypes import Array
from tracediff.reference.contrib.activations import fast_gelu, plus
from tracediff.reference.contrib.domain import microsoft
from tracediff.reference.ops.activations import leaky_relu, relu, sigmoid
from tracediff.reference.ops.convolution import conv
from tracediff.reference.ops.matmul import gemm, matmul

# Each takes the operator's attributes by position.
_ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "": lambda x: x,
    "Clip": np.clip,
    "Elu": lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    "HardSigmoid": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "HardSwish": lambda x, *_: x * np.clip(x / 6 + 0.5, 0, 1),
    "LeakyRelu": lambda x, alpha: leaky_relu(x, alpha=alpha),
    "ParametricSoftplus": lambda x, alpha, beta: alpha * np.logaddexp(beta * x, 0),
    "Relu": relu,
    "ScaledTanh": lambda x, alpha, beta: alpha * np.tanh(beta * x),
    "Selu": lambda x, alpha, gamma: gamma * np.where(x > 0, x, alpha * np.expm1(x)),
    "Sigmoid": sigmoid,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Tanh": np.tanh,
    "ThresholdedRelu": lambda x, alpha: np.where(x > alpha, x, 0),
}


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
    if name not in _ACTIVATIONS:
        raise NotImplementedError(f"the fused activation {name} is not implemented")
    return _ACTIVATIONS[name](x, *parameters)

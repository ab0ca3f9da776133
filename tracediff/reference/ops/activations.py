"""Activations that the stock evaluator computes slowly, roughly or not on scalars."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from tracediff.core.blocks import map_elements
from tracediff.core.dtypes import Array
from tracediff.reference.registry import operator

# erf(x) = tanh(c0 x + c1 x^3 + c2 x^5 + ...), to a relative 1e-8: a minimax fit on [0, 4.3].
# Beyond that the polynomial keeps rising, so tanh stays at 1 with no clipping.
_ERF = (
    1.128379179,
    0.1027721499,
    -2.065720115e-04,
    -5.954651516e-04,
    6.946146882e-05,
    1.260967405e-06,
    -1.272175626e-06,
    1.538020914e-07,
    -8.301113787e-09,
    1.740274625e-10,
)
# (1 + tanh(t)) / 2 = 1 / (1 + exp(-2t)), which does not cancel for negative t.
_GELU_EXPONENTS = {
    "none": [-2 * c / math.sqrt(2) ** (2 * k + 1) for k, c in enumerate(_ERF)],
    "tanh": [-2 * c * math.sqrt(2 / math.pi) for c in (1, 0.044715)],
}


@operator("Erf")
def erf(x: Array) -> Array:
    if x.dtype != np.float32:
        from scipy import special

        return np.asarray(special.erf(x)).astype(x.dtype, copy=False)
    return map_elements(lambda piece, out: np.tanh(_odd_polynomial(_ERF, piece, out), out=out), x)


@operator("Gelu")
def gelu(x: Array, *, approximate: str = "none") -> Array:
    if approximate not in _GELU_EXPONENTS:
        raise ValueError(f"unknown approximation {approximate!r}")
    if approximate == "none" and x.dtype != np.float32:
        from scipy import special

        return np.asarray(x * special.ndtr(x)).astype(x.dtype, copy=False)

    def fill(piece: Array, out: Array) -> None:
        _over_one_plus_exp(piece, _odd_polynomial(_GELU_EXPONENTS[approximate], piece, out))

    return map_elements(fill, x)


@operator("GeGLU")
def geglu(gate: Array, value: Array, *, approximate: str = "none") -> Array:
    if gate.shape != value.shape:
        raise ValueError("the inputs differ in shape")
    return gelu(gate, approximate=approximate) * value


@operator("Sigmoid", since=6)
def sigmoid(x: Array) -> Array:
    return map_elements(lambda piece, out: _over_one_plus_exp(1, np.negative(piece, out=out)), x)


@operator("Relu", since=6)
def relu(x: Array) -> Array:
    # With two scalar limits, clip is vectorised; maximum with one is not.
    return x.clip(0, np.iinfo(x.dtype).max if x.dtype.kind in "iu" else np.inf)


@operator("LeakyRelu", since=6)
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    def fill(piece: Array, out: Array) -> None:
        piece.clip(-np.inf, 0, out=out)
        out *= alpha
        out += relu(piece)

    return map_elements(fill, x)


@operator("HardSwish")
def hard_swish(x: Array) -> Array:
    def fill(piece: Array, out: Array) -> None:
        np.add(piece, 3, out=out).clip(0, 6, out=out)
        out /= 6
        out *= piece

    return map_elements(fill, x)


@operator("Elu", since=6)
def elu(x: Array, alpha: float) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(x))


@operator("Selu", since=6)
def selu(x: Array, alpha: float, gamma: float) -> Array:
    return gamma * elu(x, alpha)


@operator("Celu")
def celu(x: Array, alpha: float) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(x / alpha))


@operator("Softplus")
def softplus(x: Array) -> Array:
    return np.logaddexp(x, 0)


@operator("Softsign")
def softsign(x: Array) -> Array:
    return x / (1 + np.abs(x))


# Those that other operators name in an attribute. Each takes its own attributes by position.
ACTIVATIONS_BY_NAME: dict[str, Callable[..., Array]] = {
    "affine": lambda x, alpha, beta: alpha * x + beta,
    "clip": np.clip,
    "elu": elu,
    "hardsigmoid": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "hardswish": lambda x, *_: hard_swish(x),
    "leakyrelu": lambda x, alpha: leaky_relu(x, alpha=alpha),
    "parametricsoftplus": lambda x, alpha, beta: alpha * np.logaddexp(beta * x, 0),
    "relu": relu,
    "scaledtanh": lambda x, alpha, beta: alpha * np.tanh(beta * x),
    "selu": selu,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),  # Quicker than blocks on a recurrent step.
    "softplus": softplus,
    "softsign": softsign,
    "tanh": np.tanh,
    "thresholdedrelu": lambda x, alpha: np.where(x > alpha, x, 0),
}


def _odd_polynomial(coefficients: Sequence[float], x: Array, out: Array) -> Array:
    square = np.square(x)
    np.multiply(square, coefficients[-1], out=out)
    for coefficient in coefficients[-2:0:-1]:
        out += coefficient
        out *= square
    out += coefficients[0]
    out *= x
    return out


def _over_one_plus_exp(numerator: Array | int, out: Array) -> None:
    np.exp(out, out=out)
    out += 1
    np.divide(numerator, out, out=out)

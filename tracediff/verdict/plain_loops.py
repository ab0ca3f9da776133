"""The extra error of plain but right code, such as a sum with one accumulator.

It is worked out from the node's own input, so only awkward data widens a bound.
"""

from __future__ import annotations

import math

import numpy as np

from tracediff.core.dtypes import Array, computable
from tracediff.verdict.allowance import finite_or_zero
from tracediff.verdict.operation import Operation
from tracediff.verdict.rules import Rule

_CENTRING = ("GroupNormalization", "InstanceNormalization", "LayerNormalization")
# A relative error. A sum or a variance that has lost more is a fault, however that came about.
_MOST_LOST = 4e-3


def plain_loop_allowance(
    rule: Rule, operation: Operation, terms: float, is_noise: bool = False
) -> Array | float:
    """For sums, softmax and normalisations; zero for other operators.

    The spread of noise is about four times its amplitude, so `is_noise` lowers the limit likewise.
    """
    if terms < 2 or rule.is_product or rule.nudge:
        return 0.0
    x = computable(operation.inputs[0])
    if not x.size or x.size % terms:
        return 0.0
    rows = x.reshape(-1, round(terms))
    if operation.node.op == "Softmax":
        drift = _drift(np.exp(rows - rows.max(1, keepdims=True)))
    else:
        centred = rows - rows.mean(1, keepdims=True)
        drift = max(map(_drift, (np.abs(rows), rows * rows, centred * centred)))
    allowance = (
        min(2 * drift, _MOST_LOST / (4 if is_noise else 1)) * rule.magnitude(operation)
        if drift
        else 0.0
    )
    if operation.node.op in _CENTRING and operation.result.shape == x.shape:
        return allowance + _one_pass_variance(rows, operation).reshape(x.shape)
    return allowance


def _drift(rows: Array) -> float:
    """The relative error of summing with one accumulator, if it is more than chance gives.

    Equal terms all round the same way, so their error grows with the length and not its root.
    """
    errors = np.abs(rows.cumsum(1)[:, -1] / rows.sum(1, np.longdouble) - 1)
    drift = float(finite_or_zero(errors).max())
    return drift if drift > np.finfo(rows.dtype).eps * math.sqrt(rows.shape[1]) / 2 else 0.0


def _one_pass_variance(rows: Array, operation: Operation) -> Array:
    """The error of a variance that is computed as mean(x * x) - mean(x) ** 2.

    Where the mean is large, the two nearly cancel and their rounding errors remain.
    """
    mean = rows.mean(1, keepdims=True)
    variance = rows.var(1, keepdims=True) + operation.node.attributes.get("epsilon", 1e-5)
    lost = np.finfo(rows.dtype).eps * math.sqrt(rows.shape[1]) * mean * mean / variance
    standardised = np.abs(rows - mean) / np.sqrt(variance)
    return np.minimum(lost, _MOST_LOST) * standardised * operation.size(1).max()

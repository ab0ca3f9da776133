"""What several kinds of explanation need to know about operators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tracediff.core.dtypes import Value

# Those that a backend computes by an approximation of its own.
FUNCTIONS = frozenset(
    """
    Acos Acosh Asin Asinh Atan Atanh BiasGelu Celu Cos Cosh Div Elu Erf Exp FastGelu Gelu Log Mish
    Pow QuickGelu Reciprocal Selu Sigmoid Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh
    """.split()  # noqa: SIM905
)
# Each result follows from the elements at its own place in the broadcast inputs.
ELEMENTWISE = FUNCTIONS | frozenset(
    """
    Abs Add And BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Clip Equal Floor
    Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual Max Mean Min
    Mod Mul Neg Not Or PRelu Relu Round Shrink Sign Sub Sum ThresholdedRelu Where Xor
    """.split()  # noqa: SIM905
)
RECURRENT = ("LSTM", "GRU", "RNN")


def axes_worked_over(
    op: str, opset: int, attributes: Mapping[str, Any], inputs: Sequence[Value]
) -> tuple[int, ...]:
    """The axes of the first input that a reduction or a softmax combines; none for others."""
    rank = np.ndim(inputs[0]) if inputs and isinstance(inputs[0], np.ndarray) else 0
    given = inputs[1].ravel().tolist() if op.startswith(("Reduce", "Cum")) and _has(inputs) else []
    axes: Sequence[int] = []
    if not rank:
        return ()
    if op.startswith("Global"):
        axes = range(2, rank)
    elif op.startswith(("Reduce", "Cum")):
        axes = given or attributes.get("axes") or range(rank)
    elif op in ("Softmax", "LogSoftmax", "Hardmax") and opset < 13:
        axes = range(attributes["axis"] % rank, rank)
    elif op in ("Softmax", "LogSoftmax", "Hardmax", "ArgMax", "ArgMin", "TopK", "LpNormalization"):
        axes = [attributes["axis"]]
    return tuple(sorted(axis % rank for axis in axes))


def _has(inputs: Sequence[Value]) -> bool:
    return len(inputs) > 1 and inputs[1] is not None

"""What several kinds of explanation need to know about operators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tracediff.core.dtypes import Value

# Later than any real opset, so that it finds the newest schema of an operator.
LATEST_OPSET = 999
# Operators that a backend computes by an approximation of its own.
FUNCTIONS = frozenset(
    """
    Acos Acosh Asin Asinh Atan Atanh BiasGelu Celu Cos Cosh Div Elu Erf Exp FastGelu Gelu Log Mish
    Pow QuickGelu Reciprocal Selu Sigmoid Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh
    """.split()  # noqa: SIM905
)
# Operators whose every result follows from the elements at the same place in the inputs.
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
    axes: Sequence[int] = []
    if not rank:
        return ()
    if op.startswith("Global"):
        axes = range(2, rank)
    elif op.startswith(("Reduce", "Cum")):
        given = [] if len(inputs) < 2 or inputs[1] is None else inputs[1].ravel().tolist()
        axes = given or attributes.get("axes") or range(rank)
    elif op in ("Softmax", "LogSoftmax", "Hardmax") and opset < 13:
        axes = range(attributes["axis"] % rank, rank)
    elif op in ("Softmax", "LogSoftmax", "Hardmax", "ArgMax", "ArgMin", "TopK", "LpNormalization"):
        axes = [attributes["axis"]]
    return tuple(sorted(axis % rank for axis in axes))

"""Before opset 7, binary operators line their second input up at `axis`."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracediff.core.dtypes import Array
from tracediff.reference.registry import Call, operator

_UFUNCS: dict[str, np.ufunc] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
    "Equal": np.equal,
    "Greater": np.greater,
    "Less": np.less,
}


@operator(*_UFUNCS, until=6)
def binary(
    a: Array, b: Array, *, call: Call, broadcast: int, axis: int | None = None, **_: Any
) -> Array:
    return _UFUNCS[call.op](a, aligned(b, a, axis) if broadcast else b)


def aligned(b: Array, a: Array, axis: int | None) -> Array:
    return b if axis is None else b.reshape(b.shape + (1,) * (len(a.shape[axis:]) - b.ndim))

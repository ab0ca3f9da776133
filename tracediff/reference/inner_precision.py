"""Operators whose specification puts one of their steps in a type of its own."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracediff.core.dtypes import float_limits
from tracediff.core.graph import Node
from tracediff.reference.element_types import FLOAT, numbered_type

_TYPE_ATTRIBUTES = {
    "Attention": "softmax_precision",
    "FlexAttention": "softmax_precision",
    "GroupNormalization": "stash_type",
    "LayerNormalization": "stash_type",
    "RMSNormalization": "stash_type",
    "SimplifiedLayerNormalization": "stash_type",
}


def inner_precision(node: Node, opset: int) -> np.dtype[Any] | None:
    """The coarsest type that the specification has the node round to on the way, if any.

    A float64 LayerNormalization with `stash_type=1` standardises in float32. Some backends do
    that and some stay in float64, so the reference stays exact and both lie within this type's
    rounding of it.
    """
    if node.domain:
        return None
    # The functions that define these hold a rounded float32 constant, whatever the data's type.
    rounded_constant = node.op in ("Attention", "HardSwish") or (
        node.op == "Gelu" and node.attributes.get("approximate") == "tanh"
    )
    codes: list[int] = [FLOAT] if rounded_constant else []
    if name := _TYPE_ATTRIBUTES.get(node.op):
        # The default of stash_type is float32, and GroupNormalization has it from opset 21 on.
        has_default = name == "stash_type" and (node.op != "GroupNormalization" or opset >= 21)
        codes.append(node.attributes.get(name, FLOAT if has_default else 0))
    dtypes = [numbered_type(code) for code in codes if code]
    return max(dtypes, key=lambda dtype: float(float_limits(dtype).eps), default=None)

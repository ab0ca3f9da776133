"""Kinds of operator, as converters treat them."""

from __future__ import annotations

from tracediff.core.graph import Node

# Operators that give their input again, rounded or in another type.
COPYING = ("Cast", "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")
# Operators that only select and move elements, so that quantisers let them work on codes.
MOVING = frozenset((
    "Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "Identity",
    "MaxPool", "NhwcMaxPool", "Pad", "Reshape", "Resize", "Slice", "SpaceToDepth", "Split",
    "Squeeze", "Tile", "Transpose", "Unsqueeze",
))  # fmt: skip
# By a part of an operator's name, its family: FusedConv is a Conv, and QGemm a MatMul.
_FAMILIES = {
    "Gemm": "MatMul", "MatMul": "MatMul", "ConvTranspose": "ConvTranspose", "Conv": "Conv",
    "LSTM": "LSTM", "GatherBlockQuantized": "Gather", "MaxPool": "MaxPool",
    "QAttention": "Attention",
}  # fmt: skip
PRODUCTS = ("MatMul", "Conv", "ConvTranspose")


def family(node: Node) -> str:
    """A name that an operator shares with its quantised and fused forms."""
    found = (name for part, name in _FAMILIES.items() if part in node.op)
    return next(found, node.op.removeprefix("QLinear"))


def quantises(op: str) -> bool:
    """Whether an operator makes or reads codes: the integers or float8 of a quantised tensor."""
    is_prefixed = op.startswith("Q") and op[1:2].isupper()
    return is_prefixed or any(part in op for part in ("uantize", "Integer", "NBits", "Bnb4"))

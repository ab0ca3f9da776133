"""Nodes that a right backend computes bit for bit, checked without loading onnx or the model.

This is a quicker way to the judge's own answer. A tensor that fails it still goes to the judge.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tracediff.core.blocks import in_row_order
from tracediff.core.dtypes import Array, Value, type_name
from tracediff.core.graph import Node
from tracediff.reference.custom import find_custom
from tracediff.trace.reader import Trace
from tracediff.verdict.backend import BackendTensors

# These keep every element, so the result differs from the trace just as their input did.
REARRANGING = frozenset(("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"))
# IEEE 754 leaves these one right result.
_ARITHMETIC: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Div": np.divide,
    "Mul": np.multiply,
    "Relu": lambda x: np.maximum(x, x.dtype.type(0)),
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Where": np.where,
}


def is_bit_exact(backend: BackendTensors, node: Node, name: str, actual: Value) -> bool:
    source, info = backend.source, backend.trace.info(name)
    if node.domain or source.is_cut or find_custom(node.domain, node.op):
        return False
    if not isinstance(actual, np.ndarray):
        return False
    if (type_name(actual.dtype), actual.shape) != (info.dtype, info.shape):
        return False
    if node.op in REARRANGING:
        x = _operand(backend, node.inputs[0])
        if x is None or x.shape != backend.trace.info(node.inputs[0]).shape:
            return False
        right = x.transpose(node.attributes.get("perm")) if node.op == "Transpose" else x
        return x.dtype == actual.dtype and np.array_equal(
            in_row_order(right).reshape(info.shape), actual
        )
    # A converted node reads rounded copies of its operands.
    kernel = None if source.types_are_declared else _kernel(node, name, backend.trace)
    if kernel is None or actual.dtype not in (np.float32, np.float64):
        return False
    operands = [_operand(backend, read) for read in node.inputs if read]
    if any(operand is None for operand in operands):
        return False
    try:
        with np.errstate(all="ignore"):
            right = kernel(*operands)
    except (ValueError, TypeError):  # An earlier fault has changed a shape or a type.
        return False
    return right.dtype == actual.dtype and np.array_equal(right, actual)


def _kernel(node: Node, name: str, trace: Trace) -> Callable[..., Any] | None:
    attributes = node.attributes
    if node.op == "Concat":
        return lambda *parts: np.concatenate(parts, attributes["axis"])
    if node.op == "Split" and all(output in trace for output in node.outputs):
        return partial(_part_of_split, node, name, trace)
    if node.op == "MaxPool" and node.outputs == (name,):
        from tracediff.reference.ops.pooling import max_pool
        from tracediff.reference.registry import Call

        return lambda x: max_pool(x, call=Call(node.op, 0, node.outputs), **attributes)
    # Before opset 7, attributes said how to broadcast.
    return None if attributes else _ARITHMETIC.get(node.op)


def _part_of_split(node: Node, name: str, trace: Trace, x: Array, *given: Array) -> Array:
    """Where the input and the sizes are as recorded, the cuts are too."""
    axis = node.attributes.get("axis", 0)
    sizes = [trace.info(output).shape[axis] for output in node.outputs]
    if x.ndim != len(trace.info(name).shape) or x.shape[axis] != sum(sizes):
        raise ValueError("another input")
    if any(other.tolist() != sizes for other in given):
        raise ValueError("other sizes")
    return np.split(x, np.cumsum(sizes[:-1], dtype=int), axis)[node.outputs.index(name)]


def _operand(backend: BackendTensors, name: str) -> Array | None:
    trace = backend.trace
    if found := backend.find(name):
        value = found.value
    elif name in trace.header.inputs:
        value = trace[name]
    elif (maker := trace.producers.get(name)) is None:
        value = trace.small_weight(name)
    else:
        value = trace[name] if maker.op == "Constant" else None
    return value if isinstance(value, np.ndarray) else None

"""What the rounding of a node's operands does to its result.

The walk takes that rounding for noise, but quantising is often one-sided: every small value
after a Gelu goes to zero, and a flat area of an image rounds alike.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from tracediff.core.dtypes import Array, Value, is_floats
from tracediff.core.errors import OperatorError
from tracediff.core.graph import Node
from tracediff.reference.evaluator import Reference
from tracediff.reference.region import run_region
from tracediff.sources.converted.tensors import as_float32
from tracediff.trace.reader import Trace


def shifted(
    name: str,
    nodes: list[Node],
    trace: Trace,
    shown: Mapping[str, Value],
    error_of: Callable[[str], Array | None],
) -> tuple[Array, Array] | None:
    """`name` from the tensors as shown, and from those moved by their signed errors."""
    made = {made for node in nodes for made in node.outputs}
    reads = {read for node in nodes for read in node.reads} - made
    plain = {read: _operand(read, trace, shown) for read in reads}
    moved = {
        read: np.asarray(value + error, value.dtype)
        for read, value in plain.items()
        if (error := error_of(read)) is not None
    }
    reference = Reference(trace.model)
    try:
        before = run_region(nodes, reference.run_node, plain.__getitem__, {})[name]
        after = (
            run_region(nodes, reference.run_node, plain.__getitem__, moved)[name]
            if moved
            else before
        )
    except OperatorError:  # The walk meets the same error, and reports it.
        return None
    return (before, after) if before.shape == after.shape == trace.info(name).shape else None


def _operand(name: str, trace: Trace, shown: Mapping[str, Value]) -> Value:
    original = trace[name] if name in trace else trace.model.weights[name]
    if name not in shown:
        return original
    value = shown[name]
    return as_float32(value).astype(original.dtype, copy=False) if is_floats(value) else value

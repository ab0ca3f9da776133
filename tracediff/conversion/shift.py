"""What the rounding of a node's operands does to its result.

The walk takes that rounding for noise, but quantising is often one-sided: every small value
after a Gelu goes to zero, and a flat area of an image rounds alike.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from tracediff.conversion.converted import as_float32
from tracediff.dtypes import Array, Value, is_floats
from tracediff.errors import OperatorError
from tracediff.graph import Node
from tracediff.reference.evaluator import Reference
from tracediff.trace.reader import Trace


def shifted(
    name: str, trace: Trace, shown: Mapping[str, Value], error_of: Callable[[str], Array | None]
) -> tuple[Array, Array] | None:
    """`name` from the tensors as shown, and from those moved by their signed errors."""
    nodes = region_of(name, trace, shown)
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
        before = _run(reference, nodes, plain)[name]
        after = _run(reference, nodes, plain | moved)[name] if moved else before
    except OperatorError:  # The walk meets the same error, and reports it.
        return None
    return (before, after) if before.shape == after.shape == trace.info(name).shape else None


def region_of(name: str, trace: Trace, shown: Mapping[str, Value]) -> list[Node]:
    """The nodes that compute `name` from the nearest tensors that are shown, in order."""
    waiting = [trace.producers[name]]
    nodes = {waiting[0].position: waiting[0]}
    while waiting:
        for read in waiting.pop().reads:
            node = trace.producers.get(read)
            if node and read not in shown and node.position not in nodes:
                nodes[node.position] = node
                waiting.append(node)
    return [nodes[position] for position in sorted(nodes)]


def _operand(name: str, trace: Trace, shown: Mapping[str, Value]) -> Value:
    original = trace[name] if name in trace else trace.model.weights[name]
    if name not in shown:
        return original
    value = shown[name]
    return as_float32(value).astype(original.dtype, copy=False) if is_floats(value) else value


def _run(reference: Reference, nodes: list[Node], given: dict[str, Value]) -> dict[str, Value]:
    values = dict(given)
    for node in nodes:
        inputs = [values[name] if name else None for name in node.inputs]
        outputs = reference.run_node(node, inputs, [values[name] for name in node.captures])
        values.update(zip(node.outputs, outputs, strict=True))
    return values

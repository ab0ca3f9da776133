"""Running a plain node from its record in a trace, with neither onnx nor the model loaded.

Loading those takes as long as all the replays of a passing comparison. The kernels are the
reference's own. What their schemas would add, default attributes and the outputs' types, is in the
trace. Any other node, and any that fails here, is left to the `Reference`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np

from tracediff.core.dtypes import Value, dtype_named, is_floats, type_name
from tracediff.core.graph import Node
from tracediff.reference.custom import find_custom
from tracediff.reference.operand_types import operand_types
from tracediff.reference.ops.random import ALWAYS_RANDOM
from tracediff.reference.registry import Call, Kernel, call_kernel, find_standard_kernel
from tracediff.trace.reader import Trace

# onnx's own operators are just these: the first on any numbers, the second on floats.
_STOCK_ARITHMETIC: dict[str, Kernel] = {
    "Add": np.add,
    "Max": lambda *operands: reduce(np.maximum, operands),
    "Min": lambda *operands: reduce(np.minimum, operands),
    "Mul": np.multiply,
    "Sub": np.subtract,
}
_STOCK_FUNCTIONS: dict[str, Kernel] = {
    "Abs": np.abs,
    "Cos": np.cos,
    "Div": np.divide,
    "Exp": np.exp,
    "Log": np.log,
    "Neg": np.negative,
    "Sin": np.sin,
    "Sqrt": np.sqrt,
    "Tanh": np.tanh,
}


class DirectKernels:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._header = trace, trace.header
        self.opset = trace.header.opset

    def knows(self, node: Node) -> bool:
        """Whether the node is a standard operator of the main graph, and not a random one."""
        is_listed = not (node.domain or node.scope) and node.op in self._header.default_attributes
        is_random = node.op in ALWAYS_RANDOM or node.op == "Dropout"
        return is_listed and not (is_random or find_custom("", node.op))

    def run(self, node: Node, inputs: Sequence[Value]) -> list[Value] | None:
        """The node's outputs, or None if only the `Reference` can run it."""
        if not self.knows(node) or not all(map(self._has_recorded_type, node.inputs, inputs)):
            return None
        if node.op == "Constant":
            return [self._trace[node.outputs[0]]]
        kernel = find_standard_kernel("", node.op, self.opset)
        if kernel is None and not node.attributes:
            function = _STOCK_FUNCTIONS.get(node.op) if any(map(is_floats, inputs)) else None
            kernel = function or _STOCK_ARITHMETIC.get(node.op)
        if kernel is None:
            return None
        with suppress(Exception), np.errstate(all="ignore"):
            attributes = _as_given({**self._header.default_attributes[node.op], **node.attributes})
            prepared = operand_types("", node.op, self.opset).prepared(inputs)
            outputs = call_kernel(
                kernel, prepared, attributes, Call(node.op, self.opset, node.outputs)
            )
            return [self._finished(name, outputs[at]) for at, name in enumerate(node.outputs)]
        return None

    def _has_recorded_type(self, name: str, value: Value) -> bool:
        if not name:
            return True
        info = self._header.tensors.get(name) or self._header.weights[name]
        return isinstance(value, np.ndarray) and type_name(value.dtype) == info.dtype != "string"

    def _finished(self, name: str, value: Value) -> Value:
        """Raises if the output is omitted, or is no tensor of numbers."""
        dtype = dtype_named(self._header.tensors[name].dtype)
        if dtype.hasobject:
            raise TypeError("strings")
        return np.asarray(value).astype(dtype, copy=False)


def _as_given(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Recorded attributes as kernels take them. Raises if a record only describes its value."""

    def given(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(given, value))
        if isinstance(value, str) and (not value.isidentifier() or value.endswith("Proto")):
            raise ValueError(value)
        return np.float32(value) if isinstance(value, float) or value in ("inf", "nan") else value

    return {name: given(value) for name, value in attributes.items()}

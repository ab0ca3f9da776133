"""One output of a node on known inputs: what a bound is worked out from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from tracediff.core.dtypes import Array, Value, computable, is_floats
from tracediff.core.graph import Node
from tracediff.core.light_dataclass import light_dataclass
from tracediff.core.masks import is_deep_mask
from tracediff.core.scan import typical_size
from tracediff.verdict.allowance import Block

_ROW_BY_ROW = ("LayerNormalization", "LogSoftmax", "MatMul", "Softmax")


@light_dataclass
class Operation:
    node: Node
    opset: int
    inputs: Sequence[Value]
    result: Array
    # Computes the same output from other inputs, in a type that numpy computes with.
    rerun: Callable[[Sequence[Value]], Array]
    # The operation that this is a block of.
    whole: Operation | None = None

    @cached_property
    def typical(self) -> float:
        return self.whole.typical if self.whole else typical_size(self.result)

    @cached_property
    def largest(self) -> float:
        """The size of the largest result; infinite if one is not finite."""
        if self.whole:
            return self.whole.largest
        values = np.abs(self.result) if self.result.dtype.kind == "c" else self.result
        low, high = values.min(initial=0), values.max(initial=0)
        return float(max(-low, high)) if low <= high and not is_deep_mask(low) else np.inf

    def size(self, index: int) -> Array:
        """The absolute values of an input; zero if it is omitted."""
        value = self.inputs[index] if index < len(self.inputs) else None
        return np.zeros((), np.float32) if value is None else np.abs(computable(value))

    def changed(self, change: Callable[[Array], Array]) -> list[Value]:
        """The inputs, with every float one changed."""
        return [change(computable(value)) if is_floats(value) else value for value in self.inputs]

    def of_block(self, block: Block, is_elementwise: bool) -> Operation | None:
        """The operation that gives one block of the result, if the node can be cut that way."""
        inputs, shape = list(self.inputs), self.result.shape
        if is_elementwise and self.node.op not in ("BatchNormalization", "DequantizeLinear"):
            for at, value in enumerate(inputs):
                if np.size(value) > 1:
                    inputs[at] = np.broadcast_to(value, shape)[block]
        elif self._is_row_by_row and len(block) < len(shape):
            inputs[0] = inputs[0][block]
        else:
            return None
        return replace(self, inputs=inputs, result=self.result[block], whole=self)

    @property
    def _is_row_by_row(self) -> bool:
        if self.node.op not in _ROW_BY_ROW or self.opset < 13:
            return False
        first, *others = self.inputs
        most_axes = 2 if self.node.op == "MatMul" else 1
        return (
            self.node.attributes.get("axis", -1) in (-1, first.ndim - 1)
            and first.shape[:-1] == self.result.shape[:-1]
            and all(np.ndim(other) <= most_axes for other in others)
        )

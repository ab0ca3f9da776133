"""Narrow floats are computed in float32 and rounded once; outputs get the schema's types."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np

from tracediff.core.dtypes import Array, Value, is_float, is_string

# These only move data or read its shape, so their inputs are not even copied into alignment.
_MOVES = frozenset(
    """
    CenterCropPad Compress Concat ConcatFromSequence DepthToSpace Expand Flatten Gather
    GatherBlockQuantized GatherElements GatherND Identity Optional OptionalGetElement
    OptionalHasElement Pad Reshape ReverseSequence SequenceConstruct SequenceInsert Shape Size Slice
    SpaceToDepth Split SplitToSequence Squeeze TensorScatter Tile Transpose Trilu Unsqueeze Where
    """.split()  # noqa: SIM905
)
# What these compute, or the type that they give, depends on the types of their inputs.
_READS_TYPES = frozenset(
    """
    Bernoulli BitCast Cast CastLike Clip DequantizeLinear DequantizePacked EyeLike QLinearMatMul
    QuantizeLinear RandomNormalLike RandomUniformLike Range
    """.split()  # noqa: SIM905
)
# Outputs that are float32 statistics at any precision, in operators that have no schema here.
_STATISTICS = {
    "SimplifiedLayerNormalization": (1,),
    "SkipLayerNormalization": (1, 2),
    "SkipSimplifiedLayerNormalization": (1, 2),
}
# The input whose type the results take, where it is not the first float.
_TYPE_SOURCE = {"SimplifiedLayerNormalization": 1}


class OperandTypes:
    """Prepares an operator's inputs and finishes its outputs."""

    def __init__(self, domain: str, op: str, opset: int, exact_types: bool = False) -> None:
        self._op = op
        self._moves = op in _MOVES
        self._exact = exact_types or self._moves or op in _READS_TYPES
        self._schema_key = domain, op, opset

    @cached_property
    def _sources(self) -> list[np.dtype[Any] | list[int]]:
        from tracediff.reference.schemas import output_types  # `prepared` needs no onnx.

        return output_types(*self._schema_key)

    def prepared(self, inputs: Sequence[Value]) -> Sequence[Value]:
        return inputs if self._moves else [self._prepared(value) for value in inputs]

    def finished(self, outputs: Sequence[Value], inputs: Sequence[Value]) -> list[Value]:
        """`inputs` are as the node was given them, not as prepared."""
        values = [_as_value(output) for output in outputs]
        for index, value in enumerate(values):
            if isinstance(value, np.ndarray):
                dtype = self._output_type(index, value, inputs)
                if dtype is not None and dtype != value.dtype and not is_string(dtype):
                    values[index] = value.astype(dtype)
        return values

    def _prepared(self, value: Value) -> Value:
        if not isinstance(value, np.ndarray):
            return value
        if value.itemsize < 4 and not self._exact and is_float(value.dtype):
            return value.astype(np.float32)
        # BLAS refuses unaligned arrays, and most mapped weights are.
        return value if value.flags.aligned else value.copy("K")

    def _output_type(
        self, index: int, value: Array, inputs: Sequence[Value]
    ) -> np.dtype[Any] | None:
        if self._sources:
            source = self._sources[min(index, len(self._sources) - 1)]
            if not isinstance(source, list):
                return source
            for position in source:
                if position < len(inputs) and isinstance(inputs[position], np.ndarray):
                    return inputs[position].dtype
            if not source:
                return None
        if self._exact or value.dtype.char not in "fd" or index in _STATISTICS.get(self._op, ()):
            return None
        tensors = (v for v in inputs[_TYPE_SOURCE.get(self._op, 0) :] if isinstance(v, np.ndarray))
        return next((v.dtype for v in tensors if v.itemsize > 1 and is_float(v.dtype)), None)


operand_types = cache(OperandTypes)


def _as_value(result: Any) -> Value:
    """numpy hands back bare scalars, and strings of fixed width."""
    if result is None or isinstance(result, list | dict):
        return result
    array = np.asarray(result, object if isinstance(result, str) else None)
    return array.astype(object) if array.dtype.kind == "U" else array

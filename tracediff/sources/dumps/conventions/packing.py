"""The shapes in which a tensor can be stored."""

from __future__ import annotations

import math
from enum import StrEnum
from functools import cache

from tracediff.core.dtypes import Shape
from tracediff.core.graph import TensorInfo


class Packing(StrEnum):
    """How a shape is shortened. Each value is the sentence that reports it."""

    WHOLE = ""
    BATCHLESS = "Tensors are stored without their batch axis of 1."
    FLAT = "Tensors are stored as flat buffers."
    BOXED = "Scalars are stored with the shape [1]."

    def of(self, shape: Shape) -> Shape:
        if self is Packing.FLAT or (self is Packing.BOXED and not shape):
            return (math.prod(shape),)
        return shape[1:] if self is Packing.BATCHLESS and shape[:1] == (1,) else shape

    def shows_in(self, info: TensorInfo) -> bool:
        if self is Packing.BOXED:
            return not info.shape
        return len(info.shape) > 1 and self.of(info.shape) != info.shape


@cache
def readings(shape: Shape, stored: Shape) -> tuple[tuple[bool, Packing], ...]:
    """The ways in which `shape` can come to be stored so: channels last or not, and packed how."""
    ordered = {False: shape}
    if len(shape) == 4:
        ordered[True] = (shape[0], *shape[2:], shape[1])
    return tuple(
        (last, packing)
        for last, whole in ordered.items()
        for packing in Packing
        if packing.of(whole) == stored and (packing is Packing.WHOLE or stored != whole)
    )

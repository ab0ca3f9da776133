"""Sequences and optionals. An optional is its element, or None."""

from __future__ import annotations

from typing import Any

from tracediff.core.dtypes import Array, Value
from tracediff.reference.registry import operator


@operator("Identity", "Optional")
def identity(value: Value = None, **_: Any) -> Value:
    return value


@operator("SequenceAt")
def sequence_at(sequence: list[Array], position: Array) -> Array:
    return sequence[position.item()]


@operator("SequenceInsert")
def sequence_insert(
    sequence: list[Array], tensor: Array, position: Array | None = None
) -> list[Array]:
    where = len(sequence) if position is None else position.item()
    if abs(where) > len(sequence):
        raise ValueError(f"position {where} is outside the sequence")
    return [*sequence[:where], tensor, *sequence[where:]]


@operator("SequenceErase")
def sequence_erase(sequence: list[Array], position: Array | None = None) -> list[Array]:
    rest = list(sequence)
    del rest[-1 if position is None else position.item()]
    return rest

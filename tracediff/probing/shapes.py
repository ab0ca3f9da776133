"""Other shapes for a case.

Nothing here knows which sizes an operator ties together. So axes of equal size change together,
and validity.py refuses what does not fit.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import count

import numpy as np
from numpy.random import Generator

from tracediff.core.dtypes import Array
from tracediff.probing.case import ProbeCase, edited
from tracediff.probing.roles import Operand, Role, broadcasts, operands, words
from tracediff.probing.validity import SolvedCase, solve
from tracediff.probing.values import RANDOM, Shape, drawn, with_indices_in_range

# The attributes and settings that repeat the size of an axis.
_HOLD_SIZES = words("depth group hidden_size input num_heads shape sizes split")
# No other input of these follows the first one's batch axis, or its spatial ones.
_FREE_BUT_FOR_CHANNELS = words(
    """BatchNormalization Conv ConvInteger ConvTranspose GroupNormalization InstanceNormalization
    QLinearConv"""
)
# The reference holds these to their rules for any shape of the first input.
_FREE = words("Gather Gemm LayerNormalization MatMul MatMulInteger PRelu RMSNormalization")
_BROADCAST_TO_FIRST = words("Gemm LayerNormalization PRelu RMSNormalization")
_MOST_ELEMENTS = 20_000
# A case up to this many elements needs no miniature, and sizes up to this stay in one.
SMALL_CASE = 2048
_SMALL_SIZE = 7


def _shaped(case: ProbeCase) -> list[Operand]:
    return operands(case, Role.DATA, Role.BOUND)


def refitted(value: Array, shape: Shape, rng: Generator | None = None) -> Array:
    """A corner of the tensor if it is large enough, or else a draw from its own values."""
    if len(shape) == value.ndim and all(map(int.__le__, shape, value.shape)):
        return np.array(value[tuple(map(slice, shape))], order="C")
    if rng is None or not value.size:
        return np.resize(value, shape)
    return np.array(rng.choice(value.ravel(), shape), value.dtype)


def _with_shapes(
    case: ProbeCase, shapes: Mapping[str, Shape], rng: Generator | None = None
) -> ProbeCase:
    values = {}
    for operand in _shaped(case):
        shape = shapes.get(operand.name, operand.value.shape)
        if shape != operand.value.shape:
            value = refitted(operand.value, shape, rng)
            is_grown = rng and operand.role is Role.DATA and value.size > operand.value.size
            if rng and is_grown and not case.nodes[1:]:
                value = drawn(RANDOM, operand._replace(value=value), value.dtype, rng)
            values[operand.name] = value
    return with_indices_in_range(case.with_values(values))


def with_sizes(
    case: ProbeCase, sizes: Mapping[int, int], rng: Generator | None = None
) -> ProbeCase:
    """Every axis of one of these sizes gets the other, and so does each setting that states it."""
    shapes = {o.name: tuple(sizes.get(n, n) for n in o.value.shape) for o in _shaped(case)}
    settings = {
        o.name: np.array([sizes.get(n, n) for n in o.value.flat], o.value.dtype).reshape(
            o.value.shape
        )
        for o in operands(case, Role.SETTING)
        if o.formal in _HOLD_SIZES
    }
    nodes = tuple(
        edited(
            node, {a.name: sizes[a.i] for a in node.attribute if _states_one(a.name, a.i, sizes)}
        )
        for node in case.nodes
    )
    return _with_shapes(replace(case.with_values(settings), nodes=nodes), shapes, rng)


def _states_one(name: str, value: int, sizes: Mapping[int, int]) -> bool:
    return name in _HOLD_SIZES and value > 1 and value in sizes


def sizes_in(case: ProbeCase) -> list[int]:
    """The distinct sizes above 1, from the smallest."""
    found = {size for operand in _shaped(case) for size in operand.value.shape}
    for operand in operands(case, Role.SETTING):
        found.update(map(int, operand.value.flat) if operand.formal in _HOLD_SIZES else ())
    return sorted(size for size in found if size > 1)


def with_axis(case: ProbeCase, axis: int, size: int, rng: Generator | None) -> ProbeCase | None:
    """One axis of the first input at another size, and whatever may have to follow it."""
    shaped = _shaped(case)
    if not shaped or not -shaped[0].value.ndim <= axis < shaped[0].value.ndim:
        return None
    first, op = shaped[0], case.node.op_type
    axis %= first.value.ndim
    old = first.value.shape[axis]
    if old == size or case.size * size > _MOST_ELEMENTS * max(old, 1):
        return None
    is_alone = all(operand.value.size == 1 for operand in shaped[1:])
    is_free = is_alone or (op in _FREE_BUT_FOR_CHANNELS and axis != 1)
    if is_free or (old == 1 and (op in _FREE or broadcasts(op))):
        shape = (*first.value.shape[:axis], size, *first.value.shape[axis + 1 :])
        stated = any(old in o.value for o in operands(case, Role.SETTING) if o.formal == "shape")
        if old == 1 or not stated:
            return _with_shapes(case, {first.name: shape}, rng)
    return with_sizes(case, {old: size}, rng) if old > 1 else None


def with_any_axis(label: str, size: int, case: ProbeCase, rng: Generator) -> ProbeCase | None:
    rank = max((operand.value.ndim for operand in _shaped(case)[:1]), default=0)
    changed = with_axis(case, int(rng.integers(rank)), size, rng) if rank else None
    return changed and changed.noting(label)


def with_fixed_axis(
    label: str, axis: int, size: int, case: ProbeCase, rng: Generator
) -> ProbeCase | None:
    changed = with_axis(case, axis, size, rng)
    return changed and changed.noting(label)


def with_rank(rank: int, case: ProbeCase, rng: Generator) -> ProbeCase | None:
    """Where all inputs but the scalars have one shape."""
    shaped = [operand for operand in _shaped(case) if operand.value.ndim]
    if len({operand.value.shape for operand in shaped}) != 1 or shaped[0].value.ndim == rank:
        return None
    shape = tuple(map(int, rng.integers(2, 4 if rank > 3 else 7, rank)))
    changed = _with_shapes(case, {operand.name: shape for operand in shaped}, rng)
    return changed.noting(f"rank {rank}" if rank else "scalars")


def with_broadcasting(case: ProbeCase, rng: Generator) -> ProbeCase | None:
    """Each input loses leading axes, or has some of its axes cut to 1."""
    shaped, op = _shaped(case), case.node.op_type
    if len(shaped) < 2:
        return None
    if broadcasts(op):
        whole = tuple(map(int, rng.integers(2, 5, rng.integers(2, 5))))
        shapes = {operand.name: _partly(whole, rng) for operand in shaped}
    elif op in ("MatMul", "MatMulInteger"):
        whole = tuple(map(int, rng.integers(2, 4, 2)))
        shapes = {o.name: _partly(whole, rng) + o.value.shape[-2:] for o in shaped[:2]}
    elif op in _BROADCAST_TO_FIRST:
        last = shaped[-1]
        whole = shaped[0].value.shape if op == "PRelu" else last.value.shape
        shapes = {last.name: _partly(whole, rng)}
    else:
        return None
    return _with_shapes(case, shapes, rng).noting("broadcasting")


def _partly(shape: Shape, rng: Generator) -> Shape:
    dropped = rng.integers(len(shape) + 1) if rng.random() < 0.5 else 0
    return tuple(size if rng.random() < 0.6 else 1 for size in shape[dropped:])


def miniature(case: ProbeCase) -> SolvedCase | None:
    """A model's node or group at sizes that are quick to run, if such are found."""
    if case.size > SMALL_CASE:
        for first, factors in (4, []), (4, [2, 3, 4]), (8, []):
            sizes = _small_sizes(sorted({*sizes_in(case), *factors}), count(first))
            if solved := solve(with_sizes(case, sizes)):
                return solved
    return solve(case) if case.size <= 10 * _MOST_ELEMENTS else None


def _small_sizes(sizes: list[int], unused: Iterator[int]) -> dict[int, int]:
    """A size that is the product of two others stays so, as 384 = 12 heads of 32 must."""
    small = {size: size for size in sizes if size <= _SMALL_SIZE}
    for size in sizes[len(small) :]:
        products = (
            small[factor] * small[size // factor]
            for factor in small
            if not size % factor and size // factor in small
        )
        small[size] = min(next(products, 0) or next(unused), size)
    return small


def squared(case: ProbeCase) -> SolvedCase | None:
    """With all axes equally long, a wrong axis or broadcast is still a valid model."""
    if any(a.name == "kernel_shape" for node in case.nodes for a in node.attribute):
        return None
    return solve(with_sizes(case, dict.fromkeys(sizes_in(case), 8)))

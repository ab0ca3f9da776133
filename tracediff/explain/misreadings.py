"""Hypotheses: an operand is read at other places than it should be, or from another tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import permutations

import numpy as np

from tracediff.core.dtypes import Array, Value, computable, is_float
from tracediff.core.forms import form_difference
from tracediff.explain.hypothesis import Hypothesis
from tracediff.explain.operators import ELEMENTWISE
from tracediff.explain.suspect import Suspect
from tracediff.explain.target import Target
from tracediff.verdict.rules import rule_for

_MOST_OPERANDS = 6
_FARTHEST_BACK = 3
_GATES = {"LSTM": "iofc", "GRU": "zrh"}
_GROUP_COUNTS = ("group", "num_groups", "num_heads", "kv_num_heads")
_Readings = Iterator[tuple[str, Callable[[], Array]]]


def misindexed_operands(step: Suspect, target: Target) -> Iterator[Hypothesis]:
    operands = [(at, value) for at, value in step.data_operands(_MOST_OPERANDS) if value.size > 1]
    groups = [step.attributes[name] for name in _GROUP_COUNTS if step.attributes.get(name, 1) > 1]
    # Small operands first: they are the ones that are broadcast, and quick to change.
    operands.sort(key=lambda operand: operand[1].size)
    for readings in (_broadcasts, partial(_repeats, groups), _panels, _shifts):
        for position, value in operands:
            for how, reading in readings(step, value):
                text = f"{step.subject(position)} {how}"
                yield Hypothesis(text, step.reading(position, reading), "misread")


def _broadcasts(step: Suspect, value: Array) -> _Readings:
    output = step.outputs[0]
    if step.node.op not in (*ELEMENTWISE, "Gemm") or value.size >= np.size(output):
        return
    for axis, length in enumerate(output.shape):
        if length == value.size:
            shape = [length if other == axis else 1 for other in range(output.ndim)]
            yield f"is broadcast as if it lay along axis {axis}", partial(value.reshape, shape)
    yield "is not broadcast, but repeated end to end", partial(np.resize, value, output.shape)
    if output.size % value.size == 0:
        yield (
            "is not broadcast, but each of its elements is repeated in turn",
            lambda: value.repeat(output.size // value.size).reshape(output.shape),
        )


def _repeats(groups: list[int], step: Suspect, value: Array) -> _Readings:
    """One part's share of the operand is used for the other parts too."""
    if np.count_nonzero(np.array(value.shape) > 1) > 1:
        yield "is read at its first element only", partial(np.full_like, value, value.flat[0])
    for axis, length in enumerate(value.shape):
        if length == 1:
            continue
        every, along = np.arange(length), f" along axis {axis}" * (value.ndim > 1)
        maps = {f"is read at index 0 only{along}": every * 0}
        maps[f"is read at its last index only{along}"] = every * 0 + length - 1
        for count in groups:
            if length > count and length % count == 0:
                size = length // count
                maps[f"is read from the first group's part{along}, in every group"] = every % size
                maps[f"is indexed by the group's number{along}"] = every // size
                order = every.reshape(size, count).T.ravel()
                maps[f"is dealt to the groups in turn{along}, not in blocks"] = order
        for period in dict.fromkeys((length // 2, 4, 8, 16)):
            if 1 < period < length:
                maps[f"repeats its first {period} entries{along}"] = every % period
        for how, indices in maps.items():
            yield how, partial(value.take, indices, axis)


def _panels(step: Suspect, value: Array) -> _Readings:
    """Products pack an operand into panels of a few columns, which the kernel must match."""
    if not rule_for(step.node).is_product or value.ndim != 2:
        return
    widths = [n for n in dict.fromkeys((4, 8, 16, value.shape[1])) if value.shape[1] % n == 0]
    for packed, read in permutations(widths, 2):
        how = f"is laid out in panels of {packed} columns, but read in panels of {read}"
        yield how, partial(_repacked, value, packed, read)


def _repacked(matrix: Array, packed: int, read: int) -> Array:
    memory = matrix.reshape(len(matrix), -1, packed).swapaxes(0, 1)
    return memory.reshape(-1, len(matrix), read).swapaxes(0, 1).reshape(matrix.shape)


def _shifts(step: Suspect, value: Array) -> _Readings:
    for shift, way in (1, "late"), (-1, "early"):
        for axis, length in enumerate(value.shape):
            along = f" along axis {axis}" * (value.ndim > 1)
            for end in ("wrap", "clip", "zero") if length > 1 else ():
                yield (
                    f"is read one index too {way}{along}",
                    partial(_shifted, value, axis, shift, end),
                )
        for end in ("wrap", "clip", "zero") if value.ndim > 1 else ():
            yield (
                f"is read one element too {way} in memory",
                partial(_shifted, value, None, shift, end),
            )


def _shifted(value: Array, axis: int | None, shift: int, end: str) -> Array:
    """`end` says what is read past the end."""
    indices = np.arange(value.size if axis is None else value.shape[axis]) + shift
    moved = value.take(indices, axis, mode="wrap" if end == "wrap" else "clip")
    if end == "zero":
        np.moveaxis(moved, axis or 0, 0)[-1 if shift > 0 else 0] = 0
    return moved.reshape(value.shape)


def changed_operands(step: Suspect, target: Target) -> Iterator[Hypothesis]:
    operands = step.data_operands(_MOST_OPERANDS)
    for position, value in operands:
        subject, x = step.subject(position), computable(value)
        changes: dict[str, Callable[[], Array]] = {}
        if x.dtype.kind in "fiu" and len(step.operands) > 1:
            changes["is taken as zeros"] = partial(np.zeros_like, x)
        if x.dtype.kind in "fi":
            changes["is negated"] = partial(np.negative, x)
            changes["loses its sign"] = partial(np.abs, x)
        if x.dtype.kind == "f":
            changes["is cut to whole numbers"] = partial(np.trunc, x)
            changes["is inverted: 1 / x"] = partial(np.reciprocal, x)
        if x.dtype.kind in "iu":
            changes |= {
                "is 1 too high": partial(np.add, x, 1),
                "is 1 too low": partial(np.subtract, x, 1),
            }
        if x.dtype.kind == "b":
            changes["is inverted"] = partial(np.logical_not, x)
        for how, change in changes.items():
            yield Hypothesis(f"{subject} {how}", step.reading(position, change), "misread")
    for (position, value), (other, stand_in) in permutations(operands, 2):
        if (value.shape, value.dtype) == (stand_in.shape, stand_in.dtype):
            text = f"{step.subject(other)} is read in place of {step.subject(position)}"
            yield Hypothesis(text, step.variant({position: stand_in}), "misread")
    if 0 in step.operands and not form_difference(step.operands[0], step.outputs[0]):
        yield Hypothesis("the operator is applied twice", step.variant({0: step.outputs[0]}))


def earlier_tensors(step: Suspect, target: Target) -> Iterator[Hypothesis]:
    """An optimiser drops nodes, and a kernel that ignores strides reads what lies under a view."""
    for position, value in step.data_operands(_MOST_OPERANDS):
        skipped = []
        for node, earlier in step.forerunners(position, _FARTHEST_BACK):
            skipped.append(f"{node.label} ({node.op})")
            if not isinstance(earlier, np.ndarray) or earlier.size != value.size:
                continue
            is_cast = step.node.op == "Cast" or is_float(earlier.dtype) == is_float(value.dtype)
            if not is_cast or "O" in (earlier.dtype.kind, value.dtype.kind):
                continue
            text = f"reads {node.inputs[0]} in place of {step.node.inputs[position]}"
            text += f", as if {' and '.join(skipped)} had been skipped"
            own = earlier if step.node.op == "Cast" else earlier.astype(value.dtype)
            for shape in dict.fromkeys((value.shape, earlier.shape)):
                yield Hypothesis(text, step.variant({position: own.reshape(shape)}), "contents")


def other_gate_orders(step: Suspect, target: Target) -> Iterator[Hypothesis]:
    gates = _GATES.get(step.node.op, "")
    for order in list(permutations(range(len(gates))))[1:]:
        taken_as = "".join(gates[order.index(place)] for place in range(len(gates)))
        text = f"the weights' gates are taken to lie in the order {taken_as}, not {gates}"
        yield Hypothesis(text, partial(_with_gates, step, order))
    if step.node.op in (*_GATES, "RNN") and (bias := step.operands.get(3)) is not None:
        for half, name in enumerate(("input", "recurrent")):
            kept = np.arange(bias.shape[1]) * 2 // bias.shape[1] != half
            yield Hypothesis(
                f"the {name} half of the bias is left out", step.variant({3: bias * kept})
            )


def _with_gates(step: Suspect, order: tuple[int, ...]) -> Value:
    changed = {}
    for position in step.operands.keys() & {1, 2, 3}:
        value = step.operands[position]
        gates = value.reshape(len(value), 2 if position == 3 else 1, len(order), -1)
        changed[position] = gates[:, :, order].reshape(value.shape)
    return step.variant(changed)()

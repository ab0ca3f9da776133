"""Hypotheses: an operand is read at other places than it should be, or from another tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations, permutations, product

import numpy as np

from tracediff.core.dtypes import Array, Value, computable, is_float
from tracediff.core.forms import form_difference
from tracediff.explain.hypothesis import Hypothesis
from tracediff.explain.operators import ELEMENTWISE, RECURRENT
from tracediff.explain.suspect import Suspect
from tracediff.explain.target import Target
from tracediff.explain.wording import (
    axes_in_words,
    axis_noun,
    axis_remark,
    listed,
    range_in_words,
    verb,
)
from tracediff.explain.zones import wrong_along
from tracediff.verdict.rules import rule_for

_MOST_OPERANDS = 6
# How many nodes before the suspect may have been skipped.
_FARTHEST_BACK = 3
_MOST_PARTS = 16
_BORROWING_BITS = 10
# The order of the gates in ONNX's weights.
_GATES = {"LSTM": "iofc", "GRU": "zrh"}
_GROUP_COUNTS = ("group", "num_groups", "num_heads", "kv_num_heads")
# Wrong ways to read an operand, each in words and as a function that gives what is read.
_Readings = Iterator[tuple[str, Callable[[], Array]]]


def misindexed_operands(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    operands = [
        (at, value) for at, value in suspect.data_operands(_MOST_OPERANDS) if value.size > 1
    ]
    groups = [
        suspect.attributes[name] for name in _GROUP_COUNTS if suspect.attributes.get(name, 1) > 1
    ]
    # Small operands first: they are the ones that are broadcast, and quick to change.
    operands.sort(key=lambda operand: operand[1].size)
    for readings in (_broadcasts, partial(_repeats, groups), _pitches, _panels, _shifts):
        for position, value in operands:
            for how, reading in readings(suspect, value):
                text = f"{suspect.subject(position)} {how}"
                yield Hypothesis(text, suspect.with_input(position, reading), "misread")


def borrowed_operands(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    """Where a few channels, samples or groups are wrong, they may have read another's operands."""
    if target.errors is None or np.shape(suspect.outputs[0]) != target.actual.shape:
        return
    if not target.is_varied:
        return
    wrong, operands = target.errors.wrong, suspect.data_operands(_MOST_OPERANDS)
    for axis, length in enumerate(wrong.shape):
        hit = np.flatnonzero(wrong_along(wrong, axis))
        first, end = int(hit[0]), int(hit[-1]) + 1
        if end - first == length or hit.size < end - first:
            continue
        which = range_in_words(hit, length, axis_noun(suspect.node.op, axis, wrong.ndim))
        remark = axis_remark(suspect.node.op, axis, wrong.ndim)
        start = f"only {which} {verb(hit.size)} wrong{remark}; there, "
        # A grouped operator's input has a share for each group, but not for each channel.
        lengths = dict.fromkeys([length, *(size for _, x in operands for size in x.shape)])
        for size in lengths if suspect.attributes.get("group", 1) > 1 else [length]:
            if size > 1 and first * size % length == end * size % length == 0:
                own = np.arange(first * size // length, end * size // length)
                for how, output in _borrowings(suspect, operands, size, own):
                    yield Hypothesis(how, output, choice_bits=_BORROWING_BITS, where=start)


def _borrowings(
    suspect: Suspect, operands: list[tuple[int, Array]], size: int, own: Array
) -> Iterator[tuple[str, Callable[[], Value]]]:
    """Other indices that may have been read in the place of `own`, along any axis of this size."""
    axes = [(at, k) for at, value in operands for k, n in enumerate(value.shape) if n == size]
    # One index often serves all the operands that have a value for each channel.
    vectors = [(at, k) for at, k in axes if suspect.operands[at].size == size]
    leading = [(at, k) for at, k in axes if at and not k]
    sets = [*([one] for one in axes), *(group for group in (vectors, leading) if len(group) > 1)]
    starts = [own[0] - own.size, 0, own[0] - 1, own[0] + 1, own[-1] + 1]
    starts += range(0, size, own.size)[:_MOST_PARTS]
    others = [own - own[0] + start for start in dict.fromkeys(starts)]
    others += [own * 0 + index for index in (0, own[0] - 1, own[0]) if own.size > 1]

    def output(chosen: list[tuple[int, int]], other: Array) -> Value:
        indices = np.arange(size)
        indices[own] = other
        return suspect.variant({at: suspect.operands[at].take(indices, k) for at, k in chosen})()

    for other, chosen in product(others, sets):
        if other[0] >= 0 and other[-1] < size and (other != own).any():
            (position, axis), *more = chosen
            subject = suspect.subject(position)
            if more:
                subject = "inputs " + ", ".join(suspect.formal_name(at) for at, _ in chosen)
            along = f" along axis {axis}" * (not more and suspect.operands[position].ndim > 1)
            places = f"at {listed(other)} in place of {listed(own)}"
            yield (
                f"{subject} {verb(len(chosen))} read{along} {places}",
                partial(output, chosen, other),
            )


def _broadcasts(suspect: Suspect, value: Array) -> _Readings:
    output = suspect.outputs[0]
    if suspect.node.op not in (*ELEMENTWISE, "Gemm") or value.size >= np.size(output):
        return
    own = np.squeeze(value).shape
    for axes in combinations(range(output.ndim), len(own)):
        if own == tuple(output.shape[axis] for axis in axes):
            shape = [length if axis in axes else 1 for axis, length in enumerate(output.shape)]
            along = axes_in_words(axes)
            yield f"is broadcast as if it lay along {along}", partial(value.reshape, shape)
    yield "is not broadcast, but repeated end to end", partial(np.resize, value, output.shape)
    if output.size % value.size == 0:
        yield (
            "is not broadcast, but each of its elements is repeated in turn",
            lambda: value.repeat(output.size // value.size).reshape(output.shape),
        )


def _repeats(groups: list[int], suspect: Suspect, value: Array) -> _Readings:
    """One part of the operand, such as the first group's, is read for the other parts too."""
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


def _pitches(suspect: Suspect, value: Array) -> _Readings:
    """Rows are often padded to a vector's width, and the writer and the reader may disagree."""
    if value.ndim < 2 or value.size == value.shape[-1] or value.dtype.kind == "O":
        return
    length = value.shape[-1]
    for pitch in dict.fromkeys(length + (-length % width or 1) for width in (1, 4, 8, 16)):
        how = f"is read as if its rows of {length} lay {pitch} elements apart"
        yield how, partial(_with_other_pitch, value, length, pitch)
        how = f"has its rows of {length} padded to {pitch}, but is read as if they were not"
        yield how, partial(_with_other_pitch, value, pitch, length)


def _with_other_pitch(value: Array, stored: int, read: int) -> Array:
    rows = value.reshape(-1, value.shape[-1])
    memory = np.pad(rows, [(0, 1), (0, stored - rows.shape[1])])  # Zeros lie past the end.
    places = np.arange(len(rows))[:, None] * read + np.arange(rows.shape[1])
    return memory.take(places, mode="clip").reshape(value.shape)


def _panels(suspect: Suspect, value: Array) -> _Readings:
    """Products pack an operand into panels of a few columns, which the kernel must match."""
    if not rule_for(suspect.node).is_product or value.ndim != 2:
        return
    widths = [n for n in dict.fromkeys((4, 8, 16, value.shape[1])) if value.shape[1] % n == 0]
    for packed, read in permutations(widths, 2):
        how = f"is laid out in panels of {packed} columns, but read in panels of {read}"
        yield how, partial(_repacked, value, packed, read)


def _repacked(matrix: Array, packed: int, read: int) -> Array:
    memory = matrix.reshape(len(matrix), -1, packed).swapaxes(0, 1)
    return memory.reshape(-1, len(matrix), read).swapaxes(0, 1).reshape(matrix.shape)


def _shifts(suspect: Suspect, value: Array) -> _Readings:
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
    """The operand, read `shift` places off. `end` says what is read past its end."""
    indices = np.arange(value.size if axis is None else value.shape[axis]) + shift
    moved = value.take(indices, axis, mode="wrap" if end == "wrap" else "clip")
    if end == "zero":
        np.moveaxis(moved, axis or 0, 0)[-1 if shift > 0 else 0] = 0
    return moved.reshape(value.shape)


def changed_operands(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    operands = suspect.data_operands(_MOST_OPERANDS)
    for position, value in operands:
        subject, x = suspect.subject(position), computable(value)
        changes: dict[str, Callable[[], Array]] = {}
        if x.dtype.kind in "fiu" and len(suspect.operands) > 1:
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
            yield Hypothesis(f"{subject} {how}", suspect.with_input(position, change), "misread")
    for (position, value), (other, stand_in) in permutations(operands, 2):
        if (value.shape, value.dtype) == (stand_in.shape, stand_in.dtype):
            text = f"{suspect.subject(other)} is read in place of {suspect.subject(position)}"
            yield Hypothesis(text, suspect.variant({position: stand_in}), "misread")
            if is_float(value.dtype) and len(operands) > 2:
                text = f"{suspect.subject(position)} is multiplied by {suspect.subject(other)}"
                scaled = suspect.with_input(position, partial(np.multiply, value, stand_in))
                yield Hypothesis(text, scaled, "misread")
    if 0 in suspect.operands and not form_difference(suspect.operands[0], suspect.outputs[0]):
        yield Hypothesis("the operator is applied twice", suspect.variant({0: suspect.outputs[0]}))


def earlier_tensors(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    """An input is read from before the nodes that make it.

    An optimiser may have dropped those, or a kernel may ignore the strides of a view.
    """
    for position, value in suspect.data_operands(_MOST_OPERANDS):
        skipped = []
        for node, earlier in suspect.earlier_nodes(position, _FARTHEST_BACK):
            skipped.append(f"{node.label} ({node.op})")
            if not isinstance(earlier, np.ndarray) or earlier.size != value.size:
                continue
            is_cast = suspect.node.op == "Cast" or is_float(earlier.dtype) == is_float(value.dtype)
            if not is_cast or "O" in (earlier.dtype.kind, value.dtype.kind):
                continue
            text = f"reads {node.inputs[0]} in place of {suspect.node.inputs[position]}"
            text += f", as if {' and '.join(skipped)} had been skipped"
            own = earlier if suspect.node.op == "Cast" else earlier.astype(value.dtype)
            for shape in dict.fromkeys((value.shape, earlier.shape)):
                yield Hypothesis(text, suspect.variant({position: own.reshape(shape)}), "contents")


def misread_recurrences(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    gates = _GATES.get(suspect.node.op, "")
    for order in list(permutations(range(len(gates))))[1:]:
        taken_as = "".join(gates[order.index(place)] for place in range(len(gates)))
        text = f"the weights' gates are taken to lie in the order {taken_as}, not {gates}"
        yield Hypothesis(text, partial(_with_gates, suspect, order))
    if suspect.node.op in RECURRENT and suspect.outputs[0] is not None:
        text = "the sequence is run through in the other direction"
        yield Hypothesis(text, partial(_flipped_in_time, suspect, {}))
        if 4 in suspect.operands:
            text = "each sequence is reversed together with its padding, not within its length"
            yield Hypothesis(text, partial(_flipped_in_time, suspect, {"direction": "forward"}))
    if suspect.node.op in RECURRENT and (bias := suspect.operands.get(3)) is not None:
        for half, name in enumerate(("input", "recurrent")):
            kept = np.arange(bias.shape[1]) * 2 // bias.shape[1] != half
            yield Hypothesis(
                f"the {name} half of the bias is left out", suspect.variant({3: bias * kept})
            )


def _flipped_in_time(suspect: Suspect, attributes: dict[str, str]) -> Value:
    time = suspect.attributes.get("layout", 0)
    outputs = suspect.run({0: np.flip(suspect.inputs[0], time)}, attributes)
    return outputs and suspect.continued_from([np.flip(outputs[0], time), *outputs[1:]])


def _with_gates(suspect: Suspect, order: tuple[int, ...]) -> Value:
    changed = {}
    for position in suspect.operands.keys() & {1, 2, 3}:
        value = suspect.operands[position]
        gates = value.reshape(len(value), 2 if position == 3 else 1, len(order), -1)
        changed[position] = gates[:, :, order].reshape(value.shape)
    return suspect.variant(changed)()

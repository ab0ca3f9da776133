"""Hypotheses: operands swapped, left out, or read in another order."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations

import numpy as np

from tracediff.core.dtypes import Array, Value, format_shape, is_float
from tracediff.explain.hypothesis import Hypothesis
from tracediff.explain.operators import RECURRENT
from tracediff.explain.suspect import Suspect
from tracediff.explain.target import Target
from tracediff.verdict.rules import rule_for

_MOST_OPERANDS = 8
# Operators whose operands could be swapped though their shapes differ, with another result.
_BROADCASTING = frozenset(
    """
    BitShift Concat Div Greater GreaterOrEqual Less LessOrEqual Mod Pow PRelu Sub Where
    """.split()  # noqa: SIM905
)
_BINARY_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Sum")
_VARIADIC = ("Concat", "Max", "Mean", "Min", "Sum")
# Reordering a weight of this size takes time, so it is tried only if much of the output is wrong.
_LARGE_WEIGHT = 1 << 16


def skipped_node(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    output = suspect.outputs[0]
    if not isinstance(output, np.ndarray):
        return
    for position, value in list(suspect.operands.items())[:_MOST_OPERANDS]:
        # Where the shape is right, the input can only have been copied into it.
        keeps_shape = target.errors is None or not suspect.is_last
        if value.dtype != output.dtype or not (keeps_shape or value.size == output.size):
            continue
        name = f" {suspect.formal_name(position)}" if len(suspect.inputs) > 1 else ""
        text = f"the output holds the node's own input{name}, unchanged"
        if suspect.node.op in _BINARY_ARITHMETIC and len(suspect.inputs) == 2:
            other = 1 - position
            is_bias = suspect.node.op == "Add" and suspect.is_weight(other)
            lost = "the bias" if is_bias else f"input {suspect.formal_name(other)}"
            text = f"{lost} is left out: {text}"
        yield Hypothesis(text, suspect.with_output(value.view), "contents")
        if keeps_shape and value.shape != output.shape and not suspect.is_setting(position):
            yield Hypothesis(
                text, partial(suspect.continued_from, [value, *suspect.outputs[1:]]), "contents"
            )


def swapped_operands(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    if len(suspect.operands) > _MOST_OPERANDS:
        return
    for (first, a), (second, b) in combinations(suspect.operands.items(), 2):
        if a.dtype == b.dtype and (a.shape == b.shape or suspect.node.op in _BROADCASTING):
            names = f"{suspect.formal_name(first)} and {suspect.formal_name(second)}"
            text = "operands swapped" + (f": inputs {names}" if len(suspect.operands) > 2 else "")
            yield Hypothesis(text, suspect.variant({first: b, second: a}))


def dropped_inputs(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    yield from _one_dropped(suspect)
    optional = [
        position for position in suspect.operands if position and suspect.may_omit(position)
    ]
    for positions in dict.fromkeys([*combinations(optional[:4], 2), tuple(optional)]):
        if len(positions) > 1:
            *names, last = map(suspect.formal_name, positions)
            text = f"inputs {', '.join(names)} and {last} are left out"
            yield Hypothesis(text, suspect.variant(dict.fromkeys(positions)), "dropped")
    count = len(suspect.inputs)
    for kept in dict.fromkeys((2, count - 1)) if count > 2 and suspect.node.op in _VARIADIC else ():
        text = f"only the first {kept} of its {count} inputs are used"
        yield Hypothesis(text, suspect.variant(dict.fromkeys(range(kept, count))), "dropped")


def _one_dropped(suspect: Suspect) -> Iterator[Hypothesis]:
    for position, value in list(suspect.operands.items())[1:_MOST_OPERANDS]:
        name = suspect.formal_name(position)
        is_bias = suspect.is_bias(position)
        text = f"{suspect.subject(position)} is left out"
        if suspect.may_omit(position):
            yield Hypothesis(text, suspect.variant({position: None}), "dropped")
        elif is_bias and is_float(value.dtype):
            yield Hypothesis(text, suspect.variant({position: np.zeros_like(value)}))
        if is_bias and is_float(value.dtype) and suspect.node.op not in RECURRENT:
            yield from _misplaced_bias(suspect, position)
        if "scale" in name.lower() and name != "scales" and is_float(value.dtype):
            yield Hypothesis(text, suspect.variant({position: np.ones_like(value)}))


def _misplaced_bias(suspect: Suspect, position: int) -> Iterator[Hypothesis]:
    subject, reader = suspect.subject(position), suspect.reader

    def joined(join: Callable[[Array, Array], Value]) -> Value:
        """`join` takes the result without the bias, and the bias as it is broadcast."""
        outputs = suspect.run({position: np.zeros_like(suspect.operands[position])})
        return outputs and join(outputs[0], suspect.outputs[0] - outputs[0])

    def added_later(rest: Array, bias: Array) -> Value:
        assert reader
        outputs = reader.run({reader.node.inputs.index(suspect.node.outputs[0]): rest})
        fits = outputs and np.shape(outputs[0]) == bias.shape and outputs[0].dtype == bias.dtype
        return reader.with_output(lambda: outputs[0] + bias)() if outputs and fits else None

    text = f"{subject} is multiplied with the result, not added to it"
    yield Hypothesis(
        text, partial(joined, lambda rest, bias: suspect.with_output(lambda: rest * bias)())
    )
    if reader:
        text = f"{subject} is added after {reader.node.label} ({reader.node.op}), not before"
        yield Hypothesis(text, partial(joined, added_later))


def exchanged_nodes(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    """A fused kernel may apply its steps in another order, such as the bias after the Relu."""
    if (reader := suspect.reader) and 0 in suspect.operands and len(reader.outputs) == 1:
        text = f"it is applied after {reader.node.label} ({reader.node.op}), not before"
        yield Hypothesis(text, partial(_exchanged, suspect, reader))


def _exchanged(suspect: Suspect, reader: Suspect) -> Value:
    position = reader.node.inputs.index(suspect.node.outputs[0])
    if suspect.operands[0].shape != getattr(suspect.outputs[0], "shape", None):
        return None
    first = reader.run({position: suspect.operands[0]})
    second = first and suspect.run({0: first[0]})
    return reader.continued_from(second and second[:1])


def reordered_weights(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    rule = rule_for(suspect.node)
    is_widespread = target.wrong.size > target.actual.size / 4 and target.relative_error > 0.02
    for position, value in list(suspect.operands.items())[:_MOST_OPERANDS]:
        is_weight = suspect.is_weight(position)
        is_data = not (position or is_weight or suspect.node.op in ("MatMul", "Gemm"))
        is_setting = rule.first_setting is not None and position >= rule.first_setting
        is_list = value.dtype == np.int64 and value.ndim == 1
        if is_data or is_setting or is_list or (value.size > _LARGE_WEIGHT and not is_widespread):
            continue
        subject = f"{'weight' if is_weight else 'input'} {suspect.formal_name(position)}"
        for how, view in _readings(value, any_shape=target.errors is None):
            variant = suspect.with_input(position, view)
            yield Hypothesis(f"{subject} is read {how}", variant, subject)


def _readings(weight: Array, any_shape: bool) -> Iterator[tuple[str, Callable[[], Array]]]:
    """Other orders in which a weight may be read, each in words and as a function that gives it."""
    rank, shape = weight.ndim, weight.shape
    axes = list(range(rank))
    orders = {}
    if rank > 1:
        orders[(*axes[:-2], rank - 1, rank - 2)] = " in its last two axes" if rank > 2 else ""
    if rank > 2:
        orders[(1, 0, *axes[2:])] = " in its first two axes"
        # Channels last, and TensorFlow's layout of kernels.
        for order in (0, *axes[2:], 1), (*axes[2:], 1, 0):
            orders.setdefault(order, f" to the axis order {format_shape(order)}")
    for order, where in orders.items():
        moved = weight.transpose(order)
        long_axes = [axis for axis in order if shape[axis] > 1]
        if long_axes == sorted(long_axes):
            continue
        if moved.shape == shape or (any_shape and rank == 2):
            yield f"transposed{where}", partial(weight.transpose, order)
        if moved.shape != shape:
            yield f"transposed in memory{where}", partial(moved.reshape, shape)
            back = weight.reshape(moved.shape).transpose(np.argsort(order))
            yield f"transposed in memory{where}", back.view
    long_axes = [axis for axis in axes if shape[axis] > 1]
    if sum(axis > 1 for axis in long_axes) > 1:
        yield "flipped along its spatial axes", partial(np.flip, weight, axes[2:])
    for axis in reversed(long_axes):
        where = f" along axis {axis}" if rank > 1 else ""
        yield f"flipped{where}", partial(np.flip, weight, axis)
    if len(long_axes) > 1 and long_axes[0] < 2:
        yield "flipped along every axis", partial(np.flip, weight)

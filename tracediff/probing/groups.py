"""Short connected groups of a graph's nodes, and their near misses.

An optimiser matches a pattern and replaces it. It goes wrong on a near miss: a group that differs
from the pattern in one thing which it has not checked, such as a constant's shape or value, an
attribute, the order of operands, or a second reader of an inner tensor.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.random import Generator
from onnx import helper

from tracediff.core.dtypes import Array, format_shape
from tracediff.core.graph import Node
from tracediff.probing import settings
from tracediff.probing.case import ProbeCase, edited
from tracediff.probing.roles import Operand, Role, broadcasts, operands_of
from tracediff.probing.shapes import refitted
from tracediff.probing.validity import SolvedCase, solve
from tracediff.probing.values import STYLES, Shape, in_style
from tracediff.probing.variations import fingerprint, generator

# The tanh form of Gelu, and a LayerNormalization, are nine nodes when written out.
_MOST_NODES = 10
_LONGEST_CHAIN = 3
# Far enough off for the judge to see, and within the 1e-4 that matchers commonly allow.
_NEARLY = 9e-5
_SIBLINGS = {"Add": "Sub", "Sub": "Add", "Mul": "Div", "Div": "Mul", "Max": "Min", "Min": "Max"}
_STYLES = ("values up to 10", "values near 0", "negative values")

Miss = Callable[[], ProbeCase | None]


def connected_groups(nodes: Sequence[Node], constants: Container[str]) -> Iterator[list[int]]:
    """By position: pairs, short chains, and longer groups that are a function of one tensor."""
    usable = [node for node in nodes if not node.captures and node.outputs[0] not in constants]
    producer = {name: node.position for node in usable for name in node.outputs if name}
    for last in usable:
        for first in dict.fromkeys(producer[name] for name in last.reads if name in producer):
            yield [first, last.position]
        group, sources = [last.position], {n for n in last.reads if n not in constants}
        while len(group) < _MOST_NODES and (
            makers := [producer[n] for n in sources if n in producer]
        ):
            added, has_branches = nodes[max(makers)], len(sources) > 1
            group.insert(0, added.position)
            sources.difference_update(added.outputs)
            sources.update(name for name in added.reads if name not in constants)
            if len(group) == _LONGEST_CHAIN or (
                has_branches and len(sources) == 1 < len(group) - 1
            ):
                yield list(group)


def share_of(group: ProbeCase) -> float:
    """Its share of the usual number of cases. A chain of three mostly repeats its pairs."""
    return {2: 1 / 2, 3: 1 / 8}.get(len(group.nodes), 1.5)


def near_misses(group: SolvedCase, count: int, seed: int) -> Iterator[SolvedCase]:
    """Up to `count` groups that differ from this in one thing."""
    case = group.case
    rng = generator(seed, case.origin, case.ops)
    kinds = [list(kind(group, rng)) for kind in _KINDS]
    for misses in kinds:
        misses[:] = [misses[number] for number in rng.permutation(len(misses))]
    # Each kind in turn, so that a small count has them all.
    turns = (misses[n] for n in range(max(map(len, kinds))) for misses in kinds if misses[n:])
    seen = {fingerprint(case)}
    for miss in turns:
        if count <= 0:
            return
        if (changed := miss()) and (mark := fingerprint(changed)) not in seen:
            seen.add(mark)
            if solved := solve(changed):
                count -= 1
                yield solved


def _constants(case: ProbeCase) -> Iterator[tuple[int, int, Operand]]:
    """The weights that are operands of arithmetic, with their node's and their own position."""
    for index, node in enumerate(case.nodes):
        for operand in operands_of(case, node):
            is_free = operand.role is Role.DATA and broadcasts(node.op_type)
            if operand.name in case.weights and (is_free or operand.value.size == 1):
                yield index, list(node.input).index(operand.name), operand


def _with_constant(
    case: ProbeCase, index: int, position: int, value: Array, words: str
) -> ProbeCase:
    changed = settings.with_input(case, index, position, "constant", value)
    return changed.noting(f"{words} in {case.nodes[index].op_type}")


def _other_constant_shapes(group: SolvedCase, rng: Generator) -> Iterator[Miss]:
    case = group.case
    for index, position, operand in _constants(case):
        node, old = case.nodes[index], operand.value
        if not broadcasts(node.op_type) or not old.size:
            continue
        whole = group.trace[node.output[0]].shape
        shapes: list[Shape] = [(1,), (1,) * (len(whole) + 1), whole[-1:], (1, *whole[-1:])]
        shapes += [(*whole[-2:-1], 1), whole] if whole[1:] else []
        for shape in dict.fromkeys([(), *shapes]):
            value = refitted(old.ravel(), shape)
            if old.size == 1 < value.size and old.dtype.kind == "f" and node.op_type != "Pow":
                value = (value * np.linspace(1, 0.5, value.size).reshape(shape)).astype(old.dtype)
            words = (
                f"a constant of shape {format_shape(size if size == 1 else 'n' for size in shape)}"
            )
            yield partial(_with_constant, case, index, position, value, words)


def _other_constant_values(group: SolvedCase, rng: Generator) -> Iterator[Miss]:
    case = group.case
    for index, position, operand in _constants(case):
        old = operand.value
        if old.size != 1 or (operand.role is Role.SETTING and old.dtype.kind != "f"):
            continue
        number = old.item()
        others = [number + 1]
        if old.dtype.kind == "f":
            others += [number + _NEARLY * min(2 * abs(number) or 1, 1)]
            others += [-number] * (operand.role is not Role.BOUND)
        for other in others:
            value, words = (
                np.full(old.shape, other).astype(old.dtype),
                f"{other:.6g} for {number:.6g}",
            )
            yield partial(_with_constant, case, index, position, value, words)


def _other_settings(group: SolvedCase, rng: Generator) -> Iterator[Miss]:
    case, repeats = group.case, Counter(group.case.ops)
    for index, node in enumerate(case.nodes):
        if not node.input or not node.input[0]:
            continue
        first = (
            case.given[node.input[0]] if node.input[0] in case.given else group.trace[node.input[0]]
        )
        shape = getattr(first, "shape", ())
        for name in settings.setting_names(case, node):
            draws = (settings.other_value(case, node, name, shape, rng) for _ in range(3))
            for value in settings.choices_for(node.op_type, name) or draws:
                yield partial(settings.with_setting, case, index, name, value)
                if repeats[node.op_type] > 1 and case.ops.index(node.op_type) == index:
                    yield partial(_with_setting_in_all, case, node.op_type, name, value)


def _with_setting_in_all(case: ProbeCase, op: str, name: str, value: object) -> ProbeCase | None:
    changed = case
    for index, node in enumerate(case.nodes):
        if node.op_type == op and len(changed.nodes) == len(case.nodes):
            changed = settings.with_setting(changed, index, name, value) or changed
    return replace(changed, changes=changed.changes[: len(case.changes) + 1])


def _other_arithmetic(group: SolvedCase, rng: Generator) -> Iterator[Miss]:
    case = group.case
    for index, node in enumerate(case.nodes):
        op = node.op_type
        if len(node.input) == 2 and (broadcasts(op) or op in ("Concat", "MatMul")):
            swapped = case.with_node(index, edited(node, inputs=node.input[::-1]))
            yield partial(swapped.noting, f"the operands of {op} exchanged")
        if op in _SIBLINGS:
            sibling = helper.make_node(_SIBLINGS[op], node.input, node.output)
            yield partial(case.with_node(index, sibling).noting, f"{_SIBLINGS[op]} for {op}")


def _second_readers(group: SolvedCase, rng: Generator) -> Iterator[Miss]:
    case = group.case
    for node in case.nodes[:-1]:
        name, copy = node.output[0], case.unused_name("second")
        exposed = replace(case, outputs=(*case.outputs, name))
        yield partial(exposed.noting, f"the result of {node.op_type} as an output too")
        reader = helper.make_node("Neg", [name], [copy])
        read = replace(case, nodes=(*case.nodes, reader), outputs=(*case.outputs, copy))
        yield partial(read.noting, f"a second reader of {node.op_type}")


def _other_inputs(group: SolvedCase, rng: Generator) -> Iterator[Miss]:
    case = group.case
    for index, _, operand in _constants(case):
        if operand.role is Role.DATA:
            fed = replace(case, weights=case.weights - {operand.name})
            yield partial(fed.noting, f"an input for the constant of {case.nodes[index].op_type}")
    yield from (partial(in_style, style, case, rng) for style in STYLES if style.label in _STYLES)


_KINDS = (
    _other_constant_shapes,
    _other_settings,
    _other_constant_values,
    _other_arithmetic,
    _second_readers,
    _other_inputs,
)

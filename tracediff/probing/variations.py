"""The variations of one operator: each kind of change alone, and then several at once.

A change is to the values, shapes, settings, types, opset, or which inputs are weights. An operator
outside the default domain gets only other values and weights. If, Loop and Scan, whose bodies fix
their shapes and types, get only other weights, and If its other branch.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xxhash
from numpy.random import Generator

from tracediff.core.dtypes import DType
from tracediff.models.nodes import node_record
from tracediff.probing import settings, shapes, values, versions
from tracediff.probing.case import ProbeCase, edited
from tracediff.probing.roles import Role, broadcasts, operands
from tracediff.probing.validity import SolvedCase, solve
from tracediff.verdict.rules import rule_for

Change = Callable[[ProbeCase, Generator], ProbeCase | None]

# A change is tried on this many starting points before it is taken not to apply.
_ATTEMPTS = 4
USUAL_CASES = 40
# Mixes of changes number a quarter of the count, times one more than the operator has settings,
# up to this factor.
_MOST_SHARES = 8
# In elements.
_LARGEST_VARIED = 1 << 23


def generator(seed: int, *names: Any) -> Generator:
    """A random generator for each purpose, so that no case depends on which others are made."""
    return np.random.default_rng([seed, zlib.crc32(repr(names).encode())])


def fingerprint(case: ProbeCase) -> int:
    digest = xxhash.xxh3_64(repr((case.opsets, sorted(case.weights), case.outputs)).encode())
    for node in case.nodes:
        digest.update(node.SerializeToString())
    for value in case.given.values():
        is_numbers = isinstance(value, np.ndarray) and value.dtype != object
        digest.update(repr((value.dtype.str, value.shape) if is_numbers else value).encode())
        digest.update(value.tobytes() if is_numbers else b"")
    return digest.intdigest()


def variations(starts: Sequence[ProbeCase], count: int, seed: int) -> Iterator[SolvedCase]:
    """With a `count` of USUAL_CASES or more, every single change is made. More adds mixes."""
    if not starts or not count:
        return
    op, seen = starts[0].ops, set(map(fingerprint, starts))
    starts = [start for start in starts if not start.is_fixed] or starts
    of_settings, others = (
        [] if starts[0].is_fixed else _setting_changes(starts),
        _other_changes(starts),
    )
    names = len(settings.setting_names(starts[0], starts[0].node))
    mixes = max(count - USUAL_CASES, 0) + round(count * min(1 + names, _MOST_SHARES) / 4)

    def attempt(changes: Sequence[Change], rng: Generator) -> SolvedCase | None:
        for _ in range(_ATTEMPTS):
            case: ProbeCase | None = starts[int(rng.integers(len(starts)))]
            for change in changes:
                case = case and change(case, rng)
            if case and (mark := fingerprint(case)) not in seen:
                seen.add(mark)
                if solved := solve(case):
                    return solved
        return None

    applying = []
    singles = [*of_settings, *others]
    for number in generator(seed, op).permutation(len(singles))[
        : len(singles) * count // USUAL_CASES
    ]:
        if solved := attempt([singles[number]], generator(seed, op, int(number))):
            applying.append(singles[number])
            yield solved
    of_settings = [change for change in of_settings if change in applying]
    for number in range(mixes if applying else 0):
        rng = generator(seed, op, "mixed", number)
        # Settings come first, as a fault mostly needs two of them, or one and certain values.
        pools = [of_settings] * int(rng.integers(1, 3)) if of_settings else [applying]
        mixed = [pool[rng.integers(len(pool))] for pool in (*pools, applying)]
        if solved := attempt(mixed, rng):
            yield solved


def in_every_style(case: ProbeCase, seed: int) -> Iterator[SolvedCase]:
    """A model's node with each style of values. A hidden fault may need its very settings."""
    changes: list[Change] = [partial(values.in_style, style) for style in values.STYLES]
    changes.append(values.with_negative_indices)
    rng = generator(seed, case.origin)
    return filter(None, (solve(change(case, rng)) for change in changes if not case.has_bodies))


def at_full_size(cases: Sequence[ProbeCase], seed: int) -> Iterator[SolvedCase]:
    """The longest sum among the cases, on equal values. Rounding piles up only at full length."""
    sums = [case for case in cases if _is_long_sum(case)]
    for style in (values.EQUAL, values.CONSTANT_ROWS) if sums else ():
        case = max(sums, key=lambda case: case.size)
        yield from filter(None, [solve(values.in_style(style, case, generator(seed, case.origin)))])


def _is_long_sum(case: ProbeCase) -> bool:
    rule = rule_for(node_record(case.node, 0))
    is_sum = rule.terms is not None and not rule.is_product and not case.has_bodies
    return is_sum and shapes.SMALL_CASE < case.size <= _LARGEST_VARIED


def other_forms(case: ProbeCase, seed: int) -> Iterator[SolvedCase]:
    """For an operator that the backend refuses: other opsets, types and weights to try it in."""
    changes = [*_opset_changes(case), _with_weights, _with_all_fed]
    changes += [
        partial(versions.in_type, variable, dtype)
        for variable, dtypes in list(versions.type_variables(case).items())[:1]
        for dtype in dtypes
        if dtype.name in ("float32", "int32")
    ]
    changes += [partial(_without, name) for name, _ in settings.omissions(case, 0)]
    return filter(None, (solve(change(case, generator(seed, case.ops))) for change in changes))


def _setting_changes(starts: Sequence[ProbeCase]) -> list[Change]:
    changes: list[Change] = []
    op = starts[0].node.op_type
    for name in dict.fromkeys(n for s in starts for n in settings.setting_names(s, s.node)):
        choices = settings.choices_for(op, name) or [None] * 3
        changes += [partial(_with_setting, name, choice) for choice in choices]
    omitted = dict.fromkeys(name for start in starts for name, _ in settings.omissions(start, 0))
    return changes + [partial(_without, name) for name in omitted]


def _other_changes(starts: Sequence[ProbeCase]) -> list[Change]:
    first = starts[0]
    changes: list[Change] = [_with_weights, _as_weights, _with_all_fed]
    if first.is_fixed:
        return [*changes, _with_other_branch]
    changes += [partial(values.in_style, style) for style in values.STYLES]
    if first.node.domain:
        return changes
    changes += [values.with_negative_indices] * 2 + [values.with_other_indices]
    changes += [_with_one_operand_twice, _with_fewer_outputs, *_opset_changes(first)]
    changes += [
        partial(shapes.with_fixed_axis, "a batch of 2", 0, 2),
        partial(shapes.with_fixed_axis, "a last axis of 1", -1, 1),
        partial(shapes.with_fixed_axis, "a last axis of 17", -1, 17),
        partial(shapes.with_fixed_axis, "a last axis of 67", -1, 67),
        partial(shapes.with_fixed_axis, "a second axis of 19", 1, 19),
        partial(shapes.with_any_axis, "an axis of 1", 1),
        partial(shapes.with_any_axis, "an axis of 7", 7),
        partial(shapes.with_any_axis, "an axis of 32", 32),
        partial(shapes.with_any_axis, "an empty axis", 0),
        *(partial(shapes.with_rank, rank) for rank in (0, 1, 2, 4, 5)),
        *[shapes.with_broadcasting] * 5,
    ]
    for variable, dtypes in versions.type_variables(first).items():
        for dtype in dtypes:
            changes.append(partial(versions.in_type, variable, dtype))
            changes += [
                partial(_in_type_and_style, variable, dtype, style)
                for style in _STYLES_BY_TYPE.get(dtype.name, ())
            ]
    # Old versions keep settings in other places, which only some starting points have.
    old = [n for n in versions.opsets_of(first.node.op_type) if n < first.opset]
    has_settings = bool(settings.setting_names(first, first.node))
    return changes + [partial(_at_opset, opset) for opset in old] * 2 * has_settings


_STYLES_BY_TYPE = {
    "int64": (values.PAST_FLOAT32, values.PAST_INT32),
    "int32": (values.PAST_FLOAT32,),
    "uint8": (values.WHOLE_RANGE,),
}


def _in_type_and_style(
    variable: str, dtype: DType, style: values.Style, case: ProbeCase, rng: Generator
) -> ProbeCase | None:
    typed = versions.in_type(variable, dtype, case, rng)
    style = style._replace(is_for_all=case.node.op_type not in ("Einsum", "Gemm", "MatMul", "Mul"))
    return typed and values.in_style(style, typed, rng)


def _opset_changes(case: ProbeCase) -> list[Change]:
    return [partial(_at_opset, opset) for opset in versions.opsets_of(case.node.op_type)]


def _at_opset(opset: int, case: ProbeCase, rng: Generator) -> ProbeCase | None:
    moved = versions.at_opset(case, opset) if opset != case.opset else None
    return moved and moved.noting(f"opset {opset}")


def _with_setting(name: str, value: Any, case: ProbeCase, rng: Generator) -> ProbeCase | None:
    node = case.node
    if name not in settings.setting_names(case, node):
        return None
    if value is None:
        first = case.given.get(node.input[0]) if node.input else None
        value = settings.other_value(case, node, name, getattr(first, "shape", ()), rng)
    return settings.with_setting(case, 0, name, value)


def _without(name: str, case: ProbeCase, rng: Generator) -> ProbeCase | None:
    found = dict(settings.omissions(case, 0)).get(name)
    return found and values.with_indices_in_range(found).noting(f"no {name}")


def _stored(case: ProbeCase, names: list[str], label: str) -> ProbeCase | None:
    weights = frozenset(name for name in names if name not in case.declared)
    return replace(case, weights=weights).noting(label) if weights != case.weights else None


def _with_weights(case: ProbeCase, rng: Generator) -> ProbeCase | None:
    return _stored(case, [operand.name for operand in operands(case)[1:]], "operands as weights")


def _as_weights(case: ProbeCase, rng: Generator) -> ProbeCase | None:
    """The backend may then fold the node as it loads the model, with other code."""
    return _stored(case, [operand.name for operand in operands(case)], "all inputs as weights")


def _with_all_fed(case: ProbeCase, rng: Generator) -> ProbeCase | None:
    return _stored(case, [], "no weights")


def _with_other_branch(case: ProbeCase, rng: Generator) -> ProbeCase | None:
    if case.node.op_type != "If":
        return None
    name = case.node.input[0]
    return case.with_values({name: np.array(~case.given[name])}).noting("the other branch")


def _with_one_operand_twice(case: ProbeCase, rng: Generator) -> ProbeCase | None:
    node, data = case.node, operands(case, Role.DATA)
    if len(data) != 2 or not (broadcasts(node.op_type) or node.op_type == "Concat"):
        return None
    inputs = [data[1].name if name == data[0].name else name for name in node.input]
    return case.with_node(0, edited(node, inputs=inputs)).noting("one tensor as both operands")


def _with_fewer_outputs(case: ProbeCase, rng: Generator) -> ProbeCase | None:
    if len(case.outputs) < 2:
        return None
    kept = case.outputs[rng.integers(len(case.outputs))]
    return replace(case, outputs=(kept,)).noting("unused outputs")

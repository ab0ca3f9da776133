"""Making a failing case as plain and as small as it can be, and saying what is left of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from tracediff.core.dtypes import describe, type_name
from tracediff.probing import settings, shapes, versions
from tracediff.probing.case import ProbeCase
from tracediff.probing.roles import Role, broadcasts, operands
from tracediff.probing.validity import SolvedCase, solve
from tracediff.probing.values import RANDOM, STYLES, in_style, index_limits
from tracediff.probing.variations import fingerprint, generator

Steps = Callable[[SolvedCase], Iterator[ProbeCase | None]]

_STYLE_LABELS = {style.label for style in STYLES if style is not RANDOM}
_IMPLIED = {
    "all zeros": ("ties", "some zeros"),
    "equal values": ("ties",),
    "whole numbers": ("ties", "some zeros"),
    "values up to 100": ("values up to 10",),
    "values up to 10,000": ("values up to 10", "values up to 100"),
    "constant rows": ("ties", "values up to 10", "values up to 100"),
    "integers past 2^31": ("integers past 2^24",),
}
_MOST_SHOWN = 8
_USUAL_TYPES = ("float32", "bool")


def shrunk(
    failing: SolvedCase, steps: Steps, still_fails: Callable[[SolvedCase], bool | None]
) -> SolvedCase:
    """Take each step after which the case still fails. `still_fails` gives None to stop."""
    tried = {fingerprint(failing.case)}
    passed = 0
    while True:
        # The steps before the last one taken were tried on a case much like this one.
        candidates = list(steps(failing))
        for number, candidate in list(enumerate(candidates))[passed:]:
            if candidate is None or (mark := fingerprint(candidate)) in tried:
                continue
            tried.add(mark)
            if solved := solve(candidate):
                if (answer := still_fails(solved)) is None:
                    return failing
                if answer:
                    failing, passed = solved, number
                    break
        else:
            return failing


def plainer(solved: SolvedCase) -> Iterator[ProbeCase | None]:
    """The case with one thing less that is special about it."""
    case, rng = solved.case, generator(0, "shrinking")
    if case.is_fixed:
        return
    yield from _with_fewer_nodes(solved)
    if case.nodes[1:]:
        return
    plain = replace(case, changes=tuple(c for c in case.changes if c not in _STYLE_LABELS))
    data = operands(case, Role.DATA)
    for operand in data[:1] if data and data[0].value.dtype != np.bool_ else data[1:2]:
        for dtype in versions.type_variables(case).get(operand.type_variable, [])[:1]:
            keeps_values = operand.value.dtype.kind == dtype.kind == "f"
            yield versions.in_type(
                operand.type_variable, dtype, case if keeps_values else plain, rng
            )
    yield in_style(RANDOM, plain, rng) if plain.changes != case.changes else None
    yield versions.at_opset(case, versions.USUAL_OPSET)
    yield replace(case, weights=_usual_weights(case))
    limits = index_limits(case)
    yield case.with_values(
        {n: np.array(case.given[n] % limit, case.given[n].dtype) for n, limit in limits.items()}
    )
    yield from (without for _, without in settings.omissions(case, 0))


def _with_fewer_nodes(solved: SolvedCase) -> Iterator[ProbeCase]:
    case, trace = solved.case, solved.trace
    for name in case.outputs if case.outputs[1:] else ():
        yield replace(case, outputs=(name,)).pruned()
    for node in case.nodes[:-1]:
        yield replace(case, outputs=(node.output[0],)).pruned()
    for index, node in reversed(list(enumerate(case.nodes))):
        if set(node.output).isdisjoint(case.outputs):
            fed = case.with_values({name: trace[name] for name in node.output if name})
            yield replace(fed, nodes=case.nodes[:index] + case.nodes[index + 1 :]).pruned()


def smaller(solved: SolvedCase) -> Iterator[ProbeCase | None]:
    """The case with shorter axes."""
    case = solved.case
    if case.is_fixed or case.node.domain:
        return
    small = shapes.miniature(case) if case.size > shapes.SMALL_CASE else None
    yield small.case if small else None
    first = operands(case, Role.DATA, Role.BOUND)[:1]
    for axis in range(first[0].value.ndim if first and not case.nodes[1:] else 0):
        old = first[0].value.shape[axis]
        for size in 2, max(old // 2, 2):
            yield shapes.with_axis(case, axis, size, None) if size < old else None
    for old in reversed(shapes.sizes_in(case)):
        yield shapes.with_sizes(case, {old: max(old // 2, 2)})


def _usual_weights(case: ProbeCase) -> frozenset[str]:
    return frozenset(operand.name for operand in operands(case, Role.SETTING))


def traits(solved: SolvedCase) -> frozenset[str]:
    """What sets a node's case apart from the plainest of its operator, in words."""
    case = solved.case
    node, given = case.node, operands(case)
    data = [operand.value for operand in given if operand.role is Role.DATA]
    bound = [operand.value for operand in given[:1] if operand.role is Role.BOUND]
    found = {*settings.stated_settings(case, node), *_STYLE_LABELS.intersection(case.changes)}
    found.update(type_name(value.dtype) for value in data or bound[:1])
    found.difference_update(_USUAL_TYPES)
    schema = case.schema(node)
    if schema and not node.domain and versions.USUAL_OPSET in versions.opsets_of(node.op_type):
        usual = replace(case, opsets={"": versions.USUAL_OPSET}).schema(node)
        is_usual = usual and usual.since_version == schema.since_version
        found.update(() if is_usual else [f"opset {case.opset}"])
    for operand in given:
        if operand.role is Role.SETTING and operand.name not in case.weights:
            found.add(f"{operand.formal} as an input")
    tensors = [*data, *(solved.trace[name] for name in case.outputs)]
    flags = {
        "weights": case.weights - _usual_weights(case) and case.feeds,
        "all inputs as weights": data and not case.feeds,
        "an empty axis": any(getattr(value, "size", 1) == 0 for value in tensors),
        "scalars": data and all(value.ndim == 0 for value in data),
        "rank 5": any(value.ndim > 4 for value in data),
        "broadcasting": broadcasts(node.op_type) and len({value.shape for value in data}) > 1,
        "negative indices": any((case.given[name] < 0).any() for name in index_limits(case)),
    }
    return frozenset(found.union(trait for trait, is_so in flags.items() if is_so))


def with_implied(found: frozenset[str]) -> frozenset[str]:
    return found.union(*(_IMPLIED.get(trait, ()) for trait in found))


def described(case: ProbeCase) -> str:
    """Such as `Gather(float32[5,4], [0,-1,3])`."""
    if case.nodes[1:]:
        return f"{'+'.join(case.ops)}({', '.join(map(describe, case.feeds.values()))})"
    texts = {name: describe(value) for name, value in case.given.items()}
    for operand in operands(case, Role.SETTING, Role.BOUND):
        if 0 < operand.value.size <= _MOST_SHOWN:
            texts[operand.name] = "".join(np.array2string(operand.value, separator=",").split())
    return f"{case.ops[0]}({', '.join(texts.get(name, '-') for name in case.node.input)})"

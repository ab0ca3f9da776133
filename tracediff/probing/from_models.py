"""The plan for the operators of some models."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace

from tracediff.core.dtypes import Value
from tracediff.models.model import Model
from tracediff.probing.case import ProbeCase
from tracediff.probing.cutting import ModelCutter
from tracediff.probing.groups import share_of
from tracediff.probing.plan import Plan
from tracediff.probing.shapes import miniature, squared
from tracediff.probing.validity import SolvedCase, solve
from tracediff.probing.values import RANDOM, in_style
from tracediff.probing.variations import generator


def plan_for_models(
    runs: Iterable[tuple[Model, Mapping[str, Value]]], is_wanted: Callable[[str], bool], seed: int
) -> Plan:
    plan, cutter = Plan(), ModelCutter(is_wanted)
    wirings: set[Hashable] = set()
    for model, feeds in runs:
        cuts = cutter.cut(model, feeds)
        for case in cuts.nodes:
            if case not in plan.models:
                operator = plan.operators[case.ops[0]]
                if solved := solve(case, trusted=True):
                    operator.found.append(solved)
                else:
                    plan.problems.append(f"{case.origin} cannot be run alone. Use compare for it.")
                operator.starts += filter(None, [_small(case, seed)])
            plan.models.setdefault(case, []).append(model.name)
        for case in cuts.groups:
            if group := squared(case) or _small(case, seed):
                # Groups that differ only in their attributes have the same near misses.
                wiring = case.ops, case.weights, tuple(tuple(node.input) for node in case.nodes)
                plan.groups.append((group, 0 if wiring in wirings else share_of(case)))
                wirings.add(wiring)
    return plan


def _small(case: ProbeCase, seed: int) -> SolvedCase | None:
    """With other values, if the spec leaves the result open for the recorded ones."""
    case = replace(case, origin=f"{case.origin}, made small")
    if small := miniature(case):
        return small
    other = in_style(RANDOM, case, generator(seed, case.origin))
    return miniature(other) if other else None

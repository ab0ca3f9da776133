"""Trying hypotheses in order, and choosing among those that reproduce the output."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from tracediff.core.errors import OperatorError
from tracediff.explain import fitting, narrow, operands, outputs, settings, siblings
from tracediff.explain.hypothesis import Budget, Hypothesis, OutOfTime
from tracediff.explain.suspect import Suspect, SuspectRegion
from tracediff.explain.target import ROUNDING_FLOOR, Fit, Target
from tracediff.verdict.case import Case
from tracediff.verdict.judgement import Explanation
from tracediff.verdict.replay import Replay
from tracediff.verdict.rules import rule_for

# With operands of this size, a node is worth running only until the cause is explained.
_HEAVY_PRODUCT = 1 << 17
_HEAVY_OTHER = 1 << 22
# Hypotheses whose misfits are within this factor cannot be told apart.
_ALIKE = 1.5
_MOST_STATED = 2


class Cost(Enum):
    # Runs no operator.
    CHEAP = auto()
    PLAIN = auto()
    # Not tried once something simpler has explained the cause.
    FALLBACK = auto()


class HypothesisKind(NamedTuple):
    hypotheses: Callable[[Suspect, Target], Iterator[Hypothesis]]
    cost: Cost = Cost.PLAIN
    # Whether it is about one node of a region, rather than the region's output.
    names_node: bool = True
    is_rounding: bool = False


class _Found(NamedTuple):
    # The kind's place in the order of preference, and the node's from the region's end.
    rank: tuple[int, int]
    text: str
    group: str
    fit: Fit


class Search:
    """Finds hypotheses for the causes of one comparison."""

    def __init__(self, replay: Replay) -> None:
        self.replay = replay
        # The simplest and most specific first.
        self._kinds = [
            HypothesisKind(narrow.overflows, Cost.CHEAP),
            HypothesisKind(outputs.all_zeros, Cost.CHEAP, names_node=False),
            HypothesisKind(siblings.other_opsets),
            HypothesisKind(operands.dropped_inputs),
            HypothesisKind(settings.other_settings),
            HypothesisKind(operands.skipped_node, Cost.CHEAP),
            HypothesisKind(operands.swapped_operands),
            HypothesisKind(siblings.other_operators),
            HypothesisKind(operands.reordered_weights),
            HypothesisKind(outputs.other_layouts, Cost.CHEAP, names_node=False),
            HypothesisKind(narrow.lower_precision, Cost.FALLBACK, is_rounding=True),
            HypothesisKind(fitting.fitted_settings, Cost.FALLBACK),
            HypothesisKind(fitting.factor_or_offset, Cost.CHEAP, names_node=False),
            HypothesisKind(outputs.Neighbours(replay).contents, Cost.FALLBACK, names_node=False),
        ]
        self._last_success: dict[tuple[str, ...], tuple[int, int]] = {}

    def hypothesis(self, case: Case, budget: Budget) -> Explanation | None:
        found: list[_Found] = []
        ops: tuple[str, ...] = ()
        with suppress(OutOfTime, OperatorError):
            region, target = SuspectRegion(case, budget), Target(case)
            ops = tuple(step.node.op for step in region.steps)
            is_heavy = any(map(_is_heavy, region.steps))
            # Light nodes get the whole search, so that earlier causes do not change its result.
            last = self._last_success.get(ops) if is_heavy else None
            for rank in self._order(region, target, last):
                if self._is_worth_trying(rank[0], found, is_heavy):
                    found.extend(self._try(rank, region, target))
        if not found:
            return None
        stated = _best(found)
        self._last_success[ops] = stated[0].rank
        text = "; or, alike on these inputs, ".join(entry.text for entry in stated)
        return Explanation(text, True, all(self._kinds[e.rank[0]].is_rounding for e in stated))

    def _is_worth_trying(self, place: int, found: list[_Found], is_heavy: bool) -> bool:
        cost = self._kinds[place].cost
        decisive = [entry.rank[0] for entry in found if entry.fit.is_decisive]
        if not decisive or cost is Cost.CHEAP:
            return True
        return not is_heavy and (cost is Cost.PLAIN or place <= min(decisive))

    def _order(
        self, region: SuspectRegion, target: Target, last: tuple[int, int] | None
    ) -> list[tuple[int, int]]:
        # Zeros follow from too many hypotheses to speak for any.
        is_blank = target.actual.dtype.kind in "fiub" and not target.actual.any()
        ranks = [
            (place, depth)
            for place, kind in enumerate(self._kinds[: 2 if is_blank else None])
            for depth in range(len(region.steps) if kind.names_node else 1)
        ]
        return sorted(
            ranks, key=lambda rank: (self._kinds[rank[0]].cost is not Cost.CHEAP, rank != last)
        )

    def _try(
        self, rank: tuple[int, int], region: SuspectRegion, target: Target
    ) -> Iterator[_Found]:
        kind, step = self._kinds[rank[0]], region.steps[rank[1]]
        place = f"in {step.node.label} ({step.node.op}): " * (kind.names_node and region.is_fused)
        settled = set()
        for hypothesis in kind.hypotheses(step, target):
            region.budget.check()
            group = hypothesis.group or hypothesis.text
            if group not in settled and (
                fit := target.fit(hypothesis.output(), hypothesis.is_fitted)
            ):
                yield _Found(rank, place + hypothesis.text, group, fit)
                if fit.misfit <= ROUNDING_FLOOR:
                    settled.add(group)


def _best(found: list[_Found]) -> list[_Found]:
    """The simplest of those that fit best, and its rival if it has one."""
    limit = _ALIKE * min(entry.fit.misfit for entry in found) + ROUNDING_FLOOR
    groups: dict[tuple[str, int], _Found] = {}
    for entry in sorted(found, key=lambda entry: entry.rank):
        if entry.fit.misfit <= limit:
            groups.setdefault((entry.group, entry.rank[1]), entry)
    return list(groups.values())[:_MOST_STATED]


def _is_heavy(step: Suspect) -> bool:
    size = sum(value.size for value in step.inputs if isinstance(value, np.ndarray))
    return size > (_HEAVY_PRODUCT if rule_for(step.node).is_product else _HEAVY_OTHER)

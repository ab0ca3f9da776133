"""Trying hypotheses in order, and choosing among those that reproduce the output."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

from tracediff.core.errors import OperatorError
from tracediff.explain import (
    awkward,
    fitting,
    formulas,
    integers,
    misreadings,
    moves,
    narrow,
    normalisations,
    operands,
    outputs,
    settings,
    siblings,
    sums,
    values,
    windows,
)
from tracediff.explain.definitions import defining_nodes
from tracediff.explain.hypothesis import Budget, Hypothesis, OutOfTime, dropping_misfits
from tracediff.explain.suspect import Suspect, SuspectRegion, undumped_nodes
from tracediff.explain.target import ROUNDING_FLOOR, Extent, Fit, Target
from tracediff.verdict.case import Case, Explanation
from tracediff.verdict.replay import Replay

# Hypotheses whose misfits are within this factor cannot be told apart.
_ALIKE = 1.5
_MOST_STATED = 2
# A broad kind has some dozens of hypotheses for a node.
_BROAD_BITS = 6
_IN_DEFINITIONS = (
    operands.skipped_node,
    settings.other_settings,
    fitting.fitted_settings,
    siblings.other_operators,
)


class Cost(Enum):
    # Runs no operator.
    CHEAP = auto()
    PLAIN = auto()
    # Not tried once something simpler has explained the cause.
    FALLBACK = auto()
    # A fallback that guesses widely. It needs more evidence, and is never stated as a rival.
    BROAD = auto()


class HypothesisKind(NamedTuple):
    hypotheses: Callable[[Suspect, Target], Iterator[Hypothesis]]
    cost: Cost = Cost.PLAIN
    # Whether it is about one node of a region, rather than the region's output.
    names_node: bool = True


class _Found(NamedTuple):
    # The kind's place in the order of preference, and the node's from the region's end.
    rank: tuple[int, int]
    hypothesis: Hypothesis
    # In a region or a formula, the node that it is about.
    place: str
    text: str
    fit: Fit


class Search:
    """Finds hypotheses for the causes of one comparison."""

    def __init__(self, replay: Replay) -> None:
        # The simplest and most specific first.
        self._kinds = [
            HypothesisKind(narrow.overflows, Cost.CHEAP),
            HypothesisKind(values.all_zeros, Cost.CHEAP, names_node=False),
            HypothesisKind(siblings.other_control_flow),
            HypothesisKind(siblings.other_opsets),
            HypothesisKind(operands.dropped_inputs),
            HypothesisKind(settings.other_settings),
            HypothesisKind(operands.skipped_node, Cost.CHEAP),
            HypothesisKind(operands.swapped_operands),
            HypothesisKind(siblings.other_operators),
            HypothesisKind(formulas.other_formulas),
            HypothesisKind(normalisations.other_statistics, Cost.FALLBACK),
            HypothesisKind(operands.reordered_weights),
            HypothesisKind(outputs.other_layouts, Cost.CHEAP, names_node=False),
            HypothesisKind(awkward.other_end_of_ties, Cost.FALLBACK),
            HypothesisKind(awkward.skipped_nan, Cost.FALLBACK),
            HypothesisKind(awkward.misread_negative_indices, Cost.FALLBACK),
            HypothesisKind(awkward.repeated_indices, Cost.FALLBACK),
            HypothesisKind(integers.other_roundings, Cost.FALLBACK),
            HypothesisKind(integers.other_integer_types, Cost.FALLBACK),
            HypothesisKind(settings.other_sizes, Cost.FALLBACK),
            HypothesisKind(windows.other_padding, Cost.FALLBACK),
            HypothesisKind(misreadings.misread_recurrences, Cost.FALLBACK),
            HypothesisKind(settings.pairs_of_settings, Cost.FALLBACK),
            HypothesisKind(operands.exchanged_nodes, Cost.FALLBACK),
            HypothesisKind(narrow.lower_precision, Cost.FALLBACK),
            HypothesisKind(narrow.long_sums, Cost.FALLBACK),
            HypothesisKind(fitting.fitted_settings, Cost.FALLBACK),
            HypothesisKind(fitting.factor_or_offset, Cost.CHEAP, names_node=False),
            HypothesisKind(misreadings.earlier_tensors, Cost.FALLBACK),
            HypothesisKind(values.changed_results, Cost.FALLBACK, names_node=False),
            HypothesisKind(values.one_value, Cost.FALLBACK, names_node=False),
            HypothesisKind(values.changed_inner_results),
            HypothesisKind(fitting.inner_factor, Cost.FALLBACK),
            HypothesisKind(sums.miscounted_terms, Cost.BROAD),
            HypothesisKind(outputs.Neighbours(replay).contents, Cost.FALLBACK, names_node=False),
            HypothesisKind(fitting.factor_and_offset, Cost.BROAD, names_node=False),
            HypothesisKind(outputs.blocked_layouts, Cost.BROAD, names_node=False),
            HypothesisKind(moves.moved_inputs, Cost.BROAD, names_node=False),
            HypothesisKind(moves.moved_results, Cost.BROAD, names_node=False),
            HypothesisKind(misreadings.borrowed_operands, Cost.BROAD),
            HypothesisKind(values.uncleared_accumulator, Cost.BROAD, names_node=False),
            HypothesisKind(misreadings.changed_operands, Cost.BROAD),
            HypothesisKind(fitting.fitted_operands, Cost.BROAD),
            HypothesisKind(misreadings.misindexed_operands, Cost.BROAD),
            HypothesisKind(sums.misread_terms, Cost.BROAD),
            HypothesisKind(moves.moved_before_epilogue, Cost.BROAD),
        ]
        self._last_success: dict[tuple[str, ...], tuple[int, int]] = {}

    def explanation(self, target: Target, budget: Budget) -> Explanation | None:
        found: list[_Found] = []
        ops: tuple[str, ...] = ()
        with suppress(OutOfTime, OperatorError):
            region = SuspectRegion.of(target.case, budget, alone=target.is_part)
            ops = tuple(step.node.op for step in region.steps)
            is_heavy = any(step.is_heavy for step in region.steps)
            # Cheap nodes get the whole search, so that earlier causes do not change its result.
            last = self._last_success.get(ops) if is_heavy else None
            for rank in self._order(region, target, last):
                if self._is_worth_trying(rank[0], found, is_heavy):
                    with dropping_misfits():
                        found.extend(self._try(rank, region, target, _place_in_region))
                if rank == last and found and found[-1].rank == last:
                    break
            if not any(entry.fit.extent is Extent.WHOLE for entry in found):
                with dropping_misfits():
                    found.extend(self._in_definition(target, budget))
        if not found:
            return None
        equals = self._best(found)
        best, *rivals = stated = self._stated(equals)
        self._last_success[ops] = best.rank
        text = best.text + "".join(f"; or, alike on these inputs, {one.text}" for one in rivals)
        named = {"", *(entry.place for entry in stated)}
        places = dict.fromkeys(entry.place for entry in equals if entry.place not in named)
        if best.place and places:
            text += f"; a fault {' or '.join(places)} could give the same"
        return Explanation(
            (best.fit.where or best.hypothesis.where) + text,
            is_reproduced=best.fit.extent < Extent.SCATTERED,
            is_rounding=all(entry.hypothesis.is_rounding for entry in stated),
        )

    def _in_definition(self, target: Target, budget: Budget) -> Iterator[_Found]:
        """A slip in one step of the operator's formula, such as a mistyped constant."""
        if not (nodes := defining_nodes(target.case)):
            return
        region = SuspectRegion(target.case, budget, nodes)
        # If the unchanged definition fits, so does any change to it that has no effect.
        text = "behaves as the function that ONNX gives for it, which differs here from its formula"
        unchanged = Hypothesis(text, region.steps[0].variant())
        if fit := target.fit(unchanged):
            yield _Found((0, 0), unchanged, "", text, fit)
            return
        for place, kind in enumerate(self._kinds):
            for depth in range(len(region.steps) * (kind.hypotheses in _IN_DEFINITIONS)):
                for entry in self._try((place, depth), region, target, _place_in_definition):
                    if entry.fit.is_decisive:
                        yield entry
                        return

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
        self,
        rank: tuple[int, int],
        region: SuspectRegion,
        target: Target,
        name: Callable[[Suspect, Case], str],
    ) -> Iterator[_Found]:
        kind, step = self._kinds[rank[0]], region.steps[rank[1]]
        place = name(step, target.case) if kind.names_node else ""
        settled = set()
        for hypothesis in kind.hypotheses(step, target):
            region.budget.check()
            hypothesis = hypothesis._replace(group=hypothesis.group or hypothesis.text)
            if kind.cost is Cost.BROAD and not hypothesis.choice_bits:
                hypothesis = hypothesis._replace(choice_bits=_BROAD_BITS)
            fit = None
            with dropping_misfits():
                fit = None if hypothesis.group in settled else target.fit(hypothesis)
            if fit:
                cut = ", and the result is cut to the right shape" * (fit.extent is Extent.CROPPED)
                text = f"{place}: " * bool(place) + hypothesis.text + cut
                yield _Found(rank, hypothesis, place, text, fit)
                if fit.is_decisive and kind.cost is Cost.BROAD:
                    return
                if fit.misfit <= ROUNDING_FLOOR and fit.extent is Extent.WHOLE:
                    settled.add(hypothesis.group)

    def _best(self, found: list[_Found]) -> list[_Found]:
        """Those that explain the most and fit best, the simplest first."""
        extent = min(entry.fit.extent for entry in found)
        found = [entry for entry in found if entry.fit.extent == extent]
        limit = _ALIKE * min(entry.fit.misfit for entry in found) + ROUNDING_FLOOR
        groups: dict[tuple[str, int], _Found] = {}
        for entry in sorted(found, key=lambda entry: entry.rank):
            if entry.fit.misfit <= limit:
                groups.setdefault((entry.hypothesis.group, entry.rank[1]), entry)
        return list(groups.values())

    def _stated(self, equals: list[_Found]) -> list[_Found]:
        """The first, and its rival if it has one."""
        best, *others = equals
        rivals = [
            entry
            for entry in others
            if self._kinds[entry.rank[0]].cost is not Cost.BROAD
            and entry.fit.where == best.fit.where
            and not best.hypothesis.is_literal
        ]
        return [best, *rivals][:_MOST_STATED]


def _place_in_region(step: Suspect, case: Case) -> str:
    is_fused = any(node.op != "Constant" for node in undumped_nodes(case))
    return f"in {step.node.label} ({step.node.op})" if is_fused else ""


def _place_in_definition(step: Suspect, case: Case) -> str:
    return f"in the {step.node.op} of {case.run.node.op}'s formula"

"""Trying hypotheses in order, and choosing among those that reproduce the output."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

from tracediff.core.errors import OperatorError
from tracediff.explain import (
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
    special_values,
    sums,
    values,
    windows,
)
from tracediff.explain.definitions import defining_nodes
from tracediff.explain.hypothesis import Budget, Hypothesis, OutOfTime, ignoring_failed_guesses
from tracediff.explain.suspect import Suspect, SuspectRegion, undumped_nodes
from tracediff.explain.target import ROUNDING_FLOOR, Extent, Fit, Target
from tracediff.verdict.case import Case, Explanation
from tracediff.verdict.replay import Replay

# Hypotheses whose misfits are within this factor cannot be told apart.
_ALIKE = 1.5
# A second hypothesis that fits as well is stated too, since these inputs cannot tell them apart.
_MOST_STATED = 2
# A broad kind has some dozens of hypotheses for a node, so each needs this much more evidence.
_BROAD_BITS = 6
# The share of a cause's time that an excerpt of it may take.
_SHARE_FOR_LEAD = 1 / 3
# The kinds that are also tried on each step of an operator's formula.
_IN_DEFINITIONS = (
    operands.skipped_node,
    settings.other_settings,
    fitting.fitted_settings,
    siblings.other_operators,
)


class Cost(Enum):
    """When a kind of hypothesis is worth trying."""

    # Always tried, and first, since it runs no operator.
    CHEAP = auto()
    # Tried even after another has fitted, as it may fit as well, unless the node is slow to run.
    PLAIN = auto()
    # Not tried once something simpler has explained the cause.
    FALLBACK = auto()
    # A fallback that guesses widely. It needs more evidence, and is never stated as a rival.
    BROAD = auto()


class HypothesisKind(NamedTuple):
    hypotheses: Callable[[Suspect, Target], Iterator[Hypothesis]]
    cost: Cost = Cost.PLAIN
    # Whether it is about one node of a region, and is tried on each; or about the region's output.
    names_node: bool = True


class _Found(NamedTuple):
    # The kind's place in the order of preference, and the node's place from the region's end.
    rank: tuple[int, int]
    hypothesis: Hypothesis
    # In a region or a formula, words such as "in conv1 (Conv)".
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
            HypothesisKind(special_values.other_end_of_ties, Cost.FALLBACK),
            HypothesisKind(special_values.skipped_nan, Cost.FALLBACK),
            HypothesisKind(special_values.misread_negative_indices, Cost.FALLBACK),
            HypothesisKind(special_values.repeated_indices, Cost.FALLBACK),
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
            HypothesisKind(moves.moved_inputs, Cost.BROAD, names_node=False),
            HypothesisKind(moves.moved_results, Cost.BROAD, names_node=False),
            HypothesisKind(misreadings.borrowed_operands, Cost.BROAD),
            HypothesisKind(values.uncleared_accumulator, Cost.BROAD, names_node=False),
            HypothesisKind(misreadings.changed_operands, Cost.BROAD),
            HypothesisKind(fitting.fitted_operands, Cost.BROAD),
            HypothesisKind(misreadings.misindexed_operands, Cost.BROAD),
            HypothesisKind(sums.misread_terms, Cost.BROAD),
            HypothesisKind(moves.moved_inside_region, Cost.BROAD),
        ]
        # By a region's operators, the rank of the hypothesis that last explained such a region.
        self._last_success: dict[tuple[str, ...], tuple[int, int]] = {}

    def explanation(
        self, target: Target, budget: Budget, lead: Target | None = None
    ) -> Explanation | None:
        """The simplest hypothesis that fits, with any that fits as well.

        For a node that is slow to run, the kind that last explained its operator goes first. If
        none has yet, `lead`, a small part of the target, is searched to find one.
        """
        found: list[_Found] = []
        ops: tuple[str, ...] = ()
        with suppress(OutOfTime, OperatorError):
            region = SuspectRegion.of(target.case, budget, alone=target.is_part)
            ops = tuple(suspect.node.op for suspect in region.suspects)
            is_heavy = any(suspect.is_heavy for suspect in region.suspects)
            # Other nodes get the whole search, so that earlier causes do not change its result.
            first = last = self._last_success.get(ops) if is_heavy else None
            if lead and is_heavy and len(ops) == 1 and last is None:
                self.explanation(lead, budget.share(_SHARE_FOR_LEAD))
                first = self._last_success.pop(ops, None)
            for rank in self._order(region, target, first):
                if self._is_worth_trying(rank[0], found, is_heavy):
                    with ignoring_failed_guesses():
                        found.extend(self._try_kind(rank, region, target, _place_in_region))
                if rank == last and found and found[-1].rank == last:
                    break
            if not any(entry.fit.extent is Extent.WHOLE for entry in found):
                with ignoring_failed_guesses():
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
        """A mistake in one step of the operator's formula, such as a mistyped constant."""
        if not (nodes := defining_nodes(target.case)):
            return
        region = SuspectRegion(target.case, budget, nodes)
        # If the unchanged definition fits, so does any change to it that has no effect.
        text = "behaves as the function that ONNX gives for it, which differs here from its formula"
        unchanged = Hypothesis(text, region.suspects[0].variant())
        if fit := target.fit(unchanged):
            yield _Found((0, 0), unchanged, "", text, fit)
            return
        for place, kind in enumerate(self._kinds):
            for depth in range(len(region.suspects) * (kind.hypotheses in _IN_DEFINITIONS)):
                for entry in self._try_kind((place, depth), region, target, _place_in_definition):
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
        self, region: SuspectRegion, target: Target, first: tuple[int, int] | None
    ) -> list[tuple[int, int]]:
        """The ranks to try: the cheap kinds, then `first`, then the rest from the simplest."""
        # Too many hypotheses give all zeros, so only the first two kinds are tried on those.
        is_blank = target.actual.dtype.kind in "fiub" and not target.actual.any()
        ranks = [
            (place, depth)
            for place, kind in enumerate(self._kinds[: 2 if is_blank else None])
            for depth in range(len(region.suspects) if kind.names_node else 1)
        ]
        return sorted(
            ranks, key=lambda rank: (self._kinds[rank[0]].cost is not Cost.CHEAP, rank != first)
        )

    def _try_kind(
        self,
        rank: tuple[int, int],
        region: SuspectRegion,
        target: Target,
        name: Callable[[Suspect, Case], str],
    ) -> Iterator[_Found]:
        kind, suspect = self._kinds[rank[0]], region.suspects[rank[1]]
        place = name(suspect, target.case) if kind.names_node else ""
        settled = set()
        for hypothesis in kind.hypotheses(suspect, target):
            region.budget.check()
            hypothesis = hypothesis._replace(group=hypothesis.group or hypothesis.text)
            if kind.cost is Cost.BROAD and not hypothesis.choice_bits:
                hypothesis = hypothesis._replace(choice_bits=_BROAD_BITS)
            fit = None
            with ignoring_failed_guesses():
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
        """The first, and the next that says something else, if there is one."""
        best, *others = equals
        rivals = [
            entry
            for entry in others
            if self._kinds[entry.rank[0]].cost is not Cost.BROAD
            and entry.fit.where == best.fit.where
            and not best.hypothesis.is_literal
        ]
        return [best, *rivals][:_MOST_STATED]


def _place_in_region(suspect: Suspect, case: Case) -> str:
    is_fused = any(node.op != "Constant" for node in undumped_nodes(case))
    return f"in {suspect.node.label} ({suspect.node.op})" if is_fused else ""


def _place_in_definition(suspect: Suspect, case: Case) -> str:
    return f"in the {suspect.node.op} of {case.run.node.op}'s formula"

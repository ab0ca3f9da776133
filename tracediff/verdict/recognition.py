"""Telling a shortcut from a fault: by replay, or by the structure of the error.

A shortcut is recognised where its sign shows and the tensor is right once it is accepted.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from tracediff.core.blocks import block_maxima
from tracediff.core.dtypes import Array, Value, computable, is_floats
from tracediff.core.errors import OperatorError
from tracediff.core.graph import Node
from tracediff.core.precision import BF16, FP16, NAMED, TF32, Precision
from tracediff.core.scan import scan
from tracediff.core.source import Unjudgeable
from tracediff.verdict import signs
from tracediff.verdict.backend import ChangedOnRead
from tracediff.verdict.case import Case, Judgement, Question
from tracediff.verdict.fusions import fused_pattern
from tracediff.verdict.judge import is_shown_right, judge
from tracediff.verdict.profile import Profile
from tracediff.verdict.replay import Replay
from tracediff.verdict.residual import Residual
from tracediff.verdict.rules import must_round, rule_for
from tracediff.verdict.shortcuts import APPROXIMATIONS, SHORTCUTS
from tracediff.verdict.spread import likely_drift
from tracediff.verdict.stored_weights import weights_in_fp16

# No shortcut is further off than this, in relative L2.
_LARGEST_ERROR = 0.1
# In eps. An error below this is too small to be the rounding of that precision.
_FAINTEST = 1 / 10
# A replay that leaves less than this share of the error has found its source.
_LEFT_BY_A_REPLAY = 1 / 4
# A replay that leaves less than this share has found one source of several: a kernel may round
# again, or take another shortcut too.
_LEFT_BY_A_PART = 0.8
# A region with more rounding nodes than this hides any structure in its error.
_LARGEST_LEGIBLE_REGION = 8
# How many products, and how many other nodes, are asked whether the whole run is in low precision.
_SURVEYED = 7
# One or two operators in low precision are causes, unless the model has hardly any others.
_FEWEST_LOW = 3


class Offer(NamedTuple):
    """The flags that would accept a shortcut: a value for --precision, for --allow, or both."""

    precision: str | None = None
    shortcut: str | None = None

    @property
    def name(self) -> str:
        return self.shortcut or self.precision or ""

    @property
    def words(self) -> tuple[str, ...]:
        precision = ("--precision", self.precision) if self.precision else ()
        return (*precision, *(("--allow", self.shortcut) if self.shortcut else ()))

    @property
    def description(self) -> str:
        subject = "products" if self.precision == TF32.name else "arithmetic"
        parts = [self.precision and f"{subject} in {self.precision}"]
        parts.append(self.shortcut and SHORTCUTS[self.shortcut].description)
        return ", with ".join(filter(None, parts))

    def applied_to(self, profile: Profile) -> Profile:
        precision = self.precision
        is_coarser = (precision and NAMED[precision] > profile.compute) or profile.compute is TF32
        return profile.accepting(precision if is_coarser else None, filter(None, [self.shortcut]))


_FP16_WEIGHTS = Offer(shortcut="fp16-weights")


class Recogniser:
    """Remembers the shortcuts that a run has shown, so that each is one finding."""

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._found: list[Offer] = []
        self._replays: dict[Profile, Replay] = {}
        self._surveys: dict[Profile, list[tuple[Question, bool]]] = {}

    def known(self, question: Question, judgement: Judgement) -> Offer | None:
        """A shortcut that was found before, and explains this tensor too."""
        if not self._found or not _could_be_a_shortcut(judgement):
            return None
        if not self._is_right(question, *self._found):
            return None
        alone = (offer for offer in self._found if self._is_right(question, offer))
        return next(alone, self._found[-1]) if len(self._found) > 1 else self._found[0]

    def new(self, question: Question, judgement: Judgement) -> tuple[Offer, ...]:
        """The shortcuts that this tensor is the first to show: none, one, or two at once."""
        case = judgement.case
        if case is None or case.residual is None or not _could_be_a_shortcut(judgement):
            return ()
        with np.errstate(all="ignore"):
            for offers in self._suspected(case, case.residual, question):
                offers = tuple(offer for offer in offers if self._is_new(offer))
                if offers and self._is_right(question, *self._found, *offers):
                    self._found += offers
                    return offers
        return ()

    def unproven(self, question: Question, judgement: Judgement) -> Offer | None:
        """A shortcut that could explain the error of a region too large to show any structure.

        It goes into a note, and changes no verdict.
        """
        case = judgement.case
        if case is None or not _could_be_a_shortcut(judgement):
            return None
        nodes = _rounding_nodes(case.replay, case.index)
        if len(nodes) <= _LARGEST_LEGIBLE_REGION:
            return None
        offers = [Offer(shortcut=name) for name in ("winograd", "fitted-functions")]
        offers = [offer for offer in offers if self._could_take(offer, nodes)]
        offers += self._coarser(case, (FP16.name, BF16.name))
        error = judgement.local_error or 0
        return next((offer for offer in offers if error <= self._moves(case, offer)), None)

    def _moves(self, case: Case, offer: Offer) -> float:
        """How far a shortcut would take a tensor from the right one, in relative L2."""
        replay = self._replay.supposing(self._profile(offer))
        with suppress(OperatorError, Unjudgeable), np.errstate(all="ignore"):
            return likely_drift(replay, case)
        return 0.0

    def _suspected(
        self, case: Case, residual: Residual, question: Question
    ) -> Iterator[tuple[Offer, ...]]:
        """The sets of shortcuts whose signs the error shows. The caller checks each by replay."""
        if signs.is_widespread(residual) and (
            rest := self._on_rounded_weights(case, residual, question)
        ):
            if _is_explained_by(rest.expected, residual):
                yield (_FP16_WEIGHTS,)
            yield from ((_FP16_WEIGHTS, offer) for offer in self._shown_beside(rest, question))
        yield from ((offer,) for offer in self._shown(case, residual, question))
        if signs.is_noise(residual):
            yield from ((offer,) for offer in self._low_precisions(case, residual, question))

    def _shown_beside(self, case: Case, question: Question) -> Iterator[Offer]:
        """The shortcuts that explain what a replay on rounded weights leaves."""
        replay = case.replay
        with suppress(Unjudgeable):
            if (left := judge(replay, question).case) and left.residual is not None:
                for offer in self._shown(left, left.residual, question):
                    allowing = replay.supposing(offer.applied_to(replay.backend.profile))
                    if judge(allowing, question).mismatch is None:
                        yield offer

    def _shown(self, case: Case, residual: Residual, question: Question) -> Iterator[Offer]:
        """The shortcuts whose signature the error has, each tried only where it could apply."""
        nodes = _rounding_nodes(case.replay, case.index)
        is_legible = len(nodes) <= _LARGEST_LEGIBLE_REGION
        is_narrow = case.bound.precision.is_narrow
        shows = {
            "int8-activations": lambda: (
                signs.is_widespread(residual)
                and _quantised_activations_give_it(case, residual, question)
            ),
            "winograd": lambda: is_legible and signs.repeats_in_tiles(residual),
            "strassen": lambda: (
                is_legible
                and not is_narrow
                and (signs.is_a_leak(residual) or signs.is_noise(residual))
            ),
            "fp16-sums": lambda: (
                self._precision(case) == FP16
                and _held_in(residual) == [FP16]
                and signs.is_noise(residual)
            ),
        }
        for name, sign in shows.items():
            if self._could_take(Offer(shortcut=name), nodes) and sign():
                yield Offer(shortcut=name)
        pattern = fused_pattern(case.replay, question)
        nodes = pattern.nodes if pattern else nodes
        offers = [Offer(shortcut=name) for name in APPROXIMATIONS]
        offers = [offer for offer in offers if self._could_take(offer, nodes)]
        if offers and _is_a_curve(case, residual, pattern.source if pattern else None):
            yield from offers

    def _on_rounded_weights(
        self, case: Case, residual: Residual, question: Question
    ) -> Case | None:
        """The replay on weights in fp16 that is nearest to the tensor, if it explains a part."""
        if not _has_product(case.replay, case.index) and not self._products_have_fp16_weights():
            return None  # A scalar that is a little off may look rounded by chance.
        cases = _replayed_on(weights_in_fp16(case.replay, case.index), case, question)
        nearer = (each for each in cases if _is_partly_explained_by(each.expected, residual))
        return min(nearer, key=lambda each: _left_by(each.expected, residual), default=None)

    def _products_have_fp16_weights(self) -> bool:
        wrong = (question for question, is_right in self._survey() if not is_right)
        return not self._is_new(_FP16_WEIGHTS) or any(
            self._is_right(question, *self._found, _FP16_WEIGHTS)
            for question in wrong
            if _has_product(self._replay, question.index)
        )

    def _low_precisions(
        self, case: Case, residual: Residual, question: Question
    ) -> Iterator[Offer]:
        """The lower precisions that the tensor shows and that the rest of the run bears out.

        One operator in fp16 among many in float32 is a fault, so a sample of the other nodes must
        need that precision too.
        """
        shown = _held_in(residual)
        if not shown:  # A product may take narrow operands and give a wide result.
            shown = [each for each in (TF32, BF16) if _rounding_gives(each, case, question)]
            shown += [FP16] * (TF32 in shown)
        names = [name for name, each in NAMED.items() if each in shown or (shown and each is TF32)]
        if not (offers := self._coarser(case, names)):
            return
        surveyed = self._survey()
        coarsest = Offer(BF16.name)
        kinds: dict[bool, tuple[list[Question], list[Question]]] = {True: ([], []), False: ([], [])}
        for question, is_right in surveyed:
            low, exact = kinds[_has_product(self._replay, question.index)]
            if is_right:
                exact.append(question)
            elif self._is_right(question, *self._found, coarsest):
                low.append(question)
        (low_products, exact_products), (low_others, exact_others) = kinds[True], kinds[False]
        low, exact = kinds[bool(low_products or exact_products)]
        if len(low) <= len(exact) and len(low) < _FEWEST_LOW and (low or exact):
            return
        if len(low_others) <= len(exact_others):
            low_others = []
        if _held_in(residual) == [FP16] and Offer(FP16.name) in offers and not exact_others:
            offers = [offer for offer in offers if offer.precision != TF32.name]
            offers.insert(1, Offer(FP16.name, "fp16-sums"))
        for offer in offers:
            asked = low_products + low_others
            right = sum(self._is_right(question, *self._found, offer) for question in asked)
            if 2 * right > len(asked) and (not low_others or offer.precision != TF32.name):
                yield offer

    def _survey(self) -> list[tuple[Question, bool]]:
        """Products and other nodes from all over the run, and whether each is right as it is."""
        profile, replay = self._profile(*self._found), self._replay
        if profile not in self._surveys:
            by_kind: dict[bool, list[Question]] = {True: [], False: []}
            for index, node in enumerate(replay.nodes):
                name = node.outputs[0]
                is_float = name in replay.backend.source and replay.backend.trace.info(name).dtype
                if "float" in (is_float or "") and _rounding_nodes(replay, index, by_name=True):
                    by_kind[_has_product(replay, index)].append(Question(index, name))
            self._surveys[profile] = [
                (question, self._is_right(question, *self._found))
                for questions in by_kind.values()
                for question in questions[:: len(questions) // (_SURVEYED + 1) + 1]
            ]
        return self._surveys[profile]

    def _coarser(self, case: Case, names: Iterable[str]) -> list[Offer]:
        """Of the named precisions, those coarser than the node's that the error is large for."""
        current = self._precision(case)
        residual = case.residual
        error = scan(residual.expected, residual.actual).relative if residual is not None else 0
        coarser = (NAMED[name] for name in names if NAMED[name].eps > current.eps)
        return [Offer(each.name) for each in coarser if error > _FAINTEST * each.eps]

    def _precision(self, case: Case) -> Precision:
        return max(case.bound.precision, self._profile(*self._found).between_nodes)

    def _could_take(self, offer: Offer, nodes: list[Node]) -> bool:
        return self._is_new(offer) and any(map(SHORTCUTS[offer.name].applies_to, nodes))

    def _is_new(self, offer: Offer) -> bool:
        return self._profile(*self._found, offer) != self._profile(*self._found)

    def _profile(self, *offers: Offer) -> Profile:
        profile = self._replay.backend.profile
        for offer in offers:
            profile = offer.applied_to(profile)
        return profile

    def _is_right(self, question: Question, *offers: Offer) -> bool:
        profile = self._profile(*offers)
        if profile not in self._replays:
            self._replays[profile] = self._replay.supposing(profile)
        return is_shown_right(self._replays[profile], question)


def _could_be_a_shortcut(judgement: Judgement) -> bool:
    residual = judgement.residual
    is_real = residual is not None and residual.expected.dtype.kind == "f"
    return is_real and (judgement.local_error or 0) < _LARGEST_ERROR


def _rounding_nodes(replay: Replay, index: int, by_name: bool = False) -> list[Node]:
    """The nodes that round, among this node and its region.

    With `by_name`, it reads no tensor and looks only one node back.
    """
    if by_name:
        missing = (name for name in replay.nodes[index].reads if name not in replay.backend.source)
        steps = [replay.producer[name] for name in missing if name in replay.producer]
    else:
        steps = replay.region(index)
    return [node for step in (*steps, index) if must_round(node := replay.nodes[step])]


def _has_product(replay: Replay, index: int) -> bool:
    return any(rule_for(node).is_product for node in _rounding_nodes(replay, index, by_name=True))


def _is_a_curve(case: Case, residual: Residual, source: str | None) -> bool:
    """Whether the error is that of an approximated function."""
    if signs.is_a_factor(residual):
        return False
    ops = {node.op for node in _rounding_nodes(case.replay, case.index)}
    if case.run.node.op in ("Softmax", "LogSoftmax") or ops >= {"Exp", "ReduceSum", "Div"}:
        # Each row has a curve of its own.
        return signs.is_widespread(residual)
    values = [*case.run.inputs[:1], case.expected]
    if source:
        values.append(case.replay.backend.found_or_given(source).value)
    return any(is_floats(value) and signs.follows(value, residual) for value in values)


def _left_by(variant: Value, residual: Residual) -> float:
    """The share of the error that is left against another right result."""
    if not isinstance(variant, np.ndarray) or variant.shape != residual.actual.shape:
        return math.inf
    left, error = (scan(computable(side), residual.actual) for side in (variant, residual.expected))
    return math.sqrt(left.error_square / error.error_square) if error.error_square else math.inf


def _is_explained_by(variant: Value, residual: Residual) -> bool:
    return _left_by(variant, residual) < _LEFT_BY_A_REPLAY


def _is_partly_explained_by(variant: Value, residual: Residual) -> bool:
    """A few elements may come nearer by chance."""
    most = _LEFT_BY_A_PART if residual.wrong.size >= signs.FEWEST else _LEFT_BY_A_REPLAY
    return _left_by(variant, residual) < most


def _replayed_on(
    ways: Iterable[Mapping[str, Array]], case: Case, question: Question
) -> Iterator[Case]:
    for way in ways:
        with suppress(OperatorError, Unjudgeable):
            yield Case.of(case.replay.supposing(replaced=way), question)


def _held_in(residual: Residual) -> list[Precision]:
    return [each for each in (BF16, FP16) if signs.is_held_in(residual.actual, each)]


def _rounding_gives(precision: Precision, case: Case, question: Question) -> bool:
    """Whether rounding the tensors that the node and its region read explains part of the error."""
    replay, residual = case.replay, case.residual
    nodes = [replay.nodes[step] for step in (*replay.region(case.index), case.index)]
    made = {name for node in nodes for name in node.outputs}
    known = {
        name: replay.backend.found_or_given(name).value
        for node in nodes
        for name in node.reads
        if name not in made
    }
    tensors = {name: value for name, value in known.items() if is_floats(value) and value.size > 1}

    def rounded(name: str, toward_zero: bool) -> Array:
        return precision.rounded(tensors[name], toward_zero)

    ways = (ChangedOnRead(tensors, partial(rounded, toward_zero=way)) for way in (False, True))
    return residual is not None and any(
        _is_partly_explained_by(each.expected, residual)
        for each in _replayed_on(ways, case, question)
    )


def _quantised_activations_give_it(case: Case, residual: Residual, question: Question) -> bool:
    """Whether int8 activations in the last product of the node or its region explain the error."""
    replay, applies_to = case.replay, SHORTCUTS["int8-activations"].applies_to
    steps = *replay.region(case.index), case.index
    products = [step for step in steps if applies_to(replay.nodes[step])]
    if not products:
        return False
    run = case.run if products[-1] == case.index else replay.supposing().run(products[-1])
    name, x = run.node.inputs[0], run.inputs[0]
    if not is_floats(x) or not x.ndim:
        return False
    lengths = dict.fromkeys(min(length, x.shape[-1]) for length in (32, 64, 128, x.shape[-1]))
    cases = _replayed_on(({name: _in_int8(x, length)} for length in lengths), case, question)
    explains = _is_explained_by if len(products) == 1 else _is_partly_explained_by
    return any(explains(each.expected, residual) for each in cases)


def _in_int8(x: Array, block: int) -> Array:
    """`x` rounded to int8 and back, with a symmetric scale for each block of a row."""
    wide = computable(x)
    largest = block_maxima(np.abs(wide), block)
    steps = np.where(largest > 0, largest / 127, 1)
    return np.asarray(np.rint(wide / steps) * steps, x.dtype)

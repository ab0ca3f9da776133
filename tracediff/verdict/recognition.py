"""Telling a shortcut from a fault: by replay, or by the structure of the error.

A shortcut is recognised where its sign shows and the tensor is right once it is accepted.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from tracediff.core.dtypes import Array, Value, computable, is_floats
from tracediff.core.errors import OperatorError
from tracediff.core.graph import Node
from tracediff.core.precision import BF16, FP16, NAMED, TF32, Precision
from tracediff.core.scan import scan
from tracediff.core.source import Unjudgeable
from tracediff.verdict import signs
from tracediff.verdict.case import Case, Judgement, Question
from tracediff.verdict.fusions import fused_pattern
from tracediff.verdict.judge import judge
from tracediff.verdict.profile import Profile
from tracediff.verdict.replay import Replay
from tracediff.verdict.residual import Residual
from tracediff.verdict.rules import must_round, rule_for
from tracediff.verdict.shortcuts import APPROXIMATIONS, SHORTCUTS
from tracediff.verdict.stored_weights import weights_in_fp16

# No shortcut is further off than this, in relative L2.
_LARGEST_ERROR = 0.1
# In eps. An error below this is too small to be the rounding of that precision.
_FAINTEST = 1 / 10
# A replay that leaves less than this share of the error has found its source.
_LEFT_BY_A_REPLAY = 1 / 4
# A bias may stay wide, and a kernel may round again before its last step.
_LEFT_BY_OPERANDS = 0.8
# Past this many nodes that round, a region has mixed any structure away.
_LARGEST_LEGIBLE_REGION = 8
# How many products, and how many other nodes, are asked whether the whole run is in low precision.
_SURVEYED = 7
# One or two operators in low precision are causes, unless the model has hardly any others.
_FEWEST_LOW = 3


class Offer(NamedTuple):
    """What would have to be accepted."""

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

    def new(self, question: Question, judgement: Judgement) -> Offer | None:
        case = judgement.case
        if case is None or case.residual is None or not _could_be_a_shortcut(judgement):
            return None
        with np.errstate(all="ignore"):
            for offer in self._suspected(case, case.residual, question):
                if self._is_right(question, *self._found, offer):
                    self._found.append(offer)
                    return offer
        return None

    def unproven(self, question: Question, judgement: Judgement) -> Offer | None:
        """A shortcut that would explain a region which is too large to show its sign."""
        case = judgement.case
        if case is None or not _could_be_a_shortcut(judgement):
            return None
        nodes = _rounding_nodes(case.replay, case.index)
        if len(nodes) <= _LARGEST_LEGIBLE_REGION:
            return None
        offers = [Offer(shortcut=name) for name in ("winograd", "fitted-functions")]
        offers = [offer for offer in offers if self._could_take(offer, nodes)]
        offers += self._coarser(case, (FP16.name, BF16.name))
        return next((offer for offer in offers if self._is_right(question, offer)), None)

    def _suspected(self, case: Case, residual: Residual, question: Question) -> Iterator[Offer]:
        nodes = _rounding_nodes(case.replay, case.index)
        is_legible = len(nodes) <= _LARGEST_LEGIBLE_REGION
        is_noise = signs.is_widespread(residual) and not signs.is_a_factor(residual)
        is_wide = not case.bound.precision.is_narrow
        held_in = [each for each in (BF16, FP16) if signs.is_held_in(residual.actual, each)]
        # Each sign is looked for only if the shortcut could be at work here.
        shows = {
            "fp16-weights": lambda: is_noise and _rounded_weights_give_it(case, residual, question),
            "int8-activations": lambda: is_noise and _quantised_activations_give_it(case, residual),
            "winograd": lambda: is_legible and signs.repeats_in_tiles(residual),
            "strassen": lambda: is_legible and is_wide and signs.is_a_leak(residual),
            "fp16-sums": lambda: is_noise and self._precision(case) == FP16 and held_in == [FP16],
        }
        for name, sign in shows.items():
            if self._could_take(Offer(shortcut=name), nodes) and sign():
                yield Offer(shortcut=name)
        pattern = fused_pattern(case.replay, question)
        nodes = pattern.nodes if pattern else nodes
        is_curve = _is_a_curve(case, residual, pattern.source if pattern else None)
        for name in APPROXIMATIONS:
            if is_curve and self._could_take(Offer(shortcut=name), nodes):
                yield Offer(shortcut=name)
        # Only a product takes narrow operands and gives a wide result.
        if held_in or not is_noise:
            is_rounded = is_noise
        elif case.replay.region(case.index):
            is_rounded = is_legible and any(rule_for(node).is_product for node in nodes)
        else:
            is_rounded = _rounded_operands_give_it(case, residual)
        if is_rounded:
            yield from self._low_precisions(case, [each.name for each in held_in])

    def _low_precisions(self, case: Case, held_in: list[str]) -> Iterator[Offer]:
        """Those under which the run's other tensors are right too."""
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
        offers = self._coarser(case, tuple(NAMED))
        if held_in[:1] == [FP16.name] and Offer(FP16.name) in offers and not exact_others:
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

    def _coarser(self, case: Case, names: tuple[str, ...]) -> list[Offer]:
        current = self._precision(case)
        residual = case.residual
        error = scan(residual.expected, residual.actual).relative if residual is not None else 0
        coarser = (NAMED[name] for name in names if NAMED[name].eps > current.eps)
        return [Offer(each.name) for each in coarser if error > _FAINTEST * each.eps]

    def _precision(self, case: Case) -> Precision:
        return max(case.bound.precision, self._profile(*self._found).between_nodes)

    def _could_take(self, offer: Offer, nodes: list[Node]) -> bool:
        is_new = offer.name not in self._profile(*self._found).shortcuts
        return is_new and any(map(SHORTCUTS[offer.name].applies_to, nodes))

    def _profile(self, *offers: Offer) -> Profile:
        profile = self._replay.backend.profile
        for offer in offers:
            profile = offer.applied_to(profile)
        return profile

    def _is_right(self, question: Question, *offers: Offer) -> bool:
        profile = self._profile(*offers)
        if profile not in self._replays:
            self._replays[profile] = self._replay.supposing(profile)
        with suppress(Unjudgeable):
            return judge(self._replays[profile], question).mismatch is None
        return False


def _could_be_a_shortcut(judgement: Judgement) -> bool:
    residual = judgement.residual
    is_real = residual is not None and residual.expected.dtype.kind == "f"
    return is_real and (judgement.local_error or 0) < _LARGEST_ERROR


def _rounding_nodes(replay: Replay, index: int, by_name: bool = False) -> list[Node]:
    """Of the node and its region. `by_name` reads no tensor, and looks only one node back."""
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
    if case.run.node.op in ("Softmax", "LogSoftmax"):  # Each row has a curve of its own.
        return signs.is_widespread(residual)
    values = [*case.run.inputs[:1], case.expected]
    if source and (known := case.replay.backend.find(source) or case.replay.backend.given(source)):
        values.append(known.value)
    return any(is_floats(value) and signs.follows(value, residual) for value in values)


def _is_explained_by(variant: Value, residual: Residual, share: float = _LEFT_BY_A_REPLAY) -> bool:
    if not isinstance(variant, np.ndarray) or variant.shape != residual.actual.shape:
        return False
    left, error = (scan(computable(side), residual.actual) for side in (variant, residual.expected))
    return left.error_square < share**2 * error.error_square


def _rounded_weights_give_it(case: Case, residual: Residual, question: Question) -> bool:
    # A scalar that is a little off may look rounded by chance.
    if not any(rule_for(node).is_product for node in _rounding_nodes(case.replay, case.index)):
        return False
    with suppress(OperatorError, Unjudgeable):
        return any(
            _is_explained_by(
                Case.of(case.replay.supposing(replaced=way), question).expected, residual
            )
            for way in weights_in_fp16(case.replay, case.index)
        )
    return False


def _rounded_operands_give_it(case: Case, residual: Residual) -> bool:
    operation = case.bound.operation
    return any(
        _is_explained_by(operation.rerun(operation.changed(narrowed)), residual, _LEFT_BY_OPERANDS)
        for precision in (TF32, BF16)
        for narrowed in (partial(_shortened, precision, way) for way in (np.rint, np.trunc))
    )


def _shortened(precision: Precision, way: Callable[[Array], Array], values: Array) -> Array:
    fractions, exponents = np.frexp(values)
    return np.asarray(
        np.ldexp(way(fractions * (2 / precision.eps)) * (precision.eps / 2), exponents)
    )


def _quantised_activations_give_it(case: Case, residual: Residual) -> bool:
    x, *others = case.run.inputs
    if (
        not SHORTCUTS["int8-activations"].applies_to(case.run.node)
        or not is_floats(x)
        or not x.ndim
    ):
        return False
    lengths = dict.fromkeys(min(length, x.shape[-1]) for length in (32, 64, 128, x.shape[-1]))
    rerun = case.bound.operation.rerun
    return any(_is_explained_by(rerun([_in_int8(x, n), *others]), residual) for n in lengths)


def _in_int8(x: Array, block: int) -> Array:
    """With a symmetric scale for each block of a row."""
    wide, length = computable(x), x.shape[-1]
    largest = np.maximum.reduceat(np.abs(wide), np.arange(0, length, block), axis=-1)
    steps = np.repeat(np.where(largest > 0, largest / 127, 1), block, -1)[..., :length]
    return np.asarray(np.rint(wide / steps) * steps, x.dtype)

"""Whether one tensor is right, given the backend's own inputs."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from tracediff.core.dtypes import Array, Value, computable
from tracediff.core.errors import OperatorError
from tracediff.core.forms import as_array, form_difference
from tracediff.core.masks import is_deep_mask, is_mask, masks_agree
from tracediff.core.report import Mismatch
from tracediff.core.scan import scan, typical_size
from tracediff.core.source import Unjudgeable
from tracediff.verdict.allowance import Allowance, Block, finite_or_zero
from tracediff.verdict.case import Case, Judgement, Question
from tracediff.verdict.randomness import IsRandom, nearest_possible
from tracediff.verdict.replay import Replay
from tracediff.verdict.residual import Residual
from tracediff.verdict.right_answers import RIGHT_ANSWERS, Answer, open_to_the_backend, other_inputs
from tracediff.verdict.rules import ARITHMETIC, rule_for
from tracediff.verdict.spread import refuse_a_fragile_shape, spreads, steps_behind
from tracediff.verdict.ties import is_a_choice
from tracediff.verdict.tolerance import Tolerance

# A relative L2 error, in eps. One rounding gives 0.21, so a narrow tensor below this needs no test
# of its bias or its root mean square.
_ONE_ROUNDING = 0.3
# When to stop replaying with noise. More replays widen the allowance only a little, so give up if
# the error is still 20 times the allowance after the first pair, or twice it after the third.
_HOPELESS_AT_ONCE = 20
_HOPELESS = 2
_FEWEST_PAIRS = 3
# Rounding carries few elements across a step, such as that of Floor. Wrong elements are systematic
# once they are this share of the tensor, and at least this many.
_MOST_FLIPPED = 1 / 5
_FEWEST_FOR_A_RULE = 8
# A tensor cannot be judged if rounding alone moves it by more than this share of its typical size.
_SWAMPED = 1 / 3
# The share of the elements that must move so far. It is more than usually lie near a pole, and less
# than the loud part of a speech signal.
_LOUD = 0.1


def judge(replay: Replay, question: Question, tolerance: Tolerance | None = None) -> Judgement:
    """Replay the node on the backend's own inputs, and hold the backend's tensor against that.

    The tensor is right if it is within the allowance of the replay, or of one of `RIGHT_ANSWERS`.
    If it is not, the mismatch is always that against the plain replay. Raises Unjudgeable if the
    tensor can be shown neither right nor wrong.
    """
    with np.errstate(all="ignore"):
        try:
            case = Case.of(replay, question)
            first = _against(Answer(case, case.expected), question, tolerance)
        except (OperatorError, Unjudgeable) as error:
            if second := _first_right(other_inputs(replay, question), question, tolerance):
                return second
            raise Unjudgeable(str(error)) from error
        if first.mismatch is None:
            return first
        if case.run.is_random:
            return _judge_random(case, question)
        wrong = first.case or case
        answers = (answer for kind in RIGHT_ANSWERS.values() for answer in kind(wrong, question))
        if right := _first_right(answers, question, tolerance):
            return right
        if first.mismatch.form and not is_a_choice(case) and _has_jumps(case, case.index):
            refuse_a_fragile_shape(case)
        return first


def is_shown_right(replay: Replay, question: Question) -> bool:
    """Whether `judge` finds the tensor right. One that cannot be judged is not."""
    with suppress(Unjudgeable):
        return judge(replay, question).mismatch is None
    return False


def _first_right(
    answers: Iterable[Answer], question: Question, tolerance: Tolerance | None
) -> Judgement | None:
    for answer in answers:
        with suppress(OperatorError, Unjudgeable):
            if (judgement := _against(answer, question, tolerance)).mismatch is None:
                return replace(judgement, note=answer.note)
    return None


def _judge_random(case: Case, question: Question) -> Judgement:
    """Any values will do that the operator could have drawn."""
    possible = nearest_possible(case)
    if possible is None:
        raise Unjudgeable(f"{case.run.node.op} has a random operator inside. Dump its result")
    judgement = _against(Answer(case, possible), question, None)
    if judgement.mismatch is None:
        raise IsRandom(f"{case.run.node.op} is random; its shape, type and range are right")
    return judgement


def _against(answer: Answer, question: Question, tolerance: Tolerance | None) -> Judgement:
    """Hold the backend's tensor against one right answer.

    The cheap parts of the allowance are tried first. Each later part only adds to it, so a tensor
    that passes early would also pass with all of them.
    """
    case = answer.case
    bound, expected, actual = case.bound, as_array(answer.right), as_array(case.actual)
    if form := form_difference(answer.right, case.actual):
        return Judgement(mismatch=Mismatch(expected.size, expected.size, form=form), case=case)
    if bound.narrowed:
        actual = _with_masks_as_expected(actual, expected, case.replay.backend.trace[case.name])
    # Exactly rounded operators usually agree bit for bit, which is quicker to see.
    if bound.rule.limit <= ARITHMETIC.limit and np.array_equal(expected, actual):
        return Judgement(0.0)
    found = scan(expected, actual)
    is_faint = (
        not bound.precision.is_narrow or found.relative <= _ONE_ROUNDING * bound.precision.eps
    )
    is_close = found.identical or (not tolerance and found.peak <= bound.least_peak and is_faint)
    if is_close and (bound.precision.is_narrow or not found.stand_ins):
        return Judgement(found.relative)
    if answer.right is not case.expected:
        outputs = [*case.run.outputs]
        outputs[case.output] = answer.right
        bound = case.replay.bound(replace(case.run, outputs=outputs), case.output, bound.precision)
    stored = case.replay.backend.source.resolution(case.name)

    def allowance(block: Block, thorough: bool = True) -> Allowance:
        rounding = tolerance.allowance(expected, block) if tolerance else None
        return rounding or bound.allowance(block, thorough).plus(
            Allowance.of_resolution(stored, expected, block)
        )

    # Rows are not tested after a node that jumps: one flipped value moves a whole row of the next
    # product, as far as its allowance goes.
    tests_slices = bound.precision.is_narrow and not _has_jumps(case)
    quick = partial(allowance, thorough=False)
    if not Residual(expected, actual, quick, tests_slices=tests_slices):
        return Judgement(found.relative)
    exempt = open_to_the_backend(case, question, expected, actual)
    residual = Residual(expected, actual, allowance, exempt, tests_slices)
    is_perturbed = not (tolerance or case.run.is_random or is_a_choice(case))
    if residual and is_perturbed and as_array(case.expected).shape == expected.shape:
        residual = with_spread(residual, case, found.relative)
    if not residual:
        return Judgement(found.relative)
    return Judgement(
        found.relative, residual.mismatch(), residual, replace(case, residual=residual)
    )


def with_spread(residual: Residual, case: Case, relative_error: float) -> Residual:
    """Allow what the rounding of its inputs can do to the node.

    Raises Unjudgeable where that is so much that a fault could not be told from it.
    """
    has_jumps = _has_jumps(case)
    is_large = residual.is_float and case.bound.most_believed < relative_error < np.inf
    is_lone_step = case.bound.rule.jumps and not case.replay.region(case.index)
    if is_lone_step and not case.bound.narrowed and _flips_many(residual):
        return residual
    widened = residual
    for pair, spread in enumerate(spreads(case), 1):
        widened = residual.widened(spread)
        if is_large and not is_lone_step and (not widened or _is_swamped(residual, spread)):
            raise Unjudgeable(
                "rounding alone could change it as much as a fault would. Dump more tensors"
            )
        if has_jumps or case.bound.rule.quantises:
            # A later replay may still flip an element that none has moved, so count them instead.
            is_hopeless = pair >= _FEWEST_PAIRS and _flips_many(widened)
        else:
            is_hopeless = widened.excess > (
                _HOPELESS if pair >= _FEWEST_PAIRS else _HOPELESS_AT_ONCE
            )
        if not widened or is_hopeless:
            break
    return widened


def _has_jumps(case: Case, *also: int) -> bool:
    steps = *steps_behind(case), *also
    return any(rule_for(case.replay.nodes[step]).jumps for step in steps)


def _flips_many(residual: Residual) -> bool:
    count = np.count_nonzero(residual.wrong)
    return bool(count >= max(_FEWEST_FOR_A_RULE, _MOST_FLIPPED * residual.wrong.size))


def _is_swamped(residual: Residual, spread: Allowance) -> bool:
    moved = np.where(is_mask(finite_or_zero(residual.expected)), 0, spread.deviation)
    return bool(np.quantile(moved, 1 - _LOUD) > _SWAMPED * typical_size(residual.expected))


def _with_masks_as_expected(actual: Array, expected: Array, recorded: Value) -> Array:
    """`actual`, with the expected value wherever it rightly stands in for a mask.

    A mask such as -3.4e38 does not fit in fp16, so a backend may hold -65504 or -inf instead.
    """
    recorded = computable(as_array(recorded))
    if recorded.shape != actual.shape or not is_deep_mask(recorded).any():
        return actual
    # The recorded mask has been put in the place of one that overflowed.
    masks = masks_agree(recorded, np.where(actual == recorded, -np.inf, actual))
    return np.where(masks, expected, actual)

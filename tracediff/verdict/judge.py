"""Whether one tensor is right, given the backend's own inputs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tracediff.core.dtypes import Array, Value, computable, is_floats
from tracediff.core.errors import OperatorError
from tracediff.core.forms import as_array, form_difference
from tracediff.core.masks import masks_agree
from tracediff.core.precision import EXACT, precision_of
from tracediff.core.report import Mismatch
from tracediff.core.scan import scan
from tracediff.core.source import Unjudgeable
from tracediff.reference.readings import other_readings
from tracediff.verdict.bounds import Bound
from tracediff.verdict.case import Case
from tracediff.verdict.fusions import fusible_inputs
from tracediff.verdict.judgement import Judgement, Question
from tracediff.verdict.plain_loops import plain_loop_allowance
from tracediff.verdict.replay import NodeRun, Replay
from tracediff.verdict.residual import Residual
from tracediff.verdict.rules import ARITHMETIC, READ_NO_VALUES
from tracediff.verdict.tolerance import Tolerance

# Rounding only the operands and the result uses a twentieth of the bound, on average.
_SIGN_OF_FP16_SUMS = 0.1
_MOST_FUSION_ERROR = 0.05


class Judge:
    """Tries the cheap allowances first, and stops as soon as they explain every element."""

    def __init__(self, replay: Replay, tolerance: Tolerance | None) -> None:
        self.replay = replay
        self.tolerance = tolerance
        self._last: tuple[int, NodeRun] | None = None

    def judge(self, question: Question) -> Judgement:
        """Raises Unjudgeable if the tensor is neither right nor wrong."""
        try:
            first = self._attempt(question)
        except Unjudgeable:
            if second := self._second_opinion(question, may_be_fused=False):
                return second
            raise
        if first.mismatch is None:
            return first
        is_gross = first.residual is None or (
            first.residual.is_float and (first.local_error or 0) > _MOST_FUSION_ERROR
        )
        return self._second_opinion(question, may_be_fused=not is_gross) or first

    def _second_opinion(self, question: Question, may_be_fused: bool) -> Judgement | None:
        """The backend's node may not have read the tensors that were dumped as its inputs.

        A cause may be wrong in the dump alone, and a fused kernel computes its inputs again.
        """
        nodes = self.replay.nodes
        steps = [*self.replay.region(question.index), question.index] if question.causes else []
        wrong = {name for step in steps for name in nodes[step].reads if name in question.causes}
        choices = [wrong, *({name} for name in sorted(wrong) if len(wrong) > 1)]
        if may_be_fused and not self.tolerance:
            choices.append(fusible_inputs(self.replay, question))
        for distrusted in filter(None, choices):
            with suppress(Unjudgeable):
                judgement = self._attempt(replace(question, distrusted=distrusted, poisoned=False))
                if judgement.mismatch is None:
                    return judgement
        return None

    def _attempt(self, question: Question) -> Judgement:
        try:
            with np.errstate(all="ignore"):
                return self._judge(question, self._run(question))
        except OperatorError as error:
            raise Unjudgeable(str(error)) from error

    def _run(self, question: Question) -> NodeRun:
        if question.distrusted:
            return self.replay.run(question.index, distrusted=question.distrusted)
        if self._last is None or self._last[0] != question.index:
            self._last = None
            self._last = question.index, self.replay.run(question.index)
        return self._last[1]

    def _judge(self, question: Question, run: NodeRun) -> Judgement:
        judgement = self._against(run, run, question)
        if judgement.mismatch:
            opset = self.replay.reference.opset(run.node)
            for sentence, outputs in other_readings(run.node, run.inputs, opset):
                other = self._against(replace(run, outputs=outputs), run, question)
                if other.mismatch is None:
                    return replace(other, note=sentence)
        return judgement

    def _against(self, reading: NodeRun, run: NodeRun, question: Question) -> Judgement:
        """Judge by one reading of the spec. `run` has ours, which the noisy worlds follow."""
        shown, output = question.shown, run.node.outputs.index(question.name)
        bound = self.replay.bound(reading, output, shown.precision)
        expected, actual = as_array(reading.outputs[output]), as_array(shown.value)
        if form := form_difference(reading.outputs[output], shown.value):
            case = Case(self.replay, question.index, output, run, shown.value, bound, None)
            return Judgement(mismatch=Mismatch(expected.size, expected.size, form=form), case=case)
        if run.node.op == "TopK" and not run.node.attributes.get("sorted", 1):  # Any order will do.
            axis = run.node.attributes.get("axis", -1)
            expected, actual = np.sort(expected, axis), np.sort(actual, axis)
        if bound.narrowed:
            recorded = as_array(self.replay.backend.trace[question.name])
            actual = _with_masks_as_expected(actual, expected, recorded)
        # Exactly rounded operators usually agree bit for bit, which is quicker to see.
        if bound.rule.limit <= ARITHMETIC.limit and np.array_equal(expected, actual):
            return Judgement(0.0)
        found = scan(expected, actual)
        if found.identical or (not self.tolerance and found.peak <= bound.least_peak):
            return Judgement(found.relative)
        residual = Residual(expected, actual)
        if question.poisoned and run.node.op not in READ_NO_VALUES:
            _excuse_spreading(residual)
        if self.tolerance:
            residual.allow_tolerance(self.tolerance)
        else:
            self._allow_rounding(residual, bound, question.name)
            exact = as_array(run.outputs[output])
            if residual and exact.shape == expected.shape:
                allow_noise(residual, exact, self.replay, question, output)
            if residual:
                _accept_flushed_inputs(residual, bound)
        if not residual:
            return Judgement(found.relative)
        case = Case(self.replay, question.index, output, run, shown.value, bound, residual)
        return Judgement(found.relative, residual.mismatch(), residual, case)

    def _allow_rounding(self, residual: Residual, bound: Bound, name: str) -> None:
        residual.allow(bound.allowed())
        residual.allow_resolution(self.replay.backend.source.resolution(name))
        if residual:
            residual.allow(plain_loop_allowance(bound))
        if residual and (accumulator := bound.accumulator_allowance()) is not None:
            # Only for a tensor that shows such sums all over: a lone wrong element does not.
            used = np.minimum(residual.error / residual.allowed, 1)
            if np.nanmean(used) > _SIGN_OF_FP16_SUMS:
                residual.allow(accumulator)


def allow_noise(
    residual: Residual, exact: Array, replay: Replay, question: Question, output: int
) -> None:
    """Allow for the rounding of undumped or coarsely dumped inputs, if there is any."""
    precision = question.shown.precision if question.shown.narrowed else EXACT

    def worlds() -> Iterator[Array | None]:
        for pair in itertools.count(1):
            for world in (pair, -pair):
                try:
                    run = replay.run(question.index, world, precision, question.distrusted)
                except OperatorError:  # The noise changed a size or an index.
                    yield None
                    continue
                if not run.noisy:
                    return
                yield as_array(run.outputs[output])

    residual.allow_spread(exact, worlds())


def _with_masks_as_expected(actual: Array, expected: Array, recorded: Array) -> Array:
    """A mask is beyond a narrow type's range, so any of its stand-ins will do."""
    if recorded.shape != actual.shape:
        return actual
    # The walk has put the recorded mask in the place of one that overflowed.
    masks = masks_agree(recorded, np.where(actual == recorded, -np.inf, actual))
    return np.where(masks, expected, actual) if masks.any() else actual


def _excuse_spreading(residual: Residual) -> None:
    """No standard says how a NaN spreads. What is finite on both sides is still checked."""
    if residual.is_float:
        residual.excuse(~(np.isfinite(residual.expected) & np.isfinite(residual.actual)))
    else:
        residual.excuse(True)


def _accept_flushed_inputs(residual: Residual, bound: Bound) -> None:
    inputs = bound.operation.inputs
    flushed = [_flushed(value, bound) for value in inputs]
    if any(new is not old for new, old in zip(flushed, inputs, strict=True)):
        residual.accept(bound.operation.rerun(flushed))


def _flushed(value: Value, bound: Bound) -> Value:
    if not is_floats(value):
        return value
    size = np.abs(computable(value))
    denormal = (size < max(precision_of(value.dtype).tiny, bound.precision.tiny)) & (size > 0)
    return np.where(denormal, np.zeros((), value.dtype), value) if denormal.any() else value

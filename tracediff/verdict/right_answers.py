"""Results other than the replay's that are right too. Each is held to the same bound."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tracediff.core.dtypes import Array, Value, computable, is_floats
from tracediff.core.errors import OperatorError
from tracediff.core.forms import as_array, form_difference
from tracediff.core.precision import precision_of
from tracediff.core.scan import scan
from tracediff.core.source import Unjudgeable
from tracediff.reference.open_values import open_elements
from tracediff.verdict.allowance import Block, finite_or_zero, part_of
from tracediff.verdict.case import Case, Question
from tracediff.verdict.fusions import fusible_inputs, wrong_products
from tracediff.verdict.replay import Replay
from tracediff.verdict.residual import distance, row_blocks
from tracediff.verdict.rules import READ_NO_VALUES
from tracediff.verdict.shortcuts import APPROXIMATIONS
from tracediff.verdict.stored_weights import weights_in_fp16
from tracediff.verdict.ties import is_a_choice, is_a_fair_choice

# Flushing denormals is right for a narrow tensor only if its largest value is at least this many
# times the smallest normal number. Otherwise flushing would wipe out most of the tensor.
_LEAST_ABOVE_DENORMALS = 16


class Answer(NamedTuple):
    case: Case
    right: Value
    # For the report, if the backend gave this answer.
    note: str | None = None


def _second_readings(case: Case, question: Question) -> Iterator[Answer]:
    from tracediff.reference.readings import other_readings  # It imports onnx.

    run = case.run
    for sentence, outputs in other_readings(run.node, run.inputs, case.bound.operation.opset):
        yield Answer(case, outputs[case.output], sentence)


def _flushed_inputs(case: Case, question: Question) -> Iterator[Answer]:
    inputs = case.run.inputs
    flushed = [_flushed(value, case) for value in inputs]
    if case.residual is None or all(new is old for new, old in zip(flushed, inputs, strict=True)):
        return
    residual = case.residual
    with suppress(OperatorError):
        other = case.bound.operation.rerun(flushed)
        if other.shape == residual.expected.shape and isinstance(case.expected, np.ndarray):
            # A vector unit may flush where its scalar tail does not.
            is_nearer = distance(other, residual.actual) < residual.error
            mixed = np.where(is_nearer, other, residual.expected)
            note = "The backend flushes denormal inputs to zero."
            yield Answer(case, mixed.astype(case.expected.dtype), note)


def _flushed(value: Value, case: Case) -> Value:
    if not is_floats(value):
        return value
    tiny = max(precision_of(value.dtype).tiny, case.bound.precision.tiny)

    def denormals(block: Block) -> Array:
        size = np.abs(computable(part_of(value, block)))
        return np.asarray((size < tiny) & (size > 0))

    if not any(denormals(block).any() for block in row_blocks(value.shape)):
        return value
    if _is_lost_by_flushing(float(np.abs(computable(value)).max()), tiny):
        return value
    return np.where(denormals(()), np.zeros((), value.dtype), value)


def _is_lost_by_flushing(largest: float, tiny: float) -> bool:
    return (
        tiny > precision_of(np.dtype(np.float32)).tiny and largest < _LEAST_ABOVE_DENORMALS * tiny
    )


def _narrowed_inputs(case: Case, question: Question) -> Iterator[Answer]:
    """The node on inputs rounded to the narrow type.

    Perturbed replays cover this rounding too, but not next to a pole, such as that of Tan.
    """
    operation = case.bound.operation
    is_tensor = case.residual is not None and isinstance(case.expected, np.ndarray)
    if is_tensor and case.bound.narrowed and case.bound.has_inner_steps:
        settings = case.bound.rule.first_setting
        inputs = operation.changed(case.bound.precision.rounded)[:settings]
        with suppress(OperatorError):
            other = operation.rerun([*inputs, *operation.inputs[len(inputs) :]])
            if other.shape == case.expected.shape:
                yield Answer(case, other.astype(case.expected.dtype))


def _any_order(case: Case, question: Question) -> Iterator[Answer]:
    """An unsorted TopK's right values, put in the order that the backend chose."""
    node = case.run.node
    is_unsorted = node.op == "TopK" and not node.attributes.get("sorted", 1)
    if is_unsorted and not form_difference(case.expected, case.actual):
        axis = node.attributes.get("axis", -1)
        places = computable(case.actual).argsort(axis).argsort(axis)
        ordered = np.sort(computable(case.expected), axis).astype(case.expected.dtype)
        yield Answer(case, np.take_along_axis(ordered, places, axis))


def _near_ties(case: Case, question: Question) -> Iterator[Answer]:
    if is_a_choice(case) and is_a_fair_choice(case):
        yield Answer(case, case.actual)


def _other_divisions(case: Case, question: Question) -> Iterator[Answer]:
    """A quantiser may multiply by the reciprocal, or divide in float64. Many ties then move."""
    if case.run.node.op != "QuantizeLinear" or case.expected.dtype.kind not in "iu":
        return
    x, scale, *rest = case.run.inputs
    if scale.size == 1:
        x, one = computable(x), np.ones(scale.shape, np.float32)
        for quotient in x * (one / computable(scale)), np.rint(x.astype(np.float64) / scale):
            inputs = [np.asarray(quotient, np.float32), one, *rest]
            yield Answer(case, case.bound.operation.rerun(inputs))


def _fp16_weights(case: Case, question: Question) -> Iterator[Answer]:
    if "fp16-weights" in case.replay.backend.profile.shortcuts:
        ways = weights_in_fp16(case.replay, case.index)
        yield from _replayed((case.replay.supposing(replaced=way) for way in ways), question)


def other_inputs(replay: Replay, question: Question) -> Iterator[Answer]:
    """The node on recomputed inputs, in the place of those that were found wrong.

    A tensor may be wrong in the dump alone, so that its readers got the right one.
    """
    steps = [*replay.region(question.index), question.index] if question.wrong else []
    wrong = {name for step in steps for name in replay.nodes[step].reads if name in question.wrong}
    choices = [wrong, *({name} for name in sorted(wrong) if len(wrong) > 1)]
    return _replayed((replay.supposing(hidden=names) for names in choices if names), question)


def _fusions(case: Case, question: Question) -> Iterator[Answer]:
    """A fused kernel computes its inputs again from earlier ones."""
    if case.residual is None:
        return
    most = case.bound.most_believed  # A fusion changes only the rounding.
    if case.residual.is_float and scan(case.residual.expected, case.residual.actual).peak > most:
        return
    if names := fusible_inputs(case.replay, question):
        # A product that was dumped has shown its shortcuts. They excuse nothing after it.
        profile = case.replay.backend.profile
        plain = profile._replace(shortcuts=profile.shortcuts & set(APPROXIMATIONS))
        is_region = bool(case.replay.region(case.index))
        fused = case.replay.supposing(profile if is_region else plain, hidden=names)
        yield from _replayed([fused], question)


def _fusions_with_a_cause(case: Case, question: Question) -> Iterator[Answer]:
    """A faulty product cannot be replayed, but folding a scale into it moves only its rounding."""
    if case.residual is None or not case.residual.is_float:
        return
    for position, asked in wrong_products(case.replay, question):
        with suppress(OperatorError, Unjudgeable):
            product, inputs = Case.of(case.replay, asked), [*case.run.inputs]
            value = inputs[position]
            if as_array(product.expected).shape != value.shape:
                continue
            rounding, ends = finite_or_zero(np.asarray(product.bound.likely_error())), []
            for sign in -1, 1:
                moved = computable(value) + sign * rounding
                inputs[position] = moved.astype(value.dtype)
                ends.append(case.bound.operation.rerun(inputs))
            nearest = np.clip(case.residual.actual, np.minimum(*ends), np.maximum(*ends))
            yield Answer(case, nearest.astype(case.expected.dtype))


def _replayed(replays: Iterable[Replay], question: Question) -> Iterator[Answer]:
    for replay in replays:
        try:
            case = Case.of(replay, question)
        except (OperatorError, Unjudgeable):
            continue
        yield Answer(case, case.expected)


RIGHT_ANSWERS: dict[str, Callable[[Case, Question], Iterator[Answer]]] = {
    "a second reading of the specification": _second_readings,
    "denormal inputs flushed to zero": _flushed_inputs,
    "inputs rounded to the run's narrow type": _narrowed_inputs,
    "an unsorted result in another order": _any_order,
    "the other side of a near tie": _near_ties,
    "a quantiser's other way to divide": _other_divisions,
    "weights in fp16, where that is accepted": _fp16_weights,
    "inputs that are wrong only in the dump": lambda case, asked: other_inputs(case.replay, asked),
    "a fusion with the nodes before": _fusions,
    "a fusion with a faulty product": _fusions_with_a_cause,
}


def open_to_the_backend(
    case: Case, question: Question, expected: Array, actual: Array
) -> Callable[[Block], Array | bool]:
    """The elements for which the backend's value is right whatever the replay gives."""
    run, bound = case.run, case.bound
    unspecified = open_elements(run.node, run.inputs, bound.operation.opset)[case.output]
    is_float = bound.precision.eps > 0
    is_poisoned = question.poisoned and run.node.op not in READ_NO_VALUES
    tiny = bound.precision.tiny
    may_flush = is_float and not _is_lost_by_flushing(bound.operation.largest, tiny)

    def exempt(block: Block) -> Array | bool:
        right, got = computable(part_of(expected, block)), computable(part_of(actual, block))
        elements: Array | bool = False
        if unspecified is not None and unspecified.shape == expected.shape:
            elements = part_of(unspecified, block)
        if may_flush:
            elements = elements | ((got == 0) & (np.abs(right) < tiny))
        if is_poisoned:  # No standard says how a NaN spreads.
            elements = elements | ~(np.isfinite(right) & np.isfinite(got)) if is_float else True
        return elements

    return exempt

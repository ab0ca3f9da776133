"""Hypotheses: a narrower float type's rounding, or its range."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from tracediff.core.dtypes import Array, Value, computable, dtype_named, format_shape, is_float
from tracediff.core.precision import FP16, Precision, precision_of
from tracediff.explain.hypothesis import Hypothesis
from tracediff.explain.normalisations import rows_in_order
from tracediff.explain.suspect import Suspect
from tracediff.explain.target import Target
from tracediff.verdict.rules import rule_for

# In relative L2. No lower precision explains a larger error.
_LARGEST_ERROR = 0.1
_MOST_DROPPED_BITS = 20
Rounding = Callable[[Array], Array]


def _through(dtype: Any, values: Array) -> Array:
    return values.astype(dtype).astype(values.dtype)


def _with_fewer_bits(dropped_bits: int, rounds: bool, values: Array) -> Array:
    """float32 values without their last bits. A tie rounds away from zero, as in TF32 hardware."""
    bits = values.astype(np.float32).view(np.uint32)
    bits += np.uint32(rounds << (dropped_bits - 1))
    bits &= ~np.uint32((1 << dropped_bits) - 1)
    return bits.view(np.float32).astype(values.dtype, copy=False)


_STORED: dict[str, Rounding] = {
    "rounded to fp16": partial(_through, np.float16),
    "rounded to bf16": partial(_through, dtype_named("bfloat16")),
    "truncated to bf16": partial(_with_fewer_bits, 16, False),
    "rounded to float32": partial(_through, np.float32),
}
_TF32: dict[str, Rounding] = {
    "rounded to TF32": partial(_with_fewer_bits, 13, True),
    "truncated to TF32": partial(_with_fewer_bits, 13, False),
}


def lower_precision(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    if target.actual.dtype.kind == "f" and target.relative_error < _LARGEST_ERROR:
        for hypothesis in (*_narrow_types(suspect, target), *_fewer_bits(suspect, target)):
            yield hypothesis._replace(is_rounding=True)


def _narrow_types(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    floats = {at: value for at, value in suspect.operands.items() if is_float(value.dtype)}
    weights = {at: value for at, value in floats.items() if suspect.is_weight(at)}
    probed = target.probed
    roundings = _STORED | (_TF32 if rule_for(suspect.node).is_product else {})
    if target.actual.dtype != np.float64:
        del roundings["rounded to float32"]
    for how, rounding in roundings.items():
        on_operands = partial(_on_rounded, suspect, floats, rounding)
        if _is_held(rounding, probed):
            if _is_held(rounding, target.expected.flat[target.probes]) and len(floats) == 1:
                continue  # The node itself gives that type.
            stored = partial(_rounded_result, target, rounding)
            text = f"lower precision: the result is {how}"
            yield Hypothesis(text, partial(stored, target.expected.view), "result")
            text = f"lower precision: the operands and the result are {how}"
            yield Hypothesis(text, partial(stored, on_operands), "result")
            continue
        yield Hypothesis(f"lower precision: the operands are {how}", on_operands, how)
        is_stored = how.startswith("rounded to") and how in _STORED
        if is_stored and 0 < len(weights) < len(floats) and _show_rounding(weights, rounding):
            on_weights = partial(_on_rounded, suspect, weights, rounding)
            yield Hypothesis(f"lower precision: the weights are {how}", on_weights, how)


def fits_in(dtype: Any, values: Array) -> bool:
    """Whether a narrower type holds every one of the values."""
    return np.array_equal(_through(dtype, values), values)


def _is_held(rounding: Rounding, values: Array) -> bool:
    return np.array_equal(rounding(values), values, equal_nan=True)


def _show_rounding(weights: dict[int, Array], rounding: Rounding) -> bool:
    """Whether rounded weights look rounded.

    A constant of 1.00009 that acts as 1 was more likely taken for 1 than rounded to fp16.
    """
    rounded = [rounding(value) for value in weights.values()]
    return any(value.size > 1 or float(f"{value.item():.3g}") != value.item() for value in rounded)


def _fewer_bits(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    """The backend's values may all end in zeros, as those of a table or an estimate do."""
    if target.actual.dtype != np.float32 or not suspect.is_last:
        return
    dropped, never_used = (
        _trailing_zeros(side.flat[target.probes]) for side in (target.actual, target.expected)
    )
    if never_used < dropped < _MOST_DROPPED_BITS:
        for how, rounds in ("rounded", True), ("truncated", False):
            text = f"lower precision: the result is {how} to {24 - dropped} bits"
            rounding = partial(_with_fewer_bits, dropped, rounds)
            yield Hypothesis(
                text, partial(_rounded_result, target, rounding, target.expected.view), "result"
            )


def _trailing_zeros(values: Array) -> int:
    used = int(np.bitwise_or.reduce(values.astype(np.float32).view(np.uint32)))
    return max((used & -used).bit_length() - 1, 0)


def long_sums(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    x, op = suspect.operands.get(0), suspect.node.op
    if x is None or op not in ("ReduceSum", "ReduceMean", "GlobalAveragePool"):
        return
    if not is_float(x.dtype) or not suspect.axes:
        return
    count = x.size // suspect.outputs[0].size
    rows = np.moveaxis(x, suspect.axes, range(-len(suspect.axes), 0)).reshape(-1, count)
    for name, dtype in (
        ("float32", np.float32),
        ("fp16", np.float16),
        ("bf16", dtype_named("bfloat16")),
    ):
        sums = computable(rows_in_order(rows.astype(dtype))) / (1 if op == "ReduceSum" else count)
        text = f"lower precision: its {count:,} terms are accumulated one by one in {name}"
        yield Hypothesis(text, suspect.with_output(sums.view), "sums", is_rounding=True)


def _on_rounded(suspect: Suspect, operands: dict[int, Array], rounding: Rounding) -> Value:
    return suspect.variant({at: rounding(value) for at, value in operands.items()})()


def _rounded_result(target: Target, rounding: Rounding, result: Callable[[], Value]) -> Value:
    """The result, rounded. Near a tie it takes the side that the backend took."""
    exact, actual = target.own(result()), target.actual
    if not isinstance(exact, np.ndarray) or exact.shape != actual.shape:
        return None
    exact, values = computable(exact).ravel(), actual.ravel()
    rounded = rounding(exact)
    other = np.flatnonzero(rounded != values)
    exact, values, slack = exact[other], values[other], target.tolerance[other]
    is_near = (rounding(exact - slack) <= values) & (values <= rounding(exact + slack))
    rounded[other] = np.where(is_near & (rounding(values) == values), values, rounded[other])
    return rounded.reshape(actual.shape)


def overflows(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    output = suspect.outputs[0]
    if not isinstance(output, np.ndarray) or not is_float(output.dtype) or not output.size:
        return
    values = computable(output)
    if (beyond := _is_beyond(values, FP16)).any():
        text = f"first overflow: {first_value(values, beyond)} {past_largest(FP16)}"
        infinite = partial(np.where, beyond, values * np.inf, values)
        yield Hypothesis(text, suspect.with_output(infinite), "overflow")
        limited = partial(np.where, beyond, np.sign(values) * FP16.largest, values)
        yield Hypothesis(f"{text}, and is cut to that", suspect.with_output(limited), "overflow")
    x = suspect.operands.get(0)
    if "Norm" in suspect.node.op and x is not None and x.shape == output.shape and x.ndim:
        for precision in dict.fromkeys((FP16, precision_of(x.dtype))):
            yield from _overflowing_squares(suspect, computable(x), precision)


def _overflowing_squares(suspect: Suspect, x: Array, precision: Precision) -> Iterator[Hypothesis]:
    """An infinite variance leaves a normalisation's output finite: it is that of zeros."""
    if 4 * x.size * np.float64(np.abs(x).max()) ** 2 < precision.largest:
        return
    first = (
        suspect.attributes.get("axis", 2 if suspect.node.op.startswith("Instance") else -1) % x.ndim
    )
    axes, wide = tuple(range(first, x.ndim)), x.astype(np.float64)
    centred = wide - wide.mean(axes, keepdims=True)
    for terms in (wide, centred):
        squares = np.square(terms)
        if (beyond := _is_beyond(squares, precision)).any():
            text = f"first overflow: the square of {first_value(x, beyond)}"
            text += "" if terms is wide else ", less the mean,"
            yield Hypothesis(
                f"{text} {past_largest(precision)}",
                partial(_with_infinite_variance, suspect, beyond),
                "overflow",
            )
    for terms in (wide, centred):
        sums = np.square(terms).sum(axes, keepdims=True)
        if (beyond := _is_beyond(sums, precision)).any():
            text = f"first overflow: a sum of squares, {first_value(sums, beyond)}, "
            text += past_largest(precision)
            yield Hypothesis(text, partial(_with_infinite_variance, suspect, beyond), "overflow")


def _with_infinite_variance(suspect: Suspect, beyond: Array) -> Value:
    """The output if the variance were infinite wherever `beyond` has a part in it."""
    x = suspect.operands[0]
    # A NaN spreads to just the outputs that share a variance with it.
    marked = suspect.run({0: np.where(beyond, np.array(np.nan, x.dtype), x)})
    of_zeros = suspect.run({0: np.zeros_like(x)})
    if marked is None or of_zeros is None:
        return None
    reached = np.isnan(computable(marked[0]))
    return suspect.with_output(partial(np.where, reached, of_zeros[0], suspect.outputs[0]))()


def _is_beyond(values: Array, precision: Precision) -> Array:
    """Finite values that round to infinity."""
    limit = np.float64(precision.largest) * (1 + precision.eps / 4)
    return np.asarray(np.isfinite(values) & (np.abs(values) >= limit))


def first_value(values: Array, chosen: Array) -> str:
    """Such as "90000 at [2,5]", for the first element that is `chosen`."""
    index = np.unravel_index(np.argmax(chosen), values.shape)
    return f"{values[index]:.6g}" + (f" at {format_shape(index)}" if index else "")


def past_largest(precision: Precision) -> str:
    return f"is past {precision.name}'s largest value, {precision.largest:.5g}"

"""Hypotheses with one number that is fitted to the backend's output."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from tracediff.core.blocks import evenly_spaced
from tracediff.core.dtypes import Array, Value, computable, is_float
from tracediff.explain.hypothesis import Hypothesis
from tracediff.explain.operators import ELEMENTWISE
from tracediff.explain.suspect import Suspect
from tracediff.explain.target import ROUNDING_FLOOR, Target
from tracediff.explain.wording import shown

# How often a trial change of the number is enlarged until it shows, and how many steps a fit takes.
_MOST_WIDENINGS = 5
_MOST_STEPS = 12
_MOST_OPERANDS = 5
_SAMPLE = 1 << 18
# The extra evidence for a factor with an offset, since two numbers fit any two elements.
_LINE_BITS = 48
# A number is fitted only if the cosine between the error and its effect is above this.
_LEAST_LIKENESS = 0.3
_FLOAT32_DIGITS = 9
# An added constant up to this size is called an epsilon.
_LARGEST_EPSILON = 1e-3

# Gives the cause's tensor for a value of the number.
Variant = Callable[[float], Value]


def fitted_settings(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    """A float attribute or a scalar input has another value."""
    for name, value in suspect.attributes.items():
        if isinstance(value, np.floating):
            text = f"behaves as {name}={{}}, not {shown(value)}"
            yield from _fitted(target, partial(_with_attribute, suspect, name), float(value), text)
    for position, operand in suspect.operands.items():
        if operand.size != 1 or np.size(target.actual) == 1:
            continue
        value, variant = operand.item(), partial(_with_scalar, suspect, position)
        is_real = is_float(operand.dtype)
        if not is_real and operand.dtype.kind not in "iu":
            continue
        noun = f"input {suspect.formal_name(position)}"
        if (
            suspect.node.op in ELEMENTWISE
            and len(suspect.formal_name(position)) == 1
            and suspect.is_weight(position)
        ):
            is_epsilon = suspect.node.op == "Add" and 0 < value <= _LARGEST_EPSILON
            noun = "its epsilon" if is_epsilon else "its constant"
        text = f"behaves as if {noun} were {{}}, not {shown(value)}"
        # An index, or a power of a negative base, has no gradient to follow.
        if not is_real or (suspect.node.op == "Pow" and position):
            for other in (value - 1, value + 1, -value):
                yield Hypothesis(text.replace("{}", shown(other)), partial(variant, other), noun)
        if is_real:
            yield from _fitted(target, variant, value, text, noun)


def fitted_operands(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    """An operand is scaled, has a constant added, or is clamped.

    A bias that is added twice shows as a factor of 2.
    """
    for position, value in suspect.data_operands(_MOST_OPERANDS):
        if value.size == 1 or not is_float(value.dtype):
            continue
        subject, x = suspect.subject(position), computable(value)
        sample = evenly_spaced(x, _SAMPLE)
        sizes = np.abs(sample[np.isfinite(sample) & (sample != 0)])
        least = float(sizes.min(initial=1))
        scaled = partial(_with_operand, suspect, position, partial(np.multiply, x))
        yield from _fitted(target, scaled, 1, f"{subject} is multiplied by {{}}")
        moved = partial(_with_operand, suspect, position, partial(np.add, x))
        yield from _fitted(target, moved, 0, f"{{}} is added to {subject}", stride=least / 8)
        clamps: dict[str, tuple[Callable[[float], Array], Array]] = {
            "±{}": (partial(_clamped, x), np.unique(sizes)[::-1]),
            "at most {}": (partial(np.minimum, x), np.unique(sample)[::-1]),
            "at least {}": (partial(np.maximum, x), np.unique(sample)),
        }
        for limit, (clamp, limits) in clamps.items():
            clamped = partial(_with_operand, suspect, position, clamp)
            if target.can_be_fitted and (start := _bracket_of_limit(target, clamped, limits)):
                text = f"{subject} is clamped to {limit}"
                yield from _fitted(target, clamped, float(limits[0]), text, start=start)


def _clamped(x: Array, limit: float) -> Array:
    return np.clip(x, -limit, limit)


def _bracket_of_limit(
    target: Target, clamped: Variant, limits: Array
) -> tuple[float, float] | None:
    """The two neighbours among `limits` between which the backend's clamp lies.

    `limits` go from the loosest to the tightest.
    """
    error = target.gaps(target.expected)
    loose, tight = 0, limits.size - 1
    while error is not None and tight - loose > 1:
        middle = (loose + tight) // 2
        gaps = target.gaps(clamped(float(limits[middle])))
        loose, tight = (middle, tight) if gaps is not None and gaps @ error > 0 else (loose, middle)
    return (float(limits[loose]), float(limits[tight])) if tight > 0 else None


def _with_operand(
    suspect: Suspect, position: int, operand: Callable[[float], Array], value: float
) -> Value:
    return suspect.with_input(position, partial(operand, value))()


def factor_or_offset(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    right = target.expected
    text = "the output is off by a constant"
    if target.distinct_values == 1 < target.probes.size:
        return  # A constant output is not a scaling, however small the factor.
    yield from _fitted(target, lambda factor: right * factor, 1, f"{text} factor of {{}}")
    yield from _fitted(target, lambda offset: right + offset, 0, f"{text} offset of {{}}")


def inner_factor(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    right = suspect.outputs[0]
    is_main = suspect.has_elementwise_tail and suspect.node.op not in ELEMENTWISE
    if is_main and isinstance(right, np.ndarray) and is_float(right.dtype):
        text = "its results are off by a constant factor of {}"
        yield from _fitted(
            target, lambda factor: suspect.with_output(lambda: right * factor)(), 1, text
        )


def factor_and_offset(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    if not target.can_be_fitted:
        return
    right, given = (side.flat[target.probes] for side in (target.expected, target.actual))
    if np.isfinite(right + given).all() and np.ptp(given) and np.ptp(right):
        factor, offset = (
            float(f"{number:.7g}") for number in np.polyfit(right.astype(float), given, 1)
        )
        text = f"the output is the right one times {factor:.5g}, plus {offset:.5g}"
        line = partial(np.polyval, (factor, offset), target.expected)
        yield Hypothesis(text, line, is_fitted=True, choice_bits=_LINE_BITS)


def _with_attribute(suspect: Suspect, name: str, value: float) -> Value:
    return suspect.variant(attributes={name: value})()


def _with_scalar(suspect: Suspect, position: int, value: float) -> Value:
    operand = suspect.operands[position]
    return suspect.variant({position: np.full(operand.shape, value).astype(operand.dtype)})()


def _fitted(
    target: Target,
    variant: Variant,
    right: float,
    text: str,
    group: str = "",
    stride: float = 0,
    start: tuple[float, float] | None = None,
) -> Iterator[Hypothesis]:
    """Fit a number whose right value is `right`, and put it in the place of {} in `text`.

    The fit begins with the two numbers of `start`. By default those are `right` and one that is
    `stride` from it, or as much further as it takes to show.
    """
    if not target.can_be_fitted or not math.isfinite(right):
        return
    start = start or _first_step(target, variant, right, stride or abs(right) / 8 or 1e-3)
    found = start and _least_squares(target, variant, *start)
    if not found or found[0] == right:
        return
    value, misfit = found
    # If nearby numbers fit as well, as they do before a Sign, this one is not worth stating.
    nearby = (target.gaps(variant(value + (value - right) * share)) for share in (-0.25, 0.25))
    if all(gaps is not None and np.abs(gaps).max() <= ROUNDING_FLOOR for gaps in nearby):
        return
    # The shortest number that does as well.
    floor = ROUNDING_FLOOR * math.sqrt(target.probes.size)
    for short in (0.0, *(float(f"{value:.{digits}e}") for digits in range(_FLOAT32_DIGITS))):
        gaps = target.gaps(variant(short))
        if gaps is not None and np.linalg.norm(gaps) <= 1.2 * misfit + floor:
            yield Hypothesis(text.replace("{}", shown(short)), partial(variant, short), group, True)
            return


def _first_step(
    target: Target, variant: Variant, right: float, stride: float
) -> tuple[float, float] | None:
    """Two numbers to begin a fit with; None if the number's effect is nothing like the error."""
    error = target.gaps(target.expected)
    if error is None:
        return None
    size = float(np.linalg.norm(error))
    # An epsilon of 1e-12 must move a long way before it shows.
    for _ in range(_MOST_WIDENINGS):
        gaps = target.gaps(variant(right + stride))
        if gaps is None:
            return None
        effect = float(np.linalg.norm(error - gaps))
        if effect > min(size / 30, 100 * math.sqrt(gaps.size)):
            break
        stride *= min(size / effect / 3, 1e3) if effect else 1e3
    assert gaps is not None
    if abs(error @ (error - gaps)) <= _LEAST_LIKENESS * size * effect:
        return None
    return right, right + stride


def _least_squares(
    target: Target, variant: Variant, last: float, value: float
) -> tuple[float, float] | None:
    """The best number and the misfit left, by secant steps; None if it is nowhere near."""
    last_gaps, gaps = target.gaps(variant(last)), target.gaps(variant(value))
    if last_gaps is None:
        return None
    best = float(np.linalg.norm(last_gaps)), last, last_gaps
    for _ in range(_MOST_STEPS):
        if gaps is None:  # Past the number's range, as with a negative epsilon.
            value = (value + last) / 2
        else:
            best = min(best, (float(np.linalg.norm(gaps)), value, gaps), key=lambda fit: fit[0])
            slope = (last_gaps - gaps) / (value - last)
            change = float(gaps @ slope / (slope @ slope))
            if not math.isfinite(change) or np.linalg.norm(slope * change) < ROUNDING_FLOOR:
                break
            if value + change == value:
                break
            (last, last_gaps), value = (value, gaps), value + change
        gaps = target.gaps(variant(value))
    misfit, value, gaps = best
    return (value, misfit) if np.abs(gaps).max() <= 1 else None

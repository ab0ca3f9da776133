"""True statements about the wrong elements, for when no hypothesis says why they are wrong."""

from __future__ import annotations

import math

import numpy as np

from tracediff.core.blocks import evenly_spaced
from tracediff.core.dtypes import Array, computable, dtype_named
from tracediff.core.forms import as_array
from tracediff.core.precision import FP16, precision_of
from tracediff.core.scan import scan, typical_size
from tracediff.explain.narrow import first_value, fits_in, past_largest
from tracediff.explain.operators import ELEMENTWISE, FUNCTIONS
from tracediff.explain.suspect import known_inputs, undumped_nodes
from tracediff.explain.target import Target
from tracediff.explain.wording import (
    axis_noun,
    axis_remark,
    range_in_words,
    shape_difference,
    shown,
    verb,
)
from tracediff.explain.zones import BITS_IF_NATURAL, Zone, by_place
from tracediff.verdict.case import Case, Explanation
from tracediff.verdict.residual import Residual, distance

_FEWEST_ELEMENTS = 8
_SAMPLE = 4093
# Wrong elements stand out if their errors are this many times those of the right ones.
_CONTRAST = 4
# In units of the tolerance. Values with smaller errors sort much as the right ones do anyway.
_CLEARLY_WRONG = 100
# A result that is computed in a narrow type throughout is off by at most this many of its eps.
_FEW_EPS = 8
_MOST_EXAMPLES = 3
# A slice of zeros was never written if this share of it is wrong.
_LEAST_BLANKED = 0.9
# An approximation is wrong in at least this share of the elements, and good to this many bits.
_LEAST_SHARE = 0.5
_FEWEST_BITS = 5
_APPROXIMATED = FUNCTIONS | {"Softmax", "LogSoftmax"}


def pattern(target: Target) -> Explanation | None:
    """Where the wrong elements lie and what they hold, or else how precise they are."""
    parts: list[str | None]
    if target.errors is None:
        parts = [_extra_results(target) or other_shape(target.case)]
    elif target.has_right_form:
        where = _where(target.zones, target.errors.wrong) if _errors_stand_out(target) else None
        how = _examples(target) or _reordered(target) or _by_slice(target) or _values(target, where)
        parts = [_first_non_finite(target), where, how or _blank_part(target)]
    else:
        parts = [_first_non_finite(target)]
    if any(parts):
        return Explanation("; ".join(filter(None, parts)), is_reproduced=False)
    text = target.has_right_form and (_narrow_values(target) or _good_bits(target))
    return Explanation(text, is_reproduced=False, is_rounding=True) if text else None


def with_nan_or_inf(found: Explanation, target: Target) -> Explanation:
    """The explanation, after words on a new NaN or Inf, since that is what the user saw."""
    if (
        not target.has_right_form
        or found.text.startswith("only ")
        or "first overflow" in found.text
    ):
        return found
    assert target.errors is not None
    if not (symptom := _first_non_finite(target)):
        return found
    where = _where(target.zones, target.errors.wrong)
    return found._replace(text="; ".join(filter(None, [symptom, where, found.text])))


def pattern_of_huge(case: Case, residual: Residual) -> Explanation | None:
    """Only where the wrong elements lie, which takes little memory to find."""
    zones = sorted(by_place(case, residual.wrong), key=lambda zone: zone.vagueness)
    text = _where(zones, residual.wrong)
    return Explanation(text, is_reproduced=False) if text else None


def _first_non_finite(target: Target) -> str | None:
    if not target.is_float:
        return None
    expected, actual, case = target.expected, target.actual, target.case
    if np.isnan(actual.flat[target.wrong]).any():
        inputs = (*case.run.inputs, *known_inputs(case).values())
        values = (computable(as_array(value)) for value in inputs)
        came_in = any(value.dtype.kind == "f" and np.isnan(value).any() for value in values)
        return "NaN where a number belongs" if came_in else "first NaN"
    infinite = np.isinf(actual) & np.isfinite(expected) & (target.error > 0).reshape(actual.shape)
    if not infinite.any():
        return None
    for precision in (FP16, case.bound.precision):
        if np.all(np.abs(expected[infinite]) > precision.largest):
            return f"first overflow: {first_value(expected, infinite)} {past_largest(precision)}"
    return "first Inf"


def _where(zones: list[Zone], wrong: Array) -> str | None:
    count = int(np.count_nonzero(wrong))
    if count == wrong.size:
        return None
    best = next((zone for zone in zones if zone.is_beyond_chance(count)), None)
    if count == 1 and not (best and best.needed_bits == BITS_IF_NATURAL):
        return "only one element is wrong" if wrong.size >= _FEWEST_ELEMENTS else None
    return best.text if best else None


def _errors_stand_out(target: Target) -> bool:
    """Whether the wrong elements stand apart, and are not just the worst of a general error."""
    assert target.errors is not None
    if not target.is_float:
        return True
    wrong = target.errors.wrong
    shares = np.fmax(distance(target.expected, target.actual) / target.errors.allowed, 0)
    others = shares[~wrong & (shares <= 1)]
    usual = np.quantile(evenly_spaced(others, _SAMPLE), 0.9) if others.size else 0
    return bool(np.mean(shares[wrong] > _CONTRAST * usual) >= 0.5)


def _examples(target: Target) -> str | None:
    """Such as "Pow(0, 0) gives 0, not 1", where a few special inputs are all that goes wrong."""
    node, known = target.case.run.node, known_inputs(target.case)
    names = list(filter(None, node.inputs))
    if node.op not in ELEMENTWISE or len(names) > 3 or not known.keys() >= set(names):
        return None
    tensors = [*(computable(known[name]) for name in names), target.actual, target.expected]
    if any(tensor.dtype.kind not in "fiub" for tensor in tensors):
        return None
    examples: dict[str, int] = {}
    columns = (
        np.broadcast_to(t, target.actual.shape).flat[target.wrong[:_SAMPLE]] for t in tensors
    )
    for at, (*inputs, given, right) in enumerate(zip(*columns, strict=True)):
        is_special = any(x.dtype.kind != "f" or not x * 2 % 1 > 0 or abs(x) < 1e-37 for x in inputs)
        text = (
            f"{node.op}({', '.join(map(shown, inputs))}) gives {shown(given)}, not {shown(right)}"
        )
        examples[text] = at
        if not is_special or len(examples) > _MOST_EXAMPLES or shown(given) == shown(right):
            return None
    # An example reads as a rule, so the same inputs must not give a right result elsewhere.
    for place in target.wrong[:_SAMPLE][list(examples.values())] if target.actual.ndim else ():
        spread = (np.broadcast_to(x, target.actual.shape) for x in tensors[:-2])
        is_same = np.logical_and.reduce([x == x.flat[place] for x in spread])
        if (distance(target.actual[is_same], target.actual.flat[[place]]) > 0).any():
            return None
    return "; ".join(examples)


def _reordered(target: Target) -> str | None:
    """Words for an output that has the right values in another order."""
    expected, actual, run = target.expected, target.actual, target.case.run
    if expected.dtype.kind not in "fiu" or not actual.ndim:
        return None
    if run.node.op == "TopK" and target.case.output == 1:
        x, axis = run.inputs[0], run.node.attributes.get("axis", -1)
        if actual.min() >= 0 and actual.max() < x.shape[axis]:  # noqa: SIM102
            if np.array_equal(np.take_along_axis(x, actual, axis), run.outputs[0]):
                return "the indices point at the right values, but break ties in another way"
    if np.unique(actual.flat[target.probes]).size < 2 or actual.size < 4:
        return None
    slack = target.tolerance[target.wrong].max()
    if target.is_float and not np.median(target.error[target.wrong]) > _CLEARLY_WRONG:
        return None
    extremes = (np.array([side.min(), side.max()]) for side in (expected, actual))
    if not np.all(distance(*extremes) <= slack):  # That spares most of the sorting.
        return None
    for axis in (*range(actual.ndim), None):
        if np.all(distance(np.sort(expected, axis), np.sort(actual, axis)) <= slack):
            along = "" if axis is None or actual.ndim == 1 else f" along axis {axis}"
            return f"the values are the right ones, in another order{along}"
    return None


def _by_slice(target: Target) -> str | None:
    """One factor or offset for each row or channel points at a divisor, a scale or a bias."""
    assert target.errors is not None
    right, given, rank = target.expected, target.actual, target.actual.ndim
    if right.dtype.kind != "f" or np.median(target.error[target.wrong]) < 10:
        return None
    every = set(range(rank))
    op = target.case.run.node.op
    groups = {
        axis_noun(op, axis, rank) + axis_remark(op, axis, rank): tuple(every - {axis})
        for axis in every
    }
    groups |= {
        f"line along axis {axis}": (axis,) for axis in sorted(every, reverse=True) if rank > 2
    }
    if rank > 3:
        groups["channel of each sample"] = tuple(range(2, rank))
    for noun, axes in groups.items():
        hit = target.errors.wrong.any(axes, keepdims=True)
        if not axes or target.wrong.size < _CONTRAST * np.count_nonzero(hit):
            continue
        offsets = (given - right).mean(axes, np.float64, keepdims=True)
        factors = (given * right).sum(axes, np.float64, keepdims=True)
        factors = np.where(hit, factors / (right * right).sum(axes, np.float64, keepdims=True), 1)
        for kind, sizes in ("an offset", offsets), ("a factor", factors):
            fitted = right + sizes if sizes is offsets else right * sizes
            if not target.may_be(fitted):
                continue
            misfit = target.in_units(distance(fitted, given).ravel()).max()
            if misfit <= 1 and np.isfinite(sizes[hit]).all():
                low, high = (f"{size:.4g}" for size in (sizes[hit].min(), sizes[hit].max()))
                span = low if low == high else f"from {low} to {high}"
                return f"each wrong {noun} is off by {kind} of its own: {span}"
    return None


def _values(target: Target, where: str | None) -> str | None:
    """Words for wrong elements that all have one value, or are all off by the same amount."""
    if target.actual.dtype.kind not in "fiu" or (target.wrong.size < 2 and not where):
        return None
    right, given = target.expected.flat[target.wrong], target.actual.flat[target.wrong]
    if np.isfinite(given[0]) and np.all(given == given[0]) and (given.size > 1 or not given[0]):
        return f"the wrong values are all {shown(given[0]) if given[0] else 'zero'}"
    if target.is_float and np.isnan(target.actual).all():
        return "every element is NaN"
    if target.is_float:
        return "a number where NaN belongs" if np.isnan(right).all() else None
    steps = np.unique(given.astype(np.int64) - right.astype(np.int64))
    if given.size > 2 and steps.size == 1:
        return f"the wrong values are all {abs(steps[0]):,} too {'high' if steps[0] > 0 else 'low'}"
    return "the wrong values are off by one" if given.size > 2 and set(steps) == {-1, 1} else None


def _blank_part(target: Target) -> str | None:
    """A part that was never written, in an output that is wrong elsewhere too."""
    assert target.errors is not None
    actual, wrong, op = target.actual, target.errors.wrong, target.case.run.node.op
    for axis, length in enumerate(actual.shape if actual.dtype.kind == "f" else ()):
        others = tuple(set(range(actual.ndim)) - {axis})
        blank = np.flatnonzero(~actual.any(others) & (wrong.mean(others) > _LEAST_BLANKED))
        if blank.size * actual.size >= _FEWEST_ELEMENTS * length and (
            which := range_in_words(blank, length, axis_noun(op, axis, actual.ndim))
        ):
            return f"{which} {verb(blank.size)} all zeros{axis_remark(op, axis, actual.ndim)}"
    return None


def other_shape(case: Case) -> str:
    right, given = case.expected, case.actual
    if not isinstance(right, np.ndarray) or not isinstance(given, np.ndarray):
        return ""
    empty = "the output is empty" * (given.size == 0 < right.size)
    return ": ".join(filter(None, [empty, shape_difference(right.shape, given.shape)]))


def _extra_results(target: Target) -> str | None:
    right, given = target.expected, target.actual
    if right.ndim != given.ndim or right.dtype != given.dtype or right.size < 2:
        return None
    extra = np.subtract(given.shape, right.shape)
    if right.dtype.kind not in "fiu" or extra.min() < 0 or not extra.any():
        return None
    tolerance = target.tolerance.reshape(given.shape)
    for end, cut in ("end", slice), ("start", lambda size: slice(-size, None)):
        shared = tuple(map(cut, right.shape))
        if np.all(distance(right, given[shared]) <= tolerance[shared]):
            axes = " and ".join(f"{extra[axis]} along axis {axis}" for axis in extra.nonzero()[0])
            return f"the results are right, but there are more at the {end}: {axes}"
    return None


def _narrow_values(target: Target) -> str | None:
    """Words for an operator that works in a narrow type throughout, which no replay matches."""
    if target.actual.dtype != np.float32 or target.actual.size < _FEWEST_ELEMENTS:
        return None
    for name, dtype in ("bf16", dtype_named("bfloat16")), ("fp16", np.dtype(np.float16)):
        if fits_in(dtype, target.actual) and not fits_in(dtype, target.expected):
            if scan(target.expected, target.actual).peak > _FEW_EPS * precision_of(dtype).eps:
                return None
            return f"lower precision: every value is one that {name} holds, a few roundings off"
    return None


def _good_bits(target: Target) -> str | None:
    """Words on how many bits of an approximated function are right."""
    case, right = target.case, target.expected
    nodes = (case.run.node, *undumped_nodes(case))
    ops = {node.op for node in nodes} - {"Constant"}
    # Of a region, only one that is a single function can be called an approximation.
    if right.dtype.kind != "f" or not ops & _APPROXIMATED or ops - _APPROXIMATED - ELEMENTWISE:
        return None
    if target.wrong.size < max(_FEWEST_ELEMENTS, _LEAST_SHARE * np.count_nonzero(right)):
        return None
    error = distance(right, target.actual)
    relative = float(np.fmax(error / np.abs(right), 0).max())
    absolute = float(error.max()) / (typical_size(right) or math.nan)
    # An approximation aims at one or the other.
    if relative <= _CONTRAST * absolute:
        share, size = relative, f"a relative error of up to {relative:.2g}"
    else:
        share, size = absolute, f"an absolute error of up to {error.max():.2g}"
    if not 0 < share <= 2.0**-_FEWEST_BITS:
        return None
    bits = round(-math.log2(share))
    return f"lower precision: the function is good to about {bits} bits, with {size}"

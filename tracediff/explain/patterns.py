"""Describing which elements are wrong, when no hypothesis says why."""

from __future__ import annotations

import math

import numpy as np

from tracediff.core.dtypes import BFLOAT16, Array, computable
from tracediff.core.forms import as_array
from tracediff.core.precision import FP16, precision_of
from tracediff.core.scan import scan
from tracediff.explain import zones
from tracediff.explain.narrow import first_value, past
from tracediff.verdict.case import Case
from tracediff.verdict.judgement import Explanation
from tracediff.verdict.residual import Residual

_FEWEST_ELEMENTS = 8
_SAMPLE = 4093
_CONTRAST = 4
_FEW_EPS = 8
_FITTED_HANDICAP = 1.25
# A few elements that happen to lie in a large zone would send the reader the wrong way.
_LEAST_DENSITY = 0.05


def pattern(case: Case) -> Explanation | None:
    residual = case.residual
    if residual is None:
        return None
    parts = [_first_non_finite(case, residual)]
    if isinstance(case.actual, np.ndarray):
        parts.append(_where(case, residual))
    if any(parts):
        return Explanation("; ".join(filter(None, parts)), is_reproduced=False)
    text = _narrow_values(residual)
    return Explanation(text, is_reproduced=False, is_rounding=True) if text else None


def _first_non_finite(case: Case, residual: Residual) -> str | None:
    if not residual.is_float:
        return None
    expected, actual = residual.expected, residual.actual
    if np.isnan(actual[residual.wrong]).any():
        inputs = (computable(as_array(value)) for value in case.run.inputs)
        came_in = any(value.dtype.kind == "f" and np.isnan(value).any() for value in inputs)
        return "NaN where a number belongs" if came_in else "first NaN"
    infinite = residual.wrong & np.isinf(actual) & np.isfinite(expected)
    if not infinite.any():
        return None
    for precision in (FP16, case.bound.precision):
        if np.all(np.abs(expected[infinite]) > precision.largest):
            return f"first overflow: {first_value(expected, infinite)} {past(precision)}"
    return "first Inf"


def _where(case: Case, residual: Residual) -> str | None:
    wrong = residual.wrong
    count = int(np.count_nonzero(wrong))
    if count == wrong.size or not _stand_out(residual):
        return None
    is_number = residual.expected.dtype.kind in "fiu"
    live = (residual.expected != 0) | wrong if is_number else np.ones_like(wrong)
    candidates = [*zones.by_input(case, wrong, live), *zones.places(case, wrong)]
    telling = [zone for zone in candidates if _is_telling(zone, count)]
    best = min(telling, key=_vagueness, default=None)
    if count == 1 and not (best and best.needed_bits == zones.NATURAL):
        return "only one element is wrong" if wrong.size >= _FEWEST_ELEMENTS else None
    if best and is_number and not residual.actual[wrong].any():
        return f"{best.text}, and the wrong values are all zero"
    return best.text if best else None


def _stand_out(residual: Residual) -> bool:
    """Whether the wrong elements are a kind of their own, not the tip of an error all over."""
    if not residual.is_float:
        return True
    shares = np.fmax(residual.error / residual.allowed, 0)
    others = shares[~residual.wrong & (shares <= 1)]
    usual = np.quantile(others[:: others.size // _SAMPLE | 1], 0.9) if others.size else 0
    return bool(np.mean(shares[residual.wrong] > _CONTRAST * usual) >= 0.5)


def _vagueness(zone: zones.Zone) -> float:
    """The smallest zone says the most, but one with a fitted extent must be clearly smaller."""
    if zone.needed_bits == zones.NATURAL:
        return 0
    return zone.size * (_FITTED_HANDICAP if zone.needed_bits == zones.FITTED else 1)


def _is_telling(zone: zones.Zone, count: int) -> bool:
    """Whether `count` elements scattered at random would hardly ever all fall in the zone."""
    bits = _log_ways(zone.among, count) - _log_ways(zone.size, count)
    is_dense = count >= zone.size * _LEAST_DENSITY or zone.needed_bits == zones.NATURAL
    return bits >= zone.needed_bits and is_dense


def _log_ways(total: int, count: int) -> float:
    return (math.lgamma(total + 1) - math.lgamma(total - count + 1)) / math.log(2)


def _narrow_values(residual: Residual) -> str | None:
    """For an operator that works in a narrow type throughout, which no replay matches."""
    if residual.actual.dtype != np.float32 or residual.actual.size < _FEWEST_ELEMENTS:
        return None
    for name, dtype in ("bf16", BFLOAT16), ("fp16", np.dtype(np.float16)):
        if _fits(residual.actual, dtype) and not _fits(residual.expected, dtype):
            if scan(residual.expected, residual.actual).peak > _FEW_EPS * precision_of(dtype).eps:
                return None
            return f"lower precision: every value is one that {name} holds, a few roundings off"
    return None


def _fits(values: Array, dtype: np.dtype) -> bool:
    return np.array_equal(values.astype(dtype).astype(values.dtype), values)

"""The backend's output, and the test of whether a hypothesis reproduces it.

A hypothesis is stated only if all of these hold:

- It gives the backend's shape, type and every element, within rounding. It also gives the node's
  other outputs, as far as the backend gave them.
- Wherever it or the backend differs from the right output, it is several times closer to the
  backend than the right output is. So an error barely above the bound stays unexplained.
- The agreement is too good for chance. Evidence is counted in *bits*: agreement that chance gives
  once in 2**n is worth n. One flipped boolean proves nothing.
"""

from __future__ import annotations

import math
from enum import IntEnum, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tracediff.core.blocks import evenly_spaced
from tracediff.core.dtypes import Array, Value, computable, is_float
from tracediff.core.forms import as_array, form_difference
from tracediff.core.precision import FLOAT32
from tracediff.core.scan import scan, typical_size
from tracediff.explain.hypothesis import Hypothesis
from tracediff.explain.input_zones import by_input
from tracediff.explain.zones import Zone, by_place
from tracediff.verdict.allowance import finite_or_zero
from tracediff.verdict.case import Case
from tracediff.verdict.residual import distance
from tracediff.verdict.rules import rule_for

# How many wrong elements a hypothesis is tested on, before it is tested on all.
_PROBES = 512
# In eps: how far a hypothesis's result may be off by rounding, even where the node is exact.
_WIDE_LIMIT = 16
_NARROW_LIMIT = 1
# How many times closer than the right output a hypothesis must come; and one with a fitted number;
# and one that ends the search.
_LEAST_GAIN = 5
_LEAST_FITTED_GAIN = 10
_DECISIVE_GAIN = 200
# The evidence that any hypothesis needs.
_LEAST_BITS = 8
# A fitted number must account for this many elements.
_FEWEST_FITTED = 3
# NaN and Inf are far from the right value, but they have no digits to agree in.
_NON_FINITE_BITS = 2
# The extra evidence for a hypothesis that holds in one zone only, and how many distinct values that
# zone must have.
_ZONE_BITS = 12
_FEWEST_IN_ZONE = 3
# A hypothesis that does not fit is still mentioned if it leaves at most this share of the error, in
# a tensor with this many distinct values.
_NEAR = 0.25
_FEWEST_NEAR = 16
# How far the node's other outputs may lie from a hypothesis's, as a share of their size.
_OTHER_OUTPUTS = 1e-4
# In units of the tolerance: a distance that is just rounding; a change that a hypothesis must be
# right about; and the most that one element counts for.
ROUNDING_FLOOR = 0.02
_NOTABLE_CHANGE = 0.15
_FARTHEST = 1e6


class WrongElements(NamedTuple):
    """Which elements the verdict found wrong, and the error that it allowed in each."""

    wrong: Array
    allowed: Array


class Extent(IntEnum):
    """How much a hypothesis accounts for, the best first."""

    WHOLE = auto()
    # The whole, once its result is cut to the right shape.
    CROPPED = auto()
    # It holds in a zone that has a name, and the rest is right.
    ZONE = auto()
    # It gives every wrong element, but not why those are the wrong ones, or not the other outputs.
    SCATTERED = auto()
    # It leaves a small share of the error.
    NEAR = auto()


class Fit(NamedTuple):
    """How well a hypothesis reproduces the backend's output."""

    # The rms distance left at the wrong elements, in units of the tolerance.
    misfit: float
    # Whether no other hypothesis could fit much better.
    is_decisive: bool
    extent: Extent = Extent.WHOLE
    # The words that go before the hypothesis's own.
    where: str = ""


class Target:
    """The wrong output that is to be explained.

    `errors` is None if its shape or type is wrong. `is_part` says that it is an excerpt.
    """

    def __init__(self, case: Case, errors: WrongElements | None, is_part: bool = False) -> None:
        self.case, self.errors, self.is_part = case, errors, is_part
        self.expected = computable(as_array(case.expected))
        self.actual = computable(as_array(case.actual))
        self.is_float = is_float(self.actual.dtype) or self.actual.dtype.kind == "c"
        self.has_right_form = errors is not None and isinstance(case.actual, np.ndarray)
        # The flat indices of the wrong elements, and of a few that reject most hypotheses quickly.
        self.wrong = np.arange(self.actual.size) if errors is None else np.flatnonzero(errors.wrong)
        count = min(self.wrong.size, _PROBES)
        self.probes = np.sort(np.random.default_rng(0).choice(self.wrong, count, replace=False))
        self.probed = self.actual.flat[self.probes]
        self._probe_tolerance = self._tolerance_at(self.probes)

    @cached_property
    def distinct_values(self) -> int:
        """How many different values the probed elements have."""
        return np.unique(self.probed).size

    @cached_property
    def zones(self) -> list[Zone]:
        """The zones that hold every wrong element, from the one that says most."""
        if self.errors is None or not self.has_right_form or self.is_part:
            return []
        # Where only the errors' sum is too large, no element is wrong by itself.
        if self.case.residual is not None and self.case.residual.overall:
            return []
        wrong = self.errors.wrong
        found = [*by_input(self.case, wrong, self.expected), *by_place(self.case, wrong)]
        return sorted(found, key=lambda zone: zone.vagueness)

    @cached_property
    def error(self) -> Array:
        """Each element's error in units of the tolerance, as a vector."""
        return self.in_units(distance(self.expected, self.actual).ravel())

    @cached_property
    def tolerance(self) -> Array:
        """How far each element of a hypothesis's result may be from the backend's, as a vector."""
        return self._tolerance_at(None)

    @cached_property
    def relative_error(self) -> float:
        if self.errors is None or not self.is_float:
            return math.inf
        return scan(self.expected, self.actual).relative

    @cached_property
    def can_be_fitted(self) -> bool:
        """Whether a fitted number would mean anything: many fit a tensor of one or two values."""
        if self.errors is None or self.actual.dtype.kind != "f":
            return False
        sample = evenly_spaced(self.expected, _PROBES)
        return np.union1d(sample, self.expected.flat[self.probes]).size >= _FEWEST_FITTED

    @cached_property
    def is_varied(self) -> bool:
        """Whether the values can be traced. Zeros, NaN, Inf and a lone value turn up anywhere."""
        if self.actual.dtype.kind not in "fiu":
            return False
        values = np.unique(self.probed)
        return len(values[np.isfinite(values) & (values != 0)]) >= _FEWEST_IN_ZONE - 1

    def own(self, variant: Value) -> Value:
        """The output that is being explained, of all that a hypothesis gives."""
        return variant[self.case.output] if isinstance(variant, tuple) else variant

    def may_be(self, variant: Array) -> bool:
        """Whether the probed elements agree. `variant` has the output's size, in any shape."""
        gap = distance(computable(variant.flat[self.probes]), self.probed)
        return bool(np.all(gap <= self._probe_tolerance))

    def gaps(self, variant: Value) -> Array | None:
        """Actual minus `variant` at the probes, in units of the tolerance.

        None if the shapes differ, or a gap is not finite.
        """
        variant = self.own(variant)
        if not isinstance(variant, np.ndarray) or variant.shape != self.actual.shape:
            return None
        probed = computable(variant.flat[self.probes]).astype(np.float64)
        gaps = np.where(distance(probed, self.probed) == 0, 0, self.probed - probed)
        gaps /= self._probe_tolerance
        return gaps if np.isfinite(gaps).all() else None

    def in_units(self, error: Array) -> Array:
        # An infinite error where any is tolerated gives NaN, which counts as none.
        return np.minimum(np.fmax(error / self.tolerance, 0), _FARTHEST)

    def fit(self, hypothesis: Hypothesis) -> Fit | None:
        """None unless it gives every wrong element, and not by chance."""
        implied = hypothesis.output()
        variant, extent = self._cropped(self.own(implied))
        if variant is None or form_difference(variant, self.case.actual):
            return None
        if not self.may_be(as_array(variant)):
            return self._near(hypothesis, implied) if extent is Extent.WHOLE else None
        values = computable(as_array(variant)).ravel()
        left = self.in_units(distance(values, self.actual.ravel()))
        if left[self.wrong].max() > 1:
            return None
        where, inside = "", np.ones(left.size, bool)
        if left.max() > 1:
            if extent is Extent.CROPPED or not (part := self._part(left, hypothesis)):
                return None
            extent, where, inside = part
        if not self._gives_other_outputs(implied):
            if isinstance(implied, tuple):
                return None
            extent = Extent.SCATTERED
        gain = math.inf
        if self.errors is not None:
            # Where the hypothesis changes something, it must be right about that too.
            at_stake = self.in_units(distance(values, self.expected.ravel())) > _NOTABLE_CHANGE
            at_stake[self.wrong] = True
            gain = self._gain(hypothesis, at_stake & inside, left, int(np.count_nonzero(inside)))
        elif hypothesis.choice_bits and self.distinct_values < _FEWEST_IN_ZONE:
            return None
        is_decisive = extent is Extent.WHOLE and (gain > _DECISIVE_GAIN or not self.is_float)
        return Fit(_rms(left[self.wrong]), is_decisive, extent, where) if gain else None

    def _near(self, hypothesis: Hypothesis, implied: Value) -> Fit | None:
        """A fit that leaves a small share of the error, as when a second mistake is present."""
        if hypothesis.is_fitted or hypothesis.choice_bits or not self._could_be_near:
            return None
        before, after = self.gaps(self.expected), self.gaps(implied)
        if before is None or after is None:
            return None
        if np.median(np.abs(after)) > _NEAR * np.median(np.abs(before)):
            return None
        left = scan(self.actual, computable(self.own(implied)))
        share = math.sqrt(left.error_square / scan(self.actual, self.expected).error_square)
        if not (share <= _NEAR and left.relative <= _NEAR / 2):
            return None
        where = f"this accounts for {min(100 * (1 - share), 99):.0f}% of the error, not for all: "
        return Fit(_rms(after), False, Extent.NEAR, where)

    @cached_property
    def _could_be_near(self) -> bool:
        is_varied = self.distinct_values >= _FEWEST_NEAR
        return self.has_right_form and self.actual.dtype.kind == "f" and is_varied

    def _cropped(self, variant: Value) -> tuple[Value, Extent]:
        """The result, cut to the backend's shape if it is larger.

        A kernel that ignores a stride still fills only the buffer that it was given.
        """
        shape = self.actual.shape
        if self.has_right_form and isinstance(variant, np.ndarray) and variant.ndim == len(shape):
            cropped = np.asarray(variant[tuple(map(slice, shape))])
            if cropped.shape == shape != variant.shape:
                return cropped, Extent.CROPPED
        return variant, Extent.WHOLE

    def _part(self, left: Array, hypothesis: Hypothesis) -> tuple[Extent, str, Array] | None:
        """Where a hypothesis holds, if not everywhere: in a zone, or else at the wrong elements."""
        if self.errors is None or not self.has_right_form or self.is_part:
            return None
        count = self.wrong.size
        # Zeros, NaN and a flipped boolean follow from all sorts of hypotheses.
        is_varied = self.distinct_values >= _FEWEST_IN_ZONE + hypothesis.is_fitted
        if not (is_varied or hypothesis.is_literal):
            return None
        for zone in self.zones:
            if zone.is_beyond_chance(count):
                inside = np.broadcast_to(zone.mask(), self.actual.shape).ravel()
                if left[inside].max() <= 1:
                    return Extent.ZONE, f"{zone.text}; there, ", inside
        if hypothesis.is_literal:
            return None
        return Extent.SCATTERED, f"at the {count:,} wrong elements, ", self.errors.wrong.ravel()

    def _gives_other_outputs(self, implied: Value) -> bool:
        run = self.case.run
        outputs = implied if isinstance(implied, tuple) else run.outputs
        for position, name in enumerate(run.node.outputs):
            given = self.case.replay.backend.find(name) if position != self.case.output else None
            if given is None:
                continue
            if position >= len(outputs) or form_difference(outputs[position], given.value):
                return False
            values = as_array(outputs[position]), as_array(given.value)
            limit = max(_OTHER_OUTPUTS, 4 * given.precision.eps) * is_float(values[0].dtype)
            if scan(*values).peak > limit:
                return False
        return True

    def _gain(self, hypothesis: Hypothesis, at_stake: Array, left: Array, among: int) -> float:
        """How many times closer than the right output it comes; 0 if that could be chance."""
        before, left = self.error[at_stake], left[at_stake]
        if hypothesis.is_fitted and before.size < _FEWEST_FITTED:
            return 0
        gain = _rms(before) / max(_rms(left), ROUNDING_FLOOR)
        if gain < (_LEAST_FITTED_GAIN if hypothesis.is_fitted else _LEAST_GAIN):
            return 0
        is_zoned = among < self.actual.size and not hypothesis.is_literal
        choice_bits = hypothesis.choice_bits + _ZONE_BITS * is_zoned
        among = self.actual.size if hypothesis.is_literal else among
        # How much it predicted: the places of the wrong elements, and the digits of their values.
        places = before.size * math.log2(among / before.size)
        digits = np.log2(
            np.maximum(before / np.maximum(left, ROUNDING_FLOOR if self.is_float else 1), 1)
        )
        if self.actual.dtype.kind in "iu" and not choice_bits:
            digits += 1  # Whether each is too high or too low.
        elif self.is_float and not choice_bits:
            places = 0
        elif self.is_float:
            # A value that repeats is evidence only once. An operator that only moves elements
            # has few values to choose from, so each is worth no more than its index.
            values, firsts = np.unique(self.actual.ravel()[at_stake], return_index=True)
            digits = np.where(np.isfinite(values), digits[firsts], _NON_FINITE_BITS)
            if rule_for(self.case.run.node).is_exact:
                digits = np.minimum(digits, math.log2(self.actual.size) + 1)
        return gain if places + digits.sum() >= _LEAST_BITS + choice_bits else 0

    def _tolerance_at(self, places: Array | None) -> Array:
        def picked(values: Array | float) -> Array:
            spread = np.broadcast_to(values, self.actual.shape)
            return spread.ravel() if places is None else spread.flat[places]

        errors = self.errors
        if not self.is_float:
            return picked(0.5 if errors is None else errors.allowed + 0.5)
        # A variant's rounding follows its own size, which is the backend's.
        case, precision = self.case, self.case.bound.precision
        resolution = case.replay.backend.source.resolution(case.name)
        eps = min(precision.eps, FLOAT32.eps) or FLOAT32.eps
        relative = eps * _WIDE_LIMIT + precision.is_narrow * precision.eps * _NARROW_LIMIT
        size = finite_or_zero(np.abs(picked(self.actual)))
        typical, right_typical = self._typical_sizes
        if errors is None:
            relative += 2 * case.bound.least_peak
            absolute = float(np.max(resolution.absolute)) + FLOAT32.tiny
            return (relative + resolution.relative) * size + relative * typical + absolute
        allowed = picked(errors.allowed)
        tolerance = (relative + resolution.relative) * size + (relative * typical + FLOAT32.tiny)
        tolerance += picked(resolution.absolute)
        tolerance += allowed * (typical / right_typical if right_typical else 1)
        # What the verdict excused, such as a NaN that came in, says nothing either way.
        error = distance(picked(self.expected), picked(self.actual))
        tolerance[(error > allowed) & ~picked(errors.wrong)] = np.inf
        return tolerance

    @cached_property
    def _typical_sizes(self) -> tuple[float, float]:
        is_comparable = self.errors is not None
        return typical_size(self.actual), typical_size(self.expected) if is_comparable else 0.0


def _rms(values: Array) -> float:
    return math.sqrt(np.square(values).mean(dtype=np.float64))

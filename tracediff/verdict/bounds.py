"""From an operator, its inputs and the run's profile to the allowed error.

Nothing here sees the backend's output, so that output cannot choose its own tolerance.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np

from tracediff.core.dtypes import Array
from tracediff.core.light_dataclass import light_dataclass
from tracediff.core.precision import EXACT, FLOAT32, Precision
from tracediff.verdict import magnitudes
from tracediff.verdict.allowance import Allowance, Block, finite_or_zero, noise
from tracediff.verdict.operation import Operation
from tracediff.verdict.plain_loops import plain_loop_allowance
from tracediff.verdict.profile import Profile
from tracediff.verdict.rules import Rule
from tracediff.verdict.shortcuts import SHORTCUTS, likely_winograd, textbook_winograd

# The root mean square error that a narrow type, such as fp16, is allowed, in eps of that type. It
# is about twice that of one rounding to nearest, which is 0.21.
_NARROW_DEVIATION = 0.45
# How far one element may be off, as a multiple of that root mean square.
_NARROW_PEAK = 5.5
# The relative error that all elements may share, in eps. Rounding toward zero shrinks a value by
# 0.36 eps on average, and a product has two such roundings that the dump does not show.
_NARROW_BIAS = 0.8
# The share of a worst-case allowance that perturbed replays use as their noise. No real kernel is
# at its worst in every element.
_LIKELY_SHARE = 1 / 5
# Rounding never excuses a relative error past the larger of these two, a share and a number of eps,
# since that much could hide a fault.
_MOST_BELIEVED = 0.05
_MOST_BELIEVED_EPS = 16


@light_dataclass
class Bound:
    rule: Rule
    operation: Operation
    profile: Profile
    # What the backend computes this node in.
    precision: Precision
    # Whether that is less than the model's type, so that even a move rounds.
    narrowed: bool

    def allowance(self, block: Block = (), thorough: bool = True) -> Allowance:
        """What rounding and the accepted shortcuts can explain.

        Unless `thorough`, it leaves out the terms that are costly and seldom needed.
        """
        operation = self.operation
        part = operation.of_block(block, self.rule.is_elementwise) if block else None
        if part is not None:
            return replace(self, operation=part).allowance((), thorough)
        whole = self._thorough if thorough else self._quick
        return whole.of_block(block, operation.result.shape)

    def likely_error(self) -> Array | float:
        """The error that the node usually adds, for each element.

        Perturbed replays add noise of this size to an undumped result. It leaves out the rounding
        of a narrow result, which is added when a node reads it.
        """
        if self.precision is EXACT or self.rule.picks or self.rule.is_exact:
            return 0.0
        if self.rule.is_plain_product:
            # Ten times what one accumulator loses, as its roundings add up by chance.
            steps = self._wide_eps * (self.terms + self.rule.limit) ** 0.5
            error = steps * np.hypot(self.size, self.random_terms) + likely_winograd(self)
        else:  # The typical size is a margin, and would swamp the small values.
            error = self._wide(self.operation.typical if self.rule.nudge else 0.0) * _LIKELY_SHARE
            error += plain_loop_allowance(self.rule, self.operation, self.terms, is_noise=True)
        if self.precision.is_narrow and self.has_inner_steps:
            error += self._narrow.deviation
        shortcuts = self._shortcuts
        return (
            error
            + np.maximum(shortcuts.deviation, shortcuts.peak * _LIKELY_SHARE)
            + shortcuts.fixed
        )

    def one_rounding(self) -> Allowance:
        """The allowance for rounding the result once to a narrow type."""
        return self._narrow_noise(self.size)

    @cached_property
    def terms(self) -> float:
        operation = self.operation
        shapes = [getattr(value, "shape", ()) for value in operation.inputs]
        return self.rule.count_terms(operation.node, shapes, operation.result.shape)

    @property
    def least_peak(self) -> float:
        """A `Scan.peak` that is always allowed, and so passes with no bound for each element."""
        if self.rule.is_exact or self.precision is EXACT:
            return 0.0
        wide = self._wide_eps * (self.rule.limit + self.rule.length_limit(self.terms))
        return wide + self.precision.is_narrow * self.precision.eps / 2

    @property
    def most_believed(self) -> float:
        """The relative error past which rounding is no explanation, however it is amplified."""
        return max(_MOST_BELIEVED, _MOST_BELIEVED_EPS * self.precision.eps)

    @property
    def has_inner_steps(self) -> bool:
        """Whether a narrow kernel may round on the way, and not only its result."""
        is_arithmetic = self.rule.magnitude in (magnitudes.of_result, magnitudes.of_operands)
        is_sum = self.rule.magnitude is magnitudes.of_terms
        return bool(self.rule.nudge) or not (is_arithmetic or is_sum)

    @cached_property
    def size(self) -> Array:
        return finite_or_zero(np.abs(self.operation.result))

    @cached_property
    def random_terms(self) -> Array:
        """The root of the summed squares of each element's terms.

        If each term has an independent relative error e, the sum is off by about e times this.
        """
        if self.rule.is_plain_product:
            return finite_or_zero(magnitudes.of_random_terms(self.operation))
        return self._magnitude / max(self.terms, 1) ** 0.5

    @cached_property
    def _quick(self) -> Allowance:
        precision = self.precision
        if precision is EXACT:
            return Allowance()
        # The spacing of denormals. Flushing them is one of the other right answers.
        spacing = precision.tiny * precision.eps
        if self.rule.is_exact:
            return Allowance(precision.eps * self.size + spacing if self.narrowed else 0.0)
        wide = Allowance(self._wide(self.operation.typical) + spacing).plus(self._shortcuts)
        return wide.plus(self._narrow) if precision.is_narrow else wide

    @cached_property
    def _thorough(self) -> Allowance:
        if self.precision is EXACT or self.rule.is_exact:
            return self._quick
        plain_loop = plain_loop_allowance(self.rule, self.operation, self.terms)
        return self._quick.plus(Allowance(plain_loop + textbook_winograd(self.operation)))

    @cached_property
    def _shortcuts(self) -> Allowance:
        total = Allowance()
        for name in sorted(self.profile.shortcuts):
            if SHORTCUTS[name].applies_to(self.operation.node):
                total = total.plus(SHORTCUTS[name].allowance(self))
        return total

    @cached_property
    def _magnitude(self) -> Array:
        return np.maximum(finite_or_zero(self.rule.magnitude(self.operation)), self.size)

    @property
    def _wide_eps(self) -> float:
        """The eps of the node's inner steps, which narrow kernels do in float32."""
        return min(self.precision.eps, FLOAT32.eps)

    def _wide(self, typical: float) -> Array:
        limit = self._wide_eps * self.rule.limit
        length_limit = self._wide_eps * self.rule.length_limit(self.terms)
        # Scaled first, since a mask at the type's limit would overflow.
        return limit * self._magnitude + length_limit * self.size + (limit + length_limit) * typical

    @cached_property
    def _narrow(self) -> Allowance:
        if self.rule.is_plain_product:
            scale = np.hypot(self.size, 2**0.5 * self.random_terms)
        elif self.has_inner_steps:
            scale = np.minimum(self._magnitude, self.size + self.operation.typical)
            scale = scale + bool(self.rule.nudge) * self.operation.typical
        else:
            scale = self.size
        return self._narrow_noise(scale)

    def _narrow_noise(self, scale: Array) -> Allowance:
        eps = self.precision.eps
        return noise(_NARROW_DEVIATION * eps * scale, _NARROW_PEAK, _NARROW_BIAS * eps)

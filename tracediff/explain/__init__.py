"""Saying what a faulty node did wrong.

A *hypothesis* is a guess, such as "the bias is left out", that can be run. It is stated only if it
reproduces the backend's output. search.py lists the kinds of hypothesis and tries them, target.py
tests each one, and suspect.py runs the node as a hypothesis would have it. Where none fits,
patterns.py describes the wrong elements instead. Each other file has one family of hypotheses, or a
part that several share.
"""

from __future__ import annotations

import numpy as np

from tracediff.core.forms import as_array
from tracediff.explain.excerpt import excerpt
from tracediff.explain.hypothesis import Budget, ignoring_failed_guesses
from tracediff.explain.patterns import other_shape, pattern, pattern_of_huge, with_nan_or_inf
from tracediff.explain.search import Search
from tracediff.explain.target import Target, WrongElements
from tracediff.verdict.case import Case, Explanation

# The CPU time for hypotheses. One cause gets at most a share of what is left, to save some for the
# others. When none is left, causes get only patterns.
_SECONDS_FOR_ALL = 20.0
_SECONDS_FOR_ONE = 3.0
_SHARE_FOR_ONE = 1 / 4
# In elements. The search holds about ten copies of the tensor, so a huge one is explained from an
# excerpt. If its node cannot compute an excerpt, the whole is still searched up to the second size.
_HUGE = 1 << 22
_LARGEST_SEARCHED = 1 << 24
# With no more wrong elements than this in a huge tensor, only their places are described.
_FEW_WRONG = 16
# From this size on, an excerpt is searched first, to learn which kind of hypothesis to begin with.
_LARGE = 1 << 20


class Explainer:
    """Explains the causes of one comparison, within one time budget."""

    def __init__(self) -> None:
        self._seconds_left = _SECONDS_FOR_ALL
        self._search: Search | None = None

    def explain(self, case: Case) -> Explanation | None:
        size, residual = as_array(case.actual).size, case.residual
        if not size or (residual is None and size > _LARGEST_SEARCHED):
            text = other_shape(case)
            return Explanation(text, is_reproduced=False) if text else None
        with np.errstate(all="ignore"), ignoring_failed_guesses():
            if residual is not None and size > _HUGE:
                count = np.count_nonzero(residual.wrong)
                if count > _FEW_WRONG and (part := excerpt(case, residual)):
                    return self._from_excerpt(*part) or pattern_of_huge(case, residual)
                if count <= _FEW_WRONG or size > _LARGEST_SEARCHED:
                    return pattern_of_huge(case, residual)
            errors = None if residual is None else WrongElements(residual.wrong, residual.allowed)
            target = Target(case, errors)
            lead = excerpt(case, residual) if residual is not None and size >= _LARGE else None
            found = self._hypothesis(target, lead[1] if lead else None)
            return with_nan_or_inf(found, target) if found else pattern(target)
        return None

    def _from_excerpt(self, window: str, target: Target) -> Explanation | None:
        found = self._hypothesis(target)
        return found and found._replace(text=f"in {window}, the part examined: {found.text}")

    def _hypothesis(self, target: Target, lead: Target | None = None) -> Explanation | None:
        if self._seconds_left <= 0:
            return None
        self._search = self._search or Search(target.case.replay)
        budget = Budget(min(_SECONDS_FOR_ONE, self._seconds_left * _SHARE_FOR_ONE))
        found = self._search.explanation(target, budget, lead)
        self._seconds_left -= budget.spent
        return found

"""Saying what a faulty node did wrong; docs/methods.md lists what is tried."""

from __future__ import annotations

import numpy as np

from tracediff.core.forms import as_array
from tracediff.explain.excerpt import excerpt
from tracediff.explain.hypothesis import Budget, dropping_misfits
from tracediff.explain.patterns import other_shape, pattern, pattern_of_huge, with_symptom
from tracediff.explain.search import Search
from tracediff.explain.target import Errors, Target
from tracediff.verdict.case import Case, Explanation

# CPU time for hypotheses. Each cause gets only a share of what is left, to save some for the rest.
_SECONDS_FOR_ALL = 20.0
_SECONDS_FOR_ONE = 3.0
_SHARE_FOR_ONE = 1 / 4
# In elements. The search holds about ten copies of the tensor, so a huge one is explained from
# an excerpt. Where there is none, one that is widely wrong is still searched up to the second size.
_HUGE = 1 << 22
_LARGEST_SEARCHED = 1 << 24
_FEW_WRONG = 16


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
        with np.errstate(all="ignore"), dropping_misfits():
            if residual is not None and size > _HUGE:
                count = np.count_nonzero(residual.wrong)
                if count > _FEW_WRONG and (part := excerpt(case, residual)):
                    return self._from_excerpt(*part) or pattern_of_huge(case, residual)
                if count <= _FEW_WRONG or size > _LARGEST_SEARCHED:
                    return pattern_of_huge(case, residual)
            errors = None if residual is None else Errors(residual.wrong, residual.allowed)
            target = Target(case, errors)
            found = self._hypothesis(target)
            return with_symptom(found, target) if found else pattern(target)
        return None

    def _from_excerpt(self, window: str, target: Target) -> Explanation | None:
        found = self._hypothesis(target)
        return found and found._replace(text=f"in {window}, the part examined: {found.text}")

    def _hypothesis(self, target: Target) -> Explanation | None:
        if self._seconds_left <= 0:
            return None
        self._search = self._search or Search(target.case.replay)
        budget = Budget(min(_SECONDS_FOR_ONE, self._seconds_left * _SHARE_FOR_ONE))
        found = self._search.explanation(target, budget)
        self._seconds_left -= budget.spent
        return found

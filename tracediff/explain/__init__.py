"""Saying what a faulty node did wrong; docs/explanations.md lists what is tried."""

from __future__ import annotations

import numpy as np

from tracediff.core.forms import as_array
from tracediff.explain.hypothesis import Budget
from tracediff.explain.patterns import pattern
from tracediff.explain.search import Search
from tracediff.verdict.case import Case
from tracediff.verdict.judgement import Explanation

# Of CPU time, for hypotheses. A cause gets a share of what is left, so that later ones get some.
_SECONDS_FOR_ALL = 20.0
_SECONDS_FOR_ONE = 3.0
_SHARE_FOR_ONE = 1 / 4


class Explainer:
    """Explains the causes of one comparison, within one time budget."""

    def __init__(self) -> None:
        self._seconds_left = _SECONDS_FOR_ALL
        self._search: Search | None = None

    def explain(self, case: Case) -> Explanation | None:
        with np.errstate(all="ignore"):
            return self._hypothesis(case) or pattern(case)

    def _hypothesis(self, case: Case) -> Explanation | None:
        if self._seconds_left <= 0 or not as_array(case.actual).size:
            return None
        self._search = self._search or Search(case.replay)
        budget = Budget(min(_SECONDS_FOR_ONE, self._seconds_left * _SHARE_FOR_ONE))
        found = self._search.hypothesis(case, budget)
        self._seconds_left -= budget.spent
        return found

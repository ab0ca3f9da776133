"""Saying what a faulty node did wrong; docs/explanations.md lists what is tried."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tracediff.core.forms import as_array
from tracediff.explain.hypothesis import Budget
from tracediff.explain.patterns import pattern
from tracediff.explain.search import Search
from tracediff.verdict.case import Case

# Of CPU time, for hypotheses. A cause gets a share of what is left, so that later ones get some.
_SECONDS_FOR_ALL = 20.0
_SECONDS_FOR_ONE = 3.0
_SHARE_FOR_ONE = 1 / 4


class Explanation(NamedTuple):
    text: str
    # True for a hypothesis that reproduces the backend's output, False for a pattern.
    is_reproduced: bool


class Explainer:
    """Explains the causes of one comparison, within one time budget."""

    def __init__(self) -> None:
        self._seconds_left = _SECONDS_FOR_ALL
        self._search: Search | None = None

    def explain(self, case: Case) -> Explanation | None:
        with np.errstate(all="ignore"):
            if text := self._hypothesis(case):
                return Explanation(text, True)
            text = pattern(case)
        return Explanation(text, False) if text else None

    def _hypothesis(self, case: Case) -> str | None:
        if self._seconds_left <= 0 or not as_array(case.actual).size:
            return None
        self._search = self._search or Search(case.replay)
        budget = Budget(min(_SECONDS_FOR_ONE, self._seconds_left * _SHARE_FOR_ONE))
        text = self._search.hypothesis(case, budget)
        self._seconds_left -= budget.spent
        return text

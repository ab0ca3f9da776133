"""Saying what a faulty node did wrong."""

from __future__ import annotations

from typing import NamedTuple

from tracediff.verdict.case import Case


class Explanation(NamedTuple):
    text: str
    # True for a hypothesis that reproduces the backend's output, False for a pattern.
    is_reproduced: bool


class Explainer:
    """Explains the causes of one comparison, within one time budget."""

    def explain(self, case: Case) -> Explanation | None:
        return None

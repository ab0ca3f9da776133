"""A guess at what a backend did, and the time that guessing may take."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from tracediff.core.dtypes import Value

# What numpy raises where a guess does not suit a node's shapes or types. The backend's tensors may
# have any of those, and a guess that fails must not cost the verdict. The tests empty this list, so
# that it hides no bug.
GUESS_ERRORS: tuple[type[Exception], ...] = (ArithmeticError, LookupError, TypeError, ValueError)


def ignoring_failed_guesses() -> suppress:
    return suppress(*GUESS_ERRORS)


class Hypothesis(NamedTuple):
    """One guess at what the backend did."""

    text: str
    # Computes what the backend would have given: a tuple of all the node's outputs, or the wrong
    # output alone. It gives None if the guess cannot be run.
    output: Callable[[], Value]
    # Hypotheses of one group say the same thing, so only one of them is ever stated.
    group: str = ""
    # Whether a number in it was fitted to the backend's output, which takes more evidence.
    is_fitted: bool = False
    # The extra evidence that it needs because it was picked from many: log2 of their number.
    choice_bits: float = 0
    # Whether it only describes the values, and so cannot be true by coincidence.
    is_literal: bool = False
    # Whether it is a loss of precision, and not a mistake in the logic.
    is_rounding: bool = False
    # For one that changes only a part of the output, the words that name that part.
    where: str = ""


class OutOfTime(Exception):
    pass


class Budget:
    """Counts this thread's CPU time, so that a busy machine finds what an idle one does."""

    def __init__(self, seconds: float) -> None:
        self._start = time.thread_time()
        self._seconds = seconds

    @property
    def spent(self) -> float:
        return time.thread_time() - self._start

    def share(self, fraction: float) -> Budget:
        """A smaller budget, whose time counts against this one too."""
        return Budget(fraction * (self._seconds - self.spent))

    def check(self) -> None:
        """Raises OutOfTime once the time is spent."""
        if self.spent >= self._seconds:
            raise OutOfTime

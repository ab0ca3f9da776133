"""A guess at what a backend did, and the time that guessing may take."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from tracediff.core.dtypes import Value

# What numpy raises where a guess does not fit a node's shapes or types. The backend's tensors may
# have any, and a guess that fails must not cost the verdict. The tests let none of these pass.
MISFITS: tuple[type[Exception], ...] = (ArithmeticError, LookupError, TypeError, ValueError)


def dropping_misfits() -> suppress:
    return suppress(*MISFITS)


class Hypothesis(NamedTuple):
    text: str
    # What it implies: a tuple of all the node's outputs, or a value for the wrong output alone.
    # None if it cannot run.
    output: Callable[[], Value]
    # Hypotheses of one group say the same thing, so only one of them is ever stated.
    group: str = ""
    # Whether a number in it was fitted to the backend's output, which takes more evidence.
    is_fitted: bool = False
    # For one that was picked from many, the bits of evidence that the choice uses up.
    choice_bits: float = 0
    # Whether it only describes the values, and so cannot be true by coincidence.
    is_literal: bool = False
    # Whether it is a loss of precision, not a slip.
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

    def check(self) -> None:
        if self.spent >= self._seconds:
            raise OutOfTime

"""A guess at what a backend did, and the time that guessing may take."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tracediff.core.dtypes import Value, format_shape


class Hypothesis(NamedTuple):
    text: str
    # The output that it implies; None if it cannot run.
    output: Callable[[], Value]
    # Hypotheses of one group say the same thing, so only one of them is ever stated.
    group: str = ""
    # Whether a number in it was fitted to the backend's output, which takes more evidence.
    is_fitted: bool = False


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


def shown(value: Any) -> str:
    """A setting as explanations write it."""
    if isinstance(value, list):
        return format_shape(map(shown, value))
    if isinstance(value, float | np.floating):
        # The fewest digits that name the float32.
        return repr(float(str(np.float32(value)))).removesuffix(".0")
    return str(value)

"""The detail of `compare --table`."""

from __future__ import annotations

import math

import numpy as np

from tracediff.core.dtypes import Array, computable
from tracediff.core.report import Statistics
from tracediff.core.scan import Scan
from tracediff.verdict.residual import distance, element


def statistics(expected: Array, actual: Array, found: Scan) -> Statistics | None:
    if not expected.size:
        return None
    expected, actual = computable(expected), computable(actual)
    with np.errstate(all="ignore"):
        error = distance(expected, actual)
        return Statistics(
            largest=element(expected, actual, int(error.argmax())),
            smallest=element(expected, actual, int(error.argmin())),
            mean_difference=float(error.mean(dtype=np.float64)),
            sqnr_db=-20 * math.log10(found.relative) if found.relative else math.inf,
        )

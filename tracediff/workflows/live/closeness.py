"""When the outputs of two runs are so near that one verdict must serve for both.

Judging outputs alone replays the whole model several times, so this also saves much time.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import numpy as np

from tracediff.core.dtypes import Value, is_floats
from tracediff.core.forms import as_array, form_difference
from tracediff.core.report import Report
from tracediff.core.scan import scan
from tracediff.core.source import Source, Unjudgeable
from tracediff.trace.reader import Trace
from tracediff.workflows.live.judge import LiveJudge

Tensors = Mapping[str, Value]

# Results this many eps apart are the same result, but for the order of a last few operations.
_SAME = 8
# The largest error that needs no closer look, as a scan's peak. It is what the scan of a dump
# clears in an output that has come through many nodes.
_ROUNDING_PEAK = 64 * float(np.finfo(np.float32).eps)
# Of two right runs, one may be this many times as far off as the other.
_DRIFTS_VARY = 2
# A drift in relative L2 that no float type's rounding gives, unless the model amplifies it.
_CHAOTIC = 0.05


def are_the_same(one: Tensors, other: Tensors, names: Iterable[str]) -> bool:
    try:
        return all(
            name in one and name in other and _same(one[name], other[name]) for name in names
        )
    except Unjudgeable:
        return False


def is_as_right(untouched: Tensors, exposed: Source, report: Report, judge: LiveJudge) -> bool:
    """Whether the untouched model's outputs share the verdict, `report`, of the exposed run.

    They do if they are the same. If the exposed run is right node by node, its distance from the
    trace also shows what rounding does to this model. A fusion may then move a float32 output by
    about as much again, but by no more than the scan of a dump lets pass.
    """
    trace = judge.trace
    if are_the_same(untouched, exposed, trace.outputs):
        return True
    # Pieces show no drift, and a stated tolerance is measured from the trace alone.
    if not report.passed or report.causes or exposed.is_cut or judge.options.tolerance:
        return False
    try:
        return all(
            name in untouched
            and name in exposed
            and _differs_by_rounding(untouched[name], exposed[name], trace[name])
            for name in trace.outputs
        )
    except Unjudgeable:
        return False


def is_lost_in_drift(untouched: Tensors, exposed: Report, trace: Trace) -> bool:
    """Whether the outputs are far off, but no further than a run that is right node by node.

    Some models grow rounding without bound, as where the phase of a faint signal flips. Their
    outputs then say nothing about a fusion, and a replay of the whole model would blame one.
    """
    drifts = {drift.output: drift.difference.relative for drift in exposed.drift}
    if exposed.causes or not _CHAOTIC < max(drifts.values(), default=0.0) < math.inf:
        return False
    try:
        for name in trace.outputs:
            if name not in untouched or form_difference(trace[name], untouched[name]):
                return False
            off = scan(as_array(trace[name]), as_array(untouched[name])).relative
            if not off <= _DRIFTS_VARY * drifts.get(name, 0.0):
                return False
    except Unjudgeable:
        return False
    return True


def are_plainly_right(outputs: Tensors, expected: Tensors) -> bool:
    """Whether every output is so near to the reference's that it needs no replay."""
    try:
        return all(_is_plainly_right(outputs.get(name), right) for name, right in expected.items())
    except Unjudgeable:
        return False


def _same(one: Value, other: Value) -> bool:
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_same, one, other))
    if not isinstance(one, np.ndarray) or not isinstance(other, np.ndarray):
        return type(one) is type(other) and one == other
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    if np.array_equal(one, other):
        return True
    if one.dtype not in (np.float32, np.float64):
        return False
    tolerance = _SAME * np.finfo(one.dtype).eps
    # A few elements mostly show a difference, at a small part of the cost.
    parts = (one.flat[:256], other.flat[:256]), (one, other)
    return all(np.allclose(a, b, tolerance, 0, equal_nan=True) for a, b in parts)


def _differs_by_rounding(untouched: Value, exposed: Value, right: Value) -> bool:
    if _same(untouched, exposed):
        return True
    values = untouched, exposed, right
    if not all(is_floats(v) and (v.dtype, v.shape) == (np.float32, right.shape) for v in values):
        return False
    gap = scan(exposed, untouched)
    if gap.stand_ins or not gap.peak <= _ROUNDING_PEAK:
        return False
    drift = scan(right, exposed)
    return gap.peak <= _DRIFTS_VARY * drift.peak and gap.relative <= _DRIFTS_VARY * drift.relative


def _is_plainly_right(found: Value, right: Value) -> bool:
    if not isinstance(found, np.ndarray) or not isinstance(right, np.ndarray):
        return False
    if found.shape != right.shape or is_floats(found) != is_floats(right):
        return False
    if not is_floats(right):
        return np.array_equal(found, right)
    off = scan(right, found)
    return off.peak <= _ROUNDING_PEAK and not off.stand_ins

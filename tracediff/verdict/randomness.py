"""Random operators: their values are free, but not their shape, type, range or finiteness."""

from __future__ import annotations

import numpy as np

from tracediff.core.dtypes import Array, Value, computable
from tracediff.core.forms import form_difference
from tracediff.core.source import Unjudgeable
from tracediff.verdict.case import Case

# Chance gives a normal value this far from the mean once in 1e15 draws.
_MOST_DEVIATIONS = 8


class IsRandom(Unjudgeable):
    """The tensor is one that its random operator could have given."""


def nearest_possible(case: Case) -> Value | None:
    """The result nearest to the backend's that the node could have drawn.

    None for a node that only has a random operator inside.
    """
    node, expected = case.run.node, case.expected
    if not node.op.startswith(("Random", "Bernoulli", "Multinomial", "Dropout")) or node.domain:
        return None
    if form_difference(expected, case.actual):
        return expected
    actual = computable(case.actual)
    possible = _nearest(case, actual)
    return np.where(np.isnan(actual), expected, possible.astype(expected.dtype))


def _nearest(case: Case, actual: Array) -> Array:
    node, inputs = case.run.node, case.run.inputs
    setting = node.attributes.get
    if node.op.startswith("RandomUniform"):
        return np.clip(actual, *sorted((setting("low", 0), setting("high", 1))))
    if node.op.startswith("RandomNormal"):
        reach = _MOST_DEVIATIONS * abs(setting("scale", 1))
        return np.clip(actual, setting("mean", 0) - reach, setting("mean", 0) + reach)
    x = computable(inputs[0])
    if node.op == "Bernoulli":
        return np.where((x <= 0) | (x >= 1), x >= 1, actual > 0.5)
    if node.op == "Multinomial":
        classes = np.clip(actual, 0, x.shape[1] - 1)
        is_impossible = np.isneginf(np.take_along_axis(x, classes, 1))
        return np.where(is_impossible, case.expected, classes)
    if case.output:  # Dropout's mask.
        return actual
    mask = case.replay.backend.find(node.outputs[1]) if any(node.outputs[1:]) else None
    kept = mask.value if mask and np.shape(mask.value) == x.shape else actual != 0
    ratio = 0.5 if len(inputs) < 2 or inputs[1] is None else inputs[1].item()
    return np.asarray(x * (kept != 0) / (1 - ratio))

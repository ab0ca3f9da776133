"""Hypotheses: a normalisation whose mean or deviation is worked out in another way."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from tracediff.core.dtypes import Array, Value, computable
from tracediff.explain.hypothesis import Hypothesis
from tracediff.explain.suspect import Suspect
from tracediff.explain.target import Target
from tracediff.explain.wording import shown

_UNCENTRED = ("RMSNormalization", "SimplifiedLayerNormalization")
_BY_CHANNEL = ("InstanceNormalization", "GroupNormalization", "BatchNormalization")
# Other ways to get the divisor from the variance and the epsilon.
_DEVIATIONS: dict[str, Callable[[Array, float], Array]] = {
    "epsilon is added outside the square root": lambda v, epsilon: np.sqrt(v) + epsilon,
    "the square root of the variance is not taken": lambda v, epsilon: v + epsilon,
}


class Normalisation:
    """The input as rows that each have one mean and one variance."""

    def __init__(self, suspect: Suspect, x: Array) -> None:
        self.suspect, op = suspect, suspect.node.op
        self.epsilon = suspect.attributes.get("epsilon", np.float32(1e-5))
        self.is_centred = op not in _UNCENTRED
        if op in _BY_CHANNEL:
            count = len(x) * suspect.attributes.get("num_groups", x.shape[1])
        else:
            count = math.prod(x.shape[: suspect.attributes.get("axis", -1)])
        self.rows = computable(x).reshape(count, -1)
        self.mean = self.rows.mean(1, keepdims=True) * self.is_centred
        self.variance = np.square(self.rows - self.mean).mean(1, keepdims=True)
        self.is_given = op == "BatchNormalization"
        if self.is_given:
            self.mean, self.variance = (
                np.tile(computable(suspect.inputs[at]), len(x)).reshape(-1, 1) for at in (3, 4)
            )

    @classmethod
    def of(cls, suspect: Suspect) -> Normalisation | None:
        x, op = suspect.operands.get(0), suspect.node.op
        if x is None or x.ndim < 1 + (op in _BY_CHANNEL):
            return None
        return cls(suspect, x) if op in ("LayerNormalization", *_UNCENTRED, *_BY_CHANNEL) else None

    def output(self, mean: Array | float, variance: Array, deviation: Array | None = None) -> Value:
        """The cause's tensor, if the node normalised with these statistics."""
        x = self.suspect.operands[0]
        deviation = np.sqrt(variance + self.epsilon) if deviation is None else deviation
        scale, bias = (computable(self.suspect.operands.get(at, np.zeros(1, "f"))) for at in (1, 2))
        if self.suspect.node.op in _BY_CHANNEL:
            scale, bias = (
                np.repeat(v, x.shape[1] // v.size).reshape(-1, *[1] * (x.ndim - 2))
                for v in (scale, bias)
            )
        standard = ((self.rows - mean) / deviation).reshape(x.shape)
        return self.suspect.with_output(lambda: standard * scale + bias)()

    def weighted_forms(self) -> dict[str, Callable[[Array], Value]]:
        """For each sum that may miscount its terms, the output as a function of their weights."""

        def output(in_mean: bool, in_variance: bool, recounts: bool, weights: Array) -> Value:
            shares = weights / (weights.sum() if recounts else weights.size)
            mean = (self.rows * shares).sum(1, keepdims=True) if in_mean else self.mean
            squares = np.square(self.rows - mean) * (shares if in_variance else 1 / weights.size)
            return self.output(mean, squares.sum(1, keepdims=True))

        if self.is_given:
            return {}
        whole = "the mean and the variance" if self.is_centred else "the mean of squares"
        forms = {f" in {whole}": (self.is_centred, True, False)}
        forms[f" in {whole}, and in their count"] = (self.is_centred, True, True)
        if self.is_centred:
            forms |= {
                " in the variance": (False, True, False),
                " in the mean": (True, False, False),
            }
        return {remark: partial(output, *flags) for remark, flags in forms.items()}


def other_statistics(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    if (norm := Normalisation.of(suspect)) is None:
        return
    rows, mean, variance, count = norm.rows, norm.mean, norm.variance, norm.rows.shape[1]
    own_mean, own_variance = rows.mean(1, keepdims=True), rows.var(1, keepdims=True)
    squares = own_variance + np.square(own_mean)
    forms: dict[str, tuple[Array | float, Array]] = {}
    if norm.is_given:
        forms["behaves as InstanceNormalization: it uses the input's own mean and variance"] = (
            own_mean,
            own_variance,
        )
    elif norm.is_centred:
        forms["behaves as RMSNormalization: the mean is not subtracted"] = 0, squares
        forms["the variance is the mean of squares: the mean is not subtracted"] = mean, squares
    else:
        forms["behaves as LayerNormalization: the mean is subtracted"] = own_mean, own_variance
        forms["the mean of squares is taken about the mean, as a variance"] = 0, own_variance
    if not norm.is_given:
        unbiased = variance * count / np.float32(count - 1)
        forms["the variance is divided by n - 1, not n"] = mean, unbiased
        forms["the sum of squares is not divided by n"] = mean, variance * count
    x = rows.reshape(suspect.operands[0].shape)
    for part, size in ("row", 1), ("sample", max(len(rows) // len(x), 1)):
        text = f"the first {part}'s mean and variance are used for every {part}"
        forms[text] = np.resize(mean[:size], mean.shape), np.resize(variance[:size], mean.shape)
    everything = tuple(range(x.ndim))
    others = [*(everything[first:] for first in everything), (0, *everything[2:]), everything[1:2]]
    for axes in dict.fromkeys(others) if norm.is_centred and not suspect.is_heavy else ():
        over = (
            np.broadcast_to(f(x, axes, keepdims=True), x.shape).reshape(rows.shape)
            for f in (np.mean, np.var)
        )
        forms[f"the mean and the variance are taken over axes {shown(list(axes))}"] = (
            next(over),
            next(over),
        )
    for text, statistics in forms.items():
        yield Hypothesis(text, partial(norm.output, *statistics), "statistics")
    for text, deviation in _DEVIATIONS.items():
        yield Hypothesis(
            text, partial(norm.output, mean, variance, deviation(variance, norm.epsilon))
        )
    if norm.is_centred and not norm.is_given:
        yield from _one_pass(norm)


def _one_pass(norm: Normalisation) -> Iterator[Hypothesis]:
    """What is left after the cancellation depends on the order of the sums."""
    rows = norm.rows
    for total in (rows_in_order, partial(np.sum, axis=1, keepdims=True)):
        mean, squares = (total(terms) / rows.shape[1] for terms in (rows, rows * rows))
        variance = squares - mean * mean
        text = "the variance is taken as mean(x * x) - mean(x)^2, which cancels"
        text += " to below zero and gives NaN" if (variance + norm.epsilon < 0).any() else ""
        yield Hypothesis(text, partial(norm.output, mean, variance), "one pass")


def rows_in_order(rows: Array) -> Array:
    """Each row's sum, one term after another in the rows' own type."""
    return np.cumsum(rows, 1, rows.dtype)[:, -1:]

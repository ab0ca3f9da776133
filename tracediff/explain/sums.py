"""Hypotheses: terms of a sum are left out, counted twice, or read from the wrong place.

Each term of a sum is given a weight, which is 1 in the right result and 0 if it is left out. The
usual mistakes, such as a lost tail, are tried one by one. Where the effect of each term can be
computed, the weights are also solved for.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import numpy as np

from tracediff.core.dtypes import Array, Value
from tracediff.explain.held_output import as_dumped, worked_back
from tracediff.explain.hypothesis import Hypothesis
from tracediff.explain.suspect import Suspect
from tracediff.explain.target import Target
from tracediff.explain.terms import Terms, sums_in
from tracediff.explain.windows import padded_from_next_rows
from tracediff.explain.wording import listed, range_in_words, verb
from tracediff.explain.zones import log_ways

_WEIGHT_WORDS = {0: "left out", 2: "counted twice", -1: "subtracted, not added"}
_VECTOR_WIDTHS = (4, 8, 16, 32, 64, 128)
_LANE_COUNTS = (2, 4, 8, 16)
# The extra evidence for one of the usual mistakes, of which there are some thirty.
_USUAL_BITS = 5
# A term's effect may be learnt by a run without it. All such runs together may read this many
# elements, and each counts for this many more.
_MOST_WORK, _WORK_OF_A_RUN = 3e7, 2e4
_MOST_PADDED = 1 << 22
_MOST_FLIPS = 64
# In a sum of up to this many terms, every range of them is tried. That takes the square in time.
_LONGEST_WITH_RANGES = 1536


def miscounted_terms(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    if target.errors is None:
        return
    sums = [terms for terms in sums_in(suspect) if terms.count > 1]
    solvable = [terms for terms in sums if terms.products]
    held = solvable and (as_dumped(target) if suspect.is_last else worked_back(suspect, target))
    for terms in solvable if held else ():
        assert held and terms.products
        units = held.slack.flat[held.probes]
        error = (held.values.flat[held.probes] - held.right.flat[held.probes].astype(float)) / units
        if (products := terms.products(held.probes)) is not None:
            yield from _solved(terms, error, products / units[:, None])
    for terms in sums:
        for chosen, weight in _usual_mistakes(terms.count):
            yield _hypothesis(terms, chosen, weight, _USUAL_BITS)
    work = sum(value.size + _WORK_OF_A_RUN for value in suspect.operands.values())
    for terms in sums:
        if not (terms.products and held) and terms.count * work <= _MOST_WORK:
            yield from _solved(terms, target.gaps(target.expected), _effects(terms, target))
    for terms in sums:
        for width in (width for width in _LANE_COUNTS if terms.count > 2 * width):
            lanes = np.arange(terms.count) % width
            for lost in (lanes == 0, lanes == width - 1, lanes > 0, lanes >= width // 2):
                yield _hypothesis(terms, np.flatnonzero(lost), 0, _USUAL_BITS + 3)


def misread_terms(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    """A vector loop's tail that starts from the wrong place, or that runs on into the next row."""
    x, op = suspect.operands.get(0), suspect.node.op
    if x is None or not x.ndim or target.errors is None:
        return
    count = x.shape[-1]
    yield from _padded_lanes(suspect, x)
    if op in ("MatMul", "Gemm") and not suspect.attributes.get("transA"):
        every = np.arange(count)
        axes = {
            0: -1,
            1: -1 if suspect.attributes.get("transB") or suspect.inputs[1].ndim == 1 else -2,
        }
        for tail, (position, axis) in product(_tails(count), axes.items()):
            which = range_in_words(every[-tail:], count, "term", with_length=True)
            shifts = {"from its start": count - tail, "one index too early": 1}
            for how, shift in shifts.items():
                indices = every - shift * (every >= count - tail)
                read = suspect.with_input(
                    position, partial(suspect.operands[position].take, indices, axis)
                )
                yield Hypothesis(f"for {which}, {suspect.subject(position)} is read {how}", read)
    elif op.startswith("Reduce") and suspect.axes == (x.ndim - 1,):
        for extra in dict.fromkeys([1, *(-count % width or 1 for width in _VECTOR_WIDTHS[:3])]):
            text = f"it runs {extra} past the end of its {count:,} terms, into the next row"
            longer = partial(padded_from_next_rows, x, [*[(0, 0)] * (x.ndim - 1), (0, extra)])
            share = (count + extra) / count if op == "ReduceMean" else 1
            yield Hypothesis(text, suspect.with_input(0, partial(_times, longer, share)))


def _padded_lanes(suspect: Suspect, x: Array) -> Iterator[Hypothesis]:
    """The last vector is filled up with zeros, which are not neutral in a softmax or a maximum."""
    is_normalising = suspect.node.op in ("LayerNormalization", "RMSNormalization")
    axes = (x.ndim - 1,) if is_normalising else suspect.axes
    if len(axes) != 1 or x.dtype.kind == "O":
        return
    count = x.shape[axes[0]]

    def padded(extra: int) -> Value:
        changed = {
            at: np.pad(value, [(0, extra * (k == axes[0] - x.ndim)) for k in range(-value.ndim, 0)])
            for at, value in suspect.data_operands(3 if is_normalising else 1)
            if value.ndim
        }
        outputs = suspect.run(changed)
        return (
            outputs
            and suspect.with_output(lambda: outputs[0][*map(slice, suspect.outputs[0].shape)])()
        )

    widths = (width for width in _VECTOR_WIDTHS if x.size // count * width <= _MOST_PADDED)
    for extra in dict.fromkeys(-count % width or 1 for width in widths):
        text = f"its {count:,} terms are padded to {count + extra:,} with zeros, which count too"
        yield Hypothesis(text, partial(padded, extra))


def _times(values: Callable[[], Array], factor: float) -> Array:
    return values() * factor


def _tails(count: int) -> list[int]:
    """The likely lengths of a tail: mostly what a vector loop leaves over."""
    tails = [1, *(count % width for width in _VECTOR_WIDTHS), 2, 3, *_VECTOR_WIDTHS[:3], count // 2]
    return [tail for tail in dict.fromkeys(tails) if 0 < tail < count]


def _usual_mistakes(count: int) -> Iterator[tuple[Array, int]]:
    """A loop that stops early or starts late, and a vector loop whose tail is lost or overlaps."""
    every = np.arange(count)
    yield from ((every[-tail:], 0) for tail in _tails(count))
    yield from ((every[:1], 0), (every[:1], 2), (every[1:], 0), (every[:-1], 0), (every[-1:], 2))
    for width in _VECTOR_WIDTHS[:3]:
        if count > width and (tail := count % width):
            yield from ((every[-tail:], 2), (every[-width:-tail], 2))


def _hypothesis(terms: Terms, chosen: Array, weight: int, choice_bits: float) -> Hypothesis:
    weights = np.ones(terms.count, int)
    weights[chosen] = weight
    which = range_in_words(chosen, terms.count, terms.noun, with_length=True)
    if which is None and (kept := np.flatnonzero(weights)).size > 2 and not weight:
        rest = range_in_words(kept, terms.count, terms.noun, with_length=True)
        which = rest and f"all but {rest}"
    if which is None:
        which = f"{chosen.size:,} of {terms.count:,} {terms.noun}s ({listed(chosen)})"
        choice_bits = log_ways(terms.count, chosen.size)
    text = f"{which} {verb(chosen.size)} {_WEIGHT_WORDS[weight]}{terms.remark}"
    return Hypothesis(text, partial(terms.weighted, weights), "terms", choice_bits=choice_bits)


def _effects(terms: Terms, target: Target) -> Array | None:
    """What each term adds to each probed element, from one run without each term."""
    error, effects = target.gaps(target.expected), []
    for term in range(terms.count):
        gaps = target.gaps(terms.weighted((np.arange(terms.count) != term).astype(int)))
        if error is None or gaps is None:
            return None
        effects.append(gaps - error)
    return np.stack(effects, 1)


def _solved(terms: Terms, error: Array | None, effects: Array | None) -> Iterator[Hypothesis]:
    """The terms whose loss, doubling or negation comes closest to the error.

    `effects` has what each term adds: a row for each probed element, a column for each term.
    """
    if error is None or effects is None or not np.isfinite(effects + error[:, None]).all():
        return
    for weight in _WEIGHT_WORDS:
        chosen, misfit = _best_subset(effects * (weight - 1), error)
        # A sum that passes through a function, as in a softmax, is only nearly linear.
        if 0 < chosen.size < terms.count and misfit < np.linalg.norm(error) / 2:
            yield _hypothesis(terms, chosen, weight, math.log2(terms.count) + 3)


def _best_subset(effects: Array, error: Array) -> tuple[Array, float]:
    """The columns whose sum is nearest to the error: a good start, improved one flip at a time."""
    count, squares = effects.shape[1], np.square(effects).sum(0)
    starts = [np.zeros(count, bool)]
    for order in (slice(None), slice(None, None, -1)):
        misfits = np.square(error[:, None] - effects[:, order].cumsum(1)).sum(0)
        starts.append((np.arange(count) <= misfits.argmin())[order].copy())
    if count <= _LONGEST_WITH_RANGES:
        # The sum of terms i to j - 1 is column j less column i.
        sums = np.pad(effects.cumsum(1), [(0, 0), (1, 0)])
        products, gains = sums.T @ sums, 2 * error @ sums
        misfits = products.diagonal() + products.diagonal()[:, None] - 2 * products
        first, end = divmod(int(np.triu(misfits - gains + gains[:, None]).argmin()), count + 1)
        starts.append((first <= np.arange(count)) & (np.arange(count) < end))
    if count <= len(error):
        starts.append(np.linalg.lstsq(effects, error)[0] > 0.5)
    found = []
    for chosen in starts:
        left = error - effects @ chosen
        for _ in range(_MOST_FLIPS):
            signs = np.where(chosen, -1, 1)
            gains = 2 * signs * (left @ effects) - squares
            if gains[best := gains.argmax()] <= 0:
                break
            chosen[best] ^= True
            left -= signs[best] * effects[:, best]
        found.append((np.flatnonzero(chosen), float(np.linalg.norm(left))))
    return min(found, key=lambda entry: entry[1])

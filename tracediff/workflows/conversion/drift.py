"""How far a conversion has moved the graph's outputs, in the measure that suits each."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from scipy.special import log_softmax

from tracediff.core.dtypes import Array, Value, is_floats
from tracediff.core.forms import as_array, form_difference
from tracediff.core.graph import Node
from tracediff.core.report import Drift, Report
from tracediff.core.scan import INCOMPARABLE, scan
from tracediff.sources.converted.run import RANDOM, RecordedRun
from tracediff.sources.converted.source import ConvertedSource
from tracediff.sources.converted.tensors import PRODUCTS, as_float32, family, in_type_of

# A last axis this long, after batch and position, is a vocabulary.
_SMALLEST_VOCABULARY = 8000
# One of a few indices may well flip at a near tie.
_FEWEST_INDICES = 8
# Shorter rows are too noisy to stand for a token.
_SHORTEST_ROW = 8
_CACHE_WORDS = ("present", "past", "cache")


def ordered_outputs(run: RecordedRun) -> list[str]:
    """The main output first: logits before other results, and caches last."""
    return sorted(run.trace.outputs, key=lambda name: (is_cache(name), not is_logits(run, name)))


def is_cache(name: str) -> bool:
    return any(word in name.lower() for word in _CACHE_WORDS)


def is_logits(run: RecordedRun, name: str) -> bool:
    shape = run.info(name).shape
    if not run.holds_reals(name) or not shape or shape[-1] < 2 or 0 in shape:
        return False
    node = run.producers.get(name)
    is_projected = node is not None and family(node) in ("MatMul", "Add") and len(shape) == 3
    return "logit" in name.lower() or (is_projected and shape[-1] >= _SMALLEST_VOCABULARY)


def compare_logits(expected: Array, actual: Array) -> tuple[float, float, float]:
    """As means over the positions: top-1 agreement, KL, and the probability that has moved."""
    rows = [logits.reshape(-1, logits.shape[-1]) for logits in (expected, actual)]
    totals = np.zeros(3)
    with np.errstate(all="ignore"):
        for one, other in zip(*rows, strict=True):
            ours, theirs = (log_softmax(row.astype(np.float64)) for row in (one, other))
            chances = np.exp(ours)
            divergence = np.sum(chances * (ours - theirs), where=chances > 0)
            moved = np.abs(chances - np.exp(theirs)).sum() / 2
            totals += one.argmax() == other.argmax(), divergence, moved
    top_1, divergence, moved = map(float, totals / len(rows[0]))
    return top_1, math.inf if math.isnan(divergence) else max(divergence, 0.0), moved


def row_errors(expected: Array, actual: Array) -> Array:
    """The relative error of each row, such as a token's, so that no massive one hides the rest."""
    expected, actual = as_float32(expected), as_float32(actual)
    is_long = expected.ndim and expected.shape[-1] >= _SHORTEST_ROW
    is_counted = np.abs(expected) < 1e30
    with np.errstate(all="ignore"):
        sizes, errors = (
            np.square(np.where(is_counted, values, 0), dtype=np.float64)
            .reshape(-1, expected.shape[-1] if is_long else expected.size)
            .sum(1)
            for values in (expected, actual - expected)
        )
        # A row that is all but zero, as padding is, counts as a typical one.
        sizes = np.maximum(sizes, np.median(sizes) or sizes.mean())
        return np.nan_to_num(
            np.sqrt(np.where(errors == 0, 0, errors / sizes)), nan=np.inf, posinf=np.inf
        )


def add_conversion_drift(report: Report, source: ConvertedSource) -> None:
    """Give every output its drift, reached or not, and fail those that are more than half wrong."""
    origins = {drift.output: drift for drift in report.drift}
    choosers, random = _choosers(source), _random_tensors(source.original)
    report.is_conversion, report.drift = True, []
    ruined = []
    for name in filter(source.pairs.__contains__, ordered_outputs(source.original)):
        drift, wrong = _measure(source, name, choosers.get(name))
        if origin := origins.get(name):
            drift = replace(drift, began_at=origin.began_at, began_with=origin.began_with)
        report.drift.append(drift)
        if wrong and name not in random:
            ruined.append(f"{name} is more than half wrong: {wrong}")
        elif wrong:
            report.notes.append(f"{name} depends on a random operator, so its drift is not judged.")
    if ruined and not report.causes:
        more = f" So are {len(ruined) - 1:,} more outputs." * (len(ruined) > 1)
        report.failures.append(
            f"{ruined[0]}.{more} No node is faulty, but the rounding adds up. Keep the first "
            "nodes of the ranking in float32."
        )


def _measure(source: ConvertedSource, name: str, chooser: str | None) -> tuple[Drift, str | None]:
    """An output's drift, and how it is more than half wrong if it is."""
    expected = source.original[name]
    actual = in_type_of(source.pairs.shown(name), expected)
    form = form_difference(expected, actual)
    found = INCOMPARABLE if form else scan(as_array(expected), as_array(actual))
    drift = Drift(name, found.difference)
    if chooser or _holds_indices(expected):
        agreement, count = _agreement(source, chooser or name)
        is_wrong = agreement < 0.5 and count >= _FEWEST_INDICES
        wrong = f"only {agreement:.0%} of its indices agree" if is_wrong else None
        return replace(drift, agreement=agreement), wrong
    if form or math.isinf(found.largest):
        return drift, form or "it has NaN or Inf where the original has none"
    moved = 0.0
    if is_logits(source.original, name):
        top_1, divergence, moved = compare_logits(expected, actual)
        drift = replace(drift, top_1=top_1, kl=divergence)
    if not found.expected_square or not is_floats(expected):
        return drift, None
    if found.relative > 0.5:
        return drift, f"it is {found.relative:.0%} off in relative L2"
    if moved > 0.5:
        return drift, f"{moved:.0%} of its probability has moved to other tokens"
    typical = float(np.median(row_errors(expected, actual)))
    return drift, f"its typical row is {typical:.0%} off" if typical > 0.5 else None


def _holds_indices(value: Value) -> bool:
    return isinstance(value, np.ndarray) and not is_floats(value) and value.dtype.kind in "iub"


def _choosers(source: ConvertedSource) -> dict[str, str]:
    """For what is picked out by TopK's or NonMaxSuppression's indices, those indices.

    Two near-equal scores that change places reorder such a tensor, and L2 says nothing of it.
    """
    choosers: dict[str, str] = {}
    for node in source.original.nodes:
        indices = node.outputs[-1]
        if node.op in ("TopK", "NonMaxSuppression") and indices in source.pairs:
            choosers[indices] = indices
        elif family(node) not in PRODUCTS:
            for chooser in [choosers[name] for name in node.reads if name in choosers][:1]:
                choosers |= dict.fromkeys(node.outputs, chooser)
    return choosers


def _random_tensors(run: RecordedRun) -> set[str]:
    random: set[str] = set()
    for node in run.nodes:
        if node.op.startswith(RANDOM) or not random.isdisjoint(node.reads):
            random.update(node.outputs)
    return random


def _agreement(source: ConvertedSource, name: str) -> tuple[float, int]:
    """The share of the indices that both models give, and their number."""
    expected, actual = source.original[name], source.pairs.shown(name)
    node = source.original.producers.get(name)
    if not isinstance(actual, np.ndarray) or expected.ndim != actual.ndim:
        return 0.0, _FEWEST_INDICES
    if expected.shape == actual.shape and (
        not node or node.op not in ("TopK", "NonMaxSuppression")
    ):
        return (float(np.mean(expected == actual)) if expected.size else 1.0), expected.size
    ours, theirs = _choices(expected, node), _choices(actual, node)
    count = max(len(ours), len(theirs))
    return (len(ours & theirs) / count if count else 1.0), count


def _choices(indices: Array, node: Node | None) -> set[tuple[int, ...]]:
    """Without their order: for TopK each index with its row's number, and else each row."""
    if node and node.op == "TopK":
        rows = np.moveaxis(indices, node.attributes.get("axis", -1), -1)
        return {(*place[:-1], int(index)) for place, index in np.ndenumerate(rows)}
    rows = indices.T if node and node.op == "NonZero" else indices
    return {tuple(row.ravel().tolist()) for row in rows}

"""How far a conversion has moved the graph's outputs, in the measure that suits each."""

from __future__ import annotations

import math

import numpy as np

from tracediff.core.dtypes import Array, Value, computable, is_floats
from tracediff.core.forms import as_array, form_difference
from tracediff.core.graph import Node
from tracediff.core.report import Drift, Report
from tracediff.core.scan import INCOMPARABLE, scan
from tracediff.reference.ops.softmax import log_softmax
from tracediff.sources.converted.closeness import HUGE_MASK
from tracediff.sources.converted.families import PRODUCTS, family
from tracediff.sources.converted.run import RecordedRun, in_type_of
from tracediff.sources.converted.source import ConvertedSource

# A projection's output of three axes is taken for logits if its last axis is this long.
_SMALLEST_VOCABULARY = 8000
# An output with fewer indices never fails the run, since one may well flip at a near tie.
_FEWEST_INDICES = 8
# Shorter rows are too noisy to be measured one by one, so the tensor counts as one row.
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
    """Top-1 agreement, KL divergence, and the share of the probability that has moved.

    Each is a mean over the positions.
    """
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
    expected, actual = computable(expected), computable(actual)
    is_long = expected.ndim and expected.shape[-1] >= _SHORTEST_ROW
    is_counted = np.abs(expected) < HUGE_MASK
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
    """Give every output its drift, and fail the run if one is more than half wrong.

    That includes the outputs that the walk has not reached.
    """
    origins = {drift.output: drift for drift in report.drift}
    index_sources, random = _index_sources(source), source.original.random
    report.is_conversion, report.drift = True, []
    ruined = []
    for name in filter(source.pairs.__contains__, ordered_outputs(source.original)):
        drift, wrong = _measure(source, name, index_sources.get(name))
        if origin := origins.get(name):
            drift = drift._replace(began_at=origin.began_at, began_with=origin.began_with)
        report.drift.append(drift)
        if wrong and name not in random:
            ruined.append(f"{name} is more than half wrong: {wrong}")
        elif wrong:
            report.notes.append(f"{name} depends on a random operator, so its drift is not judged.")
    if ruined and not report.causes:
        more = f" The same goes for {len(ruined) - 1:,} more." * (len(ruined) > 1)
        report.failures.append(
            f"{ruined[0]}.{more} No node is faulty, but the rounding adds up. Keep the first "
            "nodes of the ranking in float32."
        )


def _measure(
    source: ConvertedSource, name: str, index_source: str | None
) -> tuple[Drift, str | None]:
    """An output's drift, and how it is more than half wrong if it is."""
    expected = source.original[name]
    actual = in_type_of(source.pairs.judged(name), expected)
    form = form_difference(expected, actual)
    found = INCOMPARABLE if form else scan(as_array(expected), as_array(actual))
    drift = Drift(name, found.difference)
    if index_source or _holds_indices(expected):
        agreement, count = _index_agreement(source, index_source or name)
        is_wrong = agreement < 0.5 and count >= _FEWEST_INDICES
        wrong = f"only {agreement:.0%} of its indices agree" if is_wrong else None
        return drift._replace(agreement=agreement), wrong
    if form or math.isinf(found.largest):
        return drift, form or "it has NaN or Inf where the original has none"
    moved = 0.0
    if is_logits(source.original, name):
        top_1, divergence, moved = compare_logits(expected, actual)
        drift = drift._replace(top_1=top_1, kl=divergence)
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


def _index_sources(source: ConvertedSource) -> dict[str, str]:
    """For each tensor that a TopK's or a NonMaxSuppression's indices select, those indices.

    Two near-equal scores that change places reorder such a tensor, so L2 says nothing about it.
    """
    index_sources: dict[str, str] = {}
    for node in source.original.nodes:
        indices = node.outputs[-1]
        if node.op in ("TopK", "NonMaxSuppression") and indices in source.pairs:
            index_sources[indices] = indices
        elif family(node) not in PRODUCTS:
            for index_source in [
                index_sources[name] for name in node.reads if name in index_sources
            ][:1]:
                index_sources |= dict.fromkeys(node.outputs, index_source)
    return index_sources


def _index_agreement(source: ConvertedSource, name: str) -> tuple[float, int]:
    """The share of the indices that both models give, and their number."""
    expected, actual = source.original[name], source.pairs.judged(name)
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
    """The indices as a set: for TopK each index with the place of its row, and else each row."""
    if node and node.op == "TopK":
        rows = np.moveaxis(indices, node.attributes.get("axis", -1), -1)
        return {(*place[:-1], int(index)) for place, index in np.ndenumerate(rows)}
    rows = indices.T if node and node.op == "NonZero" else indices
    return {tuple(row.ravel().tolist()) for row in rows}

"""The measures of several runs as one: the outputs' drift, and a conversion's advice."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

from tracediff.core.report import Drift, Report, TensorResult


class PooledMeasures:
    """In a mean, each step is weighted by its positions: a prompt has many, a later step one."""

    def __init__(self) -> None:
        self._drift: dict[str, list[tuple[Drift, int]]] = defaultdict(list)
        self._ranked: dict[str, list[tuple[TensorResult, int]]] = defaultdict(list)
        self._kept: dict[str, None] = {}
        self._positions = 0

    def add(self, number: int, report: Report) -> None:
        main = report.drift[0].output if report.drift else None
        shape = next((tensor.info.shape for tensor in report.tensors if tensor.name == main), ())
        positions = max(math.prod(shape[:-1]), 1)
        self._positions += positions
        for drift in report.drift:
            self._drift[drift.output].append((drift._replace(step=number), positions))
        for tensor in report.ranking:
            self._ranked[tensor.node.outputs[0]].append((replace(tensor, step=number), positions))
        self._kept |= dict.fromkeys(report.keep_float32)

    def write_to(self, report: Report) -> None:
        report.drift = list(map(_pooled_drift, self._drift.values()))
        ranking = map(self._pooled_effect, self._ranked.values())
        report.ranking = sorted(ranking, key=lambda tensor: -(tensor.effect or 0))
        places = {tensor.node.name: place for place, tensor in enumerate(report.ranking)}
        causes = {cause.node.name for cause in report.causes}
        report.keep_float32 = sorted(
            self._kept, key=lambda name: (name not in causes, places.get(name, len(places)))
        )

    def _pooled_effect(self, results: list[tuple[TensorResult, int]]) -> TensorResult:
        """A node's mean effect.

        A step in which it added no error counts as zero. One that did not measure it is left out.
        """
        effects = [tensor.effect * count for tensor, count in results if tensor.effect is not None]
        unmeasured = sum(count for tensor, count in results if tensor.effect is None)
        mean = sum(effects) / (self._positions - unmeasured) if effects else None
        return replace(results[0][0], effect=mean)


def distance_of(drift: Drift) -> float:
    return math.inf if math.isnan(drift.difference.relative) else drift.difference.relative


def _pooled_drift(drifts: list[tuple[Drift, int]]) -> Drift:
    """The worst step's drift, with top-1 agreement and KL as means over all steps."""
    worst = max((drift for drift, _ in drifts), key=distance_of)
    rows = [(d.top_1, d.kl, n) for d, n in drifts if d.top_1 is not None and d.kl is not None]
    if total := sum(count for *_, count in rows):
        top_1 = sum(share * count for share, _, count in rows) / total
        worst = worst._replace(top_1=top_1, kl=sum(kl * count for _, kl, count in rows) / total)
    shares = [drift.agreement for drift, _ in drifts if drift.agreement is not None]
    return worst._replace(agreement=min(shares, default=None))

"""Which cases share a model. Sharing saves loads, but one case that fails stops the others.

So cases that are like those which have failed run in smaller batches, or alone.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator

from tracediff.probing.case import ProbeCase
from tracediff.probing.validity import SolvedCase

_MOST_CASES = 48
_MOST_ELEMENTS = 1 << 20
# A batch is full once this many failures are to be expected in it.
_MOST_RISK = 0.5
# A crash costs a new process, and a hang some seconds.
_COSTS = {"refused": 1, "crashed": 3, "hung": 20}


class CaseBatcher:
    """Learns how often the backend fails to run cases of each operator, opset, type and change."""

    def __init__(self) -> None:
        self._runs: Counter[Hashable] = Counter()
        self._failures: Counter[Hashable] = Counter()

    def learn(self, case: ProbeCase, status: str) -> None:
        """A failure counts against the most suspect features, so that float32 stays innocent."""
        rates = {feature: self._rate(feature) for feature in _features(case)}
        self._runs.update(rates.keys())
        if status in _COSTS:
            worst = max(rates.values())
            suspects = (feature for feature, rate in rates.items() if rate >= worst / 2)
            self._failures.update(dict.fromkeys(suspects, _COSTS[status]))

    def batches(self, cases: Iterable[SolvedCase]) -> Iterator[list[SolvedCase]]:
        """Each batch is made only when it is asked for, so it uses all that has been learned."""
        waiting: dict[Hashable, list[SolvedCase]] = defaultdict(list)
        risks: dict[Hashable, float] = defaultdict(float)
        for solved in cases:
            case = solved.case
            risk = self._risk(case)
            if risk >= _MOST_RISK:
                yield [solved]
                continue
            opsets = tuple(case.opsets.items())
            if risks[opsets] + risk > _MOST_RISK:
                del risks[opsets]
                yield waiting.pop(opsets)
            waiting[opsets].append(solved)
            risks[opsets] += risk
        yield from waiting.values()

    def _risk(self, case: ProbeCase) -> float:
        if case.is_fixed:
            return _MOST_RISK
        rates = map(self._rate, _features(case))
        room = max(1 / _MOST_CASES, case.size / _MOST_ELEMENTS)
        return max(*rates, _MOST_RISK * room)

    def _rate(self, feature: Hashable) -> float:
        return (self._failures[feature] + 0.05) / (self._runs[feature] + 2)


def _features(case: ProbeCase) -> list[Hashable]:
    types = frozenset(getattr(value, "dtype", None) for value in case.given.values())
    return [case.ops, (case.ops, types), case.opset, *types, *case.changes]

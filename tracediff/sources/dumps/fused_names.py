"""Telling from its values whether a file holds its own tensor, or the end of a fusion."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from functools import cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from tracediff.core.dtypes import Array, Value, is_floats
from tracediff.core.graph import Node
from tracediff.core.scan import scan
from tracediff.core.source import Unjudgeable
from tracediff.sources.dumps.conventions.evidence import sample
from tracediff.sources.fusion import CLEARLY_CLOSER, READS_SHAPE_ONLY, fusion_ends
from tracediff.trace.reader import Trace

# In relative L2. Without this limit, zeros would be "close" to whichever tensor is smallest.
_ALIKE = 0.5
_MOST_WITNESSES = 4


class _Fit(NamedTuple):
    """The tensor that a file's values are closest to."""

    name: str
    is_clear: bool


class FusedNames:
    """Moving a name hides no fault: the nodes in between are then judged with its own.

    A file is read only once its tensor, or one that it may stand for, is asked about.
    """

    def __init__(self, trace: Trace, filed: Collection[str], read: Callable[[str], Value]) -> None:
        self._trace = trace
        self._read = read
        self._fit = cache(self._measure)
        # For each filed name, the tensors that it may stand for, with the operators up to each.
        self._ends: dict[str, dict[str, tuple[str, ...]]] = {}
        is_whole = not filed or all(name in filed for name in trace)
        readers: dict[str, list[Node]] = defaultdict(list)
        for node in () if is_whole else trace.nodes:
            if not node.scope and node.op not in READS_SHAPE_ONLY:
                for name in node.reads:
                    readers[name].append(node)
        for name in list(readers):
            if name in filed and name in trace.producers and trace.info(name).is_tensor:
                first = trace.producers[name].op
                ends = {
                    end: (first, *(node.op for node in nodes))
                    for end, nodes in fusion_ends(
                        trace, name, readers.__getitem__, filed.__contains__
                    )
                    if trace.info(end) == trace.info(name)
                }
                if ends:
                    self._ends[name] = ends
        self._starts: dict[str, list[str]] = {}
        for name, ends in self._ends.items():
            for end in ends:
                self._starts.setdefault(end, []).append(name)

    def held_under(self, name: str) -> str:
        """The tensor whose values are filed under a name."""
        if name not in self._ends:
            return name
        end, is_clear = self._fit(name)
        if end == name or is_clear:
            return end
        # After a fault, values are far from every tensor. Others show what the backend fuses.
        ops = self._ends[name][end]
        alike = (other for other, ends in self._ends.items() if ops in ends.values())
        witnesses = ((other, self._fit(other)) for other in islice(alike, _MOST_WITNESSES))
        fuses = any(
            fit.is_clear and self._ends[other].get(fit.name) == ops for other, fit in witnesses
        )
        return end if fuses else name

    def filed_as(self, tensor: str) -> str | None:
        """The earlier name under which a tensor is filed, if there is one."""
        starts = self._starts.get(tensor, ())
        return next((name for name in starts if self.held_under(name) == tensor), None)

    def _measure(self, name: str) -> _Fit:
        try:
            value = self._read(name)
        except Unjudgeable:
            return _Fit(name, False)
        if not is_floats(value) or value.shape != self._trace.info(name).shape:
            return _Fit(name, False)
        scans = {other: scan(self._trace[other], value) for other in (name, *self._ends[name])}
        closest = min(scans, key=lambda other: scans[other].error_square)
        if closest == name:
            return _Fit(name, False)
        # A fault in the fused node scrambles or scales the values, but their distribution stays.
        ordered = _ordered(value)
        by_order = {other: scan(_ordered(self._trace[other]), ordered) for other in (name, closest)}
        is_clear = any(
            found[closest].relative < _ALIKE
            and found[closest].error_square * CLEARLY_CLOSER**2 < found[name].error_square
            for found in (scans, by_order)
        )
        return _Fit(closest, is_clear)


def _ordered(tensor: Array) -> Array:
    values = np.sort(sample(tensor))
    return values / (np.linalg.norm(values) or 1.0)

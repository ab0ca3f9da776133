"""What one node's conversion does to the graph's outputs.

The node's own error is added to the original's tensor, and the original runs on from there. So
each node is measured as if it alone had been converted.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from tracediff.core.dtypes import Value, is_floats
from tracediff.core.errors import OperatorError
from tracediff.core.graph import Node
from tracediff.sources.converted.closeness import dissimilarity
from tracediff.sources.converted.pairs import Pairs
from tracediff.sources.converted.run import READS_SHAPE_ONLY
from tracediff.workflows.conversion.drift import compare_logits, is_cache, is_logits, row_errors

# Running any node costs about as much as passing over this many elements.
_NODE_COST = 20_000


class Effects:
    def __init__(self, pairs: Pairs) -> None:
        self._pairs, self._run = pairs, pairs.original
        run = pairs.original
        outputs = [name for name in run.trace.outputs if name in run.producers]
        results = [name for name in outputs if not is_cache(name)] or outputs
        self._outputs = [name for name in results if run.holds_reals(name)] or results
        self._main = [node for node in run.nodes if not node.scope]
        costs = [0] * len(self._main)
        for node in run.nodes:
            if node.scope or not run.data.isdisjoint(node.outputs):
                names = [name for name in (*node.reads, *node.outputs) if name in run]
                costs[node.position] += _NODE_COST + sum(
                    math.prod(run.info(n).shape) for n in names
                )
        self._cost_from = list(accumulate(reversed(costs)))[::-1]

    def cost(self, name: str) -> int:
        """About how many elements a measurement reads and writes."""
        return self._cost_from[self._run.producers[name].position]

    def measure(self, name: str) -> float:
        """The relative error of the output that moves most, as a root mean square over its rows."""
        run, spoilt = self._run, self._spoilt(name)
        node = run.producers[name]

        def spoil(inner: Node, inputs: Sequence[Value], outputs: list[Value]) -> list[Value]:
            made = zip(inner.outputs, outputs, strict=True)
            return [spoilt if own == name else value for own, value in made]

        changed = {} if node.scope else {name: spoilt}
        # A body's nodes run inside their owner.
        first = node.position if node.scope else node.position + 1
        try:
            for step in self._main[first:]:
                is_owner = step.position == node.position
                if not is_owner and not self._is_affected(step, changed):
                    continue
                inputs, captured = (
                    [changed[n] if n in changed else run[n] if n else None for n in names]
                    for names in (step.inputs, step.captures)
                )
                made = run.reference.run_node(
                    step, inputs, captured, visit=spoil if is_owner else None
                )
                changed.update(zip(step.outputs, made, strict=True))
                changed.pop("", None)
                self._free(step, changed)
        except OperatorError:  # The error has made an index or a shape invalid.
            return math.inf
        errors = [self._output_error(n, changed[n]) for n in self._outputs if n in changed]
        return max(errors, default=0.0)

    def _spoilt(self, name: str) -> Value:
        recorded, converted = self._run[name], self._pairs.carried(name)
        replayed = self._pairs.replayed(name)
        values = recorded, converted, replayed
        if not all(is_floats(value) and value.shape == recorded.shape for value in values):
            return converted
        with np.errstate(all="ignore"):
            # Neither a mask's stand-in nor an infinity from upstream is this node's error.
            is_own = np.isfinite(replayed) & (replayed > -1e30)
            return np.where(is_own, recorded + (converted - replayed), recorded)

    def _is_affected(self, node: Node, changed: dict[str, Value]) -> bool:
        reads = [name for name in node.reads if name in changed]
        if reads and node.op in READS_SHAPE_ONLY:
            return np.shape(changed[reads[0]]) != self._run.info(reads[0]).shape
        return bool(reads)

    def _free(self, node: Node, changed: dict[str, Value]) -> None:
        run = self._run
        for name in node.reads:
            if name not in run.outputs and run.nodes[run.last_read[name]] is node:
                changed.pop(name, None)

    def _output_error(self, name: str, actual: Value) -> float:
        expected = self._run[name]
        if not is_floats(expected) or not is_floats(actual) or expected.shape != actual.shape:
            return min(dissimilarity(expected, actual), 1.0)
        if is_logits(self._run, name):
            # For small errors this is the logits' standard error, over the likely tokens.
            return math.sqrt(2 * compare_logits(expected, actual)[1])
        return math.sqrt(np.mean(row_errors(expected, actual) ** 2)) if expected.size else 0.0

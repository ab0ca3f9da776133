"""What one node's conversion does to the graph's outputs: its *effect*.

The node's own error is added to the original's tensor, and the original runs on from there. So each
node is measured as if it alone had been converted. The output that moves most counts, and caches
count only if there is no other output.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tracediff.core.dtypes import Value, is_floats
from tracediff.core.errors import OperatorError
from tracediff.core.graph import Node, start_of_bodies
from tracediff.reference.evaluator import Visit
from tracediff.sources.converted.closeness import HUGE_MASK, dissimilarity
from tracediff.sources.converted.pairs import Pairs
from tracediff.sources.converted.run import RecordedRun
from tracediff.sources.fusion import READS_SHAPE_ONLY
from tracediff.workflows.conversion.drift import compare_logits, is_cache, is_logits, row_errors

# Running any node costs about as much as passing over this many elements.
_NODE_COST = 20_000


class _Step(NamedTuple):
    """A node that a measurement may have to run again."""

    node: Node
    # What it reads. For an If whose branch is run node by node, that is the branch's results.
    reads: tuple[str, ...]
    passes_on: bool
    # The node, after the nodes that run inside it.
    covered: Sequence[Node]


class Effects:
    """Measures the effects of one conversion's nodes."""

    def __init__(self, pairs: Pairs) -> None:
        self._pairs, self._run = pairs, pairs.original
        run = pairs.original
        outputs = [name for name in run.trace.outputs if name in run.producers]
        results = [name for name in outputs if not is_cache(name)] or outputs
        self._outputs = [name for name in results if run.holds_reals(name)] or results
        self._steps = _steps_towards(self._outputs, run)
        self._made_in = {
            name: number
            for number, step in enumerate(self._steps)
            for node in step.covered
            for name in node.outputs
        }
        self._last_reader = {name: step for step in self._steps for name in step.reads}
        costs = [sum(map(self._node_cost, step.covered)) for step in self._steps]
        self._cost_from = list(accumulate(reversed(costs)))[::-1]
        # The same weights are read by every measurement.
        self._recorded = cache(run.__getitem__)

    def _node_cost(self, node: Node) -> int:
        run = self._run
        if run.data.isdisjoint(node.outputs) or node.outputs[0] in run.branch_results:
            return 0
        names = (name for name in (*node.reads, *node.outputs) if name in run)
        return _NODE_COST + sum(math.prod(run.info(name).shape) for name in names)

    def cost(self, name: str) -> int:
        """About how many elements a measurement reads and writes."""
        return self._cost_from[self._made_in[name]] if name in self._made_in else 0

    def measure(self, name: str) -> float:
        """The effect of the node that makes `name`: the error of the output that moves most."""
        if name not in self._made_in:
            return 0.0
        wrong_value, first = self._with_own_error(name), self._made_in[name]

        def inject(inner: Node, inputs: Sequence[Value], outputs: list[Value]) -> list[Value]:
            made = zip(inner.outputs, outputs, strict=True)
            return [wrong_value if own == name else value for own, value in made]

        changed = {name: wrong_value}
        try:
            if name not in self._steps[first].node.outputs:  # It is made inside that node.
                changed = self._rerun(self._steps[first], {}, inject)
            for step in self._steps[first + 1 :]:
                if self._is_affected(step, changed):
                    changed |= self._rerun(step, changed)
                    self._free(step, changed)
        except OperatorError:  # The error has made an index or a shape invalid.
            return math.inf
        errors = [self._output_error(n, changed[n]) for n in self._outputs if n in changed]
        return max(errors, default=0.0)

    def of_whole_conversion(self) -> float:
        """The same measure, with every node converted."""
        pairs = self._pairs
        errors = (self._output_error(n, pairs.passed_on(n)) for n in self._outputs if n in pairs)
        return max(errors, default=0.0)

    def _rerun(
        self, step: _Step, changed: Mapping[str, Value], visit: Visit | None = None
    ) -> dict[str, Value]:
        def values(names: Sequence[str]) -> list[Value]:
            return [changed[n] if n in changed else self._recorded(n) if n else None for n in names]

        node = step.node
        if step.passes_on:
            made = values(step.reads)
        else:
            inputs, captured = values(node.inputs), values(node.captures)
            made = self._run.reference.run_node(node, inputs, captured, visit=visit)
        return {name: value for name, value in zip(node.outputs, made, strict=True) if name}

    def _with_own_error(self, name: str) -> Value:
        """The original's tensor, plus the error that the converted node adds by itself."""
        recorded, converted = self._run[name], self._pairs.passed_on(name)
        replayed = self._pairs.replayed(name)
        values = recorded, converted, replayed
        if not all(is_floats(value) and value.shape == recorded.shape for value in values):
            return converted
        with np.errstate(all="ignore"):
            # Neither a mask's stand-in nor an infinity from upstream is this node's error.
            is_own = np.isfinite(replayed) & (replayed > -HUGE_MASK)
            return np.where(is_own, recorded + (converted - replayed), recorded)

    def _is_affected(self, step: _Step, changed: Mapping[str, Value]) -> bool:
        if changed.keys().isdisjoint(step.reads):
            return False
        read = step.reads[0]
        reads_values = step.node.op not in READS_SHAPE_ONLY
        return reads_values or np.shape(changed[read]) != self._run.info(read).shape

    def _free(self, step: _Step, changed: dict[str, Value]) -> None:
        for name in step.reads:
            if self._last_reader[name] is step and name not in self._run.outputs:
                changed.pop(name, None)

    def _output_error(self, name: str, actual: Value) -> float:
        """The rms of the rows' relative errors, so that each token counts alike.

        For logits it is the root of twice the KL divergence, which is about the error of a likely
        token's logit.
        """
        expected = self._run[name]
        if not is_floats(expected) or not is_floats(actual) or expected.shape != actual.shape:
            return min(dissimilarity(expected, actual), 1.0)
        if is_logits(self._run, name):
            return math.sqrt(2 * compare_logits(expected, actual)[1])
        return math.sqrt(np.mean(row_errors(expected, actual) ** 2)) if expected.size else 0.0


def _steps_towards(outputs: Sequence[str], run: RecordedRun) -> list[_Step]:
    """The steps that the outputs depend on, in execution order.

    A node with bodies is one step, but for an If whose condition no error can change. Its branch
    is run node by node, so that a merged decoder costs no more than a plain one.
    """
    steps, needed, end = [], set(outputs), len(run.nodes)
    while end:
        node = run.nodes[end - 1]
        results = tuple(run.branch_results[n] for n in node.outputs if n in run.branch_results)
        passes_on = bool(results) and not (
            node.inputs[0] in run.producers and node.inputs[0] in run.data
        )
        start = end - 1 if passes_on else start_of_bodies(run.nodes, end - 1)
        if not needed.isdisjoint(node.outputs):
            step = _Step(
                node, results if passes_on else node.reads, passes_on, run.nodes[start:end]
            )
            steps.append(step)
            needed.update(step.reads)
        end = start
    return steps[::-1]

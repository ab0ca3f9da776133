"""Getting every tensor out of a backend that will not run the model with all of them exposed.

The nodes are split into pieces until each piece runs or is a single node. A piece is fed the
trace's values, so what goes wrong in one cannot make another fail.

A node that fails alone is tried again among its neighbours, since the backend may only be unable
to take or hand over a tensor of that type. Such a tensor stays hidden, and is judged with the
nodes that read it.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence

from tracediff.backends.backend import Backend
from tracediff.backends.failure import BackendFailure
from tracediff.backends.flat import FlatGraph
from tracediff.backends.outputs import Outputs
from tracediff.backends.source import Edge
from tracediff.backends.subgraph import CannotCut, Cutter, ancestors
from tracediff.core.graph import Node
from tracediff.trace.reader import Trace

# A node, identified by its outputs.
_Key = tuple[str, ...]
# Once so many nodes of an operator have failed among their neighbours too, no more are tried so.
_ENOUGH_FAILURES = 3


class Pieces:
    """The `wanted` tensors of a graph, as far as the backend gives them."""

    def __init__(
        self, backend: Backend, trace: Trace, graph: FlatGraph, wanted: Collection[str]
    ) -> None:
        self._backend, self._trace, self._graph = backend, trace, graph
        self._cutter = Cutter(trace)
        self._wanted = set(wanted)
        self.outputs = Outputs({})
        # Where a node read the trace's value, and not one of `outputs`.
        self.fed: set[Edge] = set()
        self.count = 0
        # The nodes that fail by themselves, in execution order.
        self.failed: list[tuple[Node, BackendFailure]] = []
        self._failures: dict[_Key, BackendFailure] = {}
        self._suspect_ops: set[str] = set()

    def gather(
        self, failure: BackendFailure | None, runs_untouched: bool, apart: Collection[str] = ()
    ) -> None:
        """Run the pieces, and fill in `outputs`, `fed`, `count` and `failed`.

        Args:
            failure: How all the nodes together failed. None if they only withheld tensors.
            runs_untouched: Whether the untouched model runs. No node is then at fault.
            apart: Operators whose nodes each run alone.
        """
        nodes = self._graph.nodes
        self._suspect_ops.update(apart)
        if len(nodes) > 1:
            self._split(nodes, failure)
        else:
            self._run_or_split(nodes)
        innocent = self._run_among_neighbours()
        if runs_untouched:
            innocent = dict.fromkeys(self._failures, True) | innocent
        self.failed = [
            (node, self._failures[node.outputs])
            for node in nodes
            if node.outputs in self._failures and node.outputs not in innocent
        ]
        if innocent:
            guilty = {node.outputs for node, _ in self.failed}
            hidden = {name for key, is_hidden in innocent.items() if is_hidden for name in key}
            self._wanted -= hidden - self._graph_outputs
            self.outputs, self.fed, self.count = Outputs({}), set(), 0
            self._suspect_ops.clear()
            self._run_or_split([node for node in nodes if node.outputs not in guilty])

    def take(self, nodes: Sequence[Node], outputs: Outputs) -> None:
        """Add what a piece gave."""
        self.count += 1
        made = {name for node in nodes for name in node.outputs}
        self.outputs.add(outputs, made)
        aliases, producers = self._graph.aliases, self._trace.producers
        for node in nodes:
            # The trace's own record of the node, which still reads the aliases.
            for name in producers[next(filter(None, node.outputs))].reads:
                if name in producers and aliases.get(name, name) not in made:
                    self.fed.add((node.outputs, name))
        stored = self.outputs.stored
        stored.update(
            {name: stored[source] for name, source in aliases.items() if source in stored}
        )

    @property
    def _graph_outputs(self) -> set[str]:
        return {self._graph.aliases.get(name, name) for name in self._trace.outputs}

    def _run_or_split(self, nodes: Sequence[Node]) -> None:
        names = [name for node in nodes for name in node.outputs if name in self._wanted]
        if not (nodes := ancestors(nodes, names)):
            return
        outputs, failure = Outputs({}), None
        try:
            part = self._cutter.cut(nodes, names)
            outputs = self._backend.run(part.model, part.feeds)
        except BackendFailure as error:
            failure = error
        except CannotCut:
            pass
        if len(nodes) > 1 and lacks_most(outputs, names):
            self._split(nodes, failure)
        elif failure:
            self._failures[nodes[0].outputs] = failure
            self._suspect_ops.add(nodes[0].op)
        elif outputs:
            self.take(nodes, outputs)

    def _split(self, nodes: Sequence[Node], failure: BackendFailure | None) -> None:
        """Split the nodes in half, or around those that the backend's error message names."""
        named = set(re.findall(r"[A-Za-z][A-Za-z0-9]*", failure.words if failure else ""))
        suspect_ops = named | self._suspect_ops
        if suspects := [node for node in nodes if node.op in suspect_ops]:
            pieces = [[node] for node in suspects]
            pieces.append([node for node in nodes if node.op not in suspect_ops])
        else:
            pieces = [list(nodes[: len(nodes) // 2]), list(nodes[len(nodes) // 2 :])]
        for piece in pieces:
            self._run_or_split(piece)

    def _run_among_neighbours(self) -> dict[_Key, bool]:
        """The failing nodes that run among others, and whether their outputs must be hidden."""
        nodes = self._graph.nodes
        maker = {name: index for index, node in enumerate(nodes) for name in node.outputs if name}
        before = [{maker[name] for name in node.reads if name in maker} for node in nodes]
        around = [set(earlier) for earlier in before]
        for index, earlier in enumerate(before):
            for other in earlier:
                around[other].add(index)
        failing = {index for index, node in enumerate(nodes) if node.outputs in self._failures}

        def runs(indices: set[int]) -> bool:
            return bool(indices - failing) and self._runs([nodes[i] for i in sorted(indices)])

        innocent: dict[_Key, bool] = {}
        failed_again: Counter[str] = Counter()
        for index in sorted(failing):
            node = nodes[index]
            is_hang = self._failures[node.outputs].kind == "hung"
            if node.outputs in innocent or is_hang or failed_again[node.op] >= _ENOUGH_FAILURES:
                continue
            # Failing nodes that touch, as Equal and Where do, may only run together.
            group = _connected(index, around, failing)
            if runs({index} | (before[index] - failing)):
                innocent[node.outputs] = False
            elif runs(group.union(*(around[member] for member in group))):
                innocent |= {nodes[member].outputs: True for member in group} | innocent
            elif len(group) > 1 and runs({index} | (around[index] - failing)):
                innocent[node.outputs] = True
            else:
                failed_again[node.op] += 1
        return innocent

    def _runs(self, nodes: Sequence[Node]) -> bool:
        try:
            part = self._cutter.cut(nodes)
            self._backend.run(part.model, part.feeds)
        except (BackendFailure, CannotCut):
            return False
        return True


def _connected(start: int, around: Sequence[set[int]], members: set[int]) -> set[int]:
    group: set[int] = set()
    new = {start}
    while new:
        group |= new
        new = members.intersection(set().union(*(around[index] for index in new))) - group
    return group


def lacks_most(outputs: Outputs, names: Collection[str]) -> bool:
    """Whether half or more are withheld. A few may be of types that no cut would hand over."""
    return 2 * sum(outputs.stored.get(name) is not None for name in names) <= len(names)

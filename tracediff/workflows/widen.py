"""Making sure that a repro fails on the backend, by taking in more nodes until it does."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from tracediff.backends.failure import BackendFailure
from tracediff.backends.flat import FlatGraph
from tracediff.backends.subgraph import CannotCut, Cutter, Subgraph, ancestors
from tracediff.core.dtypes import Value
from tracediff.core.graph import Node
from tracediff.core.report import TensorResult
from tracediff.models.model import Model
from tracediff.workflows.live.judge import LiveJudge, scratch_trace

# So many nodes of a widened repro are left out in turn, at one or two runs each.
_MOST_TRIMMED = 24


def fails_on_backend(judge: LiveJudge, model: Model, feeds: Mapping[str, Value]) -> bool:
    """Whether the backend gets a model wrong that has no trace yet. A refusal shows nothing."""
    try:
        outputs = judge.backend.run(model, feeds)
    except BackendFailure as failure:
        return failure.kind != "refused"
    with scratch_trace(model, feeds) as trace:
        return bool(replace(judge, trace=trace)(outputs).causes)


def widened(judge: LiveJudge, cause: TensorResult, others: Collection[Node]) -> Subgraph | None:
    """The nodes around a cause in which it is wrong again. The faulty `others` stay out."""
    trace = judge.trace
    avoided = {node.outputs for node in others} - {cause.node.outputs}
    graph = FlatGraph(trace, [cause.node.position] if cause.node.scope else [])
    nodes = [node for node in graph.nodes if node.outputs not in avoided]
    cutter = Cutter(trace)

    def failing(part: Sequence[Node]) -> Subgraph | None:
        ends = list(dict.fromkeys([cause.name, *cutter.loose_ends(part)]))
        every = [name for node in part for name in node.outputs if name]
        # The cause was found with every tensor exposed, and may need that.
        for outputs in [ends, every] if len(every) > len(ends) else [ends]:
            with suppress(BackendFailure, CannotCut):
                subgraph = cutter.cut(part, outputs)
                found = judge.backend.run(subgraph.model, subgraph.feeds)
                if any(c.name == cause.name for c in judge(found, given=subgraph.given).causes):
                    return subgraph
        return None

    wide = next(filter(None, map(failing, _neighbourhoods(nodes, cause.name))), None)
    return wide and _trimmed(wide, cause.name, failing)


def _trimmed(
    subgraph: Subgraph, name: str, failing: Callable[[Sequence[Node]], Subgraph | None]
) -> Subgraph:
    """Without the nodes that the fault does not need, as far as a few runs show."""
    before = ancestors(subgraph.nodes, [name])
    if 1 < len(before) < len(subgraph.nodes):
        subgraph = failing(before) or subgraph
    for spared in [node for node in subgraph.nodes if name not in node.outputs][:_MOST_TRIMMED]:
        rest = [node for node in subgraph.nodes if node is not spared]
        subgraph = (failing(rest) if len(rest) > 1 else None) or subgraph
    return subgraph


def _neighbourhoods(nodes: Sequence[Node], name: str) -> Iterator[list[Node]]:
    """Ever larger parts around the node that makes `name`: its ancestors, and its neighbours."""
    before = ancestors(nodes, [name])
    if not before:
        return
    place, seen = nodes.index(before[-1]), 0
    for reach in (2**power for power in range(len(nodes).bit_length() + 1)):
        if seen < len(before):
            seen = reach + 1
            yield before[-seen:]
        # A later node may overwrite it, and any earlier one may have left something behind.
        around = list(nodes[max(place - reach, 0) : place + reach + 1])
        yield around
        if len(around) == len(nodes):
            return

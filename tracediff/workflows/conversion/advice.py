"""Which nodes of a conversion harm the outputs most, and which should not be converted."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from dataclasses import replace

from tracediff.core.graph import Node
from tracediff.core.report import Report, TensorResult, Verdict
from tracediff.sources.converted.pairs import FLOAT32_DISTANCE
from tracediff.sources.converted.source import ConvertedSource
from tracediff.sources.converted.tensors import quantises
from tracediff.workflows.conversion.effect import Effects

# The elements that all measurements together may pass over: some thirty runs of half of a
# model with 135 million weights. However large the model is, a few nodes are measured.
_BUDGET = 4e9
_FEWEST_MEASURED = 8
_MOST_MEASURED = 64
# A node stands out if it moves an output this much, and this many times as much as is typical.
_NOTICEABLE = 0.01
_TIMES_TYPICAL = 2


def add_advice(report: Report, source: ConvertedSource) -> None:
    report.ranking, typical = _rank(report, source)
    kept = _keep_float32(report, source, typical) if _is_rounded(source) else []
    report.keep_float32 = list(dict.fromkeys(node.name for node in kept if node.name))
    if unnamed := [node.label for node in kept if not node.name]:
        report.notes.append(
            f"{', '.join(unnamed[:5])} should stay in float32 too, but converters take nodes by "
            "name. Name the original's nodes."
        )


def _is_rounded(source: ConvertedSource) -> bool:
    converted = source.converted
    names = (*converted.trace.header.tensors, *converted.model.weights)
    is_narrowed = any(converted.info(name).dtype in ("float16", "bfloat16") for name in names)
    return is_narrowed or any(quantises(node.op) for node in converted.nodes)


def _rank(report: Report, source: ConvertedSource) -> tuple[list[TensorResult], float]:
    """One tensor of each lossy node, by its effect on the outputs, and the typical effect.

    Nodes are measured in the order of their own errors while the budget lasts. The rest follow
    in that order, with no effect given.
    """
    effects, losses = Effects(source.pairs), source.pairs.losses
    measured: list[TensorResult] = []
    rest: list[TensorResult] = []
    spent = 0
    for tensor in _lossy(report, source):
        spent += effects.cost(tensor.name)
        if len(measured) < _FEWEST_MEASURED or (
            spent <= _BUDGET and len(measured) < _MOST_MEASURED
        ):
            measured.append(replace(tensor, effect=effects.measure(tensor.name)))
        else:
            rest.append(tensor)
    if not measured:
        return [], 0.0
    measured.sort(key=lambda tensor: -(tensor.effect or 0))
    known = [tensor.effect or 0 for tensor in measured]
    gains = [(t.effect or 0) / losses[t.name].distance for t in measured if losses[t.name].distance]
    gain = statistics.median_low(gains or [0])
    guessed = [gain * losses[tensor.name].distance for tensor in rest]
    return measured + rest, statistics.median_low(known + guessed)


def _lossy(report: Report, source: ConvertedSource) -> list[TensorResult]:
    """The worst tensor of each node that adds an error, under that node, the causes first."""
    losses, causes = source.pairs.losses, {cause.name for cause in report.causes}

    def adds_error(tensor: TensorResult) -> bool:
        name = tensor.name
        if name not in losses or tensor.verdict is Verdict.UNCHECKED:
            return False
        if name in causes:
            return True
        # If a cause made the values too large, clipping them is not this node's error.
        if tensor.origin in causes and source.ranges.grids(name):
            return False
        is_leaf = not source.original.has_inner_nodes(tensor.node)
        is_float = source.original.holds_reals(name)
        return is_leaf and is_float and losses[name].distance > FLOAT32_DISTANCE

    tensors = list(filter(adds_error, report.tensors))
    tensors.sort(key=lambda tensor: (tensor.name not in causes, -losses[tensor.name].distance))
    worst: dict[tuple[int, bytes], TensorResult] = {}
    for tensor in tensors:
        fault = source.faults.get(tensor.name)
        node = fault.node if fault else source.worker(tensor.name)
        region = source.original.region(tensor.name, source.pairs)
        ranked = replace(
            tensor,
            node=node,
            region=tuple(other for other in region if other is not node),
            local_error=losses[tensor.name].error,
        )
        worst.setdefault((node.position, node.definition), ranked)
    return list(worst.values())


def _keep_float32(report: Report, source: ConvertedSource, typical: float) -> list[Node]:
    """The causes, the nodes that handle a value out of range, and those that stand out."""
    causes = {cause.name for cause in report.causes}
    least = max(_NOTICEABLE, _TIMES_TYPICAL * typical)
    chosen = [t for t in report.ranking if t.name in causes or (t.effect or 0) >= least]
    chosen.sort(key=lambda tensor: tensor.name not in causes)
    nodes = [node for tensor in chosen for node in (tensor.node, *tensor.region)]
    nodes += _around_bad_ranges(source)
    nodes += (flaw.reader for flaw in source.harmless_flaws.values() if flaw.is_flushed)
    return [node for node in nodes if _is_converted(node, source)]


def _is_converted(node: Node, source: ConvertedSource) -> bool:
    """Whether a converter would touch the node: shape arithmetic stays as it is."""
    names = (name for name in (*node.reads, *node.outputs) if name in source.original)
    return node.op != "Shape" and any(map(source.original.holds_reals, names))


def _around_bad_ranges(source: ConvertedSource) -> Iterator[Node]:
    """A tensor stays in float32 only if both its maker and its readers do."""
    original, dtype = source.original, source.overflowed
    faulty = {fault.out_of_range for fault in source.faults.values()}
    if dtype is not None:
        # An overflow hides the next ones, so they are taken from the original.
        made = (name for name in original.producers if name in original.trace)
        faulty.update(name for name in made if source.ranges.overflow(name, dtype))
    for node in original.nodes:
        if faulty.intersection(node.reads + node.outputs):
            yield node

"""Which nodes of a conversion harm the outputs most, and which should not be converted."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from dataclasses import replace

from tracediff.core.graph import Node
from tracediff.core.report import Report, TensorResult, Verdict
from tracediff.sources.converted.families import quantises
from tracediff.sources.converted.pairs import FLOAT32_DISTANCE
from tracediff.sources.converted.source import ConvertedSource
from tracediff.trace.reader import Trace
from tracediff.workflows.conversion.effect import Effects

# Measuring a node means running the rest of the model. All measurements together may read and write
# this many elements: some thirty runs of half of a model with 135 million weights.
_BUDGET = 4e9
# Where all nodes together do not move the outputs noticeably, none is likely to stand out.
_BUDGET_IF_FAINT = _BUDGET / 10
# How many nodes are measured however large the model is, and however small.
_FEWEST_MEASURED = 8
_MOST_MEASURED = 64
# A node should stay in float32 if its effect is this large, and this many times the median node's.
_NOTICEABLE = 0.01
_TIMES_TYPICAL = 2


def add_advice(report: Report, source: ConvertedSource) -> None:
    """Fill in the report's `ranking` and `keep_float32`."""
    report.ranking, typical = _rank(report, source)
    kept = _keep_float32(report, source, typical) if _is_rounded(source) else []
    report.keep_float32 = list(dict.fromkeys(node.name for node in kept if node.name))
    if unnamed := [node.label for node in kept if not node.name]:
        report.notes.append(
            f"{', '.join(unnamed[:5])} should stay in float32 too, but converters take nodes by "
            "name. Name the original's nodes."
        )


def _is_rounded(source: ConvertedSource) -> bool:
    """Whether the model has narrow floats or codes, and is not just optimised or exported anew."""
    converted = source.converted
    names = (*converted.trace.header.tensors, *converted.model.weights)
    is_narrowed = any(converted.info(name).dtype in ("float16", "bfloat16") for name in names)
    return is_narrowed or any(quantises(node.op) for node in converted.nodes)


def _rank(report: Report, source: ConvertedSource) -> tuple[list[TensorResult], float]:
    """One tensor for each node that adds an error, by its effect; and the median effect.

    Nodes are measured from the largest own error down, while the budget lasts. The rest follow in
    that order, with no effect given. For the median, theirs is estimated from their own error.
    """
    effects, losses = Effects(source.pairs), source.pairs.losses
    measured: list[TensorResult] = []
    rest: list[TensorResult] = []
    spent, budget = 0, _budget(report, source.original.trace, effects)
    for tensor in _tensors_with_errors(report, source):
        spent += effects.cost(tensor.name)
        if len(measured) < _FEWEST_MEASURED or (spent <= budget and len(measured) < _MOST_MEASURED):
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


def _budget(report: Report, trace: Trace, effects: Effects) -> float:
    """Of several runs, the first gets a whole budget and all the others share a second one."""
    is_faint = not report.causes and effects.of_whole_conversion() < _NOTICEABLE
    budget = _BUDGET_IF_FAINT if is_faint else _BUDGET
    return budget / (trace.run_count - 1) if trace.run_number else budget


def _tensors_with_errors(report: Report, source: ConvertedSource) -> list[TensorResult]:
    """The worst tensor of each node that adds an error: the causes, then from the largest error."""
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
        node = fault.node if fault else source.computing_node(tensor.name)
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
    """The nodes that make or read a tensor which does not fit its range.

    A converter leaves a tensor in float32 only if all of those nodes stay in float32.
    """
    original, dtype = source.original, source.overflowed
    faulty = {fault.out_of_range for fault in source.faults.values()}
    if dtype is not None:
        # An overflow hides the next ones, so they are taken from the original.
        made = (name for name in original.producers if name in original.trace)
        faulty.update(name for name in made if source.ranges.overflow(name, dtype))
    for node in original.nodes:
        if faulty.intersection(node.reads + node.outputs):
            yield node

"""Which nodes of a conversion add the most error, and which should not be converted."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator
from dataclasses import replace

from tracediff.core.dtypes import is_floats
from tracediff.core.graph import Node
from tracediff.core.report import Report, TensorResult, Verdict
from tracediff.sources.converted.source import ConvertedSource

# Below this, a node has not been converted, or has lost nothing by it.
_FLOAT32_ERROR = 1e-5
# A node stands out if it adds this much error, and this many times the typical node's.
_NOTICEABLE = 0.01
_TIMES_TYPICAL = 2


def rank(report: Report, source: ConvertedSource) -> list[TensorResult]:
    """The worst tensor of each node that adds an error, the largest first."""
    worst: dict[int, TensorResult] = {}
    causes = {cause.name for cause in report.causes}
    lossy = [
        tensor
        for tensor in report.tensors
        # Clipping what a cause has made too large is no loss of this node's.
        if _adds_error(tensor) and not (tensor.origin in causes and tensor.name in source.clipped)
    ]
    for tensor in sorted(lossy, key=lambda tensor: -(tensor.local_error or 0)):
        worst.setdefault(tensor.node.position, under_its_worker(tensor, source))
    return list(worst.values())


def _adds_error(tensor: TensorResult) -> bool:
    error = tensor.local_error or 0
    if tensor.verdict is Verdict.CAUSE:
        return error > _FLOAT32_ERROR
    # An infinite error that is no cause is a mask's. A clamped constant, such as an epsilon, is
    # judged by what it does to its readers.
    return bool(tensor.node.reads) and _FLOAT32_ERROR < error < math.inf


def under_its_worker(tensor: TensorResult, source: ConvertedSource) -> TensorResult:
    """The error of a Conv that has swallowed a Relu is the Conv's, unless it is the range's."""
    if tensor.name in source.ranges.faults:
        return tensor
    nodes, op = source.region(tensor.name), source.pairing.op_making(tensor.name)
    # An operator keeps its name at the end of its other forms: FusedConv, QLinearConv, QGemm.
    worker = next((node for node in reversed(nodes) if op.endswith(node.op)), tensor.node)
    return replace(tensor, node=worker, region=tuple(n for n in nodes if n is not worker))


def keep_float32(report: Report, source: ConvertedSource) -> list[Node]:
    """The causes, the nodes that handle a value out of range, and those that stand out."""
    errors = [tensor.local_error or 0 for tensor in report.ranking]
    least = max(_NOTICEABLE, _TIMES_TYPICAL * statistics.median_low(errors or [0]))
    outliers = [tensor for tensor in report.ranking if (tensor.local_error or 0) >= least]
    nodes = [node for cause in report.causes for node in (cause.node, *cause.region)]
    if report.causes:
        nodes += _around_bad_ranges(report, source)
    nodes += (node for tensor in outliers for node in (tensor.node, *tensor.region))
    return list({node.position: node for node in nodes if _is_converted(node, source)}.values())


def _is_converted(node: Node, source: ConvertedSource) -> bool:
    """Whether a converter would touch the node: shape arithmetic stays as it is."""
    if node.scope or node.op == "Shape":
        return False
    return any(
        is_floats(source.ranges.original(name)) for name in node.reads + node.outputs if name
    )


def _around_bad_ranges(report: Report, source: ConvertedSource) -> Iterator[Node]:
    """A tensor stays in float32 only if both its maker and its readers do."""
    ranges = source.ranges
    faulty = {name for cause in report.causes for name in touched(cause) if name in ranges.faults}
    if ranges.overflowed is not None:
        # An overflow hides the next ones, so they are taken from the original.
        made = (name for node in source.pairing.nodes for name in node.outputs if name)
        faulty.update(name for name in made if ranges.overflow(name, ranges.overflowed))
    for node in source.pairing.nodes:
        if faulty.intersection(node.reads + node.outputs):
            yield node


def touched(cause: TensorResult) -> list[str]:
    """A cause's tensor, then what its nodes read."""
    return [cause.name, *(name for node in (cause.node, *cause.region) for name in node.reads)]

"""A region's weights as a converter leaves them when it stores them in fp16."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from tracediff.core.dtypes import Array, is_floats
from tracediff.core.graph import Node
from tracediff.core.precision import FP16
from tracediff.verdict.backend import ChangedOnRead
from tracediff.verdict.replay import Replay
from tracediff.verdict.rules import rule_for


def weights_in_fp16(replay: Replay, index: int) -> Iterator[ChangedOnRead]:
    """The rounded weights by name: the products' matrices alone, and then every weight.

    Some converters drop the extra digits instead of rounding, so that is tried last.
    """
    nodes = [replay.nodes[step] for step in (*replay.region(index), index)]
    nodes = [node for node in nodes if node.reads]
    reads = dict.fromkeys(name for node in nodes for name in node.reads)
    weights = {name: value for name in reads if (value := _weight(replay, name)) is not None}
    factors = {
        name: _folded_factors(node, nodes, weights, weights[name].ndim)
        for node in nodes
        for name in node.reads
        if rule_for(node).is_product and name in weights and weights[name].ndim > 1
    }

    def matrix(name: str, toward_zero: bool) -> Array:
        weight, by = weights[name], factors[name]
        if by is None:
            return FP16.rounded(weight, toward_zero)
        return np.where(by != 0, FP16.rounded(weight * by, toward_zero) / by, weight)

    def any_weight(name: str, toward_zero: bool) -> Array:
        return FP16.rounded(weights[name], toward_zero)

    for toward_zero in False, True:
        if factors:
            yield ChangedOnRead(factors, partial(matrix, toward_zero=toward_zero))
        if weights.keys() != factors.keys():
            yield ChangedOnRead(weights, partial(any_weight, toward_zero=toward_zero))


def _weight(replay: Replay, name: str) -> Array | None:
    if not replay.is_weight(name):
        return None
    value = replay.backend.given(name).value
    return value if is_floats(value) and value.itemsize > 2 else None


def _folded_factors(
    conv: Node, nodes: list[Node], weights: dict[str, Array], rank: int
) -> Array | None:
    """A converter folds a BatchNormalization into the Conv before it, and rounds after that."""
    for node in nodes:
        if (conv.op, node.op) == ("Conv", "BatchNormalization") and node.inputs[0] in conv.outputs:
            scale, variance = weights.get(node.inputs[1]), weights.get(node.inputs[4])
            if scale is not None and variance is not None:
                factors = scale / np.sqrt(
                    variance + np.float32(node.attributes.get("epsilon", 1e-5))
                )
                return np.asarray(factors.reshape(-1, *[1] * (rank - 1)))
    return None

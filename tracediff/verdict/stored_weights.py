"""A region's weights as a converter leaves them when it stores them in fp16."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tracediff.core.dtypes import Array, is_floats
from tracediff.core.graph import Node
from tracediff.verdict.replay import Replay
from tracediff.verdict.rules import rule_for


def weights_in_fp16(replay: Replay, index: int) -> Iterator[dict[str, Array]]:
    """The rounded weights by name: the products' matrices alone, and then every weight."""
    nodes = [replay.nodes[step] for step in (*replay.region(index), index)]
    nodes = [node for node in nodes if node.reads]
    weights = {name: _weight(replay, name) for node in nodes for name in node.reads}
    every = {name: _rounded(value) for name, value in weights.items() if value is not None}
    matrices = {}
    for node in (node for node in nodes if rule_for(node).is_product):
        for name in node.reads:
            if (value := weights[name]) is not None and value.ndim > 1:
                factors = _folded_factors(node, nodes, weights, value.ndim)
                matrices[name] = np.where(factors != 0, _rounded(value * factors) / factors, value)
    if matrices:
        yield matrices
    if every.keys() != matrices.keys():
        yield every


def _weight(replay: Replay, name: str) -> Array | None:
    if not replay.is_weight(name):
        return None
    value = replay.backend.given(name).value
    return value if is_floats(value) and value.itemsize > 2 else None


def _rounded(value: Array) -> Array:
    half = value.astype(np.float16)
    return np.where(np.isfinite(half), half.astype(value.dtype), value)


def _folded_factors(
    conv: Node, nodes: list[Node], weights: dict[str, Array | None], rank: int
) -> Array:
    """A converter folds a BatchNormalization into the Conv before it, and rounds after that."""
    for node in nodes:
        if (conv.op, node.op) == ("Conv", "BatchNormalization") and node.inputs[0] in conv.outputs:
            scale, variance = weights[node.inputs[1]], weights[node.inputs[4]]
            if scale is not None and variance is not None:
                factors = scale / np.sqrt(
                    variance + np.float32(node.attributes.get("epsilon", 1e-5))
                )
                return np.asarray(factors.reshape(-1, *[1] * (rank - 1)))
    return np.ones((), np.float32)

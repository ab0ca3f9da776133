"""Dumped tensors that a fused kernel may have computed again, instead of reading them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tracediff.core.graph import Node
from tracediff.verdict.case import Question
from tracediff.verdict.replay import Replay
from tracediff.verdict.rules import ARITHMETIC, rule_for

# How many nodes back a fusion may reach. Gelu, written out, is five nodes deep.
_LONGEST_FUSED_CHAIN = 5
# In nodes. The tanh form of Gelu, written out, has nine.
_MOST_IN_A_PATTERN = 10
_AFFINE = ("Add", "BatchNormalization", "Div", "Mul", "QuantizeLinear", "Sub")
_ROW_STATISTICS = ("ReduceMax", "ReduceMean", "ReduceSum")
_FOLDED_INTO = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def fusible_inputs(replay: Replay, question: Question) -> set[str]:
    """The dumped tensors of the elementwise chains that end in the node or in its region."""
    region = [replay.nodes[step] for step in replay.region(question.index)]
    found = _chains(replay, question, [replay.nodes[question.index]], may_fold=True)
    found |= _chains(replay, question, region, may_fold=False)
    return {name for name in found if name in replay.backend.source}


def wrong_products(replay: Replay, question: Question) -> Iterator[tuple[int, Question]]:
    """The node's inputs that come from a faulty product, which it may have been folded into.

    Yields each one's position among the inputs, and the question that replays the product.
    """
    node = replay.nodes[question.index]
    for position, name in enumerate(node.inputs if node.op in _AFFINE else ()):
        index = replay.producer.get(name) if name in question.wrong else None
        if index is not None and replay.nodes[index].op in _FOLDED_INTO:
            yield position, replace(question, index=index, name=name)


def _chains(replay: Replay, question: Question, ends: list[Node], may_fold: bool) -> set[str]:
    """The tensors that elementwise nodes make on the way to `ends`.

    With `may_fold`, a chain that only scales and shifts also takes in the product before it, as
    when a BatchNormalization is folded into a Conv.
    """
    nodes, producer = replay.nodes, replay.producer
    found: set[str] = set()
    last = [node for node in ends if rule_for(node).is_elementwise or node.op in _AFFINE]
    for _ in range(_LONGEST_FUSED_CHAIN):
        may_fold = may_fold and all(node.op in _AFFINE for node in last)
        names = {name for node in last for name in node.reads if name in producer} - found
        makers = {name: nodes[producer[name]] for name in names if name not in question.wrong}
        chained = {name for name, node in makers.items() if rule_for(node).is_elementwise}
        found |= chained
        found |= {name for name, node in makers.items() if may_fold and node.op in _FOLDED_INTO}
        last = [makers[name] for name in chained]
    return found


class Pattern(NamedTuple):
    """Nodes that together are one function of one tensor: a written-out Gelu or softmax."""

    source: str
    nodes: list[Node]
    # The tensors between the nodes.
    inner: set[str]


def fused_pattern(replay: Replay, question: Question) -> Pattern | None:
    """The smallest pattern that ends in the node and has a function that kernels approximate."""
    steps = {question.index}
    inner: set[str] = set()
    while len(steps) <= _MOST_IN_A_PATTERN:
        nodes = [replay.nodes[step] for step in sorted(steps)]
        local = [node for node in nodes if node.op not in _ROW_STATISTICS]
        if not all(rule_for(node).is_elementwise for node in local):
            return None
        made = {name for node in nodes for name in node.outputs}
        sources = {name for node in nodes for name in node.reads if not replay.is_weight(name)}
        sources -= made
        has_function = any(rule_for(node).limit > ARITHMETIC.limit for node in local)
        if len(sources) == 1 and has_function:
            return Pattern(sources.pop(), nodes, inner) if inner else None
        latest = max(sources, key=lambda name: replay.producer.get(name, -1), default="")
        if latest not in replay.producer or latest in question.wrong:
            return None
        steps.add(replay.producer[latest])
        inner.add(latest)
    return None

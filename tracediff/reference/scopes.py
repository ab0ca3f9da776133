"""The names that nodes with bodies or functions give to their scopes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from tracediff.core.graph import Node

BODIES = {
    "If": ("then_branch", "else_branch"),
    "Loop": ("body",),
    "Scan": ("body",),
    "SequenceMap": ("body",),
}


def has_bodies(domain: str, op: str) -> bool:
    return not domain and op in BODIES


def scope_names(
    nodes: Sequence[Node], given: Iterable[str], is_call: Callable[[Node], bool]
) -> dict[int, str]:
    """The scope's name for each node that has bodies or calls a function, by the node's index.

    It is the node's own name. If that is missing, repeated, or would give an inner tensor the name
    of another, the name of the node's first output is used.
    """
    owners = {i: n for i, n in enumerate(nodes) if has_bodies(n.domain, n.op) or is_call(n)}
    if not owners:
        return {}
    uses = Counter(node.name for node in nodes)
    tensors = (name for node in nodes for name in node.outputs)
    others = (*given, *tensors, *(node.name for node in owners.values()))
    taken = {prefix for name in others for prefix in _prefixes(name)}
    names = {}
    for index, node in owners.items():
        output = next(filter(None, node.outputs), node.op)
        candidates = [node.name] if node.name and uses[node.name] == 1 else []
        for name in (*candidates, output, f"{output}#{index}"):
            bodies = BODIES[node.op] if has_bodies(node.domain, node.op) else ()
            stems = [f"{name}/{body}" for body in bodies] or [name]
            if taken.isdisjoint(stems):
                break
        taken.update(stems)
        names[index] = name
    return names


def _prefixes(name: str) -> Iterator[str]:
    return (name[: match.start()] for match in re.finditer(r"[/\[]", name))

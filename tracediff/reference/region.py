"""A region: the nodes that compute a tensor from the nearest ones that are known."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from tracediff.core.dtypes import Value
from tracediff.core.graph import Node

# Gives a node's outputs from the values of its inputs and of its captures.
RunNode = Callable[[Node, list[Value], list[Value]], Sequence[Value]]


class Regions:
    """Finds regions among nodes that are in execution order."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = nodes
        self.producer = {
            name: index for index, node in enumerate(nodes) for name in node.outputs if name
        }

    def before(self, index: int, is_known: Callable[[Node, str], bool]) -> list[int]:
        """The nodes between the known tensors and node `index`, in execution order.

        `is_known` is asked with the reader and the tensor.
        """
        found: set[int] = set()
        waiting = [index]
        while waiting:
            node = self.nodes[waiting.pop()]
            for name in node.reads:
                source = self.producer.get(name)
                if source is not None and source not in found and not is_known(node, name):
                    found.add(source)
                    waiting.append(source)
        return sorted(found)


def run_region(
    nodes: Iterable[Node],
    run_node: RunNode,
    known: Callable[[str], Value],
    made: dict[str, Value],
) -> dict[str, Value]:
    """Add each node's outputs to `made`, and return it. What is not in `made` is `known`."""

    def value_of(name: str) -> Value:
        return None if not name else made[name] if name in made else known(name)

    for node in nodes:
        outputs = run_node(node, [*map(value_of, node.inputs)], [*map(value_of, node.captures)])
        made.update(zip(node.outputs, outputs, strict=True))
    return made

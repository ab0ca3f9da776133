"""A fused node's result that goes by the name of the first of the nodes that it replaces.

MNN and tract fold a BatchNormalization and a Relu into the Conv before them, and file the
result under the Conv's name. Converters do the same to a model.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from tracediff.core.graph import Node
from tracediff.trace.reader import Trace

# A name has changed its meaning if its values lie this many times closer to a later tensor.
CLEARLY_CLOSER = 2
_LONGEST_FUSION = 8


def readers_of(nodes: Iterable[Node]) -> dict[str, list[Node]]:
    """The nodes that read each tensor's values, as opposed to its shape."""
    readers = defaultdict(list)
    for node in nodes:
        if node.op not in ("Shape", "Size"):
            for name in dict.fromkeys(node.reads):
                readers[name].append(node)
    return dict(readers)


def fusion_ends(
    trace: Trace, readers: Mapping[str, Sequence[Node]], name: str, exists: Callable[[str], bool]
) -> Iterator[tuple[str, list[Node]]]:
    """Each later tensor that `name` may stand for, with the nodes that lead to it.

    Nothing else may need a tensor on the way, and the backend must have none of them: a Conv
    that applies a Relu, while the Relu's own output `exists`, is simply wrong.
    """
    pending = {node.position: node for node in readers.get(name, ())}
    swallowed: list[Node] = []
    while pending and name not in trace.outputs and len(swallowed) < _LONGEST_FUSION:
        node = pending.pop(min(pending))
        name = node.outputs[0]
        if name not in trace or any(map(exists, node.outputs)):
            return
        if any(other in readers or other in trace.outputs for other in node.outputs[1:] if other):
            return
        swallowed.append(node)
        # In x * sigmoid(x), the Mul still needs x, so a fusion cannot end at the Sigmoid.
        if not pending:
            yield name, list(swallowed)
        pending |= {reader.position: reader for reader in readers.get(name, ())}

"""A fused node's result that goes by the name of the first of the nodes that it replaces.

MNN and tract fold a BatchNormalization and a Relu into the Conv before them, and file the
result under the Conv's name. Converters do the same to a model.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from tracediff.core.graph import Node
from tracediff.trace.reader import Trace

# A name has changed its meaning if its values lie this many times closer to a later tensor.
CLEARLY_CLOSER = 2
READS_SHAPE_ONLY = ("Shape", "Size")
_LONGEST_FUSION = 8


def fusion_ends(
    trace: Trace, name: str, readers: Callable[[str], Sequence[Node]], exists: Callable[[str], bool]
) -> Iterator[tuple[str, list[Node]]]:
    """Each later tensor that `name` may stand for, with the nodes that lead to it.

    `readers` gives the nodes that read a tensor's values. Nothing else may need a tensor on the
    way, and the backend must have none of them: a Conv that applies a Relu, while the Relu's own
    output `exists`, is simply wrong.
    """
    pending = {(node.position, node.outputs): node for node in readers(name)}
    swallowed: list[Node] = []
    while pending and name not in trace.outputs and len(swallowed) < _LONGEST_FUSION:
        node = pending.pop(min(pending))
        name = node.outputs[0]
        if name not in trace or any(map(exists, node.outputs)):
            return
        if any(readers(other) or other in trace.outputs for other in node.outputs[1:] if other):
            return
        swallowed.append(node)
        # In x * sigmoid(x), the Mul still needs x, so a fusion cannot end at the Sigmoid.
        if not pending:
            yield name, list(swallowed)
        pending |= {(node.position, node.outputs): node for node in readers(name)}

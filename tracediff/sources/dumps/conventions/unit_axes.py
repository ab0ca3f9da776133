"""Inner tensors that a backend keeps as images, such as `[1,8,32,1]` for `[1,8,32]`."""

from __future__ import annotations

from tracediff.sources.dumps.conventions.evidence import ConventionSamples
from tracediff.sources.dumps.conventions.packing import Shape


def is_padded(shape: Shape, stored: Shape) -> bool:
    """MNN computes on four axes. It turns `[1,16,384]` into `[16,384,1,1]`."""
    has_more = len(shape) < len(stored) == 4 and stored[-1] == 1
    return has_more and _long_axes(shape) == _long_axes(stored)


def rightly_padded(samples: ConventionSamples) -> set[str]:
    """The tensors whose padding is a convention, and not a fault.

    It may be one in a node whose work is to remove axes, and then in all that hand its shape on.
    It is one for certain if the shape reaches a graph output.
    """
    trace = samples.trace
    right: set[str] = set()
    wrong: set[str] = set()
    for name, info, form in samples.forms(lambda info: True):
        if not is_padded(info.shape, form.shape):
            continue
        node = trace.producers[name]
        ranks = [len(trace.info(read).shape) for read in node.inputs if read in trace]
        if max(ranks, default=0) != len(info.shape) or not wrong.isdisjoint(node.inputs):
            wrong.add(name)
        elif name in trace.outputs:
            return set()
        else:
            right.add(name)
    return right


def _long_axes(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]

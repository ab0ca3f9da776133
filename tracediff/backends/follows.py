"""Whether a backend runs the model that it is handed.

Generated code does not, and nor does a backend that cannot start. If such a backend fails on a
part of a model, that says nothing about the part's nodes.
"""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from tracediff.backends.backend import Backend
from tracediff.backends.flat import FlatGraph
from tracediff.backends.source import LiveSource
from tracediff.backends.subgraph import Cutter
from tracediff.core.dtypes import Value, is_floats
from tracediff.core.errors import TracediffError
from tracediff.core.scan import scan
from tracediff.core.source import Unjudgeable
from tracediff.trace.reader import Trace

# A new backend may lack Relu, which is tried first. So many of the model's operators come next.
_MOST_OPERATORS = 3
# In relative L2: far above any rounding error, and far below another model's result.
_NEAR = 0.05


def follows_model(backend: Backend, trace: Trace) -> bool:
    """True if it gets one small model right."""
    if backend.relu_answer.is_right or backend.relu_answer.has_hung:
        return backend.relu_answer.is_right
    # Not the graph's outputs, which a backend with a fixed model gives too.
    inner = [node for node in FlatGraph(trace).nodes if node.outputs[0] not in trace.outputs]
    by_operator = {node.op: node for node in inner if node.reads and node.outputs[0]}
    for node in list(by_operator.values())[:_MOST_OPERATORS]:
        name = node.outputs[0]
        with suppress(TracediffError, Unjudgeable):
            part = Cutter(trace).cut([node], [name])
            source = LiveSource(backend, backend.run(part.model, part.feeds), trace)
            if _is_near(source.get(name), trace[name]):
                return True
    return False


def _is_near(found: Value, right: Value) -> bool:
    if not isinstance(found, np.ndarray) or not isinstance(right, np.ndarray):
        return False
    if found.size != right.size or not is_floats(right):
        return np.array_equal(found.ravel(), right.ravel())
    return scan(right.ravel(), found.astype(np.float64).ravel()).relative <= _NEAR

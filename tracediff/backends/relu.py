"""A model of one Relu, to test whether a backend runs the model that it is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper

from tracediff.backends.failure import BackendFailure
from tracediff.core.dtypes import Value
from tracediff.core.source import Unjudgeable
from tracediff.models.model import Model

# Exact in any float type.
_INPUT = np.arange(-8, 16, dtype=np.float32).reshape(1, 2, 3, 4)


class ReluAnswer(NamedTuple):
    is_right: bool = False
    # Whether it is right but for having one axis: the backend's tensors come without shapes.
    is_flat: bool = False
    has_hung: bool = False


def ask_relu(run: Callable[[Model, Mapping[str, Value]], Mapping[str, Value]]) -> ReluAnswer:
    x, y = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, _INPUT.shape)] for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"], "relu")], "relu", x, y)
    proto = helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 13)])
    try:
        found = run(Model.from_proto(proto, "a single Relu"), {"x": _INPUT}).get("y")
    except BackendFailure as failure:
        return ReluAnswer(has_hung=failure.kind == "hung")
    except Unjudgeable:
        return ReluAnswer()
    if not isinstance(found, np.ndarray):
        return ReluAnswer()
    if found.dtype == np.uint8 and found.size == _INPUT.nbytes:  # A file with no header.
        found = found.view(np.float32)
    # Sorted, since the order of the axes may be the backend's own.
    is_right = np.array_equal(np.sort(found, axis=None), np.maximum(_INPUT, 0).ravel())
    return ReluAnswer(is_right, is_right and found.ndim == 1)

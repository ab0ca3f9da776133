"""A trace that is never written: thousands of small ones would spend their time in HDF5."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tracediff.core.dtypes import Value, type_name
from tracediff.core.graph import Node, TensorInfo
from tracediff.trace.header import Header
from tracediff.trace.reader import Trace

if TYPE_CHECKING:
    from tracediff.models.model import Model


class MemoryTrace(Trace):
    """One run of a model. Add its nodes as they run, before anything reads it."""

    run_number = 0
    _first_run = None
    _is_closed = False

    def __init__(self, model: Model, feeds: Mapping[str, Value]) -> None:
        self.path, self.label, self.model = Path(model.name), model.name, model
        weights = {name: model.weights.info(name) for name in model.weights}
        self.header = Header(model.name, list(feeds), model.outputs, weights)
        self.header.tensors = {name: _info(value) for name, value in feeds.items()}
        self._values = dict(feeds)
        self._names = []
        self._weight_outputs = set()

    def add(self, node: Node, outputs: Sequence[Value]) -> None:
        self.header.nodes.append(node)
        for name, value in zip(node.outputs, outputs, strict=False):
            if name:
                self._values[name], self.header.tensors[name] = value, _info(value)
                self._names.append(name)

    @property
    def run_count(self) -> int:
        return 1

    def close(self) -> None:
        """There is not a file."""

    def __getitem__(self, name: str) -> Value:
        return self._values[name]

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)


def _info(value: Value) -> TensorInfo:
    if isinstance(value, np.ndarray):
        return TensorInfo(type_name(value.dtype), value.shape)
    if value is None:
        return TensorInfo("none", ())
    return TensorInfo("map" if isinstance(value, dict) else "sequence", (len(value),))

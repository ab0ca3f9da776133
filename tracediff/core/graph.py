"""Plain records of a graph, readable without importing onnx."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tracediff.core.dtypes import format_shape


class Node(NamedTuple):
    """One execution of a node. A node in a loop body has one record for each iteration."""

    name: str
    op: str
    domain: str
    # "" stands for an omitted optional input or output.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    # JSON values for display; tensors and graphs are described, not held.
    attributes: Mapping[str, Any]
    # The place in the main graph of this node, or of the node that it runs inside.
    position: int
    # Outer tensors that the node's subgraphs read.
    captures: tuple[str, ...] = ()
    # Empty in the main graph. Inside a body or a function: the prefix of its tensors' names.
    scope: str = ""
    # The serialised NodeProto of a node that is not in the main graph.
    definition: bytes = b""

    @property
    def label(self) -> str:
        """The node's name, or a stand-in where the model gives none."""
        return self.name or f"{self.op}#{self.position}"

    @property
    def reads(self) -> tuple[str, ...]:
        """Every tensor that the node depends on."""
        return tuple(name for name in self.inputs + self.captures if name)


class TensorInfo(NamedTuple):
    """What is known of a value without reading it."""

    # An element type as `dtypes.type_name` spells it, or "sequence", "map" or "none".
    dtype: str
    shape: tuple[int, ...]

    @property
    def is_tensor(self) -> bool:
        return self.dtype not in ("sequence", "map", "none")

    def __str__(self) -> str:
        return self.dtype + format_shape(self.shape)

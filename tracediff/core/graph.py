"""Plain records of a graph, readable without importing onnx."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tracediff.core.dtypes import TYPE_NAMES, format_shape

# The attributes that hold an element type.
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "stash_type")


def named_type(attribute: str, value: Any) -> Any:
    """An attribute's value, with a type's name for its number: `to=int32`, not `to=6`."""
    is_type = (
        attribute in _TYPE_ATTRIBUTES and isinstance(value, int) and 0 < value < len(TYPE_NAMES)
    )
    return TYPE_NAMES[value] if is_type else value


PLAIN_PREFIX = "tracediff"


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
        names = self.inputs + self.captures
        return tuple(filter(None, names)) if "" in names else names


class SourceLocation(NamedTuple):
    """Where a node was written, as far as its exporter says."""

    # The PyTorch module's path in the model, and its class.
    module: str | None
    module_class: str | None
    file: str | None
    line: int | None
    code: str | None


def plain_tensor_names(nodes: Iterable[Node]) -> dict[str, str]:
    """What the main graph's tensors are called in a model with plain names: their numbers."""
    made = (name for node in nodes if not node.scope for name in node.outputs if name)
    return {name: f"{PLAIN_PREFIX}{number}" for number, name in enumerate(made)}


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


def start_of_bodies(nodes: Sequence[Node], index: int) -> int:
    """The nodes that ran inside node `index` stand just before it. This is where they start."""
    scope, start = nodes[index].scope, index
    while start and (inner := nodes[start - 1].scope) != scope and inner.startswith(scope):
        start -= 1
    return start

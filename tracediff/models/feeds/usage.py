"""What a graph does with its inputs, which tells what they may hold."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import onnx
from onnx import NodeProto

from tracediff.models.model import Model
from tracediff.models.nodes import all_nodes, subgraphs

# Operators whose first input comes out with the same shape, and those that keep its values.
_KEEP_SHAPE = {"Cast", "CastLike", "Identity", "DequantizeLinear", "QuantizeLinear"}
_KEEP_VALUES = {
    *("Cast", "CastLike", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
    *("Slice", "Split", "Expand", "Tile", "Gather", "Concat"),
}
# How many Casts and the like may stand between a weight and its reader.
_MOST_COPIES = 5
# By an operator and the position of its indices, the position of the table that they index.
_TABLES = {
    ("Gather", 1): 0,
    ("GatherElements", 1): 0,
    ("ScatterElements", 1): 0,
    ("GatherBlockQuantized", 1): 0,
    ("EmbedLayerNormalization", 0): 2,
    ("EmbedLayerNormalization", 1): 4,
    ("EmbedLayerNormalization", 8): 3,
}


class InputUsage:
    def __init__(self, model: Model) -> None:
        self._readers: dict[str, list[tuple[NodeProto, int]]] = defaultdict(list)
        self._makers: dict[str, NodeProto] = {}
        graphs = [model.proto.graph]
        self._shapes: dict[str, tuple[int, ...]] = {}
        for node in all_nodes(model.proto.graph.node):
            graphs.extend(subgraphs(node))
            self._makers.update(dict.fromkeys(node.output, node))
            for position, name in enumerate(node.input):
                self._readers[name].append((node, position))
        for graph in graphs:
            for value in (*graph.input, *graph.value_info):
                if dims := value.type.tensor_type.shape.dim:
                    self._shapes[value.name] = tuple(dim.dim_value for dim in dims)
            self._shapes.update((tensor.name, tuple(tensor.dims)) for tensor in graph.initializer)

    def uses(self, name: str) -> set[tuple[str, int]]:
        """The operators that a tensor's values reach unchanged, and as which input."""
        return {(node.op_type, position) for node, position in self._reach(name, _KEEP_VALUES)}

    def table_size(self, name: str) -> int | None:
        """The number of rows of the smallest table that a tensor indexes."""
        sizes = []
        for node, position in self._reach(name, _KEEP_VALUES):
            table = _TABLES.get((node.op_type, position))
            if table is not None and table < len(node.input):
                axis = _attribute(node, "axis", _attribute(node, "gather_axis", 0))
                sizes.append(self._size(node.input[table], axis))
        return min(filter(None, sizes), default=None)

    def weight_sizes(self, name: str, rank: int) -> dict[int, int]:
        """The sizes, by axis, that the weights of a tensor's readers call for."""
        sizes: dict[int, int] = {}
        for node, position in self._reach(name, _KEEP_SHAPE):
            if node.op_type == "GroupQueryAttention" and position in (3, 4):
                sizes |= {1: _attribute(node, "kv_num_heads", 0), 3: self._head_size(node)}
            if position or len(node.input) < 2:
                continue
            weight = node.input[1]
            if node.op_type in ("Conv", "ConvInteger"):
                sizes[1] = self._size(weight, 1) * _attribute(node, "group", 1)
            elif node.op_type in ("ConvTranspose", "BatchNormalization", "InstanceNormalization"):
                sizes[1] = self._size(weight, 0)
            elif node.op_type in ("MatMul", "MatMulInteger"):
                sizes[rank - 1] = self._size(weight, -2)
            elif node.op_type == "Gemm":
                axis = 0 if _attribute(node, "transA", 0) else 1
                sizes[axis] = self._size(weight, 1 if _attribute(node, "transB", 0) else 0)
            elif node.op_type in ("LSTM", "GRU", "RNN", "LayerNormalization"):
                sizes[rank - 1] = self._size(weight, -1)
        return {axis: size for axis, size in sizes.items() if size > 0}

    def _head_size(self, attention: NodeProto) -> int:
        """From the width of the query, which holds the key and the value too if they are absent."""
        query, heads = attention.input[0], _attribute(attention, "num_heads", 0)
        if not attention.input[1]:
            heads += 2 * _attribute(attention, "kv_num_heads", 0)
        width = self._size(query, -1)
        if not width and (maker := self._makers.get(query)) and len(maker.input) > 1:
            is_projected = maker.op_type in ("MatMul", "Add")
            width = self._size(maker.input[1], -1) if is_projected else _attribute(maker, "N", 0)
        return width // max(heads, 1)

    def _reach(self, name: str, through: set[str]) -> Iterator[tuple[NodeProto, int]]:
        """Each reader of a tensor, with the input's position, also past the operators `through`."""
        pending, seen = [name], {name, ""}
        while pending:
            for node, position in self._readers.get(pending.pop(), ()):
                yield node, position
                if node.op_type in through and (position == 0 or node.op_type == "Concat"):
                    pending.extend(output for output in node.output if output not in seen)
                    seen.update(node.output)

    def _size(self, name: str, axis: int) -> int:
        """The length of a weight's or a declared tensor's axis; 0 if it is not known."""
        for _ in range(_MOST_COPIES):
            maker = self._makers.get(name)
            if name in self._shapes or not (maker and maker.op_type in _KEEP_SHAPE and maker.input):
                break
            name = maker.input[0]
        shape = self._shapes.get(name, ())
        if maker and maker.op_type == "Constant" and maker.attribute:
            shape = tuple(maker.attribute[0].t.dims)
        return max(shape[axis], 0) if -len(shape) <= axis < len(shape) else 0


def _attribute(node: NodeProto, name: str, default: int) -> Any:
    found = (a.i for a in node.attribute if a.name == name and a.type == onnx.AttributeProto.INT)
    return next(found, default)

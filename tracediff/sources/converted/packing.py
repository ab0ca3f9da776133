"""How quantised operators hold their operands: where the codes, scales and zero points are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tracediff.core.dtypes import Array, dtype_named, is_floats
from tracediff.core.graph import Node
from tracediff.reference.contrib.block_quantised import unpack
from tracediff.sources.converted.grid import Grid
from tracediff.sources.converted.run import RecordedRun

INTEGER_PRODUCTS = ("MatMulInteger", "ConvInteger")
_PACKED_TYPES = {2: ml_dtypes.uint2, 4: ml_dtypes.uint4, 8: np.uint8}


class RoundedConstant(NamedTuple):
    """Floats in the narrowest type that they have passed through, and their grid if any."""

    values: Array
    grid: Grid | None = None

    def rearranged(self, move: Callable[[Array], Array]) -> RoundedConstant:
        grid = self.grid and self.grid.rearranged(move, self.values.shape)
        return RoundedConstant(move(self.values), grid)


class _Places(NamedTuple):
    """The positions of a scale and a zero point among a node's inputs, and their axis."""

    scale: int
    zero: int
    axis: int = -1


# By operator, then by the position of the codes among its inputs.
_OPERANDS = {
    "QLinearConv": {0: _Places(1, 2), 3: _Places(4, 5, axis=0)},
    "QLinearConcat": {at: _Places(at + 1, at + 2) for at in range(2, 512, 3)},
    "QLinearWhere": {1: _Places(2, 3), 4: _Places(5, 6)},
    "MatMulIntegerToFloat": {0: _Places(2, 4), 1: _Places(3, 5)},
    "DynamicQuantizeMatMul": {1: _Places(2, 3)},
    "QEmbedLayerNormalization": {at: _Places(at + 6, at + 11) for at in range(2, 7)},
    "QAttention": {0: _Places(3, 6), 1: _Places(4, 7)},
} | {
    op: {0: _Places(1, 2), 3: _Places(4, 5)}
    for op in ("QLinearMatMul", "QLinearAdd", "QLinearMul", "QGemm")
}
_ONE_OPERAND = {0: _Places(1, 2)}
# The position of the output's scale, with its zero point next. It is 3 in other QLinear operators.
_OUTPUT_SCALE = {"QuantizeLinear": 1, "QLinearConcat": 0, "QLinearWhere": 7, "QGemm": 7}
_OUTPUT_SCALE |= dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"), 6)
# The position of an int32 bias, whose scale is the product of the two operands'.
_BIAS = {"QLinearConv": 8, "QGemm": 6}


def output_grid(run: RecordedRun, node: Node) -> Grid | None:
    """The grid that a node quantises its first output to, if it does."""
    codes = run.info(node.outputs[0])
    if node.op == "DynamicQuantizeLinear":
        made, scale, zero = node.outputs
        return _grid(run, made, scale, zero) if scale else None
    at = _OUTPUT_SCALE.get(node.op, 3 if node.op.startswith("QLinear") else None)
    if at is None or not _input(node, at) or codes.dtype == "float32":
        return None
    return _grid(run, node.outputs[0], _input(node, at), _input(node, at + 1), **_layout(node))


def operand_grid(run: RecordedRun, node: Node, position: int) -> Grid | None:
    """The grid by which a node reads one of its operands, if that operand holds codes."""
    codes = node.inputs[position]
    if node.op == "DequantizeLinear" and position == 0:
        return _grid(run, codes, node.inputs[1], _input(node, 2), **_layout(node))
    if node.op in INTEGER_PRODUCTS and position < 2:
        scale, axis = _later_scale(run, node), 0 if node.op == "ConvInteger" else -1
        return _grid(run, codes, scale, _input(node, position + 2), axis) if scale else None
    if _BIAS.get(node.op) == position:
        step = run[node.inputs[1]] * run[node.inputs[4]] * node.attributes.get("alpha", 1)
        return Grid(step.astype(np.float32), np.zeros((), np.float32), np.dtype(np.int32))
    default = _ONE_OPERAND if node.op.startswith("QLinear") else {}
    places = _OPERANDS.get(node.op, default).get(position)
    if places is None:
        return None
    scale = node.inputs[places.scale]
    if node.op == "MatMulIntegerToFloat" and codes in run.constants and scale not in run.constants:
        scale = node.inputs[2]  # The optimiser takes the two scales in either order.
    axis = 0 if node.op == "QGemm" and node.attributes.get("transB") else places.axis
    return _grid(run, codes, scale, _input(node, places.zero), axis)


def packed_weight(run: RecordedRun, node: Node, position: int) -> RoundedConstant | None:
    """A weight in an operator's own packing, laid out as the float operator takes it."""
    unpacker = _UNPACKERS.get((node.op, position))
    return unpacker(run, node, position) if unpacker and run[node.inputs[position]].size else None


def bits_of_packed(node: Node, codes: Array) -> int:
    """The width of one code, where a byte may hold several."""
    is_packed = codes.dtype == np.uint8 and any(node.op == op for op, _ in _UNPACKERS)
    return 8 if not is_packed or "LSTM" in node.op else int(node.attributes.get("bits", 4))


def _n_bits(run: RecordedRun, node: Node, position: int) -> RoundedConstant:
    rows, columns, bits = node.attributes["K"], node.attributes["N"], node.attributes.get("bits", 4)
    block = node.attributes["block_size"]
    # The operator stores a row for each column of the weight. Turning the codes round once, as
    # bytes, is far quicker than working across the memory of the floats.
    codes = np.ascontiguousarray(unpack(run[node.inputs[1]].reshape(columns, -1), bits).T[:rows])
    group = run[node.inputs[4]][:rows] if _input(node, 4) else np.arange(rows) // block

    def for_each_weight(by_block: Array) -> Array:
        return np.ascontiguousarray(by_block.T, np.float32)[group]

    zero = np.asarray(2 ** (bits - 1), np.float32)
    if _input(node, 3):
        stored = run[node.inputs[3]].reshape(columns, -1)
        zero = for_each_weight(stored if is_floats(stored) else unpack(stored, bits))
    scale = for_each_weight(run[node.inputs[2]].reshape(columns, -1))
    grid = Grid(scale, zero, np.dtype(_PACKED_TYPES[bits]))
    return RoundedConstant(grid.dequantize(codes), grid)


def _block_table(run: RecordedRun, node: Node, position: int) -> RoundedConstant:
    codes, scale = run[node.inputs[0]], run[node.inputs[2]]
    zero, dtype = run[node.inputs[3]] if _input(node, 3) else None, codes.dtype
    if dtype == np.uint8:
        bits = node.attributes.get("bits", 4)
        codes, dtype = unpack(codes, bits), np.dtype(_PACKED_TYPES[bits])
        middle = np.asarray(2 ** (bits - 1))
        zero = middle if zero is None else unpack(zero, bits)[..., : scale.shape[-1]]
    axis = node.attributes.get("quantize_axis", 1)
    block = node.attributes.get("block_size", 128) or codes.shape[axis]
    grid = Grid.of(codes.shape, dtype, scale, zero, axis, block)
    return RoundedConstant(grid.dequantize(codes), grid)


def _bnb4(run: RecordedRun, node: Node, position: int) -> RoundedConstant:
    """Its codes are not evenly spaced, so the grid has their widest gap as its step.

    That gap is a third of a block's largest value.
    """
    rows, columns = node.attributes["K"], node.attributes["N"]
    codes, largest = (run[name] for name in node.inputs[1:])
    (values,) = run.reference.run_node(node, [np.eye(rows, dtype=largest.dtype), codes, largest])
    step = largest.astype(np.float32).repeat(node.attributes["block_size"])[: rows * columns] / 3
    grid = Grid(step.reshape(columns, rows).T, np.zeros((), np.float32), np.dtype(ml_dtypes.int4))
    return RoundedConstant(values, grid)


def _lstm(run: RecordedRun, node: Node, position: int) -> RoundedConstant:
    codes, at = run[node.inputs[position]], 6 + 2 * position
    scale, zero = (
        run[name].astype(np.float32).reshape(len(codes), 1, -1) for name in node.inputs[at : at + 2]
    )
    grid = Grid(scale, zero, codes.dtype)
    return RoundedConstant(grid.dequantize(codes), grid).rearranged(np.matrix_transpose)


_UNPACKERS = {
    ("MatMulNBits", 1): _n_bits,
    ("GatherBlockQuantized", 0): _block_table,
    ("MatMulBnb4", 1): _bnb4,
    ("DynamicQuantizeLSTM", 1): _lstm,
    ("DynamicQuantizeLSTM", 2): _lstm,
}


def _later_scale(run: RecordedRun, product: Node) -> str | None:
    """The weight's scale, for an integer product that has none among its inputs.

    Its result is cast, and then multiplied by the input's scale times the weight's.
    """
    cast = run.sole_reader(product.outputs[0])
    scaling = cast and run.sole_reader(cast.outputs[0])
    if scaling is None or scaling.op != "Mul":
        return None
    scales = (run.producers.get(name) for name in scaling.inputs)
    factors = (name for node in scales if node and node.op == "Mul" for name in node.inputs)
    return next(filter(run.constants.__contains__, factors), None)


def _grid(
    run: RecordedRun, codes: str, scale: str, zero: str, axis: int = -1, block: int = 0
) -> Grid:
    info = run.info(codes)
    offset = run[zero] if zero else None
    return Grid.of(info.shape, dtype_named(info.dtype), run[scale], offset, axis, block)


def _layout(node: Node) -> dict[str, Any]:
    return {"axis": node.attributes.get("axis", 1), "block": node.attributes.get("block_size", 0)}


def _input(node: Node, position: int) -> str:
    return node.inputs[position] if position < len(node.inputs) else ""

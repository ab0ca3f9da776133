"""An allowance for the rounding that cannot be replayed in the original's nodes.

A converter may round a tensor that the original does not have, such as a weight that is rescaled
before it is quantised. The converted nodes are then run again with random errors of the size of
that rounding, and the result may be off by a multiple of what those do to it.
"""

from __future__ import annotations

import numpy as np

from tracediff.core.dtypes import Array, Value, computable, is_float, is_floats, is_integer
from tracediff.core.errors import OperatorError
from tracediff.core.graph import Node
from tracediff.core.masks import SMALLEST_STAND_IN
from tracediff.core.precision import FLOAT32, precision_of
from tracediff.reference.region import run_region
from tracediff.sources.converted.closeness import HUGE_MASK
from tracediff.sources.converted.converted_run import ConvertedRun
from tracediff.sources.converted.counterparts import ConvertedConstant
from tracediff.sources.converted.families import PRODUCTS, family
from tracediff.sources.converted.operands import Operands
from tracediff.sources.converted.packing import bits_of_packed
from tracediff.sources.converted.pairs import Pairs

# Moving one code in twelve by a whole step has the variance of rounding them all.
_SHARE_MOVED = 1 / 12
# That multiple. Chance gives an error this many deviations large once in 1e11 elements.
_DEVIATIONS = 7
_FLOAT32_ROUNDINGS = 4


def unseen_rounding(pairs: Pairs, operands: Operands) -> Array | float:
    """How far such rounding may move each element of the tensor."""
    converted, pair = pairs.converted, pairs[operands.name]
    constants = [found for found in operands.constants if found.name not in operands.accounted]
    biases = [float(np.max(_rounding(found), initial=0)) for found in constants if _is_bias(found)]
    allowed = sum(biases) + _kernel_rounding(pairs, operands)
    constants += (
        found for found in operands.constants if _quantises_unseen(found.reader, operands)
    )
    weights = {
        found.name: found for found in constants if found.rounded.grid and not _is_bias(found)
    }
    made = (name for node in operands.converted_nodes for name in node.outputs[:1] if name)
    unseen = {name for name in made if name not in operands.accounted and name != pair.root}
    judged = converted[pair.root]
    inner = {name for name in unseen if _is_rounded(converted, name, judged)}
    if not weights and not inner:
        return allowed
    spread = _spread_of_rerun(converted, operands.converted_nodes, pair.root, weights, inner)
    # However coarse a grid is, it does not excuse a tensor that is nothing like the original's.
    sizes = np.abs(computable(pairs.original[operands.name]))
    sizes = np.where(sizes < HUGE_MASK, sizes, 0).astype(np.float64)
    most = np.sqrt(np.mean(sizes**2)) + (sizes / 2 if sizes.shape == judged.shape else 0)
    return allowed + np.minimum(_DEVIATIONS * spread, most)


def _quantises_unseen(node: Node, operands: Operands) -> bool:
    """Whether a node quantises its own state, or an input that the original lacks.

    That rounding happens inside the kernel, so errors in its weights stand in for it.
    """
    is_unseen = node.op == "DynamicQuantizeMatMul" and node.inputs[0] not in operands.accounted
    return is_unseen or node.op == "DynamicQuantizeLSTM"


def _kernel_rounding(pairs: Pairs, operands: Operands) -> Array | float:
    """How far a quantised kernel's own inner rounding may move the tensor."""
    converted, pair = pairs.converted, pairs[operands.name]
    allowed: Array | float = 0.0
    if pair.grid and any(node.op == "QLinearSoftmax" for node in operands.computing_nodes):
        # It divides 1 into a whole number of steps, which may be one fewer than its scale has.
        allowed = pair.grid.scale * np.abs(pairs.judged(operands.name))
    if converted.trace.header.producer == "reference":
        return allowed
    biases = sum(_bias_step(converted, node) / 2 for node in operands.computing_nodes)
    return allowed + biases + _offset_rounding(converted, operands, pair.root)


def _offset_rounding(converted: ConvertedRun, operands: Operands, root: str) -> Array | float:
    """A runtime's MatMulNBits sums the codes and subtracts the zero points' share afterwards.

    Both sums round in float32, even where the weight that they cancel to is zero.
    """
    for found in operands.constants:
        node, grid = found.reader, found.rounded.grid
        if node.op == "MatMulNBits" and node.outputs[0] == root and grid:
            sizes = np.abs(computable(converted[node.inputs[0]]))
            return sizes @ np.abs(grid.scale) * (grid.levels * _FLOAT32_ROUNDINGS * FLOAT32.eps)
    return 0.0


def _bias_step(converted: ConvertedRun, node: Node) -> float:
    """The step to which a runtime may round the float bias of a quantised product.

    It adds the bias to the integer sums, whose scale is the product of the two operands' scales.
    """
    if node.op not in ("Conv", "ConvTranspose", "Gemm") or not any(node.inputs[2:]):
        return 0.0
    grids = [converted.grid_along(converted.chain(name)) for name in node.inputs]
    if not grids[0] or not grids[1] or grids[2]:
        return 0.0
    return float(np.abs(grids[0][1].scale).max() * np.abs(grids[1][1].scale).max())


def _is_bias(found: ConvertedConstant) -> bool:
    """Whether a constant is a bias, whose rounding goes into the result unchanged."""
    is_vector = found.rounded.values.size == max(found.rounded.values.shape, default=1)
    is_added = found.reader.op == "Add" or found.name in found.reader.inputs[2:]
    return is_vector and is_added and family(found.reader) in (*PRODUCTS, "Add")


def _rounding(found: ConvertedConstant) -> Array:
    values, grid = found.rounded
    if grid:
        return grid.rounding(values)
    precision = precision_of(values.dtype)
    sizes = np.abs(computable(values))
    return np.where(sizes < SMALLEST_STAND_IN, sizes, 0) * precision.eps * precision.is_narrow


def _is_rounded(converted: ConvertedRun, name: str, result: Value) -> bool:
    """Whether a tensor holds codes, or floats of a narrower type than `result` has."""
    node = converted.producers[name]
    if node.op == "Cast" and converted.copied_from(name) and is_floats(result):
        return bool(converted[name].itemsize < result.itemsize)
    makes_codes = node.op.startswith(("Quantize", "DynamicQuantizeLinear", "QLinear", "QGemm"))
    return makes_codes and converted.grid_of(name) is not None


def _spread_of_rerun(
    converted: ConvertedRun,
    nodes: list[Node],
    root: str,
    weights: dict[str, ConvertedConstant],
    inner: set[str],
) -> Array | float:
    """Each element's deviation when `weights` and `inner` get random rounding errors."""
    random = np.random.default_rng(0)

    def perturbed(value: Array, bits: int = 8) -> Array:
        if is_float(value.dtype):
            noise = random.uniform(-0.5, 0.5, value.shape) * precision_of(value.dtype).eps
            # Twice the size, as half of it is lost in rounding to the type again.
            return (computable(value) * (1 + 2 * noise)).astype(value.dtype)
        flips = sum((random.random(value.shape) < _SHARE_MOVED) << at for at in range(0, 8, bits))
        return (value.astype(np.int32) ^ flips).astype(value.dtype)

    def run(node: Node, inputs: list[Value], captured: list[Value]) -> list[Value]:
        outputs = converted.reference.run_node(node, inputs, captured)
        return [
            perturbed(v) if n in inner else v for n, v in zip(node.outputs, outputs, strict=True)
        ]

    changed = {}
    for name, found in weights.items():
        value = converted[name]
        if is_integer(value.dtype) or value.itemsize == 1:
            changed[name] = perturbed(value, bits_of_packed(found.reader, value))
        else:
            noise = random.uniform(-1, 1, value.shape) * _rounding(found)
            changed[name] = (value + noise).astype(value.dtype)
    try:
        result = run_region(nodes, run, converted.__getitem__, changed)[root]
    except OperatorError:
        return 0.0
    grid, recorded = converted.grid_of(root), converted.floats(root)
    if result.shape != recorded.shape:
        return 0.0
    with np.errstate(invalid="ignore"):
        errors = computable(grid.dequantize(result) if grid else result) - computable(recorded)
    squares = np.where(np.isfinite(errors), errors, 0).astype(np.float64) ** 2
    # One run is one sample of each element, so each takes the spread of its worst row or channel.
    axes = range(squares.ndim)
    spread = squares / _DEVIATIONS
    for axis in axes:
        spread = np.maximum(spread, squares.mean(tuple(set(axes) - {axis}), keepdims=True))
    return np.sqrt(spread)

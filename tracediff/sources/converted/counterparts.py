"""Finding which of the converted model's constants stands for one of the original's weights.

It may be transposed, packed beside others as query, key and value are, or have a BatchNormalization
or a factor folded into it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from tracediff.core.dtypes import Array, computable
from tracediff.core.errors import OperatorError
from tracediff.core.graph import Node
from tracediff.sources.converted.closeness import dissimilarity
from tracediff.sources.converted.families import PRODUCTS, family
from tracediff.sources.converted.packing import RoundedConstant
from tracediff.sources.converted.run import RecordedRun
from tracediff.sources.converted.weights import weight_fault

# The nodes after a product that a converter may fold into its weight.
_FOLDED = ("BatchNormalization", "Mul", "Div", "Add", "Sub")
# The value that is sent through those nodes to find their factor. It is so large that their bias
# does not blur the result.
_PROBE = 2.0**30
# Constants whose `dissimilarity` is above this are all equally unlike the weight.
_UNRELATED = 0.3
# How many of the closest constants are checked, and how many weights one constant may hold.
_MOST_TRIED = 3
_MOST_PACKED = 4


class ConvertedConstant(NamedTuple):
    """A constant, with the converted node that reads it and the floats that it stands for."""

    reader: Node
    name: str
    rounded: RoundedConstant


class Counterpart(NamedTuple):
    """A converted constant, laid out as the original's is."""

    constant: ConvertedConstant
    rounded: RoundedConstant
    # What the original's node must read to compute the same: any folded factor is taken out.
    as_read: Array
    # Why it is not a rounding of the weight, if it is not.
    fault: str | None


def find_counterpart(
    original: RecordedRun,
    node: Node,
    name: str,
    region: Sequence[Node],
    constants: Sequence[ConvertedConstant],
) -> Counterpart | None:
    """The closest constant that is a rounding of the weight `name`, or else the closest faulty one.

    `node` reads the weight, and is one of `region`. A constant that is far from the weight counts
    only if the same kind of node reads it.
    """
    weight = computable(original[name])
    is_matrix = node.inputs[1:2] == (name,) and family(node) in ("Conv", "MatMul")
    factors = _folded_factors(original, node, region) if is_matrix else None
    targets = [weight] if factors is None else [weight, weight * factors]
    found = [
        (
            dissimilarity(target, rounded.values),
            family(constant.reader) != family(node),
            constant,
            rounded,
            target,
        )
        for constant in constants
        for rounded in _layouts(constant.rounded, weight.shape)
        for target in targets
    ]
    found.sort(key=lambda item: (min(item[0], _UNRELATED), item[1], item[0]))
    has_own_scale = family(node) in (*PRODUCTS, "Gather", "LSTM", "Attention")
    faulty = None
    for apart, is_other_kind, constant, rounded, target in found[:_MOST_TRIED]:
        if apart > _UNRELATED and is_other_kind:
            break
        values = computable(rounded.values)
        if target is not weight and factors is not None:
            values = np.divide(values, factors, out=weight.copy(), where=factors != 0)
        counterpart = Counterpart(
            constant, rounded, values, weight_fault(target, rounded, has_own_scale)
        )
        if counterpart.fault is None:
            return counterpart
        faulty = faulty or counterpart
    return faulty


def _layouts(rounded: RoundedConstant, shape: tuple[int, ...]) -> Iterator[RoundedConstant]:
    """The ways to lay a constant out in a weight's shape.

    A quantiser may transpose a Gemm's weight, or reshape a bias so that it broadcasts.
    """
    own = rounded.values.shape
    if own == shape:
        yield rounded
    elif [size for size in own if size != 1] == [size for size in shape if size != 1]:
        yield rounded.rearranged(lambda values: values.reshape(shape))
    if len(own) == 2 and own[::-1] == shape and min(own) > 1:
        yield rounded.rearranged(np.transpose)
    if own and len(own) == len(shape) <= 2 and own[:-1] == shape[:-1] and own[-1] > shape[-1] > 1:
        # Projections that read one input may be packed side by side, the widest first.
        width, starts = shape[-1], range(0, own[-1] - shape[-1] + 1, shape[-1])[:_MOST_PACKED]
        for start in sorted({*starts, *(own[-1] - width - start for start in starts)}):
            yield rounded.rearranged(itemgetter((..., slice(start, start + width))))


def _folded_factors(original: RecordedRun, node: Node, region: Sequence[Node]) -> Array | None:
    """The factor by which the nodes after a product scale each channel, if they scale it.

    It is shaped to broadcast against the product's weight.
    """
    chain, made = [], node.outputs[0]
    while (reader := original.sole_reader(made)) and reader.op in _FOLDED and reader in region:
        if not original.constants.issuperset({*reader.reads} - {made}):
            break
        chain.append(reader)
        made = reader.outputs[0]
    if all(step.op in ("Add", "Sub") for step in chain):
        return None
    output, weight = original[node.outputs[0]], original.info(node.inputs[1]).shape
    is_conv = family(node) == "Conv"
    shape = [1] * output.ndim
    if not shape:
        return None
    shape[1 if is_conv else -1] = output.shape[1 if is_conv else -1]
    try:
        low, high = (
            original.rerun(chain, {node.outputs[0]: np.full(shape, probe, np.float32)})[made]
            for probe in (0, _PROBE)
        )
    except OperatorError:
        return None
    if list(low.shape) != shape:
        return None
    factors = ((high - low) / _PROBE).ravel()
    if is_conv or node.attributes.get("transB"):
        factors = factors.reshape(-1, *[1] * (len(weight) - 1))
    return factors if len(weight) > 1 else None

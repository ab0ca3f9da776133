"""What each input of a node is for, which decides how it may be varied."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

import numpy as np
from onnx import NodeProto
from onnx.defs import OpSchema

from tracediff.core.dtypes import Array, is_extension
from tracediff.probing.case import ProbeCase
from tracediff.reference.schemas import find_schema


class Role(Enum):
    # Any values of its type will do, within the operator's domain.
    DATA = auto()
    # Only some values are valid, as with indices and scales. Its shape follows the data's.
    BOUND = auto()
    # It says what to do, as an attribute does. Models store it as a weight.
    SETTING = auto()


def words(text: str) -> frozenset[str]:
    """A set of names, written with spaces between them."""
    return frozenset(text.split())


# By the schema's name for the input, alone or after the operator's.
_SETTINGS = words(
    """axes axis block_shape cond constant_value count delta depth dft_length ends frame_length
    frame_step image_shape iou_threshold k limit lower_edge_hertz max max_output_boxes_per_class min
    num_mel_bins output_shape pads position ratio repeats roi sample_rate scales score_threshold
    shape size sizes split start starts steps target_type training_mode upper_edge_hertz
    ConstantOfShape.input Loop.M OneHot.values TopK.K"""
)
_BOUND = words(
    """attn_mask beta boxes decay indices rois BitCast.input BitShift.Y DequantizePacked.x
    NegativeLogLikelihoodLoss.weight Pack.X QLinearConv.B SoftmaxCrossEntropyLoss.weights Unpack.X
    NonMaxSuppression.scores"""
)
_INDEX_TYPES = {"tensor(int32)", "tensor(int64)"}


class Operand(NamedTuple):
    """A tensor that a case gives to one of its nodes."""

    name: str
    value: Array
    role: Role
    # The schema's name for the input, and for its type, such as "indices" and "Tind".
    formal: str
    type_variable: str
    op: str


def parameter_at(
    parameters: Sequence[OpSchema.FormalParameter], position: int
) -> OpSchema.FormalParameter:
    """The last of them may stand for any number of tensors."""
    return parameters[min(position, len(parameters) - 1)]


@cache
def formal_input(domain: str, op: str, opset: int, position: int) -> tuple[Role, str, str]:
    """An input's role, and the schema's names for it and its type."""
    schema = find_schema(domain, op, opset)
    if schema is None or not schema.inputs:
        return Role.BOUND if position else Role.DATA, "", ""
    parameter = parameter_at(schema.inputs, position)
    names = {parameter.name, f"{op}.{parameter.name}"}
    is_bound = parameter.name.endswith(("_scale", "_zero_point")) or parameter.types <= _INDEX_TYPES
    role = Role.BOUND if is_bound or names & _BOUND or domain else Role.DATA
    return Role.SETTING if names & _SETTINGS else role, parameter.name, parameter.type_str


def operands_of(case: ProbeCase, node: NodeProto) -> list[Operand]:
    found = []
    for position, name in enumerate(node.input):
        value = case.given.get(name)
        if isinstance(value, np.ndarray):
            opset = case.opsets.get(node.domain, 1)
            role, formal, variable = formal_input(node.domain, node.op_type, opset, position)
            is_plain = value.dtype.kind in "fiub" and not is_extension(value.dtype)
            if role is Role.DATA and not (is_plain and (formal or value.dtype.kind == "f")):
                role = Role.BOUND
            found.append(Operand(name, value, role, formal, variable, node.op_type))
    return found


def operands(case: ProbeCase, *roles: Role) -> list[Operand]:
    """Each given tensor once, in the strictest role that a node has for it."""
    found: dict[str, Operand] = {}
    for node in case.nodes:
        for operand in operands_of(case, node):
            if operand.name not in found or operand.role.value > found[operand.name].role.value:
                found[operand.name] = operand
    return [operand for operand in found.values() if not roles or operand.role in roles]


@cache
def broadcasts(op: str) -> bool:
    """Whether all of an operator's inputs are broadcast against each other."""
    schema = find_schema("", op, 18)
    return op in ("Mod", "Pow") or "multidirectional (i.e., Numpy-style)" in (
        (schema and schema.doc) or ""
    )

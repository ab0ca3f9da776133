"""A case at another opset, or in other types."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

import numpy as np
import onnx
from numpy.random import Generator
from onnx import AttributeProto, helper

from tracediff.core.dtypes import DType
from tracediff.probing.case import ProbeCase, edited
from tracediff.probing.roles import Role, operands
from tracediff.probing.settings import as_attribute, with_input
from tracediff.probing.validity import SolvedCase, solve
from tracediff.probing.values import RANDOM, drawn
from tracediff.reference.schemas import attribute_values, find_schema

# What exporters write most, and so what every backend reads.
USUAL_OPSET = 18
# Before it, operators broadcast by other rules, and few backends go back so far.
_OLDEST_OPSET = 7
TYPES = tuple(
    np.dtype(name)
    for name in (
        *("float32", "float64", "float16", "int64", "int32", "int16", "int8"),
        *("uint8", "uint16", "uint32", "uint64", "bool"),
    )
)
# An attribute that became an input under another name.
_RENAMED = {"k": "K", "value": "constant_value"}


@cache
def opsets_of(op: str) -> tuple[int, ...]:
    """One opset for each version of a standard operator."""
    usable = range(_OLDEST_OPSET, onnx.defs.onnx_opset_version() + 1)
    schemas = {n: onnx.defs.get_schema(op, n) for n in usable if onnx.defs.has(op, n)}
    first = {s.since_version: n for n, s in reversed(schemas.items()) if not s.deprecated}
    if USUAL_OPSET in schemas and not schemas[USUAL_OPSET].deprecated:
        first[schemas[USUAL_OPSET].since_version] = USUAL_OPSET
    return tuple(sorted(first.values()))


def at_opset(case: ProbeCase, opset: int) -> ProbeCase | None:
    """Settings move between attributes and inputs by their names. The result may differ."""
    if case.functions or any(node.domain for node in case.nodes):
        return None
    moved: ProbeCase | None = case
    for index in range(len(case.nodes)):
        moved = moved and _with_node_at(moved, index, opset)
    return moved and replace(moved, opsets={"": opset})


def _with_node_at(case: ProbeCase, index: int, opset: int) -> ProbeCase | None:
    node = case.nodes[index]
    old, new = case.schema(node), find_schema("", node.op_type, opset)
    if old is None or new is None or new.since_version > opset:
        return None
    if old.since_version == new.since_version:
        return case
    places = {parameter.name: position for position, parameter in enumerate(new.inputs)}
    as_attributes = {_RENAMED.get(name, name): name for name in new.attributes}
    inputs, attributes = [""] * max(len(node.input), len(new.inputs)), {}
    for position, name in enumerate(node.input):
        formal = old.inputs[position].name if position < len(old.inputs) else ""
        if name and formal not in places and formal in as_attributes:
            if not np.size(case.given.get(name, ())):
                return None
            kind = new.attributes[as_attributes[formal]].type
            attributes[as_attributes[formal]] = as_attribute(case.given[name], kind)
        elif name:
            if inputs[places.get(formal, position)]:
                return None
            inputs[places.get(formal, position)] = name
    leaving = [a for a in node.attribute if a.name not in new.attributes]
    attributes |= dict.fromkeys(attribute.name for attribute in leaving)
    moved = case.with_node(index, edited(node, attributes, inputs=inputs))
    for attribute in leaving:
        name = _RENAMED.get(attribute.name, attribute.name)
        value = attribute_values([attribute])[attribute.name]
        if name in places:
            array = np.array([value] if name == "K" else value)
            is_real = attribute.type in (AttributeProto.FLOAT, AttributeProto.FLOATS)
            array = array.astype(np.float32 if is_real else np.int64)
            moved = with_input(moved, index, places[name], name, array)
        elif attribute.name != "num_outputs" and not _is_default(attribute, old):
            return None
    return moved


def _is_default(attribute: AttributeProto, schema: onnx.defs.OpSchema) -> bool:
    declared = schema.attributes.get(attribute.name)
    return declared is not None and attribute == declared.default_value


def at_usual_opset(case: ProbeCase) -> SolvedCase | None:
    """At the usual opset, or else at the nearest that can express the case."""
    later = {n for node in case.nodes for n in opsets_of(node.op_type) if n > USUAL_OPSET}
    for opset in (USUAL_OPSET, *sorted(n for n in later if n < case.opset)):
        if solved := solve(at_opset(case, opset)):
            return solved
    return solve(case)


def type_variables(case: ProbeCase) -> dict[str, list[DType]]:
    """The types that the schema allows for each group of the node's inputs."""
    schema, used = case.schema(case.node), {operand.type_variable for operand in operands(case)}
    return {
        constraint.type_param_str: [t for t in TYPES if _spelt(t) in constraint.allowed_type_strs]
        for constraint in (schema.type_constraints if schema else ())
        if constraint.type_param_str in used
    }


@cache
def _spelt(dtype: DType) -> str:
    return (
        f"tensor({onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype)).lower()})"
    )


def in_type(variable: str, dtype: DType, case: ProbeCase, rng: Generator) -> ProbeCase | None:
    group = [operand for operand in operands(case) if operand.type_variable == variable]
    if not group or group[0].value.dtype == dtype or group[0].value.dtype not in TYPES:
        return None
    if group[0].value.dtype.kind == dtype.kind == "f" and case.node.op_type != "Pow":
        # A schema may let its floats differ in type, but does not say what that computes in.
        data = operands(case, Role.DATA)
        group += [o for o in data if o.value.dtype.kind == "f" and o.type_variable != variable]
    values = {}
    for operand in group:
        if operand.role is Role.DATA and not operand.value.dtype.kind == dtype.kind == "f":
            values[operand.name] = drawn(RANDOM, operand, dtype, rng)
            continue
        with np.errstate(all="ignore"):
            values[operand.name] = converted = operand.value.astype(dtype)
        if dtype.kind != "f" and not np.array_equal(converted, operand.value):
            return None
    is_first = group[0].name == case.node.input[0]
    return case.with_values(values).noting(dtype.name if is_first else f"{dtype} {group[0].formal}")

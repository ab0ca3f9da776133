"""What onnx's schemas say of an operator at an opset, and attributes as Python values."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, SparseTensorProto, TensorProto
from onnx.defs import OpSchema

from tracediff.core.dtypes import Value
from tracediff.core.errors import OperatorError
from tracediff.core.graph import Node
from tracediff.models.storage.weights import densify


@cache
def find_schema(domain: str, op: str, opset: int) -> OpSchema | None:
    """The schema in force, or the first: optimisers use operators before their opset."""
    if not onnx.defs.has(op, domain):
        return None
    opset = max(opset, 1)
    while not onnx.defs.has(op, opset, domain):
        opset += 1
    return onnx.defs.get_schema(op, opset, domain)


def refuse_newer_opset(domain: str, opset: int) -> None:
    """The installed onnx would silently give each operator the meaning of an older version."""
    newest = onnx.defs.onnx_opset_version()
    if not domain and opset > newest:
        raise OperatorError(
            f"the model uses opset {opset}, and onnx {onnx.__version__} knows opsets up to "
            f"{newest}. Upgrade onnx, or export the model at an older opset."
        )


@cache
def default_attributes(domain: str, op: str, opset: int) -> tuple[AttributeProto, ...]:
    schema = find_schema(domain, op, opset)
    defaults = (entry.default_value for entry in schema.attributes.values()) if schema else ()
    return tuple(default for default in defaults if default.type)


def attributes_of(proto: NodeProto, opset: int) -> dict[str, Any]:
    """The node's attributes, over the defaults at this opset."""
    defaults = default_attributes(proto.domain, proto.op_type, opset)
    return attribute_values((*defaults, *proto.attribute))


def attributes_with_defaults(node: Node, opset: int) -> dict[str, Any]:
    """The same for a node's record, which describes tensors and graphs instead of holding them."""
    return attribute_values(default_attributes(node.domain, node.op, opset)) | dict(node.attributes)


def attribute_values(attributes: Iterable[AttributeProto]) -> dict[str, Any]:
    return {a.name: _converted(onnx.helper.get_attribute_value(a)) for a in attributes}


def output_types(domain: str, op: str, opset: int) -> list[np.dtype[Any] | list[int]]:
    schema = find_schema(domain, op, opset)
    return [_type_source(schema, output) for output in schema.outputs] if schema else []


def _type_source(schema: OpSchema, output: OpSchema.FormalParameter) -> np.dtype[Any] | list[int]:
    """An output's only type, or the inputs that share its type. With neither, attributes decide."""
    if len(output.types) == 1 and (only := next(iter(output.types))).startswith("tensor("):
        element = onnx.TensorProto.DataType.Value(only[len("tensor(") : -1].upper())
        return onnx.helper.tensor_dtype_to_np_dtype(element)
    return [
        position
        for position, parameter in enumerate(schema.inputs)
        if parameter.type_str == output.type_str and parameter.is_homogeneous
    ]


def has_function(domain: str, op: str, opset: int) -> bool:
    schema: Any = find_schema(domain, op, opset)
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def schema_function(proto: NodeProto, opset: int, inputs: Sequence[Value]) -> FunctionProto:
    """The operator's definition in terms of others, for inputs like these."""
    schema: Any = find_schema(proto.domain, proto.op_type, opset)
    opset = max(opset, schema.since_version)
    if schema.has_function:
        return FunctionProto.FromString(schema.get_function_with_opset_version(opset))
    types = [_type_of(value).SerializeToString() for value in inputs]
    expand = schema.get_context_dependent_function_with_opset_version
    return FunctionProto.FromString(expand(opset, proto.SerializeToString(), types))


def _type_of(value: Value) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    element = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
    return onnx.helper.make_tensor_type_proto(element, value.shape)


def _converted(value: Any) -> Any:
    if isinstance(value, int):
        return value
    if isinstance(value, list):
        return [_converted(item) for item in value]
    if isinstance(value, float):
        return np.float32(value)
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, TensorProto):
        return onnx.numpy_helper.to_array(value)
    return densify(value) if isinstance(value, SparseTensorProto) else value

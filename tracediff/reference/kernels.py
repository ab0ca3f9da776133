"""The numpy code of a single operator: the user's, ours or onnx's."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto

from tracediff.core.dtypes import Value
from tracediff.reference.custom import CustomOperator, describe_failure
from tracediff.reference.onnx_internals import stock_operator
from tracediff.reference.program import Computation, Invocation
from tracediff.reference.registry import Call, Kernel, call_kernel
from tracediff.reference.schemas import attribute_values, attributes_of, default_attributes


def our_computation(kernel: Kernel, proto: NodeProto, opset: int) -> Computation:
    attributes = attributes_of(proto, opset)
    op, outputs = proto.op_type, tuple(proto.output)

    def compute(inputs: Sequence[Value], invocation: Invocation) -> Sequence[Value]:
        call = Call(op, opset, outputs, invocation.node.scope)
        return call_kernel(kernel, inputs, attributes, call)

    return compute


def stock_computation(stock: type, proto: NodeProto, opsets: dict[str, int]) -> Computation:
    # onnx's class takes its defaults from the latest schema. Those of the model's opset replace
    # them.
    given = {attribute.name for attribute in proto.attribute}
    defaults = default_attributes(proto.domain, proto.op_type, opsets[proto.domain])
    run = stock_operator(
        stock, proto, opsets, attribute_values(d for d in defaults if d.name not in given)
    )
    return lambda inputs, invocation: run(inputs)


def custom_computation(custom: CustomOperator, proto: NodeProto, opset: int) -> Computation:
    function = custom.function
    filename = getattr(getattr(function, "__code__", None), "co_filename", "")
    # A default of the schema goes only to a function that asks for it.
    given = {attribute.name for attribute in proto.attribute}
    attributes = {
        name: value
        for name, value in attributes_of(proto, opset).items()
        if name in given or _accepts(function, name)
    }

    def compute(inputs: Sequence[Value], invocation: Invocation) -> Sequence[Value]:
        # With copies both ways, the function may work in place and reuse its buffers.
        try:
            result = function(*copy.deepcopy(inputs), **copy.deepcopy(attributes))
        except (Exception, SystemExit) as error:
            raise ValueError(f"its function raised {describe_failure(error, filename)}") from None
        if result is None:
            raise ValueError("its function returned nothing")
        several = isinstance(result, tuple) or (isinstance(result, list) and len(proto.output) > 1)
        return [_checked(value) for value in (result if several else [result])]

    return compute


def _accepts(function: Callable[..., Any], keyword: str) -> bool:
    try:
        inspect.signature(function).bind_partial(**{keyword: None})
    except (TypeError, ValueError):
        return False
    return True


def _checked(result: Any) -> Value:
    """A copy of what a user's function returned, as an ONNX value."""
    if result is None or isinstance(result, dict):
        return copy.copy(result)
    if isinstance(result, list) and all(isinstance(v, np.ndarray | dict) for v in result):
        return [_checked(item) for item in result]
    array = np.array(result)
    if array.dtype == object and not all(isinstance(item, str | bytes) for item in array.flat):
        raise ValueError(f"its function returned a {type(result).__name__}, not an array")
    return array

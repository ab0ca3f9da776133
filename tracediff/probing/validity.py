"""Running a case in the reference, and refusing it unless the spec says what it must give.

A varied case has to pass four tests: onnx's checker, onnx's shape inference, which must agree with
the reference, the rules that only the spec's text states, and a search for open results.

A result is open after signed overflow, an integer rounded in no stated way, a cast out of range, a
division by zero, two updates of one element, or a NaN or infinity of which the spec says nothing.
Unsigned Add, Sub and Mul are expected to wrap.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto, checker, helper, shape_inference

from tracediff.core.dtypes import Array, Value, computable, is_floats, is_integer
from tracediff.core.errors import TracediffError
from tracediff.core.graph import Node
from tracediff.models.model import Model
from tracediff.probing.case import ProbeCase
from tracediff.probing.roles import Role, formal_input, words
from tracediff.probing.written_rules import breaks_a_rule
from tracediff.reference.evaluator import Reference
from tracediff.reference.open_values import open_elements
from tracediff.trace.memory import MemoryTrace
from tracediff.verdict.rules import rule_for

# The operators for which an infinite input has an obvious result, and those for which NaN has.
TAKE_INFINITIES = words(
    """Abs Add ArgMax ArgMin Concat Equal Exp Expand Gather Greater GreaterOrEqual Identity Less
    LessOrEqual Max Min Neg ReduceMax ReduceMin Relu Reshape Sigmoid Slice Softmax Tanh Transpose
    Trilu Unsqueeze Where IsInf IsNaN"""
)
TAKE_NAN = words("IsInf IsNaN")
# The spec says how these round an integer, or they work on its bits.
_EXACT_ON_INTEGERS = words(
    """BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor ConvInteger MatMulInteger Pack
    QLinearConv QLinearMatMul QuantizeLinear Unpack"""
)
_WRAP_IF_UNSIGNED = words("Add Mul Sub")
_REJECTIONS = (TracediffError, checker.ValidationError, shape_inference.InferenceError)


@dataclass(frozen=True, eq=False)
class SolvedCase:
    """A case, and every tensor that the reference makes of it."""

    case: ProbeCase
    trace: MemoryTrace

    def proto(self) -> ModelProto:
        return self.case.proto(self.trace)


class _Open(TracediffError):
    """The spec forbids the case, or does not say what it gives."""


def solve(case: ProbeCase | None, trusted: bool = False) -> SolvedCase | None:
    """None unless it is valid. A `trusted` case, which was found as it is, only has to run."""
    if case is None or not case.nodes:
        return None
    try:
        proto = case.proto()
        inferred = None if trusted else _checked(case, proto)
        model = Model.from_proto(proto, "the case")
        reference, trace = Reference(model), MemoryTrace(model, case.feeds)

        def visit(node: Node, inputs: Sequence[Value], outputs: list[Value]) -> list[Value]:
            if not trusted and not node.scope and _is_open(reference, node, inputs, outputs):
                raise _Open
            trace.add(node, outputs)
            return outputs

        with warnings.catch_warnings(action="ignore"):
            reference.run(case.feeds, visit)
    except _REJECTIONS:
        return None
    return SolvedCase(case, trace) if inferred is None or _agrees(inferred, trace) else None


def _checked(case: ProbeCase, proto: ModelProto) -> ModelProto:
    """With the shapes that onnx infers."""
    context = checker.C.CheckerContext()
    context.ir_version, context.opset_imports = proto.ir_version, dict(case.opsets)
    for node in () if case.has_bodies else case.nodes:
        checker.check_node(node, context)
    return shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)


def _agrees(inferred: ModelProto, trace: Mapping[str, Value]) -> bool:
    for info in (*inferred.graph.value_info, *inferred.graph.output):
        tensor, value = info.type.tensor_type, trace.get(info.name)
        if not isinstance(value, np.ndarray) or not tensor.elem_type:
            continue
        if tensor.elem_type != helper.np_dtype_to_tensor_dtype(value.dtype):
            return False
        sizes = [dim.dim_value if dim.HasField("dim_value") else None for dim in tensor.shape.dim]
        if tensor.HasField("shape") and (
            len(sizes) != value.ndim
            or any(size not in (None, own) for size, own in zip(sizes, value.shape, strict=True))
        ):
            return False
    return True


def _is_open(
    reference: Reference, node: Node, inputs: Sequence[Value], outputs: Sequence[Value]
) -> bool:
    opset = reference.model.opsets.get(node.domain, 1)
    return (
        _has_open_non_finite(node, inputs, outputs)
        or breaks_a_rule(node, opset, inputs, outputs)
        or any(mask is not None for mask in open_elements(node, inputs, opset))
        or _overflows_or_rounds(reference, node, opset, inputs, outputs[0])
    )


def _has_open_non_finite(node: Node, inputs: Sequence[Value], outputs: Sequence[Value]) -> bool:
    """Whether there is a NaN or an infinity, where the spec says nothing of them."""

    def holds(test: Callable[[Array], Any], values: Sequence[Value]) -> bool:
        return any(test(computable(value)).any() for value in values if is_floats(value))

    if not holds(lambda value: ~np.isfinite(value), [*inputs, *outputs]) or node.op in TAKE_NAN:
        return False
    is_passed_on = node.op in TAKE_INFINITIES and holds(np.isinf, inputs)
    return not is_passed_on or holds(np.isnan, [*inputs, *outputs])


def _overflows_or_rounds(
    reference: Reference, node: Node, opset: int, inputs: Sequence[Value], result: Value
) -> bool:
    """Whether integer arithmetic gives another result than real numbers do, in any order."""
    if not isinstance(result, np.ndarray) or not is_integer(result.dtype) or not result.size:
        return False
    if node.domain or node.op in _EXACT_ON_INTEGERS:
        return False
    is_cast = node.op in ("Cast", "CastLike")
    if (rule_for(node).is_exact and not is_cast) or (
        node.op in _WRAP_IF_UNSIGNED and result.dtype.kind == "u"
    ):
        return False
    wide = [
        position
        for position, value in enumerate(inputs)
        if isinstance(value, np.ndarray)
        and value.dtype.kind in "iu"
        and formal_input("", node.op, opset, position)[0] is Role.DATA
    ]
    if not wide:
        return False
    if is_cast:
        return not np.array_equal(inputs[0].astype(np.float64), result.astype(np.float64))
    largest = np.iinfo(result.dtype).max
    if node.op in ("Div", "Mod"):  # The lowest integer over -1.
        return result.dtype.kind == "i" and bool(np.any(inputs[0] == -largest - 1))

    def in_reals(change: Callable[[Array], Array]) -> Array:
        reals = [change(v.astype(np.float64)) if at in wide else v for at, v in enumerate(inputs)]
        return reference.run_node(node, [np.asarray(v) if np.isscalar(v) else v for v in reals])[0]

    is_same = np.allclose(in_reals(np.asarray), result.astype(np.float64), rtol=1e-14, atol=0)
    return not is_same or bool(np.abs(in_reals(np.abs)).max() > largest)

"""Hypotheses: another opset's meaning, another operator, or another path through a body."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from onnx.defs import OpSchema

from tracediff.explain.hypothesis import Hypothesis
from tracediff.explain.operators import LATEST_OPSET
from tracediff.explain.suspect import Suspect
from tracediff.explain.target import Target
from tracediff.reference.schemas import find_schema
from tracediff.verdict.rules import rule_for

_MOST_TRIPS = 1000
_MOST_ELEMENTS = 1 << 22
# Each line has operators that a backend may confuse with one another.
_FAMILIES = [
    family.split()
    for family in (
        "Add Sub Mul Div Max Min Pow Mod",
        "Sum Mean Max Min",
        "And Or Xor",
        "BitwiseAnd BitwiseOr BitwiseXor",
        "Equal Greater GreaterOrEqual Less LessOrEqual",
        "Floor Ceil Round",
        "Abs Neg Relu Sign",
        "Sqrt Reciprocal Exp Log",
        "Sigmoid HardSigmoid Tanh Erf Softsign",
        "Relu LeakyRelu ThresholdedRelu Elu Celu Selu Gelu HardSwish Mish Swish Softplus",
        "HardSwish HardSigmoid",
        "Sin Cos Tan Sinh Cosh Tanh",
        "Asin Acos Atan Asinh Acosh Atanh",
        "IsNaN IsInf",
        "Softmax LogSoftmax Hardmax",
        "ArgMax ArgMin",
        "ReduceMean ReduceSum ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceSumSquare",
        "ReduceLogSum ReduceLogSumExp ReduceSum",
        "MaxPool AveragePool LpPool",
        "GlobalMaxPool GlobalAveragePool GlobalLpPool",
        "Conv ConvTranspose",
        "MatMul Mul",
        "Gather GatherElements",
        "DepthToSpace SpaceToDepth",
    )
]


def other_control_flow(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    if suspect.node.op == "If":
        condition = suspect.inputs[0]
        taken, due = ("else", "then") if condition.all() else ("then", "else")
        text = f"takes the other branch: {taken}_branch, where the condition asks for {due}_branch"
        yield Hypothesis(text, suspect.variant({0: np.asarray(~condition)}))
    if suspect.node.op == "Loop" and (trips := suspect.inputs[0]) is not None:
        for other in {1, trips.item() - 1, trips.item() + 1} - {trips.item()}:
            if 0 <= other <= _MOST_TRIPS:
                text = f"behaves as if its trip count were {other}, not {trips.item()}"
                yield Hypothesis(text, suspect.variant({0: np.full_like(trips, other)}))


def other_opsets(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    node = suspect.node
    if suspect.schema is None or rule_for(node).is_product:
        return
    versions, opset = [], LATEST_OPSET
    while (schema := find_schema(node.domain, node.op, opset)) and schema.since_version <= opset:
        if schema.since_version != suspect.schema.since_version and _takes(schema, suspect):
            versions.append(schema)
        opset = schema.since_version - 1
    for schema in sorted(versions, key=lambda schema: abs(schema.since_version - suspect.opset)):
        text, opset = f"follows opset {schema.since_version}", schema.since_version
        yield Hypothesis(text, suspect.variant(opset=opset), "opset")
        # A backend may have filled in the right defaults before it chose the wrong kernel.
        if "axis" in suspect.attributes and "axis" not in node.attributes:
            axis = {"axis": suspect.attributes["axis"]}
            yield Hypothesis(text, suspect.variant(attributes=axis, opset=opset), "opset")
    # Before opset 13, no value of `axis` picks a single axis other than the last.
    if node.op in ("Softmax", "LogSoftmax", "Hardmax") and suspect.opset < 13:
        for single in range(suspect.outputs[0].ndim):
            variant = suspect.variant(attributes={"axis": single}, opset=13)
            yield Hypothesis(f"behaves as axis={single} does in opset 13", variant, "opset")


def other_operators(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    node = suspect.node
    if node.domain or len(suspect.operands) < sum(map(bool, node.inputs)):
        return
    related = (op for family in _FAMILIES if node.op in family for op in family if op != node.op)
    for op in dict.fromkeys(related):
        if (schema := find_schema("", op, suspect.opset)) and not _may_grow(op, suspect):
            # Attributes such as alpha mean something else to each, so they may not carry over.
            shared = node.attributes.keys() & schema.attributes.keys()
            opset = max(suspect.opset, schema.since_version)
            factors = shared & {"alpha", "beta", "gamma"}
            for kept in dict.fromkeys((frozenset(), frozenset(factors))):
                foreign = dict.fromkeys(node.attributes.keys() - (shared - factors) - kept)
                same = f", with the same {' and '.join(sorted(kept))}" if kept else ""
                text = f"behaves as {op}{same}"
                yield Hypothesis(text, suspect.variant(None, foreign, op, opset))


def _may_grow(op: str, suspect: Suspect) -> bool:
    """Whether the other operator could give far more than the node does."""
    if op == "Gather":
        return bool(suspect.inputs[0].size * suspect.inputs[1].size > _MOST_ELEMENTS)
    if "MatMul" in (op, suspect.node.op):
        return bool(suspect.inputs[0].shape != suspect.inputs[1].shape or suspect.is_heavy)
    return op.startswith("Conv") and suspect.is_heavy


def _takes(schema: OpSchema, suspect: Suspect) -> bool:
    """Whether a schema takes the node's attributes and its number of inputs."""
    is_known = suspect.node.attributes.keys() <= schema.attributes.keys()
    return is_known and schema.min_input <= len(suspect.inputs) <= schema.max_input

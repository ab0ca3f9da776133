"""Hypotheses: another opset's meaning, another operator, or a well-known other formula."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from onnx.defs import OpSchema

from tracediff.core.dtypes import Array, computable, is_float
from tracediff.explain.hypothesis import Hypothesis
from tracediff.explain.suspect import Suspect
from tracediff.explain.target import Target
from tracediff.reference.schemas import find_schema
from tracediff.verdict.rules import rule_for

_LATEST_OPSET = 999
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
        "Relu LeakyRelu Elu Selu Gelu HardSwish Mish Swish Softplus",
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
        "DepthToSpace SpaceToDepth",
    )
]


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _erf_by_tanh(x: Array) -> Array:
    """What Gelu's tanh form puts in the place of erf."""
    return np.tanh(2 / math.sqrt(math.pi) * x * (1 + 2 * 0.044715 * x * x))


_TIES = "only inputs at x.5 are wrong: they are rounded"
_FORMULAS: dict[str, dict[str, Any]] = {
    "Erf": {
        "behaves as the tanh form of erf": _erf_by_tanh,
        "behaves as the sigmoid form of erf": lambda x: 2 * _sigmoid(1.702 * math.sqrt(2) * x) - 1,
    },
    "Gelu": {
        "behaves as its sigmoid form, x * sigmoid(1.702 x)": lambda x: x * _sigmoid(1.702 * x)
    },
    "Sigmoid": {"behaves as HardSigmoid with alpha=1/6": lambda x: np.clip(x / 6 + 0.5, 0, 1)},
    "Sqrt": {"behaves as 1 / Sqrt": lambda x: 1 / np.sqrt(x)},
    "Log": {"behaves as log2": np.log2, "behaves as log10": np.log10},
    "Exp": {"behaves as exp2": np.exp2},
    "Floor": {"rounds toward zero": np.trunc},
    "Round": {
        f"{_TIES} away from zero": lambda x: np.where(
            abs(x) % 1 == 0.5, x + np.sign(x) / 2, x.round()
        ),
        f"{_TIES} up": lambda x: np.where(abs(x) % 1 == 0.5, x + 0.5, x.round()),
        "rounds toward zero": np.trunc,
    },
}
# For integer results, which the spec rounds toward zero.
_INTEGER_FORMULAS: dict[str, dict[str, Any]] = {
    "Div": {"rounds down, not toward zero": np.floor_divide},
    "Cast": {
        "rounds to nearest, not toward zero": np.rint,
        "rounds down, not toward zero": np.floor,
    },
}


def other_opsets(step: Suspect, target: Target) -> Iterator[Hypothesis]:
    node = step.node
    if step.schema is None or rule_for(node).is_product:
        return
    versions, opset = [], _LATEST_OPSET
    while (schema := find_schema(node.domain, node.op, opset)) and schema.since_version <= opset:
        if schema.since_version != step.schema.since_version and _takes(schema, step):
            versions.append(schema)
        opset = schema.since_version - 1
    for schema in sorted(versions, key=lambda schema: abs(schema.since_version - step.opset)):
        text, opset = f"follows opset {schema.since_version}", schema.since_version
        yield Hypothesis(text, step.variant(opset=opset), "opset")
        # A backend may have filled in the right defaults before it chose the wrong kernel.
        if "axis" in step.attributes and "axis" not in node.attributes:
            axis = {"axis": step.attributes["axis"]}
            yield Hypothesis(text, step.variant(attributes=axis, opset=opset), "opset")
    # Before opset 13, no value of `axis` picks a single axis other than the last.
    if node.op in ("Softmax", "LogSoftmax", "Hardmax") and step.opset < 13:
        for single in range(step.outputs[0].ndim):
            variant = step.variant(attributes={"axis": single}, opset=13)
            yield Hypothesis(f"behaves as axis={single} does in opset 13", variant, "opset")


def other_operators(step: Suspect, target: Target) -> Iterator[Hypothesis]:
    node = step.node
    if node.domain or len(step.operands) < sum(map(bool, node.inputs)):
        return
    related = (op for family in _FAMILIES if node.op in family for op in family if op != node.op)
    for op in dict.fromkeys(related):
        if schema := find_schema("", op, step.opset):
            # Attributes such as alpha mean something else to each operator.
            kept = schema.attributes.keys() - {"alpha", "beta", "gamma"}
            foreign = dict.fromkeys(node.attributes.keys() - kept)
            opset = max(step.opset, schema.since_version)
            yield Hypothesis(f"behaves as {op}", step.variant(None, foreign, op, opset))
    if node.op in _FORMULAS or node.op in _INTEGER_FORMULAS:
        formulas = _FORMULAS if is_float(step.outputs[0].dtype) else _INTEGER_FORMULAS
        operands = [computable(value) for value in step.operands.values()]
        if all(value.dtype.kind in "fiu" for value in operands):
            for text, formula in formulas.get(node.op, {}).items():
                yield Hypothesis(text, step.giving(partial(formula, *operands)))
    if node.op == "LayerNormalization":
        for text, formula in _NORMALISATIONS.items():
            yield Hypothesis(text, step.giving(partial(_normalised, step, formula)))


# Each takes rows, and the epsilon.
_NORMALISATIONS: dict[str, Callable[[Array, float], Array]] = {
    "behaves as RMSNormalization: the mean is not subtracted": lambda x, epsilon: (
        x / np.sqrt(np.square(x).mean(1, keepdims=True) + epsilon)
    ),
    "the variance is divided by n - 1, not n": lambda x, epsilon: (
        _centred(x) / np.sqrt(_variance(x) * x.shape[1] / np.float32(x.shape[1] - 1) + epsilon)
    ),
    "epsilon is added outside the square root": lambda x, epsilon: (
        _centred(x) / (np.sqrt(_variance(x)) + epsilon)
    ),
}


def _centred(rows: Array) -> Array:
    return rows - rows.mean(1, keepdims=True)


def _variance(rows: Array) -> Array:
    return rows.var(1, keepdims=True)


def _normalised(step: Suspect, formula: Callable[[Array, float], Array]) -> Array:
    x, scale, bias = (computable(step.operands.get(at, np.zeros(1, "f"))) for at in range(3))
    rows = x.reshape(math.prod(x.shape[: step.attributes["axis"]]), -1)
    return formula(rows, step.attributes["epsilon"]).reshape(x.shape) * scale + bias


def _takes(schema: OpSchema, step: Suspect) -> bool:
    is_known = step.node.attributes.keys() <= schema.attributes.keys()
    return is_known and schema.min_input <= len(step.inputs) <= schema.max_input

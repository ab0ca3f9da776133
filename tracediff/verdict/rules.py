"""How much rounding each family of operators may show. docs/verdicts.md has the formula."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from tracediff.core.dtypes import Array, Shape
from tracediff.core.graph import Node
from tracediff.core.light_dataclass import light_dataclass
from tracediff.verdict import magnitudes

if TYPE_CHECKING:
    from tracediff.verdict.operation import Operation

# How many terms each element sums, given the shapes of the inputs and of the output.
Terms = Callable[[Node, Sequence[Shape], Shape], float]


_NOT_ELEMENTWISE = (magnitudes.of_interpolation, magnitudes.of_spectrum)


@light_dataclass
class Rule:
    # The allowed error, in units of eps * (magnitude + the result's typical size). Zero means
    # exact.
    limit: float
    magnitude: Callable[[Operation], Array] = magnitudes.of_result
    # Long sums may err by `per_root_term * sqrt(terms)` more units of the result's size.
    terms: Terms | None = None
    per_root_term: float = 4
    # A matrix product, which TF32 applies to.
    is_product: bool = False
    # For operators with no formula: replays with the inputs off by this many eps show their error.
    nudge: float = 0
    # Inputs from this one on are settings, such as sizes and exponents, and are never nudged.
    first_setting: int | None = None
    # Whether the result jumps, so that an input's last bit can change it by a whole step.
    jumps: bool = False
    # Whether each result is one of the inputs, or its negative, and so needs no rounding.
    picks: bool = False

    @property
    def is_exact(self) -> bool:
        return self.limit == 0

    @property
    def quantises(self) -> bool:
        return self is _QUANTISATION

    @property
    def is_elementwise(self) -> bool:
        is_local = self.terms is None and self.magnitude not in _NOT_ELEMENTWISE
        return is_local and not self.is_exact and not self.nudge

    @property
    def is_plain_product(self) -> bool:
        """Whether a formula covers the rounding of its narrow operands."""
        return self.is_product and self.magnitude is magnitudes.of_terms

    def count_terms(self, node: Node, inputs: Sequence[Shape], output: Shape) -> float:
        try:
            return self.terms(node, inputs, output) if self.terms else 0.0
        except (IndexError, ZeroDivisionError):
            return 0.0

    def length_limit(self, terms: float) -> float:
        return self.per_root_term * math.sqrt(terms)


def _reduced(node: Node, inputs: Sequence[Shape], output: Shape) -> float:
    return math.prod(inputs[0]) / math.prod(output)


def _inner(node: Node, inputs: Sequence[Shape], output: Shape) -> float:
    return inputs[0][-2 if node.attributes.get("transA") else -1]


def _kernel(node: Node, inputs: Sequence[Shape], output: Shape) -> float:
    return math.prod(inputs[1]) / output[1]


def _window(node: Node, inputs: Sequence[Shape], output: Shape) -> float:
    return math.prod(node.attributes.get("kernel_shape", ()))


def _longest_axis(node: Node, inputs: Sequence[Shape], output: Shape) -> float:
    return max(inputs[0], default=1)


def _row(node: Node, inputs: Sequence[Shape], output: Shape) -> float:
    return math.prod(inputs[0][node.attributes.get("axis", -1) :])


def _group(node: Node, inputs: Sequence[Shape], output: Shape) -> float:
    return math.prod(inputs[0][1:]) / node.attributes.get("num_groups", inputs[0][1])


READ_NO_VALUES = ("Shape", "Size")
MOVES = Rule(0, picks=True)
_WIDENS_OR_ROUNDS = Rule(0)
_DECISION = Rule(0, jumps=True)
ARITHMETIC = Rule(16)
_FUNCTION = Rule(32)
_SUM = Rule(32, magnitudes.of_terms, _reduced)
_PRODUCT = replace(_SUM, terms=_inner, is_product=True)
_NORMALISATION = Rule(16, per_root_term=1)
_QUANTISATION = Rule(16, nudge=8, jumps=True)
_GENERAL = Rule(64, terms=_longest_axis, per_root_term=2, nudge=16)

_FAMILIES: list[tuple[Rule, str]] = [
    (
        MOVES,
        """BitCast CenterCropPad Compress Concat ConcatFromSequence Constant ConstantOfShape
        DepthToSpace Dropout Expand EyeLike Flatten Gather GatherElements GatherND GlobalMaxPool
        Identity IsInf IsNaN MaxPool MaxUnpool OneHot Optional OptionalGetElement OptionalHasElement
        Pad ReduceMax ReduceMin Reshape ReverseSequence Scatter ScatterElements ScatterND SequenceAt
        SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength Shape Size Slice
        SpaceToDepth Split SplitToSequence Squeeze TensorScatter Tile Transpose Trilu Unsqueeze
        Where""",
    ),
    (
        _DECISION,
        """ArgMax ArgMin Cast Ceil Equal Floor Greater GreaterOrEqual Hardmax Less
        LessOrEqual NonMaxSuppression NonZero Round Sign TopK Unique""",
    ),
    (replace(ARITHMETIC, picks=True), "Abs Clip Max Min Neg Relu"),
    (ARITHMETIC, "DequantizeLinear Div LeakyRelu Mul PRelu Shrink ThresholdedRelu"),
    (replace(ARITHMETIC, magnitude=magnitudes.of_operands), "Add Mean Sub Sum"),
    (Rule(16, terms=lambda node, inputs, output: output[0], first_setting=0), "Range"),
    (_FUNCTION, "Log1p Reciprocal Sqrt"),
    (
        replace(_FUNCTION, magnitude=magnitudes.of_bounded_function),
        """Acos Acosh Asin Asinh Atan Atanh Celu Elu Erf HardSigmoid Log Selu Sigmoid Softplus
        Softsign Tanh""",
    ),
    (
        replace(_FUNCTION, magnitude=magnitudes.of_gate),
        "BiasGelu FastGelu Gelu HardSwish Mish QuickGelu Swish",
    ),
    (replace(_FUNCTION, magnitude=magnitudes.of_angle), "Cos Sin"),
    (replace(_FUNCTION, magnitude=magnitudes.of_exponential, first_setting=1), "Exp Expm1 Pow"),
    (replace(_FUNCTION, magnitude=magnitudes.of_hyperbolic), "Cosh Sinh"),
    (_SUM, "GlobalAveragePool ReduceL1 ReduceL2 ReduceMean ReduceSum ReduceSumSquare"),
    (replace(_SUM, terms=_window), "AveragePool LpPool"),
    (replace(_SUM, terms=_longest_axis), "CumSum"),
    (_PRODUCT, "FusedMatMul Gemm MatMul"),
    (replace(_PRODUCT, terms=_kernel), "Conv ConvTranspose"),
    (replace(_PRODUCT, terms=_longest_axis), "Einsum"),
    (Rule(32, magnitudes.of_softmax, _row, per_root_term=2), "Softmax"),
    (Rule(32, magnitudes.of_log_softmax, _row, per_root_term=2), "LogSoftmax"),
    (Rule(16, magnitudes.of_batch_normalisation), "BatchNormalization"),
    (
        replace(_NORMALISATION, magnitude=magnitudes.of_layer_normalisation, terms=_row),
        "LayerNormalization",
    ),
    (
        replace(_NORMALISATION, magnitude=magnitudes.of_channel_normalisation, terms=_group),
        "GroupNormalization InstanceNormalization",
    ),
    (
        replace(_NORMALISATION, terms=_row, nudge=4),
        """EmbedLayerNormalization RMSNormalization SimplifiedLayerNormalization
        SkipLayerNormalization SkipSimplifiedLayerNormalization""",
    ),
    (Rule(32, magnitudes.of_interpolation, first_setting=1), "Resize Upsample"),
    (replace(_GENERAL, magnitude=magnitudes.of_one), "SoftmaxCrossEntropyLoss"),
    (replace(_GENERAL, magnitude=magnitudes.of_spectrum, terms=None, nudge=0), "DFT STFT"),
    (_QUANTISATION, "DynamicQuantizeLinear QLinearConv QLinearMatMul QuantizeLinear"),
    (
        replace(_GENERAL, is_product=True),
        "Attention DeformConv FusedConv FusedGemm GroupQueryAttention MultiHeadAttention",
    ),
    (replace(_GENERAL, is_product=True, magnitude=magnitudes.of_packed_terms), "MatMulNBits"),
    # Their gates are bounded functions, whose error does not shrink with the state.
    (replace(_GENERAL, is_product=True, magnitude=magnitudes.of_gated_state), "GRU LSTM RNN"),
]
_RULES = {op: rule for rule, ops in _FAMILIES for op in ops.split()}
# The codes of float32, float16, float64 and bfloat16.
_FLOAT_TYPES = (1, 10, 11, 16)
_KNOWN_DOMAINS = ("", "com.microsoft")


def rule_for(node: Node) -> Rule:
    rule = _RULES.get(node.op, _GENERAL) if node.domain in _KNOWN_DOMAINS else _GENERAL
    attributes = node.attributes
    if node.op.startswith("TreeEnsemble"):  # Its inputs are compared, and never rounded.
        return replace(_GENERAL, nudge=0)
    is_accumulating = rule.is_exact and attributes.get("reduction", "none") != "none"
    if is_accumulating or attributes.get("training_mode"):
        return _GENERAL
    if node.op in ("Resize", "Upsample") and attributes.get("mode", "nearest") == "nearest":
        return replace(MOVES, first_setting=1)
    if node.op == "CastLike" or (node.op == "Cast" and attributes.get("to") in _FLOAT_TYPES):
        return _WIDENS_OR_ROUNDS
    if node.op == "GridSample" and attributes.get("mode") == "nearest":
        return replace(rule, jumps=True)
    return rule


def must_round(node: Node) -> bool:
    """Whether a lower precision would show in the node's float result."""
    rule = rule_for(node)
    return not (rule.is_exact or rule.picks)

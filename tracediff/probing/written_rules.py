"""Rules that only the spec's text states, and places where it is silent or contradicts itself.

onnx's checker sees none of these. Each rule is true of a case that must not be generated.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx

from tracediff.core.dtypes import Array, Value, is_float
from tracediff.core.graph import Node
from tracediff.probing.roles import Role, formal_input, words
from tracediff.reference.schemas import attributes_with_defaults, find_schema
from tracediff.verdict.rules import rule_for

# Besides these, an empty tensor has a plain meaning in elementwise operators.
_TAKE_EMPTY_TENSORS = words(
    """And Cast Ceil Concat ConstantOfShape Equal Expand Flatten Floor Gather Gemm Greater
    Identity Less MatMul NonZero Not Or ReduceL1 ReduceL2 ReduceProd ReduceSum ReduceSumSquare
    Reshape Shape Size Slice Split Squeeze Tile Transpose Trilu Unsqueeze Where"""
)
_TAKE_SCALARS = words(
    """And BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BitShift Cast CastLike Ceil Dropout Equal
    Expand Floor Greater GreaterOrEqual Identity IsInf IsNaN Less LessOrEqual Mod Not Or Reshape
    Round Shape Sign Size Tan Unsqueeze Where Xor"""
)
# Negative axes and indices came with this opset.
_FROM_THE_END = 11


class _Facts(dict[str, Any]):
    """A node's attributes and inputs by the schema's names, and None for what it lacks."""

    def __init__(
        self, node: Node, opset: int, inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> None:
        super().__init__(attributes_with_defaults(node, opset))
        for position, value in enumerate(inputs):
            if value is not None:
                self.setdefault(formal_input("", node.op, opset, position)[1], value)
        self.node, self.opset, self.inputs = node, opset, inputs
        self.x: Array = inputs[0] if inputs else None  # type: ignore[assignment]
        self.y: Array = outputs[0]

    def __missing__(self, name: str) -> None:
        return None

    def numbers(self, name: str, default: Sequence[int] = ()) -> Array:
        value = self[name]
        return np.ravel(default if value is None or isinstance(value, str) else value)


def breaks_a_rule(
    node: Node, opset: int, inputs: Sequence[Value], outputs: Sequence[Value]
) -> bool:
    if node.domain:
        return False
    facts = _Facts(node, opset, inputs, outputs)
    try:
        return any(rule(facts) for rule in (*_FOR_ALL, *_BY_OPERATOR.get(node.op, ())))
    except (ValueError, IndexError):  # Lengths that do not fit each other.
        return True


def _has_no_meaning_at_this_size(f: _Facts) -> bool:
    is_elementwise = rule_for(f.node).is_elementwise and not f.node.op.endswith("Normalization")
    if not isinstance(f.x, np.ndarray) or (is_elementwise and "Quantize" not in f.node.op):
        return False
    is_empty = f.x.size == 0 or getattr(f.y, "size", 1) == 0
    if is_empty and f.node.op not in _TAKE_EMPTY_TENSORS:
        return True
    is_data = formal_input("", f.node.op, f.opset, 0)[0] is Role.DATA
    return is_data and f.x.ndim == 0 and f.node.op not in _TAKE_SCALARS


def _counts_from_the_end_too_early(f: _Facts) -> bool:
    has_negative_axes = f.node.op in ("Gather", "OneHot", "TopK")
    names = ("indices",) if has_negative_axes else ("indices", "axis", "axes")
    return f.opset < _FROM_THE_END and any((f.numbers(name) < 0).any() for name in names)


def _repeats_an_axis(f: _Facts) -> bool:
    axes = f.numbers("axes")
    rank = max(np.ndim(f.x), np.ndim(f.y), 1) if axes.size else 1
    return len(set(axes % rank)) < axes.size


def _names_a_later_mode(f: _Facts) -> bool:
    modes = ((name, value) for name, value in f.node.attributes.items() if isinstance(value, str))
    return any(_is_later_mode(f.node.op, f.opset, name, value) for name, value in modes)


@cache
def _is_later_mode(op: str, opset: int, name: str, mode: str) -> bool:
    """Whether the attribute's description names the mode in the newest opset, and not in this."""
    schemas = (find_schema("", op, version) for version in (opset, onnx.defs.onnx_opset_version()))
    texts = (s.attributes[name].description if s and name in s.attributes else "" for s in schemas)
    is_here, is_in_newest = (bool(re.search(rf"\b{re.escape(mode)}\b", text)) for text in texts)
    return is_in_newest and not is_here


def _pads_twice(f: _Facts) -> bool:
    return f["auto_pad"] not in (None, "NOTSET") and (f["pads"] is not None or bool(f["ceil_mode"]))


def _reach(f: _Facts) -> Array:
    weights = f["W"] if f["W"] is not None else f["w"]
    kernel = f.numbers("kernel_shape") if weights is None else np.array(weights.shape[2:])
    if not np.array_equal(f.numbers("kernel_shape", kernel.tolist()), kernel):
        raise ValueError
    return (kernel - 1) * f.numbers("dilations", [1]) + 1


def _has_a_window_off_the_input(f: _Facts) -> bool:
    """Larger than the input, or wholly in the padding, or with steps that SAME cannot pad."""
    reach, sizes = _reach(f), np.array(f.x.shape[2:])
    pads = f.numbers("pads", [0] * 2 * len(sizes)).reshape(2, -1)
    strides = f.numbers("strides", [1])
    if "Pool" in f.node.op:
        starts_past_the_end = (np.array(f.y.shape[2:]) - 1) * strides >= sizes + pads[0]
        if (pads >= f.numbers("kernel_shape")).any() or starts_past_the_end.any():
            return True
    is_same = str(f["auto_pad"]).startswith("SAME")
    return bool((reach > sizes).any() or (is_same and (strides > reach).any()))


def _has_odd_channels(f: _Facts) -> bool:
    weights, group = f["W"] if f["W"] is not None else f["w"], f["group"]
    inputs, outputs = weights.shape[1] * group, weights.shape[0]
    if f.node.op == "ConvTranspose":
        inputs, outputs = outputs, inputs
    has_bias = f["B"] is None or f["B"].shape == (outputs,)
    return inputs != f.x.shape[1] or weights.shape[0] % group or not has_bias


def _has_open_transposed_padding(f: _Facts) -> bool:
    extra, strides = f.numbers("output_padding", [0]), f.numbers("strides", [1])
    is_automatic = f["auto_pad"] != "NOTSET"
    return bool(
        (extra >= strides).any()
        or f["output_shape"] is not None
        or (is_automatic and (f.opset < 11 or extra.any() or (strides > _reach(f)).any()))
        or (f.numbers("pads", [0] * 2).reshape(2, -1) >= _reach(f)).any()
    )


def _lacks_one_value_a_channel(f: _Facts) -> bool:
    by_group = f.node.op == "GroupNormalization" and f.opset < 21
    size = f["num_groups"] if by_group else f.x.shape[1]
    least_rank = 2 if f.node.op == "BatchNormalization" else 3
    return f.x.ndim < least_rank or any(value.shape != (size,) for value in f.inputs[1:])


def _grows_its_first_input(f: _Facts) -> bool:
    """The others must broadcast to the first."""
    return f.x.shape != f.y.shape or any(np.ndim(value) > f.x.ndim for value in f.inputs[1:])


def _pads_past_the_data(f: _Facts) -> bool:
    pads = f.numbers("pads").reshape(2, -1)
    sizes = np.take(f.x.shape, f.numbers("axes", range(f.x.ndim)))
    if f["mode"] == "constant":
        return bool((np.minimum(pads, 0).sum(0) <= -sizes).any())
    return bool((pads < 0).any() or (pads >= sizes).any())


def _has_open_coordinates(f: _Facts) -> bool:
    how, mode = f["coordinate_transformation_mode"], f["mode"]
    if mode != "nearest" and not is_float(f.x.dtype):
        return True
    if f.opset < 11:  # The text does not say where a sample lies.
        return mode != "nearest" or bool((f.numbers("scales") % 1).any())
    lengths = np.take(f.x.shape, f.numbers("axes", range(f.x.ndim))) * f.numbers("scales", [1])
    changed = [new for old, new in zip(f.x.shape, f.y.shape, strict=True) if old != new]
    return (
        (how == "tf_crop_and_resize" and (not f.numbers("roi").size or f["sizes"] is None))
        or (how in ("align_corners", "tf_crop_and_resize") and bool((lengths % 1).any()))
        or (how != "half_pixel" and 1 in changed)
        or (mode == "nearest" and bool(f["antialias"] or f["exclude_outside"]))
        or (mode == "linear" and bool(f["exclude_outside"]))
    )


def _indexes_past_the_data(f: _Facts) -> bool:
    sizes = np.delete(f.x.shape, f["axis"]), np.delete(f["indices"].shape, f["axis"])
    is_shaped_alike = f["updates"] is None or f["updates"].shape == f["indices"].shape
    return bool((sizes[1] > sizes[0]).any()) or not is_shaped_alike


def _indexes_past_the_axis(f: _Facts) -> bool:
    size = f.x.shape[f["axis"]]
    return bool(((f["indices"] < -size) | (f["indices"] >= size)).any())


def _has_odd_updates(f: _Facts) -> bool:
    indices = f["indices"]
    return f["updates"].shape != indices.shape[:-1] + f.x.shape[indices.shape[-1] :]


def _has_odd_directions(f: _Facts) -> bool:
    """Without hidden_size the spec gives no default, though the weights imply one."""
    directions = 1 + (f["direction"] == "bidirectional")
    return f["hidden_size"] is None or len(f["W"]) != directions or len(f["R"]) != directions


def _has_no_whole_frame(f: _Facts) -> bool:
    window, length = f["window"], f["frame_length"]
    length = len(window) if length is None and window is not None else length
    return length is None or length > f.x.shape[1] or (window is not None and len(window) != length)


def _unpools_loosely(f: _Facts) -> bool:
    """The spec does not say which tensor the indices are of, where `output_shape` is another."""
    indices = f["I"]
    is_one_each = len(np.unique(indices)) == indices.size and indices.shape == f.x.shape
    planes = np.arange(indices.size) // f.x[0, 0].size
    is_in_plane = np.array_equal(indices.ravel() // f.y[0, 0].size, planes)
    return (
        f["output_shape"] is not None or f["pads"] is not None or not (is_one_each and is_in_plane)
    )


def _has_an_odd_mask(f: _Facts) -> bool:
    keys = f["K"].shape[-2] + (0 if f["past_key"] is None else f["past_key"].shape[-2])
    mask = f["attn_mask"]
    return mask is not None and (mask.shape[-1] != keys or mask.dtype not in (bool, f.x.dtype))


def _has_a_label_of_no_class(f: _Facts) -> bool:
    labels = f.inputs[1]
    is_outside = (labels < 0) | (labels >= f.x.shape[1])
    is_shaped_alike = labels.shape == f.x.shape[:1] + f.x.shape[2:]
    has_weights = all(np.shape(weights) == f.x.shape[1:2] for weights in f.inputs[2:])
    return (is_outside & (labels != f["ignore_index"])).any() or not (
        is_shaped_alike and has_weights
    )


def _leaves_the_last_part_empty(f: _Facts) -> bool:
    size, parts = f.x.shape[f["axis"]], len(f.node.outputs)
    is_uneven = f["split"] is None and size % parts
    return bool(is_uneven and (f.opset < 18 or -(-size // parts) * (parts - 1) >= size))


def _has_odd_bounds(f: _Facts) -> bool:
    low, high = f["min"], f["max"]
    is_reversed = low is not None and high is not None and low > high
    return bool(np.ndim(low) or np.ndim(high) or (is_reversed and f.opset < 13))


def _is_almost_constant(f: _Facts) -> bool:
    """Its body's variance may then round to below 0, and has an epsilon that its text lacks."""
    return bool((f.x.std(tuple(f["axes"])) <= 0.1 * max(np.abs(f.x).max(), 0.1)).any())


def _starts_before_the_data(f: _Facts) -> bool:
    """Stepping back from there, the spec's clamping gives an element, and numpy none."""
    starts = f.numbers("starts")
    sizes = np.take(f.x.shape, f.numbers("axes", range(starts.size)))
    is_backward = f.numbers("steps", [1]) < 0
    return bool((is_backward & ((starts < -sizes) | (f.numbers("ends") >= 2**31 - 1))).any())


_Rule = Callable[[_Facts], Any]
_FOR_ALL: tuple[_Rule, ...] = (
    _has_no_meaning_at_this_size,
    _counts_from_the_end_too_early,
    _repeats_an_axis,
    _pads_twice,
    _names_a_later_mode,
)
_RULES: list[tuple[str, _Rule]] = [
    ("AveragePool Conv ConvInteger LpPool MaxPool QLinearConv", _has_a_window_off_the_input),
    ("Conv ConvInteger ConvTranspose DeformConv QLinearConv", _has_odd_channels),
    ("ConvTranspose", _has_open_transposed_padding),
    ("BatchNormalization GroupNormalization InstanceNormalization", _lacks_one_value_a_channel),
    ("LayerNormalization PRelu RMSNormalization", _grows_its_first_input),
    ("Pad", _pads_past_the_data),
    ("Resize Upsample", _has_open_coordinates),
    ("GatherElements Scatter ScatterElements", _indexes_past_the_data),
    ("Gather", _indexes_past_the_axis),
    ("Slice", _starts_before_the_data),
    ("Mod", lambda f: is_float(f.x.dtype) and not f["fmod"]),
    ("TopK", lambda f: f["sorted"] == 0),
    ("GlobalAveragePool GlobalLpPool GlobalMaxPool", lambda f: f.x.ndim < 3),
    ("LRN", lambda f: f.x.ndim < 3),
    ("Clip", _has_odd_bounds),
    ("Compress", lambda f: f["condition"].size > np.size(f.x, f["axis"])),
    # Training changed its outputs with opset 14.
    ("BatchNormalization", lambda f: len(f.node.outputs) != (3 if f["training_mode"] else 1)),
    ("MeanVarianceNormalization", _is_almost_constant),
    ("ScatterND", _has_odd_updates),
    (
        "ScatterElements ScatterND",
        lambda f: f["reduction"] not in (None, "none") and f.x.dtype == bool,
    ),
    ("GRU LSTM RNN", _has_odd_directions),
    ("DFT STFT", lambda f: f.x.ndim < 3 or f.x.shape[-1] > 2),
    ("STFT", _has_no_whole_frame),
    ("MaxUnpool", _unpools_loosely),
    ("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", _has_a_label_of_no_class),
    ("NonMaxSuppression", lambda f: (np.diff(np.sort(f["scores"])) == 0).any()),
    # Releases of onnx differ on whether these still square, or take the logarithm, over no axes.
    (
        "ReduceL1 ReduceL2 ReduceLogSum ReduceSumSquare",
        lambda f: f["noop_with_empty_axes"] and not f.numbers("axes").size,
    ),
    ("DequantizeLinear", lambda f: f.x.dtype == np.int32 and f.numbers("x_zero_point").any()),
    # Far below 0 these are all rounding in their own formulas, and near 1 Atanh magnifies it.
    (
        "Gelu Mish Sigmoid Swish",
        lambda f: f.x.size and abs(f.y).max() < 0.01 < abs(f.x).max() / 100,
    ),
    # With a float as the exponent, the spec may mean an integer's power to be taken in floats.
    (
        "Pow",
        lambda f: is_float(f["Y"].dtype) and f.x.dtype.kind == "i" and (abs(f.y) > 2**24).any(),
    ),
    ("Atanh", lambda f: (abs(f.x) > 0.99).any()),
    ("Split", _leaves_the_last_part_empty),
    # The spec does not say what Y holds past a sequence's end.
    ("GRU LSTM RNN", lambda f: f.node.outputs[0] and (f.numbers("sequence_lens") < len(f.x)).any()),
    ("Attention", _has_an_odd_mask),
    ("AffineGrid", lambda f: f.x.shape != (f["size"][0], len(f["size"]) - 2, len(f["size"]) - 1)),
    ("NonMaxSuppression", lambda f: f.x.shape != (len(f["scores"]), f["scores"].shape[-1], 4)),
    ("RoiAlign", lambda f: f["rois"].shape != (len(f["batch_indices"]), 4)),
    ("MaxRoiPool", lambda f: f["rois"].shape[-1] != 5),
    ("CenterCropPad", lambda f: f["shape"].size != f.numbers("axes", range(f.x.ndim)).size),
    ("ReverseSequence", lambda f: f["batch_axis"] == f["time_axis"]),
    ("SplitToSequence", lambda f: f["split"] is not None and not f["keepdims"]),
    ("RandomUniform RandomUniformLike", lambda f: f["low"] > f["high"]),
    # The text gives 1 with the input's probability, and the function body gives 0.
    ("Bernoulli", lambda f: ((f.x <= 0) | (f.x >= 1)).any()),
    # Near a singular matrix, the result is all rounding.
    ("Det", lambda f: not np.linalg.cond(f.x.astype(np.float64)).max() < 100),
]
_BY_OPERATOR: dict[str, list[_Rule]] = {}
for _ops, _rule in _RULES:
    for _op in _ops.split():
        _BY_OPERATOR.setdefault(_op, []).append(_rule)

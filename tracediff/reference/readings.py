"""Where the specification allows two readings: the outputs under the one that we do not follow."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracediff.core.blocks import block_maxima
from tracediff.core.dtypes import (
    Array,
    Value,
    computable,
    dtype_named,
    float_limits,
    is_float,
)
from tracediff.core.graph import Node
from tracediff.reference.operand_types import operand_types
from tracediff.reference.ops.sliding import sweeps
from tracediff.reference.registry import Call, call_kernel, find_kernel, one_per_output
from tracediff.reference.schemas import attributes_with_defaults


class _Reading(NamedTuple):
    sentence: str
    # Keywords for the kernel, over the node's attributes.
    changes: dict[str, Any]
    inputs: Sequence[Value] | None = None
    # Whether the outputs keep the kernel's types, instead of the schema's.
    retyped: bool = False


def other_readings(
    node: Node, inputs: Sequence[Value], opset: int
) -> Iterator[tuple[str, list[Value]]]:
    """For each other reading, a sentence that describes it and the node's outputs under it.

    Each is computed when it is asked for, and may equal the reference's own result.
    """
    find = _FINDERS.get((node.domain, node.op))
    kernel = find and find_kernel(node.domain, node.op, opset)
    if find is None or kernel is None:
        return
    call, attributes = Call(node.op, opset, node.outputs), attributes_with_defaults(node, opset)
    types = operand_types(node.domain, node.op, opset)
    with np.errstate(all="ignore"):
        readings = list(find(call, inputs, attributes))
    for reading in readings:
        with np.errstate(all="ignore"):
            prepared = types.prepared(reading.inputs or inputs)
            results = call_kernel(kernel, prepared, attributes | reading.changes, call)
            outputs = list(results) if reading.retyped else types.finished(results, inputs)
        yield reading.sentence, one_per_output(outputs, node.outputs)


def _attention(
    call: Call, inputs: Sequence[Value], attributes: dict[str, Any]
) -> Iterator[_Reading]:
    if attributes["qk_matmul_output_mode"] == 2 and any(call.outputs[3:]):
        yield _Reading(
            "a masked score is the lowest finite value, not -Inf",
            {"shown_floor": float(float_limits(inputs[0].dtype).min)},
        )


def _rotary_embedding(
    call: Call, inputs: Sequence[Value], attributes: dict[str, Any]
) -> Iterator[_Reading]:
    x, positions, cos, sin = inputs
    pairs = attributes.get("rotary_embedding_dim", 0) // 2
    if 0 < pairs < cos.shape[1]:
        yield _Reading(
            "each position reads the first columns of its own row of a wider cache",
            {},
            [x, positions, cos[:, :pairs], sin[:, :pairs]],
        )


def _matmul_n_bits(
    call: Call, inputs: Sequence[Value], attributes: dict[str, Any]
) -> Iterator[_Reading]:
    for how, rounded in rounded_activations(computable(inputs[0]), attributes):
        yield _Reading(f"accuracy_level lets the activations be {how}", {}, [rounded, *inputs[1:]])


def rounded_activations(a: Array, attributes: Mapping[str, Any]) -> Iterator[tuple[str, Array]]:
    """Each way in which a MatMulNBits may round its first input, and the result.

    `accuracy_level` is the least accuracy, so each level allows the ones before it too.
    """
    level = attributes.get("accuracy_level", 0)
    if level >= 4:
        yield "quantised to int8 in blocks", _through_int8(a, attributes["block_size"])
    for least, dtype in (3, dtype_named("bfloat16")), (2, np.dtype(np.float16)):
        if level >= least:
            yield f"rounded to {dtype.name}", a.astype(dtype).astype(a.dtype)


def _through_int8(a: Array, block_size: int) -> Array:
    """Each block of a row, rounded to 127 steps of its largest magnitude, as onnxruntime does."""
    largest = block_maxima(np.abs(a), block_size)
    # It multiplies by the inverse of the step. Dividing by the step would flip some roundings.
    return np.rint(a * np.where(largest == 0, 0, 127 / largest)) * (largest / 127)


def _pool(call: Call, inputs: Sequence[Value], attributes: dict[str, Any]) -> Iterator[_Reading]:
    (x,), auto_pad = inputs, attributes["auto_pad"]
    if attributes.get("ceil_mode") and attributes.get("count_include_pad"):
        yield _Reading(
            "the part of a window that ceil_mode lets overhang is counted as padding",
            {"count_overhang": True},
        )
    if attributes.get("ceil_mode") and auto_pad == "VALID":
        yield _Reading("ceil_mode has no effect under auto_pad=VALID", {"ceil_mode": 0})
    if auto_pad.startswith("SAME"):
        steps: dict[str, Any] = {name: attributes.get(name) for name in ("strides", "dilations")}
        axes = sweeps(x.shape[2:], attributes["kernel_shape"], auto_pad=auto_pad, **steps)
        totals = [(a.stops - 1) * a.stride + (a.kernel - 1) * a.dilation + 1 - a.size for a in axes]
        before = [int((total + (auto_pad == "SAME_LOWER")) / 2) for total in totals]
        if min(before) < 0:
            after = [total - first for total, first in zip(totals, before, strict=True)]
            yield _Reading(
                "SAME padding that comes out negative crops the input",
                {"auto_pad": "NOTSET", "pads": before + after},
            )
    if call.op == "MaxPool" and np.isnan(computable(x)).any():
        yield _Reading("the maximum passes over NaN", {}, [np.fmax(computable(x), -np.inf)])


def _conv_transpose(
    call: Call, inputs: Sequence[Value], attributes: dict[str, Any]
) -> Iterator[_Reading]:
    if call.opset < 11 and attributes.get("output_shape"):
        other = "SAME_LOWER" if attributes["auto_pad"] == "SAME_UPPER" else "SAME_UPPER"
        yield _Reading(
            "odd padding goes to the side that the text before opset 11 names", {"auto_pad": other}
        )


def _resize(call: Call, inputs: Sequence[Value], attributes: dict[str, Any]) -> Iterator[_Reading]:
    x, mode = inputs[0], attributes["mode"]
    real = np.float32 if x.dtype == np.float64 else np.float64
    yield _Reading(f"coordinates are computed in {real.__name__}", {"coordinate_type": real})
    if mode != "nearest" and not is_float(x.dtype):
        yield _Reading("interpolated integers are rounded, not truncated", {"round_integers": True})
    if mode == "nearest" and call.opset < 11:
        yield _Reading("shrinking takes the element before, not after", {"nearest_mode": "floor"})
    if attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        _, roi, scales, *_ = *inputs, None, None
        if all(value is not None and value.size for value in (roi, scales)):
            starts, ends = computable(roi).reshape(2, -1)
            before = np.take(x.shape, attributes.get("axes", range(x.ndim)))
            sizes = np.abs(before.astype(np.float32) * (ends - starts) * scales).astype(np.int64)
            yield _Reading(
                "the scales apply to the size of the region, not of the input",
                {"keep_aspect_ratio_policy": "stretch"},
                [x, roi, None, sizes],
            )


def _roi_align(
    call: Call, inputs: Sequence[Value], attributes: dict[str, Any]
) -> Iterator[_Reading]:
    if attributes["mode"] == "max":
        yield _Reading(
            "the maximum is over interpolated samples, not over their weighted corners",
            {"interpolate_before_max": True},
        )


def _lstm(call: Call, inputs: Sequence[Value], attributes: dict[str, Any]) -> Iterator[_Reading]:
    if "clip" in attributes:
        yield _Reading("clip also bounds the cell state before its activation", {"clip_cell": True})


def _dropout(call: Call, inputs: Sequence[Value], attributes: dict[str, Any]) -> Iterator[_Reading]:
    if call.opset < 12 and any(call.outputs[1:]):
        yield _Reading("outside training, the mask is all zeros", {"kept": False})
        if call.opset < 10:
            yield _Reading("the mask is boolean", {}, retyped=True)
            yield _Reading("the mask is boolean, and all false", {"kept": False}, retyped=True)


def _clip(call: Call, inputs: Sequence[Value], attributes: dict[str, Any]) -> Iterator[_Reading]:
    x, low, high, *_ = *inputs, None, None
    if is_float(x.dtype) and (low is None or high is None):
        low = np.array(-np.inf, x.dtype) if low is None else low
        high = np.array(np.inf, x.dtype) if high is None else high
        yield _Reading("an omitted bound lets infinities through", {}, [x, low, high])


_Finder = Callable[[Call, Sequence[Value], dict[str, Any]], Iterator[_Reading]]
_FINDERS: dict[tuple[str, str], _Finder] = {
    ("", "Attention"): _attention,
    ("", "AveragePool"): _pool,
    ("", "Clip"): _clip,
    ("", "ConvTranspose"): _conv_transpose,
    ("", "Dropout"): _dropout,
    ("", "LSTM"): _lstm,
    ("", "LpPool"): _pool,
    ("", "MaxPool"): _pool,
    ("", "Resize"): _resize,
    ("", "RoiAlign"): _roi_align,
    ("", "Upsample"): _resize,
    ("com.microsoft", "MatMulNBits"): _matmul_n_bits,
    ("com.microsoft", "RotaryEmbedding"): _rotary_embedding,
}

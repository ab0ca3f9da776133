"""The standard quantisation operators."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from onnx import TensorProto

from tests.reference.differential import (
    SETTINGS,
    assert_agrees_with_onnxruntime,
    assert_model_agrees,
    reference_outputs,
    shapes,
)
from tests.reference.quantised import (
    BYTES,
    OPERAND_TYPES,
    SEEDS,
    levels,
    maybe,
    scales,
    weight_levels,
)
from tests.support.models import make_model, node, normal
from tracediff.core.errors import OperatorError

F32, U8 = np.float32, np.uint8
OPSETS = st.sampled_from([10, 13, 19, 21, 23, 24])


@st.composite
def granularities(draw, opset):
    """A tensor's shape, that of its scale, and the attributes that relate them."""
    shape = draw(shapes(max_side=6))
    kinds = ["tensor"] + ["axis"] * (opset >= 13) + ["block"] * (opset >= 21)
    kind = draw(st.sampled_from(kinds)) if shape else "tensor"
    if kind == "tensor":
        return shape, draw(st.sampled_from([(), (1,)])), {}
    axis = draw(st.integers(-len(shape), len(shape) - 1))
    if kind == "axis":
        return shape, [shape[axis]], {"axis": axis}
    size, blocks = draw(st.integers(2, 4)), list(shape)
    blocks[axis] = -(-shape[axis] // size)
    assume(blocks != [1])  # onnxruntime takes that for one scale, and refuses the block size.
    return shape, blocks, {"axis": axis, "block_size": size}


@SETTINGS
@given(st.data(), OPSETS, SEEDS)
def test_quantize_and_dequantize(data, opset, seed):
    shape, each, attributes = data.draw(granularities(opset))
    dtype = data.draw(st.sampled_from([U8, np.int8] + [np.uint16, np.int16] * (opset >= 21)))
    scale, zero_point = scales(seed, each), maybe(data, levels(seed, each, dtype))
    inputs = [normal(*shape, seed=seed), scale, zero_point]
    (y,) = assert_agrees_with_onnxruntime("QuantizeLinear", inputs, attributes, opset)
    if opset >= 19 and data.draw(st.booleans()):
        scale = scale.astype(np.float16)
    assert_agrees_with_onnxruntime("DequantizeLinear", [y, scale, zero_point], attributes, opset)


@SETTINGS
@given(
    granularities(21),
    st.sampled_from([ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.float8_e4m3fn]),
    SEEDS,
)
def test_a_round_trip_through_a_narrow_type(granularity, dtype, seed):
    shape, each, attributes = granularity
    is_float = dtype is ml_dtypes.float8_e4m3fn
    zero_point = np.zeros(each, dtype) if is_float else levels(seed, each, dtype)
    weights = {"scale": scales(seed, each, 0.004 if is_float else 0.3), "zero": zero_point}
    nodes = [
        node("QuantizeLinear", ["x", "scale", "zero"], ["q"], **attributes),
        node("DequantizeLinear", ["q", "scale", "zero"], ["y"], **attributes),
    ]
    feeds = {"x": np.asarray(normal(*shape, seed=seed))}
    assert_model_agrees(make_model(nodes, feeds, weights=weights, opset=21), feeds)


@SETTINGS
@given(shapes(max_side=8), SEEDS, st.sampled_from([-5, 0, 5]), st.sampled_from([0, 1e-3, 1]))
def test_dynamic_quantize(shape, seed, centre, size):
    x = (normal(*shape, seed=seed) + centre) * size
    assert_agrees_with_onnxruntime("DynamicQuantizeLinear", [x], outputs=3, rtol=0)


@SETTINGS
@given(st.data(), OPERAND_TYPES, SEEDS, st.sampled_from([1, 7, 1500]))
def test_matrix_products(data, types, seed, depth):
    rows, columns = data.draw(shapes(1, 3)), data.draw(st.integers(1, 5))
    each = data.draw(st.sampled_from([(), (1,), (columns,)]))
    batches = rows[:-1] if each != (columns,) and data.draw(st.booleans()) else []
    a = levels(seed, [*rows, depth], types[0])
    b = weight_levels(seed + 1, [*batches, depth, columns], types[1])
    a_zero, b_zero = levels(seed + 2, (), types[0]), weight_levels(seed + 3, each, types[1])
    inputs = [a, b, maybe(data, a_zero), maybe(data, b_zero)]
    assert_agrees_with_onnxruntime("MatMulInteger", inputs)
    inputs = [a, scales(seed), a_zero, b, scales(seed + 1, each), b_zero, F32(depth / 20), a_zero]
    assert_agrees_with_onnxruntime("QLinearMatMul", inputs, opset=data.draw(OPSETS))


@SETTINGS
@given(st.data(), OPERAND_TYPES, SEEDS, st.integers(1, 3), st.integers(1, 2))
def test_convolutions(data, types, seed, rank, group):
    def per_axis(low, high, count=rank):
        return data.draw(shapes(count, count, low, high))

    channels, maps = per_axis(1, 3, 2)
    attributes = {"group": group, "strides": per_axis(1, 2)}
    if data.draw(st.booleans()):
        attributes |= {"pads": per_axis(0, 2, 2 * rank), "dilations": per_axis(1, 2)}
    else:
        attributes["auto_pad"] = data.draw(st.sampled_from(["SAME_UPPER", "SAME_LOWER", "VALID"]))
    x = levels(seed, [2, channels * group, *per_axis(5, 7)], types[0])
    w = weight_levels(seed + 1, [maps * group, channels, *per_axis(2, 3)], types[1])
    x_zero, w_zero = levels(seed + 2, (), types[0]), weight_levels(seed + 3, (), types[1])
    inputs = [x, w, maybe(data, x_zero), maybe(data, w_zero)]
    assert_agrees_with_onnxruntime("ConvInteger", inputs, attributes)
    w_scale = scales(seed + 1, data.draw(st.sampled_from([(), (len(w),)])))
    bias = maybe(data, levels(seed, len(w), np.int16).astype(np.int32))
    inputs = [x, scales(seed), x_zero, w, w_scale, w_zero, F32(0.4), x_zero, bias]
    assert_agrees_with_onnxruntime("QLinearConv", inputs, attributes)


@SETTINGS
@given(BYTES, SEEDS)
def test_sums_too_large_for_float32_are_exact(dtype, seed):
    a, b = levels(seed, (2, 5000), dtype), levels(seed + 1, (5000, 3), dtype)
    zero = dtype(np.iinfo(dtype).min)
    (y,) = reference_outputs("MatMulInteger", [a, b, zero, zero])
    np.testing.assert_array_equal(y, (a.astype(int) - zero) @ (b.astype(int) - zero))


ONES = np.ones((2, 2), U8)
# The stock evaluator gets each of these wrong, or cannot run it.
STOCK_DEFECTS = {
    "dequantize before opset 19": (
        ("DequantizeLinear", [U8([3, 5]), F32(0.5), U8(4)], {}, 10),
        F32([-0.5, 0.5]),
    ),
    "large values saturate": (
        ("QuantizeLinear", [F32([1e10, np.inf, -np.inf]), F32(1), U8(1)], {}, 13),
        U8([255, 255, 0]),
    ),
    "float16 is divided in float32 before opset 23": (
        ("QuantizeLinear", [np.float16([1000]), np.float16(0.1), np.int16(0)], {}, 21),
        np.int16([10002]),
    ),
    "the scale's type is that of the division from opset 23": (
        ("QuantizeLinear", [F32([2049]), np.float16(1), np.int16(0)], {}, 23),
        np.int16([2048]),
    ),
    "a float8 zero point counts": (
        ("QuantizeLinear", [F32([1]), F32(1), ml_dtypes.float8_e5m2(2)], {}, 21),
        np.array([3], ml_dtypes.float8_e5m2),
    ),
    "a zero point for each row": (
        ("MatMulInteger", [5 * ONES, ONES, U8([1, 3])]),
        np.int32([[8, 8], [4, 4]]),
    ),
    "a scale for each row": (
        ("QLinearMatMul", [ONES, F32([1, 3]), U8([0, 0]), ONES, F32(1), U8(0), F32(1), U8(0)]),
        U8([[2, 2], [6, 6]]),
    ),
    "a zero point for each filter in one dimension": (
        ("ConvInteger", [U8([[[1, 2]]]), U8([[[5]], [[5]]]), None, U8([1, 3])]),
        np.int32([[[4, 8], [2, 4]]]),
    ),
    "a tie rounds before an odd zero point is added": (
        ("QLinearConv", [U8([[[1]]]), F32(1), U8(0), U8([[[1]]]), F32(1), U8(0), F32(2), U8(1)]),
        U8([[[1]]]),
    ),
}


@pytest.mark.parametrize("defect", STOCK_DEFECTS)
def test_defects_of_the_stock_evaluator(defect):
    arguments, expected = STOCK_DEFECTS[defect]
    np.testing.assert_array_equal(reference_outputs(*arguments)[0], expected, strict=True)


def test_an_empty_tensor_has_a_scale_of_one():
    y, scale, zero_point = reference_outputs("DynamicQuantizeLinear", [normal(0)], outputs=3)
    assert (y.shape, scale, zero_point) == ((0,), 1, 0)


def test_output_types_follow_the_attribute_or_the_scale():
    inputs, attributes = [U8([3]), np.float16(0.1)], {"output_dtype": TensorProto.FLOAT}
    assert reference_outputs("DequantizeLinear", inputs, {}, 23)[0].dtype == np.float16
    assert reference_outputs("DequantizeLinear", inputs, attributes, 23)[0].dtype == F32


@pytest.mark.parametrize("attributes", [{"axis": 0}, {"axis": 1, "block_size": 2}])
def test_a_scale_of_the_wrong_shape_is_refused(attributes):
    with pytest.raises(OperatorError, match="scale and zero point"):
        reference_outputs("QuantizeLinear", [normal(2, 3), scales(0, 3)], attributes, 21)

"""onnxruntime's operators on quantised tensors."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.reference.differential import (
    SETTINGS,
    assert_agrees_with_onnxruntime,
    assert_model_agrees,
    reference_outputs,
    run_reference,
    shapes,
    single_node,
)
from tests.reference.quantised import (
    BYTES,
    OPERAND_TYPES,
    SEEDS,
    assert_at_most_rare_flips,
    levels,
    maybe,
    scales,
    weight_levels,
)
from tests.support.backend import run_onnxruntime
from tests.support.models import make_model, node, normal
from tracediff.core.errors import OperatorError

DOMAIN = "com.microsoft"
agrees = partial(assert_agrees_with_onnxruntime, domain=DOMAIN)
FLAGS = st.integers(0, 1)
FLOATS = st.sampled_from([np.float32, np.float16])


def nearly_agrees(op, inputs, attributes=None):
    model, feeds = single_node(op, inputs, attributes, domain=DOMAIN)
    assert_at_most_rare_flips(
        run_reference(model, feeds)["y0"], run_onnxruntime(model, feeds)["y0"]
    )


def quantised(seed, shape, dtype):
    return [levels(seed, shape, dtype), scales(seed), levels(seed + 1, (), dtype)]


@SETTINGS
@given(st.data(), OPERAND_TYPES, shapes(1, 3), st.integers(1, 40), SEEDS)
def test_products_with_a_float_result(data, types, rows, depth, seed):
    a, a_scale, a_zero = quantised(seed, [*rows, depth], types[0])
    each = data.draw(st.sampled_from([(), (1,), (5,)]))
    b, b_scale = weight_levels(seed + 2, (depth, 5), types[1]), scales(seed + 2, each)
    b_zero, bias = maybe(data, weight_levels(seed, each, types[1])), maybe(data, normal(5))
    agrees("MatMulIntegerToFloat", [a, b, a_scale, b_scale, maybe(data, a_zero), b_zero, bias])
    agrees("DynamicQuantizeMatMul", [normal(*a.shape, seed=seed), b, b_scale, b_zero, bias])


@SETTINGS
@given(st.data(), OPERAND_TYPES, shapes(3, 3, max_side=9), FLAGS, FLAGS, SEEDS)
def test_quantised_gemm(data, types, sizes, flip_a, flip_b, seed):
    rows, depth, columns = sizes
    each = data.draw(st.sampled_from([(), (columns,)]))
    inputs = quantised(seed, (depth, rows) if flip_a else (rows, depth), types[0])
    inputs += [weight_levels(seed + 2, (columns, depth) if flip_b else (depth, columns), types[1])]
    inputs += [scales(seed + 3, each), weight_levels(seed + 4, each, types[1])]
    inputs += [maybe(data, levels(seed, columns, np.int16).astype(np.int32))]
    attributes = {"transA": flip_a, "transB": flip_b, "alpha": maybe(data, 0.7)}
    agrees("QGemm", inputs, attributes)
    nearly_agrees("QGemm", [*inputs, np.float32(0.2), inputs[2]], attributes)


@SETTINGS
@given(st.data(), BYTES, shapes(1, max_side=5), SEEDS)
def test_elementwise(data, dtype, shape, seed):
    a, b = quantised(seed, shape, dtype), quantised(seed + 2, shape[1:], dtype)
    y = [scales(seed + 4, size=0.04), levels(seed + 4, (), dtype)]
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    nearly_agrees("QLinearWhere", [normal(*shape) > 0, *a, *b, *y])
    nearly_agrees("QLinearConcat", [*y, *a, *quantised(seed + 5, shape, dtype)], {"axis": axis})
    nearly_agrees("QLinearSigmoid", [*a, y[0] / 8, y[1]])
    nearly_agrees("QLinearLeakyRelu", [*a, *y], {"alpha": maybe(data, 0.3)})
    y[1] = maybe(data, y[1])
    nearly_agrees("QLinearAdd", [*a, *b, *y])
    nearly_agrees("QLinearMul", [*a, *b, *y])


@SETTINGS
@given(st.data(), BYTES, shapes(2, min_side=2), st.sampled_from([11, 13]), SEEDS)
def test_softmax(data, dtype, shape, opset, seed):
    attributes = {"axis": data.draw(st.integers(-len(shape), len(shape) - 1)), "opset": opset}
    y = [
        np.float32(data.draw(st.sampled_from([1 / 256, 1 / 255, 0.0059]))),
        dtype(np.iinfo(dtype).min),
    ]
    nearly_agrees("QLinearSoftmax", [*quantised(seed, shape, dtype), *y], attributes)


@SETTINGS
@given(st.data(), BYTES, shapes(3, 5, 4, 6), FLAGS, SEEDS)
def test_pools(data, dtype, shape, channels_last, seed):
    inputs = quantised(seed, shape, dtype)
    inputs += [scales(seed + 1), inputs[2]]
    attributes, rank = {"channels_last": channels_last}, len(shape) - 2
    nearly_agrees("QLinearGlobalAveragePool", inputs, attributes)
    attributes |= {
        "kernel_shape": data.draw(shapes(rank, rank, 2, 3)),
        "strides": data.draw(shapes(rank, rank, 1, 2)),
        "pads": data.draw(shapes(2 * rank, 2 * rank, 0, 1)),
        "count_include_pad": data.draw(FLAGS),
        "ceil_mode": data.draw(FLAGS),
    }
    nearly_agrees("QLinearAveragePool", inputs, attributes)


@pytest.mark.parametrize("channels_last", [0, 1])
def test_convolution(channels_last):
    x, w = quantised(0, (2, 4, 4, 4), np.uint8), quantised(2, (3, 4, 2, 2), np.uint8)
    agrees("QLinearConv", [*x, *w, np.float32(0.5), x[2]], {"channels_last": channels_last})


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
@pytest.mark.parametrize("axis", [None, 0, -1])
def test_quantize_and_dequantize(dtype, axis):
    each = () if axis is None else (3,)
    parameters = [scales(0, each), levels(0, each, dtype)]
    (y,) = agrees("QuantizeLinear", [normal(3, 2, 3), *parameters], {"axis": axis})
    agrees("DequantizeLinear", [y, *parameters], {"axis": axis})


@SETTINGS
@given(st.data(), st.sampled_from([2, 4, 8]), st.sampled_from([16, 32]), FLOATS, SEEDS)
def test_matmul_n_bits(data, bits, block_size, dtype, seed):
    depth, columns = data.draw(st.integers(1, 100)), data.draw(st.integers(1, 6))
    groups = -(-depth // block_size)
    zero_points = [None, levels(seed + 1, (columns, -(-groups * bits // 8)), np.uint8)]
    group_of_row = None
    if bits == 4:
        zero_points.append(scales(seed + 1, (columns, groups), 8, dtype))
        group_of_row = maybe(data, levels(seed, depth, np.uint8).astype(np.int32) % groups)
    if group_of_row is not None:
        del zero_points[1]  # onnxruntime then ignores packed zero points.
    inputs = [
        normal(*data.draw(shapes(1, 2)), depth, seed=seed, dtype=dtype),
        levels(seed, (columns, groups, block_size * bits // 8), np.uint8),
        scales(seed, (columns, groups), dtype=dtype),
        data.draw(st.sampled_from(zero_points)),
        group_of_row,
        maybe(data, normal(columns, dtype=dtype)),
    ]
    agrees(
        "MatMulNBits", inputs, {"K": depth, "N": columns, "bits": bits, "block_size": block_size}
    )


def test_reordered_rows_take_the_packed_zero_point_of_their_group():
    weights, group_of_row = np.zeros((1, 2, 8), np.uint8), np.arange(32, dtype=np.int32) % 2
    inputs = [np.eye(32, dtype=np.float32), weights, np.float32([1, 10]), np.uint8([0x21])]
    attributes = {"K": 32, "N": 1, "block_size": 16}
    (y,) = reference_outputs("MatMulNBits", [*inputs, group_of_row], attributes, domain=DOMAIN)
    assert y.ravel().tolist() == [-1, -20] * 16


@SETTINGS
@given(shapes(3, 3, max_side=21), FLAGS, st.sampled_from([16, 64]), SEEDS)
def test_matmul_bnb4(sizes, kind, block_size, seed):
    rows, depth, columns = sizes
    count = depth * columns
    weights = [levels(seed, -(-count // 2), np.uint8), scales(seed, -(-count // block_size))]
    attributes = {"K": depth, "N": columns, "block_size": block_size, "quant_type": kind}
    agrees("MatMulBnb4", [normal(rows, depth, seed=seed), *weights], attributes)


def test_prepacked_weights_are_refused():
    inputs = [normal(1, 16), levels(0, (1, 1, 8), np.uint8), scales(0, 1)]
    attributes = {"K": 16, "N": 1, "block_size": 16, "weight_prepacked": 1}
    with pytest.raises(OperatorError, match="prepacked"):
        reference_outputs("MatMulNBits", inputs, attributes, domain=DOMAIN)


@SETTINGS
@given(st.data(), st.sampled_from([np.uint8, ml_dtypes.int4, ml_dtypes.uint4]), FLOATS, SEEDS)
def test_gather_block_quantized(data, stored, dtype, seed):
    shape, packed = [20, 3, 48], stored is np.uint8
    bits = data.draw(st.sampled_from([2, 4, 8])) if packed else 4
    axes = (0, 2) if packed else data.draw(shapes(2, 2, -3, 2))
    each = list(shape)
    each[axes[1]] = -(-shape[axes[1]] // 16)

    def table(seed, shape):
        return levels(seed, [*shape[:-1], -(-shape[-1] * bits // 8)] if packed else shape, stored)

    weights = {"data": table(seed, shape), "scales": scales(seed, each, dtype=dtype)}
    if data.draw(st.booleans()):
        weights["zero_points"] = table(seed + 1, each)
    feeds = {"ids": np.asarray(np.random.default_rng(seed).integers(-22, 22, data.draw(shapes(1))))}
    attributes = {"bits": bits, "block_size": 16, "gather_axis": axes[0], "quantize_axis": axes[1]}
    inputs = ["data", "ids", *list(weights)[1:]]
    gather = node("GatherBlockQuantized", inputs, ["y"], domain=DOMAIN, **attributes)
    assert_model_agrees(make_model([gather], feeds, None, weights, 21, [DOMAIN]), feeds)


@SETTINGS
@given(st.data(), st.sampled_from(["forward", "reverse", "bidirectional"]), BYTES, SEEDS)
def test_dynamic_quantize_lstm(data, direction, dtype, seed):
    steps, batch, width, size = data.draw(shapes(4, 4, 2, 4))
    count = 1 + (direction == "bidirectional")
    each = data.draw(st.sampled_from([(count,), (count, 4 * size)]))
    zero_point = np.full(each, 64 * (dtype is np.uint8), dtype)
    inputs = [
        normal(steps, batch, width, seed=seed),
        *(weight_levels(seed + rows, (count, rows, 4 * size), dtype) for rows in (width, size)),
        maybe(data, normal(count, 8 * size, seed=seed + 1)),
        maybe(data, np.full(batch, steps, np.int32)),
        *(maybe(data, state) for state in normal(2, count, batch, size, seed=seed + 2)),
        maybe(data, normal(count, 3 * size, seed=seed + 3)),
        *(scales(seed, each), zero_point, scales(seed + 1, each), zero_point),
    ]
    attributes = {"direction": direction, "hidden_size": size, "clip": maybe(data, 2.0)}
    agrees("DynamicQuantizeLSTM", inputs, attributes, outputs=3, atol=1e-5)

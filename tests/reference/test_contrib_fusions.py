"""onnxruntime's fused activations, normalisations and products."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.reference.differential import (
    SETTINGS,
    assert_agrees_with_onnxruntime,
    assert_same,
    reference_outputs,
    shapes,
)
from tests.reference.quantised import SEEDS, levels, maybe, scales, weight_levels
from tests.support.models import normal
from tracediff.core.dtypes import dtype_named
from tracediff.core.errors import OperatorError

agrees = partial(assert_agrees_with_onnxruntime, domain="com.microsoft")
outputs_of = partial(reference_outputs, domain="com.microsoft")
FLAGS = st.integers(0, 1)
FLOATS = st.sampled_from([np.float32, np.float16])
EPSILONS = st.sampled_from([None, 1e-5, 0.1])


@SETTINGS
@given(st.data(), shapes(1), SEEDS)
def test_gelus(data, shape, seed):
    x, bias = normal(*shape, seed=seed, scale=3), normal(shape[-1], seed=seed + 1)
    agrees("Gelu", [x], atol=1e-6)
    agrees("BiasGelu", [x, bias], atol=1e-6)
    agrees("FastGelu", [x, maybe(data, bias)], atol=2e-6)
    agrees("QuickGelu", [x], {"alpha": maybe(data, 1.0)}, atol=1e-6)


@SETTINGS
@given(st.data(), shapes(1, min_side=3), FLOATS, EPSILONS, SEEDS)
def test_normalisations_in_the_default_domain(data, shape, dtype, epsilon, seed):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    x, scale = normal(*shape, seed=seed, dtype=dtype), normal(*shape[axis:], dtype=dtype)
    attributes = {"axis": axis, "epsilon": epsilon}
    assert_agrees_with_onnxruntime("SimplifiedLayerNormalization", [x, scale], attributes, 14, 2)
    assert_agrees_with_onnxruntime("LayerNormalization", [x, scale, scale], attributes, 11)


@SETTINGS
@given(st.data(), shapes(2, 3, min_side=3), FLOATS, EPSILONS, SEEDS)
def test_skip_normalisations(data, shape, dtype, epsilon, seed):
    skip_shape = data.draw(st.sampled_from([shape, shape[-2:], [1, *shape[1:]][-len(shape) :]]))
    x = normal(*shape, seed=seed, dtype=dtype)
    skip = normal(*(skip_shape if len(shape) == 3 else shape), seed=seed + 1, dtype=dtype)
    gamma, beta, bias = normal(3, shape[-1], seed=seed + 2, dtype=dtype)
    beta, bias, attributes = maybe(data, beta), maybe(data, bias), {"epsilon": epsilon}
    agrees("SkipLayerNormalization", [x, skip, gamma, beta, bias], attributes, outputs=4)
    agrees("SkipSimplifiedLayerNormalization", [x, skip, gamma, bias], attributes, outputs=4)


@SETTINGS
@given(st.data(), shapes(2, 2), EPSILONS, SEEDS)
def test_embeddings(data, shape, epsilon, seed):
    random = np.random.default_rng(seed)
    words, segments, positions = random.integers(0, 5, (3, *shape), np.int32)
    segments, mask = maybe(data, segments), maybe(data, random.integers(0, 2, shape, np.int32))
    positions = data.draw(st.sampled_from([None, positions, positions[:1]]))

    def five(make):
        sizes = [(5, 8), (5, 8), None if segments is None else (5, 8), (8,), (8,)]
        return [size and make(seed + index, size) for index, size in enumerate(sizes)]

    inputs = [words, segments, *five(lambda seed, size: normal(*size, seed=seed)), mask, positions]
    agrees("EmbedLayerNormalization", inputs, {"epsilon": epsilon}, outputs=3)
    inputs = [words, segments, *five(lambda seed, size: levels(seed, size, np.uint8)), mask]
    inputs += five(lambda seed, _: scales(seed)) + five(lambda seed, _: levels(seed, (), np.uint8))
    agrees("QEmbedLayerNormalization", inputs, {"epsilon": epsilon}, outputs=2)


@SETTINGS
@given(st.data(), shapes(0, 2), shapes(3, 3), SEEDS)
def test_fused_matmul(data, batches, sizes, seed):
    attributes, operands = {"alpha": maybe(data, 0.3)}, []
    for name, matrix in ("A", sizes[:2]), ("B", sizes[1:]):
        flipped, moved = data.draw(FLAGS), data.draw(FLAGS) if batches else 0
        x = normal(*batches, *matrix, seed=seed + len(operands))
        x = x.mT if flipped else x
        operands.append(np.ascontiguousarray(np.moveaxis(x, -2, 0) if moved else x))
        attributes |= {f"trans{name}": flipped, f"transBatch{name}": moved}
    agrees("FusedMatMul", operands, attributes)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *((name, {}) for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")),
        *((name, {"alpha": 0.3}) for name in ("Elu", "LeakyRelu", "ThresholdedRelu")),
        ("HardSigmoid", {"alpha": 0.3, "beta": 0.4}),
        ("ParametricSoftplus", {"alpha": 0.3, "beta": 0.4}),
        ("ScaledTanh", {"alpha": 0.3, "beta": 0.4}),
        ("Selu", {"alpha": 1.5, "gamma": 1.1}),
    ],
)
def test_fused_gemm(activation, parameters):
    attributes = {f"activation_{name}": value for name, value in parameters.items()}
    attributes |= {"activation": activation, "alpha": 0.7, "beta": 1.3, "transB": 1}
    agrees("FusedGemm", [normal(3, 4), normal(5, 4, seed=1), normal(5, seed=2)], attributes)


@SETTINGS
@given(
    st.data(),
    st.sampled_from(
        [
            *((name, None) for name in (None, "Relu", "Sigmoid", "Tanh")),
            ("LeakyRelu", [0.2]),
            ("Clip", [-0.5, 1.0]),
            ("HardSigmoid", [0.2, 0.6]),
        ]
    ),
    shapes(1, 3, 2),
    st.integers(1, 2),
)
def test_fused_conv(data, activation, sides, group):
    x, w = normal(2, 4, *sides), normal(6, 4 // group, *[3] * len(sides), seed=1, scale=0.2)
    inputs = [x, w, maybe(data, normal(6, seed=2)), maybe(data, normal(2, 6, *sides, seed=3))]
    attributes = {"activation": activation[0], "activation_params": activation[1]}
    agrees("FusedConv", inputs, attributes | {"group": group, "pads": [1, 1] * len(sides)})


def test_an_unknown_activation_is_refused():
    with pytest.raises(OperatorError, match="activation Mish is not implemented"):
        outputs_of("FusedGemm", [normal(2, 2), normal(2, 2)], {"activation": "Mish"})


def test_fusions_that_onnxruntime_runs_only_on_a_gpu_equal_their_parts():
    def standard(op, *inputs, **attributes):
        return assert_agrees_with_onnxruntime(op, inputs, attributes)[0]

    x, w, bias = normal(2, 3, 4), normal(4, 4, seed=1), normal(4, seed=2)
    for inner, mask in (1, normal(2, 1, 4, seed=3)), (0, normal(1, 3, 4, seed=3)):
        (y,) = outputs_of("BiasSoftmax", [x, mask], {"axis": 2, "is_inner_broadcast": inner})
        assert_same(y, standard("Softmax", x + mask))
    (y,) = outputs_of("GemmFastGelu", [x, w, bias])
    assert_same(y, standard("Gelu", x @ w + bias, approximate="tanh"))
    (y,) = outputs_of("BiasSplitGelu", [x, bias])
    assert_same(y, (x + bias)[..., :2] * standard("Gelu", (x + bias)[..., 2:]))
    assert_same(outputs_of("BiasAdd", [x, bias, x])[0], 2 * x + bias)


def cast(values, source, target):
    return [v.astype(target) if v is not None and v.dtype == source else v for v in values]


@pytest.mark.parametrize("dtype", [dtype_named("float16"), dtype_named("bfloat16")])
def test_narrow_floats_are_computed_in_float32_and_rounded_once(dtype):
    x, w, ids = normal(1, 4, 4), normal(4, 12, seed=1), np.int32([[0, 3]])
    bias, levels8 = x[0, 0], weight_levels(0, (4, 4), np.uint8)
    for op, inputs, attributes, outputs in [
        ("FastGelu", [x, bias], {}, 1),
        ("FusedMatMul", [x, w], {"alpha": 0.3}, 1),
        ("Attention", [x, w, w[0]], {"num_heads": 2}, 2),
        ("MultiHeadAttention", [x, x, x], {"num_heads": 2}, 3),
        ("EmbedLayerNormalization", [ids, None, x[0], x[0], None, bias, bias], {}, 3),
        ("MatMulIntegerToFloat", [levels8, levels8, scales(0), scales(1)], {}, 1),
    ]:
        narrow = cast(inputs, np.float32, dtype)
        wide = outputs_of(op, cast(narrow, dtype, np.float32), attributes, outputs=outputs)
        actual = outputs_of(op, narrow, attributes, outputs=outputs)
        for ours, expected in zip(actual, cast(wide, np.float32, dtype), strict=True):
            assert_same(ours, expected, rtol=0)

import math

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.reference.differential import (
    SETTINGS,
    assert_agrees_with_onnxruntime,
    assert_same,
    reference_outputs,
    shapes,
    tensors,
)
from tests.reference.strategies import one_of
from tests.support.models import normal

# The opset of each version that onnxruntime runs, and the attributes to vary.
UNARY = {
    **{op: ([7, 13], []) for op in ("Relu", "Sigmoid", "Tanh", "Exp", "Log", "Sqrt", "Reciprocal")},
    **{op: ([7, 22], []) for op in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan")},
    **{op: ([9, 22], []) for op in ("Sinh", "Cosh", "Asinh", "Acosh", "Atanh")},
    **{op: ([7, 22], []) for op in ("Softplus", "Softsign")},
    "Erf": ([9, 13], []),
    "Gelu": ([20], []),
    "Mish": ([18, 22], []),
    "HardSwish": ([14, 22], []),
    "Swish": ([24], ["alpha"]),
    "Celu": ([12], ["alpha"]),
    "Elu": ([7, 22], ["alpha"]),
    "LeakyRelu": ([7, 16], ["alpha"]),
    "ThresholdedRelu": ([10, 22], ["alpha"]),
    "Selu": ([7, 22], ["alpha", "gamma"]),
    "HardSigmoid": ([7, 22], ["alpha", "beta"]),
    "Shrink": ([9], ["bias", "lambd"]),
}


@pytest.mark.parametrize("op", UNARY)
def test_unary(op):
    opsets, names = UNARY[op]
    for opset in opsets:
        for x in normal(3, 40, scale=3), normal(0, 2), np.asarray(np.float32(-0.3)):
            for value in (None, 0.4, 1.5) if names else (None,):
                attributes = dict.fromkeys(names, value)
                assert_agrees_with_onnxruntime(op, [x], attributes, opset, atol=1e-6)


@pytest.mark.parametrize("op", sorted(set(UNARY) - {"ThresholdedRelu", "Shrink"}))
def test_nan_stays_nan_and_float64_stays_float64(op):
    opset = onnx.defs.onnx_opset_version()
    # Celu takes float64 from opset 28.
    for dtype in ["f4"] if op == "Celu" and opset < 28 else ["f4", "f8"]:
        (y,) = reference_outputs(op, [np.array([np.nan], dtype)], opset=opset)
        assert_same(y, np.array([np.nan], dtype))


def phi(x):
    return math.erfc(-x / math.sqrt(2)) / 2


def tanh_gelu(x):
    return x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("op", "attributes", "exact", "magnitude"),
    [
        ("Erf", {}, math.erf, lambda x, y: y),
        ("Gelu", {}, lambda x: x * phi(x), lambda x, y: x),
        ("Gelu", {"approximate": "tanh"}, tanh_gelu, lambda x, y: x),
        ("Sigmoid", {}, lambda x: 1 / (1 + math.exp(-x)), lambda x, y: y),
        ("Mish", {}, lambda x: x * math.tanh(math.log1p(math.exp(x))), lambda x, y: y),
        ("HardSwish", {}, lambda x: x * min(max(x / 6 + 0.5, 0), 1), lambda x, y: x),
    ],
)
def test_accuracy_in_the_last_place(op, attributes, exact, magnitude, dtype):
    half = np.concatenate([np.linspace(0, 7, 20_000), np.geomspace(1e-30, 80, 2_000)])
    x = np.concatenate([half, -half]).astype(dtype)
    expected = np.array([exact(value) for value in x.tolist()])
    (y,) = reference_outputs(op, [x], attributes)
    assert (abs(y - expected) <= 4 * np.finfo(dtype).eps * abs(magnitude(x, expected))).all()


def test_erf_and_gelu_saturate():
    x = np.float32([*np.geomspace(6, 3e38, 5_000), np.inf])
    assert (reference_outputs("Erf", [x])[0] == 1).all()
    assert (reference_outputs("Erf", [-x])[0] == -1).all()
    assert (reference_outputs("Gelu", [x])[0] == x).all()
    assert (abs(reference_outputs("Gelu", [-x[:-1]])[0]) < 1e-8).all()


def test_relu_keeps_an_integer_type():
    assert_agrees_with_onnxruntime("Relu", [np.int8([-128, 0, 127])], opset=14)


@SETTINGS
@given(st.data(), shapes(), one_of([7, 11, 12, 13]))
def test_clip(data, shape, opset):
    dtype = data.draw(one_of(["f4", "f8", "i8", "u1"] if opset >= 12 else ["f4"]))
    x = data.draw(tensors(shape, [dtype]))
    low, high = (data.draw(st.none() | tensors([], [dtype])) for _ in range(2))
    if opset >= 11:
        assert_agrees_with_onnxruntime("Clip", [x, low, high], opset=opset)
    elif low is None or high is None or low <= high:
        limits = {name: v and float(v) for name, v in {"min": low, "max": high}.items()}
        assert_agrees_with_onnxruntime("Clip", [x], limits, opset)


@SETTINGS
@given(st.data(), shapes(), one_of([7, 9, 16]))
def test_prelu(data, shape, opset):
    tail = shape[data.draw(st.integers(0, len(shape))) :]
    slope = data.draw(tensors([data.draw(one_of([1, size])) for size in tail]))
    assert_agrees_with_onnxruntime("PRelu", [data.draw(tensors(shape)), slope], opset=opset)


@SETTINGS
@given(st.data(), shapes(), one_of([7, 12, 13, 15]))
def test_pow(data, shape, opset):
    types = ["f4", "f8", "i4", "i8"] if opset >= 12 else [data.draw(one_of(["f4", "f8"]))]
    base = data.draw(tensors(shape, types))
    exponent = data.draw(tensors(shape[data.draw(st.integers(0, len(shape))) :], types))
    if base.dtype.kind == "i":
        base, exponent = np.where(base == 0, 2, base), exponent.round()
    elif data.draw(st.booleans()):
        exponent = (exponent * 2).round()
    assert_agrees_with_onnxruntime("Pow", [base, exponent], opset=opset, rtol=1e-6)


def test_pow_has_the_special_values_of_c():
    values = np.float32([-np.inf, -2, -1, -0.5, -0.0, 0, 0.5, 1, 2, 3, -3, np.inf, np.nan])
    with np.errstate(all="ignore"):
        expected = np.power(values[:, None], values)
    assert_same(reference_outputs("Pow", [values[:, None], values]), [expected], atol=0)


def test_integer_pow_is_exact():
    assert reference_outputs("Pow", [np.int64([3]), np.int32(39)])[0].tolist() == [3**39]

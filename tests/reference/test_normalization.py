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
    tensors,
)
from tests.reference.strategies import flags, one_of
from tests.support.models import normal

floats = one_of(["f4", "f8"])
epsilons = one_of([None, 0.1])


def axis_of(shape):
    return st.integers(-len(shape), len(shape) - 1)


@SETTINGS
@given(st.data(), shapes(2, 5), one_of([7, 8, 9, 13, 14, 15]), floats, epsilons, flags)
def test_batch_normalization(data, shape, opset, dtype, epsilon, spatial):
    attributes = {"epsilon": epsilon, "spatial": spatial if opset < 9 else None}
    features = shape[1:] if attributes["spatial"] == 0 else shape[1:2]
    *inputs, variance = (data.draw(tensors(s, [dtype])) for s in [shape] + [features] * 4)
    inputs.append(np.abs(variance) + 0.1)
    tolerance = 1e-5 if dtype == "f4" else 1e-12
    assert_agrees_with_onnxruntime("BatchNormalization", inputs, attributes, opset, atol=tolerance)


@SETTINGS
@given(st.data(), shapes(3, 5, min_side=2), one_of([14, 15]))
def test_batch_normalization_in_training(data, shape, opset):
    inputs = [data.draw(tensors(s)) for s in [shape] + [shape[1:2]] * 4]
    attributes = {"training_mode": 1, "momentum": 0.75}
    assert_agrees_with_onnxruntime("BatchNormalization", inputs, attributes, opset, 3)


@pytest.mark.parametrize("opset", [7, 9, 13, 15])
def test_batch_normalization_ignores_the_statistics_of_the_batch(opset):
    inputs = [np.float32([[5], [9]]), *np.float32([[3], [1], [1], [4]])]
    (y,) = reference_outputs("BatchNormalization", inputs, {"epsilon": 0.0}, opset)
    assert y.tolist() == [[7], [13]]


@SETTINGS
@given(st.data(), shapes(1, 4, min_side=3), floats, epsilons, flags, st.integers(1, 3))
def test_layer_normalization(data, shape, dtype, epsilon, biased, outputs):
    axis = data.draw(axis_of(shape))
    inputs = [data.draw(tensors(s, [dtype])) for s in [shape] + [shape[axis:]] * (1 + biased)]
    attributes = {"axis": axis, "epsilon": epsilon}
    assert_agrees_with_onnxruntime("LayerNormalization", inputs, attributes, 17, outputs, atol=1e-5)


@SETTINGS
@given(st.data(), shapes(1, 4), floats, epsilons)
def test_rms_normalization(data, shape, dtype, epsilon):
    axis = data.draw(axis_of(shape))
    inputs = [data.draw(tensors(s, [dtype])) for s in (shape, shape[axis:])]
    attributes = {"axis": axis, "epsilon": epsilon}
    assert_agrees_with_onnxruntime("RMSNormalization", inputs, attributes, 23)


@SETTINGS
@given(st.data(), shapes(3, 5, min_side=3), one_of([7, 22]), epsilons)
def test_instance_normalization(data, shape, opset, epsilon):
    inputs = [data.draw(tensors(s)) for s in (shape, shape[1:2], shape[1:2])]
    assert_agrees_with_onnxruntime("InstanceNormalization", inputs, {"epsilon": epsilon}, opset)


@SETTINGS
@given(st.data(), shapes(1, 3, min_side=4), one_of([1, 2, 3, 6]), epsilons)
def test_group_normalization(data, sizes, groups, epsilon):
    inputs = [data.draw(tensors(shape)) for shape in ([2, 6, *sizes], [6], [6])]
    attributes = {"num_groups": groups, "epsilon": epsilon}
    assert_agrees_with_onnxruntime("GroupNormalization", inputs, attributes, 21, rtol=2e-4)


def test_group_normalization_18_scales_each_group():
    inputs = [np.float32([[0, 2, 5, 1]]), np.float32([1, 3]), np.float32([0, 10])]
    (y,) = reference_outputs("GroupNormalization", inputs, {"num_groups": 2, "epsilon": 0.0}, 18)
    assert y.tolist() == [[-1, 1, 13, 7]]


@SETTINGS
@given(st.data(), shapes(1, 4), floats, st.integers(1, 2), one_of([7, 22]))
def test_lp_normalization(data, shape, dtype, p, opset):
    x = data.draw(tensors(shape, [dtype])).round()
    attributes = {"p": p, "axis": data.draw(axis_of(shape))}
    assert_agrees_with_onnxruntime("LpNormalization", [x], attributes, opset)


@SETTINGS
@given(st.data(), shapes(4, 4, max_side=7), one_of([1, 3, 5]), one_of([7, 13]))
def test_lrn(data, shape, size, opset):
    attributes = {"size": size, "alpha": 0.5, "beta": 0.6, "bias": 2.0}
    assert_agrees_with_onnxruntime("LRN", [data.draw(tensors(shape))], attributes, opset)


def test_lrn_of_even_size_reaches_further_up():
    attributes = {"size": 2, "alpha": 2.0, "beta": 1.0, "bias": 0.0}
    (y,) = reference_outputs("LRN", [np.float64([[[1], [2], [4]]])], attributes)
    assert_same(y, np.float64([[[1 / 5], [2 / 20], [4 / 16]]]))


@SETTINGS
@given(st.data(), shapes(4, 4, min_side=3), one_of([None, [1, 2, 3], [2, 3]]), one_of([9, 13]))
def test_mean_variance_normalization(data, shape, axes, opset):
    x = data.draw(tensors(shape))
    assert_agrees_with_onnxruntime("MeanVarianceNormalization", [x], {"axes": axes}, opset)


@SETTINGS
@given(st.data(), shapes(2, 4), one_of(["Softmax", "LogSoftmax", "Hardmax"]), one_of([7, 11, 13]))
def test_softmax(data, shape, op, opset):
    x = data.draw(tensors(shape, ["f4"] if op == "Hardmax" else ["f4", "f8"])).round(1)
    attributes = {"axis": data.draw(st.none() | axis_of(shape))}
    assert_agrees_with_onnxruntime(op, [x], attributes, opset)


@pytest.mark.parametrize(("opset", "share"), [(11, 1 / 8), (13, 1 / 4)])
def test_softmax_flattens_before_opset_13(opset, share):
    (y,) = reference_outputs("Softmax", [np.zeros((3, 2, 4), "f4")], opset=opset)
    assert (y == share).all()


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty_softmax(op, shape):
    assert_agrees_with_onnxruntime(op, [normal(*shape)])


def test_softmax_of_masked_and_broken_rows():
    x = np.float32([[0, -np.inf, 0], [-3e38, -3e38, 5], [1, np.nan, 2], [-np.inf] * 3])
    expected = np.float32([[0.5, 0, 0.5], [0, 0, 1], [np.nan] * 3, [np.nan] * 3])
    assert_same(reference_outputs("Softmax", [x]), [expected])


@pytest.mark.parametrize(
    ("op", "shapes", "attributes"),
    [
        ("Softmax", [(100_000, 3)], {"axis": 0}),
        ("LogSoftmax", [(100_000, 3)], {"axis": 0}),
        ("LayerNormalization", [(3, 100, 1000), (1000,), (1000,)], {}),
        ("InstanceNormalization", [(1, 2, 400, 500), (2,), (2,)], {}),
        ("GlobalAveragePool", [(1, 2, 400, 500)], {}),
        ("LpNormalization", [(100_000, 3)], {"axis": 0}),
    ],
)
def test_long_sums_keep_float32_accuracy(op, shapes, attributes):
    inputs = [normal(*shape, seed=seed) + 2 for seed, shape in enumerate(shapes)]
    (exact,) = reference_outputs(op, [value.astype("f8") for value in inputs], attributes)
    (y,) = reference_outputs(op, inputs, attributes)
    assert_same(y, exact.astype("f4"), rtol=3 * np.finfo("f4").eps)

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
from tests.reference.strategies import flags, integers, one_of, sliding
from tests.support.models import normal


def draw_pool(data, opset, dilated_since, ceil_since, dtypes=("f4",)):
    sizes, attributes = data.draw(sliding(dilated=opset >= dilated_since))
    if attributes.get("auto_pad", "").startswith("SAME") and attributes["strides"]:
        # A longer stride has two readings.
        attributes["strides"] = list(map(min, attributes["strides"], attributes["kernel_shape"]))
    if opset >= ceil_since:
        attributes["ceil_mode"] = data.draw(flags)
    return data.draw(tensors(data.draw(integers(2, 1, 3)) + sizes, dtypes)), attributes


@SETTINGS
@given(st.data(), one_of([7, 8, 10, 11, 12, 22]), flags, flags)
def test_max_pool(data, opset, indexed, storage_order):
    dtypes = ["f4"] + ["f8"] * (opset >= 8) + ["i1", "u1"] * (opset >= 12)
    x, attributes = draw_pool(data, opset, 10, 10, dtypes)
    indexed = indexed and opset >= 8
    if indexed:
        attributes["storage_order"] = storage_order
    assert_agrees_with_onnxruntime("MaxPool", [x], attributes, opset, 1 + indexed, rtol=0)


@SETTINGS
@given(st.data(), one_of([7, 10, 11, 19, 22]), flags)
def test_average_pool(data, opset, count_include_pad):
    x, attributes = draw_pool(data, opset, 19, 10)
    attributes["count_include_pad"] = count_include_pad
    assert_agrees_with_onnxruntime("AveragePool", [x], attributes, opset, atol=1e-6)


@SETTINGS
@given(st.data(), one_of([7, 11, 18, 22]), st.integers(1, 3))
def test_lp_pool(data, opset, p):
    x, attributes = draw_pool(data, opset, 18, 18)
    assert_agrees_with_onnxruntime("LpPool", [x], attributes | {"p": p}, opset)


@SETTINGS
@given(st.data(), shapes(3, 5), one_of(["Average", "Max", "Lp"]), one_of([7, 21]))
def test_global_pools(data, shape, kind, opset):
    attributes = {"p": data.draw(st.integers(1, 3))} if kind == "Lp" else {}
    x = data.draw(tensors(shape))
    assert_agrees_with_onnxruntime(f"Global{kind}Pool", [x], attributes, opset, atol=1e-5)


@SETTINGS
@given(st.data(), sliding(dilated=False, auto_pad=False), one_of([9, 11, 22]))
def test_max_unpool(data, geometry, opset):
    sizes, attributes = geometry
    x = data.draw(tensors([2, 2, *sizes]))
    pooled = reference_outputs("MaxPool", [x], attributes, outputs=2)
    assert_agrees_with_onnxruntime("MaxUnpool", [*pooled, np.array(x.shape)], attributes, opset)
    places = np.zeros_like(pooled[1])
    assert_agrees_with_onnxruntime("MaxUnpool", [pooled[0], places], attributes, opset)


def draw_boxes(data, count):
    corners = data.draw(tensors([count, 2, 2])) * 6 + 5
    return np.sort(corners, axis=1).reshape(count, 4)


@SETTINGS
@given(st.data(), one_of([10, 16]), one_of(["avg", "max"]), integers(3, 1, 3), flags)
def test_roi_align(data, opset, mode, counts, shifted):
    attributes = {
        "mode": mode,
        "output_height": counts[0],
        "output_width": counts[1],
        "sampling_ratio": counts[2] - 1,
        "spatial_scale": data.draw(one_of([1.0, 0.5])),
    }
    if opset >= 16 and not shifted:
        attributes["coordinate_transformation_mode"] = "output_half_pixel"
    inputs = [data.draw(tensors([2, 3, 9, 7])), draw_boxes(data, 3), np.array([1, 0, 1])]
    assert_agrees_with_onnxruntime("RoiAlign", inputs, attributes, opset, atol=1e-5)


@SETTINGS
@given(st.data(), integers(2, 1, 7), one_of([1.0, 0.5]))
def test_max_roi_pool(data, pooled_shape, scale):
    rois = np.column_stack([np.float32([1, 0, 1]), draw_boxes(data, 3)])
    attributes = {"pooled_shape": pooled_shape, "spatial_scale": scale}
    x = data.draw(tensors([2, 3, 9, 7]))
    assert_agrees_with_onnxruntime("MaxRoiPool", [x, rois], attributes, rtol=0)


@pytest.mark.parametrize(
    ("op", "attributes", "x", "y"),
    [
        ("MaxPool", {"kernel_shape": [3], "pads": [2, 0]}, [-1, -3, -2], [-1, -1, -1]),
        (
            "MaxPool",
            {"kernel_shape": [2], "strides": [2], "auto_pad": "SAME_LOWER"},
            [1, 2, 3],
            [1, 3],
        ),
        (
            "MaxPool",
            {"kernel_shape": [2], "dilations": [2], "auto_pad": "SAME_UPPER"},
            [3, 2, 1],
            [2, 3, 2],
        ),
        ("MaxPool", {"kernel_shape": [2]}, [1, np.nan, 2, 3], [np.nan, np.nan, 3]),
        ("AveragePool", {"kernel_shape": [2]}, [1, np.nan, 2, 4], [np.nan, np.nan, 3]),
        (
            "AveragePool",
            {"kernel_shape": [3], "strides": [3], "ceil_mode": 1},
            [1, 2, 3, 7],
            [2, 7],
        ),
        ("LpPool", {"kernel_shape": [3], "strides": [3], "ceil_mode": 1}, [0, 3, 4, -7], [5, 7]),
    ],
)
def test_known_values(op, attributes, x, y):
    assert_same(reference_outputs(op, [np.float64([[x]])], attributes), [np.float64([[y]])])


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize("shape", [(0, 2, 5, 5), (2, 40, 90, 90)])
def test_empty_and_large_inputs(op, shape):
    assert_agrees_with_onnxruntime(op, [normal(*shape)], {"kernel_shape": [3, 2]})


@pytest.mark.parametrize("p", [1, 2, 3])
@pytest.mark.parametrize("shape", [(2, 3, 5), (1, 2, 3, 4, 2)])
def test_global_lp_pool(p, shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    assert_agrees_with_onnxruntime("GlobalLpPool", [x], {"p": p})

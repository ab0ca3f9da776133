import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.reference.differential import (
    SETTINGS,
    assert_agrees_with_onnxruntime,
    assert_same,
    reference_outputs,
    shapes,
    tensors,
)
from tests.reference.strategies import flags, integers, one_of

EMPTY = np.float32([])
TRANSFORMATIONS = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def scales_of(count, choices=(0.4, 0.5, 0.6, 0.75, 1, 1.5, 1.7, 2, 3)):
    return st.lists(one_of(choices), min_size=count, max_size=count)


@SETTINGS
@given(st.data(), one_of(["nearest", "linear", "cubic"]), one_of([11, 13, 18, 19]), flags)
def test_resize(data, mode, opset, sized):
    rank = data.draw(one_of({"nearest": [1, 2, 3], "linear": [2, 3], "cubic": [2]}[mode]))
    sizes = data.draw(integers(rank, 3, 9))
    extra = ["tf_half_pixel_for_nn"] * (opset == 11) + ["half_pixel_symmetric"] * (opset == 19)
    attributes = {
        "mode": mode,
        "coordinate_transformation_mode": data.draw(one_of(TRANSFORMATIONS + extra)),
        "nearest_mode": data.draw(one_of(ROUNDINGS)),
    }
    if mode == "cubic":
        attributes |= {"cubic_coeff_a": data.draw(one_of([-0.5, -0.75]))}
        attributes |= {"exclude_outside": data.draw(flags)}
    if opset >= 18 and mode != "nearest":
        attributes["antialias"] = data.draw(flags)
    x = data.draw(tensors([2, 2, *sizes], ["f4", "u1", "i4"] if mode == "nearest" else ["f4"]))
    unused = EMPTY if opset == 11 else None
    if sized:
        inputs = [x, unused, unused, np.array([2, 2, *data.draw(integers(rank, 1, 14))])]
    else:
        inputs = [x, unused, np.float32([1, 1, *data.draw(scales_of(rank))])]
        # onnxruntime ignores the scales where they leave the shape as it is.
        assume((inputs[2] * x.shape // 1 != x.shape).any())
    assert_agrees_with_onnxruntime("Resize", inputs, attributes, opset, atol=1e-5)


@SETTINGS
@given(st.data(), one_of(["nearest", "linear"]), one_of(["stretch", "not_larger", "not_smaller"]))
def test_resize_of_some_axes(data, mode, policy):
    x = data.draw(tensors([1, 2, *data.draw(integers(2, 4, 8))]))
    axes = data.draw(one_of([[2, 3], [3, 2], [3]]))
    sizes = np.array(data.draw(integers(len(axes), 3, 12)))
    attributes = {"mode": mode, "axes": axes, "keep_aspect_ratio_policy": policy}
    assert_agrees_with_onnxruntime("Resize", [x, None, None, sizes], attributes, 18, atol=1e-5)


@SETTINGS
@given(st.data(), one_of(["nearest", "linear", "cubic"]), integers(2, 1, 5), flags)
def test_crop_and_resize(data, mode, sizes, sized):
    top, left, bottom, right = data.draw(tensors([4])) * 0.2 + np.float32([0.1, 0.1, 0.9, 0.9])
    roi = np.float32([0, 0, top, left, 1, 1, bottom, right])
    target = [None, np.array([1, 2, *sizes])] if sized else [np.float32([1, 1, 2, 0.5])]
    attributes = {
        "mode": mode,
        "coordinate_transformation_mode": "tf_crop_and_resize",
        "extrapolation_value": 7.0,
    }
    inputs = [data.draw(tensors([1, 2, 6, 7])), roi, *target]
    assert_agrees_with_onnxruntime("Resize", inputs, attributes, 19, atol=1e-5)


@SETTINGS
@given(st.data(), one_of([7, 9, 10]), one_of(["nearest", "linear"]), integers(2, 3, 7))
def test_upsample_and_resize_10(data, opset, mode, sizes):
    x = data.draw(tensors([1, 2, *sizes]))
    scales = np.float32(
        [1, 1, *data.draw(scales_of(2) if opset == 10 else scales_of(2, [1, 1.5, 2, 3]))]
    )
    inputs = [x] if opset == 7 else [x, scales]
    attributes = {"mode": mode, "scales": scales.tolist() if opset == 7 else None}
    op = "Resize" if opset == 10 else "Upsample"
    assert_agrees_with_onnxruntime(op, inputs, attributes, opset)


def test_negative_axes_keep_the_aspect_ratio():
    inputs = [np.zeros((2, 4, 8), "f4"), None, None, np.array([2, 2])]
    attributes = {"axes": [-2, -1], "keep_aspect_ratio_policy": "not_larger"}
    assert reference_outputs("Resize", inputs, attributes)[0].shape == (2, 1, 2)


def test_a_crop_applies_when_the_size_stays():
    inputs = [np.float32([0, 4, 8]), np.float32([0.5, 1]), None, np.array([3])]
    attributes = {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize"}
    assert reference_outputs("Resize", inputs, attributes)[0].tolist() == [4, 6, 8]


def test_linear_resize_of_float64_and_integers():
    inputs = [np.float64([0, 1]), None, None, np.array([4])]
    attributes = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    assert_same(reference_outputs("Resize", inputs, attributes), [np.arange(4) / 3])
    inputs[0] = np.uint8([250, 255])
    assert_same(reference_outputs("Resize", inputs, attributes), [np.uint8([250, 251, 253, 255])])


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_of_an_empty_batch(mode):
    inputs = [np.zeros((0, 1, 2, 2), "f4"), None, np.float32([1, 1, 2, 2])]
    assert reference_outputs("Resize", inputs, {"mode": mode})[0].shape == (0, 1, 4, 4)


@SETTINGS
@given(st.data(), one_of(["nearest", "linear", "cubic"]), one_of(["zeros", "border", "reflection"]))
def test_grid_sample(data, mode, padding):
    opset = data.draw(one_of([16, 20, 22]))
    rank = 2 if opset == 16 or mode == "cubic" else data.draw(one_of([2, 3]))
    x = data.draw(tensors([2, 2, *data.draw(integers(rank, 2, 5))]))
    grid = data.draw(tensors([2, *data.draw(integers(rank, 1, 4)), rank])) * 2
    attributes = {
        "mode": "bi" + mode if opset == 16 and mode != "nearest" else mode,
        "padding_mode": padding,
        "align_corners": data.draw(flags),
    }
    assert_agrees_with_onnxruntime("GridSample", [x, grid], attributes, opset, atol=2e-5)


def test_grid_sample_outside_the_image_ignores_its_edge():
    grid = np.float32([[[-3], [0.5], [np.inf]]])
    (y,) = reference_outputs("GridSample", [np.float32([[[np.nan, 4]]]), grid])
    assert y.tolist() == [[[0, 4, 0]]]


@SETTINGS
@given(st.data(), shapes(2, 3, min_side=2), flags)
def test_affine_grid(data, sizes, align_corners):
    inputs = [data.draw(tensors([2, len(sizes), len(sizes) + 1])), np.array([2, 3, *sizes])]
    assert_agrees_with_onnxruntime("AffineGrid", inputs, {"align_corners": align_corners})

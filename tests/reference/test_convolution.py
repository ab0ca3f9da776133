import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.reference.differential import (
    SETTINGS,
    assert_agrees_with_onnxruntime,
    assert_same,
    reference_outputs,
    tensors,
)
from tests.reference.strategies import flags, integers, one_of, sliding
from tests.support.models import normal
from tracediff.core.errors import OperatorError


@SETTINGS
@given(st.data(), sliding(), integers(4, 1, 3), one_of([7, 11, 22]), flags)
def test_conv(data, geometry, counts, opset, biased):
    (sizes, attributes), (batch, group, channels, maps) = geometry, counts
    x = data.draw(tensors([batch, group * channels, *sizes]))
    w = data.draw(tensors([group * maps, channels, *attributes["kernel_shape"]]))
    bias = normal(group * maps) if biased else None
    assert_agrees_with_onnxruntime(
        "Conv", [x, w, bias], attributes | {"group": group}, opset, atol=2e-5
    )


@SETTINGS
@given(st.data(), sliding(), integers(4, 1, 3), one_of([7, 11, 22]), flags)
def test_conv_transpose(data, geometry, counts, opset, shaped):
    (sizes, attributes), (batch, group, channels, maps) = geometry, counts
    sizes = [size + 2 for size in sizes]
    strides = attributes["strides"] or [1] * len(sizes)
    if "auto_pad" not in attributes:
        attributes["output_padding"] = [data.draw(st.integers(0, s - 1)) for s in strides]
    elif attributes["auto_pad"] != "VALID":
        # With a longer stride, onnxruntime's output is shorter than the specification's.
        attributes["strides"] = strides = list(map(min, strides, attributes["kernel_shape"]))
    if shaped and attributes.get("auto_pad") != "VALID":
        attributes["output_shape"] = [
            max(1, stride * (size - 1) + kernel - data.draw(st.integers(0, 3)))
            for size, stride, kernel in zip(sizes, strides, attributes["kernel_shape"], strict=True)
        ]
    x = data.draw(tensors([batch, group * channels, *sizes]))
    w = data.draw(tensors([group * channels, maps, *attributes["kernel_shape"]]))
    inputs = [x, w, normal(group * maps)]
    assert_agrees_with_onnxruntime("ConvTranspose", inputs, attributes | {"group": group}, opset)


@SETTINGS
@given(st.data(), sliding(auto_pad=False), integers(2, 1, 3))
def test_col2im(data, geometry, counts):
    sizes, attributes = geometry
    if len(sizes) != 2:
        # onnxruntime misplaces dilated blocks at other ranks.
        del attributes["dilations"]
    count = _stops(sizes, attributes)
    kernel = attributes.pop("kernel_shape")
    x = data.draw(tensors([counts[0], counts[1] * np.prod(kernel), np.prod(count)]))
    assert_agrees_with_onnxruntime("Col2Im", [x, np.array(sizes), np.array(kernel)], attributes)


def test_dilated_col2im_in_one_dimension():
    inputs = [np.float32([[[1], [2], [3], [4]]]), np.array([3]), np.array([2])]
    (y,) = reference_outputs("Col2Im", inputs, {"dilations": [2]})
    assert y.tolist() == [[[1, 0, 2], [3, 0, 4]]]


@SETTINGS
@given(st.data(), sliding([2], auto_pad=False), integers(4, 1, 2), flags, one_of(["f4", "f8"]))
def test_deform_conv(data, geometry, counts, masked, dtype):
    (sizes, attributes), (batch, group, offset_group, maps) = geometry, counts
    kernel, stops = attributes["kernel_shape"], _stops(sizes, attributes)
    taps = offset_group * np.prod(kernel)
    shapes = [
        [batch, 4, *sizes],
        [group * maps, 4 // group, *kernel],
        [batch, 2 * taps, *stops],
        [group * maps],
        [batch, taps, *stops],
    ]
    inputs = [data.draw(tensors(shape, [dtype])) for shape in shapes[: 4 + masked]]
    attributes |= {"group": group, "offset_group": offset_group}
    assert_agrees_with_onnxruntime("DeformConv", inputs, attributes, 22)


def _stops(sizes, attributes):
    x, w = np.zeros([1, 1, *sizes], "f4"), np.zeros([1, 1, *attributes["kernel_shape"]], "f4")
    return reference_outputs("Conv", [x, w], attributes)[0].shape[2:]


@pytest.mark.parametrize(
    ("op", "shape", "weights", "attributes"),
    [
        ("Conv", (2, 16, 90, 70), (4, 16, 3, 3), {"pads": [1, 0, 2, 1]}),
        ("Conv", (1, 8, 2, 30000), (2, 8, 2, 5), {"strides": [1, 2]}),
        ("Conv", (1, 40, 60, 60), (40, 1, 3, 3), {"group": 40}),
        ("Conv", (300, 8, 9, 9), (2, 8, 3, 3), {}),
        ("ConvTranspose", (1, 2, 20000), (2, 16, 16), {"strides": [8], "pads": [4, 3]}),
        ("ConvTranspose", (1, 2, 150, 120), (2, 16, 3, 3), {"strides": [2, 2]}),
    ],
)
def test_inputs_that_take_several_blocks(op, shape, weights, attributes):
    assert_agrees_with_onnxruntime(op, [normal(*shape), normal(*weights, seed=1)], attributes)


def test_each_group_of_a_conv_transpose_has_its_own_bias():
    inputs = [np.ones((1, 2, 1), "f4"), np.ones((2, 1, 2), "f4"), np.float32([10, 20])]
    (y,) = reference_outputs("ConvTranspose", inputs, {"group": 2})
    assert y.tolist() == [[[11, 11], [21, 21]]]


def test_same_padding_counts_the_dilation():
    inputs = [np.float64([[[1, 2, 3, 4]]]), np.float64([[[1, 10]]])]
    (y,) = reference_outputs("Conv", inputs, {"auto_pad": "SAME_LOWER", "dilations": [3]})
    assert_same(y, np.float64([[[20, 30, 41, 2]]]))


def test_same_padding_multiplies_the_size_by_the_stride():
    inputs = [np.float32([[[1, 2]]]), np.float32([[[1]]])]
    (y,) = reference_outputs("ConvTranspose", inputs, {"auto_pad": "SAME_UPPER", "strides": [2]})
    assert y.tolist() == [[[1, 0, 2, 0]]]


@pytest.mark.parametrize("rank", [1, 3])
def test_deform_conv_without_offsets_is_conv(rank):
    x, w = normal(2, 2, *[4] * rank), normal(3, 2, *[2] * rank, seed=1)
    offset = np.zeros((2, rank * 2**rank, *[3] * rank), "f4")
    assert_same(reference_outputs("DeformConv", [x, w, offset]), reference_outputs("Conv", [x, w]))


@pytest.mark.parametrize(("op", "size"), [("Conv", 3), ("ConvTranspose", 7)])
def test_empty_batch(op, size):
    assert reference_outputs(op, [normal(0, 2, 5), normal(2, 2, 3)])[0].shape == (0, 2, size)


def test_weights_for_other_channels_are_refused():
    with pytest.raises(OperatorError, match="channels"):
        reference_outputs("Conv", [normal(1, 4, 5), normal(2, 3, 3)])

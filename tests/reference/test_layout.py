import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.reference.differential import (
    SETTINGS,
    assert_agrees_with_onnxruntime,
    reference_outputs,
    shapes,
    tensors,
)
from tests.reference.test_indexing import MOVED, axes_of

opsets = st.integers(7, 23)


def with_integers(op, x, name, values, opset, input_since=13, outputs=1, **attributes):
    """`values` go in as an attribute or as an input, as the opset has it."""
    if opset < input_since:
        return assert_agrees_with_onnxruntime(op, [x], attributes | {name: values}, opset, outputs)
    return assert_agrees_with_onnxruntime(op, [x, values], attributes, opset, outputs)


@SETTINGS
@given(data=st.data(), x=tensors(dtypes=MOVED), opset=opsets, added=st.integers(1, 3))
def test_unsqueeze_and_squeeze(data, x, opset, added):
    rank = x.ndim + added
    axes = data.draw(st.permutations(range(rank)))[:added]
    if opset >= 11:
        axes = [axis - rank * data.draw(st.booleans()) for axis in axes]
    (y,) = with_integers("Unsqueeze", x, "axes", axes, opset)
    with_integers("Squeeze", y, "axes", data.draw(st.sampled_from([axes, None])), opset)


@SETTINGS
@given(data=st.data(), opset=st.integers(9, 23), shape=shapes(1, min_side=0))
def test_shapes(data, opset, shape):
    x = data.draw(tensors(shape, MOVED))
    axis = data.draw(st.none() | st.integers(-x.ndim if opset >= 11 else 0, x.ndim))
    assert_agrees_with_onnxruntime("Flatten", [x], {"axis": axis}, opset)
    bounds = st.none() | st.integers(-6, 6) if opset >= 15 else st.none()
    attributes = {"start": data.draw(bounds), "end": data.draw(bounds)}
    assert_agrees_with_onnxruntime("Shape", [x], attributes, opset)
    assert_agrees_with_onnxruntime("Size", [x], None, opset)
    order = data.draw(st.none() | st.permutations(range(x.ndim)))
    assert_agrees_with_onnxruntime("Transpose", [x], {"perm": order}, opset)
    if x.size:
        assert_agrees_with_onnxruntime("Reshape", [x, [0, 1, -1]], None, opset)
    elif opset >= 14:
        assert_agrees_with_onnxruntime("Reshape", [x, [3, 0]], {"allowzero": 1}, opset)


@SETTINGS
@given(data=st.data(), x=tensors(dtypes=MOVED), opset=st.integers(8, 23), leading=shapes(0, 2))
def test_expand_and_tile(data, x, opset, leading):
    sizes = [data.draw(st.sampled_from([1, size if size > 1 else 3])) for size in x.shape]
    shape = (leading + sizes)[data.draw(st.integers(0, 3)) :]
    assert_agrees_with_onnxruntime("Expand", [x, np.array(shape, np.int64)], None, opset)
    if x.dtype != np.float16:
        assert_agrees_with_onnxruntime("Tile", [x, np.array(sizes, np.int64)], None, opset)


@SETTINGS
@given(data=st.data(), opset=opsets, sizes=shapes(1, 3, min_side=0))
def test_split_and_concat(data, opset, sizes):
    shape = data.draw(shapes(1))
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    shape[axis] = sum(sizes)
    x = data.draw(tensors(shape, MOVED))
    parts = with_integers("Split", x, "split", sizes, opset, outputs=len(sizes), axis=axis)
    assert_agrees_with_onnxruntime("Concat", parts, {"axis": axis}, opset)
    if shape[axis] >= 2 and (opset >= 18 or shape[axis] % 2 == 0):
        attributes = {"axis": axis, "num_outputs": 2 if opset >= 18 else None}
        assert_agrees_with_onnxruntime("Split", [x], attributes, opset, 2)


@SETTINGS
@given(data=st.data(), opset=opsets, mode=st.sampled_from([None, "edge", "reflect", "wrap"]))
def test_pad(data, opset, mode):
    opset = max(opset, 19) if mode == "wrap" else opset
    types = [np.float32, np.int64] if opset >= 11 else [np.float32]
    x = data.draw(tensors(data.draw(shapes(1, 3, min_side=5, max_side=6)), types))
    axes = data.draw(st.none() | axes_of(x).map(lambda axis: [axis])) if opset >= 18 else None
    least = 0 if mode == "wrap" else -1
    pads = [data.draw(st.integers(least, 2)) for _ in range(2 if axes else 2 * x.ndim)]
    value = data.draw(st.sampled_from([None, 3.0]))
    if opset < 11:
        attributes = {"pads": pads, "value": value, "mode": mode}
        assert_agrees_with_onnxruntime("Pad", [x], attributes, opset)
    else:
        inputs = [x, pads, value and np.array(value, x.dtype), axes]
        assert_agrees_with_onnxruntime("Pad", inputs, {"mode": mode}, opset)


@SETTINGS
@given(data=st.data(), opset=opsets, block=st.integers(1, 3), shape=shapes(4, 4, max_side=2))
def test_depth_and_space(data, opset, block, shape):
    x = data.draw(tensors([shape[0], shape[1] * block**2, *shape[2:]]))
    mode = data.draw(st.sampled_from([None, "DCR", "CRD"])) if opset >= 11 else None
    attributes = {"blocksize": block, "mode": mode}
    (y,) = assert_agrees_with_onnxruntime("DepthToSpace", [x], attributes, opset)
    assert_agrees_with_onnxruntime("SpaceToDepth", [y], {"blocksize": block}, opset)


@SETTINGS
@given(data=st.data(), k=st.integers(-5, 5), upper=st.sampled_from([None, 0, 1]))
def test_matrices_and_crops(data, k, upper):
    x = data.draw(tensors(data.draw(shapes(2)), [np.float32, np.int64]))
    assert_agrees_with_onnxruntime("Trilu", [x, k], {"upper": upper})
    assert_agrees_with_onnxruntime("EyeLike", [x.reshape(len(x), -1)], {"k": k})
    sizes = data.draw(shapes(2, 2, max_side=7))
    assert_agrees_with_onnxruntime("CenterCropPad", [x, sizes], {"axes": [-1, 0]})


def test_reflection_may_be_wider_than_the_data():
    (y,) = reference_outputs("Pad", [[1, 2], [2, 0]], {"mode": "reflect"})
    assert y.tolist() == [1, 2, 1, 2]


def test_strings_are_padded_with_empty_ones():
    (y,) = reference_outputs("Pad", [np.array(["a"], object), [1, 1]])
    assert y.tolist() == ["", "a", ""]


@pytest.mark.parametrize(("axis", "right"), [(0, [[1, 1], [2, 2]]), (None, [[1, 2], [1, 2]])])
def test_broadcasting_before_opset_7(axis, right):
    inputs = [np.zeros((2, 2)), np.array([1.0, 2.0])]
    assert reference_outputs("Add", inputs, {"broadcast": 1, "axis": axis}, 6)[0].tolist() == right

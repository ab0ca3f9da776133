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

MOVED = [np.float32, np.float16, np.int64, np.bool_, object]
seeds = st.integers(0, 999).map(np.random.default_rng)


def axes_of(x):
    return st.integers(-x.ndim, x.ndim - 1)


def reductions(opset):
    return st.sampled_from([None] + ["add", "mul"] * (opset >= 16) + ["max", "min"] * (opset >= 18))


@SETTINGS
@given(data=st.data(), opset=st.integers(7, 23), random=seeds, shape=shapes(0, 2, min_side=0))
def test_gather(data, opset, random, shape):
    # Of a row of strings, onnxruntime copies only the first.
    x = data.draw(tensors(data.draw(shapes(1)), [t for t in MOVED if t is not object]))
    axis = data.draw(axes_of(x))
    indices = random.integers(-x.shape[axis], x.shape[axis], shape)
    assert_agrees_with_onnxruntime("Gather", [x, indices], {"axis": axis}, opset)


@SETTINGS
@given(data=st.data(), opset=st.integers(11, 23), random=seeds)
def test_gather_elements(data, opset, random):
    x = data.draw(tensors(data.draw(shapes(1)), MOVED))
    axis = data.draw(axes_of(x))
    shape = [data.draw(st.integers(1, size)) for size in x.shape]
    shape[axis] = data.draw(st.integers(0, 6))
    indices = random.integers(-x.shape[axis], x.shape[axis], shape, np.int32)
    assert_agrees_with_onnxruntime("GatherElements", [x, indices], {"axis": axis}, opset)


@SETTINGS
@given(data=st.data(), opset=st.integers(11, 23), random=seeds, shape=shapes(0, 2))
def test_gather_nd(data, opset, random, shape):
    x = data.draw(tensors(data.draw(shapes(1)), MOVED))
    batch = data.draw(st.integers(0, x.ndim - 1)) if opset >= 12 else 0
    sizes = np.array(x.shape[batch : data.draw(st.integers(batch + 1, x.ndim))])
    indices = random.integers(-sizes, sizes, (*x.shape[:batch], *shape, len(sizes)))
    assert_agrees_with_onnxruntime("GatherND", [x, indices], {"batch_dims": batch or None}, opset)


@SETTINGS
@given(data=st.data(), opset=st.integers(9, 23), random=seeds)
def test_scatter_elements(data, opset, random):
    reduction = data.draw(reductions(opset))
    x = data.draw(tensors(data.draw(shapes(1)), [np.float32, np.int32] if reduction else MOVED))
    axis = data.draw(axes_of(x))
    shape = [data.draw(st.integers(1, size)) for size in x.shape]
    if reduction:
        indices = random.integers(-x.shape[axis], x.shape[axis], shape)
    else:
        indices = random.random(shape).argsort(axis)
    inputs = [x, indices, data.draw(tensors(shape, [x.dtype]))]
    op = "ScatterElements" if opset >= 11 else "Scatter"
    assert_agrees_with_onnxruntime(op, inputs, {"axis": axis, "reduction": reduction}, opset)


@SETTINGS
@given(data=st.data(), opset=st.integers(11, 23), random=seeds)
def test_scatter_nd(data, opset, random):
    reduction = data.draw(reductions(opset))
    x = data.draw(tensors(data.draw(shapes(1)), [np.float32, np.int32] if reduction else MOVED))
    sizes = x.shape[: data.draw(st.integers(1, x.ndim))]
    shape = data.draw(shapes(0, 2) if reduction else shapes(0, 1, max_side=sizes[0]))
    flat = random.choice(np.prod(sizes), shape, replace=bool(reduction))
    indices = np.stack(np.unravel_index(flat, sizes), -1) - np.array(sizes) * random.integers(2)
    updates = data.draw(tensors([*shape, *x.shape[len(sizes) :]], [x.dtype]))
    assert_agrees_with_onnxruntime(
        "ScatterND", [x, indices, updates], {"reduction": reduction}, opset
    )


@SETTINGS
@given(data=st.data(), opset=st.integers(7, 23))
def test_slice(data, opset):
    x = data.draw(tensors(data.draw(shapes(1, min_side=0)), MOVED))
    axes = data.draw(st.lists(st.sampled_from(range(x.ndim)), min_size=1, unique=True))

    def each(values):
        return [data.draw(values) for _ in axes]

    starts = each(st.integers(-7, 7) | st.sampled_from([-(2**63), 2**63 - 1]))
    ends = each(st.integers(-7, 7) | st.sampled_from([-(2**63), 2**62]))
    if opset < 10:
        attributes = {"starts": starts, "ends": ends, "axes": axes}
        assert_agrees_with_onnxruntime("Slice", [x], attributes, opset)
        return
    steps = each(st.sampled_from([1, 2, -1, -3])) if data.draw(st.booleans()) else None
    axes = [axis - x.ndim * data.draw(st.booleans()) for axis in axes]
    axes = data.draw(st.sampled_from([axes, None]))
    assert_agrees_with_onnxruntime("Slice", [x, starts, ends, axes, steps], None, opset)


@SETTINGS
@given(data=st.data(), opset=st.integers(11, 23), depth=st.integers(1, 5))
def test_one_hot(data, opset, depth):
    indices = data.draw(tensors(data.draw(shapes(1)), [np.int64, np.float32]))
    axis = data.draw(st.none() | st.integers(-indices.ndim - 1, indices.ndim))
    depth = np.full(data.draw(st.sampled_from([(), (1,)])), depth, indices.dtype)
    inputs = [np.trunc(indices * 2).astype(indices.dtype), depth, np.array([2, 7], np.float32)]
    assert_agrees_with_onnxruntime("OneHot", inputs, {"axis": axis}, opset)


@SETTINGS
@given(data=st.data(), opset=st.integers(11, 23), in_order=st.sampled_from([0, 1]))
def test_selection_by_value(data, opset, in_order):
    x = np.round(data.draw(tensors(data.draw(shapes(1, 3)), [np.float32, np.int64])))
    axis = data.draw(st.none() | axes_of(x))
    assert_agrees_with_onnxruntime("Unique", [x], {"axis": axis, "sorted": in_order}, opset, 4)
    assert_agrees_with_onnxruntime("NonZero", [x], None, opset)
    length = data.draw(st.integers(1, x.size if axis is None else x.shape[axis]))
    condition = data.draw(tensors([length], [np.bool_]))
    assert_agrees_with_onnxruntime("Compress", [x, condition], {"axis": axis}, opset)


@SETTINGS
@given(
    random=seeds,
    centred=st.sampled_from([0, 1]),
    most=st.none() | st.integers(0, 40).map(lambda n: np.array([n])),
    overlap=st.none() | st.sampled_from([0.1, 0.5]).map(np.float32),
    score=st.none() | st.sampled_from([0.25, 2.0]).map(np.float32),
)
def test_non_max_suppression(random, centred, most, overlap, score):
    boxes = random.random((2, 30, 4), np.float32)
    scores = random.random((2, 3, 30), np.float32).round(1)
    inputs = [boxes, scores, most, overlap, score]
    assert_agrees_with_onnxruntime("NonMaxSuppression", inputs, {"center_point_box": centred})


@SETTINGS
@given(data=st.data(), random=seeds, batch_axis=st.sampled_from([0, 1]))
def test_reverse_sequence(data, random, batch_axis):
    x = data.draw(tensors(data.draw(shapes(2)), MOVED))
    lengths = random.integers(1, x.shape[1 - batch_axis] + 1, x.shape[batch_axis])
    attributes = {"batch_axis": batch_axis, "time_axis": 1 - batch_axis}
    assert_agrees_with_onnxruntime("ReverseSequence", [x, lengths], attributes)


def test_backward_slice_from_before_the_start_takes_the_first_element():
    (y,) = reference_outputs("Slice", [np.arange(5, 9), [-9], [-99], [0], [-1]])
    assert y.tolist() == [5]


@pytest.mark.parametrize(("opset", "last"), [(9, [0, 0, 0]), (11, [0, 0, 1])])
def test_one_hot_truncates_floats_and_wraps_from_opset_11(opset, last):
    (y,) = reference_outputs("OneHot", [[1.7, -1.0], 3.9, [0, 1]], None, opset)
    assert y.tolist() == [[0, 1, 0], last]


def test_scatter_max_keeps_nan_as_scatter_nd_does():
    inputs = [np.ones(2), [0], [np.nan]]
    (y,) = reference_outputs("ScatterElements", inputs, {"reduction": "max"})
    np.testing.assert_array_equal(y, [np.nan, 1])

import ml_dtypes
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

SUMS = ["ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare"]
OTHERS = ["ReduceProd", "ReduceMax", "ReduceMin", "ReduceLogSum", "ReduceLogSumExp"]
flags = st.sampled_from([None, 0, 1])


@pytest.mark.parametrize("op", SUMS + OTHERS)
@SETTINGS
@given(data=st.data(), opset=st.integers(7, 23), keepdims=flags)
def test_reductions(op, data, opset, keepdims):
    types = [np.float32, np.float16] + ([np.int32] if "Log" not in op else [])
    x = data.draw(tensors(dtypes=types))
    if op in ("ReduceLogSum", "ReduceProd"):
        x = np.asarray(np.abs(x) if op == "ReduceLogSum" else np.clip(x, -1, 1))
    axes = data.draw(st.lists(st.sampled_from(range(x.ndim)), unique=True)) if x.ndim else []
    if opset >= 11:
        axes = [axis - x.ndim * data.draw(st.booleans()) for axis in axes]
    inputs, attributes = [x], {"keepdims": keepdims}
    if opset < (13 if op == "ReduceSum" else 18):
        attributes["axes"] = axes or None
    else:
        inputs.append(np.array(axes, np.int64) if axes or data.draw(st.booleans()) else None)
        attributes["noop_with_empty_axes"] = data.draw(flags)
    assert_agrees_with_onnxruntime(op, inputs, attributes, opset, atol=1e-6)


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
@SETTINGS
@given(data=st.data(), opset=st.integers(7, 23), keepdims=flags, last=flags)
def test_positions_of_extremes(op, data, opset, keepdims, last):
    x = data.draw(tensors(data.draw(shapes(1)), [np.float32, np.int32]))
    axis = data.draw(st.none() | st.integers(-x.ndim if opset >= 11 else 0, x.ndim - 1))
    last = last if opset >= 12 else None
    attributes = {"axis": axis, "keepdims": keepdims, "select_last_index": last}
    assert_agrees_with_onnxruntime(op, [x], attributes, opset)


@SETTINGS
@given(data=st.data(), opset=st.integers(11, 23), exclusive=flags, reverse=flags)
def test_running_sums(data, opset, exclusive, reverse):
    x = data.draw(tensors(data.draw(shapes(1, min_side=0)), [np.float32, np.int32, np.int64]))
    axis = np.full(
        data.draw(st.sampled_from([(), (1,)])), data.draw(st.integers(-x.ndim, x.ndim - 1))
    )
    attributes = {"exclusive": exclusive, "reverse": reverse}
    assert_agrees_with_onnxruntime("CumSum", [x, axis], attributes, opset)


@SETTINGS
@given(data=st.data(), opset=st.integers(7, 23), largest=flags)
def test_top_k(data, opset, largest):
    types = [np.float32, np.int64] if opset >= 11 else [np.float32]
    x = np.round(data.draw(tensors(data.draw(shapes(1, max_side=6)), types)))
    axis = data.draw(st.integers(-x.ndim, x.ndim - 1))
    k = data.draw(st.integers(int(opset < 10), x.shape[axis]))
    attributes = {"axis": axis, "largest": largest if opset >= 11 else None}
    if opset < 10:
        assert_agrees_with_onnxruntime("TopK", [x], attributes | {"k": k}, opset, 2)
    else:
        assert_agrees_with_onnxruntime("TopK", [x, np.array([k])], attributes, opset, 2)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_halves_accumulate_in_higher_precision(dtype):
    ones = np.ones((4096, 2), dtype)
    (total,) = reference_outputs("ReduceSum", [ones, np.array([0])])
    (mean,) = reference_outputs("ReduceMean", [ones, np.array([0])])
    (running,) = reference_outputs("CumSum", [ones, np.array(0)])
    (added,) = reference_outputs("Sum", [np.full(1, 4096, dtype), *[np.ones(1, dtype)] * 32])
    assert {value.dtype for value in (total, mean, running, added)} == {np.dtype(dtype)}
    assert (total[0, 0], mean[0, 0], running[-1, 0], added[0]) == (4096, 1, 4096, 4128)


def test_long_float32_sums_do_not_drift():
    (mean,) = reference_outputs("ReduceMean", [np.full((500_000, 2), 0.1, "f"), np.array([0])])
    assert mean[0, 0] == np.float32(0.1)


@pytest.mark.parametrize(
    ("op", "values", "right"),
    [
        ("ReduceSumSquare", [3, 4], 25),
        ("ReduceL2", [300_000, 400_000], 500_000),
        ("ReduceMean", [2**31 - 1, 2**31 - 3], 2**31 - 2),
        ("ReduceMean", [-1, -2], -1),
        ("ReduceLogSum", [10, 11], 3),
    ],
)
def test_integers_keep_their_type(op, values, right):
    (y,) = reference_outputs(op, [np.array(values, np.int32)], {"keepdims": 0})
    assert (y.dtype, y) == (np.int32, right)

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from tests.reference.differential import run_reference, single_node
from tests.support.models import normal
from tracediff.models.model import Model
from tracediff.reference.inner_precision import inner_precision
from tracediff.reference.open_values import open_elements


def masks_of(op, inputs, attributes=None, opset=21, outputs=1, domain=""):
    model, feeds = single_node(op, inputs, attributes, opset, outputs, domain)
    masks = open_elements(Model.from_proto(model).nodes[0], inputs, opset)
    for mask, output in zip(masks, run_reference(model, feeds).values(), strict=True):
        assert mask is None or (mask.shape, mask.dtype) == (output.shape, bool)
    return masks


f4, i4, i8 = np.float32, np.int32, np.int64
CASES = [
    ("Cast", [f4([-1, -0.9, 255.9, 256, np.nan, np.inf])], {"to": 2}, [1, 0, 0, 1, 1, 1]),
    ("Cast", [f4([-(2**31), 2**31 - 128, 2**31])], {"to": TensorProto.INT32}, [0, 0, 1]),
    ("Cast", [np.float16([-np.inf, 65504])], {"to": TensorProto.INT64}, [1, 0]),
    ("Cast", [np.array(np.nan)], {"to": TensorProto.UINT64}, 1),
    ("Cast", [f4([7.5, 8])], {"to": TensorProto.INT4}, [0, 1]),
    ("Cast", [np.array(["-3", "2.7"], object)], {"to": TensorProto.INT32}, [0, 1]),
    ("Cast", [f4([-1, -0.0, 0, 2])], {"to": TensorProto.FLOAT8E8M0}, [1, 1, 0, 0]),
    ("Cast", [i4([300])], {"to": TensorProto.UINT8}, None),
    ("Cast", [f4([np.nan, 1e9])], {"to": TensorProto.BOOL}, None),
    ("Cast", [f4([np.nan, 1e9])], {"to": TensorProto.FLOAT16}, None),
    ("CastLike", [f4([1, 1e10]), i4([0])], {}, [0, 1]),
    ("Div", [i4([[1], [2]]), i4([0, 3])], {}, [[1, 0], [1, 0]]),
    ("Div", [f4([1]), f4([0])], {}, None),
    ("Mod", [i4([1, 2]), i4([3, 0])], {"fmod": 1}, [0, 1]),
    ("Mod", [i4([1, 2]), i4([3, 1])], {}, None),
    ("Pow", [i4([0, 0, 2]), i4([-1, 0, -1])], {}, [1, 0, 0]),
    ("QuantizeLinear", [f4([np.nan, np.inf]), np.array(1, f4)], {}, [1, 0]),
    ("ReduceMean", [np.zeros((2, 0), f4), i8([1])], {}, [[1], [1]]),
    ("ReduceMean", [np.zeros((2, 0), f4), i8([0])], {}, None),
    ("ReduceLogSum", [np.zeros((2, 0), f4), i8([1])], {}, None),
    ("ScatterElements", [f4([0, 0, 0]), i8([0, 0, 2, -1]), f4([1, 1, 2, 3])], {}, [0, 0, 1]),
    ("ScatterElements", [f4([0]), i8([0, 0]), f4([1, 2])], {"reduction": "add"}, None),
    ("ScatterElements", [f4([0]), i8([0]), f4([np.nan])], {}, None),
    ("ScatterND", [f4([[0, 0]]), i8([[0], [0]]), f4([[1, 2], [1, 3]])], {}, [[0, 1]]),
    ("Relu", [f4([np.nan])], {}, None),
]


@pytest.mark.parametrize(("op", "inputs", "attributes", "expected"), CASES)
def test_only_what_is_undefined_is_open(op, inputs, attributes, expected):
    (mask,) = masks_of(op, inputs, attributes)
    assert (mask if mask is None else mask.tolist()) == expected


def group_query_masks(length, last_positions, total, capacity=None, packed=False, **attributes):
    past = [None] * 2 if capacity is None else normal(2, 2, 1, capacity, 8)
    new = [normal(2, length, 16), *normal(2, 2, length, 8)]
    new = [np.concatenate(new, axis=2), None, None] if packed else new
    inputs = [*new, *past, i4(last_positions), np.array(total, i4)]
    attributes |= {"num_heads": 2, "kv_num_heads": 1}
    return masks_of("GroupQueryAttention", inputs, attributes, outputs=4, domain="com.microsoft")


@pytest.mark.parametrize("packed", [False, True])
def test_the_padding_of_a_prompt_is_open(packed):
    y, keys, values, weights = group_query_masks(4, [3, 1], 4, packed=packed, qk_output=2)
    for mask in y[..., 0], keys[:, 0, :, 0], values[:, 0, :, 0], weights[:, 0, :, 0]:
        assert mask.tolist() == [[0, 0, 0, 0], [0, 0, 1, 1]]


def test_the_rest_of_a_shared_cache_is_open():
    y, keys, _, _ = group_query_masks(1, [2, 1], 3, capacity=4)
    assert y is None
    assert keys[:, 0, :, 0].tolist() == [[0, 0, 0, 1], [0, 0, 1, 1]]


def test_a_full_step_leaves_nothing_open():
    assert group_query_masks(1, [3, 3], 4, capacity=3) == [None] * 4


@pytest.mark.parametrize(
    ("op", "attributes", "opset", "expected"),
    [
        ("LayerNormalization", {}, 17, np.float32),
        ("LayerNormalization", {"stash_type": 16}, 17, ml_dtypes.bfloat16),
        ("RMSNormalization", {"stash_type": 11}, 23, np.float64),
        ("GroupNormalization", {"num_groups": 1}, 21, np.float32),
        ("GroupNormalization", {"num_groups": 1}, 18, None),
        ("SimplifiedLayerNormalization", {}, 17, np.float32),
        ("Attention", {"softmax_precision": 10}, 23, np.float16),
        ("Attention", {"softmax_precision": 11}, 23, np.float32),
        ("Softmax", {}, 17, None),
    ],
)
def test_inner_precision(op, attributes, opset, expected):
    model, _ = single_node(op, [np.zeros((1, 1, 1, 1))] * 3, attributes, opset)
    found = inner_precision(Model.from_proto(model).nodes[0], opset)
    assert (found and found.type) is expected


def test_a_wider_stash_type_is_used():
    x = f4([[2**24, 2**24 + 2, 2**24 + 2]])
    model, feeds = single_node("LayerNormalization", [x, f4([1, 1, 1])], {"stash_type": 11})
    y = run_reference(model, feeds)["y0"]
    assert y.dtype == f4
    np.testing.assert_allclose(y, np.array([[-2, 1, 1]]) / 2**0.5, rtol=1e-4)

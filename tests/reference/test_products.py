"""MatMul, Gemm, Einsum and attention."""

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
from tests.reference.strategies import flags, integers, one_of
from tests.support.models import normal


@SETTINGS
@given(st.data(), shapes(0, 2), integers(3, 1, 4), one_of(["f4", "f8", "i4", "i8", "u4"]))
def test_matmul(data, batch, sizes, dtype):
    def operand(matrix):
        if not data.draw(st.integers(0, 3)):
            return data.draw(tensors([sizes[1]], [dtype]))
        leading = [data.draw(one_of([1, n])) for n in batch[data.draw(st.integers(0, 2)) :]]
        return data.draw(tensors(leading + matrix, [dtype]))

    inputs = [operand(sizes[:2]), operand(sizes[1:])]
    assert_agrees_with_onnxruntime("MatMul", inputs, opset=data.draw(one_of([9, 13])), atol=1e-5)


@pytest.mark.parametrize(("a", "b"), [((2, 3, 0), (0, 4)), ((0, 3, 2), (2, 4)), ((3, 2), (2, 0))])
def test_empty_matmul(a, b):
    assert_agrees_with_onnxruntime("MatMul", [normal(*a), normal(*b)])


def test_matmul_of_views_is_contiguous():
    a = normal(5, 3, 8).transpose(1, 0, 2)[..., ::2]
    b = np.broadcast_to(normal(3, 1, 6, seed=1), (3, 4, 6))
    (y,) = assert_agrees_with_onnxruntime("MatMul", [a, b])
    assert y.flags.c_contiguous


@SETTINGS
@given(
    st.data(), integers(3, 1, 4), integers(2, 0, 1), one_of([7, 9, 11, 13]), one_of(["f4", "f8"])
)
def test_gemm(data, sizes, transposed, opset, dtype):
    m, k, n = sizes
    a = data.draw(tensors([k, m] if transposed[0] else [m, k], [dtype]))
    b = data.draw(tensors([n, k] if transposed[1] else [k, n], [dtype]))
    c = one_of([[], [1], [n], [m, 1], [1, n], [m, n]]).flatmap(lambda s: tensors(s, [dtype]))
    c = data.draw(c | st.none() if opset >= 11 else c)
    attributes = dict(zip(["transA", "transB"], transposed, strict=True))
    attributes |= {name: data.draw(one_of([None, 0.0, -0.5])) for name in ("alpha", "beta")}
    assert_agrees_with_onnxruntime("Gemm", [a, b, c], attributes, opset, atol=1e-6)


def test_integer_gemm_is_exact():
    inputs = [np.int64([[2**60]]), np.int64([[2]]), np.int64([1])]
    assert_same(reference_outputs("Gemm", inputs), [np.int64([[2**61 + 1]])])


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4"])
@pytest.mark.parametrize(
    ("equation", "operands"),
    [
        ("bij, bjk -> bik", [(2, 3, 4), (2, 4, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (1, 3, 4, 5)]),
        ("ii", [(3, 3)]),
        ("ba", [(2, 3)]),
        ("ij->", [(2, 3)]),
        ("ij->i", [(2, 3)]),
        ("...ii->...i", [(2, 3, 3)]),
        ("i,i", [(3,), (3,)]),
        ("aB,Bc,cd->da", [(2, 3), (3, 4), (4, 5)]),
        (",i->i", [(), (3,)]),
    ],
)
def test_einsum(equation, operands, dtype):
    inputs = [np.asarray(normal(*shape, scale=3), dtype) for shape in operands]
    assert_agrees_with_onnxruntime("Einsum", inputs, {"equation": equation})


@SETTINGS
@given(st.data(), integers(6, 1, 3), one_of([23, 24]), flags, flags)
def test_attention(data, counts, opset, packed, cached):
    batch, heads, repeats, queries, keys, value_size = counts
    past = 2 * cached
    # onnxruntime leaves the causal mask out for a single query after a cache.
    queries += cached and keys > 1

    def heads_of(count, length, size):
        shape = [batch, length, count * size] if packed else [batch, count, length, size]
        return data.draw(tensors(shape))

    mask_shape = [*data.draw(one_of([[], [batch, 1], [1, heads * repeats]])), queries, past + keys]
    inputs = [
        heads_of(heads * repeats, queries, 4),
        heads_of(heads, keys, 4),
        heads_of(heads, keys, value_size),
        data.draw(st.none() | tensors(mask_shape, ["f4", "?"])),
        *(data.draw(tensors([batch, heads, past, size])) for size in (4, value_size) if cached),
    ]
    attributes = {
        "is_causal": data.draw(flags),
        "scale": data.draw(one_of([None, 0.3])),
        "softcap": data.draw(one_of([None, 1.5])),
    }
    if packed:
        attributes |= {"q_num_heads": heads * repeats, "kv_num_heads": heads}
    assert_agrees_with_onnxruntime("Attention", inputs, attributes, opset, 1 + past, atol=1e-5)


@SETTINGS
@given(st.data(), integers(3, 1, 3), one_of([0, 4, 8]), flags, flags, flags)
def test_rotary_embedding(data, counts, rotated, interleaved, packed, indexed):
    batch, heads, length = counts
    x = data.draw(tensors([batch, length, heads * 8] if packed else [batch, heads, length, 8]))
    cache = [*([9] if indexed else [batch, length]), (rotated or 8) // 2]
    positions = data.draw(tensors([batch, length], ["u1"])).astype("i8") if indexed else None
    inputs = [x, data.draw(tensors(cache)), data.draw(tensors(cache)), positions]
    attributes = {"interleaved": interleaved, "rotary_embedding_dim": rotated, "num_heads": heads}
    assert_agrees_with_onnxruntime("RotaryEmbedding", inputs, attributes, 23)


@pytest.mark.parametrize(("mode", "scores"), [(0, [4, 0]), (1, [np.tanh(4), 0])])
def test_the_raw_scores_of_attention_come_before_the_softcap(mode, scores):
    query, key = np.float32([[[[2]]]]), np.float32([[[[2], [0]]]])
    attributes = {"softcap": 1.0, "qk_matmul_output_mode": mode}
    shown = reference_outputs("Attention", [query, key, key], attributes, 23, 4)[3]
    assert_same(shown.ravel(), np.float32(scores))

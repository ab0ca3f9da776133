"""onnxruntime's attention operators."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto

from tests.reference.differential import (
    SETTINGS,
    assert_agrees_with_onnxruntime,
    assert_model_agrees,
    assert_same,
    reference_outputs,
    shapes,
    single_node,
)
from tests.reference.quantised import BYTES, SEEDS, levels, maybe, scales, weight_levels
from tests.support.models import normal
from tracediff.errors import OperatorError

agrees = partial(assert_agrees_with_onnxruntime, domain="com.microsoft")
outputs_of = partial(reference_outputs, domain="com.microsoft")
FLAGS = st.integers(0, 1)
FLOATS = st.sampled_from([np.float32, np.float16])


def any_mask(data, batch, queries, keys, with_starts=True):
    """Every query keeps the first key: a row with none is all rounding error."""
    random = np.random.default_rng(data.draw(SEEDS))
    ends = random.integers(1, keys + 1, batch, np.int32)
    full = random.integers(0, 2, (batch, queries, keys), np.int32)
    full[..., 0] = 1
    forms = [None, ends, full[:, 0].copy(), full]
    if with_starts:
        forms.append(np.concatenate([ends, random.integers(0, ends, dtype=np.int32)]))
    return data.draw(st.sampled_from(forms))


def any_score_bias(data, batch, heads, *rest, dtype=np.float32):
    leading = [data.draw(st.sampled_from([1, size])) for size in (batch, heads)]
    return maybe(data, normal(*leading, *rest, seed=7, dtype=dtype))


def any_attributes(data, heads):
    return {
        "num_heads": heads,
        "unidirectional": data.draw(FLAGS),
        "scale": maybe(data, 0.3),
        "mask_filter_value": maybe(data, -3.0),
    }


@SETTINGS
@given(st.data(), shapes(4, 4), st.integers(0, 3), SEEDS)
def test_attention(data, sizes, earlier, seed):
    batch, heads, length, size = sizes
    attributes, widths = any_attributes(data, heads), [heads * size] * 3
    if not earlier and data.draw(st.booleans()):
        widths[2] = heads * 5
        attributes["qkv_hidden_sizes"] = widths
    past = normal(2, batch, heads, earlier, size, seed=seed) if earlier else None
    inputs = [
        normal(batch, length, 6, seed=seed),
        normal(6, sum(widths), seed=seed + 1, scale=0.4),
        normal(sum(widths), seed=seed + 2),
        any_mask(data, batch, length, earlier + length, not attributes["unidirectional"]),
        past,
        None if earlier else any_score_bias(data, batch, heads, length, length),
    ]
    agrees("Attention", inputs, attributes, outputs=1 + bool(earlier))


@SETTINGS
@given(st.data(), shapes(4, 4), st.integers(0, 3), BYTES, SEEDS)
def test_quantised_attention(data, sizes, earlier, dtype, seed):
    batch, heads, length, size = sizes
    width, attributes = 3 * heads * size, any_attributes(data, heads)
    each = data.draw(st.sampled_from([(), (width,)]))
    inputs = [
        levels(seed, (batch, length, 6), np.uint8),
        weight_levels(seed + 1, (6, width), dtype),
        normal(width, seed=seed),
        scales(seed, size=0.005),
        scales(seed + 1, each, 0.005),
        any_mask(data, batch, length, earlier + length, not attributes["unidirectional"]),
        maybe(data, levels(seed, (), np.uint8)),
        maybe(data, weight_levels(seed, each, dtype)),
        normal(2, batch, heads, earlier, size, seed=seed) if earlier else None,
    ]
    agrees("QAttention", inputs, attributes, outputs=2)


@SETTINGS
@given(st.data(), shapes(5, 5), st.sampled_from(["new", "past", "cached"]), SEEDS)
def test_multi_head_attention(data, sizes, keys_are, seed):
    batch, heads, queries, keys, size = sizes
    hidden, past, outputs = heads * size, [None, None], data.draw(st.sampled_from([1, 3]))
    key, value = normal(2, batch, keys, hidden, seed=seed + 1)
    if keys_are == "cached":
        (key, value), outputs = normal(2, batch, heads, keys, size, seed=seed + 1), 1
    elif keys_are == "past":
        past, outputs = normal(2, batch, heads, 3, size, seed=seed + 2), max(outputs, 3)
        keys += 3
    inputs = [
        *(normal(batch, queries, hidden, seed=seed), key, value),
        maybe(data, normal(3 * hidden, seed=seed + 3)),
        any_mask(data, batch, queries, keys, with_starts=False),
        any_score_bias(data, batch, heads, queries, keys),
        *past,
    ]
    agrees("MultiHeadAttention", inputs, any_attributes(data, heads), outputs=outputs, atol=1e-5)


def test_the_scores_of_multi_head_attention_hold_the_bias_and_the_masks():
    inputs = [*normal(3, 1, 2, 4), None, np.int32([[1, 0]]), normal(1, 1, 2, 2)]
    attributes = {"num_heads": 1, "unidirectional": 1}
    model, feeds = single_node("MultiHeadAttention", inputs, attributes, 20, 4, "com.microsoft")
    model.graph.output[3].type.tensor_type.elem_type = TensorProto.FLOAT
    assert_model_agrees(model, feeds, atol=1e-5)


def test_packed_inputs_equal_separate_ones():
    packed, bias, attributes = normal(2, 3, 4, 3, 5), normal(60, seed=1), {"num_heads": 4}
    query, key, value = (packed[:, :, :, index].reshape(2, 3, 20) for index in range(3))
    (expected,) = agrees("MultiHeadAttention", [query, key, value, bias], attributes)
    for inputs in [packed, None, None, bias], [query, packed[:, :, :, 1:], None, bias]:
        assert_same(outputs_of("MultiHeadAttention", inputs, attributes)[0], expected)


@SETTINGS
@given(st.data(), shapes(4, 4), FLAGS, FLOATS, SEEDS)
def test_rotary_embedding(data, sizes, interleaved, dtype, seed):
    batch, heads, length, pairs = sizes
    attributes, size = {"interleaved": interleaved, "scale": maybe(data, 2.0)}, 2 * pairs
    if data.draw(st.booleans()):
        size += 4
        attributes |= {"num_heads": heads, "rotary_embedding_dim": 2 * pairs}
    shape = data.draw(
        st.sampled_from([(batch, heads, length, size), (batch, length, heads * size)])
    )
    every = np.random.default_rng(seed).integers(0, 9, (batch, length))
    positions = data.draw(st.sampled_from([np.array([2]), every]))
    inputs = [normal(*shape, seed=seed, dtype=dtype), positions, *normal(2, 9, pairs, dtype=dtype)]
    agrees("RotaryEmbedding", inputs, attributes)


@SETTINGS
@given(st.data(), st.sampled_from(["prompt", "token", "chunk", "padded chunk"]), FLOATS, SEEDS)
def test_group_query_attention(data, step, dtype, seed):
    batch, shared, group, length = data.draw(shapes(4, 4, max_side=3))
    heads, size, random = shared * group, 32, np.random.default_rng(seed)
    values = partial(normal, dtype=dtype)
    batch, length = {"token": (batch, 1), "chunk": (1, length)}.get(step, (batch, length))
    counts = random.integers(1, length + 1, batch, np.int32)
    counts = counts if step in ("prompt", "padded chunk") else np.full(batch, length, np.int32)
    starts = random.integers(1, 5, batch, np.int32) * (step != "prompt")
    total = int(starts.max()) + length
    past = values(2, batch, shared, total - length + data.draw(st.sampled_from([0, 5])), size)
    if step == "prompt" and data.draw(st.booleans()):
        past = [None, None]
    packed = values(batch, length, (heads + 2 * shared) * size, seed=seed)
    separate = [x.copy() for x in np.split(packed, [heads * size, (heads + shared) * size], 2)]
    rotary, causal, scores = data.draw(FLAGS), data.draw(FLAGS), data.draw(st.integers(0, 2))
    causal = causal or int(step == "padded chunk")
    angles = normal(12, data.draw(st.sampled_from([8, 16])), seed=seed + 1)
    inputs = [
        *data.draw(st.sampled_from([separate, [packed, None, None]])),
        *(*past, starts + counts - 1, np.int32(total)),
        *((f(angles).astype(dtype) for f in (np.cos, np.sin)) if rotary else (None, None)),
        maybe(data, random.integers(0, 8, (batch, length))) if rotary else None,
        any_score_bias(data, batch, heads, length, total, dtype=dtype),
        maybe(data, values(heads, seed=seed + 2)),
        *[None] * 4,
        counts if step == "padded chunk" else None,
    ]
    attributes = {
        "num_heads": heads,
        "kv_num_heads": shared,
        "causal": causal,
        "scale": maybe(data, 0.1),
        "softcap": maybe(data, 2.0),
        "smooth_softmax": maybe(data, 1),
        "local_window_size": maybe(data, 2) if causal else None,
        "do_rotary": rotary,
        "rotary_interleaved": data.draw(FLAGS),
        "qk_output": scores,
    }
    agrees("GroupQueryAttention", inputs, attributes, outputs=3 + bool(scores))


def test_group_query_attention_normalises_queries_and_keys_first():
    x, weights = normal(3, 1, 4, 2, 8), normal(2, 8, seed=1)
    attributes = {"num_heads": 2, "kv_num_heads": 2}
    rest = [x[2].reshape(1, 4, 16), None, None, np.int32([3]), np.int32(4)]
    normalised = x[:2] / np.sqrt((x[:2] ** 2).mean(-1, keepdims=True) + 0.5)
    normalised *= weights.reshape(2, 1, 1, 1, 8)
    inputs = [*normalised.reshape(2, 1, 4, 16), *rest]
    expected = agrees("GroupQueryAttention", inputs, attributes, outputs=3)[0]
    inputs = [*x[:2].reshape(2, 1, 4, 16), *rest, *[None] * 7, *weights]
    (y,) = outputs_of("GroupQueryAttention", inputs, attributes | {"qk_norm_epsilon": 0.5})
    assert_same(y, expected)


@pytest.mark.parametrize(
    ("mask", "attributes"),
    [
        (None, {"do_rotary": 1}),
        (None, {"past_present_share_buffer": 1}),
        (np.ones((1, 1, 4, 4), np.int32), {}),
        (np.ones(5, np.int32), {}),
    ],
)
def test_forms_that_need_a_gpu_are_refused(mask, attributes):
    inputs = [normal(1, 2, 4), normal(4, 12), normal(12), mask]
    with pytest.raises(OperatorError, match="not implemented"):
        outputs_of("Attention", inputs, attributes | {"num_heads": 2})

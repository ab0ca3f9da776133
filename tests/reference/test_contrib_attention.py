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
    run_reference,
    shapes,
    single_node,
)
from tests.reference.quantised import BYTES, SEEDS, levels, maybe, scales, weight_levels
from tests.support.backend import run_onnxruntime
from tests.support.models import normal
from tracediff.core.errors import OperatorError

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


@SETTINGS
@given(st.data(), st.integers(1, 3), st.integers(0, 4), SEEDS)
def test_a_buffer_shared_by_past_and_present(data, width, earlier, seed):
    beams = np.random.default_rng(seed).integers(0, width, (2, width, 7), np.int32)
    beams = maybe(data, beams)
    length = data.draw(st.integers(1, 2)) if beams is None else 1
    inputs = [*normal(3, 2 * width, length, 8, seed=seed), None, None, None]
    inputs += [*normal(2, 2 * width, 2, 7, 4, seed=seed + 1), np.int32([earlier]), beams]
    attributes = {"num_heads": 2, "unidirectional": data.draw(FLAGS)}
    agrees("MultiHeadAttention", inputs, attributes, outputs=3)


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
    caches = normal(2, 9, data.draw(st.sampled_from([pairs, size // 2])), dtype=dtype)
    inputs = [normal(*shape, seed=seed, dtype=dtype), positions, *caches]
    agrees("RotaryEmbedding", inputs, attributes)


@SETTINGS
@given(st.data(), st.sampled_from(["prompt", "token", "chunk"]), FLOATS, SEEDS)
def test_group_query_attention(data, step, dtype, seed):
    batch, shared, group, length = data.draw(shapes(4, 4, max_side=3))
    heads, size, random = shared * group, 32, np.random.default_rng(seed)
    values = partial(normal, dtype=dtype)
    batch, length = {"token": (batch, 1), "chunk": (1, length)}.get(step, (batch, length))
    counts = random.integers(1 if step == "prompt" else length, length + 1, batch, np.int32)
    starts = random.integers(1, 5, batch, np.int32) * (step != "prompt")
    total = int(starts.max()) + length
    past = values(2, batch, shared, total - length + data.draw(st.sampled_from([0, 5])), size)
    if step == "prompt" and data.draw(st.booleans()):
        past = [None, None]
    packed = values(batch, length, (heads + 2 * shared) * size, seed=seed)
    separate = [x.copy() for x in np.split(packed, [heads * size, (heads + shared) * size], 2)]
    rotary, causal, scores = data.draw(FLAGS), data.draw(FLAGS), data.draw(st.integers(0, 2))
    angles = normal(12, data.draw(st.sampled_from([8, 16])), seed=seed + 1)
    inputs = [
        *data.draw(st.sampled_from([separate, [packed, None, None]])),
        *(*past, starts + counts - 1, np.int32(total)),
        *((f(angles).astype(dtype) for f in (np.cos, np.sin)) if rotary else (None, None)),
        maybe(data, random.integers(0, 8, (batch, length))) if rotary else None,
        any_score_bias(data, batch, heads, length, total, dtype=dtype),
        maybe(data, values(heads, seed=seed + 2)),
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


GROUPED = {"num_heads": 4, "kv_num_heads": 2}


def decoder_step(seed, past, ends, length):
    """GroupQueryAttention's first inputs, for heads of 8 features."""
    new = [
        normal(len(ends), length, 32, seed=seed),
        *normal(2, len(ends), length, 16, seed=seed + 1),
    ]
    return [*new, *past, np.int32(ends) - 1, np.int32(max(ends))]


@SETTINGS
@given(shapes(2, 2, 1, 3), shapes(2, 2, 0, 4), SEEDS)
def test_padded_chunks(counts, starts, seed):
    inputs = decoder_step(seed, normal(2, 2, 2, 9, 8), np.add(starts, counts), 3)
    inputs[6:] = [np.int32(9), *[None] * 9, np.int32(counts)]
    model, feeds = single_node("GroupQueryAttention", inputs, GROUPED, 20, 3, "com.microsoft")
    ours, theirs = run_reference(model, feeds), run_onnxruntime(model, feeds)
    for entry, (count, start) in enumerate(zip(counts, starts, strict=True)):
        for name, rows in ("y0", count), ("y1", start + count), ("y2", start + count):
            # The other rows are unspecified.
            assert_same(*(outputs[name][entry, ..., :rows, :] for outputs in (ours, theirs)))


@SETTINGS
@given(st.integers(1, 3), st.integers(0, 2), shapes(1, 6, 1, 5), SEEDS)
def test_a_windowed_cache(window, slack, lengths, seed):
    attributes = GROUPED | {"local_window_size": window, "sliding_window_cache": 1}
    ours = theirs = np.zeros((2, 1, 2, window + slack, 8), np.float32)
    for end, length in zip(np.cumsum(lengths), lengths, strict=True):
        inputs = decoder_step(seed + end, ours, [end], length)
        y, *ours = outputs_of("GroupQueryAttention", inputs, attributes, outputs=3)
        inputs[3:5] = theirs
        step = single_node("GroupQueryAttention", inputs, attributes, 20, 3, "com.microsoft")
        expected, *theirs = run_onnxruntime(*step).values()
        assert_same(y, expected)
        held = ours[0][0, 0].any(axis=1)
        assert held.sum() >= min(end, window)
        assert_same(ours[0][:, :, held], theirs[0][:, :, held])


@SETTINGS
@given(st.sampled_from([4, 8]), st.booleans(), st.integers(0, 3), st.integers(1, 3), SEEDS)
def test_a_quantised_cache(bits, per_channel, earlier, length, seed):
    past = levels(seed, (2, 1, 2, earlier, bits), np.uint8 if bits == 4 else np.int8)
    inputs = decoder_step(seed, past, [earlier + length], length) + [None] * 5
    inputs += list(scales(seed, (2, 1, 2, 1, 8) if per_channel else (2, 1), 4 / 2**bits))
    kind = "PER_CHANNEL" if per_channel else "PER_TENSOR"
    attributes = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits}
    agrees("GroupQueryAttention", inputs, GROUPED | attributes, outputs=3)


@pytest.mark.parametrize("length", [1, 2, 5])
def test_a_layer_that_reads_the_cache_of_another(length):
    inputs = decoder_step(0, normal(2, 1, 2, 5, 8), [5], length)
    inputs[1:3] = np.zeros((2, 1, 0, 16), np.float32)
    agrees("GroupQueryAttention", inputs, GROUPED, outputs=3)


def test_a_first_prompt_counts_on_from_its_first_position():
    inputs = decoder_step(0, [None, None], [3, 3], 3)
    inputs[:3] = (np.tile(x, 2) for x in inputs[:3])
    inputs += [*normal(2, 9, 8), np.array([[2, 0, 7], [5, 1, 1]])]
    agrees("GroupQueryAttention", inputs, GROUPED | {"do_rotary": 1}, outputs=3)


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

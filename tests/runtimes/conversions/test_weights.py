"""Converted weights are judged against the original's, in every packing."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from tests.runtimes.conversions.converting import (
    blamed,
    compare,
    edit,
    optimize,
    quantize,
    quantize_dynamic,
    record,
    rescale,
    to_fp16,
    with_zeros,
)
from tests.support.models import make_model, node, normal

ROWS, COLUMNS, BLOCK = 128, 48, 32
WEIGHT = normal(ROWS, COLUMNS, seed=1, scale=0.1)
TANH = node("Tanh", ["product"], ["y"], name="tanh")


@pytest.fixture
def dense():
    """A product whose input has an outlier, as a transformer's has."""
    x = normal(8, ROWS, scale=0.3)
    x[0, 0] = 10
    product = node("MatMul", ["x", "w"], ["product"], name="dense")
    return record([product, TANH], {"x": x}, {"w": WEIGHT})


def converted(trace, nodes, weights):
    return make_model(
        [*nodes, TANH], trace.inputs, ["y"], weights, opset=21, domains=["com.microsoft"]
    )


def in_blocks(weight, bits, rounding=np.rint, symmetric=True):
    """Unsigned codes [columns, blocks, block], and each block's scale and zero point."""
    blocks, top = weight.T.reshape(COLUMNS, -1, BLOCK), 2**bits - 1
    if symmetric:
        scale = np.abs(blocks).max(-1, keepdims=True) / (top // 2)
        zero = np.full(scale.shape, 2 ** (bits - 1))
    else:
        scale = np.ptp(blocks, axis=-1, keepdims=True) / top
        zero = np.rint(-blocks.min(-1, keepdims=True) / scale)
    codes = np.clip(rounding(blocks / scale) + zero, 0, top).astype(np.uint8)
    return codes, scale[..., 0], zero[..., 0].astype(np.uint8)


def packed(codes, bits):
    return codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4


def n_bits(trace, bits=4, symmetric=True, weight=WEIGHT, rounding=np.rint, **attributes):
    codes, scale, zero = in_blocks(weight, bits, rounding, symmetric)
    weights = {"codes": packed(codes, bits), "scale": scale}
    weights |= {} if symmetric else {"zero": packed(zero, bits)}
    attributes |= {"K": ROWS, "N": COLUMNS, "bits": bits, "block_size": BLOCK}
    product = node(
        "MatMulNBits", ["x", *weights], ["product"], domain="com.microsoft", **attributes
    )
    return converted(trace, [product], weights)


@pytest.mark.parametrize("form", ["integer", "per channel", "fused"])
@pytest.mark.parametrize(
    ("name", "change", "why"),
    [
        ("w_scale", lambda scale: scale * 10, "10 times the original"),
        ("w_scale", lambda scale: scale * 1.04, "1.04 times the original"),
        ("w_quantized", lambda codes: codes * 0, "all zeros"),
        ("w_quantized", lambda codes: codes[::-1], "is wrong in"),
        ("w_quantized", with_zeros(np.s_[-4:]), "rows 124 to 127"),
        ("w_quantized", with_zeros(np.s_[:, 7]), "column 7"),
        ("w_zero_point", lambda zero: zero + 1, "is wrong in"),
    ],
)
def test_a_wrong_int8_weight_is_a_cause_on_its_node(dense, form, name, change, why):
    model, trace = dense
    sound = quantize_dynamic(model, per_channel=form == "per channel")
    if form == "fused":
        sound = optimize("dynamic.onnx", "EXTENDED")
        assert sound.graph.node[0].op_type == "DynamicQuantizeMatMul"
    report = compare(trace, edit(sound, name, change))
    assert blamed(report) == ["dense"] and why in report.causes[0].explanation
    assert report.keep_float32[0] == "dense"


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("symmetric", [True, False])
def test_sound_blocks_pass(dense, bits, symmetric):
    report = compare(dense[1], n_bits(dense[1], bits, symmetric))
    assert report.passed and report.counts["missing"] == report.counts["unchecked"] == 0


def test_a_runtime_may_quantise_the_activations_too(dense):
    sound = n_bits(dense[1], accuracy_level=4)
    assert compare(dense[1], sound, runtime="onnxruntime").passed
    spoilt = edit(sound, "codes", with_zeros(np.s_[:, -1], 0x88))
    assert blamed(compare(dense[1], spoilt, runtime="onnxruntime")) == ["dense"]


@pytest.mark.parametrize(
    ("name", "change", "why"),
    [
        ("codes", lambda codes: codes >> 4 | codes << 4, "nibbles swapped"),
        ("codes", with_zeros(np.s_[:, -1], 0x88), "rows 96 to 127"),
        ("codes", with_zeros(np.s_[5, 2], 0x88), "column 5"),
        ("scale", lambda scale: scale * 1.15, "is "),
        ("scale", lambda scale: np.roll(scale, 1, 1), "is wrong"),
    ],
)
def test_a_wrong_4_bit_weight_is_a_cause(dense, name, change, why):
    report = compare(dense[1], edit(n_bits(dense[1]), name, change))
    assert blamed(report) == ["dense"] and why in report.causes[0].explanation


@pytest.mark.parametrize("rounding", [np.floor, np.trunc])
def test_biased_rounding_is_a_cause(dense, rounding):
    assert blamed(compare(dense[1], n_bits(dense[1], rounding=rounding))) == ["dense"]


def test_codes_may_be_chosen_to_make_up_for_each_other(dense):
    def with_feedback(steps):
        """As GPTQ does, each code takes over the error of the one before it."""
        return np.diff(np.rint(np.cumsum(steps, -1)), axis=-1, prepend=0)

    assert compare(dense[1], n_bits(dense[1], rounding=with_feedback)).passed


def test_blocks_in_a_dequantize_linear(dense):
    codes, scale, _ = in_blocks(WEIGHT, 4)
    signed = (codes.astype(np.int8) - 8).reshape(COLUMNS, ROWS).T.astype(ml_dtypes.int4)
    nodes = [
        node("DequantizeLinear", ["codes", "scale"], ["w4"], axis=0, block_size=BLOCK),
        node("MatMul", ["x", "w4"], ["product"]),
    ]
    sound = converted(dense[1], nodes, {"codes": signed, "scale": scale.T})
    assert compare(dense[1], sound).passed
    assert blamed(compare(dense[1], rescale(sound, "scale", 2))) == ["dense"]


def int8(weight, widen=1):
    scale = np.float32(np.abs(weight).max() / 127 * widen)
    return {"codes": np.clip(np.rint(weight / scale), -128, 127).astype(np.int8), "scale": scale}


@pytest.mark.parametrize(("widen", "why"), [(1, None), (10, "too large"), (0.2, "saturates")])
def test_right_codes_on_a_wrong_scale(dense, widen, why):
    nodes = [
        node("Cast", ["codes"], ["wide"], to=TensorProto.FLOAT),
        node("Mul", ["wide", "scale"], ["w8"]),
        node("MatMul", ["x", "w8"], ["product"]),
    ]
    report = compare(dense[1], converted(dense[1], nodes, int8(WEIGHT, widen)))
    assert [why in cause.explanation for cause in report.causes] == [True] * bool(why)


def test_a_factor_may_move_between_the_activation_and_the_weight(dense):
    """As in SmoothQuant. The rounding of both is then allowed for, and no more."""
    factors = np.geomspace(4, 0.5, ROWS, dtype=np.float32)
    nodes = [
        node("Div", ["x", "factors"], ["smooth"]),
        node("QuantizeLinear", ["smooth", "step", "zero"], ["q"]),
        node("DequantizeLinear", ["q", "step", "zero"], ["x8"]),
        node("DequantizeLinear", ["codes", "scale"], ["w8"]),
        node("MatMul", ["x8", "w8"], ["product"]),
    ]
    weights = {"factors": factors, "step": np.float32(0.02), "zero": np.int8(0)}
    sound = converted(dense[1], nodes, weights | int8(WEIGHT * factors[:, None]))
    assert compare(dense[1], sound).passed
    assert blamed(compare(dense[1], rescale(sound, "scale", 1.5))) == ["dense"]


def test_lost_rows_of_a_table_are_found_although_no_token_reads_them():
    nodes = [node("Gather", ["table", "ids"], ["y"], name="lookup")]
    model, trace = record(nodes, {"ids": np.arange(10)[None]}, {"table": normal(200, 16)})
    sound = quantize_dynamic(model)
    assert compare(trace, sound).passed
    report = compare(trace, edit(sound, "table_quantized", with_zeros(np.s_[150:])))
    assert blamed(report) == ["lookup"] and "rows 150 to 199" in report.causes[0].explanation


def test_a_table_of_4_bit_blocks():
    ids = {"ids": np.arange(10)[None]}
    _, trace = record(
        [node("Gather", ["table", "ids"], ["y"], name="lookup")], ids, {"table": WEIGHT.T}
    )
    codes, scale, _ = in_blocks(WEIGHT, 4)
    weights = {"codes": packed(codes, 4).reshape(COLUMNS, -1), "scale": scale}
    lookup = node(
        "GatherBlockQuantized",
        ["codes", "ids", "scale"],
        ["y"],
        domain="com.microsoft",
        block_size=BLOCK,
    )
    sound = make_model([lookup], ids, ["y"], weights, domains=["com.microsoft"])
    assert compare(trace, sound).passed
    report = compare(trace, edit(sound, "codes", lambda codes: codes >> 4 | codes << 4))
    assert "nibbles swapped" in report.causes[0].explanation


def test_a_shared_weight_is_one_cause():
    nodes = [node("MatMul", [a, "w"], [b], name=b) for a, b in ("xh", "hy")]
    model, trace = record(nodes, {"x": normal(4, 32)}, {"w": normal(32, 32, scale=0.2)})
    assert blamed(compare(trace, rescale(quantize_dynamic(model), "w_scale", 2))) == ["h"]


def test_a_quantised_lstm():
    weights = {"w": normal(1, 64, 24, seed=1, scale=0.2), "r": normal(1, 64, 16, seed=2, scale=0.2)}
    lstm = node("LSTM", ["x", "w", "r"], ["y"], name="lstm", hidden_size=16)
    model, trace = record([lstm], {"x": normal(6, 2, 24)}, weights)
    sound = quantize_dynamic(model)
    assert compare(trace, sound).passed
    assert blamed(compare(trace, rescale(sound, "r_scale", 2))) == ["lstm"]


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_small_slip_shows_through_int8(cnn, per_channel):
    """It is far smaller than a step of the output, and the replay is exact."""
    model = quantize("cnn.onnx", per_channel=per_channel)
    next(n for n in model.graph.node if n.name == "dense").attribute.append(
        node("Gemm", [], [], alpha=1.001).attribute[0]
    )
    assert blamed(compare(cnn, model)) == ["dense"]


def normalised(x):
    nodes = [
        node("ReduceL1", ["x", "axes"], ["size"], name="size"),
        node("Add", ["size", "epsilon"], ["guarded"], name="guard"),
        node("Div", ["x", "guarded"], ["y"], name="divide"),
    ]
    model, trace = record(nodes, {"x": x}, {"axes": [-1], "epsilon": np.float32(1e-12)})
    return compare(trace, rescale(to_fp16(model), "epsilon", 0))


def test_a_flushed_epsilon_is_a_cause_where_it_was_needed():
    report = normalised(normal(4, 16) * np.float32([[1], [0], [1], [1]]))
    assert blamed(report) == report.keep_float32 == ["guard"]
    assert "epsilon underflows float16" in report.causes[0].explanation


def test_a_flushed_epsilon_is_named_and_kept_in_any_case():
    report = normalised(normal(4, 16))
    assert report.passed and report.keep_float32 == ["guard"]
    assert any("flushed to zero" in note for note in report.notes)


@pytest.mark.parametrize(
    ("factor", "options", "why"),
    [(32768, {"max_finite_val": 1e4}, "clamped to 10000"), (1e-9, {}, "underflows")],
)
def test_a_clamped_factor_is_named_and_kept(factor, options, why):
    nodes = [node("Mul", ["x", "factor"], ["y"], name="gain")]
    model, trace = record(
        nodes, {"x": normal(16) * np.float32(factor**-0.5)}, {"factor": np.float32(factor)}
    )
    report = compare(trace, to_fp16(model, **options))
    assert blamed(report) == report.keep_float32 == ["gain"] and why in report.causes[0].explanation


def test_float8_codes(dense):
    scale = np.float32(np.abs(WEIGHT).max() / 448)
    weights = {"codes": (WEIGHT / scale).astype(ml_dtypes.float8_e4m3fn), "scale": scale}
    nodes = [
        node("DequantizeLinear", ["codes", "scale"], ["w8"]),
        node("QuantizeLinear", ["x", "step", "zero"], ["q"]),
        node("DequantizeLinear", ["q", "step", "zero"], ["x8"]),
        node("MatMul", ["x8", "w8"], ["product"]),
    ]
    weights |= {"step": np.float32(10 / 448), "zero": np.zeros((), ml_dtypes.float8_e4m3fn)}
    sound = converted(dense[1], nodes, weights)
    assert compare(dense[1], sound).passed and compare(sound, sound, inputs=dense[1].inputs).passed
    assert blamed(compare(dense[1], rescale(sound, "scale", 1.3))) == ["dense"]


def test_bfloat16_weights_behind_a_cast(dense):
    nodes = [
        node("Cast", ["w16"], ["wide"], to=TensorProto.FLOAT),
        node("MatMul", ["x", "wide"], ["product"]),
    ]
    sound = converted(dense[1], nodes, {"w16": WEIGHT.astype(ml_dtypes.bfloat16)})
    assert compare(dense[1], sound).passed
    assert blamed(compare(dense[1], rescale(sound, "w16", 1.03))) == ["dense"]


def test_a_node_may_leave_its_first_output_out():
    weights = {"w": normal(1, 16, 8, seed=1, scale=0.2), "r": normal(1, 16, 4, seed=2, scale=0.2)}
    lstm = node("LSTM", ["x", "w", "r"], ["", "last"], name="lstm", hidden_size=4)
    model, trace = record([lstm], {"x": normal(3, 2, 8)}, weights)
    assert compare(trace, to_fp16(model)).passed

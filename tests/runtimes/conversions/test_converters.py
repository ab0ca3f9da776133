"""Models converted by onnxruntime's own tools, then spoilt in one place."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import tracediff
from tests.runtimes.conversions.converting import (
    blamed,
    compare,
    optimize,
    quantize,
    record,
    rescale,
    to_fp16,
)
from tests.support.cli import tracediff_command
from tests.support.models import make_model, node, normal, small_cnn


@pytest.mark.parametrize("keep_io_types", [True, False])
@pytest.mark.parametrize("runtime", [None, "onnxruntime"])
def test_fp16_rounding_is_no_cause(cnn, keep_io_types, runtime):
    converted = to_fp16(onnx.load("cnn.onnx"), keep_io_types=keep_io_types)
    report = compare(cnn, converted, runtime=runtime)
    assert report.passed and report.counts["match"] == 10 and not report.keep_float32


def test_a_wrong_weight_shows_through_fp16(cnn):
    assert blamed(compare(cnn, rescale(to_fp16(onnx.load("cnn.onnx")), "w2", 1.05))) == ["conv2"]


def test_an_overflow_is_blamed_and_the_keep_list_cures_it():
    nodes = [
        node("Mul", ["x", "gain"], ["loud"], name="gain"),
        node("Mul", ["loud", "loud"], ["square"], name="square"),
        node("ReduceMean", ["square"], ["power"], name="mean"),
        node("Sqrt", ["power"], ["size"], name="root"),
        node("Div", ["loud", "size"], ["y"], name="divide"),
    ]
    model, _ = record(nodes, {"x": normal(4, 16)}, {"gain": np.float32(400)})
    onnx.save(to_fp16(model), "half.onnx")
    result = tracediff_command("compare", "t.h5", "half.onnx", "-f", "continue", "--json", "r.json")
    report = json.loads(Path("r.json").read_text())
    assert result.returncode == 1 and report["causes"] == ["square"]
    assert "overflows float16" in result.stdout
    assert sorted(report["keep_float32"]) == ["mean", "root", "square"]
    assert compare("t.h5", to_fp16(model, node_block_list=report["keep_float32"])).passed


def test_a_weight_past_fp16_is_blamed_on_its_reader():
    nodes = [node("Div", ["x", "huge"], ["small"], name="divide"), node("Neg", ["small"], ["y"])]
    model, trace = record(nodes, {"x": normal(16, scale=1e3)}, {"huge": np.float32(1e6)})
    report = compare(trace, to_fp16(model))
    assert blamed(report) == ["divide"] and "huge overflows" in report.causes[0].explanation


@pytest.mark.parametrize("as_node", [True, False])
def test_a_mask_and_an_epsilon_may_be_clamped(as_node):
    constants = {"lowest": np.finfo(np.float32).min, "epsilon": np.float32(1e-12)}
    feeds = {"x": normal(2, 8) - 200, "padding": np.float32([[0] * 6 + [1] * 2])}
    nodes = [
        node("Constant", [], [name], value=numpy_helper.from_array(np.asarray(value)))
        for name, value in constants.items()
        if as_node
    ] + [
        node("Mul", ["padding", "lowest"], ["mask"], name="mask"),
        node("Add", ["x", "mask"], ["masked"], name="add"),
        node("Softmax", ["masked"], ["weights"], name="softmax"),
        node("Add", ["weights", "epsilon"], ["y"], name="guard"),
    ]
    model, trace = record(nodes, feeds, None if as_node else constants)
    report = compare(trace, to_fp16(model))
    assert report.passed and not {"mask", "guard"} & set(report.keep_float32), str(report)
    assert any(note.startswith("epsilon underflows float16") for note in report.notes)


def quantizer_settings():
    from onnxruntime.quantization import CalibrationMethod, QuantFormat, QuantType

    return {
        "int8": {},
        "per channel": {"activation_type": QuantType.QUInt8, "per_channel": True},
        "symmetric": {"extra_options": {"ActivationSymmetric": True}},
        "pairs apart": {"extra_options": {"DedicatedQDQPair": True, "AddQDQPairToWeight": True}},
        "some nodes": {"op_types_to_quantize": ["Conv"]},
        "clipping": {
            "calibrate_method": CalibrationMethod.Percentile,
            "extra_options": {"CalibPercentile": 99.0},
        },
        "operators": {"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt8},
    }


@pytest.mark.parametrize(
    "setting",
    ["int8", "per channel", "symmetric", "pairs apart", "some nodes", "clipping", "operators"],
)
def test_a_calibrated_model_has_no_cause(cnn, setting):
    converted = quantize("cnn.onnx", **quantizer_settings()[setting])
    report = compare(cnn, converted, runtime="onnxruntime" if setting == "operators" else None)
    assert report.passed and report.counts["missing"] <= 1, str(report)


def test_a_runtime_may_quantise_a_float_bias(cnn):
    converted = quantize("cnn.onnx", extra_options={"QuantizeBias": False})
    assert compare(cnn, converted, runtime="onnxruntime").passed


def test_the_original_may_be_quantised_too(cnn):
    quantize("cnn.onnx")
    assert compare("quantized.onnx", optimize("quantized.onnx", "EXTENDED"), inputs=cnn.inputs)


@pytest.mark.parametrize(("factor", "why"), [(1 / 8, "saturates"), (16, "too large")])
@pytest.mark.parametrize(
    ("tensor", "culprit"),
    [("conv2_out", "conv2"), ("add_out", "add"), ("relu1_out", "relu1"), ("image", "conv1")],
)
def test_a_bad_scale_is_blamed_on_its_node(cnn, tensor, culprit, factor, why):
    report = compare(cnn, rescale(quantize("cnn.onnx"), f"{tensor}_scale", factor))
    assert blamed(report) == [culprit] and why in report.causes[0].explanation
    assert culprit in report.keep_float32


def test_a_bad_weight_scale_is_blamed_on_its_reader(cnn):
    assert blamed(compare(cnn, rescale(quantize("cnn.onnx"), "w2_scale", 1.5))) == ["conv2"]


@pytest.mark.parametrize("scale", ["w1_scale", "b1_quantized_scale"])
def test_a_relu_that_the_quantiser_removed_is_not_blamed_for_its_conv(cnn, scale):
    report = compare(cnn, rescale(quantize("cnn.onnx"), scale, 10))
    assert blamed(report) == ["conv1"] and report.ranking[0].node.name == "conv1"


def test_the_ranking_names_a_conv_and_not_the_relu_that_it_swallowed(cnn):
    ranked = [tensor.node.name for tensor in compare(cnn, quantize("cnn.onnx")).ranking]
    assert "conv1" in ranked and "relu1" not in ranked


def test_nodes_that_saturate_on_a_causes_values_are_not_ranked_or_kept(cnn):
    report = compare(cnn, rescale(quantize("cnn.onnx"), "w2_scale", 10))
    assert report.keep_float32[0] == "conv2" and "average" not in report.keep_float32
    assert "average" not in [tensor.node.name for tensor in report.ranking]


def test_a_scale_that_calibration_could_explain_is_a_note(cnn):
    converted = quantize("cnn.onnx")
    assert not any("of its range" in note for note in compare(cnn, converted).notes)
    report = compare(cnn, rescale(converted, "conv2_out_scale", 4))
    assert report.passed and any(note.startswith("conv2_out uses") for note in report.notes)


def test_saturation_does_not_hide_a_wrong_node(cnn):
    report = compare(cnn, rescale(quantize("cnn.onnx"), "w1_scale", 100))
    assert blamed(report) == ["conv1"]


def test_dynamic_quantisation_ranks_the_weight_with_an_outlier_first():
    from onnxruntime.quantization import quantize_dynamic

    weights = {f"w{index}": normal(32, 32, seed=index, scale=0.2) for index in range(4)}
    weights["w2"][0, 0] = 12
    names = ["x", "h0", "h1", "h2", "y"]
    nodes = [node("MatMul", [names[i], f"w{i}"], [names[i + 1]], name=f"m{i}") for i in range(4)]
    model, trace = record(nodes, {"x": normal(8, 32)}, weights)
    quantize_dynamic(model, "dynamic.onnx")
    report = compare(trace, "dynamic.onnx")
    assert report.passed and report.ranking[0].node.name == "m2" and report.keep_float32 == ["m2"]
    assert blamed(compare(trace, rescale(onnx.load("dynamic.onnx"), "w1_scale", 1.3))) == ["m1"]


@pytest.mark.parametrize("rows", [64, 256])
def test_a_gemm_weight_may_be_transposed_and_round_one_way(rows):
    from onnxruntime.quantization import quantize_dynamic

    # Beside the outlier every weight rounds down to zero, so their errors add up.
    weight = np.abs(normal(rows, 256, scale=0.01))
    weight[0, 1] = 10
    gemm = node("Gemm", ["x", "w", "b"], ["y"], name="dense", transB=1)
    model, trace = record([gemm], {"x": np.abs(normal(2, 256))}, {"w": weight, "b": normal(rows)})
    quantize_dynamic(model, "dynamic.onnx")
    assert not compare(trace, "dynamic.onnx").causes


def conv_with_norm():
    weights = {"w": normal(8, 3, 3, 3, scale=0.3), "gain": np.geomspace(0.05, 3, 8, dtype="f")}
    weights |= {"bias": normal(8, seed=1), "mean": normal(8, seed=2), "var": np.ones(8, "f")}
    nodes = [
        node("Conv", ["image", "w"], ["conv_out"], name="conv"),
        node(
            "BatchNormalization", ["conv_out", "gain", "bias", "mean", "var"], ["norm_out"], "norm"
        ),
        node("Tanh", ["norm_out"], ["y"], name="tanh"),
    ]
    model, trace = record(nodes, {"image": normal(1, 3, 12, 10)}, weights)
    onnx.save(model, "original.onnx")
    return trace


@pytest.mark.parametrize("kept_name", ["norm_out", "conv_out"])
def test_a_folded_norm_pairs_under_either_name(kept_name):
    trace = conv_with_norm()
    folded = optimize("original.onnx")
    conv, tanh = folded.graph.node
    conv.output[0] = tanh.input[0] = kept_name
    report = compare(trace, folded)
    assert [tensor.verdict for tensor in report.tensors] == ["missing", "match", "match"]
    assert len(compare(trace, rescale(folded, conv.input[2], 1.01)).causes) == 1


def test_a_norm_may_be_folded_and_then_quantised():
    trace = conv_with_norm()
    optimize("original.onnx")
    sound = quantize("optimized.onnx")
    assert compare(trace, sound).passed
    weight = next(step for step in sound.graph.node if step.op_type == "Conv").input[1]
    scale = next(step for step in sound.graph.node if weight in step.output).input[1]
    report = compare(trace, rescale(sound, scale, 1.1))
    assert blamed(report) == ["conv"] and "1.1 times" in report.causes[0].explanation


def test_a_dropped_node_is_a_cause():
    model, feeds = small_cnn()
    trace = tracediff.record(model, inputs=feeds, path="t.h5")
    model.graph.node[2].input[0] = "conv1_out"
    del model.graph.node[1]
    (cause,) = compare(trace, model).causes
    assert [each.name for each in cause.region] == ["relu1"]


def test_feeds_follow_the_converted_models_shapes_types_and_names():
    feeds = {"ids": np.zeros((1, 5), np.int64), "unused": normal(2)}
    lookup, table = [node("Gather", ["table", "ids"], ["y"])], {"table": normal(9, 4)}
    original = make_model(lookup, feeds, weights=table)
    for value in (original.graph.input[0], original.graph.output[0]):
        value.type.tensor_type.shape.dim[1].dim_param = "length"
    converted = make_model(lookup, {"ids": feeds["ids"]}, weights=table)
    converted.graph.input[0].type.tensor_type.elem_type = TensorProto.INT32
    converted.graph.node[0].output[0] = converted.graph.output[0].name = "renamed"
    report = compare(original, converted)
    assert report.passed and report.tensors[0].info.shape == (1, 5, 4)
    longer = tracediff.record(original, inputs=feeds | {"ids": np.zeros((1, 7), int)}, path="t.h5")
    with pytest.raises(tracediff.TracediffError, match=r"is int32\[1,5\], but the original ran"):
        compare(longer, converted)


@pytest.mark.slow
def test_resnet_in_fp16_has_no_cause():
    trace = tracediff.record("resnet", path="t.h5")
    report = compare(trace, to_fp16(onnx.load_from_string(bytes(trace.model.data))))
    assert report.passed and report.counts["missing"] == 0, str(report)


@pytest.mark.slow
def test_minilm_in_fp16_has_no_cause_with_padding(minilm):
    ids = np.arange(2000, 2032).reshape(2, 16)
    feeds = {"input_ids": ids, "attention_mask": (ids < 2026) * 1, "token_type_ids": ids * 0}
    trace = tracediff.record(minilm("model.onnx"), inputs=feeds, path="t.h5")
    report = compare(trace, to_fp16(onnx.load_from_string(bytes(trace.model.data))))
    assert report.passed and not report.keep_float32, str(report)


@pytest.mark.slow
def test_published_int8_minilm_ranks_its_quantised_nodes(minilm):
    report = compare(minilm("model.onnx"), minilm("model_quantized.onnx"))
    assert report.passed, str(report)
    assert {tensor.node.op for tensor in report.ranking} == {"Gather", "MatMul"}
    assert report.keep_float32[0] == "/embeddings/position_embeddings/Gather"

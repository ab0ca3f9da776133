"""Backends that fuse nodes, and keep the first one's name or add unit axes."""

import json
import os
import subprocess
import sys
from urllib.parse import quote

import numpy as np
import onnx
import pytest

import tracediff
from tests.dumps.cases import CONV1, CONV2, RELU, TANH, noted, verdicts
from tests.dumps.writers import WRITERS, fused, polygraphy
from tests.support.backend import write_dump
from tests.support.models import make_model, node, normal

FUSING = [write for write in WRITERS if write is not polygraphy]


@pytest.mark.parametrize("write", FUSING)
def test_every_writer_may_fuse(cnn, tmp_path, write):
    report = cnn.compare(write(tmp_path / "right", fused(cnn.right, cnn), cnn))
    assert report.passed and noted(report, "first node")
    assert {name for name, verdict in verdicts(report).items() if verdict != "match"} == {
        CONV1,
        "17",
    }
    cause = cnn.assert_blames(
        RELU, write(tmp_path / "a", fused(cnn.with_fault_in(CONV1), cnn), cnn)
    )
    assert [inner.op for inner in cause.causes[0].region] == ["Conv"]


def test_a_conv_that_applies_a_relu_is_wrong_if_the_relu_is_dumped_too(cnn):
    cnn.assert_blames(CONV1, cnn.run({CONV1: lambda right, *_: np.maximum(right, 0)}))


def test_a_name_that_kept_its_meaning_stays(cnn):
    def without(tensors):
        return {name: value for name, value in tensors.items() if name not in (RELU, TANH)}

    assert not noted(cnn.compare(without(cnn.right)), "first node")
    cnn.assert_blames(CONV1, without(cnn.with_fault_in(CONV1)))
    cnn.assert_blames(CONV1, without(cnn.run({CONV1: lambda right, *_: 0 * right})))
    cnn.assert_blames(CONV2, without(cnn.with_fault_in(CONV2)))


@pytest.fixture
def blocks(case_of):
    feeds, nodes, weights, last = {"x": normal(1, 8, 10, 10)}, [], {}, "x"
    for k in range(4):
        stats = {f"{kind}{k}": 1 + normal(8, seed=k + ord(kind), scale=0.2) for kind in "sv"}
        stats |= {f"{kind}{k}": normal(8, seed=k + ord(kind), scale=0.3) for kind in "bm"}
        weights |= stats | {f"w{k}": normal(8, 8, 3, 3, seed=k + 1, scale=0.17)}
        nodes += [
            node("Conv", [last, f"w{k}"], [f"conv{k}"], f"conv{k}", pads=[1] * 4),
            node("BatchNormalization", [f"conv{k}", *(f"{c}{k}" for c in "sbmv")], [f"bn{k}"]),
            node("Relu", [f"bn{k}"], [last := f"relu{k}"]),
        ]
    nodes.append(node("GlobalAveragePool", [last], ["y"], "y"))
    return case_of(make_model(nodes, feeds, weights=weights, opset=15), feeds)


@pytest.mark.parametrize("block", [0, 2])
@pytest.mark.parametrize("fault", [np.negative, np.flip, lambda right: right * 3])
def test_a_gross_fault_in_a_fused_block_is_its_only_cause(blocks, block, fault):
    tensors = blocks.run({f"conv{block}": lambda right, *_: fault(right).copy()})
    blocks.assert_blames(f"relu{block}", fused(tensors, blocks))


def test_a_fusion_may_read_its_start_twice(case_of):
    feeds = {"x": normal(4, 50)}
    nodes = [
        node("Sin", ["x"], ["a"]),
        node("Sigmoid", ["a"], ["gate"]),
        node("Mul", ["a", "gate"], ["silu"]),
        node("Neg", ["silu"], ["y"]),
    ]
    case = case_of(make_model(nodes, feeds), feeds)
    assert case.compare({"a": case.right["silu"], "y": case.right["y"]}).passed
    assert not case.compare({"a": case.right["gate"], "y": case.right["y"]}).passed


def test_unit_axes_are_a_fault_only_where_axes_are_the_point(case_of):
    feeds = {"x": normal(1, 8, 5, 1)}
    nodes = [
        node("ReduceSum", ["x", "last"], ["a"], keepdims=0),
        node("Sin", ["a"], ["b"]),
        node("Cos", ["b"], ["y"]),
    ]
    case = case_of(make_model(nodes, feeds, weights={"last": np.array([3])}), feeds)

    def padded(*names):
        return case.right | {name: case.right[name][..., None] for name in names}

    case.assert_all_match(padded("b"))
    case.assert_all_match(case.right | {"b": case.right["b"].reshape(8, 5, 1, 1)})
    case.assert_blames("a", padded("a", "b", "y"))
    case.assert_blames("b", padded("b", "y"))
    case.assert_blames("b", case.right | {"b": case.right["b"].reshape(5, 8, 1, 1)})


@pytest.mark.parametrize(("outputs", "status"), [(["y"], 0), (["y", "mask"], 1)])
def test_a_dropout_mask_counts_only_if_it_is_used(case_of, outputs, status):
    feeds = {"x": normal(2, 8)}
    nodes = [node("Dropout", ["x"], ["a", "mask"]), node("Sin", ["a"], ["y"])]
    case = case_of(make_model(nodes, feeds, outputs), feeds)
    assert case.compare(case.right | {"mask": feeds["x"]}).exit_status == status


def test_mnn_s_own_dump(blocks, tmp_path):
    mnn = pytest.importorskip("MNN")
    onnx.save(blocks.model, "m.onnx")
    # MNN.tools reports usage, so its converter is called directly.
    code = "import sys, _tools; _tools.mnnconvert(sys.argv)"
    flags = ["-f", "ONNX", "--modelFile", "m.onnx", "--MNNModel", "m.mnn"]
    subprocess.run([sys.executable, "-c", code, *flags], capture_output=True, check=True)
    interpreter = mnn.Interpreter("m.mnn")
    session = interpreter.createSession({"numThread": 1})

    def on_host(values):
        kind = mnn.Halide_Type_Float
        return mnn.Tensor(values.shape, kind, values, mnn.Tensor_DimensionType_Caffe)

    def save(name, tensor):
        host = on_host(np.zeros(tensor.getShape(), np.float32))
        tensor.copyToHostTensor(host)
        np.save(f"dump/{quote(name, safe='')}.npy", host.getNumpyData())
        return True

    os.mkdir("dump")
    interpreter.getSessionInput(session, "x").copyFrom(on_host(blocks.feeds["x"]))
    interpreter.runSessionWithCallBackInfo(
        session, lambda *_: True, lambda tensors, op: save(op.getName(), tensors[0])
    )
    save("y", interpreter.getSessionOutput(session, "y"))
    # Its Winograd convolutions are another matter than its names.
    report = blocks.compare("dump", atol=1e-2)
    assert report.passed and verdicts(report)["relu3"] != "missing"


def test_tract_s_own_names(blocks, tmp_path):
    """Its command line saves each node of the optimised graph under that node's name."""
    tract = pytest.importorskip("tract")
    onnx.save(blocks.model, "m.onnx")
    steps = {}
    for name in ["conv0", "conv1", "conv2", "conv3", "y"]:
        model = tract.onnx().load("m.onnx").into_model()
        model.transform(json.dumps({"name": "select_outputs", "outputs": [name]}))
        steps[name] = model.into_runnable().run([blocks.feeds["x"]])[0].to_numpy()
    assert not np.allclose(steps["conv0"], blocks.right["conv0"], atol=1e-3)
    report = tracediff.compare(blocks.trace, write_dump(tmp_path / "dump", steps), "continue")
    assert report.passed and report.counts["match"] == 5

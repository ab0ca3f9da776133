"""Models as other projects store them."""

import os
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import tracediff
from tests.models.folders import save_model
from tests.support.cli import tracediff_command
from tests.support.models import make_model, node, normal, small_cnn

EXTERNAL = {"save_as_external_data": True, "size_threshold": 0}


def test_more_weight_files_than_descriptors():
    resource = pytest.importorskip("resource")
    weights = {f"w{k}": np.float32([k]) for k in range(300)}
    model = make_model([node("Sum", ["x", *weights], ["y"])], {"x": normal(1)}, weights=weights)
    save_model("m/m.onnx", model, all_tensors_to_one_file=False, **EXTERNAL)
    result = tracediff_command(
        *("record", "-m", "m/m.onnx", "--fill", "x=zeros"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128)),
    )
    assert result.returncode == 0 and tracediff.open_trace("traces/m.h5")["y"] == sum(range(300))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.int4])
def test_an_external_constant_needs_no_length(dtype):
    value = np.array([1, -2, 3], dtype)
    tensor = numpy_helper.from_array(value, "c")
    Path("w.bin").write_bytes(b"head" + tensor.raw_data + bytes(64))
    onnx.external_data_helper.set_external_data(tensor, "w.bin", offset=4)
    tensor.ClearField("raw_data")
    save_model("m.onnx", make_model([node("Constant", [], ["y"], value=tensor)], {}, opset=21))
    assert tracediff.record("m.onnx")["y"].tolist() == value.tolist()


@pytest.mark.parametrize("suffix", ["textproto", "json"])
def test_a_model_as_text(suffix):
    model, feeds = small_cnn()
    onnx.save(model, f"m.{suffix}")
    read, original = (tracediff.record(one, feeds) for one in (f"m.{suffix}", model))
    assert np.array_equal(read["softmax_out"], original["softmax_out"])


def unknown_type():
    model, _ = small_cnn()
    model.graph.initializer[0].data_type = 99
    return model.SerializeToString()


def cycle():
    nodes = [node("Add", ["x", "b"], ["a"]), node("Relu", ["a"], ["b"])]
    return make_model(nodes, {"x": normal(4)}).SerializeToString()


def deeply_nested():
    model = make_model([node("Relu", ["x"], ["y"])], {"x": normal(4)})
    graph = model.graph
    for _ in range(40):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g
        graph.output.append(helper.make_tensor_value_info("x", TensorProto.FLOAT, [4]))
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (unknown_type, "the type 99"),
        (cycle, "cycle"),
        (deeply_nested, "nests subgraphs"),
        (lambda: b"\x14\0\0\0ORTM" + bytes(20), ".ort format"),
    ],
)
def test_a_model_that_cannot_be_read_says_why(contents, words):
    Path("m.onnx").write_bytes(contents())
    with pytest.raises(tracediff.TracediffError, match=words):
        tracediff.record("m.onnx")


def test_the_hub_s_shared_store_and_no_other_place():
    model, feeds = small_cnn()
    save_model("plain/model.onnx", model, location="w.data", **EXTERNAL)
    repository = Path("cache/models--owner--net")
    snapshot = repository / "snapshots" / ("a" * 40)
    for name, blob in (("model.onnx", "ab12"), ("w.data", "cd34")):
        os.renames(f"plain/{name}", f"cache/blobs/{blob[:2]}/{blob}")
        for link, target in (
            (repository / "blobs" / blob, f"../../blobs/{blob[:2]}/{blob}"),
            (snapshot / name, f"../../blobs/{blob}"),
        ):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(target)
    assert len(tracediff.record(snapshot, feeds)) == 10
    os.rename("cache/blobs/cd/cd34", "private")
    Path("cache/blobs/cd/cd34").symlink_to("../../../private")
    with pytest.raises(tracediff.TracediffError, match="leaves the model's folder"):
        tracediff.record(snapshot, feeds)


def test_names_that_differ_in_case_get_files_that_differ_in_more():
    nodes = [node("Neg", ["x"], ["X"]), node("Abs", ["X"], ["Y"])]
    trace = tracediff.record(make_model(nodes, {"x": normal(4)}), path="out")
    assert sorted(os.listdir("out")) == ["%58.npy", "Y.npy", "x.npy"]
    assert tracediff.compare(trace, "out").counts["match"] == 2

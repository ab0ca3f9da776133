"""What goes into a trace comes back, wherever the trace and the model go."""

import shutil
import tracemalloc

import h5py
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import tracediff
from tests.support.models import make_model, node, normal, small_cnn

TYPES = [number for number in TensorProto.DataType.values() if number]


def through_identity(value):
    feeds = {"x": value}
    return tracediff.record(make_model([node("Identity", ["x"], ["y"])], feeds), feeds)["y"]


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (300, 300)])
@pytest.mark.parametrize("number", TYPES, ids=TensorProto.DataType.Name)
def test_every_type_comes_back(number, shape):
    dtype = helper.tensor_dtype_to_np_dtype(number)
    value = np.resize(np.array([1, 2, 0.5]), shape)
    value = value.astype(str).astype(object) if dtype.kind == "O" else value.astype(dtype)
    back = through_identity(value)
    assert (back.dtype, back.shape) == (dtype, shape)
    assert back.tolist() == value.tolist()


def test_any_string_comes_back():
    words = np.array(["", "a\0b", "naïve ✓", "trailing\0"], object)
    assert through_identity(words).tolist() == words.tolist()


def test_sequences_and_optionals_come_back():
    feeds = {"x": normal(2, 3)}
    empty = helper.make_tensor_type_proto(TensorProto.FLOAT, [2])
    nodes = [
        node("SplitToSequence", ["x"], ["rows"]),
        node("SequenceEmpty", [], ["none"]),
        node("Optional", ["x"], ["some"]),
        node("Optional", [], ["nothing"], type=empty),
    ]
    trace = tracediff.record(make_model(nodes, feeds), feeds)
    np.testing.assert_array_equal(np.concatenate(trace["rows"]), feeds["x"])
    np.testing.assert_array_equal(trace["some"], feeds["x"])
    assert (trace["none"], trace["nothing"]) == ([], None)


def test_names_that_are_no_hdf5_paths_stay_apart_and_in_order():
    names = ["a/b", "/a/b", "a", ".", "ü b"]
    feeds = {"x": normal(3)}
    nodes = [node("Neg", [a], [b]) for a, b in zip(["x", *names], names, strict=False)]
    trace = tracediff.record(make_model(nodes, feeds), feeds)
    assert list(trace) == names
    np.testing.assert_array_equal(trace["a/b"], -trace["/a/b"])


def test_nodes_out_of_order_are_run_in_order():
    feeds = {"x": normal(3)}
    model = make_model([node("Abs", ["a"], ["b"]), node("Neg", ["x"], ["a"])], feeds, ["b"])
    assert list(tracediff.record(model, feeds)) == ["a", "b"]


def test_h5py_reads_the_tensors_by_execution_index():
    model, feeds = small_cnn()
    trace = tracediff.record(model, feeds, "cnn.h5")
    with h5py.File("cnn.h5") as file:
        for index, value in enumerate([feeds["image"], *trace.values()]):
            np.testing.assert_array_equal(file["tensors"][str(index)][()], value)
    assert trace.producers["conv1_out"].attributes == {"pads": [1, 1, 1, 1]}


def test_tensors_are_freed_after_their_last_use():
    feeds = {"t0": normal(1 << 20)}
    model = make_model([node("Neg", [f"t{n}"], [f"t{n + 1}"]) for n in range(60)], feeds)
    tracediff.record(*small_cnn())  # Imports are not to be counted.
    tracemalloc.start()
    tracediff.record(model, feeds)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20 * feeds["t0"].nbytes


def test_a_moved_trace_needs_no_model(tmp_path):
    model, feeds = small_cnn()
    onnx.save(model, "cnn.onnx")
    tensors = dict(tracediff.record("cnn.onnx", feeds, "a/cnn.h5"))
    (tmp_path / "cnn.onnx").unlink()
    shutil.move("a/cnn.h5", "moved.h5")
    report = tracediff.compare("moved.h5", tensors | {"conv2_out": -tensors["conv2_out"]})
    assert [cause.name for cause in report.causes] == ["conv2_out"]


def test_a_change_to_external_weights_is_detected(tmp_path):
    model, feeds = small_cnn()
    onnx.save(model, "cnn.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    tensors = dict(tracediff.record("cnn.onnx", feeds, "cnn.h5"))
    weights = tmp_path / "w.bin"
    weights.write_bytes(weights.read_bytes())
    assert tracediff.compare("cnn.h5", tensors, replay_all=True).passed
    weights.write_bytes(weights.read_bytes()[::-1])
    with pytest.raises(tracediff.TracediffError, match="changed"):
        tracediff.compare("cnn.h5", tensors)


@pytest.mark.parametrize("location", ["../secret.bin", "{}/secret.bin", "link.bin"])
def test_weights_outside_the_models_folder_are_refused(tmp_path, location):
    model, feeds = small_cnn()
    (tmp_path / "secret.bin").write_bytes(bytes(4096))
    (tmp_path / "model").mkdir()
    (tmp_path / "model/link.bin").symlink_to(tmp_path / "secret.bin")
    onnx.external_data_helper.set_external_data(
        model.graph.initializer[0], location.format(tmp_path)
    )
    model.graph.initializer[0].ClearField("raw_data")
    (tmp_path / "model/cnn.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(tracediff.TracediffError, match="folder"):
        tracediff.record("model/cnn.onnx", feeds)


def test_a_model_made_of_links_into_a_folder_of_blobs_loads(tmp_path):
    model, feeds = small_cnn()
    for folder in "blobs", "snapshot":
        (tmp_path / folder).mkdir()
    onnx.save(model, "blobs/m.onnx", save_as_external_data=True, location="w", size_threshold=0)
    for name, blob in ("m.onnx", "1a2b"), ("w", "3c4d"):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{blob}")
    assert len(tracediff.record("snapshot/m.onnx", feeds)) == 10


def test_a_growing_sequence_holds_each_item_once():
    feeds = {"x": normal(1 << 16)}
    nodes = [node("SequenceEmpty", [], ["s0"])]
    for step in range(40):
        nodes.append(node("Neg", ["x"], [f"item{step}"]))
        nodes.append(node("SequenceInsert", [f"s{step}", f"item{step}"], [f"s{step + 1}"]))
    trace = tracediff.record(make_model(nodes, feeds), feeds)
    np.testing.assert_array_equal(trace["s40"], [-feeds["x"]] * 40)
    assert trace.path.stat().st_size < 90 * feeds["x"].nbytes

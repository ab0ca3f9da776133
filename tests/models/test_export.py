import json
import signal
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import tracediff
from tests.models.folders import A, B, files_in, said, save_model, save_tensor, subtraction
from tests.support.backend import run_onnxruntime
from tests.support.models import make_model, node, normal, small_cnn
from tracediff.models.model import Model
from tracediff.reference.recording import record_trace


def test_a_backend_can_run_from_the_folder_after_the_original_is_gone():
    model, feeds = small_cnn()
    Path("nets/data").mkdir(parents=True)
    save_model("nets/cnn.onnx", model, save_as_external_data=True, location="data/w.bin")
    original = files_in("nets")
    tracediff.record("nets/cnn.onnx", inputs=feeds, path="traces/cnn.h5")
    Path("nets/cnn.onnx").unlink()
    assert "models/cnn" in said("export")

    files = files_in("models/cnn")
    assert files["model.onnx"] == original["cnn.onnx"]
    assert files["data/w.bin"] == original["data/w.bin"]
    manifest = json.loads(files["inputs.json"])
    assert manifest == {
        "modelpath": "model.onnx",
        "inputs": ["test_data_set_0/input_0.pb"],
        "outputs": ["test_data_set_0/output_0.pb"],
    }
    given, expected = (
        numpy_helper.to_array(TensorProto.FromString(files[manifest[key][0]]))
        for key in ("inputs", "outputs")
    )
    actual = run_onnxruntime(onnx.load("models/cnn/model.onnx"), {"image": given})
    np.testing.assert_allclose(actual["softmax_out"], expected, rtol=1e-5)


def test_the_built_in_can_be_recorded_and_exported_over_and_over():
    assert "built-in ResNet-18, with seeded, untrained weights" in said("record", "-m", "resnet")
    said("export")
    again = said("record", "-m", "resnet")
    assert "models/resnet" in again and "untrained" in again
    said("export", "resnet")
    onnx.checker.check_model("models/resnet/model.onnx", full_check=True)
    trace = tracediff.open_trace("traces/resnet.h5")
    assert len(trace) == 69 and trace["layer4_1/relu"].shape == (1, 512, 7, 7)
    assert all(0.1 < value.std() < 10 for value in trace.values())


def test_every_kind_of_value_survives_the_folder():
    tensor = helper.make_tensor_type_proto(TensorProto.FLOAT, [1, 2])
    sequence = helper.make_sequence_type_proto(tensor)
    feeds = {
        "half": A.astype(ml_dtypes.bfloat16),
        "nibbles": np.array([-8, 7, 1], ml_dtypes.int4),
        "text": np.array(["é", ""], object),
        "scalar": np.array(True),
    }
    model = make_model([node("Identity", ["half"], ["y"])], feeds)
    others = {
        "list": (sequence, [A, B]),
        "empty list": (sequence, []),
        "some": (helper.make_optional_type_proto(sequence), [B]),
        "none": (helper.make_optional_type_proto(tensor), None),
    }
    for name, (declared, value) in others.items():
        model.graph.input.append(helper.make_value_info(name, declared))
        feeds[name] = value
    tracediff.record(model, inputs=feeds, path="first.h5")
    said("export", "first.h5", "-o", "out")
    assert repr(tracediff.record("out", path="second.h5").inputs) == repr(feeds)
    stored = onnx.SequenceProto.FromString(Path("out/test_data_set_0/input_4.pb").read_bytes())
    assert repr(numpy_helper.to_list(stored)) == repr([A, B])


def test_a_users_files_are_replaced_only_by_force():
    tracediff.record(subtraction(), path="t.h5")
    save_tensor("out/test_data_set_0/input_2.pb", A)
    Path("out/model.onnx").write_text("mine")
    Path("out/notes.txt").write_text("mine")
    before = files_in("out")
    assert "--force" in said("export", "t.h5", "-o", "out", status=2)
    assert files_in("out") == before
    said("export", "t.h5", "-o", "out", "--force")
    assert Path("out/notes.txt").read_text() == "mine"
    assert list(tracediff.record("out", path="again.h5").inputs) == ["a", "b"]


def test_a_full_disk_leaves_nothing_half_written():
    resource = pytest.importorskip("resource")

    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    model = make_model(
        [node("Gather", ["w", "i"], ["y"])], {"i": np.int64([0])}, None, {"w": normal(9000)}
    )
    tracediff.record(model, path="t.h5")
    arguments = ("export", "t.h5", "--force", "-o")
    assert "cannot write" in said(*arguments, "new/out", status=2, preexec_fn=limit_file_size)
    assert not Path("new").exists()
    save_tensor("old/test_data_set_0/input_0.pb", A)
    before = files_in("old")
    said(*arguments, "old", status=2, preexec_fn=limit_file_size)
    assert files_in("old") == before


def test_a_name_inside_a_trace_cannot_steer_the_export():
    model, feeds = small_cnn()
    record_trace(Model.from_proto(model, "../out"), feeds, Path("t.h5"))
    assert "no folder name" in said("export", "t.h5", status=2)


def test_record_writes_a_folder_of_plain_npy_files():
    nodes = [
        node("Transpose", ["x"], ["../a.b"]),
        node("Cast", ["x"], ["text"], to=TensorProto.STRING),
        node("Cast", ["x"], ["half"], to=TensorProto.BFLOAT16),
        node("SplitToSequence", ["x"], ["rows"]),
        node("ReduceSum", ["x"], ["sum"], keepdims=0),
    ]
    save_model("m.onnx", make_model(nodes, {"x": normal(2, 3)}))
    arguments = ("record", "-m", "m.onnx", "-o", "out", "--fill")
    said(*arguments, "x=1,2,3")
    files = {path.name: np.load(path, allow_pickle=False) for path in Path("out").iterdir()}
    stems = {"x", "..%2Fa.b", "text", "half", "rows.0", "rows.1", "sum"}
    assert files.keys() == {f"{stem}.npy" for stem in stems}
    assert files["..%2Fa.b.npy"].tolist() == [[1, 1], [2, 2], [3, 3]]
    assert files["text.npy"].astype(float).tolist() == [[1, 2, 3]] * 2
    assert files["half.npy"].view(ml_dtypes.bfloat16).tolist() == [[1, 2, 3]] * 2
    assert files["sum.npy"].tolist() == 12
    assert "5 match" in said("compare", "m.onnx", "out", "--fill", "x=1,2,3")

    before = files_in("out")
    assert "--force" in said(*arguments, "x=ones", status=2)
    assert files_in("out") == before
    said(*arguments, "x=ones", "--force")
    assert np.load("out/sum.npy") == 6

"""Format 1 still opens; format 2 notices damage, holds several runs and stores bytes once."""

import os
import time
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto

import tracediff
from tests.support.backend import write_dump
from tests.support.cli import tracediff_command
from tests.support.models import make_model, node, normal, small_cnn

# Release 0.1.0 recorded `every_kind_of_value()` in this file.
FORMAT_1 = Path(__file__).with_name("format1.h5")


def every_kind_of_value():
    feeds = {"x": np.float32([[1, -2], [3, 4]]), "words": np.array(["a\0b", "✓"], object)}
    nodes = [
        node("MatMul", ["x", "w"], ["product"]),
        node("Cast", ["product"], ["half"], to=TensorProto.BFLOAT16),
        node("SplitToSequence", ["product"], ["rows"]),
        node("Identity", ["words"], ["same"]),
        node("Relu", ["product"], ["y"]),
    ]
    return make_model(nodes, feeds, weights={"w": np.float32([[2, 0], [1, 1]])}), feeds


def test_a_trace_of_the_first_release_opens_whole():
    _, feeds = every_kind_of_value()
    product = np.float32([[0, -2], [10, 4]])
    with tracediff.open_trace(FORMAT_1) as trace:
        assert list(trace) == ["product", "half", "rows", "same", "y"] and trace.run_count == 1
        assert trace.inputs.keys() == feeds.keys() and np.array_equal(trace["x"], feeds["x"])
        assert np.array_equal(trace["product"], product)
        assert trace["half"].dtype == ml_dtypes.bfloat16 and np.array_equal(trace["half"], product)
        assert np.array_equal(np.concatenate(trace["rows"]), product)
        assert trace["same"].tolist() == feeds["words"].tolist()
        assert onnx.load_from_string(bytes(trace.model_bytes)).graph.initializer[0].name == "w"
        right = {"product": product, "y": np.maximum(product, 0)}
        assert tracediff.compare(trace, right, replay_all=True).passed
        report = tracediff.compare(trace, right | {"y": product})
        assert [cause.name for cause in report.causes] == ["y"]


@pytest.mark.parametrize(("old", "new"), [(b'["y"],{', b'["{"],{'), (b"float32", b"float22")])
def test_an_index_of_format_1_that_contradicts_itself_is_refused(old, new):
    Path("t.h5").write_bytes(FORMAT_1.read_bytes().replace(old, new))
    with pytest.raises(tracediff.TracediffError, match="damaged"):
        tracediff.open_trace("t.h5")


def spoil(path, data, keep_time):
    """The disk's own faults, and a power cut, leave a file's time as it was."""
    before = os.stat(path)
    Path("spoilt").write_bytes(data)
    os.replace("spoilt", path)
    if keep_time:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("keep_time", [False, True])
@pytest.mark.parametrize("outputs_only", [False, True])
def test_no_flipped_bit_or_lost_block_changes_a_verdict(keep_time, outputs_only):
    model, feeds = small_cnn()
    right = {name: value.copy() for name, value in tracediff.record(model, feeds).items()}
    wrong = right | {"softmax_out": np.zeros_like(right["softmax_out"])}
    tracediff.record(model, feeds, "t.h5", outputs_only=outputs_only).close()
    whole, refused = Path("t.h5").read_bytes(), 0
    last = whole.index(right["softmax_out"].tobytes())
    for turn, at in enumerate([last, last + 3, *range(0, len(whole), len(whole) // 60)]):
        data = bytearray(whole)
        if turn % 2:
            data[at] ^= 0x40
        else:
            data[at : at + 512] = bytes(len(data[at : at + 512]))
        spoil("t.h5", data, keep_time)
        for tensors, status in ((right, 0), (wrong, 1)):
            try:
                assert tracediff.compare("t.h5", tensors).exit_status == status
            except tracediff.TracediffError as error:
                assert "damaged" in str(error)
                refused += 1
    assert refused >= 4


@pytest.mark.parametrize("keep_time", [False, True])
def test_a_damaged_weight_is_never_used(keep_time):
    feeds, weights = {"x": normal(2, 128)}, {"w": normal(128, 128, seed=1)}
    model = make_model([node("MatMul", ["x", "w"], ["y"])], feeds, weights=weights)
    with tracediff.record(model, feeds, "t.h5") as trace:
        dump = write_dump(Path("dump"), trace)
    data = bytearray(Path("t.h5").read_bytes())
    data[data.index(model.graph.initializer[0].raw_data) + 3] ^= 0x80
    spoil("t.h5", data, keep_time)
    for command in (["export", "t.h5"], ["compare", "t.h5", dump, *["--replay-all"] * keep_time]):
        result = tracediff_command(*command)
        assert result.returncode == 2 and "checksum of the model" in result.stderr


@pytest.mark.parametrize("kept", [0, 0.5, 0.9999])
def test_a_trace_that_is_cut_off_is_refused(kept):
    tracediff.record(*small_cnn(), "t.h5").close()
    os.truncate("t.h5", int(os.path.getsize("t.h5") * kept))
    with pytest.raises(tracediff.TracediffError, match="damaged"):
        tracediff.open_trace("t.h5")


def test_a_later_format_asks_for_an_upgrade():
    with h5py.File("t.h5", "w") as file:
        file.attrs["tracediff_format"] = 3
    with pytest.raises(tracediff.TracediffError, match=r"format 3.*Upgrade"):
        tracediff.open_trace("t.h5")


def test_a_file_system_without_locks(monkeypatch):
    real = h5py.File

    def without_locks(path, mode, locking=None):
        if locking is not False:
            raise OSError(37, "unable to lock file")
        return real(path, mode, locking=locking)

    monkeypatch.setattr(h5py, "File", without_locks)
    with tracediff.open_trace(FORMAT_1) as trace:
        assert trace["y"].max() == 10


def test_runs_are_traces_and_share_what_is_equal():
    feeds = {"past": normal(256, 256)}
    nodes = [node("Transpose", ["w"], ["t"]), node("Add", ["past", "t"], ["present"])]
    weight = normal(256, 256, seed=1)
    trace = tracediff.record(
        make_model(nodes, feeds, weights={"w": weight}), feeds, "t.h5", steps=5
    )
    expected = feeds["past"]
    for run in map(trace.run, range(trace.run_count)):
        assert np.array_equal(run.inputs["past"], expected) and run.model is trace.model
        expected = expected + weight.T
        assert tracediff.compare(run, {"present": expected}, replay_all=True).passed
        assert not tracediff.compare(run, {"present": expected + weight}).passed
    # The weight, its transpose, the first past and five presents.
    assert trace.run_count == 5 and os.path.getsize("t.h5") < 8.5 * weight.nbytes
    with h5py.File("t.h5") as file:
        assert np.array_equal(file["runs/4/tensors/2"], expected)


def test_a_reshaped_tensor_is_stored_once_and_h5py_reads_it():
    feeds = {"x": normal(64, 32, 32)}
    nodes = [node("Flatten", ["x"], ["a"]), node("Identity", ["a"], ["b"])]
    tracediff.record(make_model(nodes, feeds), feeds, "t.h5")
    assert os.path.getsize("t.h5") < 1.2 * feeds["x"].nbytes
    os.rename("t.h5", "moved.h5")
    with h5py.File("moved.h5") as file, tracediff.open_trace("moved.h5") as trace:
        for value in (file["tensors/1"][()], file["tensors/2"][()], trace["a"], trace["b"]):
            assert np.array_equal(value, feeds["x"].reshape(64, -1))


def test_a_golden_trace_is_the_same_each_time_and_holds_an_output_that_is_a_weight():
    feeds, weight = {"x": normal(4)}, normal(4, seed=1)
    model = make_model([node("Relu", ["x"], ["y"])], feeds, ["y", "w"], {"w": weight})
    first = tracediff.record(model, feeds, "a.h5", outputs_only=True)
    time.sleep(1)  # HDF5 keeps times in whole seconds.
    second = tracediff.record(model, feeds, "b.h5", outputs_only=True)
    assert first.path.read_bytes() == second.path.read_bytes()
    assert list(first) == ["y"] and np.array_equal(first["w"], weight)


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux's list of maps")
def test_a_closed_trace_is_no_longer_mapped(tmp_path):
    """Windows neither replaces nor deletes a mapped file."""
    with tracediff.record(*small_cnn(), "t.h5") as trace:
        kept = trace["conv1_out"]
        assert trace.model.weights["w2"].any()
    assert kept.any()
    del kept
    assert str(tmp_path / "t.h5") not in Path("/proc/self/maps").read_text()
    with pytest.raises(tracediff.TracediffError, match="closed"):
        trace["conv1_out"]

import io
import os
import pickle
import random
import zipfile

import h5py
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.dumps import writers
from tests.dumps.cases import CONV2, TANH, result
from tests.dumps.writers import npy, put, quoted
from tests.support.backend import write_dump
from tests.support.cli import tracediff_command
from tracediff.core.errors import TracediffError

WRITERS = [
    *(writers.own, writers.raw, writers.mnn, writers.onnxruntime_debug, writers.ndarray_npy),
    *(writers.tract_cli, writers.safetensors, writers.hdf5, writers.polygraphy, writers.npz_each),
]


def victims(dump):
    return [dump] if dump.is_file() else sorted(set(dump.iterdir()) - set(dump.glob("input*")))


def outcome(case, dump):
    try:
        return case.compare(dump)
    except TracediffError as error:
        assert dump.name in str(error)
        return None


@pytest.mark.parametrize("write", WRITERS)
def test_a_cut_off_file_is_named_and_neither_passes_nor_blames(cnn, tmp_path, write):
    dump = write(tmp_path / "dump", cnn.right, cnn)
    generator = random.Random(0)
    for _ in range(12):
        file = generator.choice([file for file in victims(dump) if file.stat().st_size > 50])
        whole = file.read_bytes()
        length = generator.choice([0, len(whole) // 2, generator.randrange(len(whole) - 20)])
        file.write_bytes(whole[:length])
        if (report := outcome(cnn, dump)) is not None:
            assert report.exit_status == 2, (file, length)
            reasons = [tensor.reason or "" for tensor in report.tensors] + report.problems
            assert any(file.name in reason for reason in reasons)
        file.write_bytes(whole)


@pytest.mark.parametrize("write", WRITERS)
def test_scrambled_bytes_never_crash_or_pass_a_faulty_backend(cnn, tmp_path, write):
    dump = write(tmp_path / "dump", cnn.with_fault_in("logits"), cnn)
    generator = random.Random(1)
    for _ in range(15):
        file = generator.choice(victims(dump))
        whole = file.read_bytes()
        damaged = bytearray(whole)
        for _ in range(generator.choice([1, 4])):
            # Headers and tables are at the ends.
            reach = min(len(whole), generator.choice([128, len(whole)]))
            damaged[generator.randrange(-reach, reach)] = generator.randrange(256)
        file.write_bytes(damaged)
        assert not outcome(cnn, dump)
        file.write_bytes(whole)


def test_the_walk_goes_on_past_a_damaged_file(cnn, tmp_path):
    dump = write_dump(tmp_path / "dump", cnn.right)
    put(dump / quoted(".npy")(CONV2), npy(cnn.right[CONV2])[:-9])
    run = tracediff_command("compare", cnn.trace.path, dump)
    assert run.returncode == 2 and "cut off" in " ".join((run.stdout + run.stderr).split())
    write_dump(dump, {"best": cnn.right["best"] + 1})
    assert result(cnn.assert_blames("best", dump), CONV2).verdict == "unchecked"


def test_text_that_is_cut_inside_its_last_number(cnn, tmp_path):
    dump = writers.mnn(tmp_path / "dump", cnn.right, cnn)
    file = dump / "_head_MatMul_0"
    file.write_text(file.read_text()[:-6])
    assert "cut off" in result(cnn.compare(dump), "logits").reason


def refusal(cnn, dump):
    report = cnn.compare(dump)
    assert report.exit_status == 2
    return result(report, "logits").reason


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_nothing_is_unpickled(cnn, tmp_path):
    dump = write_dump(tmp_path / "dump", {"logits": np.array([MakesAFolder()])})
    assert "pickled" in refusal(cnn, dump)
    put(dump / "logits.npy", pickle.dumps(MakesAFolder()))
    assert ".npy" in refusal(cnn, dump)
    assert not (tmp_path / "unpickled").exists()


def test_links_do_not_leave_the_dump(cnn, tmp_path):
    outside = write_dump(tmp_path / "outside", cnn.right)
    dump = write_dump(tmp_path / "dump", {TANH: cnn.right[TANH], "copy": cnn.right["best"]})
    (dump / "logits.npy").symlink_to(outside / "logits.npy")
    (dump / "best.npy").symlink_to("copy.npy")
    (dump / "loop").symlink_to(dump)
    assert "link" in refusal(cnn, dump)
    assert result(cnn.compare(dump), "best").verdict == "match"


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_not_waited_for(cnn, tmp_path):
    os.mkfifo(write_dump(tmp_path / "dump", {}) / "logits.npy")
    assert "no regular file" in refusal(cnn, tmp_path / "dump")


def test_external_data_does_not_leave_the_dump(cnn, tmp_path):
    proto = numpy_helper.from_array(cnn.right["logits"], "logits")
    put(tmp_path / "outside.bin", proto.raw_data)
    onnx.external_data_helper.set_external_data(proto, "../outside.bin")
    proto.ClearField("raw_data")
    assert "outside" in refusal(cnn, put(tmp_path / "d/y.pb", proto.SerializeToString()).parent)


@pytest.mark.parametrize("way", ["link", "storage", "virtual"])
def test_hdf5_does_not_reach_other_files(cnn, tmp_path, way):
    logits = cnn.right["logits"]
    with h5py.File("outside.h5", "w") as file:
        file["logits"] = logits
    put(tmp_path / "outside.bin", logits.tobytes())
    with h5py.File("dump.h5", "w") as file:
        if way == "link":
            file["logits"] = h5py.ExternalLink("outside.h5", "logits")
        elif way == "storage":
            file.create_dataset("logits", logits.shape, "f4", external="outside.bin")
        else:
            layout = h5py.VirtualLayout(logits.shape, "f4")
            layout[:] = h5py.VirtualSource("outside.h5", "logits", logits.shape)
            file.create_virtual_dataset("logits", layout)
    assert ("link" if way == "link" else "other files") in refusal(cnn, tmp_path / "dump.h5")


def test_absurd_sizes_are_refused(cnn, tmp_path):
    header = io.BytesIO()
    claim = {"descr": "<f4", "fortran_order": False, "shape": (2**40, 2**20)}
    np.lib.format.write_array_header_1_0(header, claim)
    assert "promises" in refusal(cnn, put(tmp_path / "npy/logits.npy", header.getvalue()).parent)

    proto = onnx.TensorProto(name="logits", dims=[2**40], data_type=1, raw_data=b"1234")
    assert "claims" in refusal(cnn, put(tmp_path / "pb/y.pb", proto.SerializeToString()).parent)

    with h5py.File("dump.h5", "w") as file:
        file.create_dataset("logits", (2**40,), "f4", chunks=(16,))[0] = 1
    assert "claims" in refusal(cnn, tmp_path / "dump.h5")

    with zipfile.ZipFile("dump.npz", "w") as archive:
        archive.writestr("logits.npy", header.getvalue())
        archive.getinfo("logits.npy").file_size = 2**50
    assert "claims" in refusal(cnn, tmp_path / "dump.npz")

    with pytest.raises(TracediffError, match="header"):
        cnn.compare(put(tmp_path / "dump.safetensors", (2**60).to_bytes(8, "little") + b"{}"))

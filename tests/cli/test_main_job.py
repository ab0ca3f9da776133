"""Record, then compare, as the README shows it."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest

import tracediff
from tests.support.backend import run_backend, write_dump
from tests.support.cli import tracediff_command as run
from tests.support.models import make_model, node, normal, small_cnn

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")


@pytest.fixture
def cnn():
    model, feeds = small_cnn()
    onnx.save(model, "cnn.onnx")
    tracediff.record("cnn.onnx", feeds, "traces/cnn.h5")
    return model, feeds


def refused(*arguments, **options):
    result = run(*arguments, **options)
    assert result.returncode == 2, result.stdout
    assert result.stderr.count("error:") == 1
    return result.stderr


def test_the_public_api_and_the_commands():
    assert [name for name in tracediff.__all__ if getattr(tracediff, name)] == [
        "ProbeReport", "Report", "TensorResult", "Trace", "TracediffError", "Verdict",
        "__version__", "assert_matches", "compare", "open_trace", "probe", "record",
        "register_operator",
    ]  # fmt: skip
    assert tracediff.__version__ in run("--version").stdout
    help_text = run("--help").stdout
    for command in "record", "compare", "show", "export", "repro", "bisect", "probe", "bench":
        assert command in help_text


def test_bare_compare_reads_the_newest_trace_and_its_outputs_folder(tmp_path):
    assert "untrained" in run("record", "-m", "resnet").stdout
    trace = tracediff.open_trace("traces/resnet.h5")
    names = [name for name in trace if trace.producers[name].op == "Conv"]
    model = onnx.load_from_string(bytes(trace.model_bytes))
    faults = dict.fromkeys([names[2], names[9]], lambda value, *_: value * np.float32(1.01))
    write_dump(tmp_path / "outputs/resnet", run_backend(model, trace.inputs, faults))

    result = run("compare", "--on-failure", "continue", "--json", "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (result.returncode, report["passed"]) == (1, False)
    assert [t["name"] for t in report["tensors"] if t["verdict"] == "cause"] == [*faults]
    assert [t["name"] for t in report["tensors"]] == list(trace)

    result = run("compare")
    assert result.returncode == 1
    assert names[2] in result.stdout
    assert names[9] not in result.stdout


def test_one_argument_is_expected_or_actual_by_what_it_is(cnn, tmp_path):
    write_dump(tmp_path / "outputs/cnn", run_backend(*cnn))
    write_dump(tmp_path / "inputs", cnn[1])
    for arguments in (
        ["traces/cnn.h5"],
        ["outputs/cnn"],
        ["-m", "cnn.onnx"],
        ["cnn.onnx", "--inputs", "inputs"],
        ["traces/cnn.h5", "outputs/cnn"],
    ):
        assert run("compare", *arguments).returncode == 0, arguments


def test_missing_and_corrupt_files_give_one_message(cnn, tmp_path):
    assert "nowhere.onnx" in refused("record", "-m", "nowhere.onnx")
    (tmp_path / "cut.onnx").write_bytes((tmp_path / "cnn.onnx").read_bytes()[:2000])
    assert "cut.onnx" in refused("record", "-m", "cut.onnx")
    (tmp_path / "image.npy").write_bytes(b"\x93NUMPY")
    assert "image.npy" in refused("record", "-m", "cnn.onnx", "--inputs", "image.npy")
    assert "nowhere.h5" in refused("compare", "nowhere.h5")
    (tmp_path / "cut.h5").write_bytes((tmp_path / "traces/cnn.h5").read_bytes()[:9000])
    assert "cut.h5" in refused("compare", "cut.h5")
    (tmp_path / "empty").mkdir()
    assert "empty" in refused("compare", "empty")
    assert "sometimes" in refused("compare", "-f", "sometimes")


def test_a_run_that_cannot_compare_leaves_no_earlier_pass_in_its_report(cnn, tmp_path):
    write_dump(tmp_path / "outputs/cnn", run_backend(*cnn))
    assert run("compare", "--json", "r.json").returncode == 0
    refused("compare", "nowhere", "--json", "r.json")
    assert json.loads((tmp_path / "r.json").read_text())["passed"] is False


def test_record_and_reports_do_not_overwrite_other_files(cnn, tmp_path):
    (tmp_path / "weights.h5").write_text("mine")
    assert "--force" in refused("record", "-m", "cnn.onnx", "-o", "weights.h5")
    refused("compare", "--json", "weights.h5")
    assert (tmp_path / "weights.h5").read_text() == "mine"


@posix_only
@pytest.mark.parametrize("room", [0, 3000, 500_000, 60_000_000])
def test_a_full_disk_is_one_message_and_keeps_the_earlier_trace(cnn, tmp_path, room):
    import resource

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    before = (tmp_path / "traces/cnn.h5").read_bytes()
    assert "cannot write" in refused(
        "record", "-m", "resnet", "-o", "traces/cnn.h5", preexec_fn=limit
    )
    assert [path.read_bytes() for path in (tmp_path / "traces").iterdir()] == [before]


@posix_only
@pytest.mark.parametrize("stop", ["SIGINT", "SIGKILL"])
def test_an_interrupted_record_keeps_the_earlier_trace(cnn, tmp_path, stop):
    slow = make_model(
        [node("Wait", ["x"], ["y"], domain="test")], {"x": normal(3)}, domains=["test"]
    )
    onnx.save(slow, "slow.onnx")
    (tmp_path / "ops.py").write_text(
        "import pathlib, time, tracediff\n"
        "def wait(x):\n"
        "    pathlib.Path('running').touch()\n"
        "    time.sleep(120)\n"
        "tracediff.register_operator('Wait', wait, domain='test')\n"
    )
    before = (tmp_path / "traces/cnn.h5").read_bytes()
    arguments = "record", "-m", "slow.onnx", "--ops", "ops.py", "-o", "traces/cnn.h5"
    with subprocess.Popen(
        [sys.executable, "-m", "tracediff", *arguments],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not (tmp_path / "running").exists():
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(getattr(signal, stop))
        assert b"Traceback" not in process.stderr.read()
    assert process.returncode != 0
    assert (tmp_path / "traces/cnn.h5").read_bytes() == before
    assert run("record", "-m", "cnn.onnx").returncode == 0
    assert [path.name for path in (tmp_path / "traces").iterdir()] == ["cnn.h5"]


def test_a_model_is_not_judged_by_the_trace_of_another_with_its_name(cnn, tmp_path):
    model, feeds = cnn
    write_dump(tmp_path / "outputs/cnn", run_backend(model, feeds))
    model.graph.node[1].op_type = "Tanh"
    onnx.save(model, "cnn.onnx")
    assert "Record it again" in refused("compare", "-m", "cnn.onnx")
    assert run("compare", "traces/cnn.h5").returncode == 0


def test_help_loads_no_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "tracediff", "--help"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "record" in result.stdout and "numpy" not in result.stderr


def test_record_takes_its_model_with_or_without_the_flag():
    onnx.save(small_cnn()[0], "cnn.onnx")
    assert "in traces/cnn.h5" in run("record", "cnn.onnx").stdout
    both, neither = (run("record", *w) for w in (["cnn.onnx", "-m", "resnet"], []))
    assert both.returncode == 2 and "two models" in both.stderr
    assert neither.returncode == 2 and "no model is named" in neither.stderr


def test_the_command_shares_large_products_out_and_gets_the_same_tensors():
    feeds = {"x": normal(2, 8, 64, 600), "tall": normal(700, 300, seed=1)}
    weights = {"kernel": normal(32, 8, 3, 3, seed=2), "w": normal(600, 333, seed=3)}
    nodes = [
        node("Conv", ["x", "kernel"], ["maps"], pads=[1, 1, 1, 1]),
        node("MatMul", ["maps", "w"], ["rows"]),
        node("MatMul", ["x", "w"], ["columns"]),
        node("Gemm", ["tall", "tall"], ["square"], transB=1),
        node("Transpose", ["x"], ["turned"], perm=[0, 1, 3, 2]),
        node("MatMul", ["x", "turned"], ["batched"]),
    ]
    model = make_model(nodes, feeds, ["rows", "columns", "square", "batched"], weights)
    onnx.save(model, "m.onnx")
    np.savez("inputs.npz", **feeds)
    unset = {key: value for key, value in os.environ.items() if "NUM_THREADS" not in key}
    assert run("record", "m.onnx", "--inputs", "inputs.npz", env=unset).returncode == 0
    shared = tracediff.open_trace("traces/m.h5")
    for name, right in tracediff.record(model, feeds).items():
        np.testing.assert_allclose(shared[name], right, atol=1e-5 * np.abs(right).max())


@posix_only
def test_a_backend_keeps_its_own_blas_threads():
    onnx.save(small_cnn()[0], "cnn.onnx")
    unset = {key: value for key, value in os.environ.items() if "NUM_THREADS" not in key}
    run("compare", "cnn.onnx", "--exec", "env > seen.txt", env=unset)
    with open("seen.txt") as seen:
        names = [line.partition("=")[0] for line in seen]
    assert "TRACEDIFF_MODEL" in names and "OPENBLAS_NUM_THREADS" not in names


def test_a_large_model_that_is_copied_early_is_whole_or_leaves_nothing(tmp_path):
    feeds, weights = {"x": normal(2, 2100)}, {"w": normal(2100, 2100, seed=1)}
    onnx.save(make_model([node("MatMul", ["x", "w"], ["y"])], feeds, weights=weights), "m.onnx")
    data, trace = (tmp_path / "m.onnx").read_bytes(), tmp_path / "traces/m.h5"
    assert run("record", "m.onnx").returncode == 0
    with tracediff.open_trace(trace) as opened:
        assert bytes(opened.model_bytes) == data
        np.testing.assert_allclose(opened["y"], opened["x"] @ weights["w"], atol=1e-2)
    assert run("compare", "-m", "m.onnx", "--runtime", "onnxruntime").returncode == 0
    whole = trace.read_bytes()
    assert "no inputs at absent" in run("record", "m.onnx", "--inputs", "absent").stderr
    (tmp_path / "m.onnx").write_bytes(data[:-1000])
    assert "not a valid ONNX model" in run("record", "m.onnx").stderr
    assert list(trace.parent.iterdir()) == [trace] and trace.read_bytes() == whole
    (tmp_path / "m.onnx").write_bytes(data)
    (tmp_path / "mine.h5").write_text("my notes")
    assert run("record", "m.onnx", "-o", "mine.h5").returncode == 2
    assert (tmp_path / "mine.h5").read_text() == "my notes"

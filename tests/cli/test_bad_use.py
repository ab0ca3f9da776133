"""Closed pipes, full disks, empty arguments and flags that conflict."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import tracediff
from tests.support.backend import write_dump
from tests.support.cli import tracediff_command as run
from tests.support.models import small_cnn

resource = pytest.importorskip("resource", reason="needs POSIX pipes and limits")


@pytest.fixture(autouse=True)
def trace():
    """With a right dump in the default place, so that a careless run would pass."""
    model, feeds = small_cnn()
    onnx.save(model, "cnn.onnx")
    trace = tracediff.record("cnn.onnx", feeds, "traces/cnn.h5")
    write_dump(Path("outputs/cnn"), trace)
    return trace


def small_disk():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))


def printing_to(stdout, unbuffered):
    result = subprocess.run(
        [sys.executable, "-m", "tracediff", "compare"],
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10)),
    )
    return result.returncode, result.stderr


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_output_that_cannot_be_written_neither_passes_nor_blames(unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        assert printing_to(pipe, unbuffered) == (2, "")
    with open("log", "w") as file:
        status, error = printing_to(file, unbuffered)
    assert status == 2 and error.startswith("error:") and error.count("\n") == 1


def test_a_closed_stdout_leaves_the_status():
    assert run("compare", preexec_fn=lambda: os.close(1)).returncode == 0


def test_an_ascii_terminal_gets_plain_signs_and_whole_names():
    os.rename("outputs/cnn", "sortie_é")
    output = run("compare", "sortie_é", env=os.environ | {"PYTHONIOENCODING": "ascii"}).stdout
    assert "+ passed" in output and r"sortie_\xe9" in output and "?" not in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compare", "--exec", ""], "after --exec is empty"),
        (["compare", "--runtime="], "--runtime is empty"),
        (["compare", "cnn", ""], "after cnn is empty"),
        (["compare", "-q", "-v"], "Give one"),
        (["compare", "--runtime", "tract", "--layout", "nhwc"], "describe a dump"),
        (["compare", "--json", "r", "--html", "./r"], "named twice"),
        (["compare", "--json", "-"], "a report cannot go to"),
        (["compare", "--exec", "true"], "nothing to $TRACEDIFF_DUMP. Have it dump there"),
        (["compare", "--exec", "touch $TRACEDIFF_DUMP/other.npy"], "error: nothing in"),
        (["record", "-m", "cnn.onnx", "--inputs", "nowhere"], "no inputs at nowhere"),
        (["record", "-m", "cnn.onnx", "-o", "cnn.onnx/t.h5"], "folder belongs. Choose another"),
        (["export", "other.onnx"], "tracediff record -m other.onnx"),
    ],
)
def test_refusals(arguments, message):
    result = run(*arguments)
    assert result.returncode == 2 and message in result.stderr


def test_a_report_never_replaces_what_the_command_reads():
    Path("names.json").write_text(names := '{"conv1_out": "conv1_out.npy"}')
    assert run("compare", "--names", "names.json", "--json", "names.json").returncode == 2
    assert Path("names.json").read_text() == names


def test_the_verdict_is_printed_even_if_its_file_cannot_be_written():
    result = run("compare", "--html", "r.html", preexec_fn=small_disk)
    assert result.returncode == 2 and "10 match" in result.stdout and "r.html" in result.stderr


def test_a_run_that_the_system_stops_replaces_an_earlier_pass():
    assert run("compare", "--json", "r.json").returncode == 0
    assert run("compare", "x" * 300, "outputs/cnn", "--json", "r.json").returncode == 2
    assert '"passed": false' in Path("r.json").read_text()


def test_saving_a_tensor_on_a_full_disk_leaves_no_stump():
    result = run("show", "cnn", "conv1_out", "--save", "t.npy", preexec_fn=small_disk)
    assert result.returncode == 2 and not Path("t.npy").exists()


def test_a_full_temporary_folder_names_tmpdir():
    assert "TMPDIR" in run("compare", "cnn.onnx", "outputs/cnn", preexec_fn=small_disk).stderr


def test_a_model_stands_for_its_trace():
    assert "traces/cnn.h5" in run("show", "cnn.onnx").stdout
    assert "Exported traces/cnn.h5" in run("export", "cnn.onnx").stdout


def test_a_trace_against_itself_says_so():
    result = run("compare", "-m", "cnn", "traces/cnn.h5")
    assert result.returncode == 2 and "same file" in result.stderr


@pytest.mark.parametrize("name", [b"Softmax", b"conv1_out", b"kernel_shape", b"image"])
def test_a_name_that_is_not_utf8_is_refused(name):
    Path("bad.onnx").write_bytes(Path("cnn.onnx").read_bytes().replace(name, b"\xff" + name[1:]))
    with pytest.raises(tracediff.TracediffError, match="not UTF-8"):
        tracediff.record("bad.onnx")


def test_python_arguments(trace):
    assert tracediff.assert_matches(trace, dict(trace), "continue").passed
    with pytest.raises(tracediff.TracediffError, match="a dict is not a model"):
        tracediff.compare(dict(trace), trace)
    with pytest.raises(tracediff.TracediffError, match="ACTUAL is empty"):
        tracediff.compare(trace, "")

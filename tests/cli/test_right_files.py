"""The trace is that of the model meant, and a report on disk is this run's."""

import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import tracediff
from tests.models.folders import save_model
from tests.support.backend import write_dump
from tests.support.cli import tracediff_command as run
from tests.support.models import make_model, node, normal

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
REPORTS = ("--json", "r.json", "--junit=r.xml", "--html", "r.html")


def save(path, op):
    save_model(path, make_model([node(op, ["x"], ["y"])], {"x": normal(8)}))


def recorded(path, op):
    """With a right dump in the default place."""
    save(path, op)
    name = Path(path).stem
    with tracediff.record(path, path=f"traces/{name}.h5") as trace:
        write_dump(Path("outputs", name), trace)


def test_the_dump_s_name_chooses_the_trace_before_age_does():
    recorded("one.onnx", "Sin")
    recorded("two.onnx", "Cos")
    result = run("compare", "outputs/one")
    assert result.returncode == 0 and "traces/one.h5" in result.stdout


def test_two_models_of_one_name_have_a_trace_each():
    recorded("a/model.onnx", "Sin")
    save("b/model.onnx", "Cos")
    for _ in range(2):
        assert "traces/model@b.h5" in run("record", "-m", "b/model.onnx").stdout
    assert run("compare", "-m", "a/model.onnx").returncode == 0
    assert run("compare", "-m", "b/model.onnx").returncode == 1


@pytest.mark.parametrize("file", ["models/dino/model.onnx", "models/dino/onnx/model.onnx"])
def test_a_model_s_file_finds_the_trace_of_its_folder(file):
    save(file, "Sin")
    assert "traces/dino.h5" in run("record", "-m", "dino").stdout
    for spec in (file, "models/dino"):
        assert "Sin" in run("show", spec).stdout
    recorded("other/model.onnx", "Cos")
    assert "Sin" in run("show", file).stdout


def test_a_model_that_changed_after_the_recording():
    recorded("net.onnx", "Sin")
    save("net.onnx", "Sin")
    assert run("compare").returncode == 0
    save("net.onnx", "Cos")
    for arguments in (["compare"], ["export", "net"]):
        result = run(*arguments)
        assert result.returncode == 2 and "net.onnx has changed" in result.stderr
    report = tracediff.compare("traces/net.h5", "outputs/net")
    assert report.passed and "has changed" in report.notes[0]


def outcomes():
    page = Path("r.html").read_text("utf-8")
    return [
        json.loads(Path("r.json").read_text())["passed"],
        ElementTree.parse("r.xml").getroot().get("errors") == "0",
        "passed · tracediff</title>" in page,
    ]


@posix
@pytest.mark.parametrize(
    "arguments",
    [["--mistyped"], ["--exec", ""], ["--ops", "kill.py"], ["--ops", "interrupt.py"]],
)
def test_no_ending_leaves_an_earlier_pass(arguments):
    recorded("net.onnx", "Sin")
    Path("kill.py").write_text("import os; os.kill(os.getpid(), 9)")
    Path("interrupt.py").write_text("raise KeyboardInterrupt")
    assert run("compare", *REPORTS).returncode == 0 and all(outcomes())
    assert run("compare", *REPORTS, *arguments).returncode != 0
    assert not any(outcomes())


def test_a_report_that_cannot_be_written_shows_in_the_others():
    recorded("net.onnx", "Sin")
    assert run("compare", "--json", "net.onnx/r.json", "--junit", "r.xml").returncode == 2
    assert "cannot write" in Path("r.xml").read_text()


def test_reports_carry_their_time_and_command():
    recorded("net.onnx", "Sin")
    run("compare", *REPORTS)
    fields, suite = json.loads(Path("r.json").read_text()), ElementTree.parse("r.xml").find("*")
    assert shlex.split(fields["command"]) == ["tracediff", "compare", *REPORTS]
    assert fields["seconds"] > 0 and float(suite.get("time")) > 0 and suite.get("timestamp")
    assert suite.find("properties/property").get("value") == fields["command"]
    page = Path("r.html").read_text("utf-8")
    assert fields["command"] in page and fields["started"][:10] in page


def test_a_report_never_replaces_a_manifest():
    recorded("net.onnx", "Sin")
    run("export")
    before = Path("models/net/inputs.json").read_text()
    assert run("compare", "--json", "models/net/inputs.json").returncode == 2
    assert Path("models/net/inputs.json").read_text() == before


@posix
def test_a_mapped_file_that_shrinks_gives_a_message():
    recorded("net.onnx", "Sin")
    np.save("big.npy", np.ones(1 << 16))
    Path("shrink.py").write_text(
        "import os, numpy\nmapped = numpy.load('big.npy', 'r')\n"
        "os.truncate('big.npy', 0)\nmapped.sum()"
    )
    result = run("compare", "--ops", "shrink.py")
    assert result.returncode == 2 and "cut short" in result.stderr


@posix
def test_ctrl_c_waits_for_an_import_to_end():
    recorded("net.onnx", "Sin")
    Path("extension.py").write_text("import os\nos.kill(os.getpid(), 2)\nopen('whole', 'w')")
    Path("ops.py").write_text(
        "import sys, time\nsys.path.append('.')\nimport extension\n"
        "import tracediff.cli.options as options\n"
        "options.ComparisonFlags.sides = lambda *_: time.sleep(60)\n"
        "import tracediff\ntracediff.register_operator('Mine')(lambda x: x)"
    )
    result = subprocess.run(
        [sys.executable, "-m", "tracediff", "compare", "--ops", "ops.py"],
        capture_output=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert (result.returncode, result.stderr) == (130, b"") and os.path.exists("whole")

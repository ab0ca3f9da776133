"""A command that writes only the graph's outputs is driven like a runtime."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import tracediff
from tests.support.backend import run_backend, write_dump
from tests.support.cli import tracediff_command
from tests.support.models import make_model, node, normal
from tracediff.backends.child import Child
from tracediff.backends.command import Command
from tracediff.backends.failure import BackendFailure
from tracediff.models.model import Model

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the commands need a POSIX shell")
RUNNER = shlex.join([sys.executable, str(Path(__file__).with_name("runner.py"))])


def record(middle="Exp", inputs=("x", "z"), prefix=""):
    feeds = {name: normal(2, 3, seed=seed) for seed, name in enumerate(inputs)}
    a, b = prefix + "a", prefix + "b"
    nodes = [node("Sub", inputs, [a], "first"), node(middle, [a], [b], "second")]
    model = make_model([*nodes, node("Neg", [b], ["y"], "third")], feeds)
    onnx.save(model, "fixed.onnx")
    return tracediff.record(model, feeds, "t.h5")


def compare(habits, *flags):
    command = f"{RUNNER} {habits}"
    tracediff_command("compare", "t.h5", *flags, "--exec", command, "-fcontinue", "--json=r.json")
    report = json.loads(Path("r.json").read_text())
    return report, [tensor["verdict"] for tensor in report["tensors"]]


@pytest.mark.parametrize("habits", ["", "raw", "feeds-every-file"])
def test_every_node_is_checked_with_no_dump_code(habits):
    record()
    assert compare(f"Exp {habits}")[1] == ["match", "cause", "inherited"]


def test_inputs_that_are_named_after_other_positions_are_not_mixed_up():
    record(inputs=("input_1", "input_2"))
    report, verdicts = compare("")
    assert report["passed"] and verdicts == ["match"] * 3


def test_a_command_that_always_writes_to_one_place_is_repeated():
    record()
    report, verdicts = compare("own-place", "place", "--repeat=2")
    assert report["passed"] and verdicts == ["match"] * 3
    assert any("in all 2 runs" in note for note in report["notes"])


def test_files_beside_the_model_count_and_colliding_names_are_replaced():
    record(prefix="layer.")
    assert compare("Exp dumps-beside-model")[1] == ["match", "cause", "inherited"]


def test_a_panic_names_its_node_and_the_nodes_behind_it_are_checked():
    record("Sin")
    report, verdicts = compare("Neg")
    (fault,) = report["backend_faults"]
    assert verdicts == ["match", "missing", "cause"] and fault["nodes"][0]["node"] == "second"
    assert (fault["kind"], fault["words"]) == ("crashed", "panicked at src/ops.rs:1:1: no Sin")


def test_a_command_with_a_fixed_model_is_judged_on_what_it_gave():
    record()
    report, verdicts = compare("fixed")
    assert report["passed"] and verdicts == ["missing", "missing", "match"]
    assert any("TRACEDIFF_MODEL" in note for note in report["notes"])


def test_a_dump_of_an_export_with_plain_names_pairs():
    trace = record(prefix="layer.")
    tracediff_command("export", "t.h5", "--plain-names", "-o", "plain")
    tensors = run_backend(onnx.load("plain/model.onnx"), trace.inputs)
    assert all(name.isalnum() for name in tensors)
    assert tracediff.compare(trace, write_dump(Path("dump"), tensors)).counts["match"] == 3


@pytest.mark.parametrize(
    "command", ["chmod -R a+r old", "cp -al old kept", "mv old/a.npy old/y.npy"]
)
def test_an_old_file_that_is_only_handled_is_not_written(command):
    write_dump(Path("old"), record())
    before = Path("old/b.npy").stat().st_mtime_ns
    result = tracediff_command("compare", "t.h5", "old", "--exec", command)
    assert result.returncode == 2 and "wrote nothing" in result.stderr
    assert Path("old/b.npy").stat().st_mtime_ns == before


def test_an_idle_command_hangs_and_a_working_one_does_not(monkeypatch):
    monkeypatch.setattr("tracediff.backends.hangs._FIRST_IDLE", 0.6)
    feeds = {"x": normal(2)}
    model = Model.from_proto(make_model([node("Neg", ["x"], ["y"])], feeds))
    with pytest.raises(BackendFailure, match="idle") as raised:
        Command("sleep 100").run(model, feeds)
    assert raised.value.kind == "hung"
    work = "import time\nend = time.time() + 2\nwhile time.time() < end: pass"
    slow = f"{shlex.join([sys.executable, '-c', work])}; {RUNNER}"
    assert (Command(slow).run(model, feeds)["y"] == -feeds["x"]).all()


def test_an_endless_loop_hangs(monkeypatch):
    monkeypatch.setattr("tracediff.backends.hangs._FIRST_BUSY", 0.3)
    feeds = {"x": normal(2)}
    model = Model.from_proto(make_model([node("Neg", ["x"], ["y"])], feeds))
    with pytest.raises(BackendFailure, match="no sign of progress"):
        Command("while :; do :; done").run(model, feeds)


@pytest.mark.skipif(os.name != "posix", reason="it sends a signal")
def test_ctrl_c_while_a_command_starts_does_not_leave_it_running():
    program = """
import os, signal, subprocess, time
from tracediff.backends.child import Child

class Interrupted(subprocess.Popen):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.1)

subprocess.Popen = Interrupted
signal.signal(signal.SIGINT, signal.default_int_handler)
Child(["sleep", "100"], {})
"""
    # `sleep` holds the standard output open for as long as it lives.
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=30)
    assert b"KeyboardInterrupt" in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a signal for a parent's death")
def test_a_command_that_asks_to_die_with_its_parent_runs_to_its_end(monkeypatch):
    """`bwrap --die-with-parent` asks for that. Its parent is the thread that started it."""

    class AfterItHasAsked(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, stdout=subprocess.PIPE, **options)
            with self.stdout:
                self.stdout.readline()

    monkeypatch.setattr(subprocess, "Popen", AfterItHasAsked)
    program = "import ctypes, time; ctypes.CDLL(None).prctl(1, 9); print(); time.sleep(0.2)"
    child = Child([sys.executable, "-uc", program], {})
    assert child.has_ended(60) and child.ending == "exited with status 0"

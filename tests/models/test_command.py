import json
import os
import select
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tracediff
from tests.models.folders import A, files_in, said
from tests.support.backend import write_dump
from tests.support.models import make_model, node

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the commands need a POSIX shell")


@pytest.fixture(autouse=True)
def trace():
    """Also writes a right dump, for `cp` to stand in for a backend."""
    nodes = [node("Neg", ["in/x"], ["a"], name="first"), node("Exp", ["a"], ["y"], name="second")]
    trace = tracediff.record(make_model(nodes, {"in/x": A}), inputs={"in/x": A}, path="t.h5")
    write_dump(Path("right"), trace)
    return trace


def compare(command, *arguments, status):
    output = said("compare", "t.h5", *arguments, "--exec", command, "--json=r.json", status=status)
    tensors = json.loads(Path("r.json").read_text())["tensors"] if Path("r.json").exists() else []
    return output, [tensor["verdict"] for tensor in tensors]


def test_the_backend_gets_the_model_the_inputs_and_a_fresh_folder():
    Path("backend.py").write_text(
        """
import os, numpy as np, onnx
model, inputs, dump = (os.environ[f"TRACEDIFF_{name}"] for name in ("MODEL", "INPUTS", "DUMP"))
assert not os.listdir(dump) and len(onnx.load(model).graph.node) == 2
x = np.load(f"{inputs}/in%2Fx.npy")
assert (x == onnx.numpy_helper.to_array(onnx.load_tensor(f"{inputs}/input_0.pb"))).all()
np.save(f"{dump}/a.npy", -x)
np.save(f"{dump}/y.npy", np.exp(-x))
print("chatter" * 100_000)
open("where", "w").write(dump)
"""
    )
    output, verdicts = compare(f"{shlex.quote(sys.executable)} backend.py", status=0)
    assert verdicts == ["match", "match"] and "chatter" not in output
    assert not Path(Path("where").read_text()).parent.exists()


def test_a_crash_is_shown_and_what_came_before_is_compared():
    Path("crash.sh").write_text(
        'cp right/a.npy "$TRACEDIFF_DUMP"; seq 100000 >&2; echo out of bounds >&2; kill -ABRT $$'
    )
    output, verdicts = compare("exec sh crash.sh", status=2)
    assert verdicts == ["match", "missing"]
    assert "SIGABRT" in output and "out of bounds" in output and "second" in output
    assert len(output) < 3000


def test_a_command_that_fails_never_passes():
    output, _ = compare('cp right/* "$TRACEDIFF_DUMP"; exit 3', status=2)
    assert "status 3" in output
    assert "not found" in compare("./no-such-backend", status=2)[0]


def test_only_what_this_run_wrote_counts_in_a_fixed_folder():
    shutil.copytree("right", "fixed")
    Path("fixed/notes.txt").write_text("mine")
    before = files_in("fixed")
    assert compare("cp -p right/a.npy fixed/", "fixed", status=2)[1] == ["match", "missing"]
    assert compare("cp -p right/* fixed/", "fixed", status=0)[1] == ["match", "match"]
    compare("true", "fixed", status=2)
    assert files_in("fixed") == before


def test_a_fixed_file_counts_only_if_this_run_wrote_it(trace):
    np.savez("right.npz", **trace)
    compare("cp right.npz dump.npz", "dump.npz", status=0)
    compare("true", "dump.npz", status=2)


@pytest.mark.parametrize("stop", ["timeout", signal.SIGINT, signal.SIGTERM])
def test_stopping_ends_the_commands_children_too(stop):
    # The pipe reads as ended once every process that holds it is dead.
    os.mkfifo("alive")
    command = 'cp right/a.npy "$TRACEDIFF_DUMP"; (echo up; sleep 100) > alive & wait'
    flags = ["--timeout", "1"] if stop == "timeout" else []
    process = subprocess.Popen(
        [sys.executable, "-m", "tracediff", "compare", "t.h5", "--exec", command, *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    with open(os.open("alive", os.O_RDONLY | os.O_NONBLOCK)) as alive:
        assert select.select([alive], [], [], 60)[0] and alive.readline() == "up\n"
        if stop != "timeout":
            process.send_signal(stop)
        output = process.communicate(timeout=60)[0]
        assert select.select([alive], [], [], 30)[0]
    assert process.returncode != 0 and "Traceback" not in output
    if stop == "timeout":
        assert "timed out after 1 s" in output and "1 match" in output

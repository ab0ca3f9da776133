"""Large tensors in files are scanned ahead of the walk. That changes no verdict."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import tracediff
from tests.support.backend import run_backend, write_dump
from tests.support.models import make_model, node, normal

# More tensors than may lie ahead at once. Their shape is the same in NHWC.
COUNT, SHAPE = 80, (1, 42, 42, 42)
NAMES = [f"t{number}" for number in range(COUNT)]


@pytest.fixture
def chain():
    feeds = {"x": normal(*SHAPE)}
    nodes = [
        node("Tanh", [read], [name]) if number % 2 else node("Add", [read, "x"], [name])
        for number, (read, name) in enumerate(zip(["x", *NAMES], NAMES, strict=False))
    ]
    model = make_model(nodes, feeds)
    tracediff.record(model, feeds, "t.h5").close()
    return lambda faults=None: run_backend(model, feeds, faults)


def one_element_off(value, *inputs):
    value[0, 41, 7, 9] += 1e-3
    return value


def verdicts(report):
    return [(t.name, t.verdict, t.difference, t.mismatch) for t in report.tensors]


@pytest.mark.parametrize("on_failure", ["terminate", "continue"])
@pytest.mark.parametrize("missing", [(), ("t0", "t30", "t31", "t69")])
def test_files_get_the_verdicts_of_the_same_values_in_memory(chain, on_failure, missing):
    tensors = chain({"t3": one_element_off, "t76": one_element_off})
    tensors = {name: value for name, value in tensors.items() if name not in missing}
    save_file(tensors, "dump.safetensors")
    in_memory = tracediff.compare("t.h5", tensors, on_failure)
    assert [c.name for c in in_memory.causes] == ["t3", "t76"][: 1 + (on_failure == "continue")]
    for dump in write_dump(Path("dump"), tensors), "dump.safetensors":
        assert verdicts(tracediff.compare("t.h5", dump, on_failure)) == verdicts(in_memory)


def test_a_tensor_is_judged_as_its_convention_reads_it_and_not_as_it_is_stored(chain):
    tensors = {name: value.transpose(0, 2, 3, 1) for name, value in chain().items()}
    assert tracediff.compare("t.h5", write_dump(Path("last"), tensors)).passed
    first = write_dump(Path("first"), chain())
    assert tracediff.compare("t.h5", first).passed
    assert tracediff.compare("t.h5", first, layout="nhwc").exit_status == 1


def test_damage_is_reported_only_where_the_walk_gets(chain):
    dump = write_dump(Path("dump"), chain({"t3": one_element_off}))
    os.truncate(dump / "t9.npy", 1000)
    assert not tracediff.compare("t.h5", dump).problems
    assert "t9.npy" in tracediff.compare("t.h5", dump, "continue").problems[0]


def test_a_damaged_trace_clears_nothing(chain):
    dump, before = write_dump(Path("dump"), chain()), os.stat("t.h5")
    with tracediff.open_trace("t.h5") as trace:
        start = trace["t40"].tobytes()[:64]
    with open("t.h5", "r+b") as file:
        file.seek(file.read().index(start))
        file.write(bytes([start[0] ^ 1]))  # Within rounding: only the checksum can tell.
    os.utime("t.h5", ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(tracediff.TracediffError, match="damaged"):
        tracediff.compare("t.h5", dump)


def test_no_thread_is_left_behind(chain):
    dump = write_dump(Path("dump"), chain({"t3": one_element_off}))
    counts = []
    for _ in range(6):
        assert tracediff.compare("t.h5", dump).exit_status == 1
        counts.append(sum(thread.daemon for thread in threading.enumerate()))
    assert counts[-1] <= counts[0]


@pytest.mark.parametrize("perm", [(1, 0, 2), (2, 0, 1), (0, 2, 1)])
def test_a_large_transposed_tensor_is_recorded_and_judged_whole(perm):
    feeds = {"x": normal(37, 1001, 45)}
    trace = tracediff.record(make_model([node("Transpose", ["x"], ["y"], perm=perm)], feeds), feeds)
    right = feeds["x"].transpose(perm)
    assert np.array_equal(trace["y"], right)
    assert tracediff.compare(trace, {"y": right}).passed
    wrong = right.copy("K")
    wrong[-1, -1, -1] += 1
    assert tracediff.compare(trace, {"y": wrong}).causes[0].mismatch.wrong == 1

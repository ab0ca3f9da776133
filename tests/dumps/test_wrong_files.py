"""A right verdict on the wrong files would be a false pass."""

import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

import tracediff
from tests.dumps import writers
from tests.dumps.cases import CONV1, TANH, verdicts
from tests.dumps.writers import as_text, files, put, quoted
from tests.support.backend import write_dump
from tests.support.cli import tracediff_command
from tracediff.sources.dumps.open import open_dump


def test_an_exported_folder_is_no_backend(cnn):
    tracediff_command("export", cnn.trace.path, "-o", "work/models/net")
    for place in ("work", "work/models/net", "work/models/net/test_data_set_0"):
        with pytest.raises(tracediff.TracediffError, match="no backend's"):
            cnn.compare(place)
    write_dump(Path("work/outputs/net"), cnn.with_fault_in(TANH))
    cnn.assert_blames(TANH, "work")
    write_dump(Path("work/models/net"), cnn.with_fault_in(TANH))
    cnn.assert_blames(TANH, "work/models/net")


def test_a_trace_does_not_vouch_for_itself_or_its_copy(cnn):
    for actual in (cnn.trace, cnn.trace.path, shutil.copy(cnn.trace.path, "copy.h5")):
        assert cnn.compare(actual).exit_status == 2


def test_rknn_s_golden_folder_is_no_backend(cnn):
    snapshot = writers.rknn(Path("snapshot"), cnn.with_fault_in(TANH), cnn)
    shutil.move(writers.rknn(Path("right"), cnn.right, cnn) / "simulator", snapshot / "golden")
    with pytest.raises(tracediff.TracediffError, match="simulator"):
        cnn.compare(snapshot / "golden")
    with pytest.raises(tracediff.TracediffError, match="as in snapshot/simulator"):
        cnn.compare(snapshot)
    cnn.assert_blames(TANH, snapshot / "simulator")
    shutil.rmtree(snapshot / "simulator")
    with pytest.raises(tracediff.TracediffError, match="no backend's"):
        cnn.compare(snapshot)


def text(folder, tensors, case):
    return files(folder, tensors, quoted(".txt"), as_text)


def in_a_subfolder(folder, tensors, case):
    return write_dump(folder / "again", tensors)


SECOND_WRITERS = [
    *(writers.raw, text, writers.plain_script, in_a_subfolder),
    *(writers.npz_in_a_folder, writers.hdf5, writers.polygraphy),
]


@pytest.mark.parametrize("write", SECOND_WRITERS)
def test_two_files_for_one_tensor_must_agree(cnn, write):
    def one_element_off(right, *inputs):
        right.flat[7] += 0.01
        return right

    write(write_dump(Path("same"), cnn.right), cnn.right, cnn)
    cnn.assert_all_match("same")
    wrong = cnn.right | {TANH: one_element_off(cnn.right[TANH].copy())}
    for folder, (first, second) in {"a": (cnn.right, wrong), "b": (wrong, cnn.right)}.items():
        write(write_dump(Path(folder), first), second, cnn)
        report = cnn.compare(folder)
        assert report.exit_status == 2 and "both claim" in report.problems[0]


def test_numbered_folders_must_agree_with_a_trace_of_one_run(cnn):
    write_dump(Path("dump/2026-01-01"), cnn.right)
    write_dump(Path("dump/2026-01-02"), cnn.with_fault_in(TANH))
    assert cnn.compare("dump").exit_status == 2
    write_dump(Path("dump/2026-01-02"), cnn.feeds)
    assert cnn.compare("dump").exit_status == 2
    write_dump(Path("dump/2026-01-02"), {name: -value for name, value in cnn.feeds.items()})
    report = cnn.compare("dump")
    assert report.exit_status == 2 and "other inputs" in report.problems[0]


def test_every_polygraphy_runner_must_pass(cnn):
    nearly = {name: value.copy() for name, value in cnn.right.items()}
    nearly[TANH].flat[3] += 1e-3
    dump = writers.polygraphy_runners(Path("r.json"), {"trt": cnn.right, "onnxrt": nearly})
    assert TANH in [cause.name for cause in cnn.compare(dump).causes]


def dated(cnn, seconds_of):
    dump = write_dump(Path("dump"), cnn.right)
    for place, name in enumerate(cnn.right):
        moment = time.time() - 1e6 + seconds_of(place, name)
        os.utime(dump / quoted(".npy")(name), (moment, moment))
    return dump


@pytest.mark.parametrize(
    ("seconds_of", "status"),
    [
        (lambda place, name: 60 * place, 0),  # A slow backend.
        (lambda place, name: -0.5 * place, 0),  # A slow copy, in another order.
        (lambda place, name: 5 * (name == CONV1), 2),  # A second run died after its first node.
        (lambda place, name: 1e5 * (place > 8), 2),  # Today's run wrote only the outputs.
    ],
)
def test_files_of_an_earlier_run_do_not_complete_a_later_one(cnn, seconds_of, status):
    report = cnn.compare(dated(cnn, seconds_of))
    assert report.exit_status == status
    assert status == 0 or "earlier run" in report.problems[0]


def test_a_file_that_changes_during_the_comparison(cnn):
    source = open_dump(dated(cnn, lambda place, name: 0), cnn.trace)
    source.check_unchanged()
    write_dump(Path("dump"), {TANH: cnn.right[TANH]})
    with pytest.raises(tracediff.TracediffError, match="changed while"):
        source.check_unchanged()


def test_a_damaged_input_is_not_passed_over(cnn):
    put(write_dump(Path("dump"), cnn.right) / "input.1.npy", "junk")
    report = cnn.compare("dump")
    assert report.exit_status == 2 and "input.1.npy" in report.problems[0]
    assert set(verdicts(report).values()) == {"match"}


def test_qnn_s_native_files_pair(cnn):
    def file_name(name):
        return name.replace("/", "_") + "_native.raw"

    cnn.assert_all_match(files(Path("dump"), cnn.right, file_name, np.ndarray.tobytes))


def test_polygraphy_s_folder_of_inputs(cnn):
    to_json = pytest.importorskip("polygraphy.json").to_json
    for iteration in range(2):
        feeds = {name: value + iteration for name, value in cnn.feeds.items()}
        put(Path(f"inputs/{iteration:010}.json"), to_json(feeds))
    assert np.array_equal(tracediff.record(cnn.model, "inputs")["input.1"], cnn.feeds["input.1"])

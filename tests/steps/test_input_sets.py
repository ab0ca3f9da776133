"""A folder of input sets gives one run each, and one report over all."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest

import tracediff
from tests.steps.decoders import PROMPT, audio_stream, load
from tests.support.backend import write_dump
from tests.support.cli import tracediff_command
from tests.support.models import normal, small_cnn
from tracediff import TracediffError

IMAGES = [normal(1, 3, 12, 10, seed=seed) for seed in range(3)]


@pytest.mark.parametrize(
    "paths",
    [
        ["cat.npy", "dog.npy", "eel.npy"],
        ["input_0.npy", "input_1.npy", "input_2.npy"],
        ["set_2.npz", "set_10.npz", "set_11.npz"],
        ["a/image.npy", "b/image.npy", "c/image.npy"],
        ["0/image.npy", "1.npz", "2/all.npz"],
    ],
)
def test_each_file_or_folder_is_a_run(paths):
    for path, image in zip(paths, IMAGES, strict=True):
        file = Path("sets", path)
        file.parent.mkdir(parents=True, exist_ok=True)
        np.save(file, image) if file.suffix == ".npy" else np.savez(file, image=image)
    Path("sets/README.txt").write_text("Three pictures.")
    Path("sets/.DS_Store").write_bytes(b"\0")
    trace = tracediff.record(small_cnn()[0], "sets")
    assert trace.run_count == 3
    assert all(np.array_equal(trace.run(n)["image"], IMAGES[n]) for n in range(3))


def test_a_folder_of_one_sets_files_stays_one_run():
    write_dump(Path("dump"), {"image": IMAGES[0], "conv1_out": IMAGES[1]})
    assert tracediff.record(small_cnn()[0], "dump").run_count == 1
    Path("parts").mkdir()
    np.savez("parts/1.npz", chunk=normal(1, 12))
    np.savez("parts/2.npz", state=normal(1, 8))
    trace = tracediff.record(audio_stream(), "parts")
    assert trace.run_count == 1 and np.array_equal(trace["state"], normal(1, 8))


def test_prompts_need_no_names_and_may_differ_in_length(decoder):
    write_dump(Path("prompts"), {"long": np.tile(PROMPT, 2), "short": PROMPT})
    trace = tracediff.record(decoder, "prompts")
    assert [trace.run(n)["attention_mask"].shape for n in range(2)] == [(1, 6), (1, 3)]
    assert tracediff.compare(trace, runtime=load).passed


@pytest.mark.parametrize("bad", [b"\x93NUMPY cut off", None])
def test_a_bad_set_is_named_and_never_skipped(bad):
    write_dump(Path("sets"), {"cat": IMAGES[0], "dog": IMAGES[1], "eel": normal(2)})
    if bad:
        Path("sets/eel.npy").write_bytes(bad)
    with pytest.raises(TracediffError, match="eel"):
        tracediff.record(small_cnn()[0], "sets")


@pytest.mark.parametrize("folders", [["cat", "dog", "eel"], ["Result_0", "Result_1", "Result_2"]])
def test_one_report_covers_all_sets(folders):
    model = small_cnn()[0]
    onnx.save(model, "cnn.onnx")
    write_dump(Path("sets"), dict(zip(["cat", "dog", "eel"], IMAGES, strict=True)))
    run = load(model, exposed=True)
    for folder, image in zip(folders, IMAGES, strict=True):
        write_dump(Path("out", folder), run({"image": image}))
    assert tracediff.compare("cnn.onnx", "out", inputs="sets").passed
    np.save(f"out/{folders[2]}/softmax_out.npy", np.zeros((1, 5), np.float32))
    done = tracediff_command("compare", "cnn.onnx", "out", "--inputs", "sets")
    assert done.returncode == 1 and "step 2 (eel)" in done.stdout
    os.rename(f"out/{folders[2]}", "elsewhere")
    report = tracediff.compare("cnn.onnx", "out", inputs="sets")
    assert report.exit_status == 2 and "step 2 (eel) is not in out" in report.problems[0]


def test_a_run_that_the_trace_lacks_is_no_match():
    model = small_cnn()[0]
    sets = [{"image": image} for image in IMAGES]
    report = tracediff.compare(tracediff.record(model, sets[:2]), list(map(load(model), sets)))
    assert report.exit_status == 2 and "has a run 2" in report.problems[0]


def test_another_trace_is_compared_run_by_run():
    model, sets = small_cnn()[0], [{"image": image} for image in IMAGES]
    trace = tracediff.record(model, sets, "reference.h5")
    assert tracediff.compare(trace, tracediff.record(model, sets, runtime=load)).passed
    other = tracediff.record(model, [*sets[:2], sets[0]], "other.h5", runtime=load)
    assert [step.outcome for step in tracediff.compare(trace, other.path).steps][2] == "incomplete"
    assert tracediff.compare(trace, trace.path).exit_status == 2


def test_polygraphys_iterations_are_runs():
    pytest.importorskip("polygraphy")
    from polygraphy.comparator import IterationResult, RunResults
    from polygraphy.json import save_json

    model, sets = small_cnn()[0], [{"image": image} for image in IMAGES]
    save_json(sets, "inputs.json")
    trace, outputs = tracediff.record(model, "inputs.json"), list(map(load(model), sets))
    assert trace.run_count == 3

    def compare(expected):
        results = RunResults()
        results["trt"] = [IterationResult(each, runner_name="trt") for each in outputs]
        results.save("results.json")
        return tracediff.compare(expected, "results.json")

    assert compare(trace).passed
    assert compare(tracediff.record(model, sets[0])).exit_status == 2
    outputs[2] = outputs[0]
    assert [cause.step for cause in compare(trace).causes] == [2]

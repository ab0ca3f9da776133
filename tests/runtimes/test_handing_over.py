"""What spares a live comparison work must not change what is run, or the verdict."""

import os
import shutil
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import tracediff
from tests.runtimes import faulty
from tests.support.models import make_model, node, normal, small_cnn
from tracediff.backends.command import Command
from tracediff.backends.runtime import Runtime
from tracediff.models.splice import with_weights
from tracediff.verdict import judge


@pytest.fixture
def external():
    """A trace of the small CNN, whose weights are in cnn.data."""
    model, feeds = small_cnn()
    onnx.save(model, "cnn.onnx", save_as_external_data=True, location="cnn.data", size_threshold=0)
    return tracediff.record("cnn.onnx", inputs=feeds, path="traces/cnn.h5")


@pytest.fixture
def copies(monkeypatch):
    """The names of the files that are copied."""
    names, copy = [], shutil.copyfile
    monkeypatch.setattr(shutil, "copyfile", lambda a, b: (names.append(Path(a).name), copy(a, b)))
    return names


def test_external_weights_are_copied_once_for_all_loads(external, copies):
    assert tracediff.compare(external, runtime=faulty.correct).passed
    assert copies == ["cnn.data"]


def test_external_weights_are_copied_once_for_all_runs_of_a_command(external, copies):
    runner = Path(__file__).parents[2] / "benchmarks" / "commands" / "runner.py"
    command = Command(f'"{sys.executable}" "{runner}"')
    for _ in range(2):
        found = command.run(external.model, external.inputs)["softmax_out"]
        np.testing.assert_allclose(found, external["softmax_out"], rtol=1e-5)
    assert copies == ["cnn.data"]


def test_a_plug_in_that_overwrites_its_files_harms_neither_the_user_nor_its_next_load(external):
    def load(path):
        run = faulty.correct(path)
        for file in Path(path).parent.iterdir():
            shutil.copy(file, "aside")
            os.replace("aside", file)  # The session may have mapped the old one.
            file.write_bytes(bytes(file.stat().st_size))
        return run

    before = [Path(name).read_bytes() for name in ("cnn.onnx", "cnn.data")]
    assert tracediff.compare(external, runtime=load).passed
    assert before == [Path(name).read_bytes() for name in ("cnn.onnx", "cnn.data")]


def test_a_model_file_that_changes_after_the_trace_is_opened_is_not_run(cnn):
    assert cnn.model.recorded_from == Path("cnn.onnx")
    Path("cnn.onnx").write_bytes(b"another model")
    assert tracediff.compare(cnn, runtime="onnxruntime").passed


def test_a_preloaded_model_is_not_taken_for_another(cnn):
    with Runtime("onnxruntime") as runtime:
        runtime.preload(cnn.model)
        exposed = runtime.run(cnn.model, cnn.inputs, [onnx.ValueInfoProto(name="add_out")])
        runtime.preload(cnn.model)
        untouched = runtime.run(cnn.model, cnn.inputs)
    assert set(exposed) == {"add_out", "softmax_out"} and set(untouched) == {"softmax_out"}


def test_weights_of_every_kind_are_stored_as_onnx_stores_them():
    weights = {
        "transposed": normal(40, 30).T,
        "scalar": np.array(3),
        "empty": np.zeros((0, 2), np.float16),
        "flags": np.array([True, False]),
        "text": np.array(["é", ""], object),
        "packed": np.array([1, -2, 3], ml_dtypes.int4),
    }
    proto = make_model([node("Neg", ["x"], ["y"])], {"x": normal(2)})
    stored = onnx.load_from_string(bytes(with_weights(proto, weights, "m").data)).graph.initializer
    assert list(stored) == [numpy_helper.from_array(value, name) for name, value in weights.items()]


def amplifying(fused_error):
    """A trace whose output carries 400 eps of right rounding, and a runtime for it.

    With nothing exposed, the runtime's output is off by a further factor of 1 + `fused_error`.
    """
    nodes = [node("Exp", ["x"], ["e"]), node("Mul", ["e", "c"], ["m"]), node("Sin", ["m"], ["y"])]
    feeds = {"x": np.linspace(0.1, 0.6, 512, dtype=np.float32)}
    trace = tracediff.record(make_model(nodes, feeds, weights={"c": np.float32(200)}), feeds)

    def load(path):
        names = [value.name for value in onnx.load(path).graph.output]
        values = {"e": np.nextafter(trace["e"], np.float32(9))}
        values["m"] = values["e"] * np.float32(200)
        values["y"] = np.sin(values["m"]) * np.float32(1 + fused_error * (names == ["y"]))
        return lambda feeds: {name: values[name] for name in names}

    return trace, load


@pytest.mark.parametrize(("error", "is_replayed"), [(3e-6, False), (3e-5, True)])
def test_the_untouched_model_is_replayed_unless_it_is_next_to_the_exposed_run(
    error, is_replayed, monkeypatch
):
    regions, real = [], judge.judge

    def watched(replay, question, tolerance):
        regions.append(replay.region(question.index))
        return real(replay, question, tolerance)

    monkeypatch.setattr(judge, "judge", watched)
    trace, load = amplifying(error)
    assert tracediff.compare(trace, runtime=load).passed
    assert any(regions) == is_replayed


def test_a_faint_fusion_fault_shows_where_the_exposed_run_is_exact():
    feeds = {"x": normal(512)}
    trace = tracediff.record(
        make_model([node("Neg", ["x"], ["n"]), node("Abs", ["n"], ["y"])], feeds), feeds
    )

    def load(path):
        graph, run = onnx.load(path).graph, faulty.correct(path)
        factor = np.float32(1 + 3e-6 * (len(graph.node) > len(graph.output)))
        return lambda feeds: {name: value * factor for name, value in run(feeds).items()}

    assert tracediff.compare(trace, runtime=load).backend_faults[0].when == "fused"


def test_a_mask_in_an_output_hides_no_fault_on_the_second_shape():
    feeds, mask = {"x": normal(1, 8)}, np.float32([0] * 7 + [-1e9])
    nodes = [node("Tanh", ["x"], ["t"]), node("Add", ["t", "mask"], ["y"])]
    model = make_model(nodes, feeds, weights={"mask": mask})
    del model.graph.value_info[:]
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    report = tracediff.compare(tracediff.record(model, feeds), runtime=faulty.wrong_past_one)
    assert report.exit_status == 1 and report.backend_faults[0].when == "second shape"

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import tracediff
from tests.dumps import writers
from tests.dumps.writers import as_text, files, npy, put, quoted
from tests.support.cli import tracediff_command
from tests.support.models import make_model, node, normal
from tracediff.core.errors import TracediffError

FEEDS = {"input.1": normal(2, 3), "ids/a": np.array([2, 0])}


def gather(open_axes=1):
    model = make_model([node("Gather", list(FEEDS), ["y"], axis=1)], FEEDS)
    for axis in range(open_axes):
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"size{axis}"
    return model


def text(folder, tensors, case):
    return files(folder, tensors, quoted(".txt"), lambda value: as_text(value, "%.9g"))


def by_position(folder, tensors, case):
    for index, value in enumerate(tensors.values()):
        put(folder / f"input_{index}.pb", numpy_helper.from_array(value).SerializeToString())
    return folder


def polygraphy_inputs(folder, tensors, case):
    pytest.importorskip("polygraphy.json").save_json([tensors], str(put(folder / "in.json", "")))
    return folder / "in.json"


@pytest.mark.parametrize(
    "write",
    [
        *(writers.own, writers.plain_script, writers.sub_folders, writers.ndarray_npy, writers.raw),
        *(writers.safetensors, writers.npz_in_a_folder, writers.onnxruntime_debug, writers.hdf5),
        *(text, by_position, polygraphy_inputs),
    ],
)
def test_every_format_serves_for_inputs(tmp_path, write):
    inputs = write(tmp_path / "inputs", FEEDS, SimpleNamespace(feeds={}))
    trace = tracediff.record(gather(), inputs=inputs, path="trace.h5")
    for name, value in FEEDS.items():
        np.testing.assert_array_equal(trace[name], value, strict=True)


def test_one_file_serves_a_model_with_one_input(tmp_path):
    x = normal(2, 3)
    onnx.save(make_model([node("Neg", ["x"], ["y"])], {"x": x}), "model.onnx")
    put(tmp_path / "photo.npy", npy(x.astype(">f4")))
    run = tracediff_command("record", "-m", "model.onnx", "--inputs", "photo.npy", "-o", "t.h5")
    assert run.returncode == 0, run.stderr
    np.testing.assert_array_equal(tracediff.open_trace("t.h5")["y"], -x)


@pytest.mark.parametrize(
    ("file", "data", "open_axes", "message"),
    [
        ("input.1.npy", npy(normal(2, 3))[:-1], 0, "cut off"),
        ("input.1.npy", npy(normal(2, 3, dtype=float)), 0, "float64"),
        ("input.1.bin", bytes(20), 0, "20 bytes"),
        ("input.1.bin", bytes(24), 2, "several sizes open"),
        ("input.1.txt", "1 2 x", 1, "'x' is no number"),
        ("other.npy", npy(normal(2, 3)), 0, "other.npy"),
    ],
    ids=range(6),
)
def test_bad_inputs_are_named(tmp_path, file, data, open_axes, message):
    put(tmp_path / "inputs" / file, data)
    if file != "other.npy":
        put(tmp_path / "inputs/ids%2Fa.npy", npy(FEEDS["ids/a"]))
    with pytest.raises(TracediffError, match=message):
        tracediff.record(gather(open_axes), inputs=tmp_path / "inputs", path="trace.h5")

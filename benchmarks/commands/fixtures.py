"""What the commands are timed on: fixtures.py MODEL FOLDER [live]

MODEL may be `tiny`. With `live`, no dumps are written.
"""

import logging
import shutil
import sys
from pathlib import Path
from urllib.parse import quote, unquote

import h5py
import numpy as np
import onnx
from onnx import GraphProto, numpy_helper
from onnxruntime.quantization import quantize_dynamic
from safetensors.numpy import save_file

import tracediff
from benchmarks.commands.__main__ import FORMATS
from benchmarks.speed import fixtures
from tracediff.backends.expose import exposed_outputs, tensor_names
from tracediff.models.splice import spliced
from tracediff.workflows.live.second_shape import SecondShape

HERE = Path(__file__).parent
TINY = """
<ir_version: 10, opset_import: ["": 21]>
tiny (float[batch, 64] x) => (float[batch, 64] y) {
    h = MatMul(x, w)
    b = Add(h, x)
    r = Relu(b)
    o = MatMul(r, w)
    y = Softmax(o)
}
"""


def write_tiny(path: Path) -> None:
    model = onnx.parser.parse_model(TINY)
    weight = np.random.default_rng(0).normal(0, 0.1, (64, 64)).astype(np.float32)
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    onnx.save(model, path)


def write_formats(dump: Path) -> None:
    """The dump's tensors in each other format, beside it."""
    files = {path.stem: np.load(path) for path in dump.iterdir()}
    named = {unquote(stem): value for stem, value in files.items()}
    folders = {form: dump.with_name(f"as_{form}") for form in FORMATS}
    for folder in folders.values():
        folder.mkdir()
    np.savez(folders["npz"] / "all.npz", **files)
    save_file(named, folders["safetensors"] / "all.safetensors")
    with h5py.File(folders["h5"] / "all.h5", "w") as file:
        file.update(files)
    for stem, value in files.items():
        onnx.save_tensor(numpy_helper.from_array(value), folders["pb"] / f"{stem}.pb")
        value.tofile(folders["bin"] / f"{stem}.bin")
        digits = "%.9g" if value.dtype.kind == "f" else "%d"
        text = f"{digits}\n" * value.size % tuple(value.ravel().tolist())
        (folders["txt"] / f"{stem}.txt").write_text(text)


def write_inputs(trace: tracediff.Trace, feeds: dict[str, np.ndarray], folder: Path) -> None:
    """In a folder for a command, and in an .npz file beside it for a runtime."""
    np.savez(folder.with_suffix(".npz"), **feeds)
    folder.mkdir()
    for index, value in enumerate(trace.model.inputs):
        np.save(folder / f"input_{index}.npy", feeds[value.name])


def write_dumps(path: Path, trace: tracediff.Trace, folder: Path) -> None:
    fixtures.main(str(path), folder, for_polygraphy=False)
    write_formats(folder / "correct")
    (folder / "faulty_outputs").mkdir()
    for name in trace.outputs:
        shutil.copy(folder / "faulty" / f"{quote(name, safe='')}.npy", folder / "faulty_outputs")
    logging.disable()
    quantize_dynamic(onnx.load(path), folder / "int8.onnx")


def main(source: str, folder: Path, is_live: bool) -> None:
    folder.mkdir(parents=True)
    path = folder / "model.onnx"
    if source == "tiny":
        write_tiny(path)
    else:
        path.symlink_to(source)
    trace = tracediff.record(path.resolve(), seed=0, path=folder / "trace.h5")
    write_inputs(trace, trace.inputs, folder / "inputs")
    if second := SecondShape(trace.model, trace.inputs).usual:
        write_inputs(trace, second[0], folder / "second")
    exposed = GraphProto(output=exposed_outputs(trace.model, tensor_names(trace.model), trace))
    (folder / "exposed.onnx").write_bytes(b"".join(spliced(trace.model.data, exposed)))
    for location, weights in trace.weight_files.items():
        shutil.copy(weights, folder / location)
    shutil.copy(HERE / "fusing.py", folder)
    (folder / "run").write_text(f"#!/bin/sh\nexec '{sys.executable}' '{HERE / 'runner.py'}'\n")
    (folder / "run").chmod(0o755)
    if not is_live:
        write_dumps(path.resolve(), trace, folder)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), len(sys.argv) > 3)

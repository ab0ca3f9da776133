"""Model folders written by hand, as other tools write them."""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from tests.support.cli import tracediff_command
from tests.support.models import make_model, node

A, B = np.float32([[5, 7]]), np.float32([[1, 2]])


def subtraction():
    return make_model([node("Sub", ["a", "b"], ["y"])], {"a": A, "b": B})


def save_tensor(path, array, name=""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(numpy_helper.from_array(array, name).SerializeToString())


def save_model(path, model=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model or subtraction(), path, **options)


def data_set_folder(folder="case", number=0, a=A):
    save_model(f"{folder}/model.onnx")
    for name, array in {"input_0": a, "input_1": B, "output_0": a - B}.items():
        save_tensor(f"{folder}/test_data_set_{number}/{name}.pb", array)
    return Path(folder)


def manifest_folder(folder="case", **changes):
    save_model(f"{folder}/net.onnx")
    save_tensor(f"{folder}/données/a.pb", A)
    save_tensor(f"{folder}/données/b.pb", B)
    manifest = {"modelpath": "net.onnx", "inputs": ["données/a.pb", "données/b.pb"], "outputs": []}
    text = json.dumps(manifest | changes, indent=2, ensure_ascii=False)
    Path(folder, "inputs.json").write_text(text, encoding="utf-8")
    return Path(folder)


def files_in(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def said(*arguments, status=0, **options):
    """All that a command prints, with its line breaks undone."""
    result = tracediff_command(*arguments, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return " ".join((result.stdout + result.stderr).split())

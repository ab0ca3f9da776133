"""The rten runner of examples/, as CI builds it. rten's optimiser has real faults to find."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support.cli import tracediff_command
from tests.support.models import make_model, node, normal

EXAMPLE = Path(__file__).parents[2] / "examples" / "rten-runner"
RUNNER = Path(os.environ.get("CARGO_TARGET_DIR", EXAMPLE / "target"), "debug", "rten-runner")

pytestmark = pytest.mark.skipif(not RUNNER.exists(), reason=f"cargo has not built {EXAMPLE.name}")


def compare(model):
    tracediff_command("compare", model, "--exec", RUNNER, "--json", "r.json")
    return json.loads(Path("r.json").read_text())


def save_between_others(steps, **weights):
    """`steps` lead from `i` to `o`. Each is an operator, its inputs and its output."""
    every = [
        ("MatMul", "x w", "a"),
        ("Tanh", "a", "i"),
        *steps,
        ("Relu", "o", "r"),
        ("Neg", "r", "y"),
    ]
    nodes = [node(op, inputs.split(), [name], name) for op, inputs, name in every]
    weights = {name: np.float32(value) for name, value in weights.items()} | {"w": normal(8, 8)}
    onnx.save(make_model(nodes, {"x": normal(8, 8)}, weights=weights, opset=17), "m.onnx")


def test_every_tensor_of_resnet_is_compared():
    report = compare("resnet")
    assert report["passed"] and report["coverage"]["compared"] == report["coverage"]["total"] > 60


GELU = [
    ("Div", "i root", "scaled"),
    ("Erf", "scaled", "erf"),
    ("Add", "erf one", "gate"),
    ("Mul", "i gate", "gated"),
    ("Mul", "gated c", "o"),
]


@pytest.mark.parametrize(
    ("steps", "constant", "kind"),
    [
        ([("MatMul", "i w", "m"), ("Add", "m c", "o")], [0.5], "crashed"),
        ([("MatMul", "i w", "m"), ("Mul", "m c", "o")], [[[0.5]]], "wrong"),
        (GELU, 0.50009, "wrong"),
    ],
)
def test_a_near_miss_of_a_fusion_is_blamed_on_its_nodes(steps, constant, kind):
    save_between_others(steps, c=constant, root=2**0.5, one=1)
    (fault,) = compare("m.onnx")["backend_faults"]
    assert (fault["kind"], fault["when"]) == (kind, "fused")
    assert [each["node"] for each in fault["nodes"]] == [name for _, _, name in steps]


def test_bisect_and_repro_save_a_folder_that_fails():
    save_between_others([("MatMul", "i w", "m"), ("Add", "m c", "o")], c=[0.5])
    assert tracediff_command("bisect", "m.onnx", "--exec", RUNNER, "-o", "part").returncode == 1
    tracediff_command("repro", "m.onnx", "--exec", RUNNER, "-o", "bug")
    for folder in ("part", *Path("bug").iterdir()):
        assert len(onnx.load(Path(folder, "model.onnx")).graph.node) == 2
        assert compare(folder)["backend_faults"][0]["kind"] == "crashed"

import json
import math
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tracediff
from tests.runtimes import faulty
from tests.support.backend import run_onnxruntime
from tests.support.cli import tracediff_command
from tests.support.models import make_model, node, normal
from tracediff.backends.runtime import Runtime
from tracediff.backends.subgraph import Cutter
from tracediff.verdict.options import Options
from tracediff.workflows.live.bisect import bisect_backend

BAD_FUSION = "tests.runtimes.faulty:bad_fusion"


def bisect(nodes, pattern, outputs=None):
    feeds = {"x": normal(4, 8)}
    trace = tracediff.record(make_model(nodes, feeds, outputs), inputs=feeds, path="t.h5")
    faulty.loaded.clear()
    return bisect_backend(trace, Runtime(partial(faulty.bad_fusion, pattern=pattern)), Options())


def chain(ops, start="x", prefix="t"):
    names = [start, *(f"{prefix}{index}" for index in range(len(ops)))]
    return [node(op, [names[i]], [names[i + 1]], name=names[i + 1]) for i, op in enumerate(ops)]


def names_of(found):
    return [each.name for each in found.subgraph.nodes]


def test_the_command_names_the_fused_nodes_and_saves_a_folder_that_shows_the_fault(cnn):
    result = tracediff_command("bisect", "--runtime", BAD_FUSION, "-o", "bug", "--json", "b.json")
    found = json.loads(Path("b.json").read_text())
    assert result.returncode == 1 and "conv2" in result.stdout and "conv1" not in result.stdout
    assert [each["node"] for each in found["nodes"]] == ["conv2", "add"]
    assert found["vanishes_when_exposed"]
    onnx.checker.check_model("bug/model.onnx", full_check=True)
    assert tracediff.compare("bug", runtime="onnxruntime").passed
    assert tracediff.compare("bug", runtime=BAD_FUSION).exit_status == 1


def test_a_correct_runtime_has_nothing_to_find(cnn):
    result = tracediff_command("bisect", "--runtime", "onnxruntime", "-o", "bug")
    assert result.returncode == 0 and not Path("bug").exists()


def test_a_fault_that_does_not_return_blames_no_node(cnn):
    result = tracediff_command(
        "bisect", "--runtime", "tests.runtimes.faulty:wrong_once", "-o", "bug"
    )
    assert result.returncode == 1 and "--repeat" in result.stdout and not Path("bug").exists()


@pytest.mark.parametrize("place", [0, 77, 253])
def test_runs_grow_with_the_logarithm_of_the_graph(place):
    ops = ["Neg"] * 256
    ops[place : place + 3] = ["Sin", "Abs", "Sqrt"]
    found = bisect(chain(ops), "Sin+Abs+Sqrt")
    assert names_of(found) == [f"t{place + step}" for step in range(3)]
    assert found.runs <= len(faulty.loaded) <= 3 * math.log2(len(ops))


def test_a_branch_that_runs_between_the_fused_nodes_is_left_out():
    nodes = [
        *chain(["Neg", "Sin"]),
        *chain(["Cos"] * 40, prefix="side"),
        node("Add", ["t1", "side39"], ["sum"], name="sum"),
        *chain(["Neg"] * 5, "sum", "tail"),
    ]
    assert names_of(bisect(nodes, "Sin+Add")) == ["t1", "sum"]


def test_a_wrong_operator_is_found_alone():
    found = bisect(chain(["Neg", "Sin", "Neg"]), "Sin")
    assert names_of(found) == ["t1"] and not found.vanishes


def test_constants_stay_constants_in_the_subgraph():
    half = node("Constant", [], ["half"], value=numpy_helper.from_array(np.float32(0.5)))
    nodes = [half, *chain(["Neg", "Sin"]), node("Mul", ["t1", "half"], ["y"], name="y")]
    found = bisect(nodes, "Sin+Mul")
    assert names_of(found) == ["t1", "y"] and list(found.subgraph.feeds) == ["t0"]


def test_a_cut_brings_its_functions_and_what_its_branches_capture():
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("own", 1)]

    def function(name, body):
        return helper.make_function("own", name, ["a"], ["b"], [body], opsets)

    functions = [
        function("Inner", node("Neg", ["a"], ["b"])),
        function("Outer", node("Inner", ["a"], ["b"], domain="own")),
        function("Unused", node("Abs", ["a"], ["b"])),
    ]

    def branch(body):
        result = helper.make_tensor_value_info(body.output[0], onnx.TensorProto.FLOAT, [3])
        return helper.make_graph([body], "branch", [], [result])

    choice = node(
        "If",
        ["flag"],
        ["y"],
        then_branch=branch(node("Outer", ["t0"], ["then"], domain="own")),
        else_branch=branch(node("Add", ["t0", "w"], ["else"])),
    )
    feeds = {"x": normal(3), "flag": np.array(True)}
    nodes, weights = [*chain(["Sin"]), choice], {"w": normal(3)}
    model = make_model(nodes, feeds, weights=weights, domains=["own"], functions=functions)
    trace = tracediff.record(model, inputs=feeds, path="t.h5")
    cut = onnx.load_from_string(bytes(Cutter(trace).cut(trace.model.nodes[1:]).model.data))
    onnx.checker.check_model(cut, full_check=True)
    assert [each.name for each in cut.functions] == ["Inner", "Outer"]
    given = {value.name: np.array(trace[value.name]) for value in cut.graph.input}
    np.testing.assert_array_equal(run_onnxruntime(cut, given)["y"], -trace["t0"])

"""A backend that refuses, crashes or hangs is still checked on every other node."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import tracediff
from tests.runtimes import faulty, picky
from tests.support.cli import tracediff_command
from tests.support.models import make_model, node, normal
from tracediff import TracediffError

PICKY = "tests.runtimes.picky:"


def compare(trace, load=picky.load, options=None, **troubles):
    return tracediff.compare(trace, runtime=partial(load, **troubles), **options or {})


def findings(report):
    """Each finding, as its kind and the names of its nodes."""
    found = [("cause", cause.node.name, *(n.name for n in cause.region)) for cause in report.causes]
    return found + [(f.kind, *(each.name for each in f.nodes)) for f in report.backend_faults]


def step(op, name, *inputs, **attributes):
    return node(op, list(inputs), [name], name=name, **attributes)


def recorded(nodes, feeds, **options):
    return tracediff.record(make_model(nodes, feeds, **options), inputs=feeds)


def test_one_run_lists_every_wrong_refused_and_crashing_node(cnn):
    spec = PICKY + "load,Conv=refuse,MaxPool=abort,Tanh=wrong"
    result = tracediff_command("compare", "--runtime", spec, "--json=r.json", "--junit=r.xml")
    report = json.loads(Path("r.json").read_text())
    faults = {f["nodes"][0]["node"]: (f["kind"], f["words"]) for f in report["backend_faults"]}
    assert result.returncode == 1 and report["causes"] == ["tanh_out"]
    assert faults == {
        "conv1": ("refused", "NotImplementedError: no kernel for Conv"),
        "conv2": ("refused", "NotImplementedError: no kernel for Conv"),
        "pool": ("crashed", "it was killed by signal SIGABRT: heap corrupted"),
    }
    assert (report["counts"]["missing"], report["counts"]["unchecked"]) == (3, 0)
    assert "pool (MaxPool)" in result.stdout and "pool (MaxPool)" in Path("r.xml").read_text()


def test_a_hang_ends_with_no_flag():
    trace = recorded([step("Neg", "neg", "x"), step("Sin", "sin", "x")], {"x": normal(4)})
    report = tracediff.compare(trace, runtime=PICKY + "load,Neg=refuse,Sin=hang")
    assert findings(report) == [("refused", "neg"), ("hung", "sin")]


def test_a_reader_is_not_blamed_for_what_came_before_the_cut(cnn):
    report = compare(cnn, Tanh="wrong", GlobalAveragePool="mute")
    assert findings(report) == [("cause", "tanh"), ("refused", "average")]
    assert report.tensors[-1].verdict == "match"


def test_a_wrong_shape_is_blamed_and_not_the_node_that_trips_on_it(cnn):
    assert findings(compare(cnn, Flatten="wrong")) == [("cause", "flatten")]


def test_a_backend_that_runs_nothing_is_an_error(cnn):
    Path("dead.py").write_text("import os\ndef load(path):\n    os._exit(0)\n")
    with pytest.raises(TracediffError, match=r"crashed.*status 0"):
        tracediff.compare(cnn, runtime="dead:load")


def test_a_crash_in_a_later_run_fails(cnn):
    report = tracediff.compare(cnn, runtime=PICKY + "crashes_later", repeat=5)
    assert report.exit_status == 1 and "in run 4" in report.failures[0]


@pytest.mark.parametrize("troubles", [{}, {"Exp": "refuse"}])
def test_tensors_that_cannot_be_exposed_cost_no_others_and_blame_no_node(troubles):
    nodes = [
        step("Neg", "a", "x"),
        step("Less", "less", "a", "x"),
        step("Not", "not", "less"),
        step("Where", "where", "not", "a", "x"),
        step("Abs", "abs", "where"),
        step("Sin", "sin", "abs"),
        step("Exp", "y", "sin"),
    ]
    trace = recorded(nodes, {"x": normal(4, 8)})
    report = compare(trace, picky.floats_only, {"on_failure": "continue"}, Sin="wrong", **troubles)
    assert findings(report) == [("cause", "sin")] + [("refused", "y")] * len(troubles)


def test_a_withheld_tensor_is_reached_once_its_reader_is_blamed(cnn):
    def load(path):
        run, ops = picky.load(path, Tanh="wrong"), len(onnx.load(path).graph.node)
        return lambda feeds: run(feeds) | ({"tanh_out": None} if ops > 1 else {})

    assert findings(compare(cnn, load)) == [("cause", "tanh")]


def test_a_binding_without_shapes_is_judged_on_its_values(cnn):
    assert compare(cnn, picky.without_shapes).passed
    assert findings(compare(cnn, picky.without_shapes, Tanh="wrong")) == [("cause", "tanh")]


def test_a_runtime_with_a_fixed_model_is_judged_on_its_outputs(cnn):
    run = faulty.correct("cnn.onnx")
    report = tracediff.compare(cnn, runtime=lambda path: run)
    assert report.passed and report.counts["match"] == 1


def body(nodes, inputs=(), outputs=()):
    values = [onnx.ValueInfoProto(name=name) for name in outputs or nodes[-1].output]
    return helper.make_graph(nodes, "body", list(inputs), values)


def nested(kind):
    """A Neg, then an owner that holds a Sin, a Tanh and an Abs, then an Exp."""
    feeds, options = {"x": normal(4, 8), "flag": np.array(True)}, {}
    inner = [step("Sin", "sin", "a"), step("Tanh", "tanh", "sin"), step("Abs", "abs", "tanh")]
    if kind == "If":
        other = body([step("Neg", "other", "a")])
        owner = step("If", "owner", "flag", then_branch=body(inner), else_branch=other)
    elif kind == "Loop":
        inner[0].input[0] = "state"
        types = {"i": (7, []), "go": (9, []), "state": (1, [4, 8])}
        inputs = [helper.make_tensor_value_info(name, *each) for name, each in types.items()]
        loop = body([*inner, step("Identity", "on", "go")], inputs, ["on", "abs"])
        owner = step("Loop", "owner", "two", "flag", "a", body=loop)
        options = {"weights": {"two": np.int64(2)}}
    else:
        opsets = [helper.make_opsetid("", 20)]
        function = helper.make_function("own", "Block", ["a"], ["abs"], inner, opsets)
        owner = step("Block", "owner", "a", domain="own")
        options = {"domains": ["own"], "functions": [function]}
    return recorded([step("Neg", "a", "x"), owner, step("Exp", "y", "owner")], feeds, **options)


@pytest.mark.parametrize("kind", ["If", "Loop", "function"])
def test_nodes_inside_a_body_are_reached(kind):
    trace, times = nested(kind), 2 if kind == "Loop" else 1
    assert compare(trace).passed
    assert findings(compare(trace, Tanh="wrong")) == [("cause", "tanh")]
    found = findings(compare(trace, Sin="refuse", Tanh="wrong"))
    assert found == [("cause", "tanh")] * times + [("refused", "sin")] * times


def test_a_refused_if_is_named_beside_a_wrong_node_inside_it():
    found = findings(compare(nested("If"), If="refuse", Tanh="wrong"))
    assert found == [("cause", "tanh"), ("refused", "owner")]


def test_a_fusion_inside_a_branch_is_found():
    def load(path):
        model = onnx.load(path)
        has_if = any(each.op_type == "If" for each in model.graph.node)
        return picky.load(path, Tanh="wrong") if has_if else faulty.bad_fusion(path, "Sin+Tanh")

    assert findings(compare(nested("If"), load)) == [("wrong", "sin", "tanh")]


def test_a_baseline_knows_refused_nodes_and_fusions(cnn):
    def load(path, **troubles):
        picky.load(path, **troubles)
        return faulty.bad_fusion(path)

    known = {"baseline": "known.toml"}
    assert compare(cnn, load, known | {"update_baseline": True}, MaxPool="refuse").passed
    report = compare(cnn, load, known, MaxPool="refuse")
    assert report.passed and not report.gone
    assert findings(report) == [("refused", "pool"), ("wrong", "conv2", "add")]
    assert not compare(cnn, load, known, MaxPool="refuse", Gemm="refuse").passed
    assert not compare(cnn, load, known, MaxPool="panic").passed


def test_a_sum_that_is_the_same_untouched_is_no_fusion_fault():
    def load(path):
        names = [value.name for value in onnx.load(path).graph.output]

        def run(feeds):
            size = np.abs(feeds["x"])
            total = np.cumsum(size, dtype=np.float32)[-1:].reshape(1, 1)
            values = {"a": size, "sum": total, "y": np.sqrt(total)}
            return {name: values[name] for name in names}

        return run

    nodes = [step("Abs", "a", "x"), step("ReduceSum", "sum", "a"), step("Sqrt", "y", "sum")]
    trace = recorded(nodes, {"x": np.full((1024, 1024), 0.1, np.float32)})
    assert not compare(trace, load).backend_faults


def test_a_model_that_amplifies_rounding_is_no_fusion_fault():
    def load(path):
        names = [value.name for value in onnx.load(path).graph.output]
        # Each form of the model rounds the first node its own way.
        toward = np.float32(np.inf if len(names) > 1 else -np.inf)

        def run(feeds):
            values = {"exp": np.nextafter(np.exp(feeds["x"]), toward)}
            values["large"] = values["exp"] * np.float32(3e6)
            values["y"] = np.sin(values["large"])
            return {name: values[name] for name in names}

        return run

    nodes = [step("Exp", "exp", "x"), step("Mul", "large", "exp", "c"), step("Sin", "y", "large")]
    report = compare(recorded(nodes, {"x": normal(32, 32)}, weights={"c": np.float32(3e6)}), load)
    assert report.passed and any("would not show" in note for note in report.notes)


def open_sizes(nodes, shape, **weights):
    model = make_model(nodes, {"x": normal(*shape)}, weights=weights)
    del model.graph.value_info[:]
    model.graph.output[0].type.tensor_type.ClearField("shape")
    for dim, name in zip(model.graph.input[0].type.tensor_type.shape.dim[1:], "hw", strict=True):
        dim.dim_param = name
    return tracediff.record(model, inputs={"x": normal(*shape)})


@pytest.mark.parametrize("shape", [(3, 4, 6), (3, 4, 4)])
def test_a_shape_kept_from_the_first_run_is_found(shape):
    nodes = [
        step("Shape", "shape", "x"),
        step("Reshape", "flat", "x", "rows"),
        step("Reshape", "y", "flat", "shape"),
    ]
    trace = open_sizes(nodes, shape, rows=[3, -1])
    assert compare(trace).passed
    report = compare(trace, picky.stale_shape)
    assert findings(report) == [("wrong", "shape")]
    assert report.backend_faults[0].when == "second run"


def test_a_node_that_is_wrong_only_on_another_shape_is_found(cnn):
    report = tracediff.compare(cnn, runtime=faulty.wrong_past_one)
    assert report.exit_status == 1 and report.backend_faults[0].when == "second shape"


def test_a_random_model_whose_runs_differ_passes():
    def load(path):
        model = onnx.load(path)
        model.graph.node[0].attribute.append(
            helper.make_attribute("seed", float(len(model.graph.output)))
        )
        return partial(picky.run_onnxruntime, model)

    nodes = [step("RandomNormalLike", "noise", "x"), step("Add", "y", "x", "noise")]
    assert compare(recorded(nodes, {"x": normal(8, 8)}), load).passed


def test_every_repro_fails_on_the_backend(cnn):
    Path("layout.py").write_text(
        """
import onnx
from tests.runtimes import picky

def load(path):
    # Tanh misreads the layout that an Add before it leaves.
    ops = [node.op_type for node in onnx.load(path).graph.node]
    return picky.load(path, MaxPool="refuse", **({"Tanh": "wrong"} if "Add" in ops else {}))
"""
    )
    result = tracediff_command("repro", "--runtime", "layout:load", "-o", "bug")
    folders = {path.name: path for path in Path("bug").iterdir()}
    assert set(folders) == {"3_MaxPool_pool", "6_Tanh_tanh"} and "these 2 nodes" in result.stdout
    for folder in folders.values():
        assert tracediff.compare(folder, runtime="layout:load").exit_status == 1
        assert tracediff.compare(folder, runtime=picky.load).passed


def test_a_widened_repro_keeps_only_the_nodes_that_its_fault_needs(cnn):
    Path("elsewhere").mkdir()
    Path("elsewhere/layout.py").write_text(
        """
import onnx
from tests.runtimes import picky

def load(path):
    ops = [node.op_type for node in onnx.load(path).graph.node]
    return picky.load(path, **({"Tanh": "wrong"} if "MaxPool" in ops else {}))
"""
    )
    tracediff_command("repro", "--runtime", "elsewhere/layout.py:load", "-o", "bug")
    nodes = onnx.load("bug/6_Tanh_tanh/model.onnx").graph.node
    assert [each.op_type for each in nodes] == ["MaxPool", "Tanh"]

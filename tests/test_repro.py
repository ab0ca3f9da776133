"""`tracediff repro`: each folder is a valid test case that shows its cause."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import tracediff
from tests.support.backend import run_backend, run_onnxruntime, write_dump
from tests.support.cli import tracediff_command
from tests.support.models import make_model, node, normal, small_cnn

TWO_FAULTS = {"conv1_out": lambda y, *_: y * 2, "tanh_out": lambda y, x: x}


def repro(model, feeds, tensors, *flags):
    tracediff.record(model, feeds, "model.h5")
    write_dump(Path("dump"), tensors)
    return tracediff_command("repro", "model.h5", "dump", "-o", "bug", *flags)


def checked_folders(result):
    """By folder name: the model, its inputs and its outputs, all shown to be a valid case."""
    assert result.returncode == 0, result.stdout + result.stderr
    found = {}
    for folder in sorted(Path("bug").iterdir()):
        assert str(folder) in result.stdout
        onnx.checker.check_model(folder / "model.onnx", full_check=True)
        model = onnx.load(folder / "model.onnx")
        manifest = json.loads((folder / "inputs.json").read_text())
        inputs, outputs = (
            {
                tensor.name: numpy_helper.to_array(tensor)
                for tensor in (onnx.load_tensor(folder / path) for path in manifest[role])
            }
            for role in ("inputs", "outputs")
        )
        computed = run_onnxruntime(model, inputs)
        assert list(computed) == list(outputs)
        for name, value in outputs.items():
            np.testing.assert_allclose(computed[name], value, 1e-4, 1e-5, strict=True)
        recorded = tracediff.record(folder)
        for name, value in outputs.items():
            np.testing.assert_array_equal(recorded[name], value)
        found[folder.name] = model, inputs, outputs
    return found


def ops(model):
    return [entry.op_type for entry in model.graph.node]


def value(name, shape, element=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, element, shape)


def test_each_cause_gets_a_folder_with_the_backends_own_inputs():
    model, feeds = small_cnn()
    tensors = run_backend(model, feeds, TWO_FAULTS)
    folders = checked_folders(repro(model, feeds, tensors))
    assert list(folders) == ["1_Conv_conv1", "6_Tanh_tanh"]
    conv, _, _ = folders["1_Conv_conv1"]
    assert [weight.name for weight in conv.graph.initializer] == ["w1", "b1"]
    tanh, inputs, _ = folders["6_Tanh_tanh"]
    assert ops(tanh) == ["Tanh"]
    np.testing.assert_array_equal(inputs["add_out"], tensors["add_out"])

    assert "agrees" in tracediff_command("record", "-m", "bug/6_Tanh_tanh").stdout
    assert not tracediff.compare("bug/6_Tanh_tanh", run_backend(tanh, inputs, TWO_FAULTS))


def test_a_fused_region_is_cut_whole():
    model, feeds = small_cnn()
    tensors = run_backend(model, feeds, {"conv2_out": lambda y, *_: y + 1})
    del tensors["conv2_out"], tensors["add_out"]
    ((region, inputs, outputs),) = checked_folders(repro(model, feeds, tensors)).values()
    assert ops(region) == ["Conv", "Add", "Tanh"]
    assert (list(inputs), list(outputs)) == (["pool_out"], ["tanh_out"])


def test_omitted_inputs_several_outputs_a_wrong_shape_and_awkward_names():
    feeds = {"x": normal(4, 6)}
    nodes = [
        node("Clip", ["x", "", "high"], ["clipped"], name="../../CON: <é>"),
        node("Split", ["clipped"], ["left", "right"], axis=1, num_outputs=2),
        node("Transpose", ["left"], ["turned"], name="t" * 300),
    ]
    model = make_model(nodes, feeds, ["turned", "right"], {"high": np.float32(0.5)})
    faults = dict.fromkeys(("clipped", "left", "right"), lambda y, *_: y + 1)
    tensors = run_backend(model, feeds, faults | {"turned": lambda y, x: y[:2]})
    clip, split, transpose = checked_folders(repro(model, feeds, tensors)).items()
    assert (clip[0], clip[1][0].graph.node[0].input) == ("1_Clip_CON", ["x", "", "high"])
    assert (split[0], list(split[1][2])) == ("2_Split", ["left", "right"])
    assert len(transpose[0]) == 80
    assert transpose[1][2]["turned"].shape == (3, 4)


def branch(op, *reads):
    return helper.make_graph([node(op, reads, [op])], op, [], [value(op, [5])])


def test_a_subgraph_keeps_its_captures_and_external_weights():
    feeds = {"x": normal(5), "flag": np.array(True)}
    branches = {"then_branch": branch("Mul", "a", "w"), "else_branch": branch("Neg", "x")}
    nodes = [node("Relu", ["x"], ["a"]), node("If", ["flag"], ["y"], **branches)]
    model = make_model(nodes, feeds, weights={"w": normal(5, seed=1)})
    tensors = {"a": np.maximum(feeds["x"], 0), "y": normal(5, seed=2)}
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.bin", size_threshold=0)
    result = repro("m.onnx", feeds, tensors)
    Path("m.bin").unlink()
    ((cut, inputs, _),) = checked_folders(result).values()
    assert (ops(cut), set(inputs)) == (["If"], {"flag", "a", "x"})


def with_function():
    body = [node("Softmax", ["in"], ["soft"], name="inner"), node("Neg", ["soft"], ["out"])]
    function = helper.make_function(
        "local", "Block", ["in"], ["out"], body, [helper.make_opsetid("", 20)]
    )
    feeds = {"x": normal(3, 5)}
    call = node("Block", ["x"], ["y"], name="call", domain="local")
    return make_model([call], feeds, domains=["local"], functions=[function]), feeds


@pytest.mark.parametrize(("wrong", "op"), [("y", "Block"), ("call/soft", "Softmax")])
def test_a_local_function_or_a_node_inside_it(wrong, op):
    model, feeds = with_function()
    tensors = {wrong: tracediff.record(model, feeds)[wrong] * 3}
    ((cut, _, _),) = checked_folders(repro(model, feeds, tensors)).values()
    assert ops(cut) == [op]
    assert len(cut.functions) == (op == "Block")


@pytest.mark.parametrize(("inner", "op"), [("squashed", "Tanh"), ("next", "If")])
def test_a_cause_in_every_iteration_of_a_loop_gets_one_folder(inner, op):
    branches = {"then_branch": branch("Add", "squashed", "x"), "else_branch": branch("Abs", "x")}
    body = helper.make_graph(
        [
            node("Tanh", ["state"], ["squashed"], name="squash"),
            node("Identity", ["going"], ["still"]),
            node("If", ["going"], ["next"], name="choose", **branches),
        ],
        "body",
        [
            value("i", [], TensorProto.INT64),
            value("going", [], TensorProto.BOOL),
            value("state", [5]),
        ],
        [value("still", [], TensorProto.BOOL), value("next", [5])],
    )
    feeds = {"x": normal(5)}
    loop = node("Loop", ["trips", "go", "x"], ["y"], name="loop", body=body)
    model = make_model([loop], feeds, weights={"trips": np.int64(3), "go": np.array(True)})
    trace = tracediff.record(model, feeds)
    tensors = {name: trace[name] for name in trace if "branch" not in name}
    for iteration in range(3):
        tensors[f"loop/body[{iteration}]/{inner}"] = normal(5, seed=iteration + 1)
    result = repro(model, feeds, tensors)
    ((cut, _, outputs),) = checked_folders(result).values()
    assert (ops(cut), list(outputs)) == ([op], [f"loop/body[0]/{inner}"])
    assert "and 2 more tensors of that node" in result.stdout


def test_a_live_runtime(tmp_path):
    model, feeds = small_cnn()
    tracediff.record(model, feeds, "model.h5")
    (tmp_path / "faulty.py").write_text(
        "from tracediff.backends.runtimes.onnxruntime import load as right\n"
        "def load(path):\n"
        "    run = right(path)\n"
        "    return lambda feeds: {**run(feeds), 'softmax_out': run(feeds)['softmax_out'] * 2}\n"
    )
    pytest.importorskip("onnxruntime")
    result = tracediff_command("repro", "model.h5", "--runtime", "faulty:load", "-o", "bug")
    assert list(checked_folders(result)) == ["10_Softmax_softmax"]


def test_a_withdrawn_cause_gets_no_folder():
    feeds = {"x": normal(4, 6)}
    nodes = [node("Exp", ["x"], ["e"]), node("Neg", ["e"], ["a"]), node("Sqrt", ["e"], ["b"])]
    model = make_model(nodes, feeds, ["a", "b"])
    tensors = run_backend(model, feeds, {"e": lambda y, x: y * 2})
    del tensors["e"]
    assert list(checked_folders(repro(model, feeds, tensors))) == ["2_Neg"]


def test_nothing_is_overwritten_unasked():
    model, feeds = small_cnn()
    tensors = run_backend(model, feeds, TWO_FAULTS)
    mine = Path("bug/6_Tanh_tanh/test_data_set_0/input_1.pb")
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    refused = repro(model, feeds, tensors)
    assert (refused.returncode, mine.read_text()) == (2, "mine")
    assert "--force" in refused.stderr
    assert not Path("bug/1_Conv_conv1").exists()
    assert len(checked_folders(repro(model, feeds, tensors, "--force"))) == 2
    assert not mine.exists()


def test_no_cause_and_no_comparison_write_nothing():
    model, feeds = small_cnn()
    right = repro(model, feeds, run_backend(model, feeds))
    assert (right.returncode, "No node is a cause" in right.stdout) == (0, True)
    Path("dump/softmax_out.npy").unlink()
    partial = tracediff_command("repro", "model.h5", "dump", "-o", "bug")
    assert (partial.returncode, "went uncompared" in partial.stderr) == (2, True)
    assert not Path("bug").exists()


def test_a_golden_trace_is_refused():
    model, feeds = small_cnn()
    tracediff.record(model, feeds, "golden.h5", outputs_only=True)
    write_dump(Path("dump"), run_backend(model, feeds, TWO_FAULTS))
    result = tracediff_command("repro", "golden.h5", "dump", "-o", "bug")
    assert (result.returncode, "outputs only" in result.stderr) == (2, True)


def test_a_finding_of_many_nodes_gets_one_folder():
    names = ["x", "a", "b", "c", "d"]
    nodes = [node("Tanh", [read], [made], made) for read, made in pairwise(names)]
    nodes.append(node("Neg", ["d"], ["y"], "last"))
    feeds = {"x": normal(8, 8)}
    model = make_model(nodes, feeds)
    faults = dict.fromkeys(["a", "b", "c", "d", "y"], lambda y, x: y * 2)
    result = repro(model, feeds, run_backend(model, feeds, faults))
    assert list(checked_folders(result)) == ["1_Tanh_a", "5_Neg_last"]
    assert "and 3 more nodes like it" in result.stdout

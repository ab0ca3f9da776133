"""Verdicts on a small CNN run by onnxruntime."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import tracediff
from tests.support.backend import run_backend
from tests.support.cli import tracediff_command
from tests.support.models import make_model, normal, small_cnn

MODEL, FEEDS = small_cnn()


@pytest.fixture
def trace():
    return tracediff.record(MODEL, FEEDS)


def doubled(value, *_):
    return value * 2


def verdicts(report):
    return {tensor.node.name: tensor.verdict for tensor in report.tensors}


def causes(report):
    return [cause.node.name for cause in report.causes]


def without(tensors, *nodes):
    return {name: value for name, value in tensors.items() if name[:-4] not in nodes}


def test_a_correct_backend_matches_everywhere(trace):
    report = tracediff.assert_matches(trace, run_backend(MODEL, FEEDS))
    assert set(verdicts(report).values()) == {"match"}
    assert report.drift[0].difference.relative < 1e-5


@pytest.mark.parametrize("node", [node.name for node in MODEL.graph.node])
def test_only_the_faulty_node_is_blamed(trace, node):
    actual = run_backend(MODEL, FEEDS, {f"{node}_out": doubled})
    report = tracediff.compare(trace, actual, on_failure="continue")
    assert causes(report) == [node]
    assert report.exit_status == 1
    assert {t.origin for t in report.tensors if t.verdict == "inherited"} <= {f"{node}_out"}


def test_continue_finds_both_faults_and_terminate_reads_nothing_past_the_first(trace):
    actual = run_backend(MODEL, FEEDS, {"relu1_out": doubled, "dense_out": doubled})
    read = set()

    class Watched(Mapping):
        __iter__, __len__, __contains__ = actual.__iter__, actual.__len__, actual.__contains__

        def __getitem__(self, name):
            read.add(name)
            return actual[name]

    report = tracediff.compare(trace, Watched())
    assert (causes(report), report.not_reached) == (["relu1"], 8)
    assert read == {"conv1_out", "relu1_out"}
    assert causes(tracediff.compare(trace, actual, "continue")) == ["relu1", "dense"]


def test_a_finding_counts_the_wrong_elements_and_shows_the_worst(trace):
    def fault(value, *_):
        value[0, 1, 2, 3] += 1
        value[0, 0, 0, 0] += 0.5
        return value

    (cause,) = tracediff.compare(trace, run_backend(MODEL, FEEDS, {"conv2_out": fault})).causes
    assert (cause.mismatch.wrong, cause.mismatch.total) == (2, 240)
    assert cause.mismatch.worst.index == (0, 1, 2, 3)
    assert cause.mismatch.worst.actual == pytest.approx(cause.mismatch.worst.expected + 1, abs=1e-5)


def test_a_tensor_that_is_wrong_only_in_the_dump_does_not_blame_its_readers(trace):
    actual = run_backend(MODEL, FEEDS, {"conv1_out": doubled})
    actual["pool_out"] = actual["pool_out"] + 1
    assert causes(tracediff.compare(trace, actual, "continue")) == ["conv1", "pool"]


def test_a_wrong_shape_is_a_cause(trace):
    actual = run_backend(MODEL, FEEDS)
    actual["conv2_out"] = actual["conv2_out"][:, :, 1:]
    report = tracediff.compare(trace, actual, "continue")
    assert causes(report) == ["conv2"]
    assert "[1,8,5,5]" in report.causes[0].mismatch.form


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_the_first_nan_or_infinity_is_the_cause_and_its_spread_is_not(trace, poison):
    def fault(value, *_):
        value[0, 0, 3, 3] = poison
        return value

    actual = run_backend(MODEL, FEEDS, {"conv1_out": fault})
    assert causes(tracediff.compare(trace, actual, "continue")) == ["conv1"]


def test_a_fused_region_passes_and_is_blamed_as_one(trace):
    fused = "conv2", "add"
    report = tracediff.compare(trace, without(run_backend(MODEL, FEEDS), *fused))
    assert report.passed
    assert report.counts["missing"] == 2
    faulty = without(run_backend(MODEL, FEEDS, {"conv2_out": lambda v, *_: v * 1.001}), *fused)
    (cause,) = tracediff.compare(trace, faulty, "continue").causes
    assert [node.name for node in (*cause.region, cause.node)] == ["conv2", "add", "tanh"]


def test_a_fault_in_an_undumped_node_with_two_readers_is_one_cause(trace):
    actual = without(run_backend(MODEL, FEEDS, {"pool_out": doubled}), "pool")
    report = tracediff.compare(trace, actual, "continue")
    assert causes(report) == ["conv2"]
    assert verdicts(report)["add"] == "unchecked"


def test_outputs_alone_are_judged_by_replaying_the_whole_graph(trace):
    def output(faults):
        return {"softmax_out": run_backend(MODEL, FEEDS, faults)["softmax_out"]}

    assert tracediff.compare(trace, output({}), replay_all=True).passed
    assert tracediff.compare(trace, output({"conv1_out": lambda v, *_: v * 1.01})).exit_status == 1


def test_an_uncompared_output_passes_only_if_allowed(trace):
    partial = without(run_backend(MODEL, FEEDS), "softmax")
    assert tracediff.compare(trace, partial).exit_status == 2
    assert tracediff.compare(trace, partial, allow_partial=True).passed
    with pytest.raises(AssertionError, match="softmax_out"):
        tracediff.assert_matches(trace, partial)


def test_other_inputs_are_named(trace):
    other = {"image": FEEDS["image"][:, ::-1, ::-1].copy()}
    actual = run_backend(MODEL, other)
    told = tracediff.compare(trace, actual | other, "continue")
    assert (told.exit_status, told.causes) == (2, [])
    assert "other inputs" in told.problems[0]
    guessed = tracediff.compare(trace, actual, "continue")
    assert not guessed.passed
    assert any("other inputs" in note for note in guessed.notes)


def test_a_fixed_tolerance_replaces_the_rule(trace):
    actual = run_backend(MODEL, FEEDS, {"conv2_out": lambda v, *_: v + np.float32(1e-3)})
    assert tracediff.compare(trace, actual, atol=1e-2).passed
    assert causes(tracediff.compare(trace, actual, "continue", decimal=4)) == ["conv2"]
    assert not tracediff.compare(trace, run_backend(MODEL, FEEDS), atol=0).passed


def test_a_selection_judges_its_tensors_and_the_outputs(trace):
    actual = run_backend(MODEL, FEEDS)
    assert [*verdicts(tracediff.compare(trace, actual, op_types="Conv"))] == [
        "conv1", "conv2", "softmax",
    ]  # fmt: skip
    assert [*verdicts(tracediff.compare(trace, actual, only="a*"))] == ["add", "average", "softmax"]
    assert len(tracediff.compare(trace, actual, every=4).tensors) == 4
    with pytest.raises(tracediff.TracediffError, match="matches no tensor"):
        tracediff.compare(trace, actual, op_types="LSTM")


@pytest.mark.parametrize("factor", [2, 1.0002])
def test_a_fault_outside_the_selection_still_fails_the_output(trace, factor):
    actual = run_backend(MODEL, FEEDS, {"tanh_out": lambda v, *_: v * np.float32(factor)})
    report = tracediff.compare(trace, actual, op_types="Conv")
    assert (report.exit_status, report.causes) == (1, [])
    assert "tanh" in report.failures[0]


def test_the_table_gives_both_values_at_the_largest_difference(trace):
    actual = run_backend(MODEL, FEEDS)
    actual["softmax_out"][0, 3] += 0.25
    statistics = tracediff.compare(trace, actual, table=True).tensors[-1].statistics
    assert statistics.largest.index == (0, 3)
    assert statistics.mean_difference == pytest.approx(0.05, rel=1e-4)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_reduction_that_drops_its_axis_is_no_convention_of_the_dump(axis):
    feeds = {"x": normal(6, 10)}
    nodes = [
        make_node("Neg", ["x"], ["a"]),
        make_node("ReduceMax", ["a"], ["b"], axes=[axis]),
        make_node("Neg", ["b"], ["c"]),
    ]
    model = make_model(nodes, feeds, opset=13)
    actual = run_backend(model, feeds, {"b": lambda value, *_: value.squeeze()})
    report = tracediff.compare(model, actual, "continue", inputs=feeds)
    assert [cause.name for cause in report.causes] == ["b"]


def blamed(nodes, feeds, faults, outputs=None, weights=None, dropped=()):
    model = make_model(nodes, feeds, outputs, weights)
    tensors = run_backend(model, feeds, faults)
    actual = {name: value for name, value in tensors.items() if name not in dropped}
    report = tracediff.compare(tracediff.record(model, feeds), actual, "continue")
    return [cause.name for cause in report.causes]


def test_a_wrong_shape_excuses_no_later_fault():
    nodes = [make_node("Neg", ["x"], ["a"]), make_node("ArgMax", ["a"], ["b"])]
    faults = {"a": lambda v, *_: v[1:], "b": lambda v, *_: v + 7}
    assert blamed(nodes, {"x": normal(4, 5)}, faults) == ["a", "b"]


def test_a_nan_does_not_excuse_a_wrong_size():
    nodes = [make_node("Neg", ["x"], ["a"]), make_node("Shape", ["a"], ["b"])]
    faults = {"a": lambda v, *_: v * np.nan, "b": lambda v, *_: v + 1}
    assert blamed(nodes, {"x": normal(4, 5)}, faults) == ["a", "b"]


def test_a_fault_that_fades_along_undumped_nodes_is_one_cause():
    chain = [("Neg", "x", "a"), ("Exp", "a", "first"), ("Relu", "a", "b"), ("Sin", "b", "second")]
    chain += [("Sign", "b", "c"), ("Cos", "c", "faded")]
    nodes = [make_node(op, [read], [made]) for op, read, made in chain]
    outputs = ["first", "second", "faded"]
    found = blamed(nodes, {"x": normal(4, 5)}, {"a": doubled}, outputs, dropped=["a", "b", "c"])
    assert found == ["first"]


@pytest.mark.parametrize("mask", [[1, 1, 1, 1, 1, 1, 0, 0], [1, 1, 0]])
def test_another_mask_or_length_is_taken_for_other_inputs(mask):
    feeds = {"mask": np.array([1] * 7 + [0])}
    model = make_model([make_node("Cast", ["mask"], ["y"], to=1)], feeds)
    report = tracediff.compare(tracediff.record(model, feeds), {"y": np.float32(mask)})
    assert "other inputs" in str(report)


def test_a_difference_at_an_operator_with_no_reference_does_not_pass(tmp_path):
    feeds = {"x": normal(4, 5)}
    nodes = [make_node("Own", ["x"], ["a"], domain="mine"), make_node("Relu", ["a"], ["y"])]
    onnx.save(make_model(nodes, feeds, domains=["mine"]), tmp_path / "own.onnx")
    ops = "import tracediff\ntracediff.register_operator('Own', lambda x: x * 2)\n"
    (tmp_path / "ops.py").write_text(ops)
    tracediff_command("record", "-m", "own.onnx", "--ops", "ops.py", "-o", "own.h5", cwd=tmp_path)
    trace = tracediff.open_trace(tmp_path / "own.h5")
    assert tracediff.compare(trace, dict(trace)).passed
    report = tracediff.compare(trace, {name: value * 2 for name, value in trace.items()})
    assert report.exit_status == 2
    assert "--ops" in report.problems[0]


def test_exact_arithmetic_on_a_drifted_input_passes_without_onnx(tmp_path):
    feeds, weights = {"x": normal(1, 4, 8, 8)}, {"bias": normal(8, seed=1), "k": np.float32(3)}
    nodes = [make_node("Add", ["x", "bias"], ["a"]), make_node("Mul", ["a", "k"], ["b"])]
    nodes.append(make_node("MaxPool", ["b"], ["y"], kernel_shape=[2, 2]))
    model = make_model(nodes, feeds, weights=weights)
    tracediff.record(model, feeds, "t.h5")
    one_step = {"a": lambda value, *_: np.nextafter(value, np.float32(9))}
    np.savez("dump.npz", **run_backend(model, feeds, one_step))
    assert passes_and_imports_onnx() == (True, False)


def test_a_transformer_s_replays_need_no_onnx_and_still_find_a_fault():
    feeds = {"x": normal(6, 128) + np.float32(7)}
    weights = {"scale": normal(128, seed=1), "w": normal(128, 256, seed=2, scale=0.1)}
    nodes = [
        make_node("Exp", ["x"], ["large"]),
        make_node("Sin", ["large"], ["drifted"]),  # It turns one step into a large drift.
        make_node("LayerNormalization", ["drifted", "scale"], ["normal"], epsilon=1e-3),
        make_node("MatMul", ["normal", "w"], ["both"]),
        make_node("Split", ["both"], ["left", "right"], axis=1, num_outputs=2),
        make_node("Tanh", ["left"], ["gate"]),
        make_node("Softmax", ["right"], ["scores"]),
        make_node("Mul", ["gate", "scores"], ["y"]),
    ]
    model = make_model(nodes, feeds, weights=weights)
    tracediff.record(model, feeds, "t.h5").close()
    one_step = {"large": lambda value, *_: np.nextafter(value, np.float32(0))}
    np.savez("dump.npz", **run_backend(model, feeds, one_step))
    replayed = [t.name for t in tracediff.compare("t.h5", "dump.npz").tensors if t.local_error]
    assert {"normal", "both", "scores"} <= set(replayed)
    assert passes_and_imports_onnx() == (True, False)
    for name in "normal", "both", "right", "scores":
        faults = one_step | {name: lambda value, *_: value * np.float32(1.0002)}
        report = tracediff.compare("t.h5", run_backend(model, feeds, faults), "continue")
        assert [cause.name for cause in report.causes] == [name]


def passes_and_imports_onnx():
    code = "import sys, tracediff; report = tracediff.compare('t.h5', 'dump.npz'); "
    code += "print(report.passed, 'onnx' in sys.modules)"
    environment = os.environ | {"PYTHONPATH": str(Path(tracediff.__file__).parents[1])}
    words = subprocess.check_output([sys.executable, "-c", code], env=environment).split()
    return tuple(word == b"True" for word in words)

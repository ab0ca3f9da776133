"""A conversion's drift, and the ranking of its nodes."""

import itertools
import tracemalloc

import numpy as np
import onnx
import pytest

import tracediff
from tests.runtimes.conversions.converting import compare, quantize_dynamic, record, to_fp16
from tests.support.cli import tracediff_command
from tests.support.models import make_model, node, normal


def test_a_massive_activation_does_not_hide_ruined_tokens():
    feeds = {"x": normal(16, 128), "z": normal(16, 128, seed=1)}
    feeds["x"][0, 0], feeds["z"][:, :2] = 3000, (20, -20)
    nodes = [
        node("MatMul", ["x", "w"], ["a"], name="a"),
        node("MatMul", ["z", "w"], ["b"], name="b"),
    ]
    model = make_model(nodes, feeds, ["a", "b"], {"w": normal(128, 64, seed=2)})
    report = compare(model, quantize_dynamic(model), inputs=feeds)
    assert [tensor.node.name for tensor in report.ranking] == ["a", "b"]
    assert report.keep_float32 == ["a"] and report.drift[0].difference.relative < 0.05
    assert not report.causes and "a is more than half wrong" in report.failures[0]


def test_fewer_nodes_are_measured_where_the_outputs_hardly_move(monkeypatch):
    monkeypatch.setattr("tracediff.workflows.conversion.advice._BUDGET_IF_FAINT", 0)
    nodes = [
        node("MatMul", [f"h{at}", f"w{at}"], [f"h{at + 1}"], name=f"d{at}") for at in range(12)
    ]
    weights = {f"w{at}": normal(32, 32, seed=at, scale=0.2) for at in range(12)}
    model, trace = record(nodes, {"h0": normal(4, 32)}, weights)
    for converted, count in (to_fp16(model), 8), (quantize_dynamic(model), 12):
        ranking = compare(trace, converted).ranking
        assert len(ranking) == 12 and sum(t.effect is not None for t in ranking) == count


def test_an_error_that_the_model_damps_ranks_below_a_smaller_one():
    weights = {"noisy": normal(32, 32, seed=1), "plain": normal(32, 32, seed=2)}
    weights["noisy"][0, 0], weights["damping"] = 100, np.float32(1e-3)
    nodes = [
        node("MatMul", ["x", "noisy"], ["a"], name="damped"),
        node("Mul", ["a", "damping"], ["small"]),
        node("MatMul", ["x", "plain"], ["b"], name="direct"),
        node("Add", ["small", "b"], ["y"]),
    ]
    model, trace = record(nodes, {"x": normal(8, 32)}, weights)
    direct, damped = compare(trace, quantize_dynamic(model)).ranking
    assert direct.node.name == "direct" and direct.local_error < damped.local_error / 4
    assert direct.effect == pytest.approx(direct.local_error, rel=0.3)


@pytest.fixture
def decoder():
    nodes = [
        node("Tanh", ["x"], ["present.0.key"], name="key"),
        node("MatMul", ["present.0.key", "w"], ["logits"], name="head"),
    ]
    feeds = {"x": normal(1, 20, 32)}
    model = make_model(nodes, feeds, ["present.0.key", "logits"], {"w": normal(32, 50, seed=1)})
    quantize_dynamic(model)
    return tracediff.record(model, feeds, "t.h5")


def test_logits_come_first_with_top_1_and_kl(decoder):
    with tracediff.record("dynamic.onnx", decoder.inputs) as quantised:
        ours, theirs = (np.exp(run["logits"].astype(float)) for run in (decoder, quantised))
    ours, theirs = (odds / odds.sum(-1, keepdims=True) for odds in (ours, theirs))
    drift = compare(decoder, "dynamic.onnx").drift[0]
    assert drift.output == "logits" and drift.top_1 == np.mean(ours.argmax(-1) == theirs.argmax(-1))
    assert drift.kl == pytest.approx((ours * np.log(ours / theirs)).sum(-1).mean())


@pytest.mark.parametrize(("limit", "status"), [("0.05", 0), ("0.001", 1), ("-1", 2)])
def test_max_drift_gates_and_the_last_line_gives_the_drift(decoder, limit, status):
    result = tracediff_command("compare", "t.h5", "dynamic.onnx", "--max-drift", limit)
    assert result.returncode == status
    if status < 2:
        last = result.stdout.splitlines()[-1]
        assert "logits is 0." in last and "top-1 agreement" in last and "KL" in last


@pytest.mark.parametrize("convert", [to_fp16, quantize_dynamic])
@pytest.mark.parametrize("selection", ["TopK", "NonMaxSuppression"])
def test_indices_get_agreement(convert, selection):
    weights = {"wc": normal(64, 20, seed=1, scale=0.2), "wb": normal(64, 4, seed=2, scale=0.1)}
    nodes = [node("MatMul", ["x", "wc"], ["c"]), node("Sigmoid", ["c"], ["scores"])]
    if selection == "TopK":
        weights |= {"flat": [1, -1], "k": [100]}
        nodes += [
            node("Reshape", ["scores", "flat"], ["f"]),
            node("TopK", ["f", "k"], ["v", "chosen"]),
        ]
    else:
        weights |= {"most": [20], "overlap": np.float32([0.5]), "least": np.float32([0.9])}
        limits = ["most", "overlap", "least"]
        nodes += [
            node("MatMul", ["x", "wb"], ["b"]),
            node("Sigmoid", ["b"], ["boxes"]),
            node("Transpose", ["scores"], ["s"], perm=[0, 2, 1]),
            node(selection, ["boxes", "s", *limits], ["chosen"], center_point_box=1),
        ]
    for step in nodes:
        step.name = step.output[0]
    model, trace = record(nodes, {"x": normal(1, 150, 64)}, weights)
    report = compare(trace, convert(model))
    assert report.passed and 0.8 < report.drift[-1].agreement <= 1, str(report)


def test_the_converted_models_tensors_are_not_all_held():
    # Far more than the 64 MiB that may wait for the writer's thread.
    x, names = normal(256, 1024), ["x", *(f"h{number}" for number in range(240))]
    nodes = [node("Sin", [a], [b]) for a, b in itertools.pairwise(names)]
    model, trace = record(nodes, {"x": x})
    onnx.save(model, "same.onnx")
    compare(trace, "same.onnx")  # Imports take memory too.
    tracemalloc.start()
    try:
        assert compare(trace, "same.onnx").passed
        assert tracemalloc.get_traced_memory()[1] < len(nodes) * x.nbytes * 0.5
    finally:
        tracemalloc.stop()

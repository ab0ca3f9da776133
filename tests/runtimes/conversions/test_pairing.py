"""Tensors pair by structure and values where names are absent or mislead."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import tracediff
from tests.runtimes.conversions.converting import (
    blamed,
    compare,
    copy_of,
    quantize,
    quantize_dynamic,
    record,
    rescale,
    to_fp16,
)
from tests.support.models import make_model, node, normal

FEEDS = {"x": normal(6, 16)}


def transformer(spelt_out=False, slip=None):
    """Two blocks, as two exporters might write them. `slip` changes one node's operator."""
    nodes, weights = [], {"quarter": 0.25, "half": 0.5, "one": 1, "root": 2**0.5}
    weights = {name: np.float32(value) for name, value in weights.items()}

    def step(name, op, *inputs, **attributes):
        op, attributes = (slip[1], slip[2]) if slip and slip[0] == name else (op, attributes)
        nodes.append(node(op, list(inputs), [name], name=name, **attributes))
        return name

    def project(name, x):
        weights[f"{name}.w"] = normal(16, 16, seed=len(weights), scale=0.25)
        return step(name, "MatMul", x, f"{name}.w")

    x = "x"
    for at in "ab":
        q, k, v = (project(at + part, x) for part in "qkv")
        if spelt_out:
            q, k = step(at + "q2", "Mul", q, "half"), step(at + "k2", "Mul", k, "half")
        else:
            q = step(at + "q4", "Mul", q, "quarter")
        scores = step(at + "scores", "MatMul", q, step(at + "kt", "Transpose", k))
        mixed = step(at + "mixed", "MatMul", step(at + "softmax", "Softmax", scores), v)
        x = step(at + "sum", "Add", x, mixed)
        up = project(at + "up", x)
        if spelt_out:
            erf = step(at + "erf", "Erf", step(at + "div", "Div", up, "root"))
            both = step(at + "both", "Mul", up, step(at + "plus", "Add", erf, "one"))
            gelu = step(at + "gelu", "Mul", both, "half")
        else:
            gelu = step(at + "gelu", "Gelu", up)
        x = step(at + "out", "Add", x, step(at + "tanh", "Tanh", project(at + "down", gelu)))
    return make_model(nodes, FEEDS, weights=weights)


def renumbered(model, start=0):
    """A copy whose names are counters, so that two such copies use them for other tensors."""
    model = copy_of(model)
    graph = model.graph
    inner = [name for step in graph.node for name in step.output]
    inner += [weight.name for weight in graph.initializer]
    names = {name: f"val_{number}" for number, name in enumerate(inner, start)}
    for step in graph.node:
        step.name = ""
        step.input[:] = [names.get(name, name) for name in step.input]
        step.output[:] = [names.get(name, name) for name in step.output]
    for value in (*graph.output, *graph.initializer):
        value.name = names[value.name]
    del graph.value_info[:]
    return model


@pytest.mark.parametrize("start", [1, 2, 3, 1000])
@pytest.mark.parametrize(("one", "other"), [(False, False), (False, True), (True, False)])
def test_two_exports_of_one_model_pass(start, one, other):
    report = compare(
        renumbered(transformer(one)), renumbered(transformer(other), start), inputs=FEEDS
    )
    assert report.passed, str(report)
    assert len(report.tensors) - report.counts["missing"] >= 22


@pytest.mark.parametrize("spelt_out", [False, True])
@pytest.mark.parametrize(
    "slip",
    [
        ("asoftmax", "Softmax", {"axis": 0}),
        ("asum", "Sub", {}),
        ("atanh", "Softsign", {}),
        ("bsoftmax", "Sigmoid", {}),
        ("btanh", "Relu", {}),
    ],
)
def test_one_changed_node_is_one_cause(spelt_out, slip):
    report = compare(transformer(), renumbered(transformer(spelt_out, slip)), inputs=FEEDS)
    assert blamed(report) == [slip[0]] and not report.causes[0].region, str(report)


@pytest.mark.parametrize("convert", [copy_of, to_fp16, quantize_dynamic])
@pytest.mark.parametrize("culprit", [None, "av", "aup", "bdown"])
def test_a_conversion_of_another_export(convert, culprit):
    other = transformer(spelt_out=True)
    if culprit:
        other = rescale(other, f"{culprit}.w", 1.5)
    report = compare(transformer(), renumbered(convert(other)), inputs=FEEDS)
    assert blamed(report) == [culprit] * bool(culprit), str(report)


def test_a_quantised_model_without_names(cnn):
    sound = quantize("cnn.onnx")
    report = compare(cnn, renumbered(sound))
    assert report.passed and report.counts["missing"] == 1, str(report)
    assert blamed(compare(cnn, renumbered(rescale(sound, "w2_scale", 2)))) == ["conv2"]


def test_two_weights_that_changed_places_are_both_causes():
    other = transformer()
    query, key = other.graph.node[:2]
    query.input[1], key.input[1] = key.input[1], query.input[1]
    assert blamed(compare(transformer(), other, inputs=FEEDS)) == ["aq", "ak"]


def test_a_fault_that_the_next_node_hides_is_still_a_cause():
    nodes = [node("Add", ["x", "shift"], ["h"], name="shift"), node("Softmax", ["h"], ["y"])]
    model, trace = record(nodes, FEEDS, {"shift": np.float32(1)})
    assert blamed(compare(trace, rescale(model, "shift", 2))) == ["shift"]


def test_a_fault_that_leaves_the_label_as_it_is_needs_no_name():
    nodes = [
        node("Mul", ["x", "gain"], ["h"], name="gain"),
        node("Tanh", ["h"], ["t"]),
        node("ArgMax", ["t"], ["y"]),
    ]
    model, trace = record(nodes, FEEDS, {"gain": np.float32(0.5)})
    assert blamed(compare(trace, renumbered(rescale(model, "gain", 0.5)))) == ["gain"]


def body(name, op, inputs=(), outputs=()):
    start = inputs[-1].name if inputs else "x"
    nodes = [
        node("MatMul", [start, "w"], [f"{name}1"], name=f"{name}_dense"),
        node(op, [f"{name}1"], [f"{name}2"], name=f"{name}_act"),
        node("Tanh", [f"{name}2"], [f"{name}3"], name=f"{name}_tanh"),
    ]
    result = helper.make_tensor_value_info(f"{name}3", TensorProto.FLOAT, [6, 16])
    return helper.make_graph(nodes, name, inputs, [*outputs, result])


def branching(op="Relu"):
    branches = {"then_branch": body("then", op), "else_branch": body("else", op)}
    feeds = FEEDS | {"flag": np.array(True)}
    nodes = [node("If", ["flag"], ["y"], name="choice", **branches)]
    return make_model(nodes, feeds, weights={"w": normal(16, 16, seed=1, scale=0.3)}), feeds


def test_a_fault_in_a_branch_is_blamed_on_its_node():
    model, feeds = branching()
    report = compare(model, branching("LeakyRelu")[0], inputs=feeds)
    assert blamed(report) == ["then_act"]
    assert any("else_branch of choice (3 nodes) was not taken" in note for note in report.notes)


def test_a_branch_is_quantised_and_ranked():
    model, feeds = branching()
    sound = quantize_dynamic(model, extra_options={"EnableSubgraph": True})
    report = compare(model, sound, inputs=feeds)
    assert (
        report.passed and report.ranking[0].node.name == "then_dense" and report.ranking[0].effect
    )
    assert blamed(compare(model, rescale(sound, "w_scale", 2), inputs=feeds)) == ["then_dense"]
    assert compare(model, sound, inputs=feeds, runtime="onnxruntime").exit_status == 2


def in_a_branch(nodes, results, feeds, weights):
    """A model whose If runs `nodes` either way, as a merged decoder's does."""
    infos = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in results]
    branch = helper.make_graph(nodes, "branch", [], infos)
    outputs = [f"out_{name}" for name in results]
    choice = node("If", ["flag"], outputs, name="choice", then_branch=branch, else_branch=branch)
    feeds = feeds | {"flag": np.array(True)}
    return make_model([choice], feeds, outputs=outputs, weights=weights), feeds


def test_a_branch_is_ranked_as_the_same_nodes_are_outside_it():
    weights = {f"w{at}": normal(16, 16, seed=at, scale=0.3) for at in range(4)}
    nodes = [
        node("MatMul", [f"h{at - 1}" if at else "x", f"w{at}"], [f"h{at}"], name=f"dense{at}")
        for at in range(4)
    ]
    effects = []
    for model, feeds in (
        (make_model(nodes, FEEDS, weights=weights), FEEDS),
        in_a_branch(nodes, ["h3"], FEEDS, weights),
    ):
        converted = quantize_dynamic(model, extra_options={"EnableSubgraph": True})
        report = compare(model, converted, inputs=feeds)
        assert report.passed
        effects.append({tensor.node.name: tensor.effect for tensor in report.ranking})
    assert len(effects[0]) == 4 and effects[1] == pytest.approx(effects[0])


def test_a_branch_may_return_a_rounded_copy_of_a_tensor_that_it_also_reads():
    weights = {"w": normal(16, 16, scale=0.3), "scale": np.float32(0.04), "zero": np.int8(0)}
    last = node("Tanh", ["key"], ["y"], name="tanh")
    plain = [node("MatMul", ["x", "w"], ["key"], name="dense"), last]
    rounded = [
        node("MatMul", ["x", "w"], ["exact"], name="dense"),
        node("QuantizeLinear", ["exact", "scale", "zero"], ["codes"]),
        node("DequantizeLinear", ["codes", "scale", "zero"], ["key"]),
        last,
    ]
    (model, feeds), (converted, _) = (
        in_a_branch(nodes, ["y", "key"], FEEDS, weights) for nodes in (plain, rounded)
    )
    assert compare(model, converted, inputs=feeds).passed


def test_the_drift_of_noise_that_is_drawn_in_a_branch_is_not_judged():
    (model, feeds), (converted, _) = (
        in_a_branch([node("RandomNormalLike", ["x"], [name], name="draw")], [name], FEEDS, {})
        for name in ("noise", "renamed")
    )
    report = compare(model, converted, inputs=feeds)
    assert not report.failures and not report.causes
    assert any("depends on a random operator" in note for note in report.notes)


def test_a_fault_in_a_loop_is_blamed_on_its_node():
    def looping(op):
        info = helper.make_tensor_value_info
        going = info("going", TensorProto.BOOL, [])
        inputs = [info("turn", TensorProto.INT64, []), going, info("h", TensorProto.FLOAT, [6, 16])]
        loop = node("Loop", ["turns", "", "x"], ["y"], body=body("step", op, inputs, [going]))
        return make_model([loop], FEEDS, weights={"turns": 3, "w": normal(16, 16, scale=0.3)})

    assert compare(looping("Relu"), looping("Relu"), inputs=FEEDS).counts["missing"] == 0
    assert set(blamed(compare(looping("Relu"), looping("Elu"), inputs=FEEDS))) == {"step_act"}


def test_an_invalid_conversion_is_named_as_such():
    model, trace = record([node("Add", ["x", "b"], ["y"], name="add")], FEEDS, {"b": normal(16)})
    model = copy_of(model)
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(normal(16, dtype="f2"), "b"))
    with pytest.raises(tracediff.TracediffError, match=r"converted model .* not a valid .* add"):
        compare(trace, model)

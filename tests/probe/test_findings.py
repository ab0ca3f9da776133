"""What a probe finds in a backend with a planted fault, and what it leaves alone."""

import itertools

import numpy as np
import onnx
import pytest

import tracediff
from tests.probe import faulty
from tests.probe.faulty import with_faults
from tests.support.models import make_model, node, normal, small_cnn

X = {"x": normal(4, 16)}


def alone(op, feeds=X, weights=None, **attributes):
    nodes = [node(op, [*feeds, *(weights or ())], ["y"], **attributes)]
    return make_model(nodes, feeds, weights=weights, opset=18)


def statuses(report):
    return {operator.op: operator.status for operator in report.operators}


def last_of_a_tie(right, x, axis=0, keepdims=1, select_last_index=0):
    return x.shape[axis] - 1 - np.flip(x, axis).argmax(axis, keepdims=bool(keepdims))


def one_pass_variance(right, x, scale, axis=-1, epsilon=1e-5, **_):
    axes = tuple(range(axis % x.ndim, x.ndim))
    variance = (x * x).mean(axes, keepdims=True) - x.mean(axes, keepdims=True) ** 2
    return np.where(variance < -epsilon, np.nan, right).astype(right.dtype)


def through(dtype):
    return lambda right, *_: (
        right.astype(dtype).astype(np.int64) if right.dtype == np.int64 else right
    )


def stale_tail(right, x):
    if x.ndim and x.shape[-1] > 16 and x.shape[-1] % 4:
        right[..., -1] = x[..., -1]
    return right


INTEGERS = {"x": np.arange(12).reshape(3, 4), "z": np.arange(12).reshape(3, 4)}
DORMANT = {
    "negative indices": (
        alone("Gather", weights={"i": np.array([0, 2, 1])}),
        faulty.negative_is_zero,
    ),
    "ties": (alone("ArgMax", axis=1), last_of_a_tie),
    "halves": (alone("Round"), lambda y, x: np.where(abs(x % 1) == 0.5, x + np.sign(x) / 2, y)),
    "values up to 100": (
        alone("Softplus"),
        lambda y, x: np.where(x > 88, np.inf, y).astype(y.dtype),
    ),
    "constant rows": (
        alone("LayerNormalization", {"x": normal(4, 256)}, {"g": normal(256)}),
        one_pass_variance,
    ),
    "integers past 2^31": (alone("Add", INTEGERS), through(np.int32)),
    "integers past 2^24": (alone("Max", INTEGERS), through(np.float32)),
    "uint8": (
        alone("Add", INTEGERS),
        lambda y, a, b: np.where(y < a, 255, y).astype(y.dtype) if y.dtype == np.uint8 else y,
    ),
    "17": (alone("Tanh"), stale_tail),
}


@pytest.mark.parametrize("need", DORMANT)
def test_a_dormant_fault_is_found_from_the_model_alone(need):
    model, fault = DORMANT[need]
    op = model.graph.node[0].op_type
    runtime = with_faults(**{op: fault})
    assert tracediff.probe(model, runtime=runtime, cases=0).passed
    report = tracediff.probe(model, runtime=runtime, output="bug")
    assert (report.exit_status, statuses(report)) == (1, {op: "wrong"})
    findings = report.operators[0].findings
    assert need == "ties" or any(need in [*f.needs, f.case[-4:-2]] for f in findings), str(report)
    for finding in findings:
        assert finding.explanation and not finding.models
        assert not tracediff.compare(finding.repro, runtime=runtime).passed
    assert tracediff.compare(findings[0].repro, runtime=faulty.correct).passed


def test_failures_of_one_kind_are_one_small_finding():
    model, _ = DORMANT["negative indices"]
    (finding,) = tracediff.probe(model, runtime=faulty.gather, output="bug").findings
    assert (finding.needs, finding.repro) == (["negative indices"], "bug/Gather_1")
    assert finding.cases > 1 and finding.cause.mismatch.total <= 8


def test_a_sound_backend_passes_on_a_model_and_its_patterns():
    report = tracediff.probe(small_cnn()[0], runtime=faulty.correct, cases=10)
    assert report.passed and set(statuses(report).values()) == {"right"}, str(report)
    assert report.pattern_counts["right"] > 20 and not report.patterns
    (conv,) = (operator for operator in report.operators if operator.op == "Conv")
    assert conv.counts["right"] > 20


def test_a_recurrent_state_near_zero_keeps_the_absolute_error_of_its_gates():
    weights = {"w": normal(1, 5, 3), "r": normal(1, 5, 5, scale=0.1)}
    feeds = {"x": normal(4, 2, 3, scale=1e-4)}
    model = alone("RNN", feeds, weights, hidden_size=5)
    assert tracediff.probe(model, runtime=faulty.correct, inputs=feeds, cases=0).passed
    runtime = with_faults(RNN=lambda right, *inputs, **attributes: right + np.float32(1e-4))
    assert not tracediff.probe(model, runtime=runtime, inputs=feeds, cases=0).passed


def test_a_scalar_bool_may_be_held_in_an_integer():
    runtime = with_faults(IsNaN=lambda right, x: right.astype(np.int32))
    assert tracediff.probe(
        alone("IsNaN", {"x": normal(1)[0, ...]}), runtime=runtime, cases=0
    ).passed


def test_one_missing_operator_hides_nothing_and_is_ranked_by_its_models():
    chain = [node("Erf", ["x"], ["e"]), node("Sin", ["e"], ["s"]), node("Cos", ["s"], ["y"])]
    onnx.save(make_model(chain, X), "chain.onnx")
    onnx.save(alone("Sin"), "sine.onnx")
    runtime = with_faults(Erf=faulty.refuse, Sin=faulty.refuse, Cos=lambda right, x: -right)
    report = tracediff.probe(["chain.onnx", "sine.onnx"], runtime=runtime, cases=5)
    assert statuses(report) == {"Cos": "wrong", "Erf": "refused", "Sin": "refused"}
    missing = [(operator.op, operator.blocks) for operator in report.missing]
    assert missing == [("Sin", ["chain", "sine"]), ("Erf", ["chain"])]
    assert report.operators[0].findings[0].models == ["chain"] and not report.patterns
    assert "no such operator here" in report.operators[1].explanation


def test_a_refused_variation_is_listed_but_a_refused_node_blocks_its_model():
    def no_pads(right, x, pads=(), **_):
        return faulty.refuse() if any(pads) else right

    feeds, runtime = {"x": normal(1, 2, 6, 6)}, with_faults(MaxPool=no_pads)
    plain = tracediff.probe(alone("MaxPool", feeds, kernel_shape=[3, 3]), runtime=runtime, cases=20)
    assert any("pads" in words for r in plain.operators[0].refusals for words in r.examples)
    assert "refused" not in [finding.status for finding in plain.findings]
    padded = alone("MaxPool", feeds, kernel_shape=[3, 3], pads=[1] * 4)
    report = tracediff.probe(padded, runtime=runtime, cases=0)
    assert statuses(report) == {"MaxPool": "refused"} and report.missing and not report.passed


def test_a_near_miss_of_a_fusion_is_a_pattern():
    nodes = [node("MatMul", ["x", "w"], ["p"]), node("Add", ["p", "b"], ["y"])]
    model = make_model(nodes, X, weights={"w": normal(16, 32), "b": normal(32)})
    assert tracediff.compare(model, runtime=faulty.first_bias_only).passed
    report = tracediff.probe(model, runtime=faulty.first_bias_only, output="bug")
    assert statuses(report) == {"Add": "right", "MatMul": "right"} and report.exit_status == 1
    (pattern,) = report.patterns
    assert (pattern.ops, pattern.status) == (["MatMul", "Add"], "wrong")
    assert (pattern.needs, pattern.repro) == (
        ["a constant of shape [n,1] in Add"],
        "bug/MatMul_Add_1",
    )
    assert not tracediff.compare(pattern.repro, runtime=faulty.first_bias_only).passed


def test_a_node_that_is_wrong_only_beside_another_is_no_faulty_operator():
    report = tracediff.probe(alone("LeakyRelu", alpha=0.1), runtime=faulty.merges_like_nodes)
    assert statuses(report) == {"LeakyRelu": "right"} and report.exit_status == 1
    assert [pattern.ops for pattern in report.patterns] == [["LeakyRelu", "LeakyRelu"]]


def test_what_no_operator_could_get_right_is_reported_once():
    nodes = [node("Neg", ["x"], ["n"]), node("Add", ["n", "z"], ["y"])]
    report = tracediff.probe(make_model(nodes, INTEGERS), runtime=faulty.holds_int32)
    assert statuses(report) == {"Add": "right", "Identity": "wrong", "Neg": "right"}
    assert report.findings[0].needs == ["int64", "integers past 2^31"]


def test_a_failure_that_does_not_come_again_is_neither_blamed_nor_passed():
    calls = itertools.count()
    runtime = with_faults(Sin=lambda right, x: right + (next(calls) == 0))
    report = tracediff.probe(alone("Sin"), runtime=runtime, cases=5)
    assert (report.exit_status, report.findings) == (2, [])
    assert "not when they were run again" in report.problems[0]


def test_a_shortcut_is_shown_apart_with_the_words_that_accept_it():
    def in_halves(right, x, w):
        halves = (value.astype(np.float16).astype(x.dtype) for value in (x, w))
        return np.matmul(*halves).astype(np.float16).astype(x.dtype)

    model, runtime = alone("MatMul", weights={"w": normal(16, 8)}), with_faults(MatMul=in_halves)
    report = tracediff.probe(model, runtime=runtime, cases=0)
    assert (statuses(report), report.exit_status) == ({"MatMul": "right"}, 1)
    assert report.accept[0] == "--precision" and " ".join(report.accept) in str(report)
    assert tracediff.probe(model, runtime=runtime, cases=0, precision=report.accept[1]).passed


def test_a_crash_and_a_hang_end_one_case_each():
    report = tracediff.probe(alone("Relu"), runtime="tests.probe.faulty:aborts")
    (finding,) = report.findings
    assert (finding.status, finding.needs) == ("crashed", ["an empty axis"])
    assert report.operators[0].counts["right"] > 30
    feeds = {"x": np.arange(4, dtype=np.int8)}
    report = tracediff.probe(
        alone("Neg", feeds), runtime="tests.probe.faulty:sleeps", cases=0, timeout=2
    )
    assert statuses(report) == {"Neg": "hung"} and report.missing


def test_a_backend_that_keeps_taking_memory_is_ended(monkeypatch):
    monkeypatch.setattr("tracediff.backends.hangs._MOST_GROWTH", 20 * 2**20)
    model = alone("Neg", {"x": np.arange(4, dtype=np.int8)})
    report = tracediff.probe(model, runtime="tests.probe.faulty:allocates", cases=0)
    assert statuses(report) == {"Neg": "hung"} and "memory" in report.operators[0].explanation


def test_nodes_inside_bodies_and_functions_are_probed():
    def branch(op):
        output = onnx.helper.make_tensor_value_info(op, onnx.TensorProto.FLOAT, [4, 16])
        return onnx.helper.make_graph([node(op, ["x"], [op])], op, [], [output])

    choice = node("If", ["c"], ["y"], then_branch=branch("Sin"), else_branch=branch("Cos"))
    model = make_model([choice], X | {"c": np.array(True)})
    report = tracediff.probe(model, runtime=faulty.correct, inputs=X | {"c": np.array(True)})
    assert statuses(report) == {"If": "right", "Sin": "right"}
    assert report.operators[0].cases > 2


def test_tract_computes_softplus_by_its_formula():
    tract = pytest.importorskip("tract")
    if not tract.version().startswith("0.23"):
        pytest.skip("the fault is known in tract 0.23")
    report = tracediff.probe(alone("Softplus"), runtime="tract")
    assert statuses(report) == {"Softplus": "wrong"}


def test_a_withheld_output_is_unchecked_and_blocks_no_model():
    def load(path):
        shapes = {n.output[0] for n in onnx.load(path).graph.node if n.op_type == "Shape"}
        run = faulty.correct(path)
        return lambda feeds: {name: v for name, v in run(feeds).items() if name not in shapes}

    nodes = [node("Shape", ["x"], ["shape"]), node("Reshape", ["x", "shape"], ["y"])]
    report = tracediff.probe(make_model(nodes, X, opset=18), runtime=load, cases=4)
    assert statuses(report) == {"Reshape": "right", "Shape": "unchecked"}
    assert report.exit_status == 2 and not report.missing

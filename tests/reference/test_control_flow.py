import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tracediff
from tests.reference.bodies import BOOL, FLOAT, INT64, doubling_loop, graph, record_and_replay
from tests.reference.differential import SETTINGS, assert_model_agrees, run_reference
from tests.support.backend import run_onnxruntime
from tests.support.models import make_model, node, normal
from tracediff.models.model import Model
from tracediff.reference import limits
from tracediff.reference.evaluator import Reference

flags = st.lists(st.sampled_from([0, 1]), min_size=2, max_size=2)


def running_total():
    nodes = [node("Mul", ["a", "b"], ["product"]), node("Add", ["total", "product"], ["sum"])]
    nodes.append(node("Neg", ["sum"], ["minus"]))
    inputs = [(name, FLOAT, [3]) for name in ("total", "a", "b")]
    return graph(nodes, inputs, [(name, FLOAT, [3]) for name in ("sum", "minus", "product")])


@pytest.mark.parametrize(
    ("trips", "condition", "stop"),
    [(3, True, 99), (3, None, 99), (None, True, 2), (9, True, 1), (0, True, 9), (3, False, 9)],
)
def test_loop(trips, condition, stop):
    model, feeds = doubling_loop(trips, condition, stop)
    assert_model_agrees(model, feeds)
    record_and_replay(model, feeds)


def test_a_loop_with_only_a_trip_count_ignores_its_condition():
    assert len(run_reference(*doubling_loop(4, None, stop=0))["all"]) == 4


def test_a_loop_of_no_trips_finds_undeclared_shapes():
    model, feeds = doubling_loop(0)
    model.graph.node[0].attribute[0].g.output[2].ClearField("type")
    empty = run_reference(model, feeds)["all"]
    assert (empty.dtype, empty.shape) == (np.float32, (0, 2, 3))


def test_inner_tensors_are_recorded_with_scope_and_iteration():
    model, feeds = doubling_loop(2)
    trace = record_and_replay(model, feeds)
    names = ["i", "going", "state", "doubled", "next", "again"]
    inner = [f"loop1/body[{iteration}]/{name}" for iteration in (0, 1) for name in names]
    assert list(trace) == ["loop1/body/two", *inner, "last", "all"]
    np.testing.assert_allclose(trace["loop1/body[1]/doubled"], 6 * feeds["x"], rtol=1e-6)
    add = trace.producers["loop1/body[1]/next"]
    assert (add.name, add.scope, add.position) == ("add", "loop1/body[1]/", 0)
    assert add.inputs == ("loop1/body[1]/doubled", "x")
    assert trace.producers["loop1/body[1]/state"].inputs == ("loop1/body[0]/next",)


def test_a_body_carries_on_with_what_the_visitor_returns():
    model, feeds = doubling_loop(2)

    def visit(step, inputs, outputs):
        return [np.zeros_like(outputs[0])] if step.outputs == ("loop1/body[0]/next",) else outputs

    outputs = Reference(Model.from_proto(model)).run(feeds, visit)
    np.testing.assert_array_equal(outputs["last"], feeds["x"])


def test_an_error_of_the_visitor_is_not_blamed_on_the_loop():
    model, feeds = doubling_loop()

    def visit(step, inputs, outputs):
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        Reference(Model.from_proto(model)).run(feeds, visit)


def test_a_body_input_hides_an_outer_name():
    inputs = [("i", INT64, []), ("go", BOOL, []), ("x", FLOAT, [1])]
    body = graph([node("Add", ["x", "x"], ["twice"])], inputs, ["go", "twice"])
    feeds = {"n": np.array(3), "x": np.float32([1])}
    model = make_model([node("Loop", ["n", "", "x"], ["y"], body=body)], feeds)
    assert record_and_replay(model, feeds)["y"].tolist() == [8]


def test_scopes_nest_and_unnamed_owners_take_their_output():
    def choice(output):
        branches = {
            key: graph([node(op, ["state", "x"], [key[:4]])], [], [(key[:4], FLOAT, [2])])
            for key, op in (("then_branch", "Add"), ("else_branch", "Sub"))
        }
        return node("If", ["first"], [output], name="same", **branches)

    body = graph(
        [node("Less", ["i", "one"], ["first"]), choice("a"), choice("b")],
        [("i", INT64, []), ("go", BOOL, []), ("state", FLOAT, [2])],
        [("go", BOOL, []), ("a", FLOAT, [2]), ("b", FLOAT, [2])],
    )
    feeds = {"n": np.array(2), "x": normal(2), "one": np.array(1)}
    model = make_model([node("Loop", ["n", "", "x"], ["y", "ys"], body=body)], feeds)
    trace = record_and_replay(model, feeds)
    assert [name for name in trace if "branch" in name] == [
        "y/body[0]/a/then_branch/then",
        "y/body[0]/b/then_branch/then",
        "y/body[1]/a/else_branch/else",
        "y/body[1]/b/else_branch/else",
    ]
    np.testing.assert_array_equal(trace["ys"], [2 * feeds["x"], feeds["x"]])


@SETTINGS
@given(st.integers(9, 23), st.integers(1, 4), flags, flags, flags, flags)
def test_scan(opset, length, in_axes, in_directions, out_axes, out_directions):
    feeds = {"start": normal(3)}
    for seed, (name, axis) in enumerate(zip("xy", in_axes, strict=True)):
        feeds[name] = np.moveaxis(normal(length, 3, seed=seed), 0, axis)
    sign = -1 if opset >= 11 else 1
    scan = node(
        "Scan", list(feeds), ["last", "minuses", "products"], body=running_total(),
        num_scan_inputs=2,
        scan_input_axes=[sign * axis for axis in in_axes],
        scan_input_directions=in_directions,
        scan_output_axes=[sign * axis for axis in out_axes],
        scan_output_directions=out_directions,
    )  # fmt: skip
    model = make_model([scan], feeds, opset=opset)
    assert_model_agrees(model, feeds)
    record_and_replay(model, feeds).close()


def test_scan_8_has_batches_with_lengths():
    feeds = {"lengths": np.array([4, 2]), "start": normal(2, 3)}
    feeds |= {"x": normal(2, 4, 3, seed=1), "y": normal(2, 4, 3, seed=2)}
    attributes = {"body": running_total(), "num_scan_inputs": 2, "directions": [0, 1]}
    scan = node("Scan", list(feeds), ["last", "minuses", "products"], name="scan", **attributes)
    model = make_model([scan], feeds, opset=8)
    assert_model_agrees(model, feeds)
    trace = record_and_replay(model, feeds)
    np.testing.assert_array_equal(trace["scan/body[1,0]/b"], feeds["y"][1, 1])


def test_sequence_map():
    feeds = {"x": normal(3, 2), "bias": normal(2, seed=1)}
    inputs = [("row", FLOAT, [2]), ("b", FLOAT, [2])]
    body = graph([node("Add", ["row", "b"], ["sum"])], inputs, [("sum", FLOAT, [2])])
    nodes = [
        node("SplitToSequence", ["x"], ["rows"], keepdims=0),
        node("SequenceMap", ["rows", "bias"], ["sums"], name="map", body=body),
    ]
    model = make_model(nodes, feeds)
    assert_model_agrees(model, feeds)
    trace = record_and_replay(model, feeds)
    np.testing.assert_array_equal(trace["map/body[2]/sum"], feeds["x"][2] + feeds["bias"])


def test_a_dump_without_inner_tensors_passes():
    model, feeds = doubling_loop()
    trace = tracediff.record(model, inputs=feeds, path="loop.h5")
    assert tracediff.compare(trace, run_onnxruntime(model, feeds)).passed


def test_a_loop_that_cannot_end_is_refused_before_it_starts():
    with pytest.raises(tracediff.TracediffError, match=r"loop1 .* more than 100,000 iterations"):
        run_reference(*doubling_loop(2**63 - 1, None))


def test_a_loop_that_does_not_end_is_stopped(monkeypatch):
    monkeypatch.setattr(limits, "MOST_ITERATIONS", 20)
    assert len(run_reference(*doubling_loop(None, True, stop=19))["all"]) == 20
    with pytest.raises(tracediff.TracediffError, match="more than 20 iterations"):
        run_reference(*doubling_loop(None, True, stop=20))


def test_an_endless_loop_is_not_recorded_up_to_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "MOST_ITERATIONS", 1200)
    model, feeds = doubling_loop(None, True, stop=10**9)
    scopes = set()
    with pytest.raises(tracediff.TracediffError, match="more than 1,200 iterations"):
        Reference(Model.from_proto(model)).run(feeds, lambda n, _, y: scopes.add(n.scope) or y)
    assert "loop1/body[1100]/" not in scopes


def test_an_inner_failure_names_its_scope():
    model, feeds = doubling_loop()
    model.graph.node[0].attribute[0].g.node[1].op_type = "MatMul"
    with pytest.raises(tracediff.TracediffError, match=r"node loop1/body\[0\]/add \(MatMul\) on"):
        run_reference(model, feeds)

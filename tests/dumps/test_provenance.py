import numpy as np
import pytest

import tracediff
from tests.dumps.writers import nhwc
from tests.support.backend import write_dump
from tests.support.models import make_model, node, normal
from tracediff.sources.dumps.open import open_dump
from tracediff.sources.dumps.provenance import Provenance

STORED, COMMAND, RUNTIME = Provenance


def shapes_are_undone(case, tensors, provenance, **options):
    source = open_dump(tensors, case.trace, provenance=provenance, **options)
    return all([source[name].shape == case.trace[name].shape for name in tensors]), source  # noqa: C419


@pytest.mark.parametrize("change", [np.ravel, nhwc, lambda value: value[0]])
def test_the_nearer_the_backend_the_more_a_convention_needs(case_of, change):
    feeds = {"x": normal(1, 3, 4, 5)}
    case = case_of(make_model([node("Sin", ["x"], ["a"]), node("Cos", ["a"], ["y"])], feeds), feeds)
    both = {name: change(value) for name, value in case.right.items()}
    one = {"y": both["y"]}
    assert [shapes_are_undone(case, both, p)[0] for p in Provenance] == [True, True, False]
    assert [shapes_are_undone(case, one, p)[0] for p in Provenance] == [True, False, False]
    _, earlier = shapes_are_undone(case, both, COMMAND)
    assert shapes_are_undone(case, one, COMMAND, earlier=earlier)[0]


def test_a_lost_broadcast_that_is_handed_on_is_no_convention_of_a_command(case_of):
    feeds = {"x": normal(8)}
    nodes = [node("Mul", ["one", "x"], ["a"]), node("Sin", ["a"], ["b"]), node("Cos", ["b"], ["y"])]
    case = case_of(make_model(nodes, feeds, weights={"one": np.ones((1, 1), "f")}), feeds)
    flat = {name: value[0] for name, value in case.right.items()}
    assert open_dump(flat, case.trace, provenance=COMMAND)["a"].shape == (8,)


def test_a_runtime_may_narrow_its_integers_but_not_drop_an_axis():
    feeds = {"x": normal(1, 10)}
    model = make_model([node("ArgMax", ["x"], ["y"], axis=1, keepdims=1)], feeds)

    def status(keepdims):
        def run(feeds):
            return {"y": feeds["x"].argmax(1, keepdims=keepdims).astype(np.int32)}

        return tracediff.compare(model, runtime=lambda path: run).exit_status

    assert (status(keepdims=True), status(keepdims=False)) == (0, 1)


def test_a_scalar_bool_may_be_held_in_int32():
    feeds = {"x": np.array(2, np.float32)}
    nodes = [node("Equal", ["x", "x"], ["same"]), node("Not", ["same"], ["other"])]
    model = make_model(nodes, feeds, ["same", "other"])
    dump = {"same": np.array(1, np.int32), "other": np.array(0, np.int32)}
    assert tracediff.compare(model, dump, inputs=feeds).passed


def test_outputs_that_no_node_makes_pair_by_name_and_for_a_command_by_position(case_of, tmp_path):
    feeds, weights = {"x": normal(4)}, {"w": normal(4, seed=1)}
    case = case_of(make_model([node("Relu", ["x"], ["y"])], feeds, ["y", "w", "x"], weights), feeds)
    values = {"y": np.ones(4, "f"), "w": np.zeros(4, "f"), "x": feeds["x"]}
    numbered = {f"output_{index}": value for index, value in enumerate(values.values())}
    for tensors, provenance in ((values, STORED), (numbered, COMMAND)):
        dump = write_dump(tmp_path / provenance.name, tensors)
        source = open_dump(dump, case.trace, provenance=provenance)
        assert all(np.array_equal(source[name], value) for name, value in values.items())
    assert np.array_equal(case.trace["w"], weights["w"])

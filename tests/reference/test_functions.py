import numpy as np
import onnx
import pytest
from onnx import AttributeProto, helper

import tracediff
from tests.reference.bodies import FLOAT, call, function, graph, record_and_replay, with_functions
from tests.reference.differential import assert_model_agrees, run_reference
from tests.support.models import make_model, node, normal

FEEDS = {"x": normal(2, 3, 4)}


def linked(proto, name, source, kind=AttributeProto.FLOAT):
    proto.attribute.append(AttributeProto(name=name, ref_attr_name=source, type=kind))
    return proto


def test_linked_and_default_attributes_in_any_order_of_definition():
    slope = helper.make_attribute("slope", 0.5)
    leak = linked(node("LeakyRelu", ["a"], ["b"]), "alpha", "slope")
    functions = [
        function(
            "Outer",
            ["a"],
            ["b"],
            [linked(call("Leak", ["a"], ["b"]), "slope", "s")],
            attributes=["s"],
        ),
        function("Leak", ["a"], ["b"], [leak], attribute_protos=[slope]),
    ]
    nodes = [
        call("Outer", ["x"], ["given"], name="call1", s=0.25),
        call("Outer", ["x"], ["default"], name="call2"),
    ]
    trace = record_and_replay(with_functions(nodes, FEEDS, functions, ["given", "default"]), FEEDS)
    x = FEEDS["x"]
    np.testing.assert_array_equal(trace["given"], np.maximum(x, x / 4))
    np.testing.assert_array_equal(trace["default"], np.maximum(x, x / 2))
    inner = trace.producers["call1/b/b"]
    assert (inner.inputs, inner.attributes) == (("x",), {"alpha": 0.25})


def test_attributes_and_omitted_inputs_reach_into_bodies():
    branch = graph(
        [
            linked(node("Constant", [], ["top"]), "value_float", "top"),
            node("Clip", ["a", "low", "top"], ["c"]),
        ],
        [],
        [("c", FLOAT, None)],
    )
    nodes = [node("If", ["flag"], ["b"], then_branch=branch, else_branch=branch)]
    limit = function("Limit", ["flag", "a", "low"], ["b"], nodes, attributes=["top"])
    feeds = FEEDS | {"flag": np.array(True)}
    model = with_functions([call("Limit", ["flag", "x"], ["y"], top=0.5)], feeds, [limit])
    np.testing.assert_array_equal(record_and_replay(model, feeds)["y"], np.minimum(feeds["x"], 0.5))


def test_overloads():
    functions = [
        function("F", ["a"], ["b"], [node(op, ["a"], ["b"])], overload=op) for op in ("Abs", "Neg")
    ]
    nodes = [call("F", ["x"], [op], overload=op) for op in ("Abs", "Neg")]
    assert_model_agrees(with_functions(nodes, FEEDS, functions, ["Abs", "Neg"]), FEEDS)


def test_a_function_keeps_its_own_opset_in_a_replay():
    old = function("Old", ["a"], ["b"], [node("Softmax", ["a"], ["b"])], opset=11)
    trace = record_and_replay(with_functions([call("Old", ["x"], ["y"])], FEEDS, [old]), FEEDS)
    np.testing.assert_allclose(trace["y"].sum(axis=(1, 2)), 1, rtol=1e-6)


def test_inner_names_never_collide_with_outer_ones():
    negate = function("F", ["a"], ["b"], [node("Neg", ["a"], ["b"])])
    nodes = [node("Abs", ["x"], ["f/b"]), call("F", ["f/b"], ["y"], name="f")]
    assert list(record_and_replay(with_functions(nodes, FEEDS, [negate]), FEEDS)) == [
        "f/b",
        "y/b",
        "y",
    ]


def test_the_inside_of_a_standard_operator_is_not_recorded():
    if not onnx.defs.has("GroupedMatMul"):
        pytest.skip("this onnx has no GroupedMatMul")
    feeds = {"x": normal(2, 3), "weights": normal(2, 3, 5), "groups": np.array([[0], [1]])}
    model = make_model([node("GroupedMatMul", list(feeds), ["y"])], feeds, opset=29)
    assert list(record_and_replay(model, feeds)) == ["y"]


def test_recursion_is_refused():
    functions = [function(a, ["a"], ["b"], [call(b, ["a"], ["b"])]) for a, b in ("FG", "GF")]
    model = make_model([call("F", ["x"], ["y"])], FEEDS, domains=["local"])
    model.functions.extend(functions)
    with pytest.raises(tracediff.TracediffError, match="function F calls itself"):
        run_reference(model, FEEDS)


@pytest.mark.parametrize(
    ("depth", "message"), [(30, "more than 2,000,000 nodes"), (400, "50 deep")]
)
def test_absurd_expansions_are_refused(depth, message):
    model = make_model([call(f"F{depth}", ["x"], ["y"])], FEEDS, domains=["local"])
    model.functions.append(function("F0", ["a"], ["c"], [node("Neg", ["a"], ["c"])]))
    for level in range(depth):
        nodes = [call(f"F{level}", ["a"], ["b"]), call(f"F{level}", ["b"], ["c"])]
        model.functions.append(function(f"F{level + 1}", ["a"], ["c"], nodes))
    with pytest.raises(tracediff.TracediffError, match=message):
        run_reference(model, FEEDS)

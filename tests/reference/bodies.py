"""Models with bodies and functions, and a check of what they record."""

import numpy as np
import onnx
from onnx import helper

import tracediff
from tests.reference.differential import assert_same
from tests.support.models import make_model, node, normal
from tracediff.reference.evaluator import Reference

FLOAT, INT64, BOOL = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.BOOL


def graph(nodes, inputs, outputs, weights=None):
    """An input or output is a name, or a name with an element type and a shape."""

    def declared(value):
        if isinstance(value, str):
            return onnx.ValueInfoProto(name=value)
        return helper.make_tensor_value_info(*value)

    tensors = [onnx.numpy_helper.from_array(v, name) for name, v in (weights or {}).items()]
    inputs, outputs = list(map(declared, inputs)), list(map(declared, outputs))
    return helper.make_graph(nodes, "body", inputs, outputs, tensors)


def function(name, inputs, outputs, nodes, opset=20, **fields):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, inputs, outputs, nodes, opsets, **fields)


def call(op, inputs, outputs, **attributes):
    return node(op, inputs, outputs, domain="local", **attributes)


def with_functions(nodes, feeds, functions, outputs=None):
    return make_model(nodes, feeds, outputs, domains=["local"], functions=functions)


def doubling_loop(trips=3, condition=True, stop=99):
    """Each iteration doubles `state` and adds the outer `x`, while its number is below `stop`."""
    body = graph(
        [
            node("Mul", ["state", "two"], ["doubled"], name="double"),
            node("Add", ["doubled", "x"], ["next"], name="add"),
            node("Less", ["i", "stop"], ["again"], name="test"),
        ],
        [("i", INT64, []), ("going", BOOL, []), ("state", FLOAT, [2, 3])],
        [("again", BOOL, []), ("next", FLOAT, [2, 3]), ("doubled", FLOAT, [2, 3])],
        {"two": np.array(2, np.float32)},
    )
    given = {"trips": trips, "condition": condition}
    feeds = {"x": normal(2, 3)} | {k: np.array(v) for k, v in given.items() if v is not None}
    inputs = [name if name in feeds else "" for name in given]
    loop = node("Loop", [*inputs, "x"], ["last", "all"], name="loop1", body=body)
    return make_model([loop], feeds, weights={"stop": np.array(stop)}), feeds


def record_and_replay(model, feeds):
    """The trace, after checking that each of its nodes replays from what came before it."""
    trace = tracediff.record(model, inputs=feeds, path="bodies.h5")
    reference = Reference(trace.model)
    known = {"": None, **trace.model.weights, **trace.inputs}
    for step in trace.nodes:
        inner = {}

        def visit(node, inputs, outputs, inner=inner):
            inner.update(zip(node.outputs, outputs, strict=True))
            return outputs

        inputs, captured = ([known[n] for n in names] for names in (step.inputs, step.captures))
        outputs = reference.run_node(step, inputs, captured, visit=visit)
        for name, value in inner.items():
            assert_same(value, known[name], rtol=0)
        for name, value in zip(step.outputs, outputs, strict=True):
            assert name not in known
            assert_same(value, trace[name], rtol=0)
            known[name] = value
    return trace

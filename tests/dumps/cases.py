"""A recorded model with a backend to run it, and checks of a report."""

from functools import cached_property

import numpy as np

import tracediff
from tests.support.backend import run_backend
from tests.support.models import make_model, node, normal

CONV1 = "/stem/conv.1/Conv_output_0"
RELU = "/stem/Relu_output_0"
CONV2 = "/block.0/conv/Conv_output_0"
SECOND_HALF = "/block.0/Split_output_1"
TANH = "/block.0/Tanh_output_0"
MASK = "/head/Greater_output_0"
INDEX = "onnx::ArgMax_7"


class Case:
    def __init__(self, model, feeds, path):
        self.model, self.feeds = model, feeds
        self.trace = tracediff.record(model, inputs=feeds, path=path)

    @cached_property
    def right(self):
        return self.run({})

    def run(self, faults):
        return run_backend(self.model, self.feeds, faults)

    def with_fault_in(self, name):
        return self.run({name: lambda right, *inputs: right * np.float32(1.01)})

    def compare(self, actual, **options):
        return tracediff.compare(self.trace, actual, on_failure="continue", **options)

    def assert_all_match(self, actual, **options):
        report = self.compare(actual, **options)
        assert verdicts(report) == dict.fromkeys(self.trace, "match"), report.notes
        assert report.passed, report.problems
        return report

    def assert_blames(self, name, actual, **options):
        report = self.compare(actual, **options)
        assert [cause.name for cause in report.causes] == [name], report.notes
        return report


def verdicts(report):
    return {tensor.name: tensor.verdict.value for tensor in report.tensors}


def result(report, name):
    return next(tensor for tensor in report.tensors if tensor.name == name)


def noted(report, words):
    return any(words in note for note in report.notes)


def exported_cnn():
    """Names as torch exports them; bool, int64, a scalar, two outputs and one cubic shape."""
    feeds = {"input.1": normal(1, 3, 12, 12)}
    weights = {
        "stem.weight": normal(4, 3, 3, 3, seed=1, scale=0.3),
        "block.weight": normal(12, 4, 3, 3, seed=2, scale=0.2),
        "head.weight": normal(6, 10, seed=3),
        "zero": np.float32(0),
    }

    def step(op, name, inputs, outputs=None, **attributes):
        return node(op, inputs, outputs or [f"{name}_output_0"], name=name, **attributes)

    halves = ["/block.0/Split_output_0", SECOND_HALF]
    nodes = [
        step("Conv", "/stem/conv.1/Conv", ["input.1", "stem.weight"], pads=[1] * 4),
        step("Relu", "/stem/Relu", [CONV1]),
        step("Conv", "/block.0/conv/Conv", [RELU, "block.weight"], pads=[1] * 4, strides=[2, 2]),
        step("Split", "/block.0/Split", [CONV2], halves, axis=1, num_outputs=2),
        step("Add", "/block.0/Add", halves, ["17"]),
        step("Tanh", "/block.0/Tanh", ["17"]),
        step("GlobalAveragePool", "/head/Pool", [TANH]),
        step("Flatten", "/head/Flatten", ["/head/Pool_output_0"]),
        step("MatMul", "/head/MatMul", ["/head/Flatten_output_0", "head.weight"], ["logits"]),
        step("Greater", "/head/Greater", ["logits", "zero"]),
        step("ArgMax", "/head/ArgMax", ["logits"], [INDEX], axis=1),
        step("ReduceMax", "/head/ReduceMax", ["logits"], ["best"], keepdims=0),
    ]
    return make_model(nodes, feeds, ["logits", MASK, INDEX, "best"], weights), feeds

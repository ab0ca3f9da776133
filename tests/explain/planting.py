"""Planting one fault in a small model, and reading what tracediff says of it."""

import numpy as np

import tracediff
from tests.support.backend import run_backend, run_onnxruntime
from tests.support.models import make_model, node


class Operator:
    """One node named `faulty`, with a node before and a node after it.

    Its first input is fed; the others are weights. None omits one.
    """

    def __init__(self, op, x, *weights, opset=20, **attributes):
        self.op, self.opset, self.attributes = op, opset, attributes
        self.inputs = [x, *weights]
        self.feeds = {"input": x}
        self.model = self._model(op, self.inputs, opset, attributes)

    def like(self, op=None, inputs=None, opset=None, **attributes):
        """A fault: onnxruntime's result for another node. None drops an attribute."""
        inputs = self.inputs if inputs is None else inputs
        model = self._model(
            op or self.op, inputs, opset or self.opset, self.attributes | attributes
        )
        return lambda *_: run_onnxruntime(model, {"input": inputs[0]})["output"]

    def cause(self, fault, **options):
        tensors = run_backend(self.model, self.feeds, {"y": fault})
        return only_cause(self.model, self.feeds, tensors, "y", **options)

    def hypothesis(self, fault, **options):
        cause = self.cause(fault, **options)
        assert cause.is_reproduced, cause.explanation
        return cause.explanation

    def pattern(self, fault):
        cause = self.cause(fault)
        assert not cause.is_reproduced, cause.explanation
        return cause.explanation

    @staticmethod
    def _model(op, inputs, opset, attributes):
        names = ["" if value is None else f"w{at}" for at, value in enumerate(inputs)]
        nodes = [
            node("Identity", ["input"], ["x"], name="before"),
            node(op, ["x", *names[1:]], ["y"], name="faulty", **attributes),
            node("Identity", ["y"], ["output"], name="after"),
        ]
        weights = {name: value for name, value in zip(names[1:], inputs[1:], strict=True) if name}
        return make_model(nodes, {"input": inputs[0]}, weights=weights, opset=opset)


def only_cause(model, feeds, tensors, name, **options):
    report = tracediff.compare(model, tensors, "continue", inputs=feeds, **options)
    assert [cause.name for cause in report.causes] == [name], str(report)
    return report.causes[0]


def changed(where, by=1.0):
    """A fault that moves the elements at an index, or in a mask of the input, unevenly."""

    def fault(y, x, *_):
        index = where(x) if callable(where) else where
        y[index] += by * np.random.default_rng(1).uniform(0.5, 1.5, np.shape(y[index]))
        return y

    return fault


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)

"""Faults are planted by rewriting a node, so that a real runtime computes and spreads them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tracediff.core.graph import Node
from tracediff.models.model import Model


class Site:
    """A node to rewrite, with its right values, and the nodes that will take its place."""

    def __init__(self, model: Model, node: Node, values: Mapping[str, Any], seed: int) -> None:
        self.node = node
        self.op = node.op
        self.attributes = node.attributes
        self.inputs = list(node.inputs)
        self.opset = model.opsets[""]
        self.values = values
        self.result = values[node.outputs[0]]
        self.random = np.random.default_rng(seed)
        self.replacement: list[onnx.NodeProto] = []
        self._model = model

    def is_fixed(self, name: str) -> bool:
        return name in self._model.weights or "Constant" in name

    def add(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """Append a node and return its output. Inputs that are no names become constants."""
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        output = f"{self.node.outputs[0]}.fault{len(self.replacement)}"
        self.replacement.append(helper.make_node(op, names, [output], **attributes))
        return output

    def again(self, *inputs: Any, op: str | None = None, **changes: Any) -> str:
        """The node itself, on other inputs or with other attributes."""
        proto = self._model.proto.graph.node[self.node.position]
        attributes = {each.name: helper.get_attribute_value(each) for each in proto.attribute}
        return self.add(op or self.op, *(inputs or self.inputs), **attributes | changes)

    def scaled_where(self, index: Any, factor: float) -> str:
        factors = np.ones_like(self.result)
        factors[index] = factor
        return self.add("Mul", self.again(), factors)

    def _constant(self, value: Any) -> str:
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        return self.add("Constant", value=numpy_helper.from_array(array))


class Fault(NamedTuple):
    name: str
    # Builds the faulty output and returns its name, or None where the fault does not apply.
    plant: Callable[[Site], str | None]
    # A pattern for the right explanation. None if there is no hypothesis to find.
    explanation: str | None
    # Whether it imitates a public bug report or an everyday slip, rather than being made up.
    is_known: bool


def with_faults(model: Model, planted: Sequence[tuple[Site, str]]) -> Model:
    """The model with each site's node replaced; every tensor keeps its name."""
    proto = onnx.load_from_string(bytes(model.data))
    replacements = {
        site.node.position: [
            *site.replacement,
            helper.make_node("Identity", [output], site.node.outputs[:1]),
        ]
        for site, output in planted
    }
    del proto.graph.node[:]
    for position, node in enumerate(model.proto.graph.node):
        proto.graph.node.extend(replacements.get(position, [node]))
    return Model.from_proto(proto, model.name)

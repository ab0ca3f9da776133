"""Running a model, or single nodes of it, on the patched ReferenceEvaluator."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from onnx import NodeProto

from tracediff.core.dtypes import Value
from tracediff.core.graph import Node
from tracediff.models.model import Model
from tracediff.models.nodes import given_names, shown_attributes
from tracediff.reference.custom import find_custom
from tracediff.reference.functions import Functions
from tracediff.reference.loader import Loader
from tracediff.reference.ops.random import drops
from tracediff.reference.program import Invocation, Program, Runner, RunState, Visit
from tracediff.reference.schemas import default_attributes
from tracediff.reference.scopes import has_bodies
from tracediff.reference.survey import Survey

__all__ = ["Reference", "Visit"]

# Replays come in execution order, so older runners are rarely wanted again.
_MOST_KEPT_RUNNERS = 4096


class Reference:
    """Runs a model, or single nodes of it. Results may be views of inputs: never change them."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._loader = Loader(Functions(model.proto.functions), model.opsets)
        self._survey = Survey(self._loader)
        self._runners: dict[int | bytes, Runner] = {}
        self._is_random: dict[int | bytes, bool] = {}

    def run(self, feeds: Mapping[str, Value], visit: Visit | None = None) -> dict[str, Value]:
        """The graph's outputs. Every other tensor is freed after its last use.

        `visit` sees every node, and the nodes inside a body or a function before their owner.
        Raises OperatorError, before any node runs, with all the operators that the reference lacks.
        """
        model = self.model
        protos = model.proto.graph.node
        self._survey.refuse_unsupported(protos)
        steps = [
            (node, self._loader.runner(proto, self._scope_names.get(node.position, "")))
            for node, proto in zip(model.nodes, protos, strict=True)
        ]
        weights = {name: model.weights.for_kernels(name) for name in model.weights}
        with np.errstate(all="ignore"):
            outputs = Program(steps, model.outputs).run_main({**weights, **feeds}, RunState(visit))
        return dict(zip(model.outputs, outputs, strict=True))

    def default_attributes(self) -> dict[str, dict[str, Any]]:
        """Those of the main graph's standard operators, as a node's record would show them."""
        model, opset = self.model, self._loader.opset("")
        ops = {node.op for node in model.nodes if not node.domain}
        return {
            op: shown_attributes(default_attributes("", op, opset))
            for op in sorted(ops)
            if not (
                has_bodies("", op)
                or self._loader.functions.may_define("", op)
                or find_custom("", op)
            )
        }

    def definition(self, node: Node) -> NodeProto:
        if node.definition:
            return NodeProto.FromString(node.definition)
        return self.model.proto.graph.node[node.position]

    def opset(self, node: Node) -> int:
        """The version of the node's domain. A function may import another than its model."""
        return self._loader.for_definition(self.definition(node)).opset(node.domain)

    def run_node(
        self,
        node: Node,
        inputs: Sequence[Value],
        captured: Sequence[Value] = (),
        *,
        visit: Visit | None = None,
        definition: NodeProto | None = None,
        opset: int | None = None,
    ) -> list[Value]:
        """One node's outputs, given the values of `node.inputs` and `node.captures`.

        `visit` sees the nodes inside its bodies or function. `definition` and `opset` run a
        variant of the node instead. Raises OperatorError if it cannot run.
        """
        if definition is None and opset is None:
            runner = self._kept_runner(node)
        else:
            proto = self.definition(node) if definition is None else definition
            runner = self._runner(node, proto, opset)
            if len(proto.output) != len(node.outputs):
                node = node._replace(outputs=tuple(proto.output))
        with np.errstate(all="ignore"):
            return runner(inputs, Invocation(node, captured, RunState(visit)))

    def is_random(self, node: Node, inputs: Sequence[Value]) -> bool:
        """Whether two correct backends may differ on this node, or on one inside it."""
        if node.op == "Dropout" and not node.domain:
            return drops(*inputs[1:])
        key = node.definition or node.position
        if key not in self._is_random:
            self._is_random[key] = self._survey.of(self.definition(node)).random
        return self._is_random[key]

    @cached_property
    def _scope_names(self) -> dict[int, str]:
        return self._loader.scope_names(self.model.nodes, given_names(self.model.proto.graph))

    def _kept_runner(self, node: Node) -> Runner:
        key = node.definition or node.position
        if key not in self._runners:
            if len(self._runners) == _MOST_KEPT_RUNNERS:
                self._runners.clear()
            self._runners[key] = self._runner(node, self.definition(node), None)
        return self._runners[key]

    def _runner(self, node: Node, proto: NodeProto, opset: int | None) -> Runner:
        loader = self._loader.for_definition(proto)
        if opset:
            loader = loader.importing({proto.domain: opset})
        name = proto.name if node.definition else self._scope_names.get(node.position, "")
        return loader.runner(proto, name)

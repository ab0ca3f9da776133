"""onnx's ReferenceEvaluator, with our operators and with every node's runner patched."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from tracediff.dtypes import Value, describe
from tracediff.errors import OperatorError, TracediffError, first_line
from tracediff.graph import Node
from tracediff.models.model import Model
from tracediff.reference.registry import Call, Kernel, find_kernel

# Sees each node that ran, with the values of `node.inputs` and of `node.outputs`, and returns
# the outputs to carry on with.
Visit = Callable[[Node, Sequence[Value], list[Value]], Sequence[Value]]


class Reference:
    """Runs a model, or single nodes of it."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def run(self, feeds: Mapping[str, Value], visit: Visit | None = None) -> dict[str, Value]:
        """The graph's outputs. Every other tensor is freed after its last use."""
        model = self.model
        evaluator = _Evaluator(GraphProto(node=model.proto.graph.node), opsets=model.opsets)
        last_reader = {name: node.position for node in model.nodes for name in node.reads}
        kept = set(model.outputs)

        def patch(runner: OpRun, node: Node) -> None:
            compute = _computation(copy.copy(runner))

            def run(*inputs: Value, context: dict[str, Value], bindings: None) -> Sequence[Value]:
                outputs = compute(inputs, {name: context[name] for name in node.captures})
                for name in node.reads:
                    if last_reader[name] == node.position and name not in kept:
                        context.pop(name, None)
                carried = visit(node, inputs, outputs) if visit else outputs
                return [
                    value if name in last_reader or name in kept else None
                    for name, value in zip(node.outputs, carried, strict=True)
                ]

            # The stock loop hands its table of tensors to a runner that asks for context.
            runner.need_context = lambda: True  # type: ignore[method-assign]
            runner.run = run  # type: ignore[assignment, method-assign]

        for runner, node in zip(evaluator.rt_nodes_, model.nodes, strict=True):
            patch(runner, node)
        with np.errstate(all="ignore"):
            outputs = evaluator.run(model.outputs, {**model.weights, **feeds})
        return dict(zip(model.outputs, outputs, strict=True))

    def definition(self, node: Node) -> NodeProto:
        if node.definition:
            return NodeProto.FromString(node.definition)
        return self.model.proto.graph.node[node.position]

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
        proto = definition or self.definition(node)
        opsets = self.model.opsets | ({proto.domain: opset} if opset else {})
        runner = _Evaluator(GraphProto(node=[proto]), opsets=opsets).rt_nodes_[0]
        with np.errstate(all="ignore"):
            return _computation(runner)(inputs, dict(zip(node.captures, captured, strict=True)))


class _Evaluator(ReferenceEvaluator):
    def _load_impl(self, node: NodeProto, input_types: Any = None) -> Any:
        opset = self.opsets.get(node.domain, 1)
        if kernel := find_kernel(node.domain, node.op_type, opset):
            return _runner_class(kernel, node.domain, node.op_type, opset)
        try:
            return super()._load_impl(node, input_types)
        except NotImplementedError as error:
            raise OperatorError(f"the reference has no operator {node.op_type}") from error


@cache
def _runner_class(kernel: Kernel, domain: str, op: str, opset: int) -> type[OpRun]:
    wants_call = "call" in inspect.signature(kernel).parameters
    known = onnx.defs.has(op, opset, domain)

    class Runner(OpRun):
        op_schema = onnx.defs.get_schema(op, opset, domain) if known else None

        def run(self, *inputs: Value, **_: Any) -> tuple[Value, ...]:
            values = {name: getattr(self, name) for name in self.attributes_names_}
            attributes = {name: value for name, value in values.items() if value is not None}
            if wants_call:
                attributes["call"] = Call(op, opset, tuple(self.output))
            return self._run(*inputs, **attributes)

        def _run(self, *inputs: Value, **attributes: Any) -> tuple[Value, ...]:
            result = kernel(*inputs, **attributes)
            return result if isinstance(result, tuple) else (result,)

    return Runner


def _computation(runner: OpRun) -> Callable[[Sequence[Value], dict[str, Value]], list[Value]]:
    """The runner as it is now, with one output for each name and errors that name the node."""
    run, needs_context, proto = runner.run, runner.need_context(), runner.onnx_node

    def compute(inputs: Sequence[Value], captured: dict[str, Value]) -> list[Value]:
        aligned = [_aligned(value) for value in inputs]
        try:
            outputs = run(*aligned, context=captured) if needs_context else run(*aligned)
        except TracediffError:
            raise
        except Exception as error:
            shown = ", ".join(describe(value) for value in inputs if value is not None)
            raise OperatorError(
                f"the reference cannot run node {proto.name or proto.output[0]} "
                f"({proto.op_type}) on {shown}: {first_line(error.__cause__ or error)}"
            ) from error
        values = [np.asarray(v) if isinstance(v, np.generic) else v for v in outputs]
        return (values + [None] * len(proto.output))[: len(proto.output)]

    return compute


def _aligned(value: Value) -> Value:
    """BLAS refuses unaligned arrays, and most mapped weights are."""
    return value.copy() if isinstance(value, np.ndarray) and not value.flags.aligned else value

"""From NodeProtos to runners and programs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from onnx import FunctionProto, NodeProto

from tracediff.core.dtypes import Value
from tracediff.core.graph import Node
from tracediff.models.nodes import execution_order, node_record
from tracediff.reference import kernels
from tracediff.reference.control import control_computation
from tracediff.reference.custom import find_custom
from tracediff.reference.functions import Functions, bound_nodes, imported_opsets
from tracediff.reference.limits import DEEPEST_NESTING, too_deep
from tracediff.reference.onnx_internals import stock_class
from tracediff.reference.operand_types import operand_types
from tracediff.reference.program import (
    Computation,
    Invocation,
    NamedValue,
    Program,
    Runner,
    RunState,
)
from tracediff.reference.registry import find_kernel
from tracediff.reference.schemas import (
    default_attributes,
    has_function,
    refuse_newer_opset,
    schema_function,
)
from tracediff.reference.scopes import has_bodies, scope_names

# An inner node's definition notes under this key each opset that is not the model's.
_OPSET_KEY = "tracediff.opset:"


class Loader:
    """Loads the nodes of graphs that import the same opsets."""

    def __init__(
        self,
        functions: Functions,
        opsets: Mapping[str, int],
        own_opsets: Mapping[str, int] | None = None,
        depth: int = 0,
    ) -> None:
        self.functions = functions
        self._model_opsets = opsets
        self._own_opsets = {d: v for d, v in (own_opsets or {}).items() if opsets.get(d) != v}
        self._opsets = {**opsets, **self._own_opsets}
        self._depth = depth

    def opset(self, domain: str) -> int:
        return self._opsets.get(domain, 1)

    def importing(self, opsets: Mapping[str, int]) -> Loader:
        """The loader for a body or a function, which may import opsets of its own."""
        own = {**self._own_opsets, **opsets}
        return Loader(self.functions, self._model_opsets, own, self._depth + 1)

    def for_definition(self, proto: NodeProto) -> Loader:
        noted = {
            entry.key.removeprefix(_OPSET_KEY): int(entry.value)
            for entry in proto.metadata_props
            if entry.key.startswith(_OPSET_KEY)
        }
        return self.importing(noted) if noted else self

    def scope_names(self, nodes: Sequence[Node], given: Iterable[str]) -> dict[int, str]:
        return scope_names(nodes, given, lambda n: self.functions.may_define(n.domain, n.op))

    def runner(self, proto: NodeProto, scope_name: str) -> Runner:
        return Runner(partial(self._load, proto, scope_name))

    def supports(self, proto: NodeProto) -> bool:
        """Whether a node that calls no local function can be loaded."""
        return has_bodies(proto.domain, proto.op_type) or self._single(proto) is not None

    def program(
        self, protos: Sequence[NodeProto], given: set[str], outputs: Iterable[str]
    ) -> Program:
        """The program of a body or a function, where `given` names what no node computes."""
        nodes = [node_record(proto, index) for index, proto in enumerate(protos)]
        names = self.scope_names(nodes, given)
        steps = [
            (
                nodes[index]._replace(definition=self._definition(protos[index], names.get(index))),
                self.runner(protos[index], names.get(index, "")),
            )
            for index in execution_order(nodes, given)
        ]
        return Program(steps, outputs)

    def _definition(self, proto: NodeProto, scope_name: str | None) -> bytes:
        """The serialised node, with the scope name and the opsets that a replay needs.

        Protobuf merges two messages whose bytes are joined, so the node need not be copied.
        """
        additions = NodeProto(name=scope_name)
        for domain, version in self._own_opsets.items():
            additions.metadata_props.add(key=_OPSET_KEY + domain, value=str(version))
        return proto.SerializeToString() + additions.SerializeToString()

    def _load(self, proto: NodeProto, scope_name: str) -> Computation:
        if self._depth > DEEPEST_NESTING:
            raise too_deep(proto.name or proto.op_type)
        if has_bodies(proto.domain, proto.op_type):
            inner = self.importing({})
            return control_computation(proto, scope_name, self.opset(""), inner.program)
        if function := self.functions.called_by(proto):
            return self._call(function, bound_nodes(function, proto), scope_name)
        load = self._single(proto)
        if load is None:
            raise ValueError("it has no such operator; supply one with --ops FILE.py")
        compute, custom = load(), find_custom(proto.domain, proto.op_type)
        exact_types = custom is not None and custom.exact_types
        types = operand_types(proto.domain, proto.op_type, self.opset(proto.domain), exact_types)

        def typed(inputs: Sequence[Value], invocation: Invocation) -> list[Value]:
            return types.finished(compute(types.prepared(inputs), invocation), inputs)

        return typed

    def _single(self, proto: NodeProto) -> Callable[[], Computation] | None:
        """What loads a node that has no body and calls no local function. None if nothing can.

        The user's operator comes first, then ours, then onnx's, then the schema's function.
        """
        key = domain, op, opset = proto.domain, proto.op_type, self.opset(proto.domain)
        if custom := find_custom(domain, op):
            return partial(kernels.custom_computation, custom, proto, opset)
        refuse_newer_opset(domain, opset)
        if kernel := find_kernel(*key):
            return partial(kernels.our_computation, kernel, proto, opset)
        if stock := stock_class(*key):
            return partial(kernels.stock_computation, stock, proto, {domain: opset} | self._opsets)
        if has_function(*key):
            return lambda: partial(self._expand, proto, opset)
        return None

    def _call(self, function: FunctionProto, protos: list[NodeProto], name: str) -> Computation:
        inner = self.importing(imported_opsets(function.opset_import))
        program = inner.program(protos, set(function.input), function.output)

        def compute(inputs: Sequence[Value], invocation: Invocation) -> list[Value]:
            if len(inputs) > len(function.input):
                raise ValueError(f"its function takes {len(function.input)} inputs")
            feeds = dict.fromkeys(function.input, NamedValue("", None))
            feeds.update(
                zip(function.input, map(NamedValue, invocation.node.inputs, inputs), strict=False)
            )
            outputs = program.run_inside(invocation, f"{invocation.node.scope}{name}/", feeds)
            return [tensor.value for tensor in outputs]

        return compute

    def _expand(
        self, proto: NodeProto, opset: int, inputs: Sequence[Value], invocation: Invocation
    ) -> Sequence[Value]:
        """Run an operator as the function that its schema defines, unseen by the visitor."""
        function = schema_function(proto, opset, inputs)
        defaults = default_attributes(proto.domain, proto.op_type, opset)
        compute = self._call(
            function, bound_nodes(function, proto, defaults), invocation.node.label
        )
        return compute(inputs, invocation._replace(run=RunState(None)))

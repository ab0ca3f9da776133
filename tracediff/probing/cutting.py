"""Cutting a model's distinct nodes and groups out as cases, on the values of one run."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from onnx import NodeProto

from tracediff.core.dtypes import Value
from tracediff.core.graph import Node
from tracediff.models.model import Model
from tracediff.models.nodes import all_nodes, captures, subgraphs
from tracediff.probing.case import ProbeCase, edited, operator_name, renamed
from tracediff.probing.groups import connected_groups
from tracediff.probing.roles import Role, operands
from tracediff.reference.evaluator import Reference

# Settings that choose a kernel's code, as an attribute does. Others only state sizes.
_DISTINGUISHING = ("axes", "axis", "pads", "scales", "steps")


@dataclass
class Cuts:
    """One model's cases. A node that an earlier model had is listed again, but not a group."""

    nodes: list[ProbeCase] = field(default_factory=list)
    groups: list[ProbeCase] = field(default_factory=list)


class ModelCutter:
    """Cuts out one of each kind of node and group.

    Nodes differ by operator, opset, attributes, types and ranks, by which inputs are weights, and
    by the settings in _DISTINGUISHING.
    """

    def __init__(self, is_wanted: Callable[[str], bool]) -> None:
        self._is_wanted = is_wanted
        self._nodes: dict[Hashable, ProbeCase] = {}
        self._groups: set[Hashable] = set()

    def cut(self, model: Model, feeds: Mapping[str, Value]) -> Cuts:
        """Raises OperatorError if the reference cannot run the model."""
        reference, constants = Reference(model), _constants(model, feeds)
        groups = self._new_groups(model, constants)
        needed = {name for group in groups for at in group for name in model.nodes[at].reads}
        values: dict[str, Value] = {**model.weights, **feeds}
        captured = {name for node in model.nodes for name in node.captures}
        found: dict[ProbeCase, None] = {}

        def visit(node: Node, inputs: Sequence[Value], outputs: list[Value]) -> list[Value]:
            made = dict(zip(node.outputs, outputs, strict=True))
            values.update(
                {name: made[name] for name in made.keys() & needed | made.keys() & captured}
            )
            proto = reference.definition(node)
            # Inside a body, a node's record has other names than its definition.
            if self._is_wanted(operator_name(proto)) and not (node.scope and node.captures):
                given = dict(zip(proto.input, inputs, strict=True))
                given |= {name: values[name] for name in node.captures}
                stored = [
                    own
                    for own, name in zip(proto.input, node.inputs, strict=True)
                    if name in constants
                ]
                opsets = {**model.opsets, node.domain: reference.opset(node)}
                origin = f"{node.scope}{node.label} of {model.name}"
                case = cut_out([proto], given, stored, opsets, origin)
                case = _with_functions(case, model)
                found[self._nodes.setdefault(_likeness(case), case)] = None
            return outputs

        reference.run(feeds, visit)
        protos = model.proto.graph.node
        cuts = [
            cut_out([protos[at] for at in group], values, constants, model.opsets, model.name)
            for group in groups
        ]
        return Cuts(list(found), cuts)

    def _new_groups(self, model: Model, constants: Collection[str]) -> list[list[int]]:
        own = {(function.domain, function.name) for function in model.proto.functions}
        groups = []
        for group in connected_groups(model.nodes, constants):
            nodes = [model.nodes[position] for position in group]
            inner = {name: at for at, node in enumerate(nodes) for name in node.outputs}
            likeness = tuple(
                (
                    node.op,
                    repr(node.attributes),
                    *(inner.get(n, n in constants) for n in node.reads),
                )
                for node in nodes
            )
            protos = [model.proto.graph.node[position] for position in group]
            is_plain = not any((p.domain, p.op_type) in own or any(subgraphs(p)) for p in protos)
            is_wanted = any(self._is_wanted(operator_name(proto)) for proto in protos)
            if is_plain and is_wanted and likeness not in self._groups:
                self._groups.add(likeness)
                groups.append(group)
        return groups


def _constants(model: Model, feeds: Collection[str]) -> set[str]:
    """The weights, and what a backend can compute from them as it loads the model."""
    constants = set(model.weights).difference(feeds)
    for node in model.nodes:
        reads = node.reads[:1] if node.op == "CastLike" else node.reads
        if constants.issuperset(reads) and not node.op.startswith("Random"):
            constants.update(node.outputs)
    return constants


def cut_out(
    nodes: Sequence[NodeProto],
    values: Mapping[str, Value],
    constants: Collection[str],
    opsets: Mapping[str, int],
    origin: str,
) -> ProbeCase:
    """The nodes as a case, whose outputs are the last one's. Settings become weights."""
    made = [name for node in nodes for name in node.output if name]
    reads = (name for node in nodes for name in (*node.input, *captures(node)) if name)
    given = {name: _plain(values[name]) for name in reads if name not in made}
    domains = {"", *(node.domain for node in all_nodes(nodes))}
    case = ProbeCase(
        tuple(map(edited, nodes)),
        {domain: version for domain, version in opsets.items() if domain in domains},
        given,
        frozenset(),
        tuple(filter(None, nodes[-1].output)),
        origin,
    )
    stored = (o.name for o in operands(case) if o.name in constants or o.role is Role.SETTING)
    case = replace(case, weights=frozenset(stored))
    if case.has_bodies:
        return case
    names = {name: f"x{number}" for number, name in enumerate(given)}
    return renamed(case, names | {name: f"y{number}" for number, name in enumerate(made)})


def _plain(value: Value) -> Value:
    return np.asarray(value, order="C") if isinstance(value, np.ndarray) else value


def _with_functions(case: ProbeCase, model: Model) -> ProbeCase:
    functions = model.proto.functions
    own = {(function.domain, function.name) for function in functions}
    if not any((node.domain, node.op_type) in own for node in all_nodes(case.nodes)):
        return case
    return replace(case, functions=tuple(functions), opsets=model.opsets)


def _likeness(case: ProbeCase) -> Hashable:
    node = case.node
    if node.op_type == "Constant" and node.attribute[0].HasField("t"):
        return (
            node.op_type,
            case.opset,
            node.attribute[0].t.data_type,
            len(node.attribute[0].t.dims),
        )
    inputs = tuple(
        (o.value.dtype, o.value.ndim, o.name in case.weights)
        + (o.value.tobytes(),) * (o.formal in _DISTINGUISHING)
        for o in operands(case)
    )
    functions = tuple(function.SerializeToString() for function in case.functions)
    return node.SerializeToString(), tuple(case.opsets.items()), inputs, functions

"""A probe's case: a node, or a few connected ones, with the values to run them on."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from onnx import FunctionProto, ModelProto, NodeProto, TypeProto, helper, numpy_helper
from onnx.defs import OpSchema

from tracediff.core.dtypes import Array, Value
from tracediff.models.nodes import captures, subgraphs
from tracediff.reference.schemas import find_schema

# Before it, every weight had to be a graph input too, and a model could hold no functions.
_OLDEST_IR = 8


@dataclass(frozen=True, eq=False)
class ProbeCase:
    """Nothing in it is ever changed in place: each variation is a new case."""

    nodes: tuple[NodeProto, ...]
    opsets: Mapping[str, int]
    # The values of all that no node makes. `weights` names those stored in the model.
    given: Mapping[str, Value]
    weights: frozenset[str]
    outputs: tuple[str, ...]
    # Where it began, such as "test_gather_0", and what has been changed since, in words.
    origin: str
    changes: tuple[str, ...] = ()
    # The types that a value does not show: of an optional, or of an empty sequence.
    declared: Mapping[str, TypeProto] = field(default_factory=dict)
    functions: tuple[FunctionProto, ...] = ()

    @property
    def node(self) -> NodeProto:
        return self.nodes[0]

    @property
    def ops(self) -> tuple[str, ...]:
        return tuple(map(operator_name, self.nodes))

    @property
    def opset(self) -> int:
        return self.opsets.get("", 0)

    @property
    def feeds(self) -> dict[str, Value]:
        return {name: value for name, value in self.given.items() if name not in self.weights}

    @property
    def size(self) -> int:
        return sum(getattr(value, "size", 1) for value in self.given.values())

    @property
    def has_bodies(self) -> bool:
        return bool(self.functions) or any(any(subgraphs(node)) for node in self.nodes)

    @property
    def is_fixed(self) -> bool:
        """Whether its shapes and types are written down, in a subgraph or a declaration."""
        return self.has_bodies or bool(self.declared)

    def schema(self, node: NodeProto) -> OpSchema | None:
        return find_schema(node.domain, node.op_type, self.opsets.get(node.domain, 1))

    def noting(self, change: str) -> ProbeCase:
        return replace(self, changes=(*self.changes, change))

    def with_values(self, values: Mapping[str, Value]) -> ProbeCase:
        return replace(self, given={**self.given, **values})

    def with_weight(self, name: str, value: Array) -> ProbeCase:
        return replace(self, given={**self.given, name: value}, weights=self.weights | {name})

    def with_node(self, index: int, node: NodeProto) -> ProbeCase:
        return replace(self, nodes=(*self.nodes[:index], node, *self.nodes[index + 1 :])).pruned()

    def pruned(self) -> ProbeCase:
        """Without the nodes and values that no output needs."""
        needed, nodes = set(self.outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.output):
                nodes.append(node)
                needed.update(filter(None, node.input), captures(node))
        given = {name: value for name, value in self.given.items() if name in needed}
        weights = self.weights.intersection(given)
        return replace(self, nodes=tuple(reversed(nodes)), given=given, weights=weights)

    def unused_name(self, stem: str) -> str:
        taken = {*self.given, *(name for node in self.nodes for name in node.output)}
        while stem in taken:
            stem += "_"
        return stem

    def proto(self, results: Mapping[str, Value] | None = None) -> ModelProto:
        """The model. Its outputs have the types of `results`, or none."""
        model = ModelProto(producer_name="tracediff", functions=self.functions)
        for domain, version in self.opsets.items():
            model.opset_import.add(domain=domain, version=version)
        needed = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
        model.ir_version = max(needed, _OLDEST_IR)
        graph = model.graph
        graph.name = "probe"
        graph.node.extend(self.nodes)
        for number, node in enumerate(graph.node):
            node.name = f"{node.op_type}_{number}"
        for name, value in self.given.items():
            if name in self.weights:
                graph.initializer.append(numpy_helper.from_array(value, name))
            else:
                self._declare(graph.input.add(name=name).type, name, value)
        for name in self.outputs:
            output = graph.output.add(name=name)
            if results is not None:
                self._declare(output.type, name, results[name])
        return model

    def _declare(self, declared: TypeProto, name: str, value: Value) -> None:
        if name in self.declared:
            declared.CopyFrom(self.declared[name])
        elif isinstance(value, np.ndarray):
            declared.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(value.dtype)
            declared.tensor_type.shape.SetInParent()
            for size in value.shape:
                declared.tensor_type.shape.dim.add(dim_value=size)
        elif isinstance(value, list):
            dtype = getattr(value[0], "dtype", None) if value else None
            element = helper.np_dtype_to_tensor_dtype(dtype or np.dtype(np.float32))
            declared.sequence_type.elem_type.tensor_type.elem_type = element


def operator_name(node: NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def edited(
    node: NodeProto,
    attributes: Mapping[str, Any] | None = None,
    *,
    inputs: Iterable[str] | None = None,
    outputs: Iterable[str] | None = None,
) -> NodeProto:
    """A copy of a node. An attribute that is set to None is left out."""
    changed = attributes or {}
    kept = [attribute for attribute in node.attribute if attribute.name not in changed]
    added = [helper.make_attribute(name, new) for name, new in changed.items() if new is not None]
    return NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        overload=node.overload or None,
        input=_without_trailing_gaps(node.input if inputs is None else inputs),
        output=_without_trailing_gaps(node.output if outputs is None else outputs),
        attribute=kept + added,
    )


def _without_trailing_gaps(names: Iterable[str]) -> list[str]:
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return kept


def renamed(case: ProbeCase, names: Mapping[str, str]) -> ProbeCase:
    """`names` has every tensor. The case must have no subgraphs, which read by name."""

    def new(old: Iterable[str]) -> list[str]:
        return [name and names[name] for name in old]

    return replace(
        case,
        nodes=tuple(edited(n, inputs=new(n.input), outputs=new(n.output)) for n in case.nodes),
        given={names[name]: value for name, value in case.given.items()},
        weights=frozenset(new(case.weights)),
        outputs=tuple(new(case.outputs)),
        declared={names[name]: kind for name, kind in case.declared.items() if name in names},
    )


def side_by_side(cases: Sequence[ProbeCase]) -> tuple[ProbeCase, list[dict[str, str]]]:
    """Cases of the same opsets as one, and what each one's tensors are called there."""
    names = []
    for number, case in enumerate(cases):
        tensors = [*case.given, *(name for node in case.nodes for name in node.output if name)]
        names.append({name: f"c{number}_{name}" if cases[1:] else name for name in tensors})
    if len(cases) == 1:
        return cases[0], names
    parts = list(map(renamed, cases, names))
    joined = ProbeCase(
        tuple(node for part in parts for node in part.nodes),
        cases[0].opsets,
        {name: value for part in parts for name, value in part.given.items()},
        frozenset(name for part in parts for name in part.weights),
        tuple(name for part in parts for name in part.outputs),
        "cases side by side",
    )
    return joined, names

"""One model's recorded run, as a graph of values. The original and its conversion each have one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping

import numpy as np

from tracediff.core.dtypes import DType, Value, dtype_named, is_float
from tracediff.core.graph import Node, TensorInfo, start_of_bodies
from tracediff.models.model import Model
from tracediff.reference.evaluator import Reference
from tracediff.reference.ops.random import ALWAYS_RANDOM
from tracediff.reference.region import Regions, run_region
from tracediff.reference.scopes import has_bodies
from tracediff.sources.fusion import READS_SHAPE_ONLY
from tracediff.trace.reader import Trace


def is_reals(value: Value) -> bool:
    """Whether a value is a tensor of floats. float8 and float4 hold codes, as int8 does."""
    return isinstance(value, np.ndarray) and _is_real_type(value.dtype)


def _is_real_type(dtype: DType) -> bool:
    return is_float(dtype) and dtype.itemsize > 1


def in_type_of(value: Value, original: Value) -> Value:
    """Floats in the original's float type; anything else as it is."""
    if is_reals(value) and is_reals(original):
        with np.errstate(over="ignore"):
            return value.astype(original.dtype, copy=False)
    return value


class RecordedRun:
    """A trace, indexed as a graph. Indexing gives tensors and weights alike.

    The nodes inside a body or a function are nodes like any other, and come before their owner.
    """

    def __init__(self, trace: Trace, model: Model) -> None:
        self.trace, self.model, self.nodes = trace, model, trace.nodes
        self.producers = trace.producers
        self.outputs = set(trace.outputs)
        self.reference = Reference(model)
        self._regions = Regions(self.nodes)
        self._functions = {(function.domain, function.name) for function in model.proto.functions}
        # The index of the node that makes each tensor, and of the last that reads it.
        self.made_at = self._regions.producer
        self.last_read = {name: i for i, node in enumerate(self.nodes) for name in node.reads}
        # For each output of an If, the tensor of its branch that it passes on.
        self.branch_results: dict[str, str] = {}
        # `constants` are the same for every input, and `data` depends on an input's values.
        # Every other tensor follows from the inputs' shapes.
        self.constants = set(model.weights) - set(trace.header.inputs)
        self.data = set(trace.header.inputs)
        # The tensors that depend on a random operator.
        self.random: set[str] = set()
        self._readers: dict[str, list[Node]] = defaultdict(list)
        for index, node in enumerate(self.nodes):
            self._classify(node)
            if node.op == "If" and not node.domain:
                self._find_branch_results(index)
        self._leaving = self.outputs.union(self.branch_results.values())

    def _classify(self, node: Node) -> None:
        reads, made = dict.fromkeys(node.reads), list(filter(None, node.outputs))
        reads_values = node.op not in READS_SHAPE_ONLY
        for name in reads if reads_values else ():
            self._readers[name].append(node)
        is_random = self._is_random(node)
        if is_random or (reads_values and not self.random.isdisjoint(reads)):
            self.random.update(made)
        if is_random or (reads_values and not self.data.isdisjoint(reads)):
            self.data.update(made)
        elif self.constants.issuperset(reads):
            self.constants.update(made)

    def _is_random(self, node: Node) -> bool:
        if node.op != "Dropout" and not self.has_inner_nodes(node):
            return node.op in ALWAYS_RANDOM
        inputs = [self[name] if name else None for name in node.inputs]
        return self.reference.is_random(node, inputs)

    def _find_branch_results(self, index: int) -> None:
        """Finds none where the trace does not show the branch, as a runtime's does not."""
        node, scope = self.nodes[index], self.nodes[index - 1].scope
        if start_of_bodies(self.nodes, index) == index:
            return
        branches = {each.name: each.g for each in self.reference.definition(node).attribute}
        results = [scope + value.name for value in branches[self.taken_branch(node)].output]
        if all(node.outputs) and all(name in self.trace for name in results):
            self.branch_results |= zip(node.outputs, results, strict=True)
            self.last_read |= dict.fromkeys(results, index)

    def taken_branch(self, node: Node) -> str:
        """The name of the attribute that holds the branch which an If ran."""
        return "then_branch" if self[node.inputs[0]].item() else "else_branch"

    def __contains__(self, name: object) -> bool:
        return name in self.trace or name in self.model.weights

    def __getitem__(self, name: str) -> Value:
        return self.trace[name] if name in self.trace else self.model.weights[name]

    def info(self, name: str) -> TensorInfo:
        return self.trace.info(name) if name in self.trace else self.model.weights.info(name)

    def holds_reals(self, name: str) -> bool:
        info = self.info(name)
        return info.is_tensor and _is_real_type(dtype_named(info.dtype))

    def readers(self, name: str) -> list[Node]:
        """The nodes that read a tensor's values, as opposed to its shape."""
        return self._readers.get(name, [])

    def sole_reader(self, name: str) -> Node | None:
        readers = self.readers(name)
        return readers[0] if len(readers) == 1 and name not in self.outputs else None

    def is_final(self, name: str) -> bool:
        """Whether the tensor leaves its graph: the main one, a body or a function."""
        return name in self._leaving or name not in self.last_read

    def has_inner_nodes(self, node: Node) -> bool:
        return has_bodies(node.domain, node.op) or (node.domain, node.op) in self._functions

    def region(self, name: str, *known: Container[str]) -> list[Node]:
        """The nodes that compute `name` from constants and known tensors; its own node is last."""
        index, stops = self.made_at[name], (self.constants, *known)
        before = self._regions.before(index, lambda _, read: any(read in stop for stop in stops))
        return [self.nodes[step] for step in (*before, index)]

    def rerun(self, nodes: Iterable[Node], changed: Mapping[str, Value]) -> dict[str, Value]:
        """The nodes' outputs, from the recorded tensors with some changed."""
        return run_region(nodes, self.reference.run_node, self.__getitem__, dict(changed))

"""A graph, a body or a function, ready to run on the patched ReferenceEvaluator."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from tracediff.core.dtypes import Value, describe
from tracediff.core.errors import OperatorError, TracediffError, first_line
from tracediff.core.graph import Node
from tracediff.reference.limits import MOST_INNER_NODES, too_many_inner_nodes
from tracediff.reference.onnx_internals import PatchedEvaluator
from tracediff.reference.registry import one_per_output

# Sees each node that ran, with the values of `node.inputs` and of `node.outputs`, and returns
# the outputs to carry on with.
Visit = Callable[[Node, Sequence[Value], list[Value]], Sequence[Value]]


class NamedValue(NamedTuple):
    """A value, and the name that it is recorded under."""

    name: str
    value: Value


class RunState:
    """What the nodes of one run share."""

    def __init__(self, visit: Visit | None) -> None:
        self.visit = visit
        # How many have run inside the current node of the main graph.
        self.inner_nodes = 0
        # An error in the visitor must not be blamed on the nodes that it passes through.
        self.visitor_error: Exception | None = None

    def show(self, node: Node, inputs: Sequence[Value], outputs: list[Value]) -> Sequence[Value]:
        self.inner_nodes = self.inner_nodes + 1 if node.scope else 0
        if self.inner_nodes > MOST_INNER_NODES:
            raise too_many_inner_nodes(node.scope)
        try:
            return self.visit(node, inputs, outputs) if self.visit else outputs
        except Exception as error:
            self.visitor_error = error
            raise


class Invocation(NamedTuple):
    """One execution of a node."""

    node: Node
    # The values of `node.captures`.
    captured: Sequence[Value]
    run: RunState


Computation = Callable[[Sequence[Value], Invocation], Sequence[Value]]


class Runner:
    """Runs a node. It loads the operator on first use, and its errors name the node."""

    def __init__(self, load: Callable[[], Computation]) -> None:
        self._load = load
        self._compute: Computation | None = None

    def __call__(self, inputs: Sequence[Value], invocation: Invocation) -> list[Value]:
        """One value for each of the node's outputs."""
        node = invocation.node
        try:
            self._compute = self._compute or self._load()
            outputs = list(self._compute(inputs, invocation))
            if any(node.outputs[len(outputs) :]):
                raise ValueError(f"it gave {len(outputs)} of {len(node.outputs)} outputs")
        except Exception as error:
            if isinstance(error, TracediffError) or error is invocation.run.visitor_error:
                raise
            shown = ", ".join(describe(value) for value in inputs if value is not None)
            raise OperatorError(
                f"the reference cannot run node {node.scope}{node.label} ({node.op})"
                f"{' on ' + shown if shown else ''}: {first_line(error)}"
            ) from error
        return one_per_output(outputs, node.outputs)

    def unload(self) -> None:
        self._compute = None


class Program:
    """Nodes in execution order, with the names that their graph gives to tensors."""

    def __init__(self, nodes: Iterable[tuple[Node, Runner]], outputs: Iterable[str]) -> None:
        self._outputs = list(outputs)
        steps = [_Step(node, runner) for node, runner in nodes]
        last_user = {name: s for s in steps for name in (*s.node.reads, *s.node.outputs)}
        for name in last_user.keys() - {"", *self._outputs}:
            last_user[name].frees.add(name)
        self._evaluator = PatchedEvaluator([(s.node, s.run) for s in steps], self._outputs)

    def run_main(self, feeds: Mapping[str, Value], run: RunState) -> list[Value]:
        return self._evaluator.evaluate(dict(feeds), _Frame(run, "", 0, {}))

    def run_inside(
        self, owner: Invocation, scope: str, feeds: Mapping[str, NamedValue]
    ) -> list[NamedValue]:
        names = {"": ""} | {name: tensor.name for name, tensor in feeds.items()}
        frame = _Frame(owner.run, scope, owner.node.position, names)
        values = self._evaluator.evaluate({name: fed.value for name, fed in feeds.items()}, frame)
        return list(map(NamedValue, frame.recorded(self._outputs), values))


class _Frame(NamedTuple):
    """One execution of a program."""

    run: RunState
    scope: str
    position: int
    # The recorded names of the tensors that come from outside.
    given: Mapping[str, str]

    def recorded(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple([self.given.get(name, self.scope + name) for name in names])

    def placed(self, node: Node) -> Node:
        if not self.scope:
            return node
        return node._replace(
            inputs=self.recorded(node.inputs),
            outputs=self.recorded(node.outputs),
            captures=self.recorded(node.captures),
            position=self.position,
            scope=self.scope,
        )


class _Step:
    """A node's turn in a program: it runs, is shown to the visitor, and frees what is spent."""

    def __init__(self, node: Node, runner: Runner) -> None:
        self.node, self._runner = node, runner
        # The tensors that nothing needs after this step.
        self.frees: set[str] = set()

    def run(self, inputs: Sequence[Value], tensors: dict[str, Value], frame: _Frame) -> list[Value]:
        node = frame.placed(self.node)
        captured = [tensors[name] for name in self.node.captures]
        outputs = self._runner(inputs, Invocation(node, captured, frame.run))
        if not frame.scope:  # It runs once, and may hold large attributes.
            self._runner.unload()
        for name in self.frees:
            tensors.pop(name, None)
        carried = zip(self.node.outputs, frame.run.show(node, inputs, outputs), strict=True)
        return [None if name in self.frees else value for name, value in carried]

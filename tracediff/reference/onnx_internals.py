"""All that the reference assumes of `onnx.reference`, which no other file imports.

A new release of onnx can break only this file. Nothing here changes onnx for other code.
"""

from __future__ import annotations

import builtins
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from importlib import machinery, util
from pathlib import Path
from types import ModuleType
from typing import Any

import onnx.reference
from onnx import GraphProto, NodeProto
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from tracediff.core.dtypes import Value
from tracediff.core.graph import Node

_OPERATORS = "onnx.reference.ops."

# Gives a node's outputs from its inputs, the evaluator's table of tensors, and the `state`.
RunStep = Callable[[Sequence[Value], dict[str, Value], Any], Sequence[Value]]


class PatchedEvaluator(ReferenceEvaluator):
    """The stock node loop, over runners of ours."""

    def __init__(self, steps: Iterable[tuple[Node, RunStep]], outputs: Sequence[str]) -> None:
        super().__init__(GraphProto(), opsets={})
        self.output_names_ = list(outputs)
        self.rt_nodes_ = [_PatchedNode(node, run) for node, run in steps]

    def evaluate(self, feeds: dict[str, Value], state: Any) -> list[Value]:
        return list(self.run(None, feeds, attributes={"state": state}))


class _PatchedNode:
    """What the stock loop takes for an OpRun."""

    # These two make the loop hand over the attributes of `run`, and its table of tensors.
    has_linked_attribute = True

    def need_context(self) -> bool:
        return True

    def __init__(self, node: Node, run: RunStep) -> None:
        self.op_type, self.input, self.output = node.op, node.inputs, node.outputs
        self._run = run

    def run(
        self, *inputs: Value, context: dict[str, Value], linked_attributes: dict[str, Any], **_: Any
    ) -> list[Value]:
        outputs = self._run(inputs, context, linked_attributes["state"])
        # Before onnx 1.24, the loop passes an omitted output on as the next omitted input.
        return [value if name else None for name, value in zip(self.output, outputs, strict=True)]


def stock_operator(
    stock: type[OpRun], proto: NodeProto, opsets: dict[str, int], attributes: Mapping[str, Any]
) -> Callable[[Sequence[Value]], Sequence[Value]]:
    """One of onnx's own operators, as a function. `attributes` replace those that it chose."""
    parameters = {
        "log": lambda *_: None,
        "opsets": opsets,
        "new_ops": None,
        "evaluator_cls": ReferenceEvaluator,
    }
    instance = stock(proto, parameters)
    vars(instance).update(attributes)

    def run(inputs: Sequence[Value]) -> Sequence[Value]:
        try:
            return instance.run(*inputs)
        except TypeError as error:  # It hides the cause behind a list of Python types.
            raise error.__cause__ or error from None

    return run


@cache
def stock_class(domain: str, op: str, opset: int) -> type[OpRun] | None:
    """None also where the stock evaluator would expand the schema's function."""
    found = None if domain else from_its_own_module(op, opset)
    found = found or from_the_registry(domain, op, opset)
    return found if isinstance(found, type) and not inspect.isabstract(found) else None


def from_the_registry(domain: str, op: str, opset: int) -> Any:
    loader = ReferenceEvaluator(GraphProto(), opsets={domain: opset})
    try:
        return loader._load_impl(NodeProto(op_type=op, domain=domain))
    except (RuntimeError, ValueError):
        return None


def from_its_own_module(op: str, opset: int) -> Any:
    """The registry imports some two hundred modules, which takes longer than a small model."""
    # As in op_reduce_sum, and in op_isnan.
    names = (re.sub("(?<=[a-z])(?=[A-Z])", gap, op).lower() for gap in ("_", ""))
    modules = (_private_copy(f"{_OPERATORS}op_{name}") for name in names if onnx.defs.has(op))
    module = next(filter(None, modules), None)
    versions = (f"{op}_{version}" for version in range(min(opset, 99), 0, -1))
    return next(filter(None, (getattr(module, name, None) for name in (*versions, op))), None)


@cache
def _private_copy(name: str) -> ModuleType | None:
    """A module of onnx's operators, kept out of `sys.modules`.

    A plain import would run its package, which is the registry. So would the module's own imports
    of its siblings, and they get private copies too.
    """
    spec: Any = machinery.PathFinder.find_spec(name, [str(Path(*onnx.reference.__path__, "ops"))])
    if spec is None:
        return None
    module = util.module_from_spec(spec)
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import_privately}
    spec.loader.exec_module(module)
    return module


def _import_privately(
    name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> ModuleType:
    is_sibling = fromlist and name.rpartition(".")[0] + "." == _OPERATORS
    sibling = _private_copy(name) if is_sibling else None
    return sibling or __import__(name, globals, locals, fromlist, level)

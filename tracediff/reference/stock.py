"""Finding and running the stock evaluator's own operators."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module, util
from typing import Any

import onnx.reference
from onnx import GraphProto, NodeProto
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from tracediff.core.dtypes import Value
from tracediff.reference.program import Computation, Site
from tracediff.reference.schemas import attribute_values, default_attributes

_PACKAGE = "onnx.reference.ops"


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
    _defer_the_registry()
    module = f"{_PACKAGE}.op_{re.sub('(?<=[a-z])(?=[A-Z])', '_', op).lower()}"
    if not onnx.defs.has(op) or util.find_spec(module) is None:
        return None
    classes = vars(import_module(module))
    versions = (f"{op}_{version}" for version in range(min(opset, 99), 0, -1))
    return next(filter(None, map(classes.get, (*versions, op))), None)


@cache
def _defer_the_registry() -> None:
    """Put the package in place unexecuted. It executes when anyone asks for its contents."""
    if _PACKAGE in sys.modules:
        return
    spec: Any = util.find_spec(_PACKAGE)
    package = sys.modules[_PACKAGE] = util.module_from_spec(spec)

    def execute(name: str) -> Any:
        if name not in ("load_op", "__all__"):
            raise AttributeError(name)
        spec.loader.exec_module(package)
        return vars(package)[name]

    vars(package)["__getattr__"] = execute
    vars(onnx.reference)["ops"] = package


def stock_computation(stock: type[OpRun], proto: NodeProto, opsets: dict[str, int]) -> Computation:
    parameters = {
        "log": lambda *_: None,
        "opsets": opsets,
        "new_ops": None,
        "evaluator_cls": ReferenceEvaluator,
    }
    runner = stock(proto, parameters)
    # It took the defaults of the latest schema, which suit only attributes added since.
    given = {attribute.name for attribute in proto.attribute}
    defaults = default_attributes(proto.domain, proto.op_type, opsets[proto.domain])
    for name, value in attribute_values(d for d in defaults if d.name not in given).items():
        setattr(runner, name, value)

    def compute(inputs: Sequence[Value], site: Site) -> Sequence[Value]:
        try:
            return runner.run(*inputs)
        except TypeError as error:  # It hides the cause behind a list of Python types.
            raise error.__cause__ or error from None

    return compute

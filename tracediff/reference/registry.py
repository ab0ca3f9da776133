"""Which numpy function stands for an operator at an opset."""

from __future__ import annotations

import importlib
import inspect
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

Kernel = Callable[..., Any]
K = TypeVar("K", bound=Kernel)


class Call(NamedTuple):
    """What a kernel may need beyond inputs and attributes; it asks with a `call` keyword."""

    op: str
    opset: int
    # The node's output names; "" marks one that is not wanted.
    outputs: tuple[str, ...]
    # Where the node runs, as in `Node.scope`.
    scope: str = ""


_kernels: dict[tuple[str, str], list[tuple[range, Kernel]]] = defaultdict(list)


def operator(*ops: str, domain: str = "", since: int = 1, until: int = 999) -> Callable[[K], K]:
    """Use the decorated function for these operators, at opsets `since` to `until` inclusive.

    Inputs come by position (None if omitted) and must not be changed. Attributes come by
    keyword, with the defaults of the schema at the model's opset; one with no default is left
    out. The function returns one value or a tuple. `operand_types.py` widens narrow floats before
    the call, and gives the outputs their types after it.
    """

    def register(kernel: K) -> K:
        for op in ops:
            _kernels[domain, op].append((range(since, until + 1), kernel))
        return kernel

    return register


def find_kernel(domain: str, op: str, opset: int) -> Kernel | None:
    _import_package("ops")
    if (domain, op) not in _kernels and (domain or not _is_standard(op)):
        _import_package("contrib")
    return find_standard_kernel(domain, op, opset)


def find_standard_kernel(domain: str, op: str, opset: int) -> Kernel | None:
    """As `find_kernel`, for a standard operator. It does not import onnx."""
    _import_package("ops")
    matching = (kernel for opsets, kernel in _kernels.get((domain, op), ()) if opset in opsets)
    return next(matching, None)


def call_kernel(
    kernel: Kernel, inputs: Sequence[Any], attributes: Mapping[str, Any], call: Call
) -> tuple[Any, ...]:
    result = kernel(*inputs, **attributes, **({"call": call} if _wants_call(kernel) else {}))
    return result if isinstance(result, tuple) else (result,)


def one_per_output(values: Sequence[Any], outputs: Sequence[str]) -> list[Any]:
    """`values`, cut or filled up with None to the number of a node's outputs."""
    return [*values, *[None] * len(outputs)][: len(outputs)]


@cache
def _wants_call(kernel: Kernel) -> bool:
    return not isinstance(kernel, np.ufunc) and "call" in inspect.signature(kernel).parameters


def _is_standard(op: str) -> bool:
    import onnx

    return onnx.defs.has(op)


@cache
def _import_package(name: str) -> None:
    package = importlib.import_module(f"tracediff.reference.{name}")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")

"""Operators that the user supplies. Importable without onnx."""

from __future__ import annotations

import importlib
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, overload

from tracediff.core.errors import TracediffError, first_line

F = TypeVar("F", bound=Callable[..., Any])


class CustomOperator(NamedTuple):
    function: Callable[..., Any]
    exact_types: bool


_operators: dict[tuple[str | None, str], CustomOperator] = {}


@overload
def register_operator(
    op: str, function: F, *, domain: str | None = None, exact_types: bool = False
) -> F: ...
@overload
def register_operator(
    op: str, function: None = None, *, domain: str | None = None, exact_types: bool = False
) -> Callable[[F], F]: ...
def register_operator(
    op: str, function: Any = None, *, domain: str | None = None, exact_types: bool = False
) -> Any:
    """Use a numpy function as the reference for an operator, in place of any built-in one.

    It holds for the rest of the process, or until the operator is registered again. Both
    `record` and `compare` need it, since a comparison runs nodes again.

    Args:
        op: The operator's name, as in a node's `op_type`.
        function: Gets copies of the node's inputs by position (None if omitted) and its
            attributes by keyword. It returns an array, or a tuple with one for each output.
        domain: The operator's domain; "" and "ai.onnx" are the standard one. With none, the
            function serves every domain that has no function of its own for `op`.
        exact_types: By default, narrow floats arrive as float32, and float results are rounded
            to the type of the first float input. True turns both off.

    Returns:
        `function`, or without one a decorator that registers it.

    Raises:
        TracediffError: `op` is not a name, or `function` is not callable.
    """
    if not isinstance(op, str) or not op:
        raise TracediffError(
            'register_operator needs the operator\'s name first: @register_operator("MyOp").'
        )

    def register(function: F) -> F:
        if not callable(function):
            raise TracediffError(
                f"register_operator({op!r}) needs a function, not {function!r}. "
                "Give a domain by keyword: domain=..."
            )
        key = "" if domain == "ai.onnx" else domain, op
        _operators[key] = CustomOperator(function, exact_types)
        return function

    return register if function is None else register(function)


def find_custom(domain: str, op: str) -> CustomOperator | None:
    return _operators.get((domain, op)) or _operators.get((None, op))


def load_operators(spec: str) -> None:
    """Run a Python file, or import a module, that calls `register_operator`."""
    path = Path(spec).expanduser()
    is_file = path.suffix == ".py" or path.is_file()
    if is_file and not path.is_file():
        raise TracediffError(f"there is no file {spec} of operators. Check the path after --ops.")
    # As under `python FILE` and `python -m MODULE`, it may import its neighbours.
    folder = str(path.resolve().parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    before, was_imported = dict(_operators), not is_file and spec in sys.modules
    try:
        if is_file:
            import runpy

            runpy.run_path(str(path), run_name="tracediff_operators")
        else:
            importlib.import_module(spec)
    except TracediffError:
        raise
    except (Exception, SystemExit) as error:
        raise TracediffError(
            f"cannot load operators from {spec}: {describe_failure(error, str(path))}. "
            "--ops takes a Python file or an importable module."
        ) from error
    if _operators == before and not was_imported:
        raise TracediffError(
            f"{spec} registers no operator. Call tracediff.register_operator at its top level."
        )


def describe_failure(error: BaseException, filename: str) -> str:
    """An error in the user's code, with the last line of that file that it passed."""
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == filename]
    where = f" ({Path(filename).name}, line {lines[-1]})" if lines else ""
    return f"{type(error).__name__}: {first_line(error)}{where}"

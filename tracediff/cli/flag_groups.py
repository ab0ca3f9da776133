"""Flags that several commands share, declared once as a dataclass."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from typing import Any, get_args

from typer.models import ArgumentInfo

from tracediff.core.light_dataclass import light_dataclass


@light_dataclass
class FlagGroup:
    """Each field is a typer parameter, or another group."""

    def words(self) -> Iterator[str]:
        """What was given, as it would be typed again."""
        for flag in fields(self):
            given = getattr(self, flag.name)
            if isinstance(given, FlagGroup):
                yield from given.words()
                continue
            declared = get_args(flag.type)[1]
            is_argument = isinstance(declared, ArgumentInfo)
            # Inside Annotated, typer keeps an option's first name as its `default`.
            name = [] if is_argument else [(declared.default, *declared.param_decls)[-1]]
            for value in given if isinstance(given, list) else [given]:
                if value is True:
                    yield from name
                elif value is not None and value is not False:
                    yield from (*name, str(value))


def with_groups_spread(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer needs it, with the flags of each group as parameters of their own."""

    @functools.wraps(command)
    def spread(**given: Any) -> None:
        _call(command, given)

    parameters = list(_parameters(command))
    spread.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    spread.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return spread


def _parameters(target: Callable[..., Any]) -> Iterator[inspect.Parameter]:
    for parameter in inspect.signature(target, eval_str=True).parameters.values():
        if _is_group(parameter):
            yield from _parameters(parameter.annotation)
        else:
            yield parameter.replace(kind=parameter.KEYWORD_ONLY)


def _call(target: Callable[..., Any], given: Mapping[str, Any]) -> Any:
    parameters = inspect.signature(target, eval_str=True).parameters
    return target(
        **{
            name: _call(parameter.annotation, given) if _is_group(parameter) else given[name]
            for name, parameter in parameters.items()
        }
    )


def _is_group(parameter: inspect.Parameter) -> bool:
    return isinstance(parameter.annotation, type) and issubclass(parameter.annotation, FlagGroup)

"""A dataclass that is quick to define, for the modules that every command imports.

`dataclass` compiles each method that it adds. Over some forty classes, that took a tenth of a small
comparison.
"""

from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(eq_default=False, field_specifiers=(field,))
def light_dataclass(cls: type[T]) -> type[T]:
    """Adds `__init__` alone, so two instances are equal only if they are the same one."""
    # Without a docstring, `dataclass` would write one from the signature.
    cls.__doc__ = cls.__doc__ or cls.__name__
    return dataclass(eq=False, repr=False, match_args=False)(cls)

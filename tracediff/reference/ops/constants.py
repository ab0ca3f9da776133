"""Constant, in all of its forms."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracediff.core.dtypes import Array
from tracediff.reference.registry import operator

_LISTED_TYPES = {"float": np.float32, "int": np.int64, "string": object}


@operator("Constant")
def constant(**attributes: Any) -> Array:
    if len(attributes) != 1:
        raise ValueError(f"it needs exactly one value, and has {len(attributes)}")
    ((name, value),) = attributes.items()
    if isinstance(value, np.ndarray):
        return value
    return np.array(value, _LISTED_TYPES[name.removeprefix("value_").removesuffix("s")])

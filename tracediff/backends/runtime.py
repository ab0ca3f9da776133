"""What tracediff needs of a live runtime."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tracediff.core.dtypes import Value

# Takes the feeds, and returns the graph's outputs by name.
RunFunction = Callable[[dict[str, Value]], Mapping[str, Value]]
LoadFunction = Callable[[str], RunFunction]


@dataclass(frozen=True)
class Runtime:
    """A runtime's name, and its function from a model's path to a `Run`."""

    name: str
    load: LoadFunction
    # Runs to spend before the runtime does what it is meant to: a JIT captures first.
    warm_runs: int = 0

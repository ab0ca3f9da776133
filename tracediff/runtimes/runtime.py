"""What tracediff needs of a live runtime."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tracediff.dtypes import Value

# Takes the feeds, and returns the graph's outputs by name.
Run = Callable[[dict[str, Value]], Mapping[str, Value]]
Load = Callable[[str], Run]


@dataclass(frozen=True)
class Runtime:
    """A runtime's name, and its function from a model's path to a `Run`."""

    name: str
    load: Load
    # Runs to spend before the runtime does what it is meant to: a JIT captures first.
    warm_runs: int = 0

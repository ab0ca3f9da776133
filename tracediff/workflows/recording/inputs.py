"""What the user has chosen of a recording's inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import field
from pathlib import Path
from typing import Any

from tracediff.core.errors import TracediffError
from tracediff.core.light_dataclass import light_dataclass
from tracediff.models.feeds.request import InputRequest


@light_dataclass
class Inputs:
    """Where a recording's inputs come from. True if the user chose anything."""

    given: Path | Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None
    request: InputRequest = field(default_factory=InputRequest)
    data_set: int | None = None
    steps: int | None = None
    # The pairs of --carry: an output and an input, in either order.
    carry: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.steps is not None and self.steps < 1:
            raise TracediffError(f"--steps is {self.steps}. Give a number of 1 or more.")

    def __bool__(self) -> bool:
        is_given = self.given is not None or self.data_set is not None
        return is_given or bool(self.request or self.steps or self.carry)

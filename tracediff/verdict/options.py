"""What a user can choose about a comparison."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import field
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from tracediff.core.errors import TracediffError
from tracediff.core.light_dataclass import light_dataclass

if TYPE_CHECKING:
    from tracediff.core.graph import Node
    from tracediff.core.report import TensorResult
    from tracediff.trace.reader import Trace
    from tracediff.verdict.baseline import Baseline
    from tracediff.verdict.case import Case
    from tracediff.verdict.tolerance import Tolerance

PRECISION_NAMES = ("tf32", "fp16", "bf16")


@light_dataclass
class Selection:
    """The tensors to judge: those that pass every filter, and the graph's outputs."""

    op_types: tuple[str, ...] = ()
    # Patterns for a tensor's or its node's name.
    only: tuple[str, ...] = ()
    every: int = 1

    def __post_init__(self) -> None:
        if self.every < 1:
            raise TracediffError(f"--every is {self.every}. Give a number of 1 or more.")

    def __bool__(self) -> bool:
        return bool(self.op_types or self.only) or self.every > 1

    def pick(self, trace: Trace) -> set[str]:
        names = [name for name, node in trace.producers.items() if self.admits(name, node)]
        if self and not names:
            ops = ", ".join(sorted({node.op for node in trace.nodes}))
            raise TracediffError(
                f"the selection matches no tensor. The model's operators are {ops}; "
                "`tracediff show` lists its tensors."
            )
        return {*names[:: self.every], *trace.outputs}

    def admits(self, name: str, node: Node | None) -> bool:
        """Whether a tensor passes the filters by operator and name. Graph inputs have no node."""
        if self.op_types and not (node and node.op in self.op_types):
            return False
        names = (name, node.name) if node else (name,)
        return not self.only or any(
            own == pattern or fnmatchcase(own, pattern) for pattern in self.only for own in names
        )


@light_dataclass
class Options:
    on_failure: str = "terminate"
    # What the backend computes in, where that is less than it dumps.
    precision: str | None = None
    # The shortcuts that are accepted, by name.
    allow: tuple[str, ...] = ()
    tolerance: Tolerance | None = None
    baseline: Baseline | None = None
    selection: Selection = field(default_factory=Selection)
    allow_partial: bool = False
    # Replay even what the scan clears, to give every tensor its `local_error`. No verdict changes.
    replay_all: bool = False
    statistics: bool = False
    explain: bool = True
    # Sees each cause as it is found.
    on_cause: Callable[[TensorResult, Case], None] | None = None

    def __post_init__(self) -> None:
        if self.on_failure not in ("terminate", "continue"):
            raise TracediffError(f"on_failure is {self.on_failure!r}. Use terminate or continue.")
        if self.precision not in (None, *PRECISION_NAMES):
            raise TracediffError(f"precision is {self.precision!r}. Use fp16, bf16 or tf32.")
        for name in self.allow:
            from tracediff.verdict.shortcuts import SHORTCUTS

            if name not in SHORTCUTS:
                raise TracediffError(f"there is no shortcut {name!r}. Use {', '.join(SHORTCUTS)}.")
        if self.allow and self.tolerance:
            raise TracediffError(
                "--allow has no effect with a fixed tolerance (--atol, --rtol or --decimal). "
                "Drop one of them."
            )

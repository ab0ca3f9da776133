"""What the walk asks a judge, and what it answers."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tracediff.core.report import Mismatch
from tracediff.verdict.backend import BackendTensor
from tracediff.verdict.residual import Residual

if TYPE_CHECKING:
    from tracediff.verdict.case import Case

# Says what a cause did wrong, and whether that reproduces its output.
Explain = Callable[["Case"], tuple[str, bool] | None]


@dataclass(frozen=True)
class Question:
    index: int
    name: str
    shown: BackendTensor
    # Whether a NaN, an infinity or an overflowing value has reached the node from a cause.
    poisoned: bool
    # The causes found so far.
    causes: Collection[str] = ()
    # Dumped tensors to replay instead of reading.
    distrusted: Collection[str] = ()


@dataclass(frozen=True)
class Judgement:
    # The relative L2 error against the right result.
    local_error: float | None = None
    # These are set only for a wrong tensor; the last two as far as they can be had.
    mismatch: Mismatch | None = None
    residual: Residual | None = None
    case: Case | None = None
    note: str | None = None

"""What the walk asks a judge, and what it answers."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from tracediff.core.report import Mismatch
from tracediff.verdict.backend import BackendTensor
from tracediff.verdict.residual import Residual

if TYPE_CHECKING:
    from tracediff.verdict.case import Case


class Explanation(NamedTuple):
    """What a cause did wrong."""

    text: str
    # True for a hypothesis that reproduces the backend's output, False for a pattern.
    is_reproduced: bool
    # True for a loss of precision, as a narrower type or a fitted function has; False for a slip.
    is_rounding: bool = False


Explain = Callable[["Case"], Explanation | None]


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

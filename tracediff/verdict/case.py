"""All that is known about one cause, for those who explain or reproduce it."""

from __future__ import annotations

from dataclasses import dataclass

from tracediff.core.dtypes import Value
from tracediff.verdict.bounds import Bound
from tracediff.verdict.replay import NodeRun, Replay
from tracediff.verdict.residual import Residual


@dataclass(frozen=True)
class Case:
    replay: Replay
    # The node's place in `replay.nodes`, and which of its outputs is wrong.
    index: int
    output: int
    # The node on the backend's own inputs, with its right outputs.
    run: NodeRun
    actual: Value
    bound: Bound
    # None if the shape or the type is wrong.
    residual: Residual | None

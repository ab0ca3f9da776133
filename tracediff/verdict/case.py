"""What the walk asks of the judge, and all that is known about one tensor once it is replayed."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, NamedTuple

from tracediff.core.dtypes import Value
from tracediff.core.light_dataclass import light_dataclass
from tracediff.core.report import Mismatch

if TYPE_CHECKING:
    from tracediff.verdict.bounds import Bound
    from tracediff.verdict.replay import NodeRun, Replay
    from tracediff.verdict.residual import Residual


@light_dataclass
class Question:
    # The node's place in the trace, and the output to judge.
    index: int
    name: str
    # Whether a NaN, an infinity or an overflowing value has reached the node from a cause.
    poisoned: bool = False
    # The tensors that were wrong so far.
    wrong: Collection[str] = ()


@light_dataclass
class Case:
    replay: Replay
    # The node's place in `replay.nodes`, and which of its outputs is judged.
    index: int
    output: int
    # The node's replay: the backend's own inputs, and the outputs that are right for them.
    run: NodeRun
    actual: Value
    bound: Bound
    # Set once the values are found wrong. It stays None for a wrong shape or type.
    residual: Residual | None = None

    @classmethod
    def of(cls, replay: Replay, question: Question) -> Case:
        """Raises OperatorError or Unjudgeable if the node cannot be replayed."""
        held = replay.backend.read(question.name)
        run = replay.run(question.index)
        output = run.node.outputs.index(question.name)
        bound = replay.bound(run, output, held.precision)
        return cls(replay, question.index, output, run, held.value, bound)

    @property
    def name(self) -> str:
        return self.run.node.outputs[self.output]

    @property
    def expected(self) -> Value:
        return self.run.outputs[self.output]


@light_dataclass
class Judgement:
    # The relative L2 error against the right result.
    local_error: float | None = None
    # These are set only for a wrong tensor, and the last two only if they are available.
    mismatch: Mismatch | None = None
    residual: Residual | None = None
    case: Case | None = None
    note: str | None = None


class Explanation(NamedTuple):
    """What a cause did wrong."""

    text: str
    # True for a hypothesis that reproduces the backend's output, False for a pattern.
    is_reproduced: bool
    # True for a loss of precision, as a narrower type or a fitted function has; False for a slip.
    is_rounding: bool = False


Explain = Callable[[Case], Explanation | None]

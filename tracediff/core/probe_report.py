"""The result of a probe, as plain data."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from tracediff.core.report import HasExitStatus, ShortcutFinding, TensorResult, accepting

# From the worst.
FAULTS = ("crashed", "hung", "wrong")
STATUSES = ("right", "wrong", "refused", "crashed", "hung")


@dataclass
class ProbeFinding:
    """One kind of failure, shown by the smallest case that was found to have it."""

    # One operator, or those of a group of nodes in their order.
    ops: list[str]
    # "wrong", "crashed", "hung" or "refused".
    status: str
    # What the case needs in order to fail, such as "int64" or "negative indices".
    needs: list[str]
    # What the backend did, or said.
    explanation: str
    # The case: its inputs in words, a lone node's attributes, its opset, and where it came from.
    case: str
    attributes: dict[str, Any]
    opset: int
    origin: str
    # How many cases failed in this way.
    cases: int = 1
    # For a wrong result, the verdict on it.
    cause: TensorResult | None = None
    # The models that have a node which fails so, on its recorded values.
    models: list[str] = field(default_factory=list)
    repro: str | None = None
    # Under a baseline: whether it is no worse than there, or else how it has grown.
    is_known: bool = False
    growth: str | None = None


@dataclass
class RefusedCases:
    """Cases of one operator that the backend refused with similar messages."""

    words: str
    cases: int
    # What sets the first few of them apart.
    examples: list[str]


@dataclass
class OperatorResult:
    op: str
    # By STATUSES, and "shortcut" and "unchecked".
    counts: Counter[str] = field(default_factory=Counter)
    # From the worst.
    findings: list[ProbeFinding] = field(default_factory=list)
    refusals: list[RefusedCases] = field(default_factory=list)
    # The models that have a node of it which the backend cannot run.
    blocks: list[str] = field(default_factory=list)

    @property
    def cases(self) -> int:
        return self.counts.total()

    @property
    def status(self) -> str:
        """The worst of its findings. Refused variations do not count if others have run."""
        if self.findings:
            return self.findings[0].status
        return "right" if self.counts["right"] or self.counts["shortcut"] else "unchecked"

    @property
    def explanation(self) -> str | None:
        return self.findings[0].explanation if self.findings else None

    @property
    def repro(self) -> str | None:
        return self.findings[0].repro if self.findings else None


@dataclass(repr=False)
class ProbeReport(HasExitStatus):
    """What a probe found. It is true only if it passed, and `str` gives the terminal's text.

    Attributes:
        passed: Whether every operator and every group was found right.
        exit_status: That of `tracediff probe`: 0 passed, 1 not right, 2 could not be told.
        operators: For each operator, its `op`, `status`, `cases`, `counts`, `explanation`,
            `repro`, `findings` and `refusals`.
        patterns: The groups of nodes that are right one by one and fail together, each with
            its `ops`, `status`, `explanation` and `repro`.
        missing: The operators that keep a model from running, from the one that blocks most.
        shortcuts: Accuracy that the backend gives up on purpose. `accept` has the words for it.
        notes: Sentences that do not affect the status.
        problems: Sentences on what could not be checked. Each keeps the probe from passing.
    """

    # None if the cases were only written.
    backend: str | None
    models: list[str] = field(default_factory=list)
    operators: list[OperatorResult] = field(default_factory=list)
    patterns: list[ProbeFinding] = field(default_factory=list)
    # The outcomes of the groups' cases.
    pattern_counts: Counter[str] = field(default_factory=Counter)
    # Their `tensors` are the operators or groups that show them.
    shortcuts: list[ShortcutFinding] = field(default_factory=list)
    # The baseline's entries that are right now.
    gone: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    # How many cases were written as a test suite.
    written: int = 0
    command: str | None = None
    started: datetime = field(default_factory=lambda: datetime.now().astimezone())
    seconds: float = 0.0

    @property
    def cases(self) -> int:
        return sum(operator.cases for operator in self.operators) + self.pattern_counts.total()

    @property
    def counts(self) -> dict[str, int]:
        """How many operators have each status."""
        counted = Counter(operator.status for operator in self.operators)
        return {status: counted[status] for status in (*STATUSES, "unchecked")}

    @property
    def findings(self) -> list[ProbeFinding]:
        return [found for op in self.operators for found in op.findings] + self.patterns

    @property
    def missing(self) -> list[OperatorResult]:
        return sorted((op for op in self.operators if op.blocks), key=lambda op: -len(op.blocks))

    @property
    def accept(self) -> list[str]:
        return accepting(self.shortcuts)

    @property
    def exit_status(self) -> int:
        if self.shortcuts or any(not finding.is_known for finding in self.findings):
            return 1
        return 2 if self.problems else 0

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {status}" for status, count in self.counts.items() if count)
        return f"<ProbeReport on {self.backend}: {self.outcome}; {counts}>"

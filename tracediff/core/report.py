"""The result of a comparison, as plain data."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from operator import attrgetter
from typing import NamedTuple

from tracediff.core.dtypes import Array
from tracediff.core.graph import Node, SourceLocation, TensorInfo

# The operator name shown when a backend's own loop feeds a step the wrong input.
HANDOVER = "Handover"


class Verdict(StrEnum):
    """What a comparison says of one tensor. Each member equals its name in lower case."""

    MATCH = "match"
    CAUSE = "cause"
    INHERITED = "inherited"
    MISSING = "missing"
    UNCHECKED = "unchecked"


class Difference(NamedTuple):
    """How far a tensor lies from the recorded one, with all the error that has piled up."""

    # The L2 norm of the error over that of the expected tensor. Infinite after a new NaN.
    relative: float
    cosine: float
    largest: float


class Element(NamedTuple):
    index: tuple[int, ...]  # type: ignore[assignment]
    expected: float | int | str
    actual: float | int | str


class Mismatch(NamedTuple):
    """What is wrong with a cause, against the right result for the backend's own inputs."""

    wrong: int
    total: int
    # None if the shape or type is wrong; `form` then says how.
    worst: Element | None = None
    # The error that rounding could explain at the worst element.
    allowed: float = 0.0
    form: str | None = None
    # Where each element is within its bound: what is wrong with their bias or their variance.
    overall: str | None = None


class Evidence(NamedTuple):
    """A cause's values, for drawing. All three arrays have one shape."""

    expected: Array
    actual: Array
    wrong: Array


class Statistics(NamedTuple):
    """A tensor against the recorded one, in the detail that `compare --table` prints."""

    largest: Element
    smallest: Element
    mean_difference: float
    sqnr_db: float


@dataclass
class TensorResult:
    """The verdict on one tensor, and what it rests on. A field that does not apply is None.

    Attributes:
        name: The tensor's name in the trace.
        node: The node that made it, with its `name`, `op`, `inputs` and `attributes`.
        info: Its recorded `dtype` and `shape`.
        verdict: `match`; `cause` if its node is wrong; `inherited` if the node is right and
            only passes a difference on; `missing` if the backend did not give it; `unchecked`
            if it did and the tensor could not be judged.
        difference: Its distance from the trace, with the error of all earlier nodes.
        mismatch: For a cause, how many elements are wrong and the worst of them, or else the
            wrong shape or type.
        explanation: For a cause, what the node did wrong. It is proven only if `is_reproduced`.
        origin: For an inherited tensor, the name of the one where its difference began.
        reason: For an unchecked tensor, why.
        step: Of several runs, the one that all this is about: the first with the worst verdict.
        steps: Of several runs, those in which the tensor is a cause.
    """

    name: str
    node: Node
    info: TensorInfo
    verdict: Verdict
    difference: Difference | None = None
    # The relative L2 error that this node added. None where the scan spared a replay.
    local_error: float | None = None
    # Inherited: the tensor where the difference began, a cause or a rounding flip.
    origin: str | None = None
    # Unchecked: why.
    reason: str | None = None
    mismatch: Mismatch | None = None
    # A cause's explanation: a hypothesis that reproduces the output, or the error's pattern.
    explanation: str | None = None
    is_reproduced: bool = False
    # Nodes with no dumped output that were replayed to reach this one; they share the blame.
    region: tuple[Node, ...] = ()
    # The shortcut that the tensor shows. Its first tensor is a cause, and the others inherit.
    shortcut: str | None = None
    # A cause that the baseline lists: whether it is no worse than there, or else how it has grown.
    is_known: bool = False
    growth: str | None = None
    # Kept for the first causes, as far as a memory budget allows.
    evidence: Evidence | None = None
    statistics: Statistics | None = None
    provenance: SourceLocation | None = None
    # In a conversion's ranking: how far this node alone moves the outputs, if that was measured.
    effect: float | None = None
    step: int | None = None
    steps: tuple[int, ...] = ()


class Drift(NamedTuple):
    """A graph output's distance from the reference."""

    output: str
    difference: Difference
    # Where a large drift with no cause began, and its relative error there.
    began_at: str | None = None
    began_with: float | None = None
    # A conversion's logits: the share of positions that keep their top token, and the mean KL.
    top_1: float | None = None
    kl: float | None = None
    # A conversion's indices, and what they pick out: the share of them that both models give.
    agreement: float | None = None
    # Of several runs, the one in which the output is furthest off.
    step: int | None = None


class BackendFault(NamedTuple):
    """A way in which a live backend fails that no tensor's verdict shows."""

    # refused, crashed, hung or wrong.
    kind: str
    # alone, fused, untouched, repeated, second shape or second run. docs/reports.md has them.
    when: str
    # Empty if no node could be found.
    nodes: tuple[Node, ...]
    # The backend's last words, or what is wrong.
    words: str
    # The relative L2 error, where values are wrong.
    error: float = 0.0
    # Whether the baseline lists it, and it has not grown.
    is_known: bool = False
    # Of several runs, the first that shows it.
    step: int | None = None


@dataclass
class StepSummary:
    """One of several runs."""

    number: int
    # That of its set of inputs, if it has one.
    name: str
    # passed, failed, incomplete, missing, not reached or not selected.
    outcome: str
    # How many tensors have each verdict. Empty if they were not compared.
    counts: dict[str, int] = field(default_factory=dict)
    causes: list[str] = field(default_factory=list)
    # The relative L2 error of the output that is furthest off.
    drift: float | None = None

    @property
    def label(self) -> str:
        is_named = self.name not in ("", str(self.number))
        return f"step {self.number}" + f" ({self.name})" * is_named


class ProfileSummary(NamedTuple):
    """How the backend is taken to compute. Every bound of the run follows from this."""

    storage: str
    compute: str
    accumulator: str
    # "nhwc" for a dump with its channels last.
    layout: str | None
    # Those that were accepted.
    shortcuts: tuple[str, ...]


@dataclass
class ShortcutFinding:
    """Accuracy that the backend gives up on purpose, all over the run."""

    name: str
    description: str
    # The words on the command line that accept it.
    accept: tuple[str, ...]
    tensors: list[str] = field(default_factory=list)
    # The largest relative L2 error that it adds to one tensor.
    largest_error: float = 0.0


def accepting(shortcuts: list[ShortcutFinding]) -> list[str]:
    pairs = [
        pair
        for shortcut in shortcuts
        for pair in zip(shortcut.accept[::2], shortcut.accept[1::2], strict=True)
    ]
    # A later precision is a coarser one.
    precision = [pair for pair in pairs if pair[0] == "--precision"][-1:]
    others = (pair for pair in pairs if pair[0] != "--precision")
    return [word for pair in dict.fromkeys([*precision, *others]) for word in pair]


class HasExitStatus:
    """A result that is true only if it passed."""

    @property
    def exit_status(self) -> int:
        raise NotImplementedError

    @property
    def passed(self) -> bool:
        return self.exit_status == 0

    @property
    def outcome(self) -> str:
        return ("passed", "failed", "incomplete")[self.exit_status]

    def __bool__(self) -> bool:
        """So that `assert compare(...)` cannot pass by accident."""
        return self.passed


@dataclass(repr=False)
class Report(HasExitStatus):
    """Every verdict of one comparison. It is true only if it passed.

    As `compare` returns it, `str` gives the terminal's text and a notebook draws the HTML page.

    Attributes:
        passed: Whether the backend was checked and found right. A run with no cause still
            fails to pass if it has a problem or a failure.
        exit_status: That of `tracediff compare`: 0 passed, 1 wrong, 2 could not be told.
        tensors: A TensorResult for each tensor that was reached and selected, in execution order.
        causes: Those of `tensors` whose node is wrong.
        counts: How many of `tensors` have each verdict, by its name.
        drift: How far each graph output lies from the trace.
        notes: Sentences on how the run was read. They do not affect the status.
        problems: Sentences on what could not be checked. Each keeps the run from passing.
        failures: Sentences that show the backend wrong where no tensor can be blamed.
        backend_faults: The nodes that a live backend refuses, crashes on, hangs on, or gets wrong
            only together. Those that fail the run are told in `failures` too.
        steps: For a trace of several runs, each one's `outcome`, `counts`, `causes` and `drift`.
            `tensors` then has each tensor once, with its worst verdict.
    """

    model: str
    expected: str
    actual: str
    # Whether EXPECTED holds outputs only, so that a cause is a wrong output and no wrong node.
    is_golden: bool = False
    # In execution order. Under `terminate` it ends at the first cause.
    tensors: list[TensorResult] = field(default_factory=list)
    # Nodes in the main graph, and the types of the tensors that no node makes.
    node_count: int = 0
    inputs: dict[str, TensorInfo] = field(default_factory=dict)
    weights: dict[str, TensorInfo] = field(default_factory=dict)
    # Tensors after the first cause under `terminate`, and those that a selection left out.
    not_reached: int = 0
    not_selected: int = 0
    drift: list[Drift] = field(default_factory=list)
    # Sentences: naming rules, conventions, diagnoses of the whole run.
    notes: list[str] = field(default_factory=list)
    # Sentences, each of which keeps the run from passing.
    problems: list[str] = field(default_factory=list)
    # As problems, but each shows that the backend is wrong, where no tensor can be blamed.
    failures: list[str] = field(default_factory=list)
    backend_faults: list[BackendFault] = field(default_factory=list)
    unpaired: list[str] = field(default_factory=list)
    # When the comparison began. The command line adds how long it took, and its own words.
    started: datetime = field(default_factory=lambda: datetime.now().astimezone())
    seconds: float = 0.0
    command: str | None = None
    # None under a fixed tolerance.
    profile: ProfileSummary | None = None
    shortcuts: list[ShortcutFinding] = field(default_factory=list)
    # Graph outputs with no verdict, in a run with no new cause.
    uncompared_outputs: list[str] = field(default_factory=list)
    # The causes in the baseline that are right now.
    gone: list[str] = field(default_factory=list)
    # The command that cuts the causes out as test cases, where there is one.
    repro_command: str | None = None
    # Whether ACTUAL is a converted model. Its drift has the main output first.
    is_conversion: bool = False
    # Conversions: tensors by their node's effect on the outputs, and the nodes to keep in float32.
    ranking: list[TensorResult] = field(default_factory=list)
    keep_float32: list[str] = field(default_factory=list)
    steps: list[StepSummary] = field(default_factory=list)

    @property
    def causes(self) -> list[TensorResult]:
        blamed = Verdict.CAUSE  # Looking a member up takes longer than the rest.
        causes = [tensor for tensor in self.tensors if tensor.verdict is blamed]
        return sorted(causes, key=lambda cause: cause.step or 0)

    @property
    def new_causes(self) -> list[TensorResult]:
        """Those that fail the run: all but the ones that a baseline knows."""
        return [cause for cause in self.causes if not cause.is_known]

    @property
    def accept(self) -> list[str]:
        """The words on the command line that accept every shortcut that was found."""
        return accepting(self.shortcuts)

    @property
    def counts(self) -> dict[str, int]:
        counted = Counter(map(attrgetter("verdict"), self.tensors))
        return {verdict.value: counted[verdict] for verdict in Verdict}

    @property
    def exit_status(self) -> int:
        """0 if nothing is wrong, 1 if the backend is, 2 if that could not be told."""
        if self.new_causes or self.failures:
            return 1
        return 2 if self.problems else 0

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {verdict}" for verdict, count in self.counts.items())
        return f"<Report on {self.model}: {self.outcome}; {counts}>"

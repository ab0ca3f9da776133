"""Causes, folded and put into words. All text that leaves here is printable."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from functools import cached_property

from tracediff.core.dtypes import format_shape
from tracediff.core.graph import Node
from tracediff.core.light_dataclass import light_dataclass
from tracediff.core.report import HANDOVER, Report, TensorResult, Verdict
from tracediff.reports.text import counted, printable, step_ranges, told_apart

SIGNS = {"match": "✓", "cause": "✗", "inherited": "≈", "missing": "○", "unchecked": "?"}
_FEWEST_FOLDED = 3
_FIGURE = re.compile(r"[-+]?\d[\d,.]*(e[-+]?\d+)?")


@light_dataclass
class Finding:
    """One cause, or many of one operator and explanation."""

    causes: list[TensorResult]
    # Such as "all 12 Softmax nodes"; None for a single cause.
    title: str | None
    inherited: int

    @property
    def label(self) -> str:
        first = self.causes[0]
        return "known" if first.is_known else "cause"


@light_dataclass
class NodeInput:
    """What a node reads. `state` is a verdict, "input", "weight", or "" if it was not looked at."""

    name: str
    state: str
    shape: str


class Findings:
    """A report, indexed for the questions that its readers ask."""

    def __init__(self, report: Report) -> None:
        self.report = report

    @cached_property
    def by_name(self) -> dict[str, TensorResult]:
        return {tensor.name: tensor for tensor in self.report.tensors}

    @cached_property
    def unmade(self) -> set[str]:
        """The outputs of the nodes that a live backend cannot run."""
        alone = (fault.nodes[0] for fault in self.report.backend_faults if fault.when == "alone")
        return {name for node in alone for name in node.outputs}

    @cached_property
    def heirs(self) -> Counter[str | None]:
        """How many tensors inherit the difference that began at each tensor."""
        return Counter(t.origin for t in self.report.tensors if t.verdict is Verdict.INHERITED)

    @cached_property
    def folded(self) -> list[Finding]:
        """In the order of their first causes, with those that a baseline knows last."""
        alike: dict[object, list[TensorResult]] = defaultdict(list)
        causes = sorted(self.report.causes, key=lambda cause: cause.is_known)
        for cause in causes:
            alike[_kind(cause)].append(cause)
        findings = []
        for cause in causes:
            group = alike[_kind(cause)]
            if len(group) < _FEWEST_FOLDED or self.report.is_golden:
                findings.append(Finding([cause], None, self.heirs[cause.name]))
            elif cause is group[0]:
                inherited = sum(self.heirs[member.name] for member in group)
                findings.append(Finding(group, self._title(group), inherited))
        return findings

    def reads(self, tensor: TensorResult) -> list[str]:
        """What the tensor's node reads; for a fused region, what enters the region."""
        inside = {name for node in tensor.region for name in node.outputs}
        read = (name for node in (*tensor.region, tensor.node) for name in node.reads)
        return [name for name in dict.fromkeys(read) if name not in inside]

    def inputs(self, tensor: TensorResult) -> list[NodeInput]:
        return [self.input(name) for name in self.reads(tensor)]

    def input(self, name: str) -> NodeInput:
        state, info = "", None
        if name in self.by_name:
            state, info = self.by_name[name].verdict.value, self.by_name[name].info
        elif name in self.report.inputs:
            state, info = "input", self.report.inputs[name]
        elif name in self.report.weights:
            state, info = "weight", self.report.weights[name]
        return NodeInput(printable(name), state, format_shape(info.shape) if info else "")

    def place(self, tensor: TensorResult) -> str:
        """Such as "node 14 of 49", or "step 2, node 14 of 49; also in steps 3 to 5"."""
        place = self._place_of_node(tensor.node)
        if tensor.step is None:
            return place
        others = [step for step in tensor.steps if step != tensor.step]
        also = f"; also in {step_ranges(others)}" if others else ""
        return f"{printable(self.report.steps[tensor.step].label)}, {place}{also}"

    def _place_of_node(self, node: Node) -> str:
        """A golden trace cannot tell which node is wrong."""
        if node.op == HANDOVER:
            return "an input"
        if self.report.is_golden:
            return "a graph output"
        place = f"node {node.position + 1:,}"
        if self.report.node_count:
            place += f" of {self.report.node_count:,}"
        return "inside " + place if node.scope else place

    @cached_property
    def _nodes_by_op(self) -> Counter[str]:
        nodes = {_identity(tensor.node) for tensor in self.report.tensors}
        return Counter(op for op, *_ in nodes)

    def _title(self, group: list[TensorResult]) -> str:
        op = group[0].node.op
        wrong, seen = len({_identity(cause.node) for cause in group}), self._nodes_by_op[op]
        if wrong == 1:
            return printable(f"{len(group):,} tensors of one {op} node")
        if self.report.not_reached or self.report.not_selected:
            return printable(f"{wrong:,} {op} nodes")
        share = f"all {wrong:,}" if wrong == seen else f"{wrong:,} of {seen:,}"
        return printable(f"{share} {op} nodes")


def what_is_wrong(cause: TensorResult) -> list[str]:
    """The phrases of a sentence on how many elements are wrong, and the worst of them."""
    mismatch = cause.mismatch
    if mismatch is None:
        return []
    if mismatch.form:
        return [printable(mismatch.form)]
    count = f"{mismatch.wrong:,} of {counted(mismatch.total, 'element')}"
    if mismatch.worst is None:
        return [count]
    expected, actual = told_apart(mismatch.worst.expected, mismatch.worst.actual)
    where = f"worst at {format_shape(mismatch.worst.index)}:" if mismatch.worst.index else ""
    values = f"expected {expected}, actual {actual}"
    is_number = actual not in ("NaN", "Inf", "-Inf")
    allowed = f"(allowed ±{mismatch.allowed:.2g})" if mismatch.allowed and is_number else ""
    if mismatch.overall:
        return [f"{count} are too far off as a whole: {mismatch.overall}"]
    return list(filter(None, [count + ";", where, values, allowed]))


def written_in(cause: TensorResult) -> dict[str, list[str]]:
    """The words on the node's PyTorch module and source line, under their labels."""
    if (origin := cause.provenance) is None:
        return {}
    kind = (origin.module_class or "").rpartition(".")[2]
    module = [origin.module, f"({kind})" if origin.module and kind else kind]
    source = [origin.file and f"{origin.file}:{origin.line}", origin.code and f"`{origin.code}`"]
    labelled = {"module": module, "source": source}
    return {
        label: [printable(word) for word in words if word]
        for label, words in labelled.items()
        if any(words)
    }


def fused_ops(tensor: TensorResult, most: int = 8) -> str:
    """Such as "Conv+Relu"; the operator alone where nothing was fused."""
    ops = [printable(node.op) for node in (*tensor.region, tensor.node)]
    return "+".join(ops) if len(ops) <= most else f"{ops[0]}+…+{ops[-1]} ({len(ops):,} nodes)"


def _kind(cause: TensorResult) -> object:
    """A pattern's figures vary from node to node; a hypothesis's are what it says."""
    node, why = cause.node, cause.explanation or ""
    why = why if cause.is_reproduced else _FIGURE.sub("", why)
    why = cause.name if node.op == HANDOVER else why  # Those that are alike are one cause already.
    return node.domain, node.op, why, cause.is_known, tuple(other.op for other in cause.region)


def _identity(node: Node) -> tuple[str, int, str, bytes]:
    """The same for every output of a node, and for every iteration of a node in a loop."""
    return node.op, node.position, node.name, node.definition

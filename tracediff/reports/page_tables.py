"""The page's tables, as plain rows. To add one, list its function in `tables_of`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tracediff.core.report import Report
from tracediff.reports.summary import ranking_rows
from tracediff.reports.text import printable, ratio, some_of

_MOST_NAMED = 6
_OUTCOME_TONES = {"passed": "match", "failed": "cause", "incomplete": "inherited"}


class Cell(NamedTuple):
    text: str
    # The tensor that a click opens, by its printable name.
    tensor: str = ""
    # A verdict, whose colour it takes.
    tone: str = ""


class Table(NamedTuple):
    # The section's id in the page.
    name: str
    title: str
    # Each heading with its column's style: "number", "wide" for text that wraps, or "".
    columns: dict[str, str]
    rows: Sequence[Sequence[Cell]]
    # What a row is, and how many are shown before the reader asks for more.
    noun: str
    first: int = 10


def tables_of(report: Report) -> list[Table]:
    tables = _steps(report), _backend_faults(report), _ranking(report)
    return [table for table in tables if table.rows]


def _steps(report: Report) -> Table:
    columns = {
        "Step": "",
        "Outcome": "",
        "Drift": "number",
        "Inherited": "number",
        "Causes": "wide",
    }
    rows = [
        [
            Cell(step.label),
            Cell(step.outcome, tone=_OUTCOME_TONES.get(step.outcome, "missing")),
            Cell(ratio(step.drift)),
            Cell(f"{step.counts['inherited']:,}" if step.counts else "-"),
            Cell(" ".join(some_of(step.causes, _MOST_NAMED)), printable("".join(step.causes[:1]))),
        ]
        for step in report.steps
    ]
    # The first step that fails is in sight, however late it comes.
    failed = next((step.number for step in report.steps if step.outcome == "failed"), 0)
    return Table("steps", "Steps", columns, rows, "step", max(failed + 3, 10))


def _backend_faults(report: Report) -> Table:
    columns = {"The backend": "", "When": "", "Operator": "", "Node": "", "Its words": "wide"}
    known, rows = {tensor.name for tensor in report.tensors}, []
    for fault in report.backend_faults:
        ops, labels = (
            " ".join(some_of(names, _MOST_NAMED))
            for names in ([n.op for n in fault.nodes], [n.label for n in fault.nodes])
        )
        made = [name for node in fault.nodes for name in node.outputs if name in known]
        node = Cell(labels or "the whole model", printable(made[-1]) if made else "")
        kind = Cell(fault.kind, tone="cause")
        rows.append([kind, Cell(fault.when), Cell(ops), node, Cell(fault.words)])
    return Table("faults", "Nodes that the backend fails on", columns, rows, "fault")


def _ranking(report: Report) -> Table:
    columns = dict.fromkeys(("Rank", "Effect on the outputs", "Local error"), "number")
    columns |= {"Operator": "", "Node": "wide"}
    ranked = zip(report.ranking, ranking_rows(report, None), strict=True)
    rows = [
        [Cell(f"{rank:,}"), *map(Cell, texts), Cell(node, printable(tensor.name))]
        for rank, (tensor, (*texts, node)) in enumerate(ranked, 1)
    ]
    return Table("ranking", "Nodes by their effect on the outputs", columns, rows, "node")

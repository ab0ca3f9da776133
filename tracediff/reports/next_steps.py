"""What the reader of a page can do next. They may not be the one who ran the command."""

from __future__ import annotations

from typing import NamedTuple

from tracediff.reports.findings import Findings
from tracediff.reports.text import printable


class NextStep(NamedTuple):
    text: str
    command: str = ""


def next_steps(findings: Findings) -> list[NextStep]:
    report, steps = findings.report, []
    if report.problems:
        steps.append(NextStep("Mend the problem above, and compare again."))
    if not report.causes:
        return steps
    if report.is_golden:
        text = "This trace holds outputs only. To find the node, compare with a full trace from"
        return [*steps, NextStep(text, "tracediff record")]
    first = report.causes[0]
    node = printable(f"{first.node.label} ({first.node.op})")
    if first.region:
        text = f"Have the backend give the tensors before {node}, to narrow the fault to one node."
    else:
        text = f"Start with {node}: its result is wrong for the inputs that the backend gave it."
    steps.append(NextStep(text))
    if report.repro_command:
        steps.append(
            NextStep("Cut each cause out as a test case:", printable(report.repro_command))
        )
    if report.not_reached:
        steps.append(NextStep("To find the causes after this one, add", "-f continue"))
    return steps

"""What the reader of a page can do next. They may not be the one who ran the command."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tracediff.core.report import HANDOVER, Report, TensorResult
from tracediff.reports.findings import Findings
from tracediff.reports.text import counted, printable


class NextStep(NamedTuple):
    text: str
    command: str = ""


def next_steps(findings: Findings) -> list[NextStep]:
    report, steps = findings.report, []
    if report.problems:
        steps.append(NextStep("Fix the problem above, and compare again."))
    if slips := [cause for cause in report.new_causes if not cause.shortcut]:
        steps += _for_causes(report, slips[0])
    if report.backend_faults:
        steps.append(NextStep("Fix the nodes that the backend fails on. A table below has them."))
    if report.accept:
        text = "If the backend gives up this accuracy on purpose, accept that with"
        steps.append(NextStep(text, " ".join(report.accept)))
    if report.gone:
        text = "Take the fixed causes out of the baseline, so that they cannot come back, with"
        steps.append(NextStep(text, "--update-baseline"))
    if report.keep_float32:
        count = counted(len(report.keep_float32), "node")
        steps.append(NextStep(f"For less drift, convert again with the {count} below in float32."))
    return steps


def _for_causes(report: Report, first: TensorResult) -> Iterator[NextStep]:
    if report.is_golden:
        text = "This trace holds outputs only. To find the node, compare with a full trace from"
        yield NextStep(text, "tracediff record")
        return
    node = printable(f"{first.node.label} ({first.node.op})")
    if first.node.op == HANDOVER:
        yield NextStep(f"Start with how the backend's own loop makes {printable(first.name)}.")
    elif first.region:
        yield NextStep(f"Start with {node} and the nodes before it that share its blame.")
    else:
        yield NextStep(f"Start with {node}, the first that is wrong.")
    if report.repro_command:
        yield NextStep("Cut each cause out as a test case:", printable(report.repro_command))
    if report.not_reached:
        yield NextStep("To find the causes after this one, add", "-f continue")

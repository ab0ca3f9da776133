"""A probe's report as JSON, as JUnit XML and as a page. docs/probe.md describes them."""

from __future__ import annotations

from typing import Any
from xml.etree.ElementTree import Element, SubElement

from tracediff.core.probe_report import OperatorResult, ProbeFinding, ProbeReport
from tracediff.reports import probe_text
from tracediff.reports.html import tables_html
from tracediff.reports.json_report import run_fields, strict_json
from tracediff.reports.junit import add_sentences, junit_suite, junit_text
from tracediff.reports.page_tables import Cell, Table
from tracediff.reports.probe_text import to_markdown
from tracediff.reports.summary import Remark
from tracediff.reports.text import printable, printable_lines
from tracediff.reports.typesetter import Typesetter

__all__ = ["to_html", "to_json", "to_junit", "to_markdown"]


def to_json(report: ProbeReport) -> str:
    fields = {
        **run_fields(report),
        "backend": report.backend,
        "models": report.models,
        "cases": report.cases,
        "written": report.written,
        "counts": report.counts,
        "missing": [{"op": operator.op, "models": operator.blocks} for operator in report.missing],
        "shortcuts": [
            {"name": s.name, "description": s.description, "accept": s.accept}
            | {"ops": s.tensors, "largest_error": s.largest_error}
            for s in report.shortcuts
        ],
        "accept": report.accept,
        "gone": report.gone,
        "problems": report.problems,
        "notes": report.notes,
        "operators": list(map(_operator, report.operators)),
        "pattern_counts": dict(+report.pattern_counts),
        "patterns": list(map(_finding, report.patterns)),
    }
    return strict_json(fields, indent=1) + "\n"


def _operator(operator: OperatorResult) -> dict[str, Any]:
    return {
        "op": operator.op,
        "status": operator.status,
        "cases": operator.cases,
        "explanation": operator.explanation,
        "repro": operator.repro,
        "counts": dict(+operator.counts),
        "findings": list(map(_finding, operator.findings)),
        "refusals": operator.refusals,
    }


def _finding(finding: ProbeFinding) -> dict[str, Any]:
    fields = {
        key: value for key, value in vars(finding).items() if key not in ("cause", "is_known")
    }
    return fields | {
        "known": finding.is_known,
        "mismatch": finding.cause and finding.cause.mismatch,
    }


def to_junit(report: ProbeReport) -> str:
    """One test case for each operator, faulty pattern, shortcut and problem."""
    root, suite = junit_suite("probe", report)
    for operator in report.operators:
        case = SubElement(
            suite, "testcase", classname="probe.operators", name=printable(operator.op)
        )
        _judge(case, operator.findings)
        if operator.status == "unchecked":
            SubElement(case, "skipped", message="no case could be judged")
    for finding in report.patterns:
        case = SubElement(
            suite, "testcase", classname="probe.patterns", name=probe_text.title(finding)
        )
        _judge(case, [finding])
    shortcuts = list(map(probe_text.shortcut_text, report.shortcuts))
    add_sentences(suite, "failure", "shortcut", shortcuts)
    add_sentences(suite, "error", "problem", report.problems)
    return junit_text(root, [probe_text.headline(report), *map(printable_lines, report.notes)])


def _judge(case: Element, findings: list[ProbeFinding]) -> None:
    if not findings:
        return
    new = [finding for finding in findings if not finding.is_known]
    first = (new or findings)[0]
    message = printable(f"{first.status}: {first.explanation}")
    if new:
        element = SubElement(case, "failure", type=first.status, message=message)
    else:
        element = SubElement(case, "skipped", message=f"known to be {message}")
    lines = (line for f in findings for line in probe_text.finding_lines(f, Typesetter(100)))
    element.text = "\n".join(lines)


def to_html(report: ProbeReport) -> str:
    labelled = {
        "problem": report.problems,
        "backend": [report.backend] if report.backend else [],
        "missing": map(probe_text.missing_text, report.missing),
        "shortcut": map(probe_text.shortcut_text, report.shortcuts),
        "gone": report.gone,
        "note": report.notes,
    }
    faults = [finding for operator in report.operators for finding in operator.findings]
    faults.sort(key=lambda finding: (finding.status == "refused", not finding.models))
    tables = [
        _findings_table("findings", "Operators that fail", faults),
        _findings_table(
            "patterns", "Nodes that are right alone, and not together", report.patterns
        ),
        _operators_table(report),
    ]
    return tables_html(
        model=", ".join(report.models),
        outcome=report.outcome,
        headline=probe_text.headline(report),
        started=report.started,
        command=report.command,
        remarks=[Remark(label, [text]) for label, texts in labelled.items() for text in texts],
        tables=[table for table in tables if table.rows],
    )


def _findings_table(name: str, title: str, findings: list[ProbeFinding]) -> Table:
    columns = {"Status": "", "What": "wide", "Cases": "number", "Why": "wide", "Example": "wide"}
    rows = []
    for finding in findings:
        why, *example = probe_text.facts(finding).values()
        known = Cell(f"known: {finding.status}")
        status = known if finding.is_known else Cell(finding.status, tone="cause")
        texts = probe_text.title(finding), f"{finding.cases:,}", why, " · ".join(example)
        rows.append([status, *map(Cell, texts)])
    return Table(name, title, columns, rows, "finding", first=20)


def _operators_table(report: ProbeReport) -> Table:
    columns = {"Operator": "", "Status": ""}
    columns |= {column.capitalize(): "number" for column in probe_text.COLUMNS}
    rows = [
        [
            Cell(operator.op),
            Cell(operator.status, tone=probe_text.STYLES.get(operator.status, "cause")),
            *map(Cell, probe_text.cells(operator)),
            Cell(", ".join(probe_text.refused_variations(operator))),
        ]
        for operator in report.operators
    ]
    return Table(
        "operators", "Operators", columns | {"Refuses": "wide"}, rows, "operator", len(rows)
    )

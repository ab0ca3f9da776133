"""The report as one page that needs no other file. Its parts are in page/."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2

from tracediff.core.report import Report
from tracediff.reports import summary
from tracediff.reports.findings import SIGNS, Findings
from tracediff.reports.json_report import strict_json
from tracediff.reports.next_steps import next_steps
from tracediff.reports.page_data import page_data
from tracediff.reports.page_tables import Table, tables_of
from tracediff.reports.summary import Remark
from tracediff.reports.terminal import format_report
from tracediff.reports.text import printable, printable_lines
from tracediff.version import __version__

# A cell takes 12 bytes of the page. A notebook keeps every output, so it gets fewer.
_PAGE_CELLS = 260_000
_NOTEBOOK_CELLS = 40_000
_MOST_EXAMPLES = 5
_SCRIPTS = (
    "elements.js",
    "chart.js",
    "heatmap.js",
    "histogram.js",
    "causes.js",
    "table.js",
    "tables.js",
    "main.js",
)


def to_html(report: Report) -> str:
    return _page(report, _PAGE_CELLS)


def to_notebook_html(report: Report) -> str:
    """The page in a frame, apart from the notebook's styles and scripts, and the text below it.

    A viewer that strips frames still shows the text.
    """
    return (
        _templates()
        .get_template("notebook.html")
        .render(
            page=_page(report, _NOTEBOOK_CELLS),
            text=format_report(report, problems=True),
            outcome=report.outcome,
            headline=summary.headline(report),
        )
    )


def tables_html(
    *,
    model: str,
    outcome: str,
    headline: str,
    started: datetime,
    command: str | None,
    remarks: Sequence[Remark],
    tables: Sequence[Table],
) -> str:
    """A page of remarks and tables alone. `outcome` is passed, failed or incomplete."""
    header = {"model": model, "outcome": outcome, "headline": headline, "command": command}
    data: dict[str, Any] = {"tensors": []}
    return _rendered("frame.html", data, **header, started=started, remarks=remarks, tables=tables)


def _page(report: Report, cells: int) -> str:
    findings = Findings(report)
    leading = [Remark("shortcut", [summary.shortcut_sentence(one)]) for one in report.shortcuts]
    leading += summary.drift_remarks(findings, _MOST_EXAMPLES) + summary.profile_remarks(report)
    remarks = summary.coverage_remarks(findings, _MOST_EXAMPLES)
    remarks += summary.unpaired_remarks(report, _MOST_EXAMPLES)
    return _rendered(
        "page.html",
        page_data(findings, cells),
        model=report.model,
        outcome=report.outcome,
        headline=summary.headline(report),
        started=report.started,
        command=report.command,
        report=report,
        summary=summary,
        signs=SIGNS,
        leading_remarks=leading,
        remarks=remarks,
        next_steps=next_steps(findings),
        tables=tables_of(report),
        text=format_report(report, problems=True),
    )


def _rendered(template: str, data: dict[str, Any], **fields: Any) -> str:
    script = "\n".join(['"use strict";', *map(_part, _SCRIPTS)])
    return (
        _templates()
        .get_template(template)
        .render(
            **fields,
            outcome_signs=summary.OUTCOME_SIGNS,
            version=__version__,
            style=_part("page.css"),
            script=script,
            script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            # With no "<" in it, no name can end the element that holds the data.
            data=strict_json(data, separators=(",", ":")).replace("<", "\\u003c"),
        )
    )


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_part),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(printable=printable, printable_lines=printable_lines)
    return environment


def _part(name: str) -> str:
    return (files(__package__) / "page" / name).read_text(encoding="utf-8")

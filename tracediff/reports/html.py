"""The report as one page that needs no other file. Its parts are in page/."""

from __future__ import annotations

import base64
import hashlib
from functools import cache
from importlib.resources import files

import jinja2

from tracediff.core.report import Report
from tracediff.reports import summary
from tracediff.reports.findings import SIGNS, Findings
from tracediff.reports.json_report import strict_json
from tracediff.reports.next_steps import next_steps
from tracediff.reports.page_data import page_data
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
    "ranking.js",
    "main.js",
)


def to_html(report: Report) -> str:
    return _page(report, _PAGE_CELLS)


def to_notebook_html(report: Report) -> str:
    """The page in a frame, apart from the notebook's styles and scripts, and the text below it.

    A viewer that strips frames still shows the text.
    """
    return _template("notebook.html").render(
        page=_page(report, _NOTEBOOK_CELLS),
        text=format_report(report, problems=True),
        outcome=report.outcome,
        headline=summary.headline(report),
    )


def _page(report: Report, cells: int) -> str:
    findings = Findings(report)
    script = "\n".join(['"use strict";', *map(_part, _SCRIPTS)])
    data = strict_json(page_data(findings, cells), separators=(",", ":"))
    remarks = summary.coverage_remarks(findings, _MOST_EXAMPLES)
    remarks += summary.unpaired_remarks(report, _MOST_EXAMPLES)
    return _template("page.html").render(
        report=report,
        summary=summary,
        signs=SIGNS,
        leading_remarks=summary.drift_remarks(findings, _MOST_EXAMPLES),
        remarks=remarks,
        next_steps=next_steps(findings),
        text=format_report(report, problems=True),
        version=__version__,
        style=_part("page.css"),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # With no "<" in it, no name can end the element that holds the data.
        data=data.replace("<", "\\u003c"),
    )


@cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(printable=printable, printable_lines=printable_lines)
    return environment.from_string(_part(name))


def _part(name: str) -> str:
    return (files(__package__) / "page" / name).read_text(encoding="utf-8")

"""A Report that shows itself: as text in `print`, and as the page in a notebook."""

from __future__ import annotations

from tracediff.core.report import Report


class DisplayedReport(Report):
    @classmethod
    def of(cls, report: Report) -> DisplayedReport:
        return cls(**vars(report))

    def __str__(self) -> str:
        from tracediff.reports.terminal import format_report

        return format_report(self, problems=True)

    def _repr_html_(self) -> str:
        from tracediff.reports.html import to_notebook_html

        return to_notebook_html(self)

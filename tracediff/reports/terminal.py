"""The report as text: causes, then drift and coverage, then the summary."""

from __future__ import annotations

from collections.abc import Iterator

from tracediff.core.report import Report
from tracediff.reports import summary
from tracediff.reports.cause_lines import finding_lines, title_lines
from tracediff.reports.findings import Finding, Findings
from tracediff.reports.tensor_lines import list_lines, table_lines
from tracediff.reports.text import counted, printable
from tracediff.reports.typesetter import Typesetter, join_blocks, words_of

# What keeps the answer to about one screen. -v lifts them all.
_MOST_IN_FULL = 4
_MOST_BY_TITLE = 12
_MOST_RANKED = 10
_MOST_KEPT = 20
_MOST_EXAMPLES = 3


def format_report(
    report: Report,
    *,
    verbosity: int = 0,
    colour: bool = False,
    width: int = 80,
    table: bool = False,
    list_unpaired: bool = False,
    problems: bool = False,
) -> str:
    """The text, with no final newline. `verbosity` is -1 for -q and 1 for -v.

    `report.problems` are left to the caller unless `problems` is set; the summary shows
    either way that the run did not pass. Only a name or a table may run past `width`.
    """
    layout, findings, verbose = Typesetter(width, colour), Findings(report), verbosity > 0
    blocks = [_sides(report, layout)] if verbosity >= 0 else []
    if verbose:
        blocks.append(list_lines(findings, layout))
    if table:
        blocks.append(table_lines(report, layout))
    if list_unpaired:
        blocks.append(
            [f"{layout.paint('unpaired', 'dim')}   {printable(n)}" for n in report.unpaired]
        )
    if verbosity >= 0:
        blocks += _cause_blocks(findings, layout, verbose)
        blocks.append(_shortcut_lines(report, layout))
        blocks += [layout.sentence("✗ failure", text, "failed") for text in report.failures]
        is_cut_out = any(fault.nodes and not fault.is_known for fault in report.backend_faults)
        if is_cut_out and report.repro_command and not report.causes:
            blocks[-1] += layout.field("  next", [printable(report.repro_command)])
        blocks += _conversion_blocks(report, layout, verbose)
        blocks.append(_remark_lines(findings, layout, verbose, list_unpaired))
    if problems:
        blocks += [layout.sentence("! problem", text, "incomplete") for text in report.problems]
    return join_blocks([*blocks, _summary_lines(report, layout)])


def _sides(report: Report, layout: Typesetter) -> list[str]:
    """Both sides have defaults, so the user may not know what was compared."""
    sides = {"expected": report.expected, "actual": report.actual}
    words = [f"{layout.paint(side, 'dim')} {printable(name)}" for side, name in sides.items()]
    return layout.wrap("", words, 0, "   ")


def _cause_blocks(findings: Findings, layout: Typesetter, verbose: bool) -> list[list[str]]:
    if verbose:
        causes = findings.report.causes
        full, rest = [Finding([cause], None, findings.heirs[cause.name]) for cause in causes], []
    else:
        full, rest = findings.folded[:_MOST_IN_FULL], findings.folded[_MOST_IN_FULL:]
    blocks = [finding_lines(findings, finding, layout) for finding in full]
    if rest:
        blocks.append(list(_brief_lines(findings, rest, layout)))
    if blocks and (repro_command := findings.report.repro_command):
        blocks[-1] += layout.field("  next", [printable(repro_command)])
    return blocks


def _shortcut_lines(report: Report, layout: Typesetter) -> list[str]:
    lines = []
    for shortcut in report.shortcuts:
        lines += layout.sentence("shortcut", summary.shortcut_sentence(shortcut))
    if lines:
        lines += layout.field("  accept", [*words_of("if intended, with"), " ".join(report.accept)])
    return lines


def _brief_lines(findings: Findings, rest: list[Finding], layout: Typesetter) -> Iterator[str]:
    for finding in rest[:_MOST_BY_TITLE]:
        yield from title_lines(findings, finding, layout)
    unnamed = sum(len(finding.causes) for finding in rest[_MOST_BY_TITLE:])
    more = f"{counted(unnamed, 'further cause')}; " if unnamed else ""
    yield from layout.sentence("  more", more + "-v shows every cause in full")


def _conversion_blocks(report: Report, layout: Typesetter, verbose: bool) -> Iterator[list[str]]:
    if rows := summary.ranking_rows(report, None if verbose else _MOST_RANKED):
        table = layout.columns([["effect", "error", "operator", "node"], *rows], right=[0, 1])
        title = layout.sentence(
            "ranking", "nodes by their effect on the outputs, with their own error"
        )
        yield title + ["  " + line for line in table]
    if report.keep_float32:
        title = layout.sentence("keep", f"{counted(len(report.keep_float32), 'node')} in float32:")
        names = summary.python_list(report.keep_float32, None if verbose else _MOST_KEPT)
        yield title + layout.field("", names)


def _remark_lines(findings: Findings, layout: Typesetter, verbose: bool, listed: bool) -> list[str]:
    report = findings.report
    remarks = summary.drift_remarks(findings, None if verbose else _MOST_EXAMPLES)
    remarks += summary.profile_remarks(report)
    remarks += summary.coverage_remarks(findings, None if verbose else _MOST_EXAMPLES)
    if not listed:
        remarks += summary.unpaired_remarks(report, _MOST_EXAMPLES)
    lines, previous = [], None
    for label, words in remarks:
        lines += layout.field("" if label == previous else label, words)
        previous = label
    return lines + [line for note in report.notes for line in layout.sentence("note", note)]


def _summary_lines(report: Report, layout: Typesetter) -> list[str]:
    counts = [
        layout.paint(f"{count:,} {verdict}", verdict if count else "dim")
        for verdict, count in report.counts.items()
    ]
    outcome = report.outcome
    start = layout.paint(f"{summary.OUTCOME_SIGNS[outcome]} {outcome}:", outcome) + " "
    words = [*words_of(summary.headline(report) + ";"), summary.coverage(report)]
    if drift := summary.main_drift(report):
        # On one line with the verdict, so that neither can be read without the other.
        words = [" ".join([*words[:-1], words[-1] + ";", *drift])]
    return layout.wrap("", counts, 0, " · ") + layout.wrap(start, words, 2)

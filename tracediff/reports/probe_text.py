"""A probe's report as text, and as Markdown for a backend's README."""

from __future__ import annotations

import re

from tracediff.core.probe_report import STATUSES, OperatorResult, ProbeFinding, ProbeReport
from tracediff.core.report import ShortcutFinding
from tracediff.reports.findings import what_is_wrong
from tracediff.reports.summary import OUTCOME_SIGNS
from tracediff.reports.text import attribute_words, counted, printable, ratio, some_of
from tracediff.reports.typesetter import Typesetter, join_blocks, words_of
from tracediff.version import __version__

# Limits that keep the text short: findings in full, names in a list, and characters. -v lifts them.
_MOST_IN_FULL = 12
_MOST_NAMES = 12
_LONGEST_WHY = 110
# The operators of a pattern that its title names.
_MOST_OPS = 10
MARKDOWN_START = "Probed with tracediff"
STYLES = {"right": "match", "refused": "inherited", "unchecked": "unchecked"}
COLUMNS = ("cases", *STATUSES, "other")


class DisplayedProbeReport(ProbeReport):
    def __str__(self) -> str:
        return format_probe(self, problems=True)


def format_probe(
    report: ProbeReport,
    *,
    verbosity: int = 0,
    colour: bool = False,
    width: int = 80,
    problems: bool = False,
) -> str:
    """The terminal's text. The options are those of `terminal.format_report`."""
    layout, verbose = Typesetter(width, colour), verbosity > 0
    blocks = []
    if verbosity >= 0 and report.backend:
        blocks.append(_table_lines(report, layout))
        faults = [f for f in report.findings if verbose or f.status != "refused" or f.ops[1:]]
        faults.sort(key=lambda finding: (finding.is_known, not finding.models))
        if verbose or len(faults) <= _MOST_IN_FULL:
            blocks += [finding_lines(finding, layout) for finding in faults]
        else:
            blocks.append([line for f in faults for line in _brief_lines(f, layout)])
        blocks.append(_refusal_lines(report, layout, verbose))
        blocks.append(_remark_lines(report, layout, verbose))
    if problems:
        blocks += [layout.sentence("! problem", text, "incomplete") for text in report.problems]
    sign = layout.paint(f"{OUTCOME_SIGNS[report.outcome]} {report.outcome}", report.outcome)
    start = f"{sign}  " if report.backend else ""
    return join_blocks([*blocks, layout.wrap(start, words_of(headline(report)), 2)])


def headline(report: ProbeReport) -> str:
    if report.backend is None:
        return (
            "nothing was probed" if report.problems else f"Wrote {counted(report.written, 'case')}."
        )
    counts = ", ".join(f"{count:,} {status}" for status, count in report.counts.items() if count)
    text = f"{counted(len(report.operators), 'operator')}: {counts}."
    if report.pattern_counts:
        text += f" {counted(len(report.patterns), 'faulty pattern')}."
    if known := sum(finding.is_known for finding in report.findings):
        text += f" The baseline knows {counted(known, 'finding')}."
    unchecked = sum(op.counts["unchecked"] for op in report.operators)
    unchecked += report.pattern_counts["unchecked"]
    return (
        f"{text} {counted(report.cases, 'case')}{f', {unchecked:,} unchecked' * bool(unchecked)}."
    )


def cells(operator: OperatorResult) -> list[str]:
    """An operator's counts under COLUMNS. The last is of shortcuts and unchecked cases."""
    counts = [operator.counts[status] for status in STATUSES]
    numbers = [operator.cases, *counts, operator.cases - sum(counts)]
    return [f"{number:,}" if number else "" for number in numbers]


def title(finding: ProbeFinding) -> str:
    """Such as "Gather, with negative indices"."""
    needs = f", with {', '.join(finding.needs)}" if finding.needs else ""
    ops = "+".join(finding.ops[:_MOST_OPS])
    more = f"+… ({len(finding.ops)} nodes)" if finding.ops[_MOST_OPS:] else ""
    return printable(ops + more + needs)


def facts(finding: ProbeFinding) -> dict[str, str]:
    """What is said of a finding, under labels."""
    cause = finding.cause
    case = [printable(finding.case), *attribute_words(finding.attributes)]
    labelled = {
        "why": printable(finding.explanation),
        "case": f"{' '.join(case)}, at opset {finding.opset}",
        "wrong": " ".join(what_is_wrong(cause)) if cause else "",
        "models": printable(", ".join(finding.models)),
        "grown": finding.growth or "",
        "repro": printable(finding.repro or ""),
    }
    return {
        label: text
        for label, text in labelled.items()
        if text and (label == "why" or text != labelled["why"])
    }


def finding_lines(finding: ProbeFinding, layout: Typesetter) -> list[str]:
    lines = _title_lines(finding, layout, f"({counted(finding.cases, 'case')})")
    said = facts(finding)
    if "wrong" in said and said["why"].endswith(" elements are wrong"):
        del said["why"]  # It has no explanation but that count.
    for label, text in said.items():
        lines += layout.field(f"  {label}", words_of(text))
    return lines


def shortcut_text(shortcut: ShortcutFinding, most: int | None = None) -> str:
    where = " ".join(some_of(list(map(printable, shortcut.tensors)), most))
    return (
        f"{shortcut.description}, in {where}, and up to {ratio(shortcut.largest_error)} off. "
        f"Accept it with `{' '.join(shortcut.accept)}`."
    )


def missing_text(operator: OperatorResult) -> str:
    blocked = f"blocks {counted(len(operator.blocks), 'model')}: {', '.join(operator.blocks)}"
    return printable(f"{operator.op} {blocked}")


def refused_variations(operator: OperatorResult) -> list[str]:
    """What the backend refuses of an operator that it otherwise runs."""
    refusals = operator.refusals if operator.counts["refused"] < operator.cases else []
    examples = (example for refusal in refusals for example in refusal.examples)
    return [printable(example) for example in dict.fromkeys(examples)]


def _title_lines(finding: ProbeFinding, layout: Typesetter, more: str) -> list[str]:
    label = "○ known" if finding.is_known else f"✗ {finding.status}"
    style = "dim" if finding.is_known else "cause"
    return layout.field(label, words_of(f"{title(finding)} {more}"), style=style)


def _brief_lines(finding: ProbeFinding, layout: Typesetter) -> list[str]:
    why = printable(finding.explanation)
    why = why if len(why) <= _LONGEST_WHY else f"…{why[-_LONGEST_WHY:]}"
    repro = f" [{printable(finding.repro)}]" if finding.repro else ""
    return _title_lines(finding, layout, f"· {why}{repro}")


def _table_lines(report: ProbeReport, layout: Typesetter) -> list[str]:
    rows = [["operator", "status", *COLUMNS]]
    for operator in report.operators:
        status = layout.paint(operator.status, STYLES.get(operator.status, "cause"))
        rows.append([printable(operator.op), status, *cells(operator)])
    return layout.columns(rows, right=range(2, len(rows[0])))


def _refusal_lines(report: ProbeReport, layout: Typesetter, verbose: bool) -> list[str]:
    lines = []
    for operator in report.missing:
        stuck = next(f for f in operator.findings if f.models and f.status != "wrong")
        text = f"{missing_text(operator)} · {stuck.explanation}"
        lines += layout.sentence("✗ missing", text, "cause")
    for operator in report.operators:
        is_listed = verbose or len(report.operators) <= _MOST_NAMES or report.models
        if operator.refusals and is_listed and not operator.blocks:
            examples = some_of(refused_variations(operator), None if verbose else 4)
            why = ["·", *words_of(printable(operator.refusals[0].words))]
            said = why if operator.status == "refused" else examples
            lines += layout.field("refuses", [f"{printable(operator.op)}:", *said])
    return lines


def _remark_lines(report: ProbeReport, layout: Typesetter, verbose: bool) -> list[str]:
    lines = []
    for shortcut in report.shortcuts:
        text = shortcut_text(shortcut, None if verbose else _MOST_NAMES)
        lines += layout.sentence("≈ shortcut", text, "inherited")
    for name in report.gone:
        lines += layout.sentence("✓ gone", name, "match")
    for note in report.notes:
        lines += layout.sentence("note", note)
    faults = [finding for finding in report.findings if finding.status != "refused"]
    steps = ["-o DIR writes each finding as a model folder."] * any(not f.repro for f in faults)
    steps += ["-v says more of each."] * (len(faults) > _MOST_IN_FULL and not verbose)
    return lines + (layout.sentence("next", " ".join(steps)) if steps else [])


def to_markdown(report: ProbeReport) -> str:
    """A table for a README. It has no time or path, so it changes only when the backend does."""
    if report.problems and not report.operators:
        return f"{MARKDOWN_START}, which did not finish: {_escaped(report.problems[0])}\n"
    lines = [
        f"{MARKDOWN_START} {__version__}. {headline(report)}",
        "",
        "| operator | status | cases | right | fails with | refuses |",
        "|---|---|--:|--:|---|---|",
    ]
    for operator in report.operators:
        faults = (f for f in operator.findings if f.status != "refused")
        fails = "; ".join(dict.fromkeys(", ".join(f.needs) or "plain cases" for f in faults))
        refuses = refused_variations(operator)
        row = [
            operator.op,
            operator.status,
            *cells(operator)[:2],
            fails,
            " ".join(some_of(refuses, 6)),
        ]
        lines.append(f"| {' | '.join(map(_escaped, row))} |")
    if report.patterns:
        lines += ["", "| pattern | status | with |", "|---|---|---|"]
    for finding in report.patterns:
        row = ["+".join(finding.ops), finding.status, ", ".join(finding.needs)]
        lines.append(f"| {' | '.join(map(_escaped, row))} |")
    for shortcut in report.shortcuts:
        lines += ["", f"Shortcut: {_escaped(shortcut_text(shortcut).partition(' Accept')[0])}"]
    return "\n".join([*lines, ""])


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", printable(text))

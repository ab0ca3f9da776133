"""A finding as a block of lines, for a terminal or a test's failure message."""

from __future__ import annotations

from tracediff.core.report import TensorResult
from tracediff.reports.findings import (
    SIGNS,
    Finding,
    Findings,
    NodeInput,
    fused_ops,
    what_is_wrong,
    written_in,
)
from tracediff.reports.text import attribute_words, counted, printable, some_of
from tracediff.reports.typesetter import LABEL_WIDTH, Typesetter, words_of

_MOST_NAMES = 12
_FEW_NAMES = 3


def finding_lines(findings: Findings, finding: Finding, layout: Typesetter) -> list[str]:
    """The first cause in full; the others of a folded finding by name."""
    cause, *others = finding.causes
    lines = title_lines(findings, finding, layout)
    if others:
        lines += layout.field(
            "  first", _subject(findings, Finding([cause], None, 0), layout), "  "
        )
    if not findings.report.is_golden:
        lines += _node_lines(findings, cause, layout)
    if wrong := what_is_wrong(cause):
        lines += layout.field("  wrong", wrong if len(wrong) > 1 else words_of(wrong[0]))
    if cause.explanation and [cause.explanation] != wrong:
        lines += layout.sentence("  why", cause.explanation)
    if cause.growth:
        lines += layout.sentence("  worse", f"than in the baseline: {cause.growth}")
    if others:
        names = [printable(other.name) for other in others]
        lines += layout.field("  also", some_of(names, _MOST_NAMES))
    if finding.inherited:
        lines += layout.field("  spread", [f"inherited by {counted(finding.inherited, 'tensor')}"])
    return lines


def title_lines(findings: Findings, finding: Finding, layout: Typesetter) -> list[str]:
    start = layout.paint(f"{SIGNS['cause']} {finding.label}", "cause") + "  "
    return layout.wrap(start, _subject(findings, finding, layout), LABEL_WIDTH, "  ")


def marked_input(read: NodeInput, layout: Typesetter) -> str:
    """Only a match, the usual case, is marked by a sign alone."""
    if read.state == "match":
        return f"{read.name} {layout.paint(SIGNS['match'], 'match')}"
    if read.state in SIGNS:
        return f"{read.name} {layout.paint(f'({read.state})', read.state)}"
    return f"{read.name} {layout.paint(read.shape, 'dim')}" if read.shape else read.name


def _node_lines(findings: Findings, cause: TensorResult, layout: Typesetter) -> list[str]:
    node, lines = cause.node, []
    name = [printable(node.name)] if node.name not in ("", cause.name) else []
    if name or node.attributes:
        lines += layout.field(
            "  node" if name else "  with", name + attribute_words(node.attributes)
        )
    for label, words in written_in(cause).items():
        lines += layout.field(f"  {label}", words)
    # A dozen of a region's hundreds of names say no more than three do.
    most = _MOST_NAMES if len(cause.region) <= _MOST_NAMES else _FEW_NAMES
    if cause.region:
        labels = [printable(other.label) for other in cause.region]
        start = words_of("with nodes whose outputs are missing, so any may be at fault:")
        lines += layout.field("  fused", start + some_of(labels, most))
    if inputs := [marked_input(read, layout) for read in findings.inputs(cause)]:
        if len(inputs) > most + 1:
            inputs[most:] = [f"and {len(inputs) - most:,} more"]
        lines += layout.field("  inputs", inputs, "   ")
    return lines


def _subject(findings: Findings, finding: Finding, layout: Typesetter) -> list[str]:
    cause = finding.causes[0]
    if finding.title:
        return [layout.paint(finding.title, "bold")]
    place = layout.paint(f"({findings.place(cause)})", "dim")
    ops = "" if findings.report.is_golden else fused_ops(cause)
    return [layout.paint(printable(cause.name), "bold"), ops, place]

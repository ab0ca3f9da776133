"""Every tensor of a report, as a list or as a table of differences."""

from __future__ import annotations

from tracediff.core.dtypes import format_shape
from tracediff.core.report import Element, Report, TensorResult
from tracediff.reports.cause_lines import marked_input
from tracediff.reports.findings import SIGNS, Findings, fused_ops
from tracediff.reports.text import number, printable, ratio, told_apart
from tracediff.reports.typesetter import Typesetter, words_of

_INDENT = 13


def list_lines(findings: Findings, layout: Typesetter) -> list[str]:
    """Each tensor with its verdict, operator, error and inputs."""
    lines = []
    for tensor in findings.report.tensors:
        lines += _title(tensor, layout, str(tensor.info), _errors(tensor))
        inputs = [marked_input(read, layout) for read in findings.inputs(tensor)]
        lines += _detail("from", inputs, layout, "   ")
        if tensor.origin:
            lines += _detail("began at", [printable(tensor.origin)], layout)
        if tensor.reason:
            lines += _detail("why", words_of(printable(tensor.reason)), layout)
    return lines


def table_lines(report: Report, layout: Typesetter) -> list[str]:
    """The figures of each compared tensor, on a line below its name so that both stay whole."""
    measured = [tensor for tensor in report.tensors if tensor.statistics]
    if not measured:
        return []
    head = ["largest", "expected", "actual", "smallest", "expected", "actual"]
    rows = [[*head, "mean", "cosine", "SQNR"], *map(_figures, measured)]
    heading, *figures = layout.columns(rows, right=range(len(rows[0])))
    lines = [
        layout.paint("Absolute differences, with both values there; SQNR in dB", "dim"),
        heading,
    ]
    for tensor, line in zip(measured, figures, strict=True):
        lines += [*_title(tensor, layout, format_shape(tensor.info.shape)), line]
    return lines


def _title(tensor: TensorResult, layout: Typesetter, *details: str) -> list[str]:
    verdict = tensor.verdict.value
    start = layout.paint(f"{SIGNS[verdict]} {verdict}".ljust(_INDENT), verdict)
    words = [layout.paint(printable(tensor.name), "bold"), fused_ops(tensor)]
    words += [layout.paint(printable(detail), "dim") for detail in details]
    return layout.wrap(start, words, _INDENT, "  ")


def _detail(label: str, words: list[str], layout: Typesetter, gap: str = " ") -> list[str]:
    start = " " * _INDENT + layout.paint(label, "dim") + " "
    return layout.wrap(start, words, _INDENT + len(label) + 1, gap) if words else []


def _errors(tensor: TensorResult) -> str:
    if tensor.difference is None:
        return ""
    local = f" (local {ratio(tensor.local_error)})" if tensor.local_error else ""
    return f"error {ratio(tensor.difference.relative)}{local}"


def _figures(tensor: TensorResult) -> list[str]:
    statistics = tensor.statistics
    assert statistics is not None
    cosine = f"{tensor.difference.cosine:.6f}" if tensor.difference else "-"
    return [
        *_element(statistics.largest),
        *_element(statistics.smallest),
        number(statistics.mean_difference, 2),
        cosine,
        number(statistics.sqnr_db, 4),
    ]


def _element(element: Element) -> list[str]:
    expected, actual = element.expected, element.actual
    if isinstance(expected, str) or isinstance(actual, str):
        return ["-", number(expected), number(actual)]
    return [
        number(0 if expected == actual else abs(actual - expected), 2),
        *told_apart(expected, actual),
    ]

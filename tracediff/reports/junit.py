"""The report as JUnit XML, which CI systems draw as a list of tests."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import UTC
from typing import TYPE_CHECKING
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from tracediff.core.report import Report, TensorResult, Verdict
from tracediff.reports import summary
from tracediff.reports.cause_lines import finding_lines
from tracediff.reports.findings import Finding, Findings, fused_ops, what_is_wrong
from tracediff.reports.text import printable, printable_lines
from tracediff.reports.typesetter import Typesetter

if TYPE_CHECKING:
    from tracediff.core.probe_report import ProbeReport


def to_junit(report: Report) -> str:
    """One test case a tensor, and one for each failure or problem of the whole run."""
    model, findings = printable(report.model) or "tracediff", Findings(report)
    root, suite = junit_suite(model, report)
    for tensor in report.tensors:
        group = f"{model}.{printable(tensor.node.op)}"
        case = SubElement(suite, "testcase", classname=group, name=printable(tensor.name))
        _judge(case, tensor, findings)
    add_sentences(suite, "failure", "failure", report.failures)
    add_sentences(suite, "error", "problem", report.problems)
    lines = [summary.coverage(report), *map(printable_lines, report.notes)]
    lines += (
        f"{summary.shortcut_sentence(s)} Accept it with {' '.join(s.accept)}."
        for s in report.shortcuts
    )
    return junit_text(root, lines)


def junit_suite(name: str, report: Report | ProbeReport) -> tuple[Element, Element]:
    """The document's root, and its one suite."""
    seconds = f"{report.seconds:.3f}"
    # The schema's timestamp has no zone, and readers take it for UTC.
    started = report.started.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%S")
    root = Element("testsuites", name="tracediff", time=seconds)
    suite = SubElement(root, "testsuite", name=name, timestamp=started, time=seconds)
    if report.command:
        properties = SubElement(suite, "properties")
        SubElement(properties, "property", name="command", value=printable(report.command))
    return root, suite


def add_sentences(suite: Element, tag: str, kind: str, texts: Iterable[str]) -> None:
    for count, text in enumerate(map(printable_lines, texts), 1):
        case = SubElement(suite, "testcase", classname=suite.attrib["name"], name=f"{kind} {count}")
        SubElement(case, tag, type=kind, message=text.split("\n")[0]).text = text


def junit_text(root: Element, lines: Iterable[str]) -> str:
    """With the totals, and `lines` as the suite's output."""
    (suite,) = root
    for case in suite.iter("testcase"):
        case.set("time", "0")  # Required, though cases are not timed one by one.
    SubElement(suite, "system-out").text = "\n".join(lines)
    totals = {"tests": "", "failures": "/failure", "errors": "/error", "skipped": "/skipped"}
    for total, path in totals.items():
        suite.set(total, str(len(suite.findall("testcase" + path))))
        if total != "skipped":  # The schema has no such total at the root.
            root.set(total, suite.attrib[total])
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _judge(case: Element, tensor: TensorResult, findings: Findings) -> None:
    if tensor.is_known:
        why = printable(tensor.explanation or "wrong")
        SubElement(case, "skipped", message=f"a known cause: {why}")
    elif tensor.verdict is Verdict.CAUSE:
        why = printable(tensor.explanation or "") or " ".join(what_is_wrong(tensor))
        step = "" if tensor.step is None else f" in step {tensor.step}"
        message = f"{fused_ops(tensor)}{step}: {why}"
        failure = SubElement(case, "failure", type="cause", message=message)
        finding = Finding([tensor], None, findings.heirs[tensor.name])
        failure.text = "\n".join(finding_lines(findings, finding, Typesetter(width=100)))
    elif tensor.verdict in (Verdict.MISSING, Verdict.UNCHECKED):
        reason = printable(tensor.reason or "the backend did not give this tensor")
        SubElement(case, "skipped", message=f"{tensor.verdict.value}: {reason}")
    elif tensor.verdict is Verdict.INHERITED:
        origin = f" from {printable(tensor.origin)}" if tensor.origin else ""
        SubElement(case, "system-out").text = f"inherited{origin}: right, given its inputs"

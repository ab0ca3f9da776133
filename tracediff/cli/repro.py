"""`tracediff repro`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tracediff.cli import options
from tracediff.cli.console import say, say_error
from tracediff.cli.options import option
from tracediff.reports.text import counted, printable

if TYPE_CHECKING:
    from tracediff.core.report import Report, TensorResult
    from tracediff.workflows.repro import Repro


def repro(
    *,
    output: Annotated[
        Path, option("--output", "-o", metavar="DIR", help="Write a folder for each finding here.")
    ],
    force: options.ForceFlag = False,
    flags: options.ComparisonFlags,
) -> None:
    """For each finding, write a model folder with its node alone, its inputs and right outputs.

    Exit status: 0 repros were written or there is no cause, 2 could not compare.
    """
    from tracediff.workflows.repro import write_repros

    chosen = flags.options()
    with flags.opened() as comparison:
        report, repros = write_repros(comparison, chosen, output, force, _folded)
    for entry in repros:
        say(_line(entry))
    for failure in report.failures:
        say(printable(failure))
    written = sum(entry.folder is not None for entry in repros)
    if written:
        say(printable(f"Wrote {counted(written, 'repro')} to {output}."))
    elif not repros and not report.problems:
        coverage = ", ".join(f"{count} {verdict}" for verdict, count in report.counts.items())
        say(f"No node is a cause ({coverage}), so nothing was written.")
    for problem in report.problems:
        say_error(problem)
    if repros and not written:
        say_error("no cause could be cut out, for the reasons above.")
    raise typer.Exit(2 if not written and (repros or report.problems) else 0)


def _folded(report: "Report") -> "list[list[TensorResult]]":
    from tracediff.reports.findings import Findings

    return [finding.causes for finding in Findings(report).folded]


def _line(repro: "Repro") -> str:
    from tracediff.reports.findings import fused_ops

    if fault := repro.fault:
        subject = ", ".join(f"{node.scope}{node.label} ({node.op})" for node in fault.nodes)
        why = f": {fault.kind}"
    else:
        cause, *others = repro.causes
        subject = f"{cause.name} ({fused_ops(cause)})"
        if others:
            subject += f" and {counted(len(others), 'more tensor')} of that node"
        why = f": {cause.explanation}" if cause.explanation else ""
    if repro.alike:
        subject += f" and {counted(repro.alike, 'more node')} like it"
    if repro.step is not None:
        subject += f" in step {repro.step}"
    if repro.folder is None:
        return printable(f"No repro for {subject}: {repro.obstacle}.")
    outcome = ""
    if repro.widened_to:
        outcome = f" [right alone; the backend fails on these {repro.widened_to:,} nodes]"
    elif repro.fails is not None:
        outcome = " [fails on the backend]" if repro.fails else " [the backend does not fail on it]"
    return printable(f"{repro.folder}  {subject}{why}{outcome}")

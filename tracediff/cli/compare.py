"""`tracediff compare`."""

import shutil
from typing import TYPE_CHECKING, Annotated

import typer

from tracediff.cli import options
from tracediff.cli.console import shell_line, wants_colour
from tracediff.cli.options import option, report_flag
from tracediff.cli.report_files import ReportFiles

if TYPE_CHECKING:
    from tracediff.core.report import Report


_selection = options.in_panel("Selection")


def compare(
    *,
    flags: options.ComparisonFlags,
    on_failure: Annotated[
        str,
        option(
            "--on-failure",
            "-f",
            metavar="terminate|continue",
            help="Stop at the first cause (the default), or find them all.",
        ),
    ] = "terminate",
    repeat: Annotated[
        int, option("--repeat", metavar="N", help="Check N runs of the backend.", panel="Backend")
    ] = 1,
    known: options.BaselineFlags,
    replay_all: Annotated[
        bool,
        option("--replay-all", help="Report the error that every node adds.", panel="Verdicts"),
    ] = False,
    max_drift: Annotated[
        float | None,
        option(
            "--max-drift",
            metavar="X",
            help="Fail if a float output is further off, in relative L2: 0.05 is 5%.",
            panel="Verdicts",
        ),
    ] = None,
    op_type: Annotated[
        list[str] | None, _selection("--op-type", "OP", "Only nodes of this operator.")
    ] = None,
    only: Annotated[
        list[str] | None, _selection("--only", "GLOB", "Only tensors or nodes whose name matches.")
    ] = None,
    every: Annotated[int, _selection("--every", "N", "Only every Nth tensor.")] = 1,
    verbose: Annotated[bool, report_flag("--verbose", "-v", help="List every tensor.")] = False,
    quiet: options.QuietFlag = False,
    table: Annotated[
        bool, report_flag("--table", help="Print statistics for each tensor.")
    ] = False,
    list_unpaired: Annotated[
        bool, report_flag("--list-unpaired", help="List the files that pair with no tensor.")
    ] = False,
    reports: options.ReportFlags,
) -> None:
    """Name the operators that a backend gets wrong.

    Exit status: 0 passed, 1 the backend is wrong, 2 could not tell.
    """
    from tracediff.reports.terminal import format_report

    reads = flags.expected, flags.actual, flags.backend.names, known.baseline, flags.given.inputs
    files = ReportFiles(
        reports.json, reports.html, reports.junit, [*reads, *(flags.operators or ())]
    )
    with files.recording_errors():
        verbosity = options.verbosity_of(quiet, verbose)
        chosen = flags.options(
            on_failure=on_failure,
            baseline=known.chosen(),
            selection=options.selection_of(op_type, only, every),
            replay_all=replay_all or reports.html is not None,
            statistics=table,
        )
        with flags.opened(repeat) as comparison:
            report = comparison.run(chosen, max_drift)
    report.repro_command = _repro_command(flags, report)
    text = format_report(
        report,
        verbosity=verbosity,
        colour=wants_colour(),
        width=shutil.get_terminal_size().columns,
        table=table,
        list_unpaired=list_unpaired,
    )
    files.publish(report, text)
    raise typer.Exit(report.exit_status)


def _repro_command(flags: options.ComparisonFlags, report: "Report") -> str | None:
    from tracediff.core.report import HANDOVER

    has_node = any(cause.node.op != HANDOVER for cause in report.causes) or not report.causes
    if report.is_golden or flags.sides()[1].is_model or not has_node:
        return None
    return shell_line(["tracediff", "repro", *flags.words(), "-o", "bug/"])

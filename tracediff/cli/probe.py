"""`tracediff probe`."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from tracediff.cli import options
from tracediff.cli.console import progress_bar, wants_colour
from tracediff.cli.options import option, report_flag
from tracediff.cli.report_files import ProbeFiles


def probe(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL...]",
            help="Probe the nodes of these models. Default: every standard operator.",
            show_default=False,
        ),
    ] = None,
    *,
    op_type: Annotated[
        list[str] | None, option("--op-type", metavar="OP", help="Only this operator.")
    ] = None,
    cases: Annotated[
        int | None,
        option("--cases", metavar="N", help="Variations of each operator. Default: 40."),
    ] = None,
    output: Annotated[
        Path | None,
        option(
            "--output",
            "-o",
            metavar="DIR",
            help="Write each finding as a model folder; with no backend, each case.",
        ),
    ] = None,
    force: options.ForceFlag = False,
    operators: options.OperatorsFlag = None,
    backend: options.BackendFlags,
    verdicts: options.VerdictFlags,
    known: options.BaselineFlags,
    given: options.InputFlags,
    verbose: Annotated[
        bool, report_flag("--verbose", "-v", help="Show each finding in full.")
    ] = False,
    quiet: options.QuietFlag = False,
    reports: options.ReportFlags,
    markdown: Annotated[
        Path | None,
        report_flag("--markdown", metavar="FILE", help="Write a Markdown table of the operators."),
    ] = None,
) -> None:
    """Run every operator alone and in patterns, on the inputs that break backends.

    Exit status: 0 all are right, 1 at least one is not, 2 could not tell.
    """
    from tracediff.reports.probe_text import format_probe
    from tracediff.workflows.probe.run import ProbeRequest, run_probe

    reads = [*(models or ()), *(operators or ()), backend.names, known.baseline, given.inputs]
    files = ProbeFiles(reports.json, reports.html, reports.junit, reads, markdown)
    with files.recording_errors():
        verbosity = options.verbosity_of(quiet, verbose)
        options.register_operators(operators)
        request = ProbeRequest(
            models or (),
            options.comma_separated(op_type),
            cases,
            given.chosen(),
            output,
            force,
        )
        chosen = verdicts.chosen(baseline=known.chosen())
        with progress_bar("probing") as progress:
            report = run_probe(request, backend.chosen(None), chosen, progress)
    text = format_probe(
        report,
        verbosity=verbosity,
        colour=wants_colour(),
        width=shutil.get_terminal_size().columns,
    )
    files.publish(report, text)
    raise typer.Exit(report.exit_status)

"""`tracediff compare`."""

import shlex
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tracediff.cli import options
from tracediff.cli.console import progress_bar, say_error, wants_colour
from tracediff.cli.options import option
from tracediff.cli.report_files import ReportFiles
from tracediff.core.errors import TracediffError

if TYPE_CHECKING:
    from tracediff.core.report import Report

# What `repro` must be told too, to find the same causes.
_REPRO_FLAGS = {
    "model": "-m", "operators": "--ops", "runtime": "--runtime", "command": "--exec",
    "timeout": "--timeout", "names": "--names", "layout": "--layout", "precision": "--precision",
    "atol": "--atol", "rtol": "--rtol", "decimal": "--decimal", "inputs": "--inputs",
    "data_set": "--data-set", "seed": "--seed", "shape": "--shape", "dim": "--dim",
    "fill": "--fill", "variant": "--variant",
}  # fmt: skip


def _selection(name: str, metavar: str, help: str) -> Any:
    return option(name, metavar=metavar, help=help, panel="Selection")


def _report(*names: str, help: str, metavar: str | None = None) -> Any:
    return option(*names, metavar=metavar, help=help, panel="Reports")


def compare(
    context: typer.Context,
    expected: options.ExpectedArgument = None,
    actual: options.ActualArgument = None,
    on_failure: Annotated[
        str,
        option(
            "--on-failure",
            "-f",
            metavar="terminate|continue",
            help="Stop at the first cause (the default), or find them all.",
        ),
    ] = "terminate",
    model: options.TraceModel = None,
    variant: options.Variant = None,
    operators: options.Operators = None,
    runtime: options.Runtime = None,
    repeat: Annotated[
        int, option("--repeat", metavar="N", help="Check N runs of --runtime.", panel="Backend")
    ] = 1,
    command: options.Command = None,
    timeout: options.Timeout = None,
    names: options.Names = None,
    layout: options.Layout = None,
    precision: options.Precision = None,
    atol: options.Atol = None,
    rtol: options.Rtol = None,
    decimal: options.Decimal = None,
    allow_partial: options.AllowPartial = False,
    replay_all: Annotated[
        bool, option("--replay-all", help="Replay even what the scan clears.", panel="Verdicts")
    ] = False,
    op_type: Annotated[
        list[str] | None, _selection("--op-type", "OP", "Only nodes of this operator.")
    ] = None,
    only: Annotated[
        list[str] | None, _selection("--only", "GLOB", "Only tensors or nodes with such a name.")
    ] = None,
    every: Annotated[int, _selection("--every", "N", "Only every Nth tensor.")] = 1,
    verbose: Annotated[bool, _report("--verbose", "-v", help="List every tensor.")] = False,
    quiet: Annotated[bool, _report("--quiet", "-q", help="Print the summary alone.")] = False,
    table: Annotated[bool, _report("--table", help="Print statistics for each tensor.")] = False,
    list_unpaired: Annotated[
        bool, _report("--list-unpaired", help="List the files that pair with no tensor.")
    ] = False,
    json: Annotated[Path | None, _report("--json", metavar="FILE", help="Write JSON.")] = None,
    html: Annotated[Path | None, _report("--html", metavar="FILE", help="Write a page.")] = None,
    junit: Annotated[
        Path | None, _report("--junit", metavar="FILE", help="Write JUnit XML.")
    ] = None,
    inputs: options.GivenInputs = None,
    data_set: options.DataSet = None,
    seed: options.Seed = None,
    shape: options.Shapes = None,
    dim: options.Dims = None,
    fill: options.Fills = None,
) -> None:
    """Name the operators that a backend gets wrong.

    Exit status: 0 no cause, 1 at least one cause, 2 could not compare.
    """
    from tracediff.reports.terminal import format_report
    from tracediff.verdict.options import Options
    from tracediff.verdict.tolerance import Tolerance
    from tracediff.workflows.actual import Actual
    from tracediff.workflows.compare import run_comparison
    from tracediff.workflows.expected import split_arguments

    files = ReportFiles(json, html, junit, [expected, actual, names, inputs, *(operators or ())])
    with files.recording_errors(), progress_bar("recording") as progress:
        if quiet and verbose:
            raise TracediffError("-q prints less and -v more. Give one.")
        chosen = Options(
            on_failure=on_failure,
            precision=precision,
            tolerance=Tolerance.of(atol, rtol, decimal),
            selection=options.selection_of(op_type, only, every),
            allow_partial=allow_partial,
            replay_all=replay_all or html is not None,
            statistics=table,
        )
        options.load_operators(operators)
        first, second = split_arguments(expected, actual, has_model=model is not None)
        backend = Actual(second, runtime, repeat, command, timeout, names, layout)
        report = run_comparison(
            first,
            backend,
            chosen,
            options.inputs_of(inputs, data_set, seed, shape, dim, fill),
            model=model,
            variant=variant,
            progress=progress,
        )
    text = format_report(
        report,
        verbosity=-1 if quiet else int(verbose),
        colour=wants_colour(),
        width=shutil.get_terminal_size().columns,
        table=table,
        list_unpaired=list_unpaired,
        repro_command=None if backend.is_model else _repro_command(context.params, report),
    )
    try:
        files.write(report)
    finally:  # A long run's verdict is worth having even if its file cannot be written.
        print(text.rstrip("\n"))
    for problem in report.problems:
        say_error(problem)
    raise typer.Exit(report.exit_status)


def _repro_command(parameters: dict[str, Any], report: "Report") -> str | None:
    if report.is_golden:
        return None
    words = ["tracediff", "repro", *filter(None, (parameters["expected"], parameters["actual"]))]
    for parameter, flag in _REPRO_FLAGS.items():
        given = parameters[parameter]
        for value in given if isinstance(given, list | tuple) else [given]:
            words += [] if value is None else [flag, str(value)]
    return shlex.join([*words, "-o", "bug/"])

"""`tracediff repro`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tracediff.cli import options
from tracediff.cli.console import progress_bar, say, say_error
from tracediff.cli.options import option
from tracediff.reports.text import counted, printable

if TYPE_CHECKING:
    from tracediff.workflows.repro import Repro


def repro(
    output: Annotated[
        Path, option("--output", "-o", metavar="DIR", help="Gets one sub-folder for each cause.")
    ],
    expected: options.ExpectedArgument = None,
    actual: options.ActualArgument = None,
    force: options.Force = False,
    model: options.TraceModel = None,
    variant: options.Variant = None,
    operators: options.Operators = None,
    runtime: options.Runtime = None,
    command: options.Command = None,
    timeout: options.Timeout = None,
    names: options.Names = None,
    layout: options.Layout = None,
    precision: options.Precision = None,
    atol: options.Atol = None,
    rtol: options.Rtol = None,
    decimal: options.Decimal = None,
    allow_partial: options.AllowPartial = False,
    inputs: options.GivenInputs = None,
    data_set: options.DataSet = None,
    seed: options.Seed = None,
    shape: options.Shapes = None,
    dim: options.Dims = None,
    fill: options.Fills = None,
) -> None:
    """For each cause, write a model folder with that node alone, its inputs and right outputs.

    Exit status: 0 repros were written or there is no cause, 2 could not compare.
    """
    from tracediff.verdict.options import Options
    from tracediff.verdict.tolerance import Tolerance
    from tracediff.workflows.actual import Actual
    from tracediff.workflows.compare import run_comparison
    from tracediff.workflows.expected import split_arguments
    from tracediff.workflows.repro import write_repros

    tolerance = Tolerance.of(atol, rtol, decimal)
    chosen = Options(precision=precision, tolerance=tolerance, allow_partial=allow_partial)
    options.load_operators(operators)
    first, second = split_arguments(expected, actual, has_model=model is not None)
    backend = Actual(second, runtime, 1, command, timeout, names, layout)
    given = options.inputs_of(inputs, data_set, seed, shape, dim, fill)
    with progress_bar("recording") as progress:
        report, repros = write_repros(
            lambda watching: run_comparison(
                first, backend, watching, given, model=model, variant=variant, progress=progress
            ),
            chosen,
            output,
            force,
        )
    for entry in repros:
        say(_line(entry))
    for failure in report.failures:
        say(failure)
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


def _line(repro: "Repro") -> str:
    from tracediff.reports.findings import fused_ops

    cause, *others = repro.causes
    subject = f"{cause.name} ({fused_ops(cause)})"
    if others:
        subject += f" and {counted(len(others), 'more tensor')} of that node"
    if repro.folder is None:
        return printable(f"No repro for {subject}: {repro.obstacle}.")
    why = f": {cause.explanation}" if cause.explanation else ""
    return printable(f"{repro.folder}  {subject}{why}")

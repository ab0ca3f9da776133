"""`tracediff bisect`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tracediff.cli import options
from tracediff.cli.console import progress_bar, say
from tracediff.cli.options import option
from tracediff.cli.report_files import ReportFiles, write_text

if TYPE_CHECKING:
    from tracediff.workflows.bisect import Bisection

_MOST_LISTED = 30


def bisect(
    *,
    runtime: options.RequiredRuntimeFlag,
    expected: options.ExpectedArgument = None,
    output: Annotated[
        Path | None,
        option("--output", "-o", metavar="DIR", help="Save the subgraph as a model folder."),
    ] = None,
    force: options.ForceFlag = False,
    json: Annotated[Path | None, option("--json", metavar="FILE", help="Write JSON.")] = None,
    model: options.TraceModelFlag = None,
    operators: options.OperatorsFlag = None,
    verdicts: options.VerdictFlags,
    given: options.InputFlags,
) -> None:
    """Find the smallest subgraph that a runtime gets wrong with nothing inside it exposed.

    Exit status: 0 the untouched model is right, 1 it is wrong, 2 could not tell.
    """
    from tracediff.backends.registry import find_runtime
    from tracediff.core.errors import TracediffError
    from tracediff.models.model import Model
    from tracediff.models.places.export import write_model_folder
    from tracediff.reports.json_report import strict_json
    from tracediff.workflows.bisect import bisect_runtime
    from tracediff.workflows.expected import open_expected

    with ReportFiles(json=json).recording_errors():
        chosen = verdicts.chosen()
        options.register_operators(operators)
        found_runtime = find_runtime(runtime)
        wanted = given.chosen()
        with progress_bar("recording") as progress:
            opened = open_expected(expected, wanted, model=model, progress=progress)
        if opened.trace.header.outputs_only:
            raise TracediffError(
                f"{opened.trace.path} holds outputs only, and bisect needs every tensor. "
                "Give the model in its place."
            )
        found = bisect_runtime(opened.trace, found_runtime, chosen)
    for note in opened.notes:
        say(note)
    for line in _lines(found, runtime):
        say(line)
    if json:
        write_text(json, strict_json(_fields(found, runtime), indent=2) + "\n")
    if found.subgraph and output:
        part = found.subgraph
        write_model_folder(output, Model.from_proto(part.proto), part.feeds, part.expected, force)
        say(f"Saved it as the model folder {output}, with its inputs and right outputs.")
    elif found.subgraph:
        say("-o DIR saves it as a model folder.")
    raise typer.Exit(1 if found.cause else 0)


def _lines(found: "Bisection", runtime: str) -> list[str]:
    from tracediff.reports.text import counted, printable, told_apart
    from tracediff.workflows.live import describe_cause

    if found.cause is None:
        return [f"✓ {runtime} runs the untouched model correctly, so there is nothing to find."]
    if found.subgraph is None:
        return [
            f"✗ {runtime} ran the untouched model wrongly: {describe_cause(found.cause)}.",
            "No subgraph shows that again. If the fault comes and goes, try `compare --repeat`.",
        ]
    nodes = found.subgraph.nodes
    width = max(len(node.op) for node in nodes[:_MOST_LISTED])
    lines = [
        f"✗ {runtime} goes wrong on {len(nodes):,} of {counted(found.node_count, 'node')} "
        f"(found in {counted(found.runs, 'run')}):",
        *(printable(f"  {node.op:{width}}  {node.label}") for node in nodes[:_MOST_LISTED]),
    ]
    if len(nodes) > _MOST_LISTED:
        lines.append(f"  and {len(nodes) - _MOST_LISTED:,} more")
    wrong = describe_cause(found.cause)
    if worst := found.cause.mismatch and found.cause.mismatch.worst:
        expected, actual = told_apart(worst.expected, worst.actual)
        wrong += f"; worst at {list(worst.index)}: expected {expected}, actual {actual}"
    lines.append(f"{wrong}.")
    if found.vanishes:
        lines.append("These nodes are right once their tensors are exposed: suspect a fusion.")
    if not found.smallest:
        lines.append("The search stopped at its limit of runs, so a smaller subgraph may exist.")
    return lines


def _fields(found: "Bisection", runtime: str) -> dict[str, Any]:
    nodes = found.subgraph.nodes if found.subgraph else []
    return {
        "format": 1,
        "passed": found.cause is None,
        "runtime": runtime,
        "runs": found.runs,
        "nodes": [{"node": node.label, "op": node.op, "outputs": node.outputs} for node in nodes],
        "tensor": found.cause and found.cause.name,
        "mismatch": found.cause and found.cause.mismatch,
        "vanishes_when_exposed": found.vanishes,
        "smallest": found.smallest,
    }

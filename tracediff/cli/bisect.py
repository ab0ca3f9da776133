"""`tracediff bisect`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tracediff.cli import options
from tracediff.cli.console import progress_bar, say
from tracediff.cli.options import option
from tracediff.cli.report_files import ReportFiles, write_json

if TYPE_CHECKING:
    from tracediff.workflows.live.bisect import Bisection

_MOST_LISTED = 30


def bisect(
    *,
    expected: options.ExpectedArgument = None,
    output: Annotated[
        Path | None,
        option("--output", "-o", metavar="DIR", help="Save the subgraph as a model folder."),
    ] = None,
    force: options.ForceFlag = False,
    json: options.JsonFlag = None,
    model: options.TraceModelFlag = None,
    step: options.StepFlag = None,
    operators: options.OperatorsFlag = None,
    backend: options.BackendFlags,
    verdicts: options.VerdictFlags,
    given: options.InputFlags,
) -> None:
    """Find the smallest subgraph that a backend gets wrong, as with a faulty fusion.

    Exit status: 0 the untouched model is right, 1 it is wrong or does not run, 2 could not tell.
    """
    from tracediff.core.errors import TracediffError
    from tracediff.models.places.export import write_model_folder
    from tracediff.workflows.expected import open_expected
    from tracediff.workflows.live.bisect import bisect_backend

    with ReportFiles(json=json).recording_errors():
        chosen = verdicts.chosen()
        options.register_operators(operators)
        live = backend.chosen(None).backend()
        if live is None:
            raise TracediffError("bisect runs a backend. Give --runtime or --exec.")
        wanted = given.chosen()
        with progress_bar("recording") as progress:
            opened = open_expected(expected, wanted, model=model, progress=progress)
        if opened.trace.header.outputs_only:
            raise TracediffError(
                f"{opened.trace.path} holds outputs only, and bisect needs every tensor. "
                "Give the model in its place."
            )
        with live:
            for number in range(opened.trace.run_count) if step is None else [step]:
                found = bisect_backend(opened.trace.run(number), live, chosen)
                if found.symptom is not None:
                    break
    is_of_a_step = opened.trace.run_count > 1 and (step is not None or found.symptom is not None)
    for note in opened.notes:
        say(note)
    if is_of_a_step:
        say(f"In step {number}:")
    for line in _lines(found, live.name):
        say(line)
    if json:
        fields = _fields(found, live.name) | {"step": number if is_of_a_step else None}
        write_json(json, fields)
    if found.subgraph and output:
        part = found.subgraph
        write_model_folder(output, part.model, part.feeds, part.expected, force)
        say(f"Saved it as the model folder {output}, with its inputs and right outputs.")
    elif found.subgraph:
        say("-o DIR saves it as a model folder.")
    raise typer.Exit(0 if found.symptom is None else 1)


def _lines(found: "Bisection", runtime: str) -> list[str]:
    from tracediff.reports.text import counted, printable, told_apart
    from tracediff.workflows.live.faults import VERBS

    if found.symptom is None:
        return [f"✓ {runtime} runs the untouched model correctly, so there is nothing to find."]
    verb, wrong = VERBS[found.fault.kind], printable(found.fault.words)
    if found.subgraph is None:
        return [
            f"✗ {runtime} {verb} the untouched model: {wrong}.",
            f"It cannot run {counted(found.unjudged, 'subgraph')}, and no other shows that again."
            if found.unjudged
            else "No subgraph shows that again. If it comes and goes, try `compare --repeat`.",
        ]
    nodes = found.subgraph.nodes
    width = max(len(node.op) for node in nodes[:_MOST_LISTED])
    lines = [
        f"✗ {runtime} {verb} {len(nodes):,} of {counted(found.node_count, 'node')} "
        f"(found in {counted(found.runs, 'run')}):",
        *(printable(f"  {n.op:{width}}  {n.scope}{n.label}") for n in nodes[:_MOST_LISTED]),
    ]
    if len(nodes) > _MOST_LISTED:
        lines.append(f"  and {len(nodes) - _MOST_LISTED:,} more")
    if worst := found.cause and found.cause.mismatch and found.cause.mismatch.worst:
        expected, actual = told_apart(worst.expected, worst.actual)
        wrong += f"; worst at {list(worst.index)}: expected {expected}, actual {actual}"
    lines.append(f"{wrong}.")
    if found.unjudged and len(nodes) > 1:
        count = counted(found.unjudged, "subgraph")
        lines.append(f"{count} could not be run, so a smaller one may be at fault.")
    if found.vanishes:
        lines.append("These nodes are right once their tensors are exposed: suspect a fusion.")
    if not found.smallest:
        lines.append("The search stopped at its limit, so a smaller subgraph may exist.")
    return lines


def _fields(found: "Bisection", runtime: str) -> dict[str, Any]:
    nodes = found.subgraph.nodes if found.subgraph else []
    return {
        "format": 1,
        "passed": found.symptom is None,
        "kind": None if found.symptom is None else found.fault.kind,
        "words": None if found.symptom is None else found.fault.words,
        "runtime": runtime,
        "runs": found.runs,
        "nodes": [{"node": node.label, "op": node.op, "outputs": node.outputs} for node in nodes],
        "tensor": found.cause and found.cause.name,
        "mismatch": found.cause and found.cause.mismatch,
        "vanishes_when_exposed": found.vanishes,
        "smallest": found.smallest and not found.unjudged,
    }

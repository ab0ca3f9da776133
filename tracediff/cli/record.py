"""`tracediff record`."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from tracediff.cli import options
from tracediff.cli.console import progress_bar, say
from tracediff.cli.options import option
from tracediff.core.errors import TracediffError


def record(
    *,
    source: options.ModelFlags,
    output: Annotated[
        Path | None,
        option(
            "--output",
            "-o",
            metavar="PATH",
            help="The trace. Default: traces/<name>.h5. A folder gets .npy files instead.",
        ),
    ] = None,
    outputs_only: Annotated[
        bool, option("--outputs-only", help="Keep only inputs and outputs: a golden trace.")
    ] = False,
    variant: options.VariantFlag = None,
    operators: options.OperatorsFlag = None,
    force: options.ForceFlag = False,
    given: options.InputFlags,
    runtime: options.RuntimeFlag = None,
) -> None:
    """Run a model in the reference, and write every tensor in execution order."""
    from tracediff.reports.text import counted
    from tracediff.trace.find import path_to_record
    from tracediff.workflows.recording.head_start import head_start

    if output and variant:
        raise TracediffError("-o and --variant both name the trace. Give one.")
    spec, chosen = source.chosen(), given.chosen()
    options.register_operators(operators)
    starting = head_start(spec, lambda file: output or path_to_record(file.stem, variant, file))
    with (
        nullcontext() if outputs_only else starting as started,
        progress_bar("recording") as progress,
    ):
        from tracediff.models.places.locate import locate_model
        from tracediff.reports.trace_lines import steps_sentence
        from tracediff.workflows.record import record_model

        mapped, draft = started or (None, None)
        located = locate_model(spec, given.data_set, mapped)
        model = located.model
        path = draft.path if draft else output or path_to_record(model.name, variant, model.path)
        recorded = record_model(
            located,
            chosen,
            path,
            runtime=runtime,
            outputs_only=outputs_only,
            force=force,
            progress=progress,
            draft=draft,
        )
    trace = recorded.trace
    for note in filter(None, (*trace.header.notes, recorded.agreement, steps_sentence(trace))):
        say(note)
    count = counted(len(trace), "output" if outputs_only else "tensor")
    if trace.run_count > 1:
        count = f"{trace.run_count:,} steps, the first with {count},"
    say(f"Recorded {count}{f' from {runtime}' if runtime else ''} in {path}")
    if recorded.disagreement:
        say(f"warning: {recorded.disagreement}", sys.stderr)

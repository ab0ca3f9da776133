"""`tracediff export`."""

from pathlib import Path
from typing import Annotated

from tracediff.cli import options
from tracediff.cli.console import say
from tracediff.core.errors import TracediffError


def export(
    trace: options.TraceArgument = None,
    output: Annotated[
        Path | None,
        options.option(
            "--output", "-o", metavar="DIR", help="The folder. Default: models/<name>/."
        ),
    ] = None,
    plain_names: Annotated[
        bool,
        options.option("--plain-names", help="Rename the tensors, if file names collide."),
    ] = False,
    step: options.StepFlag = None,
    force: options.ForceFlag = False,
) -> None:
    """Write a trace's model, inputs and expected outputs as a folder that a backend runs from."""
    from tracediff.core.files import named_folder
    from tracediff.core.graph import plain_tensor_names
    from tracediff.models.places.export import write_model_folder
    from tracediff.models.places.names import MODELS_FOLDER
    from tracediff.models.rename import renamed
    from tracediff.reports.text import counted
    from tracediff.workflows.expected import check_model_unchanged, open_named_trace

    with open_named_trace(trace) as found:
        if found.header.outputs_only:
            raise TracediffError(
                f"{found.path} holds outputs only, and no model. Export a full trace."
            )
        for note in check_model_unchanged(found, is_named=found.path == Path(trace or "")):
            say(note)
        folder = output or named_folder(MODELS_FOLDER, found.name)
        model = found.model
        names = plain_tensor_names(model.nodes) if plain_names else {}
        runs = map(found.run, range(found.run_count) if step is None else [step])
        (inputs, outputs), *later = (
            (run.inputs, {names.get(name, name): run[name] for name in run.outputs}) for run in runs
        )
        write_model_folder(folder, renamed(model, names), inputs, outputs, force, later)
    contents = f"{counted(len(inputs), 'input')} and {counted(len(outputs), 'expected output')}"
    steps = f" for each of {len(later) + 1:,} steps, in test_data_set_N" * bool(later)
    say(f"Exported {found.path} to {folder}: the model, {contents}{steps}.")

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
        options.option("--output", "-o", metavar="DIR", help="Default: models/<name>/."),
    ] = None,
    plain_names: Annotated[
        bool,
        options.option("--plain-names", help="Number the tensors, for file names that collide."),
    ] = False,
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
        model, inputs = found.model, found.inputs
        outputs = {name: found[name] for name in model.outputs}
        if plain_names:
            names = plain_tensor_names(model.nodes)
            model = renamed(model, names)
            outputs = {names.get(name, name): value for name, value in outputs.items()}
        write_model_folder(folder, model, inputs, outputs, force)
    contents = f"{counted(len(inputs), 'input')} and {counted(len(outputs), 'expected output')}"
    say(f"Exported {found.path} to {folder}: the model, {contents}.")

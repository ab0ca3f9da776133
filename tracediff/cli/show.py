"""`tracediff show`."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tracediff.cli import options
from tracediff.cli.console import wants_colour
from tracediff.cli.options import option
from tracediff.core.errors import TracediffError

if TYPE_CHECKING:
    from tracediff.core.dtypes import Value
    from tracediff.trace.reader import Trace

_LIST, _ONE = "Listing", "One tensor"


def show(
    trace: options.TraceArgument = None,
    tensor: Annotated[
        str | None,
        typer.Argument(metavar="[TENSOR]", help="A tensor, input or weight.", show_default=False),
    ] = None,
    only: Annotated[
        list[str] | None,
        option("--only", metavar="GLOB", help="Only tensors or nodes that match.", panel=_LIST),
    ] = None,
    op_type: Annotated[
        list[str] | None,
        option("--op-type", metavar="OP", help="Only nodes of this operator.", panel=_LIST),
    ] = None,
    unfit: Annotated[
        bool, option("--unfit", help="Only tensors with NaN, Inf or an fp16 overflow.", panel=_LIST)
    ] = False,
    stats: Annotated[
        bool, option("--stats", help="Add range, mean, NaN and Inf counts.", panel=_LIST)
    ] = False,
    index: Annotated[
        str | None, option("--slice", metavar="INDEX", help="A part, as in 0,3,:4,:4.", panel=_ONE)
    ] = None,
    save: Annotated[
        Path | None, option("--save", metavar="FILE", help="Write it as .npy.", panel=_ONE)
    ] = None,
    step: options.StepFlag = None,
    force: options.ForceFlag = False,
) -> None:
    """List a trace, or look at one tensor."""
    from tracediff.reports import trace_lines
    from tracediff.reports.text import counted, printable
    from tracediff.reports.typesetter import Typesetter
    from tracediff.reports.values import save_npy, take_slice, unfit_for_float16

    layout = Typesetter(shutil.get_terminal_size().columns, wants_colour())
    opened, name = _open(trace, tensor)
    opened = opened.run(step or 0)
    is_filtered = bool(only or op_type or unfit)
    if name is None:
        if index is not None or save:
            raise TracediffError("--slice and --save need a tensor: `tracediff show TRACE TENSOR`.")
        selection = options.selection_of(op_type, only)
        producers = opened.producers
        names = [n for n in opened.header.tensors if selection.admits(n, producers.get(n))]
        if unfit:
            names = [name for name in names if unfit_for_float16(opened[name])]
        print("\n".join(trace_lines.header_lines(opened, layout)), end="\n\n")
        for line in trace_lines.listing_lines(opened, names, layout, statistics=stats or unfit):
            print(line)
        if is_filtered:
            print("\n" * bool(names) + f"{counted(len(names), 'tensor')} listed")
        return
    if is_filtered:
        raise TracediffError("--only, --op-type and --unfit filter a listing. Drop them or TENSOR.")
    whole = _read(opened, name)
    value = whole if index is None else take_slice(whole, index)
    lines = trace_lines.neighbour_lines(opened, name, whole, layout)
    lines += trace_lines.content_lines(value, index, layout)
    if save:
        lines += ["", printable(f"saved {save_npy(value, save, replace=force)} to {save}")]
    print("\n".join(lines))


def _open(first: str | None, second: str | None) -> tuple[Trace, str | None]:
    """A single argument that is not a trace names a tensor of the newest one."""
    from tracediff.models.places.names import is_model
    from tracediff.trace.find import default_path
    from tracediff.trace.storage import is_trace
    from tracediff.workflows.expected import open_named_trace

    if first is None or second is not None or first.endswith((".h5", ".onnx")):
        return open_named_trace(first), second
    # Unlike Path.is_file, this takes a name that is too long for a path.
    is_file_of_trace = os.path.isfile(first) and is_trace(Path(first))
    is_folder_of_model = os.path.isdir(first) and is_model(first)
    if os.path.isfile(default_path(first)) or is_file_of_trace or is_folder_of_model:
        return open_named_trace(first), None
    return open_named_trace(None), first


def _read(trace: Trace, name: str) -> Value:
    if name in trace:
        return trace[name]
    if name in trace.header.weights:
        return trace.model.weights[name]
    if made := [output for output, node in trace.producers.items() if node.name == name]:
        raise TracediffError(f"{name!r} is a node. Name its output: {_some(made)}.")
    from difflib import get_close_matches

    close = get_close_matches(name, [*trace.header.tensors, *trace.header.weights])
    hint = f"Did you mean {_some(close)}?" if close else "`tracediff show` lists them."
    raise TracediffError(f"{trace.path} has no tensor named {name!r}. {hint}")


def _some(names: list[str]) -> str:
    return " or ".join(map(repr, names[:3]))

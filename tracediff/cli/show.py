"""`tracediff show`."""

from __future__ import annotations

import os
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tracediff.errors import TracediffError

if TYPE_CHECKING:
    from tracediff.dtypes import Value
    from tracediff.trace.reader import Trace


def show(
    trace: Annotated[
        str | None,
        typer.Argument(help="A trace file, or a model's name. Default: the newest in traces/."),
    ] = None,
    tensor: Annotated[
        str | None, typer.Argument(help="A tensor, input or weight to look at.")
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="List the tensors or nodes with such a name."),
    ] = None,
    op_type: Annotated[
        list[str] | None, typer.Option(metavar="OP", help="List the outputs of this operator.")
    ] = None,
    unfit: Annotated[
        bool,
        typer.Option(
            "--unfit", help="List the tensors with NaN, Inf or values too large for fp16."
        ),
    ] = False,
    stats: Annotated[
        bool, typer.Option("--stats", help="Add each tensor's range, mean, NaN and Inf counts.")
    ] = False,
    index: Annotated[
        str | None,
        typer.Option("--slice", metavar="INDEX", help="A part of TENSOR, such as '0,3,:4,:4'."),
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save TENSOR, or its slice, as .npy.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Let --save replace a file.")] = False,
) -> None:
    """List a trace, or look at one tensor."""
    from tracediff.reports import trace_lines
    from tracediff.reports.layout import Layout
    from tracediff.reports.text import counted, printable
    from tracediff.reports.values import is_unfit, save_npy, take_slice

    layout = Layout.of_stdout()
    opened, name = _open(trace, tensor)
    if name is None:
        if index is not None or save:
            raise TracediffError("--slice and --save need a tensor: `tracediff show TRACE TENSOR`.")
        names = [name for name in opened.header.tensors if _is_listed(opened, name, op_type, only)]
        if unfit:
            names = [name for name in names if is_unfit(opened[name])]
        print("\n".join(trace_lines.header_lines(opened, layout)), end="\n\n")
        for line in trace_lines.listing_lines(opened, names, layout, statistics=stats or unfit):
            print(line)
        if only or op_type or unfit:
            print("\n" * bool(names) + f"{counted(len(names), 'tensor')} listed")
        return
    if only or op_type or unfit:
        raise TracediffError(
            "--only, --op-type and --unfit filter a listing. Drop them, or TENSOR."
        )
    whole = _read(opened, name)
    value = whole if index is None else take_slice(whole, index)
    saved = save_npy(value, save, replace=force) if save else None
    lines = trace_lines.tensor_lines(opened, name, whole, layout)
    print("\n".join(lines + trace_lines.content_lines(value, index, layout)))
    if saved:
        print("\n" + printable(f"saved {saved} to {save}"))


def _open(first: str | None, second: str | None) -> tuple[Trace, str | None]:
    """A single argument that is no trace names a tensor of the newest one."""
    from tracediff.trace.find import default_path, find_trace
    from tracediff.trace.reader import is_trace

    if first is None or second is not None or first.endswith(".h5"):
        return find_trace(first), second
    # Unlike Path.is_file, this takes a name that is too long for a path.
    if os.path.isfile(default_path(first)) or (os.path.isfile(first) and is_trace(Path(first))):
        return find_trace(first), None
    return find_trace(None), first


def _is_listed(trace: Trace, name: str, ops: list[str] | None, only: list[str] | None) -> bool:
    node = trace.producers.get(name)
    if ops and not (node and node.op in ops):
        return False
    names = (name, node.name) if node else (name,)
    return not only or any(own == glob or fnmatchcase(own, glob) for glob in only for own in names)


def _read(trace: Trace, name: str) -> Value:
    import difflib

    if name in trace:
        return trace[name]
    if name in trace.header.weights:
        return trace.model.weights[name]
    of_node = [out for node in trace.nodes if node.name == name for out in node.outputs]
    if made := [output for output in of_node if output in trace]:
        raise TracediffError(f"{name!r} is a node. Name its output: {_some(made)}.")
    close = difflib.get_close_matches(name, [*trace.header.tensors, *trace.header.weights])
    hint = f"Did you mean {_some(close)}?" if close else "`tracediff show` lists them."
    raise TracediffError(f"{trace.path} has no tensor named {name!r}. {hint}")


def _some(names: list[str]) -> str:
    return " or ".join(map(repr, names[:3]))

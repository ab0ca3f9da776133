"""Arguments and flags that several commands share."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from tracediff.verdict.options import Selection
    from tracediff.workflows.record import Inputs


def option(*names: str, metavar: str | None = None, help: str, panel: str | None = None) -> Any:
    return typer.Option(
        *names, metavar=metavar, help=help, rich_help_panel=panel, show_default=False
    )


def _input(name: str, metavar: str, help: str) -> Any:
    return option(name, metavar=metavar, help=help, panel="Inputs")


def _rule(name: str, metavar: str, help: str) -> Any:
    return option(name, metavar=metavar, help=help, panel="Verdicts")


def _backend(name: str, metavar: str, help: str) -> Any:
    return option(name, metavar=metavar, help=help, panel="Backend")


_MODEL_FORMS = "An .onnx file, a model folder, a name in models/, resnet, or hf:OWNER/REPO/FILE."
_RUNTIMES = "onnxruntime, tract, openvino, tinygrad, tinygrad-jit, or package.module:function."

ExpectedArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="[EXPECTED]",
        help="A trace, or a model to record now. Default: the trace of -m, else the newest.",
        show_default=False,
    ),
]
ActualArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="[ACTUAL]",
        help="A dump, another trace or a converted .onnx model. Default: outputs/<name>/.",
        show_default=False,
    ),
]
TraceArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="[TRACE]",
        help="A trace, or the model that it is of. Default: the newest in traces/.",
        show_default=False,
    ),
]
Model = Annotated[str, option("--model", "-m", metavar="MODEL", help=_MODEL_FORMS)]
TraceModel = Annotated[
    str | None, option("--model", "-m", metavar="MODEL", help="Use this model's trace in traces/.")
]
Variant = Annotated[
    str | None, option("--variant", metavar="NAME", help="One of several traces of a model.")
]
Operators = Annotated[
    list[str] | None,
    option("--ops", metavar="FILE.py", help="A file or module that registers your own operators."),
]
Force = Annotated[bool, option("--force", help="Overwrite files that are in the way.")]

GivenInputs = Annotated[Path | None, _input("--inputs", "PATH", "Inputs, in any dump format.")]
DataSet = Annotated[int | None, _input("--data-set", "N", "Take a folder's test_data_set_N.")]
Seed = Annotated[int | None, _input("--seed", "N", "The seed of generated inputs.")]
Shapes = Annotated[list[str] | None, _input("--shape", "NAME=1x128", "An input's shape.")]
Dims = Annotated[list[str] | None, _input("--dim", "NAME=N", "A symbolic dimension's size.")]
Fills = Annotated[
    list[str] | None, _input("--fill", "NAME=HOW", "An input's values: ones, zeros, rand or 0.5,2.")
]

RequiredRuntime = Annotated[str, _backend("--runtime", "R", _RUNTIMES)]
Runtime = Annotated[str | None, _backend("--runtime", "R", _RUNTIMES)]
Command = Annotated[
    str | None,
    _backend(
        "--exec",
        "COMMAND",
        "Run this backend first, with TRACEDIFF_MODEL, TRACEDIFF_INPUTS and TRACEDIFF_DUMP set.",
    ),
]
Timeout = Annotated[float | None, _backend("--timeout", "SECONDS", "Stop --exec after this long.")]
Names = Annotated[
    Path | None, _backend("--names", "FILE", "Pairs of tensor and dump names: JSON or two columns.")
]
Layout = Annotated[
    str | None,
    _backend("--layout", "nchw|nhwc", "The axis order of files that do not show theirs."),
]

Precision = Annotated[
    str | None,
    _rule("--precision", "fp16|bf16|tf32", "What the backend computes in, if less than it dumps."),
]
AllowPartial = Annotated[
    bool,
    option("--allow-partial", help="Pass even if an output went uncompared.", panel="Verdicts"),
]
Atol = Annotated[float | None, _rule("--atol", "X", "A fixed absolute tolerance instead.")]
Rtol = Annotated[float | None, _rule("--rtol", "X", "A fixed relative tolerance instead.")]
Decimal = Annotated[int | None, _rule("--decimal", "N", "Agreement to N decimals instead.")]


def inputs_of(
    given: Path | None,
    data_set: int | None,
    seed: int | None,
    shapes: list[str] | None,
    dims: list[str] | None,
    fills: list[str] | None,
) -> Inputs:
    from tracediff.models.feeds.request import InputRequest
    from tracediff.workflows.record import Inputs

    return Inputs(given, InputRequest.parse(seed, shapes, dims, fills), data_set)


def selection_of(op_types: list[str] | None, only: list[str] | None, every: int = 1) -> Selection:
    from tracediff.verdict.options import Selection

    ops = tuple(op for listed in op_types or () for op in listed.split(","))
    return Selection(ops, tuple(only or ()), every)


def load_operators(specs: list[str] | None) -> None:
    if specs:
        from tracediff.reference import custom

        for spec in specs:
            custom.load_operators(spec)

"""Arguments and flags that several commands share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tracediff.cli.console import progress_bar
from tracediff.cli.flag_groups import FlagGroup
from tracediff.core.errors import TracediffError
from tracediff.core.light_dataclass import light_dataclass

if TYPE_CHECKING:
    from tracediff.verdict.baseline import Baseline
    from tracediff.verdict.options import Options, Selection
    from tracediff.workflows.actual import Actual
    from tracediff.workflows.compare import Comparison
    from tracediff.workflows.recording.inputs import Inputs


def option(*names: str, metavar: str | None = None, help: str, panel: str | None = None) -> Any:
    return typer.Option(
        *names, metavar=metavar, help=help, rich_help_panel=panel, show_default=False
    )


def report_flag(*names: str, help: str, metavar: str | None = None) -> Any:
    return option(*names, metavar=metavar, help=help, panel="Reports")


def in_panel(panel: str) -> Callable[[str, str | None, str], Any]:
    """Declares flags, by their name, metavar and help, for one panel of --help."""
    return lambda name, metavar, help: option(name, metavar=metavar, help=help, panel=panel)


_input, _rule, _backend = map(in_panel, ("Inputs", "Verdicts", "Backend"))

_MODEL_FORMS = "An .onnx file, a model folder, a name in models/, resnet, or hf:OWNER/REPO/FILE."
_RUNTIMES = (
    "onnxruntime, tract, openvino, mnn, opencv, tinygrad, tinygrad-jit, or package.module:function."
)

ExpectedArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="[EXPECTED]",
        help="A trace, or a model to record now. Default: the trace of -m, else the one named "
        "like ACTUAL, else the newest.",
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
        help="A trace, or its model. Default: the newest in traces/.",
        show_default=False,
    ),
]
TraceModelFlag = Annotated[
    str | None, option("--model", "-m", metavar="MODEL", help="Use this model's trace in traces/.")
]
VariantFlag = Annotated[
    str | None,
    option("--variant", metavar="NAME", help="A name, to keep several traces of a model."),
]
OperatorsFlag = Annotated[
    list[str] | None,
    option("--ops", metavar="FILE.py", help="A file or module that registers your own operators."),
]
StepFlag = Annotated[
    int | None,
    option("--step", metavar="N", help="Take only this run of the trace, counted from 0."),
]
QuietFlag = Annotated[bool, report_flag("--quiet", "-q", help="Print the summary alone.")]
JsonFlag = Annotated[
    Path | None, report_flag("--json", metavar="FILE", help="Write the report as JSON.")
]
ForceFlag = Annotated[bool, option("--force", help="Overwrite files that are in the way.")]
RequiredRuntimeFlag = Annotated[str, _backend("--runtime", "R", _RUNTIMES)]
RuntimeFlag = Annotated[str | None, _backend("--runtime", "R", _RUNTIMES)]


@light_dataclass
class ReportFlags(FlagGroup):
    json: JsonFlag = None
    html: Annotated[
        Path | None, report_flag("--html", metavar="FILE", help="Write the report as an HTML page.")
    ] = None
    junit: Annotated[
        Path | None, report_flag("--junit", metavar="FILE", help="Write JUnit XML.")
    ] = None


@light_dataclass
class ModelFlags(FlagGroup):
    argument: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help="The same as -m MODEL.", show_default=False),
    ] = None
    model: Annotated[str | None, option("--model", "-m", metavar="MODEL", help=_MODEL_FORMS)] = None

    def chosen(self) -> str:
        if self.argument and self.model:
            raise TracediffError(f"{self.argument} and -m {self.model} are two models. Give one.")
        if not (spec := self.argument or self.model):
            raise TracediffError("no model is named. Give one, as in -m model.onnx or -m resnet.")
        return spec


@light_dataclass
class InputFlags(FlagGroup):
    inputs: Annotated[
        Path | None,
        _input("--inputs", "PATH", "Inputs in any dump format, or a folder of such sets."),
    ] = None
    data_set: Annotated[
        int | None, _input("--data-set", "N", "Take a folder's test_data_set_N.")
    ] = None
    seed: Annotated[int | None, _input("--seed", "N", "The seed of generated inputs.")] = None
    shape: Annotated[list[str] | None, _input("--shape", "NAME=1x128", "An input's shape.")] = None
    dim: Annotated[list[str] | None, _input("--dim", "NAME=N", "A symbolic dimension's size.")] = (
        None
    )
    fill: Annotated[
        list[str] | None,
        _input("--fill", "NAME=HOW", "An input's values: ones, zeros, rand or 0.5,2."),
    ] = None
    steps: Annotated[
        int | None, _input("--steps", "N", "Make N runs, each fed the state of the one before.")
    ] = None
    carry: Annotated[
        list[str] | None,
        _input("--carry", "OUTPUT=INPUT", "Feed this output to this input in the next step."),
    ] = None

    def chosen(self) -> "Inputs":
        from tracediff.models.feeds.request import InputRequest, parse_carry
        from tracediff.workflows.recording.inputs import Inputs

        request = InputRequest.parse(self.seed, self.shape, self.dim, self.fill)
        return Inputs(self.inputs, request, self.data_set, self.steps, parse_carry(self.carry))


@light_dataclass
class VerdictFlags(FlagGroup):
    precision: Annotated[
        str | None,
        _rule("--precision", "fp16|bf16|tf32", "The backend's arithmetic, if below the model's."),
    ] = None
    allow: Annotated[
        list[str] | None, _rule("--allow", "SHORTCUT", "Accept a shortcut, such as winograd.")
    ] = None
    atol: Annotated[float | None, _rule("--atol", "X", "A fixed absolute tolerance instead.")] = (
        None
    )
    rtol: Annotated[float | None, _rule("--rtol", "X", "A fixed relative tolerance instead.")] = (
        None
    )
    decimal: Annotated[int | None, _rule("--decimal", "N", "Agreement to N decimals instead.")] = (
        None
    )

    def chosen(self, **others: Any) -> "Options":
        from tracediff.verdict.options import Options
        from tracediff.verdict.tolerance import Tolerance

        tolerance = Tolerance.of(self.atol, self.rtol, self.decimal)
        allow = comma_separated(self.allow)
        return Options(precision=self.precision, allow=allow, tolerance=tolerance, **others)


@light_dataclass
class BaselineFlags(FlagGroup):
    baseline: Annotated[
        Path | None,
        _rule("--baseline", "FILE", "A file of known faults, which fail only if they grow."),
    ] = None
    update_baseline: Annotated[
        bool,
        option("--update-baseline", help="Write the faults into the baseline.", panel="Verdicts"),
    ] = False

    def chosen(self) -> "Baseline | None":
        if self.baseline is None and not self.update_baseline:
            return None
        from tracediff.verdict.baseline import Baseline

        return Baseline.of(self.baseline, self.update_baseline)


@light_dataclass
class BackendFlags(FlagGroup):
    runtime: RuntimeFlag = None
    command: Annotated[
        str | None,
        _backend(
            "--exec",
            "COMMAND",
            "A command that runs $TRACEDIFF_MODEL on the files in $TRACEDIFF_INPUTS, and writes "
            "its results into $TRACEDIFF_DUMP.",
        ),
    ] = None
    timeout: Annotated[
        float | None, _backend("--timeout", "SECONDS", "Stop a run of the backend after this long.")
    ] = None
    names: Annotated[
        Path | None,
        _backend("--names", "FILE", "Map tensors to the dump's files: JSON or two columns."),
    ] = None
    layout: Annotated[
        str | None,
        _backend("--layout", "nchw|nhwc", "The dump's axis order, if it cannot be detected."),
    ] = None

    def chosen(self, place: str | None, repeat: int = 1) -> "Actual":
        from tracediff.workflows.actual import Actual

        return Actual(
            place, self.runtime, repeat, self.command, self.timeout, self.names, self.layout
        )


@light_dataclass
class ComparisonFlags(FlagGroup):
    """All that decides which causes are found, and so all that `repro` shares with `compare`."""

    expected: ExpectedArgument = None
    actual: ActualArgument = None
    model: TraceModelFlag = None
    variant: VariantFlag = None
    step: StepFlag = None
    operators: OperatorsFlag = None
    backend: BackendFlags = field(default_factory=BackendFlags)
    verdicts: VerdictFlags = field(default_factory=VerdictFlags)
    allow_partial: Annotated[
        bool,
        option("--allow-partial", help="Pass even if an output is missing.", panel="Verdicts"),
    ] = False
    given: InputFlags = field(default_factory=InputFlags)

    def options(self, **others: Any) -> "Options":
        return self.verdicts.chosen(allow_partial=self.allow_partial, **others)

    def sides(self, repeat: int = 1) -> tuple[str | None, "Actual"]:
        from tracediff.workflows.expected import split_arguments

        is_live = bool(self.backend.runtime or self.backend.command)
        first, second = split_arguments(self.expected, self.actual, self.model is not None, is_live)
        return first, self.backend.chosen(second, repeat)

    @contextmanager
    def opened(self, repeat: int = 1) -> Iterator["Comparison"]:
        from tracediff.workflows.compare import open_comparison

        register_operators(self.operators)
        expected, actual = self.sides(repeat)
        inputs = self.given.chosen()
        with (
            progress_bar("recording") as progress,
            open_comparison(
                expected,
                actual,
                inputs,
                model=self.model,
                variant=self.variant,
                step=self.step,
                progress=progress,
            ) as comparison,
        ):
            yield comparison


def comma_separated(given: list[str] | None) -> tuple[str, ...]:
    """The values of a repeatable flag: `--allow a,b --allow c` gives a, b and c."""
    return tuple(value for listed in given or () for value in listed.split(","))


def selection_of(op_types: list[str] | None, only: list[str] | None, every: int = 1) -> "Selection":
    from tracediff.verdict.options import Selection

    return Selection(comma_separated(op_types), tuple(only or ()), every)


def register_operators(specs: list[str] | None) -> None:
    if specs:
        from tracediff.reference import custom

        for spec in specs:
            custom.load_operators(spec)


def verbosity_of(quiet: bool, verbose: bool) -> int:
    if quiet and verbose:
        raise TracediffError("-q prints less and -v more. Give one.")
    return -1 if quiet else int(verbose)

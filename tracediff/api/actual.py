"""From an ACTUAL argument to a report."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tracediff.api.expected import Expected, open_expected
from tracediff.api.recorder import Inputs
from tracediff.dumps.listing import NoTensors
from tracediff.dumps.open import open_dump
from tracediff.errors import TracediffError
from tracediff.files import named_folder
from tracediff.source import Source
from tracediff.trace.reader import Trace
from tracediff.verdict.options import Options
from tracediff.verdict.report import Report, Verdict
from tracediff.verdict.walk import compare_tensors

if TYPE_CHECKING:
    from tracediff.models.model import Model
    from tracediff.recording import Progress
    from tracediff.runtimes.runtime import Load

OUTPUTS = Path("outputs")


@dataclass(frozen=True)
class Actual:
    """Where the backend's tensors come from."""

    # A dump's path, a mapping of tensors, or a converted model; by default outputs/<name>/.
    place: Any = None
    runtime: str | Load | None = None
    repeat: int = 1
    command: str | None = None
    timeout: float | None = None
    names: Path | None = None
    layout: str | None = None

    def __post_init__(self) -> None:
        given = {"ACTUAL": self.place, "--runtime": self.runtime, "--exec": self.command}
        for name, value in given.items():
            if isinstance(value, str) and not value:
                raise TracediffError(f"{name} is empty. Name the backend, or leave it out.")
        is_dump = self.place is not None and not self.is_model
        if self.runtime and (self.command or is_dump):
            raise TracediffError("--runtime and a dump or --exec are two backends. Give one.")
        if self.command and self.is_model:
            raise TracediffError("--exec and a converted model are two backends. Give one.")
        if (self.names or self.layout) and (self.runtime or self.is_model):
            raise TracediffError("--names and --layout describe a dump. Here, leave them out.")
        if self.repeat != 1 and (not self.runtime or self.is_model):
            raise TracediffError("--repeat runs a live runtime on the model. Give --runtime alone.")
        if self.timeout is not None and not (self.command and 0 < self.timeout < float("inf")):
            raise TracediffError("--timeout limits an --exec command. Give it seconds above zero.")

    @property
    def is_model(self) -> bool:
        if isinstance(self.place, str | os.PathLike):
            spec = os.fspath(self.place)
            return spec.lower().endswith(".onnx") or spec.startswith("hf:")
        return hasattr(self.place, "opset_import")


def run_comparison(
    expected: Any,
    actual: Actual,
    options: Options,
    inputs: Inputs,
    *,
    model: str | None = None,
    variant: str | None = None,
    progress: Progress | None = None,
) -> Report:
    converted = None
    if actual.is_model:
        from tracediff.models.locate import locate_model

        converted = locate_model(actual.place).model
    opened = open_expected(
        expected, inputs, model=model, variant=variant, converted=converted, progress=progress
    )
    report = _compare(opened, actual, options, converted)
    report.notes[:0] = opened.notes
    return report


def _compare(
    expected: Expected, actual: Actual, options: Options, converted: Model | None
) -> Report:
    trace, runtime = expected.trace, None
    if actual.runtime:
        from tracediff.runtimes.registry import find_runtime

        runtime = find_runtime(actual.runtime)
    if converted:
        from tracediff.conversion import compare_conversion

        return compare_conversion(trace, converted, options, runtime)
    if runtime:
        from tracediff.live import compare_runtime

        return compare_runtime(trace, runtime, options, actual.repeat, model=expected.model)
    if actual.command:
        return _compare_command(expected, actual, actual.command, options)
    place = named_folder(OUTPUTS, trace.name) if actual.place is None else actual.place
    source = _open(place, trace, actual)
    report = compare_tensors(trace, source, options, model=expected.model)
    if os.path.realpath(source.label) == os.path.realpath(trace.path):
        report.notes.append("EXPECTED and ACTUAL are the same file, so no backend was checked.")
    return report


def _open(
    place: Any, trace: Trace, actual: Actual, fresh: Callable[[Path], bool] | None = None
) -> Source:
    if not isinstance(place, Mapping | str | os.PathLike):
        raise TracediffError(
            f"ACTUAL is a {type(place).__name__}. Give a path, or a mapping from names to arrays."
        )
    place = place if isinstance(place, Mapping) else Path(place)
    return open_dump(place, trace, names=actual.names, layout=actual.layout, fresh=fresh)


def _compare_command(expected: Expected, actual: Actual, command: str, options: Options) -> Report:
    from tracediff.command import run_command

    trace = expected.trace
    dump = None if actual.place is None else Path(actual.place)
    with run_command(command, trace, dump, actual.timeout, model=expected.model) as run:
        try:
            source = _open(run.dump, trace, actual, run.fresh)
        except NoTensors as error:
            place = dump or "$TRACEDIFF_DUMP"
            advice = "Have it dump there, or give the folder that it writes to as ACTUAL."
            raise TracediffError(
                f"the backend wrote nothing to {place}. {run.failure or advice}"
            ) from error
        except TracediffError as error:
            raise TracediffError("\n".join(filter(None, (str(error), run.failure)))) from error
        report = compare_tensors(trace, source, options, model=expected.model)
        report.actual = command
        if run.failure:
            report.problems.insert(0, f"{_where_it_stopped(trace, source, report)} {run.failure}")
    return report


def _where_it_stopped(trace: Trace, source: Source, report: Report) -> str:
    """The first node after the last tensor that was written whole."""
    unchecked = {result.name for result in report.tensors if result.verdict is Verdict.UNCHECKED}
    stopped = None
    for name in reversed(list(trace)):
        if name in source and name not in unchecked:
            break
        node = trace.producers[name]
        if not node.scope and node.op != "Constant":
            stopped = node
    if stopped is None:
        return "the backend failed after its last node."
    return f"the backend stopped at node {stopped.label} ({stopped.op})."

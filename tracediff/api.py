"""The Python API."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from tracediff.core.errors import TracediffError
from tracediff.core.report import Report
from tracediff.models.feeds.request import InputRequest
from tracediff.reports.display import DisplayedReport
from tracediff.trace.reader import Trace
from tracediff.verdict.options import Options, Selection
from tracediff.verdict.tolerance import Tolerance
from tracediff.workflows.actual import Actual
from tracediff.workflows.compare import run_comparison
from tracediff.workflows.record import Inputs, record_model

if TYPE_CHECKING:
    from onnx import ModelProto

    from tracediff.backends.plug_in import LoadFunction

PathLike: TypeAlias = str | os.PathLike[str]


def record(
    model: PathLike | ModelProto,
    inputs: Mapping[str, Any] | PathLike | None = None,
    path: PathLike | None = None,
    *,
    seed: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    fills: Mapping[str, str] | None = None,
    data_set: int | None = None,
    runtime: str | LoadFunction | None = None,
    outputs_only: bool = False,
    force: bool = False,
) -> Trace:
    """Run a model and record every tensor, as `tracediff record` does.

    With no `path`, the trace is a temporary file that goes when the Trace does. A path that
    does not end in .h5 becomes a folder of .npy files. Warns if a model folder's expected
    outputs disagree with the recording.
    """
    from tracediff.models.places.locate import locate_model

    sizes = {name: tuple(shape) for name, shape in (shapes or {}).items()}
    request = InputRequest(seed, sizes, dims or {}, fills or {})
    recorded = record_model(
        locate_model(model, data_set),
        Inputs(_given(inputs), request, data_set),
        None if path is None else Path(path),
        runtime=runtime,
        outputs_only=outputs_only,
        force=force,
    )
    if recorded.disagreement:
        warnings.warn(recorded.disagreement, stacklevel=2)
    return recorded.trace


def open_trace(path: PathLike) -> Trace:
    """Open a trace. Its tensors are read when they are asked for."""
    return Trace(path)


def compare(
    expected: Trace | PathLike | ModelProto,
    actual: Mapping[str, Any] | PathLike | ModelProto | None = None,
    on_failure: str = "terminate",
    *,
    runtime: str | LoadFunction | None = None,
    repeat: int = 1,
    precision: str | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    decimal: int | None = None,
    op_types: str | Iterable[str] = (),
    only: str | Iterable[str] = (),
    every: int = 1,
    allow_partial: bool = False,
    names: PathLike | None = None,
    layout: str | None = None,
    inputs: Mapping[str, Any] | PathLike | None = None,
    model: PathLike | None = None,
    replay_all: bool = False,
    table: bool = False,
) -> Report:
    """Give every tensor its verdict, as `tracediff compare` does with the flags of these names.

    `expected` is a trace, or a model to record on `inputs`. `actual` is a dump, any mapping
    of arrays or a converted model. `model` is that of a golden trace. A mismatch is in the
    report; TracediffError is for input that cannot be compared at all.
    """
    options = Options(
        on_failure=on_failure,
        precision=precision,
        tolerance=Tolerance.of(atol, rtol, decimal),
        selection=Selection(_several(op_types), _several(only), every),
        allow_partial=allow_partial,
        replay_all=replay_all,
        statistics=table,
    )
    backend = Actual(actual, runtime, repeat, names=Path(names) if names else None, layout=layout)
    spec = None if model is None else os.fspath(model)
    report = run_comparison(expected, backend, options, Inputs(_given(inputs)), model=spec)
    return DisplayedReport.of(report)


def assert_matches(
    expected: Trace | PathLike | ModelProto,
    actual: Mapping[str, Any] | PathLike | ModelProto | None = None,
    on_failure: str = "terminate",
    **options: Any,
) -> Report:
    """`compare`, but raise AssertionError with the findings unless the run passes."""
    __tracebackhide__ = True
    report = compare(expected, actual, on_failure, **options)
    if not report.passed:
        raise AssertionError(f"the comparison did not pass\n\n{report}")
    return report


def _given(inputs: Mapping[str, Any] | PathLike | None) -> Mapping[str, Any] | Path | None:
    if isinstance(inputs, str | os.PathLike):
        return Path(inputs)
    if inputs is not None and not isinstance(inputs, Mapping):
        raise TracediffError(
            f"inputs is a {type(inputs).__name__}. Give a path, or a mapping from names to arrays."
        )
    return inputs


def _several(values: str | Iterable[str]) -> tuple[str, ...]:
    return (values,) if isinstance(values, str) else tuple(values)

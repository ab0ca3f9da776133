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
from tracediff.verdict.baseline import Baseline
from tracediff.verdict.options import Options, Selection
from tracediff.verdict.tolerance import Tolerance
from tracediff.workflows.actual import Actual
from tracediff.workflows.compare import open_comparison
from tracediff.workflows.record import record_model
from tracediff.workflows.recording.inputs import Inputs

if TYPE_CHECKING:
    from onnx import ModelProto

    from tracediff.backends.plug_in import LoadFunction
    from tracediff.core.probe_report import ProbeReport

PathLike: TypeAlias = str | os.PathLike[str]
# Arrays by name: for one run, or for each of several.
Tensors: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any]]


def record(
    model: PathLike | ModelProto,
    inputs: Tensors | PathLike | None = None,
    path: PathLike | None = None,
    *,
    seed: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    fills: Mapping[str, str] | None = None,
    data_set: int | None = None,
    steps: int | None = None,
    carry: Mapping[str, str] | None = None,
    runtime: str | LoadFunction | None = None,
    outputs_only: bool = False,
    force: bool = False,
) -> Trace:
    """Run a model and record every tensor, as `tracediff record` does.

    Args:
        model: An .onnx file, a model folder, a name in models/, "resnet", "hf:OWNER/REPO/FILE"
            or a ModelProto, which is left unchanged.
        inputs: Arrays by input name, or the path of inputs in any dump format. By default they
            are a model folder's own, or else generated. A list of such mappings, or a folder
            with a file or a folder for each set, gives one run a set.
        path: Where the trace goes; an earlier trace there is replaced. A path that does not end
            in .h5 becomes a folder of .npy files. With none, the trace is a temporary file that
            lasts as long as the Trace does.
        seed: The seed of generated inputs, from 0 up.
        shapes: The shapes of generated inputs, by input name.
        dims: The sizes of symbolic dimensions, by their names.
        fills: The values of generated inputs, by input name: "ones", "zeros", "rand", or
            numbers with commas between.
        data_set: N, to take a model folder's test_data_set_N.
        steps: Generate: this many runs, each fed the last one's state and greedy token. The
            trace's `run(N)` gives step N.
        carry: For each output that is a state, the input that takes it in the next step. Pairs
            such as `present` and `past` are found without it.
        runtime: What records in place of the reference: a built-in runtime's name,
            "package.module:function", or a function `load(model_path) -> run`.
        outputs_only: Record a golden trace, which has the graph's inputs and outputs and no model.
        force: Overwrite files at `path` that are not a trace.

    Returns:
        The open trace.

    Raises:
        TracediffError: The model or an input cannot be used, the reference cannot run one of
            the nodes, or the trace cannot be written.

    Warns:
        UserWarning: A model folder's expected outputs disagree with the recording.
    """
    from tracediff.models.places.locate import locate_model

    sizes = {name: tuple(shape) for name, shape in (shapes or {}).items()}
    request = InputRequest(seed, sizes, dims or {}, fills or {})
    recorded = record_model(
        locate_model(model, data_set),
        Inputs(_given(inputs), request, data_set, steps, carry or {}),
        None if path is None else Path(path),
        runtime=runtime,
        outputs_only=outputs_only,
        force=force,
    )
    if recorded.disagreement:
        warnings.warn(recorded.disagreement, stacklevel=2)
    return recorded.trace


def open_trace(path: PathLike) -> Trace:
    """Open a trace of this or any earlier release.

    Args:
        path: The .h5 file that `record` wrote.

    Returns:
        The trace. Its tensors are read when they are asked for.

    Raises:
        TracediffError: The file is absent, damaged, no trace, or of a later format.
    """
    return Trace(path)


def compare(
    expected: Trace | PathLike | ModelProto,
    actual: Tensors | PathLike | ModelProto | None = None,
    on_failure: str = "terminate",
    *,
    runtime: str | LoadFunction | None = None,
    repeat: int = 1,
    precision: str | None = None,
    allow: str | Iterable[str] = (),
    atol: float | None = None,
    rtol: float | None = None,
    decimal: int | None = None,
    op_types: str | Iterable[str] = (),
    only: str | Iterable[str] = (),
    every: int = 1,
    allow_partial: bool = False,
    baseline: PathLike | None = None,
    update_baseline: bool = False,
    max_drift: float | None = None,
    names: PathLike | None = None,
    layout: str | None = None,
    inputs: Tensors | PathLike | None = None,
    model: PathLike | None = None,
    step: int | None = None,
    replay_all: bool = False,
    table: bool = False,
) -> Report:
    """Give every tensor its verdict, as `tracediff compare` does with the flags of these names.

    Args:
        expected: A Trace, the path of one, or a model to record now, in any form that `record`
            takes.
        actual: The backend's tensors: the path of a dump, any mapping from names to arrays, or a
            converted model as an .onnx file or a ModelProto. With neither this nor `runtime`, it
            is the folder outputs/<the model's name>/. For a trace of several runs, a dump has a
            numbered folder for each, and a list has a mapping for each.
        on_failure: "terminate" stops at the first cause, and "continue" finds them all.
        runtime: A runtime to run the model in, as for `record`. With a converted model as
            `actual`, it runs that model.
        repeat: How many times `runtime` runs the model, to find faults that show only later.
        precision: What the backend computes in, such as "fp16", where that is less than it dumps.
        allow: The shortcuts to accept, such as "winograd", as a report has named them.
        atol: A fixed absolute tolerance, in place of the bounds that tracediff works out.
        rtol: A fixed relative tolerance, likewise.
        decimal: Agreement to this many decimals, likewise.
        op_types: Judge only the outputs of these operators.
        only: Judge only the tensors whose name, or whose node's, matches one of these shell
            patterns.
        every: Judge only every Nth of the tensors that are left. The graph's outputs are judged
            under any selection.
        allow_partial: Pass even if a graph output went uncompared.
        baseline: A file of known causes. They are reported, but fail the run only if they grow.
        update_baseline: Write every cause that is found into `baseline`.
        max_drift: Fail if a float output is further off than this, in relative L2.
        names: A file that pairs tensors' names with the dump's: JSON, or two columns.
        layout: "nchw" or "nhwc", the axis order of a dump's files that do not show theirs.
        inputs: What to record `expected` on, if it is a model. As for `record`.
        model: The model of a golden trace, which does not hold its own.
        step: Judge only this run of a trace that has several, counted from 0.
        replay_all: Replay even the tensors that need none, so that each has its `local_error`.
        table: Give each tensor its `statistics`.

    Returns:
        The report. A mismatch raises nothing, so test `report.passed` or use `assert_matches`.
        A run that could not be judged, such as one with an output missing, does not pass.

    Raises:
        TracediffError: A side cannot be opened, the arguments contradict each other, or the
            selection matches no tensor.
    """
    options = Options(
        on_failure=on_failure,
        precision=precision,
        allow=_several(allow),
        baseline=Baseline.of(Path(baseline) if baseline else None, update_baseline),
        tolerance=Tolerance.of(atol, rtol, decimal),
        selection=Selection(_several(op_types), _several(only), every),
        allow_partial=allow_partial,
        replay_all=replay_all,
        statistics=table,
    )
    backend = Actual(actual, runtime, repeat, names=Path(names) if names else None, layout=layout)
    spec = None if model is None else os.fspath(model)
    with open_comparison(
        expected, backend, Inputs(_given(inputs)), model=spec, step=step
    ) as comparison:
        report = comparison.run(options, max_drift)
    return DisplayedReport.of(report)


def assert_matches(
    expected: Trace | PathLike | ModelProto,
    actual: Tensors | PathLike | ModelProto | None = None,
    on_failure: str = "terminate",
    **options: Any,
) -> Report:
    """`compare`, for tests.

    Args:
        expected: As for `compare`.
        actual: As for `compare`.
        on_failure: As for `compare`.
        options: Any other keyword of `compare`.

    Returns:
        The report, which has passed.

    Raises:
        AssertionError: The run failed, or could not be judged. The message has the findings.
        TracediffError: As for `compare`.
    """
    __tracebackhide__ = True
    report = compare(expected, actual, on_failure, **options)
    if not report.passed:
        raise AssertionError(f"the comparison did not pass\n\n{report}")
    return report


def probe(
    models: PathLike | ModelProto | Iterable[PathLike | ModelProto] = (),
    *,
    runtime: str | LoadFunction | None = None,
    command: str | None = None,
    op_types: str | Iterable[str] = (),
    cases: int | None = None,
    seed: int | None = None,
    inputs: Mapping[str, Any] | PathLike | None = None,
    output: PathLike | None = None,
    force: bool = False,
    precision: str | None = None,
    allow: str | Iterable[str] = (),
    baseline: PathLike | None = None,
    update_baseline: bool = False,
    timeout: float | None = None,
) -> ProbeReport:
    """Run operators alone and in patterns on a backend, as `tracediff probe` does.

    Args:
        models: One model or several, each in any form that `record` takes. With none, every
            standard operator is probed.
        runtime: The backend, as for `record`. A function runs in this process, so its crash
            ends the probe; one named as "package.module:function" does not.
        command: The backend as a shell command, as for `--exec`.
        op_types: Probe only these operators, and the patterns that they are in.
        cases: About how many variations an operator gets. 40 by default, and 0 for none.
        seed: The seed of the variations, and of a model's generated inputs.
        inputs: What to run the models on, as for `record`.
        output: A folder that gets a model folder for each finding. With no backend, it gets one
            for each case.
        force: Overwrite earlier cases in `output`.
        precision: As for `compare`.
        allow: As for `compare`.
        baseline: A file of known findings. They fail the probe only if they grow.
        update_baseline: Write every finding into `baseline`.
        timeout: Seconds after which one run of the backend counts as hung.

    Returns:
        The report. A faulty operator raises nothing, so test `report.passed`.

    Raises:
        TracediffError: A model cannot be run in the reference, an operator is unknown, there
            is neither a backend nor `output`, or the backend runs nothing at all.
    """
    from tracediff.reports.probe_text import DisplayedProbeReport
    from tracediff.workflows.probe.run import ProbeRequest, run_probe

    is_one = isinstance(models, str | Mapping) or not isinstance(models, Iterable)
    request = ProbeRequest(
        [models] if is_one else list(models),  # type: ignore[arg-type]
        _several(op_types),
        cases,
        Inputs(_given(inputs), InputRequest(seed)),
        None if output is None else Path(output),
        force,
    )
    options = Options(
        precision=precision,
        allow=_several(allow),
        baseline=Baseline.of(Path(baseline) if baseline else None, update_baseline),
    )
    backend = Actual(runtime=runtime, command=command, timeout=timeout)
    return DisplayedProbeReport(**vars(run_probe(request, backend, options)))


def _given(inputs: Any) -> Any:
    if isinstance(inputs, str | os.PathLike):
        return Path(inputs)
    sets = inputs if isinstance(inputs, list | tuple) and inputs else [inputs]
    if inputs is not None and not all(isinstance(each, Mapping) for each in sets):
        raise TracediffError(
            f"inputs is a {type(inputs).__name__}. Give a path, or a mapping from names to arrays, "
            "or a list of such mappings."
        )
    return inputs


def _several(values: str | Iterable[str]) -> tuple[str, ...]:
    return (values,) if isinstance(values, str) else tuple(values)

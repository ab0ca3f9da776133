"""Comparing a trace with a live runtime: exposed, untouched and repeated."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tracediff.backends.expose import exposed_outputs, tensor_names
from tracediff.backends.failure import BackendFailure
from tracediff.backends.outputs import Outputs
from tracediff.backends.runtime import Runtime
from tracediff.backends.source import LiveSource
from tracediff.core.dtypes import Value
from tracediff.core.errors import TracediffError
from tracediff.core.report import Report, TensorResult
from tracediff.models.model import Model
from tracediff.trace.reader import Trace
from tracediff.verdict.options import Options, Selection
from tracediff.workflows.judging import compare_tensors
from tracediff.workflows.repeat import RunJudge, Runs


def compare_runtime(
    trace: Trace, runtime: Runtime, options: Options, repeat: int = 1, *, model: Model | None = None
) -> Report:
    """Judge the runtime with its tensors exposed, then on the untouched model.

    Each runs `repeat` times. A golden trace needs `model`, and has only the untouched run.
    """
    if repeat < 1:
        raise TracediffError(f"--repeat is {repeat}. Give a number of 1 or more.")
    golden = trace.header.outputs_only
    if model is None or not golden:
        model = trace.model
    wanted = [] if golden else _wanted(trace, model, options.selection)

    def run(exposed: Sequence[str], options: Options) -> Runs:
        runs = Runs(judge_with(trace, runtime, options, model))
        feeds = trace.inputs
        with runtime.load(model, exposed_outputs(model, exposed, trace)) as session:
            runtime.warm_up(session, feeds)
            for _ in range(repeat):
                runs.add(session.run(feeds))
        return runs

    if not wanted:
        return _report_of(run((), options), trace)
    try:
        report = _report_of(run(wanted, options), trace, " with tensors exposed")
    except BackendFailure as failure:
        report = _report_of(run((), options), trace)
        report.notes.append(f"Only the outputs were compared. With its tensors exposed, {failure}")
        return report
    if report.exit_status != 1:
        try:
            _add_untouched(report, run((), for_outputs(options)), runtime)
        except BackendFailure as failure:
            report.failures.append(f"The model runs only with its tensors exposed: {failure}")
    return report


def judge_with(trace: Trace, runtime: Runtime, options: Options, model: Model) -> RunJudge:
    def judge(tensors: Mapping[str, Value]) -> Report:
        source = LiveSource(runtime, Outputs(tensors), trace)
        return compare_tensors(trace, source, options, model=model)

    return judge


def for_outputs(options: Options) -> Options:
    """The same rule, for a run of which only the verdict on its outputs is wanted."""
    return replace(
        options, selection=Selection(), replay_all=False, statistics=False, explain=False
    )


def describe_cause(cause: TensorResult) -> str:
    """Such as `'logits' is wrong in 3 of 1,000 elements`."""
    mismatch = cause.mismatch
    if mismatch is None or mismatch.form:
        return f"{cause.name!r} is wrong" + (f" ({mismatch.form})" if mismatch else "")
    return f"{cause.name!r} is wrong in {mismatch.wrong:,} of {mismatch.total:,} elements"


def _wanted(trace: Trace, model: Model, selection: Selection) -> list[str]:
    """The inner tensors to expose: those selected, and what their nodes read."""
    names = tensor_names(model)
    if selection:
        nodes = [model.nodes[p] for p in _positions(trace, selection)]
        needed = {name for node in nodes for name in (*node.reads, *node.outputs)}
        names = [name for name in names if name in needed]
    outputs = set(model.outputs)
    return [name for name in names if name not in outputs]


def _positions(trace: Trace, selection: Selection) -> set[int]:
    producers = trace.producers
    return {producers[name].position for name in selection.pick(trace) if name in producers}


def _report_of(runs: Runs, trace: Trace, how: str = "") -> Report:
    report = runs.report
    if runs.count == 1:
        return report
    earliest = next((name for name in trace if name in runs.varying), None)
    if earliest is None:
        variation = "All were identical, bit for bit."
    else:
        node = trace.producers[earliest]
        variation = f"The earliest tensor that varies is {earliest!r}, from {node.label}."
    if runs.wrong:
        report.failures.append(f"{_tally(runs)}, which this report shows. {variation}")
    else:
        report.notes.append(f"None of {runs.count:,} runs went wrong{how}. {variation}")
    return report


def _tally(runs: Runs) -> str:
    return f"{runs.wrong:,} of {runs.count:,} runs went wrong; the first is run {runs.first_wrong}"


def _add_untouched(report: Report, runs: Runs, runtime: Runtime) -> None:
    untouched = runs.report
    if runs.wrong:
        report.drift = untouched.drift
        found = "; ".join([*map(describe_cause, untouched.causes[:1]), *untouched.failures])
        report.failures.append(
            f"The untouched model goes wrong, though it is right with its tensors exposed: {found}."
            + (f" {_tally(runs)}." if runs.count > 1 else "")
            + " Exposing tensors turns fusions off."
            f" `tracediff bisect --runtime {runtime.name}` finds the nodes at fault."
        )
    elif reasons := [tensor.reason for tensor in untouched.tensors if tensor.reason]:
        # As with a random model, whose every other node the exposed run has judged.
        report.notes.append(f"The untouched model ran, but is unchecked: {reasons[0]}.")
    elif untouched.problems:
        unseen = [problem for problem in untouched.problems if problem not in report.problems]
        report.problems += [f"In the untouched model: {problem}" for problem in unseen]
    else:
        every = f" in all {runs.count:,} runs" if runs.count > 1 else ""
        report.notes.append(f"The untouched model, with nothing exposed, is right too{every}.")

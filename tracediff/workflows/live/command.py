"""Comparing a trace with an --exec command.

It first runs on the untouched model. If it dumps its own inner tensors, that dump is judged, since
it shows what really ran, fusions and all; it then gets no second shape. Otherwise it is driven like
any other live backend.
"""

from __future__ import annotations

from contextlib import suppress

from tracediff.backends.command import Command, CommandRun, is_alone, misleading_names
from tracediff.backends.failure import BackendFailure
from tracediff.backends.follows import follows_model
from tracediff.backends.outputs import Outputs
from tracediff.core.errors import TracediffError
from tracediff.core.report import Report, Verdict
from tracediff.core.source import Source
from tracediff.sources.dumps.listing import NoTensors
from tracediff.trace.reader import Trace
from tracediff.verdict.options import Options
from tracediff.workflows.actual import Actual
from tracediff.workflows.expected import Expected
from tracediff.workflows.live.compare import FixedModel, LiveComparison
from tracediff.workflows.live.judge import LiveJudge
from tracediff.workflows.live.repeat import Runs


def compare_command(
    expected: Expected,
    actual: Actual,
    command: Command,
    options: Options,
    run: CommandRun | None = None,
) -> Report:
    """`run` is the command's run on the untouched model, if it has had that already."""
    trace, model = expected.trace, expected.model or expected.trace.model
    judge = LiveJudge(command, trace, options, expected.model)
    run = run or command.execute(model, trace.inputs, keep=True)
    if trace.header.outputs_only:
        return _judge_own_dump(judge, actual, command, run)
    groups = command.pair(run)
    made = {name for node in model.nodes for name in node.outputs}
    collides = not all(is_alone(group) for name, group in groups.items() if name in made)
    dumps_inner = any(name in made and name not in model.outputs for name in groups)
    report = None
    if not run.failure and not collides and (dumps_inner or not groups):
        report = _judge_own_dump(judge, actual, command, run)
        if not _blames_a_body(report, trace):
            return report
    command.needs_plain_names = collides
    untouched: Outputs | BackendFailure | None = run.failure
    entries, _ = command.outputs_of(run)
    # With colliding or misleading names, the first run may have read or written the wrong file.
    is_doubtful = collides or bool(misleading_names(model))
    if not run.failure and not is_doubtful:
        untouched = Outputs(entries, [run])
    has_inner = not made.issubset({"", *model.outputs}) or any(node.scope for node in trace.nodes)
    # An exposed run shows whether it reads the model that it is given. Without one, test that.
    if (has_inner and not is_doubtful) or follows_model(command, trace):
        with suppress(FixedModel):
            return LiveComparison(judge, actual.repeat, None if is_doubtful else untouched).run()
    report = report or _judge_own_dump(judge, actual, command, run)
    if has_inner and not run.failure:
        report.notes.append(
            "The command does not run the model that TRACEDIFF_MODEL names, so it is judged on "
            "the tensors that it gave."
        )
    return report


def _judge_own_dump(judge: LiveJudge, actual: Actual, command: Command, run: CommandRun) -> Report:
    trace, model = judge.trace, run.model
    # A run's files last as long as the run is kept.
    latest = [run]

    def run_again() -> Source:
        latest[0] = command.execute(model, trace.inputs, keep=True)
        if latest[0].failure:
            raise latest[0].failure
        return _open(actual, latest[0], trace)

    source, runs = _open(actual, run, trace), Runs(judge.verdict_on)
    runs.add(source)
    if run.failure:
        stop = _where_it_stopped(trace, source, runs.report)
        runs.report.problems.insert(0, f"{stop} {run.failure}")
    else:
        runs.add_runs(run_again, actual.repeat - 1)
    return runs.concluded(trace)


def _open(actual: Actual, run: CommandRun, trace: Trace) -> Source:
    failure = str(run.failure or "")
    try:
        source = actual.open_dump(run.dump, trace, run.is_fresh)
    except NoTensors as error:
        advice = "Have it dump there, or give the folder that it writes to as ACTUAL."
        raise TracediffError(
            f"the backend wrote nothing to {actual.place or '$TRACEDIFF_DUMP'}. {failure or advice}"
        ) from error
    except TracediffError as error:
        raise TracediffError(f"{error}\n{failure}".rstrip()) from error
    source.label, source.ran_on_given_inputs = actual.command or "", True
    return source


def _blames_a_body(report: Report, trace: Trace) -> bool:
    """Whether a cause is a branch, a loop or a call of which no inner tensor was dumped."""
    owners = {node.position for node in trace.nodes if node.scope}
    seen_inside = {tensor.node.position for tensor in report.tensors if tensor.node.scope}
    return any(c.node.position in owners - seen_inside for c in report.causes)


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

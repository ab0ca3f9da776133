"""Comparing a trace with a live backend.

1. The model runs with its inner tensors exposed as outputs, which gives each its verdict. If the
   backend cannot do that, the model is run in pieces. A loop is judged whole, and is unrolled only
   if it is wrong or fails.
2. If that passes, the untouched model runs, since exposing a tensor turns off the fusions around
   it. If only this run is wrong, it is bisected.
3. The same session then runs on inputs of a second shape.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from tracediff.backends.backend import Backend
from tracediff.backends.expose import exposed_outputs
from tracediff.backends.failure import BackendFailure
from tracediff.backends.flat import FlatGraph
from tracediff.backends.follows import follows_model
from tracediff.backends.outputs import Outputs
from tracediff.backends.pieces import Pieces, lacks_most
from tracediff.backends.subgraph import CannotCut, Cutter
from tracediff.core.graph import Node
from tracediff.core.report import Report
from tracediff.core.source import Source
from tracediff.models.model import Model
from tracediff.trace.reader import Trace
from tracediff.verdict.options import Options
from tracediff.workflows.live.bisect import Symptom, fault_of, search
from tracediff.workflows.live.closeness import is_as_right, is_lost_in_drift
from tracediff.workflows.live.faults import add_faults
from tracediff.workflows.live.judge import LiveJudge
from tracediff.workflows.live.repeat import Runs
from tracediff.workflows.live.second_shape import SecondRun, SecondShape, add_second_shape

# Under `continue`, how many groups of nodes that fail only together are searched for.
_MOST_SEARCHES = 8
_LOOPS = ("Loop", "Scan", "SequenceMap")


class FixedModel(Exception):
    """The backend ignores or refuses every model but the trace's own, as generated code does."""


def compare_live(
    trace: Trace, backend: Backend, options: Options, repeat: int = 1, *, model: Model | None = None
) -> Report:
    """Judge the backend with its tensors exposed, then on the untouched model.

    Each runs `repeat` times. A golden trace needs `model`, and has only the untouched run.
    """
    comparison = LiveComparison(LiveJudge(backend, trace, options, model), repeat)
    if trace.header.outputs_only:
        return comparison.judge_untouched()
    try:
        return comparison.run()
    except FixedModel:
        if isinstance(comparison.untouched, BackendFailure):
            raise comparison.untouched from None
        report = comparison.judge_untouched()
        report.notes.append(
            f"Only the outputs were compared: {backend.name} runs no other model than this one."
        )
        return report


@dataclass
class _ExposedRun:
    report: Report
    # The backend's tensors, from the first of several runs.
    source: Source
    is_main_graph: bool


class LiveComparison:
    """`untouched` is the result of a first run of the untouched model, if there has been one."""

    def __init__(
        self, judge: LiveJudge, repeat: int, untouched: Outputs | BackendFailure | None = None
    ) -> None:
        self._judge, self._repeat = judge, repeat
        self._trace, self._backend = judge.trace, judge.backend
        self._model = judge.model or judge.trace.model
        self._untouched = untouched
        self._second: SecondRun | None = None

    def run(self) -> Report:
        """Raises FixedModel."""
        graph = FlatGraph(self._trace)
        # With nothing to expose, one run serves for both.
        if graph.is_main_graph and self._wanted(graph).issubset(self._model.outputs):
            try:
                return self._finish(self.judge_untouched(with_second_shape=True))
            except BackendFailure as failure:
                self._untouched = failure
        exposed = self._reach_withheld(graph, self._expose(graph))
        at_fault = _nodes_at_fault(exposed.report)
        if loops := {node.position for node in at_fault if node.op in _LOOPS and not node.domain}:
            inside = self._expose(FlatGraph(self._trace, loops))
            if any(n.scope and n.position in loops for n in _nodes_at_fault(inside.report)):
                exposed = inside
        report = exposed.report
        if report.exit_status != 1:
            self._add_untouched(exposed)
            return self._finish(report)
        if exposed.source.is_cut:
            report.drift = []  # The last piece's error is not the model's.
        if not exposed.is_main_graph and not report.backend_faults:
            # The exposed model was flattened, so the backend has yet to meet an If or a function.
            untouched = self.untouched
            if isinstance(untouched, BackendFailure):
                self._add_search(report, untouched)
        return self._finish(report)

    @property
    def untouched(self) -> Outputs | BackendFailure:
        if self._untouched is None:
            try:
                self._untouched = self._backend.run(self._model, self._trace.inputs)
            except BackendFailure as failure:
                self._untouched = failure
        return self._untouched

    def judge_untouched(self, with_second_shape: bool = False) -> Report:
        """The report on the graph's outputs alone. Raises BackendFailure."""
        return self._run_untouched(Runs(self._judge), with_second_shape).concluded(self._trace)

    def _finish(self, report: Report) -> Report:
        # A known cause would show on the second shape too.
        if self._second and report.exit_status != 1 and not _nodes_at_fault(report):
            add_second_shape(report, self._second, self._judge)
        return report

    def _wanted(self, graph: FlatGraph) -> set[str]:
        """The tensors to get: the graph's outputs, those selected, and what their nodes read."""
        trace, selection = self._trace, self._judge.options.selection
        made = {name for node in graph.nodes for name in node.outputs if name}
        if not selection:
            return made
        picked = {graph.aliases.get(name, name) for name in selection.pick(trace)}
        nodes = (node for node in graph.nodes if picked.intersection(node.outputs))
        return made & {name for node in nodes for name in (*node.reads, *node.outputs)}

    def _expose(self, graph: FlatGraph) -> _ExposedRun:
        trace, backend, wanted = self._trace, self._backend, self._wanted(graph)
        names = [name for node in graph.nodes for name in node.outputs if name in wanted]
        first_source: list[Source] = []

        def judge(outputs: Outputs) -> Report:
            whole = Pieces(backend, trace, graph, wanted)
            if not graph.is_main_graph:
                whole.take(graph.nodes, outputs)
                outputs = whole.outputs
            source = self._judge.source(outputs, fed=whole.fed)
            if not first_source:
                first_source.append(source)
            return self._judge.verdict_on(source)

        runs, failure = Runs(judge), None
        try:
            if isinstance(self._untouched, BackendFailure) and self._untouched.kind == "hung":
                raise self._untouched  # It is not worth waiting for twice.
            if graph.is_main_graph:
                model, feeds = self._model, trace.inputs
                added = exposed_outputs(model, names, trace)
            else:
                part = Cutter(trace).cut(graph.nodes, names)
                model, feeds, added = part.model, part.feeds, []
            inner = [name for name in names if name not in trace.outputs]
            with backend.load(model, added) as session:
                backend.warm_up(session, feeds)
                first = session.run(feeds)
                has_most = not lacks_most(first, inner or names)
                if has_most and self._repeat > 1:
                    runs.add(first)
                    runs.add_runs(lambda: session.run(feeds), self._repeat - 1)
            if has_most and self._repeat == 1:
                if self._untouched is None:
                    backend.preload(self._model)  # It loads while this run is judged.
                runs.add(first)
        except BackendFailure as error:
            failure = error
        except CannotCut:
            pass
        if runs.count:
            report = runs.concluded(trace, " with tensors exposed")
            exposed = _ExposedRun(report, first_source[0], graph.is_main_graph)
        else:
            exposed = self._expose_in_pieces(graph, wanted, failure)
        self._judge.earlier = exposed.source
        return exposed

    def _reach_withheld(self, graph: FlatGraph, exposed: _ExposedRun) -> _ExposedRun:
        """Where a cause shares its blame with nodes whose tensors were withheld, run them alone."""
        report = exposed.report
        withheld = {
            node.op for cause in report.causes for node in cause.region if node.op != "Constant"
        }
        if not withheld or exposed.source.is_cut or report.failures or not self._follows_model:
            return exposed
        apart = self._expose_in_pieces(graph, self._wanted(graph), None, withheld)
        causes = apart.report.causes
        has_reached = len(apart.source) > len(exposed.source)
        # If a cause vanishes when the nodes run alone, it lies in the fusion that withheld them.
        return apart if has_reached and len(causes) >= len(report.causes) else exposed

    def _expose_in_pieces(
        self,
        graph: FlatGraph,
        wanted: Collection[str],
        failure: BackendFailure | None,
        apart: Collection[str] = (),
    ) -> _ExposedRun:
        """The nodes of the operators in `apart` each run alone."""
        if not self._follows_model:
            raise FixedModel
        pieces = Pieces(self._backend, self._trace, graph, wanted)
        runs_untouched = isinstance(self.untouched, Outputs)
        pieces.gather(failure, runs_untouched, apart)
        source = self._judge.source(pieces.outputs, fed=pieces.fed)
        if pieces.failed:
            # All the pieces have run, so judge them all. The failure explains a missing output.
            judge = self._judge.with_options(on_failure="continue", allow_partial=True)
            report = judge.verdict_on(source)
            if not source:
                report.problems.clear()
            faults = (fault_of(how, (node,), "alone") for node, how in pieces.failed)
            add_faults(report, faults, judge.options.baseline)
            if source:
                report.notes.append(
                    "The nodes that read a failing one were fed the trace's values."
                )
        else:
            report = self._judge.verdict_on(source)
            how = f"in {pieces.count:,} pieces" if pieces.count > 1 else "with some hidden"
            why = f"it fails ({failure.words})" if failure else "it withholds some"
            when = "With every tensor exposed" if runs_untouched else "On the whole model"
            report.notes.append(f"{when} {why}, so it was run {how}.")
        return _ExposedRun(report, source, graph.is_main_graph)

    @cached_property
    def _follows_model(self) -> bool:
        return follows_model(self._backend, self._trace)

    def _run_untouched(self, runs: Runs[Outputs], with_second_shape: bool) -> Runs[Outputs]:
        """Raises BackendFailure if the first run fails."""
        backend, model, feeds = self._backend, self._model, self._trace.inputs
        if isinstance(self._untouched, BackendFailure):
            raise self._untouched
        second = SecondShape(model, feeds) if with_second_shape and self._can_vary_shape else None
        with backend.load(model) as session:
            backend.warm_up(session, feeds)
            earlier = None if backend.keeps_state else self._untouched
            runs.add(earlier or session.run(feeds))
            runs.add_runs(lambda: session.run(feeds), self._repeat - 1)
            if second and not (runs.wrong or runs.failure):
                self._second = second.run(session)
        return runs

    @property
    def _can_vary_shape(self) -> bool:
        """Steps vary the shapes already, and a run between two of them would disturb their state.

        A JIT is captured for one shape.
        """
        trace = self._trace
        is_last = trace.run_number == trace.run_count - 1
        return is_last and trace.header.generation is None and not self._backend.warm_runs

    def _add_untouched(self, exposed: _ExposedRun) -> None:
        """Run the untouched model, and add what it shows to the exposed run's report."""
        report, judge = exposed.report, self._judge.for_outputs()
        lost: list[Outputs] = []

        def judge_unless_same(outputs: Outputs) -> Report:
            source = judge.source(outputs)
            if is_as_right(source, exposed.source, report, judge):
                return report
            if is_lost_in_drift(source, report, self._trace):
                lost.append(outputs)
                return report
            return judge.verdict_on(source)

        try:
            runs = self._run_untouched(Runs(judge_unless_same), with_second_shape=True)
        except BackendFailure as failure:
            if exposed.source.is_cut:
                report.drift = []
            self._add_search(report, failure)
            return
        untouched = runs.report
        if exposed.source.is_cut:  # A piece has only its own share of the drift.
            report.drift = untouched.drift
        if runs.wrong:
            if runs.wrong < runs.count:  # A search needs a fault that shows in every run.
                fault = fault_of(untouched, (), "untouched")
                add_faults(report, [fault._replace(words=f"{fault.words}. {runs.tally}")])
            elif not self._add_search(report, untouched):
                return
            report.drift = untouched.drift
        elif runs.failure:
            add_faults(report, [runs.fault])
        elif lost:
            report.notes.append(
                "The untouched model drifts about as far. Rounding alone moves the outputs so much "
                "that a smaller fault in a fusion would not show."
            )
        elif (
            untouched is not report and report.counts["unchecked"] and untouched.counts["unchecked"]
        ):
            # As with a random model, whose every other node the exposed run has judged.
            why = next(tensor.reason for tensor in untouched.tensors if tensor.reason)
            report.notes.append(f"The untouched model ran, but is unchecked: {why}.")
        elif unseen := [
            problem for problem in untouched.problems if problem not in report.problems
        ]:
            report.problems += [f"In the untouched model: {problem}" for problem in unseen]
        elif not untouched.problems:
            every = f" in all {runs.count:,} runs" if runs.count > 1 else ""
            report.notes.append(f"The untouched model, with nothing exposed, is right too{every}.")

    def _add_search(self, report: Report, symptom: Symptom) -> bool:
        """Name the nodes that make the untouched model go wrong. False if it is right after all."""
        options, found_before = self._judge.options, len(report.backend_faults)
        # What the report has found already would show in any subgraph that has it.
        left_out = {name for node in _nodes_at_fault(report) for name in node.outputs if name}
        left_out.update(name for shortcut in report.shortcuts for name in shortcut.tensors)
        allowed = _MOST_SEARCHES if options.on_failure == "continue" else 1
        while allowed:
            found = search(self._judge, symptom, left_out)
            if not found.subgraph:
                if found.symptom is not None and not left_out:
                    add_faults(report, [found.fault])
                break
            add_faults(report, [found.fault], options.baseline)
            left_out.update(name for node in found.subgraph.nodes for name in node.outputs if name)
            if not report.backend_faults[-1].is_known:
                allowed -= 1
                if isinstance(found.symptom, Report):
                    report.shortcuts += found.symptom.shortcuts
        return len(report.backend_faults) > found_before


def _nodes_at_fault(report: Report) -> list[Node]:
    failing = (node for fault in report.backend_faults for node in fault.nodes)
    return [*(cause.node for cause in report.causes), *failing]

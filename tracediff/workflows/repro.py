"""For each finding, a model folder that holds its node or region alone."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from onnx import helper

from tracediff.backends.flat import standing_alone
from tracediff.backends.follows import follows_model
from tracediff.backends.subgraph import CannotCut, Cutter, Subgraph, weights_as_run
from tracediff.core.dtypes import Value
from tracediff.core.errors import TracediffError
from tracediff.core.files import FileContents, map_file, write_files
from tracediff.core.graph import Node
from tracediff.core.report import HANDOVER, BackendFault, Report, TensorResult
from tracediff.models.cut import cut_graph, cut_inputs
from tracediff.models.model import Model
from tracediff.models.places.export import DATA_SET, write_model_folder
from tracediff.models.places.folder import numbered
from tracediff.models.places.locate import locate_model
from tracediff.models.splice import with_weights
from tracediff.reference.evaluator import Reference
from tracediff.trace.reader import Trace
from tracediff.verdict.case import Case
from tracediff.verdict.options import Options
from tracediff.workflows.compare import Comparison
from tracediff.workflows.live.faults import alike_faults
from tracediff.workflows.live.judge import LiveJudge
from tracediff.workflows.widen import fails_on_backend, widened

_LONGEST_NAME = 80
# Of the nodes of one finding, so many are tried for a repro that works.
_MOST_TRIED = 3


@dataclass
class Repro:
    """The causes of one node (its several outputs, or its iterations in a loop), or a fault."""

    causes: list[TensorResult] = field(default_factory=list)
    fault: BackendFault | None = None
    # Where the first of them was written, or else why it was not.
    folder: Path | None = None
    obstacle: str | None = None
    # Whether the live backend fails on it. None if it could not be tried.
    fails: bool | None = None
    # How many nodes it has, if the cause alone did not fail.
    widened_to: int | None = None
    # How many further nodes of the same finding it stands for.
    alike: int = 0

    @property
    def node(self) -> Node:
        return self.fault.nodes[-1] if self.fault else self.causes[0].node

    @property
    def step(self) -> int | None:
        return (self.fault or self.causes[0]).step


def write_repros(
    comparison: Comparison,
    options: Options,
    folder: Path,
    force: bool,
    fold: Callable[[Report], Iterable[Sequence[TensorResult]]],
) -> tuple[Report, list[Repro]]:
    """Run a comparison, and write all of its repros under `folder` or none.

    Each is cut while the backend's tensors are at hand, but only the finished report says which
    causes stand. `fold` groups those that the report shows as one finding, which gets one repro.
    """
    if folder.exists() and not folder.is_dir():
        raise TracediffError(f"{folder} is a file. Give -o a folder.")
    with tempfile.TemporaryDirectory(prefix="tracediff-") as temporary:
        staging = _Staging(Path(temporary))
        report = comparison.run(replace(options, on_failure="continue", on_cause=staging.add))
        if report.is_golden and report.causes:
            raise TracediffError(
                f"{report.expected} holds outputs only, so no node can be cut out. "
                "Give a full trace, or the model, as EXPECTED."
            )
        findings = _findings(report, fold(report))
        judge = _live_judge(comparison, options) if findings else None
        faulty = [repro.node for finding in findings for repro in finding]
        repros: list[Repro] = []
        files: dict[str, FileContents] = {}
        taken: set[str] = set()
        obsolete = []
        for finding in findings:
            repro, staged = _best_of(finding, staging, comparison.expected.trace, judge, faulty)
            repros.append(repro)
            if not isinstance(staged, Path):
                repro.obstacle = staged
                continue
            name = _folder_name(repro.node, taken)
            repro.folder = folder / name
            # In reverse, so that the model, which marks a model folder, comes after its tensors.
            for path in sorted(filter(Path.is_file, staged.rglob("*")), reverse=True):
                files[f"{name}/{path.relative_to(staged).as_posix()}"] = partial(_bytes_of, path)
            obsolete += [
                path
                for prefix in ("input_", "output_")
                for path in numbered(repro.folder / DATA_SET, prefix, ".pb").values()
                if f"{name}/{DATA_SET}/{path.name}" not in files
            ]
        write_files(folder, files, force, obsolete)
    return report, repros


def _findings(report: Report, folded: Iterable[Sequence[TensorResult]]) -> list[list[Repro]]:
    """For each finding, a possible repro for each of its nodes."""
    numbers = {id(cause): number for number, causes in enumerate(folded) for cause in causes}
    findings: dict[Hashable, list[Repro]] = {}
    by_node: dict[object, Repro] = {}
    for cause in report.causes:
        if (node := _identity(cause.node)) not in by_node:
            by_node[node] = Repro()
            findings.setdefault(numbers[id(cause)], []).append(by_node[node])
        by_node[node].causes.append(cause)
    faults = alike_faults(fault for fault in report.backend_faults if fault.nodes)
    return [*findings.values(), *([Repro(fault=fault) for fault in group] for group in faults)]


def _best_of(
    finding: Sequence[Repro],
    staging: _Staging,
    trace: Trace,
    judge: LiveJudge | None,
    faulty: Sequence[Node],
) -> tuple[Repro, Path | str]:
    """The first repro that can be cut out and fails on the backend, or else the best one tried."""
    tried = []
    for repro in finding[:_MOST_TRIED]:
        repro.alike = len(finding) - 1
        run = trace if repro.step is None else trace.run(min(repro.step, trace.run_count - 1))
        staged = _stage(repro, staging, run)
        if isinstance(staged, Path) and judge and repro.causes:
            staged = _tried(repro, staged, staging, replace(judge, trace=run), faulty)
        if isinstance(staged, Path) and repro.fails is not False:
            return repro, staged
        tried.append((repro, staged))
    return max(tried, key=lambda pair: isinstance(pair[1], Path))


def _live_judge(comparison: Comparison, options: Options) -> LiveJudge | None:
    """None unless there is a backend that can be handed a repro."""
    backend, trace = comparison.backend, comparison.expected.trace
    if backend is None or comparison.converted or not follows_model(backend, trace):
        return None
    return LiveJudge(backend, trace, replace(options, on_failure="continue")).for_outputs()


def _stage(repro: Repro, staging: _Staging, trace: Trace) -> Path | str:
    if repro.node.op == HANDOVER:
        return "the fault lies between two steps, in the backend's own loop, and in no node"
    if not repro.fault:
        return staging.find(repro.causes)
    if repro.fault.when not in ("alone", "fused", "untouched"):
        return "it shows on a second shape. Record that shape, with --shape, and compare again"
    repro.fails = True  # This very subgraph is what was seen to fail.
    try:
        return staging.add_subgraph(Cutter(trace).cut(repro.fault.nodes))
    except CannotCut as error:
        return str(error).rstrip(".")


def _tried(
    repro: Repro, staged: Path, staging: _Staging, judge: LiveJudge, faulty: Sequence[Node]
) -> Path:
    """The staged folder if the backend fails on it, and else a wider one that it fails on."""
    located = locate_model(staged)
    repro.fails = fails_on_backend(judge, located.model, located.inputs or {})
    if not repro.fails and (wider := widened(judge, repro.causes[0], faulty)):
        repro.fails, repro.widened_to = True, len(wider.nodes)
        return staging.add_subgraph(wider)
    return staged


class _Staging:
    """Repros on disk until the comparison ends, since all together may not fit in memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # Each result is kept, so that no other takes its id.
        self._staged: dict[int, tuple[TensorResult, Path | str]] = {}
        self._by_node: dict[object, Path | str] = {}

    def add(self, result: TensorResult, case: Case) -> None:
        # One command may walk several times, each with a replay of its own.
        key = case.replay, _identity(result.node)
        if key not in self._by_node:
            self._by_node[key] = self._write(result, case)
        self._staged[id(result)] = result, self._by_node[key]

    def add_subgraph(self, subgraph: Subgraph) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        write_model_folder(folder, subgraph.model, subgraph.feeds, subgraph.expected)
        return folder

    def find(self, causes: Sequence[TensorResult]) -> Path | str:
        """The staged folder, or why there is none."""
        for cause in causes:
            if id(cause) in self._staged:
                return self._staged[id(cause)][1]
        return "it is right given its inputs; only the error that piled up is past the tolerance"

    def _write(self, result: TensorResult, case: Case) -> Path | str:
        folder = self._folder / str(len(self._by_node))
        try:
            model, inputs = _cut(case, f"{result.name}: {result.explanation or 'wrong'}")
        except TracediffError as error:
            return str(error).rstrip(".")
        # Run afresh: the verdict's replay carried on with what the backend dumped inside bodies.
        write_model_folder(folder, model, inputs, Reference(model).run(inputs))
        return folder


def _cut(case: Case, description: str) -> tuple[Model, dict[str, Value]]:
    """The cause's region as a model, and the backend's values of its inputs."""
    replay, backend = case.replay, case.replay.backend
    records = [replay.nodes[index] for index in (*replay.region(case.index), case.index)]
    nodes = [standing_alone(backend.model, node, {}) for node in records]
    fed = {name for node in records for name in node.reads if backend.source.was_fed(node, name)}
    inputs = {
        name: backend.trace[name] if name in fed else backend.found_or_given(name).value
        for name in cut_inputs(backend.model, nodes)
    }
    outputs = dict(zip(case.run.node.outputs, case.run.outputs, strict=True))
    outputs.pop("", None)
    proto = cut_graph(backend.model, nodes, inputs, outputs)
    proto.doc_string = description
    # A function may import other opsets than its model.
    opsets = {entry.domain: entry.version for entry in proto.opset_import}
    opsets |= {node.domain: replay.reference.opset(node) for node in records if node.definition}
    del proto.opset_import[:]
    proto.opset_import.extend(helper.make_opsetid(*entry) for entry in opsets.items())
    return with_weights(proto, weights_as_run(backend.trace, nodes), "model"), inputs


def _folder_name(node: Node, taken: set[str]) -> str:
    """Safe on any file system. It starts with the node's number, as reports give it."""
    words = re.findall(r"[A-Za-z0-9]+", f"{node.op} {node.scope} {node.name}")
    name = stem = "_".join([str(node.position + 1), *words])[:_LONGEST_NAME]
    copies = 1
    while name.lower() in taken:
        copies += 1
        name = f"{stem}-{copies}"
    taken.add(name.lower())
    return name


def _identity(node: Node) -> object:
    """The same for every iteration of a node in a loop."""
    return node.position, node.name, node.definition


def _bytes_of(path: Path) -> list[memoryview]:
    return [map_file(path)]

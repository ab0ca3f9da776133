"""For each cause, a model folder that holds its node or region alone."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from google.protobuf.message import EncodeError
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from tracediff.core.dtypes import Value
from tracediff.core.errors import TracediffError
from tracediff.core.files import FileContents, map_file, write_files
from tracediff.core.graph import Node
from tracediff.core.report import Report, TensorResult
from tracediff.models.cut import cut_inputs, cut_model
from tracediff.models.model import Model
from tracediff.models.nodes import captures, given_names, subgraphs
from tracediff.models.places.export import DATA_SET, write_model_folder
from tracediff.models.places.folder import numbered
from tracediff.reference.evaluator import Reference
from tracediff.verdict.case import Case
from tracediff.verdict.options import Options

_LONGEST_NAME = 80


@dataclass
class Repro:
    """The causes of one node: its several outputs, or its iterations in a loop."""

    causes: list[TensorResult] = field(default_factory=list)
    # Where the first of them was written, or else why it was not.
    folder: Path | None = None
    obstacle: str | None = None


def write_repros(
    compare: Callable[[Options], Report], options: Options, folder: Path, force: bool = False
) -> tuple[Report, list[Repro]]:
    """Run a comparison, and write all of its repros under `folder` or none.

    Each is cut while the backend's tensors are at hand, but only the finished report says
    which causes stand.
    """
    if folder.exists() and not folder.is_dir():
        raise TracediffError(f"{folder} is a file. Give -o a folder.")
    with tempfile.TemporaryDirectory(prefix="tracediff-") as temporary:
        staging = _Staging(Path(temporary))
        report = compare(replace(options, on_failure="continue", on_cause=staging.add))
        if report.is_golden and report.causes:
            raise TracediffError(
                f"{report.expected} holds outputs only, so no node can be cut out. "
                "Give a full trace, or the model, as EXPECTED."
            )
        repros: dict[object, Repro] = {}
        for cause in report.causes:
            repros.setdefault(_identity(cause.node), Repro()).causes.append(cause)
        files: dict[str, FileContents] = {}
        taken: set[str] = set()
        obsolete = []
        for repro in repros.values():
            staged = staging.find(repro.causes)
            if not isinstance(staged, Path):
                repro.obstacle = staged
                continue
            name = _folder_name(repro.causes[0].node, taken)
            repro.folder = folder / name
            for path in sorted(filter(Path.is_file, staged.rglob("*")), reverse=True):
                files[f"{name}/{path.relative_to(staged).as_posix()}"] = partial(_bytes_of, path)
            obsolete += [
                path
                for prefix in ("input_", "output_")
                for path in numbered(repro.folder / DATA_SET, prefix, ".pb").values()
                if f"{name}/{DATA_SET}/{path.name}" not in files
            ]
        write_files(folder, files, force, obsolete)
    return report, list(repros.values())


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

    def find(self, causes: Sequence[TensorResult]) -> Path | str:
        """The staged folder, or why there is none."""
        for cause in causes:
            if id(cause) in self._staged:
                return self._staged[id(cause)][1]
        return "it is right given its inputs; only the error that piled up is past the tolerance"

    def _write(self, result: TensorResult, case: Case) -> Path | str:
        folder = self._folder / str(len(self._by_node))
        try:
            proto, inputs = _cut(case)
            proto.doc_string = f"{result.name}: {result.explanation or 'wrong'}"
            model = Model.from_proto(proto)
        except EncodeError:
            return "its weights are past the 2 GB that a model file holds. Dump more tensors"
        except TracediffError as error:
            return str(error).rstrip(".")
        # Run afresh: the verdict's replay carried on with what the backend dumped inside bodies.
        write_model_folder(folder, model, inputs, Reference(model).run(inputs))
        return folder


def _cut(case: Case) -> tuple[ModelProto, dict[str, Value]]:
    """The cause's region as a model, and the backend's values of its inputs."""
    replay, backend = case.replay, case.replay.backend
    records = [replay.nodes[index] for index in (*replay.region(case.index), case.index)]
    nodes = [_standing_alone(node) for node in records]
    inputs = {
        name: (backend.find(name) or backend.given(name)).value
        for name in cut_inputs(backend.model, nodes)
    }
    outputs = dict(zip(case.run.node.outputs, case.run.outputs, strict=True))
    outputs.pop("", None)
    proto = cut_model(backend.model, nodes, inputs, outputs)
    for weight in proto.graph.initializer:
        if weight.name in backend.trace:  # An input that overrode its default.
            weight.CopyFrom(numpy_helper.from_array(backend.trace[weight.name], weight.name))
    # A function may import other opsets than its model.
    opsets = {entry.domain: entry.version for entry in proto.opset_import}
    opsets |= {node.domain: replay.reference.opset(node) for node in records if node.definition}
    del proto.opset_import[:]
    proto.opset_import.extend(helper.make_opsetid(*entry) for entry in opsets.items())
    return proto, inputs


def _standing_alone(node: Node) -> Node:
    """A node from a body or a function, under the names that its tensors have in the trace."""
    if not node.definition:
        return node
    proto = NodeProto.FromString(node.definition)
    outer = dict(zip(captures(proto), node.captures, strict=True))
    for graph in subgraphs(proto):
        _rename(graph, outer)
    proto.name = proto.name and node.scope + proto.name
    proto.input[:], proto.output[:] = node.inputs, node.outputs
    del proto.metadata_props[:]
    return node._replace(definition=proto.SerializeToString())


def _rename(graph: GraphProto, outer: Mapping[str, str]) -> None:
    local = given_names(graph).union(*(node.output for node in graph.node))
    names = {name: new for name, new in outer.items() if name not in local}
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        for inner in subgraphs(node):
            _rename(inner, names)
    for output in graph.output:
        output.name = names.get(output.name, output.name)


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

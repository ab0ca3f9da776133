"""A loaded ONNX model whose weights stay in their files."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, ModelProto, TensorProto

from tracediff.core.errors import TracediffError, first_line
from tracediff.core.files import map_file
from tracediff.models.nodes import all_nodes, execution_order, given_names, node_record, subgraphs
from tracediff.models.storage.external import MappedFile, find_weight_file
from tracediff.models.storage.weights import Weights
from tracediff.models.storage.wire import split_weights


class Model:
    """A model's bytes, its graph and its weights.

    `data` is the file, byte for byte. `proto` is that file with its nodes in execution order
    and without the contents of large initializers, which `weights` gives.
    """

    # For the model in a trace: the file that it was recorded from, whose stamp was `stamp` then.
    recorded_from: Path | None = None

    def __init__(
        self,
        data: memoryview,
        name: str,
        locate: Callable[[str], Path],
        path: Path | None = None,
        stamp: str | None = None,
    ) -> None:
        self.data = data
        self.name = name
        self.path = path
        self.stamp = stamp
        try:
            skeleton, embedded = split_weights(data)
            self.proto = ModelProto.FromString(skeleton)
        except (ValueError, IndexError, DecodeError) as error:
            if "depth" in str(error).lower():
                raise TracediffError(
                    f"{path or name} nests subgraphs deeper than protobuf reads, which is about 30 "
                    "levels. Move the inner ones into functions."
                ) from error
            raise self._invalid("it is cut off, or another kind of file") from error
        graph = self.proto.graph
        if not graph.output or not self.proto.opset_import:
            raise self._invalid("it has no graph outputs or no opset")
        # Protobuf hands over text that is not UTF-8 as bytes.
        if bytes in map(type, self._names()):
            raise self._invalid("a name in it is not UTF-8")
        self.weights = Weights(graph, embedded, locate)
        # The real path of each external weight file, by the model's name for it.
        self.weight_files = {
            entry.value: locate(entry.value)
            for tensor in (*graph.initializer, *self._inner_tensors())
            if tensor.data_location == TensorProto.EXTERNAL
            for entry in tensor.external_data
            if entry.key == "location"
        }
        self._inline_inner_tensors()
        self.opsets = {_domain(entry.domain): entry.version for entry in self.proto.opset_import}
        for node in self._every_node():
            if node.domain:
                node.domain = _domain(node.domain)
        self._order_nodes()
        self.inputs = [value for value in graph.input if value.name not in self.weights]
        self.outputs = [value.name for value in graph.output]

    @classmethod
    def load(cls, path: Path, name: str | None = None, mapped: MappedFile | None = None) -> Model:
        """`mapped` is the file at `path`, if the caller has it open already."""
        try:
            data, stamp = mapped or MappedFile.of(path)
        except OSError as error:
            raise TracediffError(
                f"cannot read the model {path}: {error.strerror}. Check the path."
            ) from error
        locate = partial(find_weight_file, path)
        if data[4:8] == b"ORTM":
            raise TracediffError(
                f"{path} is in onnxruntime's own .ort format. Give the .onnx file it came from."
            )
        form = onnx.serialization.registry.get_format_from_file_extension(path.suffix)
        if form in (None, "protobuf"):
            return cls(data, name or path.stem, locate, path, stamp)
        try:
            with warnings.catch_warnings(action="ignore"):
                proto = onnx.load(path, load_external_data=False)
        except Exception as error:  # Each format's parser has errors of its own.
            raise TracediffError(
                f"{path} is no ONNX model as {form} ({first_line(error)}). Export it again."
            ) from error
        # With no path: backends read only the binary form, which is written for them.
        return cls(memoryview(proto.SerializeToString()), name or path.stem, locate)

    @classmethod
    def from_proto(cls, proto: ModelProto, name: str = "model") -> Model:
        def locate(location: str) -> Path:
            raise TracediffError(
                f"the ModelProto keeps weights in {location!r}. Pass the model's path instead."
            )

        return cls(memoryview(proto.SerializeToString()), name, locate)

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the model file, followed by its external weights."""
        import hashlib

        digest = hashlib.sha256(self.data)
        for _, path in sorted(self.weight_files.items()):
            digest.update(map_file(path))
        return digest.hexdigest()

    def _order_nodes(self) -> None:
        graph = self.proto.graph
        self.nodes = [node_record(node, position) for position, node in enumerate(graph.node)]
        given = given_names(graph)
        try:
            order = execution_order(self.nodes, given)
        except TracediffError as error:
            raise self._invalid(str(error)) from error
        made = given.union(*(node.outputs for node in self.nodes))
        for output in graph.output:
            if output.name not in made:
                raise self._invalid(f"nothing makes its output {output.name!r}")
        if order != sorted(order):
            ordered = onnx.GraphProto(node=[graph.node[position] for position in order])
            del graph.node[:]
            graph.node.extend(ordered.node)
            self.nodes = [self.nodes[old]._replace(position=new) for new, old in enumerate(order)]

    def _every_node(self) -> Iterator[onnx.NodeProto]:
        yield from all_nodes(self.proto.graph.node)
        for function in self.proto.functions:
            yield from all_nodes(function.node)

    def _names(self) -> Iterator[str]:
        graph = self.proto.graph
        for value in (*graph.input, *graph.output, *graph.initializer):
            yield value.name
        for tensor in graph.initializer:
            yield from (entry.value for entry in tensor.external_data)
        for node in self._every_node():
            yield from (node.name, node.op_type, node.domain, *node.input, *node.output)
            yield from (attribute.name for attribute in node.attribute)

    def _inner_tensors(self) -> Iterator[TensorProto]:
        """The tensors that are not initializers of the main graph."""
        for sparse in self.proto.graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)
        for node in self._every_node():
            for attribute in node.attribute:
                if attribute.type == AttributeProto.TENSOR:
                    yield attribute.t
                elif attribute.type == AttributeProto.SPARSE_TENSOR:
                    yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
                yield from attribute.tensors
            for graph in subgraphs(node):
                yield from graph.initializer
                for sparse in graph.sparse_initializer:
                    yield from (sparse.values, sparse.indices)

    def _inline_inner_tensors(self) -> None:
        """Left external, onnx would look for them in the current folder."""
        for tensor in self._inner_tensors() if self.weight_files else ():
            if tensor.data_location == TensorProto.EXTERNAL:
                tensor.raw_data = bytes(self.weights.external_bytes(tensor))
                tensor.data_location = TensorProto.DEFAULT
                del tensor.external_data[:]

    def _invalid(self, reason: str) -> TracediffError:
        if bytes(self.data[:23]) == b"version https://git-lfs":
            reason = "it is a Git LFS pointer, which `git lfs pull` replaces"
        return TracediffError(
            f"{self.path or self.name} is not a valid ONNX model: {reason}. "
            "Export or download it again."
        )


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name

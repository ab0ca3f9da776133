"""Reading a trace file."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import h5py
import numpy as np

from tracediff.core.dtypes import Value, dtype_named
from tracediff.core.errors import TracediffError, first_line
from tracediff.core.files import map_file
from tracediff.core.graph import Node, TensorInfo
from tracediff.models.storage.external import relative_location
from tracediff.trace.header import FORMAT_ATTRIBUTE, TRACE_FORMAT, Header

if TYPE_CHECKING:
    from tracediff.models.model import Model

_LOCATED_AT_ONCE = 64
_DAMAGE = (OSError, KeyError, ValueError, TypeError, IndexError, AttributeError, RuntimeError)


class Trace(Mapping[str, Value]):
    """Every tensor that a model's nodes made, by name, in execution order.

    Arrays are read-only views of the file. The model's inputs are in `inputs`; indexing
    finds them too, and a graph output that is a weight, but iteration gives the nodes'
    outputs alone.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        # What reports call it.
        self.label = str(path)
        if not self.path.is_file():
            raise TracediffError(f"there is no trace at {path}. Make one with `tracediff record`.")
        try:
            self._file = h5py.File(self.path, "r")
            self._bytes = map_file(self.path)
            self._check_format(self._file.attrs.get(FORMAT_ATTRIBUTE))
            self.header = Header.from_json(bytes(self._stored(self._file.id, "index")))
            self._tensors = h5py.h5g.open(self._file.id, _own(self._file.id, "tensors"))
        except _DAMAGE as error:
            raise self._damaged(error) from error
        self._numbers = {name: number for number, name in enumerate(self.header.tensors)}
        self._located: dict[int, memoryview] = {}
        inputs = set(self.header.inputs)
        self._names = [name for name in self._numbers if name not in inputs]
        self._weight_outputs = (self.header.weights.keys() & self.outputs) - self._numbers.keys()

    @property
    def name(self) -> str:
        """The model's name."""
        return self.header.name

    @property
    def nodes(self) -> list[Node]:
        """Every node that ran; those inside a body or a function come before their owner."""
        return self.header.nodes

    @property
    def inputs(self) -> dict[str, Value]:
        return {name: self[name] for name in self.header.inputs}

    @property
    def outputs(self) -> list[str]:
        """The names of the graph's outputs."""
        return self.header.outputs

    @cached_property
    def producers(self) -> dict[str, Node]:
        """The node that made each tensor."""
        return {name: node for node in self.nodes for name in node.outputs if name}

    def info(self, name: str) -> TensorInfo:
        return (self.header.weights if name in self._weight_outputs else self.header.tensors)[name]

    @cached_property
    def model(self) -> Model:
        """The recorded model. A golden trace has only the digest of one."""
        from tracediff.models.model import Model

        if self.header.outputs_only:
            raise TracediffError(
                f"{self.path} holds outputs only, and no model. Name the model with -m."
            )
        return Model(self.model_bytes, self.name, lambda location: self.weight_files[location])

    @property
    def model_bytes(self) -> memoryview:
        """The recorded .onnx file."""
        try:
            return self._stored(self._file.id, "model")
        except _DAMAGE as error:
            raise self._damaged(error) from error

    @cached_property
    def weight_files(self) -> dict[str, Path]:
        """The model's external weight files, checked to be unchanged since the recording."""
        found = {}
        for location, recorded in self.header.weight_files.items():
            relative = relative_location(location)
            places = [Path(recorded.path), self.path.parent / relative]
            if self.header.model_path:
                places.append((self.path.parent / self.header.model_path).parent / relative)
            place = next(filter(recorded.is_at, places), None)
            if place is None:
                raise TracediffError(
                    f"the weights in {recorded.path} have changed or moved since {self.path} was "
                    "recorded. Record again, or put the original file beside the trace."
                )
            found[location] = place
        return found

    def close(self) -> None:
        """Release the file. Arrays that were read stay valid."""
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getitem__(self, name: str) -> Value:
        if name in self._weight_outputs:
            return self.model.weights[name]
        number = self._numbers[name]
        try:
            return self._value(self._tensor_bytes(number), self.info(name))
        except _DAMAGE as error:
            raise self._damaged(error) from error

    def __contains__(self, name: object) -> bool:
        return name in self._numbers or name in self._weight_outputs

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<Trace of {self.name}: {len(self)} tensors in {self.path}>"

    def _tensor_bytes(self, number: int) -> memoryview:
        """Asks for a batch at once: between two large tensors, HDF5 drops out of the cache."""
        if number not in self._located:
            self._located[number] = self._stored(self._tensors, str(number))
            with suppress(*_DAMAGE):
                for later in range(number + 1, min(number + _LOCATED_AT_ONCE, len(self._numbers))):
                    if later in self._located:
                        break
                    self._located[later] = self._stored(self._tensors, str(later))
        return self._located[number]

    def _value(self, data: memoryview, info: TensorInfo) -> Value:
        if info.dtype == "none":
            return None
        if info.dtype == "string":
            return np.array(json.loads(bytes(data)), object).reshape(info.shape)
        if info.is_tensor:
            return np.frombuffer(data, dtype_named(info.dtype)).reshape(info.shape)
        pool = h5py.h5g.open(self._file.id, _own(self._file.id, "items"))
        items = [
            self._value(self._stored(pool, str(number)), TensorInfo(dtype, shape))
            for dtype, shape, number in json.loads(bytes(data))
        ]
        if info.dtype == "sequence":
            return items
        return dict(zip(items[0].tolist(), items[1].tolist(), strict=True))

    def _stored(self, group: Any, key: str) -> memoryview:
        """A dataset's bytes. Mapping them also rules out datasets that point to other files."""
        dataset = h5py.h5d.open(group, _own(group, key))
        offset = dataset.get_offset()
        if offset is None:
            if 0 in dataset.shape:
                return memoryview(b"")
            raise ValueError(f"dataset {key} is not contiguous")
        return self._bytes[offset : offset + dataset.get_storage_size()]

    def _check_format(self, version: Any) -> None:
        if version is None:
            raise ValueError("it is an HDF5 file of another kind")
        if version != TRACE_FORMAT:
            raise TracediffError(
                f"{self.path} has trace format {version}, and this tracediff reads format "
                f"{TRACE_FORMAT}. Upgrade tracediff, or record again."
            )

    def _damaged(self, error: Exception) -> TracediffError:
        return TracediffError(
            f"{self.path} is damaged or is no trace ({first_line(error)}). "
            "Make it again with `tracediff record`."
        )


def is_trace(path: Path) -> bool:
    """Whether a file is a trace, as opposed to any other HDF5 file."""
    try:
        with h5py.File(path, "r") as file:
            return FORMAT_ATTRIBUTE in file.attrs
    except OSError:
        return False


def _own(group: Any, key: str) -> bytes:
    """The key, unless it is a link, which could lead to another file."""
    if group.links.get_info(key.encode()).type != h5py.h5l.TYPE_HARD:
        raise ValueError(f"{key} is a link")
    return key.encode()

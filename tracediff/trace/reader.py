"""Reading a trace file."""

from __future__ import annotations

import copy
import json
import os
import threading
from binascii import a2b_base64
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from tracediff.core.dtypes import Array, Value, dtype_named
from tracediff.core.errors import TracediffError, first_line
from tracediff.core.files import map_file
from tracediff.core.graph import Node, TensorInfo
from tracediff.models.storage.external import file_stamp, relative_location
from tracediff.trace.checksums import checksum
from tracediff.trace.storage import TraceFile, open_trace_file

if TYPE_CHECKING:
    from tracediff.models.model import Model

_DAMAGE = (OSError, KeyError, ValueError, TypeError, IndexError, AttributeError, RuntimeError)


class Trace(Mapping[str, Value]):
    """Every tensor that a model's nodes made in one run, by name, in execution order.

    Arrays are read-only views of the file. The model's inputs are in `inputs`; indexing
    finds them too, and a graph output that is a weight, but iteration gives the nodes'
    outputs alone. A file opens as its first run, and `run` gives the others.

    A sequence is a list, a map a dict, an empty optional None, and strings are object arrays.
    `record` and `open_trace` give a Trace; `close`, or the end of a `with`, releases its file.

    Args:
        path: The .h5 file.

    Raises:
        TracediffError: The file is absent, no trace or of a later format, or a part that is
            read is damaged.
        KeyError: No tensor has the name that is asked for.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        # What reports call it.
        self.label = str(path)
        if not os.path.isfile(path):
            raise TracediffError(f"there is no trace at {path}. Make one with `tracediff record`.")
        # The first run holds what all runs share. It is None there, to make no cycle.
        self._first_run: Trace | None = None
        self._is_closed = False
        self._replaced: Mapping[str, Value] = {}
        with self._reading():
            self.file: TraceFile = open_trace_file(self.path)
        self._turn_to(0)

    def _turn_to(self, run: int) -> None:
        self.run_number = run
        with self._reading():
            self.header = header = self.file.header(run)
        self._numbers = {name: number for number, name in enumerate(header.tensors)}
        given = {*header.inputs, *header.weights}
        self._names = [name for name in self._numbers if name not in given]
        self._weight_outputs = (header.weights.keys() & header.outputs) - self._numbers.keys()

    @property
    def run_count(self) -> int:
        return self.file.run_count

    def run(self, number: int) -> Trace:
        """One of the file's runs, counted from 0. All share the model, and close together."""
        if not 0 <= number < self.run_count:
            raise TracediffError(
                f"{self.path} has no run {number}. Its last is run {self.run_count - 1}."
            )
        view = self._owner._view()
        if number:
            vars(view).pop("producers", None)
            view._turn_to(number)
        return view

    @property
    def has_several_runs(self) -> bool:
        """Whether this stands for all of a file's runs, and not for one that `run` has given."""
        return self._first_run is None and self.run_count > 1

    def with_inputs(self, inputs: Mapping[str, Value]) -> Trace:
        """This run, with inputs of the same shapes that differ from its own by rounding."""
        view = self._view()
        view._replaced = inputs
        return view

    def _view(self) -> Trace:
        view = copy.copy(self)
        vars(view).pop("model", None)
        view._first_run = self._owner
        return view

    @property
    def _owner(self) -> Trace:
        return self if self._first_run is None else self._first_run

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
        """The values that the model ran on, by input name."""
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
        """A tensor's `dtype` and `shape`, without reading it. Raises KeyError as indexing does."""
        return (self.header.weights if name in self._weight_outputs else self.header.tensors)[name]

    def small_weight(self, name: str) -> Array | None:
        """A weight such as a bias, if the index has a copy: that spares parsing the model."""
        header = self._owner.header
        if (text := header.small_weights.get(name)) is None:
            return None
        info = header.weights[name]
        return np.frombuffer(a2b_base64(text), dtype_named(info.dtype)).reshape(info.shape)

    def unparsed_weight(self, name: str) -> Array | None:
        """A weight, if it can be had without parsing the model, and that has not been done."""
        header = self._owner.header
        if "model" in vars(self._owner):
            return None
        if name in header.small_weights or name not in header.weight_offsets:
            return self.small_weight(name)
        info = header.weights[name]
        data = self.model_bytes[header.weight_offsets[name] :]
        with self._reading():
            return np.ndarray(info.shape, dtype_named(info.dtype), data)

    @cached_property
    def model(self) -> Model:
        """The recorded model. A golden trace has only the digest of one."""
        from tracediff.models.model import Model

        if self._first_run is not None:
            return self._first_run.model
        if self.header.outputs_only:
            raise TracediffError(
                f"{self.path} holds outputs only, and no model. Name the model with -m."
            )
        model = Model(self.model_bytes, self.name, lambda location: self.weight_files[location])
        model.recorded_from, model.stamp = self.model_file, self.header.model_stamp
        return model

    @property
    def model_bytes(self) -> memoryview:
        """The recorded .onnx file."""
        with self._reading():
            return self.file.model()

    def check_model_soon(self) -> None:
        """Compare the model's checksum in another thread, ahead of its use. Damage shows then."""
        if "model" not in vars(self._owner) and self.file.model_checksum:
            threading.Thread(target=self._check_model, daemon=True).start()

    def _check_model(self) -> None:
        with suppress(*_DAMAGE):
            self.file.model()

    @property
    def model_file(self) -> Path | None:
        """The file that the model was recorded from, if there still is one at its place."""
        recorded = self.header.model_path
        path = os.path.normpath(self.path.parent / recorded) if recorded else ""
        return Path(path) if os.path.isfile(path) else None

    def holds_model(self, path: Path) -> bool:
        """Whether an .onnx file is the recorded one, byte for byte. Never, in a golden trace."""
        if file_stamp(path) == self.header.model_stamp:
            return True
        if self.header.outputs_only:
            return False
        return checksum(map_file(path)) == (self.file.model_checksum or checksum(self.model_bytes))

    def is_same_recording(self, other: Trace) -> bool:
        """Whether two traces are one run of one file, or of copies of it."""
        return (self.file.identity, self.run_number) == (other.file.identity, other.run_number)

    def check_if_touched(self) -> None:
        """Refuse damage even in parts that go unread, if the file was copied or written to."""
        with self._reading():
            self.file.check_if_touched()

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
        """Release the file. Arrays that were read stay valid, and keep it mapped."""
        self._owner._is_closed = True
        for run in (self, self._owner):
            vars(run).pop("model", None)
        self.file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getitem__(self, name: str) -> Value:
        if name in self._replaced:
            return self._replaced[name]
        if name in self._weight_outputs:
            return self.model.weights[name]
        number = self._numbers[name]
        try:  # As `_reading`, which costs as much as reading a small tensor.
            return self._value(self.file.tensor(self.run_number, number), self.header.tensors[name])
        except _DAMAGE as error:
            raise self._unreadable(error) from error

    def __contains__(self, name: object) -> bool:
        return name in self._numbers or name in self._weight_outputs

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<Trace of {self.name}: {len(self)} tensors in {self.path}>"

    def _value(self, data: memoryview, info: TensorInfo) -> Value:
        if info.dtype == "none":
            return None
        if info.dtype == "string":
            return np.array(json.loads(bytes(data)), object).reshape(info.shape)
        if info.is_tensor:
            return np.frombuffer(data, dtype_named(info.dtype)).reshape(info.shape)
        items = [
            self._value(self.file.item(number), TensorInfo(dtype, shape))
            for dtype, shape, number in json.loads(bytes(data))
        ]
        if info.dtype == "sequence":
            return items
        return dict(zip(items[0].tolist(), items[1].tolist(), strict=True))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            raise self._unreadable(error) from error

    def _unreadable(self, error: Exception) -> TracediffError:
        if self._owner._is_closed:  # Its map has been released, so every read fails.
            return TracediffError(f"{self.path} has been closed. Open it again.")
        return TracediffError(
            f"{self.path} is damaged or is no trace ({first_line(error)}). "
            "Make it again with `tracediff record`."
        )

"""A live backend's tensors as the Source of a comparison."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Collection, Mapping
from typing import Any

from tracediff.backends.backend import Backend
from tracediff.backends.outputs import Outputs
from tracediff.core.dtypes import Value
from tracediff.core.errors import TracediffError
from tracediff.core.graph import Node, TensorInfo
from tracediff.core.source import Resolution, Source
from tracediff.sources.dumps.entry import Entry
from tracediff.sources.dumps.formats.memory import NamedEntries
from tracediff.sources.dumps.open import open_dump
from tracediff.sources.dumps.provenance import Provenance
from tracediff.trace.reader import Trace

# A node, identified by its outputs, and the name of a tensor that it reads.
Edge = tuple[tuple[str, ...], str]


class LiveSource(Source):
    """The outputs of one run, or of all the pieces of a model.

    The backend read the trace's own values at the `fed` edges, where a model was cut into pieces,
    and for the `given` tensors, which are a subgraph's inputs. `earlier` is as in `open_dump`.
    """

    ran_on_given_inputs = True

    def __init__(
        self,
        backend: Backend,
        outputs: Outputs,
        trace: Trace,
        *,
        earlier: Source | None = None,
        fed: Collection[Edge] = (),
        given: Mapping[str, Value] | None = None,
    ) -> None:
        # None is an empty optional's value, but in a tensor's place it withholds the tensor.
        stored = NamedEntries(
            (name, value)
            for name, value in outputs.stored.items()
            if name in trace and (value is not None or not trace.info(name).is_tensor)
        )
        if outputs and not stored:
            raise TracediffError(
                f"{backend.name} returned none of the graph's outputs, such as "
                f"{trace.outputs[0]!r}. Its run function must return them by name."
            )
        provenance = backend.provenance
        flat = [name for name, value in stored.items() if _is_flattened(value, trace.info(name))]
        # One tensor that has lost its axes is a fault, unless the binding has no shapes at all.
        if flat and backend.relu_answer.is_flat:
            provenance = Provenance.STORED
        self._dump = Source({}, "")
        if stored:
            self._dump = open_dump(
                stored, trace, provenance=provenance, earlier=earlier, layout=backend.layout
            )
        tensors: list[Any] = [given or {}, self._dump]
        super().__init__(ChainMap(*tensors), backend.name)
        self.notes, self.problems = self._dump.notes, self._dump.problems
        self.unpaired = [name for name in outputs if name not in trace]
        self.is_cut = bool(fed)
        # A command's files are deleted once nothing holds its outputs.
        self._outputs, self._fed = outputs, fed

    def resolution(self, name: str) -> Resolution:
        return self._dump.resolution(name)

    def was_fed(self, node: Node, name: str) -> bool:
        return (node.outputs, name) in self._fed


def _is_flattened(value: Value | Entry, right: TensorInfo) -> bool:
    if len(right.shape) == 1 or not right.is_tensor:
        return False
    if isinstance(value, Entry):
        value = value.form(right) if value.has_header else None
    return getattr(value, "shape", None) == (math.prod(right.shape),)

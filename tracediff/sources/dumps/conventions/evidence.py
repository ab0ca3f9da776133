"""The tensors from which a dump's conventions are learnt, and weighing what they say."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator

import numpy as np

from tracediff.core.dtypes import Array, is_string
from tracediff.core.graph import TensorInfo
from tracediff.sources.dumps.entry import Entry, Form
from tracediff.sources.dumps.naming.pairing import EntryPairing
from tracediff.sources.dumps.provenance import Provenance
from tracediff.trace.reader import Trace

# A convention needs this many tensors before the one that does not keep it is blamed.
_FEWEST_AGAINST_ONE = 3
_FEWEST_OF_A_COMMAND = 2
_SAMPLE = 4096
# A prime, so that the sample does not keep to one row or channel.
_SCATTER = 2_654_435_761
_SHAPED_BY_LATER_INPUTS = ("Expand", "Gather", "Reshape", "Slice", "Squeeze", "Unsqueeze")


def holds(votes: Iterable[bool], fewest: int = 1) -> bool | None:
    """Whether a convention holds, given what each tensor shows, in order. None if none do.

    A faulty node hands its wrong form on to all that follow, so a majority is not enough:
    the convention must also win two of the first three.
    """
    ayes = noes = 0
    for vote in votes:
        ayes += vote
        noes += not vote
        if noes == 2 and ayes < 2:
            return False
    return ayes > noes and ayes >= fewest if ayes or noes else None


def only_exception(outputs: Collection[str], votes: Iterable[tuple[str, bool]]) -> str | None:
    """The one tensor that breaks a convention. If several do, the dump is only mixed.

    Graph outputs do not count: runtimes hand them out in ONNX's form.
    """
    exception, keepers, exempt = None, 0, set(outputs)
    for name, vote in votes:
        keepers += vote
        if not vote and name not in exempt:
            if exception:
                return None
            exception = name
    return exception if keepers >= _FEWEST_AGAINST_ONE else None


def sample(array: Array) -> Array:
    """A few elements, from the same places in any array of this size, as float64."""
    if array.size > _SAMPLE:
        array = array.flat[np.sort(np.arange(_SAMPLE, dtype=np.int64) * _SCATTER % array.size)]
    with np.errstate(invalid="ignore"):
        return (np.abs(array) if array.dtype.kind == "c" else array).astype(np.float64).reshape(-1)


def sample_distance(expected: Array, actual: Array) -> float:
    """From 0 for equal tensors to 1 for unrelated ones. No one element weighs much."""
    if expected.size != actual.size:
        return 1.0
    if is_string(expected.dtype) or is_string(actual.dtype):
        return float(expected.ravel().tolist() != actual.ravel().tolist())
    if not expected.size:
        return 0.0
    right, stored = sample(expected), sample(actual)
    with np.errstate(all="ignore"):
        typical = np.median(np.nan_to_num(np.abs(right), posinf=0.0))
        errors = np.abs(right - stored) / (np.abs(right) + np.abs(stored) + typical)
    errors[(right == stored) | (np.isnan(right) & np.isnan(stored))] = 0.0
    return float(np.nan_to_num(errors, nan=1.0).mean())


class ConventionSamples:
    """Tensors that have one entry to themselves, in execution order."""

    def __init__(
        self,
        trace: Trace,
        pairing: EntryPairing,
        notes: list[str],
        provenance: Provenance,
        known: Collection[str],
    ) -> None:
        self.trace = trace
        self.provenance = provenance
        # How many tensors must show a convention of shape.
        self.fewest_witnesses = _FEWEST_OF_A_COMMAND if provenance is Provenance.COMMAND else 1
        # The notes on an earlier dump of the same backend: each convention has its sentence.
        self.known = known
        # The entries that a tensor has to itself.
        self.single = {
            name: group.entries[0]
            for name, group in pairing.groups.items()
            if len(group.tensors) == len(group.entries) == 1
        }
        self._notes = notes
        self._forms: dict[str, Form | None] = {}

    def entries(
        self, wanted: Callable[[TensorInfo], bool], *, inputs: bool = False
    ) -> Iterator[tuple[str, TensorInfo, Entry]]:
        """Inputs often come from another writer than the rest, so they are asked for apart."""
        for name in self.trace.header.inputs if inputs else self.trace:
            entry, info = self.single.get(name), self.trace.info(name)
            if entry and info.is_tensor and wanted(info):
                yield name, info, entry

    def forms(self, wanted: Callable[[TensorInfo], bool]) -> Iterator[tuple[str, TensorInfo, Form]]:
        """Those with a readable header."""
        for name, info, entry in self.entries(wanted):
            if name not in self._forms:
                self._forms[name] = entry.form(info) if entry.has_header else None
            if form := self._forms[name]:
                yield name, info, form

    def op(self, name: str) -> str:
        node = self.trace.producers.get(name)
        return node.op if node else ""

    def operand_shapes(self, name: str) -> list[tuple[int, ...]]:
        """Those of the inputs of the tensor's node: a node that does nothing gives one of them."""
        node = self.trace.producers.get(name)
        inputs = node.inputs[: 1 if node.op in _SHAPED_BY_LATER_INPUTS else None] if node else ()
        return [self.trace.info(read).shape for read in inputs if read in self.trace]

    def note(self, sentence: str) -> None:
        if sentence not in self._notes:
            self._notes.append(sentence)

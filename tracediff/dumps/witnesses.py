"""The tensors from which a dump's conventions are learnt."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tracediff.dumps.entry import Entry, Form
from tracediff.dumps.pairing import Pairing
from tracediff.graph import TensorInfo
from tracediff.trace.reader import Trace


class Witnesses:
    """Tensors that have one entry to themselves, in execution order."""

    def __init__(self, trace: Trace, pairing: Pairing, notes: list[str]) -> None:
        self.trace = trace
        self._groups = pairing.groups
        self._notes = notes
        self._forms: dict[str, Form | None] = {}

    def entries(
        self, wanted: Callable[[TensorInfo], bool], *, inputs: bool = False
    ) -> Iterator[tuple[str, TensorInfo, Entry]]:
        """Inputs often come from another writer than the rest, so they are asked for apart."""
        for name in self.trace.header.inputs if inputs else self.trace:
            group, info = self._groups.get(name), self.trace.info(name)
            alone = group and len(group.tensors) == len(group.entries) == 1
            if group and alone and info.is_tensor and wanted(info):
                yield name, info, group.entries[0]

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

    def operand(self, name: str) -> TensorInfo | None:
        """The first input of the tensor's node: a node that does nothing gives its form."""
        node = self.trace.producers.get(name)
        return self.trace.header.tensors.get(node.inputs[0]) if node and node.inputs else None

    def note(self, sentence: str) -> None:
        if sentence not in self._notes:
            self._notes.append(sentence)

"""Pairing a dump's entries with tensors, by name alone."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import field
from itertools import count, takewhile
from typing import TYPE_CHECKING, NamedTuple

from tracediff.core.light_dataclass import light_dataclass
from tracediff.sources.dumps.entry import Entry, Items
from tracediff.sources.dumps.formats.proto import ProtoFile
from tracediff.sources.dumps.formats.text import TextFile
from tracediff.sources.dumps.naming.rules import find_rule
from tracediff.sources.dumps.naming.targets import Targets

if TYPE_CHECKING:
    from tracediff.sources.dumps.naming.names_file import NamesFile

_TEST_DATA = re.compile(r"(input|output)_(\d{1,9})")
_LIKE_TEST_DATA = re.compile(r"/*(in|out)put(.\d|\.|$)", re.IGNORECASE)


class Group(NamedTuple):
    """The tensors and the entries that share one name. More than one of either is a collision."""

    tensors: list[str]
    entries: list[Entry]


@light_dataclass
class EntryPairing:
    groups: dict[str, Group] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add(self, tensors: Sequence[str], entries: Sequence[Entry]) -> None:
        """Join the tensors and entries, and whatever the tensors were joined with before."""
        group = Group(list(tensors), list(entries))
        if not self.groups.keys().isdisjoint(tensors):
            earlier = [self.groups[tensor] for tensor in tensors if tensor in self.groups]
            group = Group(
                list(dict.fromkeys(name for one in (*earlier, group) for name in one.tensors)),
                list(dict.fromkeys(entry for one in (*earlier, group) for entry in one.entries)),
            )
        for tensor in group.tensors:
            self.groups[tensor] = group

    def used(self) -> set[Entry]:
        groups = {id(group): group for group in self.groups.values()}
        entries = {entry for group in groups.values() for entry in group.entries}
        return entries.union(*(entry.items for entry in entries if isinstance(entry, Items)))


@light_dataclass
class Pairer:
    """Pairs by the names file, then by names inside files, then by the dump's naming rule."""

    targets: Targets
    names: NamesFile | None = None
    # Whether `output_0` is the first output in any format, and not only in ONNX's test data.
    by_position: bool = False

    def pair(self, entries: list[Entry], *, lossy: bool) -> EntryPairing:
        pairing = EntryPairing()
        if self.names:
            entries = self._pair_by_names_file(self.names, entries, pairing)
        entries = _best_formats(entries)
        # An input that was taken for a log would be replaced by a generated one.
        if self.targets.made:
            entries = _without_logs(entries)
        settled = self._pair_protos(entries, pairing)
        if len(settled) < len(entries) and not self._are_only_numbered(entries):
            self._pair_by_rule(entries, settled, pairing, lossy)
        if self.by_position:
            used = settled | pairing.used()
            self._pair_by_position([entry for entry in entries if entry not in used], pairing)
        return pairing

    def _are_only_numbered(self, entries: list[Entry]) -> bool:
        """Whether all are `output_K` or `input_K`, and no naming rule, slow to seek, gives that."""
        if not self.by_position or not all(_TEST_DATA.fullmatch(one.name) for one in entries):
            return False
        targets = self.targets
        nodes = (node.name for node in targets.nodes)
        names = (*targets.inputs, *targets.weights, *targets.made, *nodes)
        has_bodies = any(node.scope for node in targets.nodes)
        return not has_bodies and not any(map(_LIKE_TEST_DATA.match, names))

    def _pair_by_names_file(
        self, names: NamesFile, entries: list[Entry], pairing: EntryPairing
    ) -> list[Entry]:
        pairs, unknown = names.pairs(entries)
        holders: dict[Entry, list[str]] = {}
        for tensor, entry in pairs:
            holders.setdefault(entry, []).append(tensor)
        for entry, tensors in holders.items():
            pairing.add(tensors, [entry])
        if pairs:
            pairing.notes.append(f"Paired {len(pairing.groups):,} tensors by {names.path}.")
        if unknown:
            pairing.notes.append(
                f"{len(unknown):,} of the rows of {names.path} name an unknown tensor or an absent "
                f"file, such as {unknown[0][0]} and {unknown[0][1]}."
            )
        taken = {entry.name for entry in holders}
        return [entry for entry in entries if entry.name not in taken]

    def _pair_protos(self, entries: list[Entry], pairing: EntryPairing) -> set[Entry]:
        """Pair by inner name or, in ONNX's test data, by position. Gives the entries dealt with."""
        protos = [entry for entry in entries if isinstance(entry, ProtoFile)]
        if not protos:
            return set()
        known = {*self.targets.inputs, *self.targets.weights, *self.targets.made}
        taken = set(pairing.groups)
        named = [entry for entry in protos if entry.inner_name in known]
        for entry in named:
            if entry.inner_name not in taken:
                pairing.add([entry.inner_name], [entry])
        # A file that calls itself something else is not the tensor that its file name suggests.
        settled: set[Entry] = {entry for entry in protos if named and entry.inner_name}
        if named:
            pairing.notes.append("Paired by the names inside the files.")
        numbered = [entry for entry in protos if _TEST_DATA.fullmatch(entry.name)]
        if all(entry.name in known for entry in numbered):
            return settled
        self._pair_by_position([one for one in numbered if one.inner_name not in known], pairing)
        return settled.union(numbered)

    def _pair_by_position(self, entries: Sequence[Entry], pairing: EntryPairing) -> None:
        taken = set(pairing.groups)
        for entry in entries:
            if match := _TEST_DATA.fullmatch(entry.name):
                names = self.targets.inputs if match[1] == "input" else self.targets.outputs
                index = int(match[2])
                if index < len(names) and names[index] not in taken:
                    pairing.add([names[index]], [entry])
        if len(pairing.groups) > len(taken):
            pairing.notes.append("Paired input_K and output_K by the order of the graph.")

    def _pair_by_rule(
        self, entries: list[Entry], settled: set[Entry], pairing: EntryPairing, lossy: bool
    ) -> None:
        # Paired files still reveal the naming rule, which a file cut off before its name needs.
        names = [entry.name for entry in entries]
        rule = find_rule(names, self.targets, lossy=lossy)
        stored: dict[str, list[Entry]] = {}
        for key, entry in zip(rule.keys_of_entries(names), entries, strict=True):
            if entry not in settled:
                stored.setdefault(key, []).append(entry)
        named = [pair for pair in self.targets.names(rule.subject) if pair[1] not in pairing.groups]
        holders: dict[str, list[str]] = {}
        keys = rule.keys_of_tensors([name for name, _ in named])
        for key, (name, tensor) in zip(keys, named, strict=True):
            if key not in stored and tensor in self.targets.sequences:
                first = rule.keys_of_tensors([f"{name}.0"])[0]
                if items := _items(first.removesuffix("0"), stored):
                    stored[key] = [Items(items)]
            if tensor not in holders.setdefault(key, [])[-1:]:
                holders[key].append(tensor)
        if lossy:
            self._join_by_case(holders, stored)
        before = len(pairing.groups)
        for key, tensors in holders.items():
            if key in stored:
                pairing.add(tensors, stored[key])
        if len(pairing.groups) > before and (lossy or rule.words != "tensor names"):
            pairing.notes.append(f"Paired by {rule.words}.")

    def _join_by_case(self, holders: dict[str, list[str]], stored: dict[str, list[Entry]]) -> None:
        """On Windows and macOS, `Relu` overwrites `relu`."""
        absent = [key for key in holders if key not in stored]
        folded = {key.casefold(): key for key in stored if key in holders} if absent else {}
        for key in absent:
            if twin := folded.get(key.casefold()):
                holders[twin] += [name for name in holders[key] if name in self.targets.made]


def _items(prefix: str, stored: dict[str, list[Entry]]) -> list[Entry]:
    keys = takewhile(stored.__contains__, (f"{prefix}{index}" for index in count()))
    return [stored[key][0] for key in keys]


def _best_formats(entries: list[Entry]) -> list[Entry]:
    """Without the second copy of a tensor in a poorer format."""
    if len({entry.rank for entry in entries}) < 2:
        return entries
    best: dict[str, int] = {}
    for entry in entries:
        best[entry.name] = min(entry.rank, best.get(entry.name, entry.rank))
    return [entry for entry in entries if entry.rank == best[entry.name]]


def _without_logs(entries: list[Entry]) -> list[Entry]:
    """Among binary files, text that has no numbers is a log, whatever its name."""
    texts = [entry for entry in entries if isinstance(entry, TextFile)]
    if 2 * len(texts) > len(entries):
        return entries
    logs = {entry for entry in texts if entry.is_prose()}
    return [entry for entry in entries if entry not in logs]

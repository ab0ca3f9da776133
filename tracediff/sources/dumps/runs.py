"""Finding where in a dump the tensors are: at its top, or in a folder such as `Result_0/`."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any

from tracediff.core.errors import TracediffError
from tracediff.sources.dumps.entry import Entry
from tracediff.sources.dumps.listing import Listing, NoTensors, open_archives
from tracediff.sources.dumps.naming.pairing import EntryPairing, Pairer

DEEPEST = 3
_MOST_FOLDERS_TRIED = 32
NUMBERED = re.compile(r"(.*?)(\d{1,9})")
_EXPECTED = re.compile(r"(^|/)(golden|expected|reference)/", re.I)


def pair_listings(
    listings: list[Listing], pairer: Pairer, needed: Mapping[str, Any], advice: str
) -> list[tuple[Listing, EntryPairing]]:
    """The listings in which at least one of the needed tensors pairs."""

    def suffices(pairing: EntryPairing) -> bool:
        return any(name in needed for name in pairing.groups)

    tried = [(listing, pair_run(listing, pairer, suffices)) for listing in listings]
    if paired := [(listing, pairing) for listing, pairing in tried if suffices(pairing)]:
        return paired
    listing = listings[0]
    if listing.archives:
        return pair_listings(open_archives(listing), pairer, needed, advice)
    problems = "".join(f" {sentence}" for sentence in (*listing.notes, *listing.problems[:3]))
    if not listing.entries:
        raise NoTensors(
            f"{listing.label} holds no tensors.{problems} Have the backend put them there."
        )
    by_file = f", even by {pairer.names.path}" if pairer.names else ""
    raise TracediffError(
        f"nothing in {listing.label} pairs with a tensor of the model{by_file}.{problems}\n"
        f"  it has:      {_few(entry.label for entry in listing.entries)}\n"
        f"  the model's: {_few(needed)}\n"
        f"Check that both come from one model. {advice}"
    )


def pair_run(
    listing: Listing, pairer: Pairer, suffices: Callable[[EntryPairing], bool]
) -> EntryPairing:
    """The pairing nearest to the top that suffices, or else that of the top."""
    top = pairer.pair(listing.entries, lossy=listing.is_folder)
    if suffices(top):
        return top
    level = {"": listing.entries}
    for _ in range(DEEPEST):
        level, skipped = _first_runs(by_folder(level))
        largest = sorted(level, key=lambda folder: -len(level[folder]))[:_MOST_FOLDERS_TRIED]
        tried = {folder: pairer.pair(level[folder], lossy=listing.is_folder) for folder in largest}
        found = sorted(folder for folder, pairing in tried.items() if suffices(pairing))
        backends = [folder for folder in found if not _EXPECTED.search(folder)]
        if found and not backends and pairer.targets.made:
            raise TracediffError(
                f"{listing.label} holds tensors only in {found[0]}, whose name says that they are "
                "no backend's. Have the backend write its own, or name that folder."
            )
        if len(found) > 1:
            raise TracediffError(
                f"{listing.label} holds more than one dump: {', '.join(found[:5])}. "
                f"Name one of them, as in {listing.label}/{(backends or found)[0].rstrip('/')}."
            )
        if found:
            others = skipped.get(found[0])
            rest = f", the first of {others + 1:,} runs" if others else ""
            tried[found[0]].notes.insert(0, f"Read {found[0]}{rest}.")
            return tried[found[0]]
    return top


def by_folder(level: dict[str, list[Entry]]) -> dict[str, list[Entry]]:
    """The next level down, with names relative to each folder."""
    folders: dict[str, list[Entry]] = {}
    for parent, entries in level.items():
        for entry in entries:
            folder, slash, name = entry.name.partition("/")
            if slash:
                inner = copy.copy(entry)
                inner.name = name
                folders.setdefault(f"{parent}{folder}/", []).append(inner)
    return folders


def _first_runs(folders: dict[str, list[Entry]]) -> tuple[dict[str, list[Entry]], dict[str, int]]:
    """Of folders that differ only in a number, the first, and how many follow it."""
    families: dict[str, list[tuple[int, str]]] = {}
    for folder in folders:
        match = NUMBERED.fullmatch(folder.removesuffix("/"))
        family, number = (match[1] + "\0", int(match[2])) if match else (folder, 0)
        families.setdefault(family, []).append((number, folder))
    skipped = {min(runs)[1]: len(runs) - 1 for runs in families.values()}
    return {folder: folders[folder] for folder in skipped}, skipped


def _few(names: Iterable[str]) -> str:
    first = list(islice(names, 6))
    return ", ".join(first[:5] + ["..."] * len(first[5:]))

"""Splitting a dump into its runs, for a trace that has several."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tracediff.core.errors import TracediffError
from tracediff.sources.dumps.ages import age_of, runs_left_over
from tracediff.sources.dumps.listing import Listing, list_dump, open_archives, split_extension
from tracediff.sources.dumps.open import list_backend_files, pairs_at_top
from tracediff.sources.dumps.runs import DEEPEST, NUMBERED, by_folder
from tracediff.trace.reader import Trace

# One run: a listing for each runner, of which only Polygraphy has several.
DumpedRun = list[Listing]

_SHARD = re.compile(r"\d-of-\d")


def split_runs(
    dump: Path | Mapping[str, Any] | Sequence[Mapping[str, Any]],
    trace: Trace,
    names: Path | None = None,
    fresh: Callable[[Path], bool] | None = None,
) -> dict[int, DumpedRun]:
    """The runs by their numbers in the dump. Empty if it is one run, with no number.

    A run is a folder, an archive or a part of one, whose name ends in a number or is that of one
    of the trace's sets of inputs.
    """
    if not isinstance(dump, Path | Mapping):
        return {number: list_dump(tensors) for number, tensors in enumerate(dump) if tensors}
    listings = list_backend_files(dump, fresh)
    if (other := listings[0].trace) is not None:
        numbers = range(other.run_count) if other.has_several_runs else ()
        return {number: list_dump(other.run(number)) for number in numbers}
    splitter = _Splitter(trace, lambda run: pairs_at_top(run, trace, names, fresh is not None))
    runs = splitter.split(listings)
    if runs and fresh is None:
        _report_left_over(runs, is_in_order=trace.header.generation is not None)
    return runs


class _Splitter:
    def __init__(self, trace: Trace, pairs: Callable[[Listing], bool]) -> None:
        self._set_names, self._pairs = trace.header.run_names, pairs

    def split(self, listings: list[Listing]) -> dict[int, DumpedRun]:
        runs: dict[int, DumpedRun] = {}
        for listing in listings:
            for number, run in self._runs_in(listing).items():
                runs.setdefault(number, []).append(run)
        top = listings[0]
        if runs or not top.archives or self._pairs(replace(top, archives={})):
            return runs
        files = {split_extension(label)[0]: label for label in top.archives}
        for family in self._families([stem for stem in files if not _SHARD.search(stem)]):
            runs = {n: list_dump(Path(top.archives[files[stem]])) for n, stem in family.items()}
            if any(self._pairs(run[0]) for run in runs.values()):
                return runs
        return self.split(open_archives(top))

    def _runs_in(self, listing: Listing) -> dict[int, Listing]:
        if self._pairs(replace(listing, archives={})):
            return {}
        level = {"": listing.entries}
        for _ in range(DEEPEST):
            level = by_folder(level)
            found = []
            for family in self._families([folder[:-1] for folder in level]):
                runs = {n: _part(listing, f"{name}/", level) for n, name in sorted(family.items())}
                if any(map(self._pairs, runs.values())):
                    # A backend that ends in the middle of a step may have written its inputs.
                    while not self._pairs(runs[max(runs)]):
                        del runs[max(runs)]
                    found.append(runs)
            if len(found) > 1:
                labels = [runs[min(runs)].label for runs in found]
                raise TracediffError(
                    f"{listing.label} holds more than one dump: {', '.join(labels[:5])}. "
                    "Name a folder that holds the runs of one."
                )
            if found:
                return found[0]
        return {}

    def _families(self, names: list[str]) -> list[dict[int, str]]:
        """Names that differ only in their last number, or in the set of inputs that they name."""
        families: dict[tuple[str, bool], dict[int, str]] = {}
        places = {name: number for number, name in enumerate(self._set_names)}
        for name in names:
            parent, _, own = name.rpartition("/")
            if own in places:
                key, number = (parent, True), places[own]
            elif match := NUMBERED.fullmatch(name):
                key, number = (match[1], False), int(match[2])
            else:
                continue
            if (other := families.setdefault(key, {}).setdefault(number, name)) != name:
                raise TracediffError(f"{other} and {name} are both run {number}. Delete one.")
        return list(families.values())


def _part(listing: Listing, folder: str, level: Mapping[str, list[Any]]) -> Listing:
    archives = {
        label.removeprefix(folder): path
        for label, path in listing.archives.items()
        if label.startswith(folder)
    }
    label = f"{listing.label}/{folder[:-1]}"
    part = replace(listing, label=label, entries=level[folder], archives=archives)
    if archives and all(entry.label in listing.archives for entry in part.entries):
        return open_archives(replace(part, entries=[]))[0]
    return part


def _report_left_over(runs: Mapping[int, DumpedRun], is_in_order: bool) -> None:
    paths = {number: {entry.path for entry in run[0].entries} for number, run in runs.items()}
    ages = {n: list(filter(None, map(age_of, filter(None, own)))) for n, own in paths.items()}
    for old, new in runs_left_over(ages, is_in_order).items():
        for listing in runs[old]:
            listing.problems = [
                *listing.problems,
                f"{listing.label} is older than {runs[new][0].label}, so it is left from an "
                "earlier run. Delete the dump and run the backend again.",
            ]

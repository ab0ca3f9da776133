"""Opening a backend's dump."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tracediff.core.errors import TracediffError
from tracediff.core.source import Source
from tracediff.sources.dumps.copies import take_copies
from tracediff.sources.dumps.dump import Dump
from tracediff.sources.dumps.listing import Listing, list_dump
from tracediff.sources.dumps.naming.pairing import Group, Pairer
from tracediff.sources.dumps.naming.targets import Targets
from tracediff.sources.dumps.provenance import Provenance
from tracediff.sources.dumps.reference_files import (
    RKNN_BACKENDS,
    RKNN_NAMES_FILE,
    check_is_other_recording,
    leave_out_expected,
)
from tracediff.sources.dumps.runs import pair_listings
from tracediff.trace.reader import Trace

# The distance from the trace at which correct float32 backends lie, and more.
_ROUNDING = 1e-5


def open_dump(
    actual: Path | Mapping[str, Any] | list[Listing],
    trace: Trace,
    *,
    provenance: Provenance = Provenance.STORED,
    earlier: Source | None = None,
    names: Path | None = None,
    layout: str | None = None,
    fresh: Callable[[Path], bool] | None = None,
) -> Dump:
    """A dump folder or file, a trace or a mapping, under the names and in the forms of `trace`.

    `layout` is "nchw" or "nhwc". Files for which `fresh` is false are not seen. `earlier` is a
    dump of the same backend that has been compared: the conventions that it showed hold here too.
    """
    layout = layout and layout.lower()
    if layout not in (None, "nchw", "nhwc"):
        raise TracediffError(f"the layout is nchw or nhwc, not {layout!r}.")
    if isinstance(actual, list):  # One of several runs, which may be opened again.
        listings = [replace(one, problems=list(one.problems)) for one in actual]
    else:
        listings = list_backend_files(actual, fresh)
    check_is_other_recording(listings[0], trace)
    if isinstance(actual, Path) and listings[0].is_folder:
        names = names or _rknn_names_file(actual)
    pairer = _pairer(trace, names, by_position=provenance is Provenance.COMMAND)
    advice = "Name each file after its tensor, or map the names with --names FILE."
    paired = pair_listings(listings, pairer, pairer.targets.results, advice)
    known = tuple(earlier.notes) if earlier is not None else ()
    dumps = {}
    for listing, pairing in paired:
        copies = take_copies(listing, pairing, pairer, trace)
        dumps[listing.runner] = Dump(listing, pairing, copies, trace, layout, provenance, known)
    if len(dumps) == 1:
        return dumps.popitem()[1]
    runners = sorted(dumps, key=lambda runner: -_suspicion(runner, dumps[runner]))
    for runner, dump in dumps.items():
        others = [other for other in runners if other != runner]
        dump.notes.append(
            f"This report is on the runner {runner}; a pass needs {', '.join(others)} to pass too. "
            f"Choose one as in {dump.label}/{others[0]}."
        )
    first, *rest = (dumps[runner] for runner in runners)
    first.other_runners = rest
    return first


def list_backend_files(
    dump: Path | Mapping[str, Any], fresh: Callable[[Path], bool] | None
) -> list[Listing]:
    listings = list_dump(dump, fresh)
    if isinstance(dump, Path) and listings[0].is_folder and fresh is None:
        leave_out_expected(listings[0], dump)
    return listings


def pairs_at_top(listing: Listing, trace: Trace, names: Path | None, by_position: bool) -> bool:
    """Whether a listing holds a node's output, other than in a folder of its own."""
    pairer = _pairer(trace, names, by_position)
    groups = pairer.pair(listing.entries, lossy=listing.is_folder).groups
    return not groups.keys().isdisjoint(pairer.targets.results)


def _pairer(trace: Trace, names: Path | None, by_position: bool) -> Pairer:
    header = trace.header
    targets = Targets(
        header.inputs,
        header.outputs,
        [name for name in header.weights if name not in header.inputs],
        trace.nodes,
        frozenset(name for name, info in header.tensors.items() if info.dtype == "sequence"),
    )
    return _pairer_of(targets, names, by_position)


def _pairer_of(targets: Targets, names: Path | None, by_position: bool) -> Pairer:
    if not names:
        return Pairer(targets, None, by_position)
    from tracediff.sources.dumps.naming.names_file import NamesFile

    return Pairer(targets, NamesFile(Path(names), targets), by_position)


def _rknn_names_file(dump: Path) -> Path | None:
    folder = dump.parent if dump.name in RKNN_BACKENDS else dump
    files = (place / RKNN_NAMES_FILE for place in (dump, folder))
    return next((file for file in files if file.is_file() and not file.is_symlink()), None)


def pair_command_dump(
    dump: Path, targets: Targets, names: Path | None, fresh: Callable[[Path], bool]
) -> dict[str, Group]:
    """The entries of each tensor in what a command wrote. Empty if nothing pairs."""
    pairer = _pairer_of(targets, names, by_position=True)
    try:
        return pair_listings(list_dump(dump, fresh), pairer, targets.results, "")[0][1].groups
    except TracediffError:
        return {}


def _suspicion(runner: str, dump: Dump) -> float:
    """Of several runners, the one most likely to be wrong is judged first.

    onnxruntime is usually there as the reference, so it must be clearly the worst.
    """
    distance = dump.distance_from_trace() + _ROUNDING
    return distance / 10 if runner.startswith("onnxrt") else distance

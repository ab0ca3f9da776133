"""Opening a backend's dump, and reading inputs from one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from tracediff.core.dtypes import Value
from tracediff.core.errors import TracediffError
from tracediff.core.graph import TensorInfo
from tracediff.core.source import Source, Unjudgeable
from tracediff.sources.dumps.copies import take_copies
from tracediff.sources.dumps.dump import Dump
from tracediff.sources.dumps.inputs import read_input
from tracediff.sources.dumps.listing import Listing, NoTensors, list_dump, open_archives
from tracediff.sources.dumps.naming.names_file import NamesFile
from tracediff.sources.dumps.naming.pairing import EntryPairing, Group, Pairer
from tracediff.sources.dumps.naming.targets import Targets
from tracediff.sources.dumps.provenance import Provenance
from tracediff.sources.dumps.reference_files import (
    RKNN_BACKENDS,
    RKNN_NAMES_FILE,
    check_is_other_recording,
    leave_out_expected,
)
from tracediff.sources.dumps.runs import pair_run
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
    paired = _pair(listings, pairer, pairer.targets.made | dict.fromkeys(trace.outputs), advice)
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
    return any(name in pairer.targets.made or name in trace.outputs for name in groups)


def _pairer(trace: Trace, names: Path | None, by_position: bool) -> Pairer:
    header = trace.header
    targets = Targets(
        header.inputs,
        header.outputs,
        [name for name in header.weights if name not in header.inputs],
        trace.nodes,
        frozenset(name for name, info in header.tensors.items() if info.dtype == "sequence"),
    )
    return Pairer(targets, NamesFile(Path(names), targets) if names else None, by_position)


def _rknn_names_file(dump: Path) -> Path | None:
    folder = dump.parent if dump.name in RKNN_BACKENDS else dump
    files = (place / RKNN_NAMES_FILE for place in (dump, folder))
    return next((file for file in files if file.is_file() and not file.is_symlink()), None)


def pair_command_dump(
    dump: Path, targets: Targets, names: Path | None, fresh: Callable[[Path], bool]
) -> dict[str, Group]:
    """The entries of each tensor in what a command wrote. Empty if nothing pairs."""
    pairer = Pairer(targets, NamesFile(names, targets) if names else None, by_position=True)
    needed = targets.made | dict.fromkeys(targets.outputs)
    try:
        return _pair(list_dump(dump, fresh), pairer, needed, "")[0][1].groups
    except TracediffError:
        return {}


def _suspicion(runner: str, dump: Dump) -> float:
    """Of several runners, the one most likely to be wrong is judged first.

    onnxruntime is usually there as the reference, so it must be clearly the worst.
    """
    distance = dump.distance_from_trace() + _ROUNDING
    return distance / 10 if runner.startswith("onnxrt") else distance


def read_inputs(
    path: Path, wanted: Mapping[str, TensorInfo], *, optional: Collection[str] = ()
) -> dict[str, Value]:
    """Those of the wanted inputs that a dump has, as stored. Sizes of -1 are unknown.

    `optional` are those among them for which the model has a value of its own.
    """
    try:
        return _read_inputs(path, wanted, optional)
    except NoTensors as error:
        raise TracediffError(
            f"there are no inputs at {path}. Name a file or a folder that holds them."
        ) from error
    except Unjudgeable as error:
        raise TracediffError(f"{error}. Check the inputs in {path}.") from error


def _read_inputs(
    path: Path, wanted: Mapping[str, TensorInfo], optional: Collection[str]
) -> dict[str, Value]:
    listings = list_dump(path)
    entries = listings[0].entries
    needed = [name for name in wanted if name not in optional]
    is_single = path.is_file() and len(entries) == len(needed) == 1
    if is_single and entries[0].name not in optional:
        groups = {needed[0]: Group(needed, entries)}
    else:
        sequences = frozenset(name for name, info in wanted.items() if info.dtype == "sequence")
        pairer = Pairer(Targets(list(wanted), sequences=sequences))
        groups = _pair(listings, pairer, wanted, "Name each after its input.")[0][1].groups
    return {name: read_input(groups[name], wanted[name]) for name in wanted if name in groups}


def _pair(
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
        return _pair(open_archives(listing), pairer, needed, advice)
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


def _few(names: Iterable[str]) -> str:
    first = list(islice(names, 6))
    return ", ".join(first[:5] + ["..."] * len(first[5:]))

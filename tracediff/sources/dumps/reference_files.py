"""Files that hold what a backend should give, and so must never count as what it gave."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from tracediff.core.errors import TracediffError
from tracediff.models.places.folder import MANIFEST, is_model_folder, read_model_folder
from tracediff.sources.dumps.formats.proto import ProtoFile
from tracediff.sources.dumps.listing import Listing
from tracediff.trace.reader import Trace

# RKNN's snapshot has its names file and `golden/` beside these.
RKNN_NAMES_FILE = "map_name_to_file.txt"
RKNN_BACKENDS = ("simulator", "runtime")


def leave_out_expected(listing: Listing, dump: Path) -> None:
    """Drop the tensors of model folders, such as those that `export` writes."""
    dump = Path(os.path.abspath(dump))
    _refuse_rknn_golden(dump, listing.label)
    protos = {Path(os.path.abspath(e.path)): e for e in listing.entries if isinstance(e, ProtoFile)}
    expected = set()
    for folder in {parent for path in protos for parent in path.parents[:2]}:
        # A data set that is named itself may be a backend's, unless a manifest lists it.
        is_inside = folder.is_relative_to(dump)
        if not (is_inside or os.path.isfile(folder / MANIFEST)) or not is_model_folder(folder):
            continue
        with suppress(TracediffError):
            layout = read_model_folder(folder, None)
            listed = (*layout.inputs.values(), *layout.outputs.values())
            expected |= {Path(os.path.abspath(path)) for path in listed}
        if is_inside:
            expected |= set(folder.glob("test_data_set_*/*.pb"))
    if dropped := {entry for path, entry in protos.items() if path in expected}:
        listing.entries = [entry for entry in listing.entries if entry not in dropped]
        listing.notes.append(
            f"Left out a model folder's own tensors, such as {max(e.label for e in dropped)}: "
            "they are what is expected, and no backend's."
        )


def check_is_other_recording(listing: Listing, trace: Trace) -> None:
    other = listing.trace
    if other is None:
        return
    if other.is_same_recording(trace):
        listing.problems.append(
            "EXPECTED and ACTUAL are the same file or copies of one, so no backend was checked. "
            "Give the backend's tensors as ACTUAL."
        )
    elif other.header.producer == "reference":
        listing.notes.append(
            "ACTUAL was recorded by the reference too, so it shows nothing of a backend."
        )


def _refuse_rknn_golden(dump: Path, label: str) -> None:
    golden = next((path for path in (dump, dump.parent) if path.name == "golden"), None)
    marks = (RKNN_NAMES_FILE, *RKNN_BACKENDS)
    if golden and any(os.path.exists(golden.parent / mark) for mark in marks):
        raise TracediffError(
            f"{label} holds RKNN's reference values, and no backend's. "
            "Name simulator/ or runtime/ beside golden/."
        )

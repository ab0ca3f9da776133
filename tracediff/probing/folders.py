"""Writing cases to disk."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path

from tracediff.core.errors import TracediffError
from tracediff.core.files import write_error
from tracediff.models.model import Model
from tracediff.models.places.export import write_model_folder
from tracediff.models.places.folder import MODEL_FILE
from tracediff.probing.validity import SolvedCase

_LONGEST_STEM = 80


class CaseFolders:
    """Model folders in ONNX's test layout, such as `Gather_1` and `MatMul_Add_1`."""

    def __init__(self, place: Path, force: bool) -> None:
        self._place, self._force = place, force
        self._numbers: Counter[str] = Counter()
        if place.exists() and not place.is_dir():
            raise TracediffError(f"{place} is a file. Give -o a folder.")
        # Check now: an error at the end would lose the whole run.
        try:
            place.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise write_error(place, error) from error
        earlier = next(place.glob(f"*_[0-9]*/{MODEL_FILE}"), None)
        if earlier and not force:
            raise TracediffError(
                f"{place} holds earlier cases, such as {earlier.parent.name}. "
                "Choose another folder, or use --force."
            )

    @property
    def count(self) -> int:
        return self._numbers.total()

    def write(self, solved: SolvedCase) -> Path:
        case = solved.case
        ops = "_".join(node.op_type for node in case.nodes)
        stem = re.sub(r"\W", "_", ops, flags=re.ASCII)[:_LONGEST_STEM]
        self._numbers[stem.lower()] += 1
        folder = self._place / f"{stem}_{self._numbers[stem.lower()]}"
        proto = solved.proto()
        proto.doc_string = ", ".join([f"From {case.origin}", *case.changes])
        write_model_folder(folder, Model.from_proto(proto), case.feeds, solved.trace, self._force)
        return folder

"""The file that says which entry holds which tensor: JSON, or two columns."""

from __future__ import annotations

import csv
import json
import unicodedata
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

from tracediff.core.errors import TracediffError
from tracediff.sources.dumps.entry import Entry, reason_of
from tracediff.sources.dumps.listing import FILE_FORMATS, split_extension
from tracediff.sources.dumps.naming.targets import Subject, Targets

Rows = list[tuple[str, str]]

# Beside the two names, a table may have an index or a shape.
_MOST_COLUMNS = 4
_FORMS = 'Write {"tensor": "file", ...} as JSON, or a tensor and its file on each line.'


class NamesFile:
    """Which column is which, and what separates them, is told by which reading pairs most."""

    def __init__(self, path: Path, targets: Targets) -> None:
        self.path = path
        subjects = (Subject(True, ":", first_is_numbered=False), Subject())
        named = (pair for subject in subjects for pair in targets.names(subject))
        self._tensors = {_tidy(name): tensor for name, tensor in named}
        readings = _readings(path)
        self._readings = readings + [[(b, a) for a, b in rows] for rows in readings]
        if not any(readings):
            raise TracediffError(f"{path} has no pair of names. {_FORMS}")

    def pairs(self, entries: Sequence[Entry]) -> tuple[list[tuple[str, Entry]], Rows]:
        """Tensors with their entries, and the rows of which only one name is known."""
        by_name: dict[str, Entry] = {}
        for entry in sorted(entries, key=lambda entry: entry.rank):
            by_name.setdefault(_tidy(entry.name), entry)
            by_name.setdefault(f"{_tidy(entry.name)}.{split_extension(entry.label)[1]}", entry)

        def resolve(rows: Rows) -> tuple[list[tuple[str, Entry]], Rows]:
            pairs, unknown = [], []
            for name, file in rows:
                tensor, entry = self._tensors.get(_tidy(name)), _find(_tidy(file), by_name)
                if tensor and entry:
                    pairs.append((tensor, entry))
                elif tensor or entry:
                    unknown.append((name, file))
            return list(dict.fromkeys(pairs)), unknown

        return max(map(resolve, self._readings), key=lambda found: (len(found[0]), len(found[1])))


def _find(file: str, by_name: dict[str, Entry]) -> Entry | None:
    """The entry that a path ends in. Only what the dump lists can be found."""
    parts = [file] if file in by_name else file.replace("\\", "/").split("/")
    for start in range(max(len(parts) - 64, 0), len(parts)):
        path = "/".join(parts[start:])
        stem, extension = split_extension(path)
        if entry := by_name.get(path) or (extension in FILE_FORMATS and by_name.get(stem)):
            return entry
    return None


def _readings(path: Path) -> list[Rows]:
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise TracediffError(f"cannot read the names file {path}: {reason_of(error)}.") from error
    except UnicodeDecodeError as error:
        raise TracediffError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if path.suffix.lower() == ".json" or text.lstrip().startswith("{"):
        return [_json_rows(text, path)]
    lines = [line.strip() for line in text.split("\n") if not line.lstrip().startswith("#")]
    try:
        tables = [
            list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
            for delimiter in "\t,; "
        ]
    except csv.Error as error:
        raise TracediffError(f"cannot read the names file {path}: {error}. {_FORMS}") from error
    tables.append([line.split() for line in lines])
    filled = [[[cell for cell in row if cell.strip()] for row in table] for table in tables]
    return [
        [(row[left], row[right]) for row in table if len(row) > right]
        for table in filled
        for left, right in combinations(range(_MOST_COLUMNS), 2)
    ]


def _json_rows(text: str, path: Path) -> Rows:
    try:
        # As pairs, a tensor that is named twice is seen twice.
        rows = json.loads(text, object_pairs_hook=list)
    except (ValueError, RecursionError) as error:
        raise TracediffError(
            f"{path} is not valid JSON ({error}). In JSON, a backslash is written `\\\\`."
        ) from error
    for row in rows if isinstance(rows, list) else [rows]:
        if not isinstance(row, list | tuple) or [type(cell) for cell in row] != [str, str]:
            raise TracediffError(f"{path} holds {row!r:.80}, which is no pair of names. {_FORMS}")
    return [(name, file) for name, file in rows]


def _tidy(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())

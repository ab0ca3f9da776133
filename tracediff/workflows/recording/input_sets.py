"""Reading --inputs: one set of inputs, or a folder with a file or a folder for each set."""

from __future__ import annotations

import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from tracediff.core.dtypes import Value
from tracediff.core.errors import TracediffError
from tracediff.models.feeds.carried import token_input
from tracediff.models.feeds.make import input_infos
from tracediff.models.feeds.request import InputRequest
from tracediff.models.model import Model
from tracediff.sources.dumps.inputs import numbered_parts, read_inputs
from tracediff.sources.dumps.listing import FILE_FORMATS, split_extension

_ARCHIVES = ("npz", "safetensors", "h5", "hdf5")
# Beside sets in other formats, these are notes and settings.
_TEXTS = ("txt", "csv", "tsv", "json")
_LITTER = ("__MACOSX", "__pycache__")


class InputReader:
    def __init__(self, model: Model, request: InputRequest) -> None:
        self._infos = input_infos(model, request)
        self._needed = [value.name for value in model.inputs]
        self._tokens = token_input(model)

    def sets(self, path: Path) -> dict[str, dict[str, Value]]:
        """By their names, in the order of those. A single set has the name ""."""
        members = self._members(path) if path.is_dir() else []
        if len(members) < 2:
            members = [path / part for part in numbered_parts(path)] if path.is_file() else []
        if len(members) < 2:
            return {"": self._read(path)}
        sets, errors = {}, []
        for member in members:
            try:
                sets[member] = self._read(member)
            except TracediffError as error:
                errors.append(error)
        # Archives that each hold other inputs are one set together.
        givers = Counter(name for given in sets.values() for name in given)
        if max(givers.values(), default=0) < 2:
            with suppress(TracediffError):
                whole = self._read(path)
                if not any(member.is_dir() for member in sets) or not _are_numbered(members):
                    return {"": whole}
            if not sets:
                return {"": self._read(path)}
        if errors:
            raise errors[0]
        stems = [member.stem if member.is_file() else member.name for member in members]
        names = stems if len(set(stems)) == len(stems) else [member.name for member in members]
        return dict(zip(names, sets.values(), strict=True))

    def _members(self, folder: Path) -> list[Path]:
        """The entries that may each be a set. There are none if a file is named after an input."""
        try:
            paths = [p for p in folder.iterdir() if p.name[0] != "." and p.name not in _LITTER]
        except OSError as error:
            raise TracediffError(f"cannot read {folder}: {error.strerror}.") from error
        kinds = {path: "/" if path.is_dir() else split_extension(path.name)[1] for path in paths}
        files = [path for path in paths if kinds[path] in FILE_FORMATS]
        if any(unquote(path.stem) in self._infos for path in files) and not _are_numbered(files):
            return []
        members = [path for path in paths if kinds[path] in ("/", *_ARCHIVES)]
        if self._are_sets(files):
            members += [path for path in files if kinds[path] not in _TEXTS]
            members = members or files
        if not members and not files:
            members = [path for path in paths if kinds[path] == "json"]
        return sorted(members, key=lambda path: _natural_order(path.name))

    def _are_sets(self, files: list[Path]) -> bool:
        """Whether each holds the one input that a set needs, and not its own part of one set."""
        if len(files) < 2 or (len(self._needed) > 1 and not self._tokens):
            return False
        if len(self._needed) == 1 and _are_numbered(files):
            return self._infos[self._needed[0]].is_tensor
        try:
            self._read(files[0].parent)
        except TracediffError:
            return True
        return False

    def _read(self, path: Path) -> dict[str, Value]:
        # A lone tensor with no name is a decoder's prompt.
        is_prompt = self._tokens and path.is_file()
        needed = [self._tokens] if is_prompt else self._needed
        return read_inputs(path, self._infos, optional=self._infos.keys() - needed)


def _are_numbered(paths: list[Path]) -> bool:
    return len(paths) > 1 and len({re.sub(r"\d+", "0", path.name) for path in paths}) == 1


def _natural_order(name: str) -> list[str | int]:
    """So that `set_2` comes before `set_10`."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", name))]

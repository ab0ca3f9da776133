"""What a run of a backend gave."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tracediff.core.dtypes import Value
from tracediff.core.graph import TensorInfo
from tracediff.sources.dumps.entry import Entry
from tracediff.sources.dumps.formats.memory import NamedEntries

_UNKNOWN = TensorInfo("float32", (-1,))


class Outputs(Mapping[str, Value]):
    """Tensors by the model's names for them, as the backend holds them.

    A command's files are read when they are asked for, and last as long as this object. One
    without a header reads as flat bytes or numbers here; `LiveSource` gives it its form.
    """

    def __init__(self, stored: Mapping[str, Value | Entry], folders: Iterable[Any] = ()) -> None:
        self.stored = NamedEntries(stored)
        self._folders = list(folders)

    def add(self, other: Outputs, names: Iterable[str]) -> None:
        """Take over those of `names` that `other` has."""
        self.stored.update((name, other.stored[name]) for name in names if name in other)
        self._folders += other._folders

    def __getitem__(self, name: str) -> Value:
        value = self.stored[name]
        return value.read(_UNKNOWN) if isinstance(value, Entry) else value

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)

"""What the user asks of generated inputs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import field
from typing import TypeVar

from tracediff.core.errors import TracediffError
from tracediff.core.light_dataclass import light_dataclass

FILL_WORDS = ("ones", "zeros", "rand")
T = TypeVar("T")


@light_dataclass
class InputRequest:
    """The user's choices. It is true if there is any, and then a folder's inputs are not used."""

    seed: int | None = None
    # By input.
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    # By symbolic dimension.
    dims: Mapping[str, int] = field(default_factory=dict)
    # By input: one of FILL_WORDS, or numbers with commas between.
    fills: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.seed is not None and self.seed < 0:
            raise TracediffError(f"--seed {self.seed} is negative. Give a number from 0 up.")
        for name, sizes in (*self.shapes.items(), *((n, [s]) for n, s in self.dims.items())):
            if min(sizes, default=0) < 0:
                raise TracediffError(f"a size of {name!r} is negative. Give sizes from 0 up.")

    def __bool__(self) -> bool:
        return self.seed is not None or bool(self.shapes or self.dims or self.fills)

    @classmethod
    def parse(
        cls,
        seed: int | None,
        shapes: Iterable[str] | None,
        dims: Iterable[str] | None,
        fills: Iterable[str] | None,
    ) -> InputRequest:
        """From the values of --seed, --shape, --dim and --fill."""
        return cls(
            seed,
            _pairs("--shape", shapes, _shape, "NAME=1x128"),
            _pairs("--dim", dims, int, "NAME=16"),
            _pairs("--fill", fills, _fill, f"NAME={'|'.join(FILL_WORDS)}, or NAME=0.5,1,2"),
        )


def parse_carry(texts: Iterable[str] | None) -> dict[str, str]:
    return _pairs("--carry", texts, str, "OUTPUT=INPUT")


def some_names(names: Sequence[str], most: int = 3) -> str:
    """Such as "a, b, c and 9 more", for a message about inputs."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def _pairs(
    flag: str, texts: Iterable[str] | None, read: Callable[[str], T], form: str
) -> dict[str, T]:
    pairs: dict[str, T] = {}
    for text in texts or ():
        name, _, setting = text.rpartition("=")
        try:
            if not name:
                raise ValueError(text)
            value = read(setting.strip())
        except ValueError as error:
            raise TracediffError(f"cannot read {flag} {text!r}. Write {flag} {form}.") from error
        if pairs.setdefault(name, value) != value:
            raise TracediffError(f"{flag} sets {name!r} twice, differently. Keep one.")
    return pairs


def _shape(text: str) -> tuple[int, ...]:
    sizes = text.strip("[](), ")
    return tuple(map(int, re.split("[xX×,]", sizes))) if sizes else ()


def _fill(text: str) -> str:
    if text not in FILL_WORDS:
        for number in text.split(","):
            float(number)
    return text

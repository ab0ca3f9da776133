"""Names and numbers as every report writes them."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

_MOST_RANGES = 6
# Controls, which start escape codes; marks that reorder or break a line, or hide in it; lone
# surrogates, which cannot be encoded; and the two characters that XML also forbids.
_UNPRINTABLE = (
    "[\x00-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ufeff"
    "\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """One line that shows as it is written: an escape character becomes `\\x1b`, and so on."""
    if text.isprintable():
        return text
    return re.sub(_UNPRINTABLE, lambda found: ascii(found[0])[1:-1], text)


def printable_lines(text: str) -> str:
    """As `printable`, for a message that may have several lines."""
    lines = text.replace("\r\n", "\n").rstrip("\n").split("\n")
    return "\n".join(printable(line.expandtabs(4)) for line in lines)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def number(value: float | int | str, digits: int = 5) -> str:
    """An element or a statistic. Integers are exact, and strings are quoted."""
    if isinstance(value, str):
        return printable(repr(value))
    if not isinstance(value, float):
        return str(value)
    if math.isfinite(value):
        return f"{value:.{digits}g}"
    return "NaN" if math.isnan(value) else "Inf" if value > 0 else "-Inf"


def told_apart(expected: float | int | str, actual: float | int | str) -> tuple[str, str]:
    """Two values, with as many digits as it takes to see how they differ."""
    digits = 5
    while digits < 17 and expected != actual:
        if number(expected, digits - 1) != number(actual, digits - 1):
            break
        digits += 1
    return number(expected, digits), number(actual, digits)


def ratio(value: float | None) -> str:
    """A relative error: a percentage where that reads well."""
    if value is None:
        return "-"
    if 0.001 <= value < 9.995:
        return f"{value * 100:.3g}%" if value >= 0.1 else f"{value * 100:.2g}%"
    return f"{value:.1e}" if value and math.isfinite(value) else number(float(value))


def attribute_words(attributes: Mapping[str, Any]) -> list[str]:
    """Such as `strides=[2,2]`, one for each attribute."""
    from tracediff.core.graph import named_type  # It loads numpy, which --help does not need.

    return [
        printable(f"{name}={_attribute(named_type(name, value))}")
        for name, value in attributes.items()
    ]


def step_ranges(numbers: Sequence[int]) -> str:
    """Such as "step 5" or "steps 0 to 3, 7". The numbers are in order."""
    runs = groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    words = [f"{span[0]} to {span[-1]}" if span[1:] else str(span[0]) for span in spans]
    return f"step{'s' * (len(numbers) > 1)} {' '.join(some_of(words, _MOST_RANGES))}"


def some_of(words: Sequence[str], most: int | None) -> list[str]:
    """The words with commas between them; a count stands for those past `most`."""
    shown = list(words if most is None or len(words) <= most + 1 else words[:most])
    rest = [f"and {len(words) - len(shown):,} more"] if len(shown) < len(words) else []
    return [word + "," for word in shown[:-1]] + shown[-1:] + rest


def _attribute(value: Any) -> str:
    if isinstance(value, list):
        return "[" + ",".join(map(_attribute, value)) + "]"
    return str(value)

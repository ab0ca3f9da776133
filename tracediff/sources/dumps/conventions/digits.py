"""How finely a text dump gives its numbers."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from tracediff.core.source import Resolution

_NUMBER = re.compile(r"[-+]?(\d*)(?:\.(\d*))?(?:e([-+]?\d{1,3}))?", re.A)
# printf's and iostream's default, taken where every value happens to be short.
_USUAL_DIGITS = 6
_FEWEST_DIGITS_BELIEVED = 4
_FEWEST_LAST_DIGITS = 6


class Spelling(NamedTuple):
    significant: int
    # The place of the last digit: 2 for hundredths.
    place: int
    has_exponent: bool
    last_digit: str
    # Ends in a zero that a shortest form would drop.
    is_padded: bool


class Digits(NamedTuple):
    resolution: Resolution
    words: str


def spellings(words: Iterable[str]) -> list[Spelling]:
    found = []
    for word in words:
        if (match := _NUMBER.fullmatch(word)) and (match[1] or match[2]):
            whole, decimals, exponent = match[1], match[2] or "", match[3]
            digits = (whole + decimals).lstrip("0")
            place = len(decimals) - int(exponent or 0)
            is_padded = len(decimals) > 1 and decimals[-1] == "0"
            found.append(Spelling(len(digits), place, bool(exponent), digits[-1:], is_padded))
    return found


def digits_of(own: list[Spelling], others: list[Spelling]) -> Digits:
    """The format that wrote a file's numbers.

    Short numbers alone say little: 0.5 may be exact, and a fault may be what rounded them.
    So unless the file is padded to its width, the dump's other files count too.
    """
    is_padded = any(number.is_padded for number in own)
    numbers = [number for number in (own if is_padded else own + others) if number.significant]
    if not numbers:
        if is_padded and not any(number.has_exponent for number in own):
            return _decimals(max(number.place for number in own))
        return _significant(_USUAL_DIGITS)
    digits = max(number.significant for number in numbers)
    place = max(number.place for number in numbers)
    finest = sum(number.place == place for number in numbers)
    fullest = sum(number.significant == digits for number in numbers)
    varied = len({number.last_digit for number in numbers}) >= _FEWEST_LAST_DIGITS
    if place <= 0 or not (is_padded or varied or digits >= _FEWEST_DIGITS_BELIEVED):
        return _significant(max(digits, _USUAL_DIGITS))
    if finest < fullest or all(number.has_exponent for number in numbers):
        return _significant(digits)
    if finest > fullest or is_padded:
        return _decimals(place)
    # Values of one magnitude fit either format.
    relative, absolute = _significant(digits), _decimals(place)
    both = Resolution(relative.resolution.relative, absolute.resolution.absolute)
    return Digits(both, relative.words)


def are_whole(numbers: list[Spelling]) -> bool:
    """Whether `%.0f` may have written them."""
    return bool(numbers) and not any(number.place or number.has_exponent for number in numbers)


def _significant(digits: int) -> Digits:
    return Digits(Resolution(relative=5 * 10.0**-digits), f"{digits} significant digits")


def _decimals(place: int) -> Digits:
    return Digits(Resolution(absolute=0.5 * 10.0**-place), f"{place} decimals")


NO_DECIMALS = _decimals(0)

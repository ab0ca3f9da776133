"""Telling, from contents, which tensor a file holds when names do not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tracediff.sources.dumps.entry import Entry
from tracediff.sources.dumps.naming.pairing import Group

# A file is a tensor's if it is this near to it, and this many times as far from every other.
_NEAR = 1e-3
_MARGIN = 30
# Tensors nearer to each other than this differ by no more than two correct backends do.
_ROUNDING = 1e-6
# Every file is measured against every tensor.
_MOST_ENTRIES = 16
_MOST_NAMED = 3


class Attribution(NamedTuple):
    """What the contents of a group's entries show."""

    held: dict[str, Entry]
    # Why the other tensors cannot be judged.
    reason: str
    # If an entry matches no tensor, its distance from the nearest.
    unexplained: float = 0.0


def settle(group: Group, measure: Callable[[str, Entry], tuple[float, float]]) -> Attribution:
    """`measure` gives an entry's distance from a tensor, and how much of it storage explains."""
    collision = _describe(group)
    if len(group.entries) > _MOST_ENTRIES:
        return Attribution({}, collision)
    held: dict[str, Entry] = {}
    farthest: dict[str, float] = {}
    for entry in group.entries:
        ranked = sorted((*measure(name, entry), name) for name in group.tensors)
        nearest, coarseness, name = ranked[0]
        if nearest > max(_NEAR, coarseness):
            # It may be a wrong result for any of them, so all of them stay unchecked.
            finding = f"{entry.label} matches none of them"
            return Attribution({}, f"{collision}, and {finding}", nearest)
        if ranked[1:] and ranked[1][0] <= _MARGIN * max(nearest, _ROUNDING):
            continue
        if nearest >= farthest.get(name, 0.0):
            held[name], farthest[name] = entry, nearest
    finding = f"its values are those of {some(list(held))}" if held else "its values fit several"
    return Attribution(held, f"{collision}, and {finding}")


def _describe(group: Group) -> str:
    files = some([entry.label for entry in group.entries])
    if len(group.tensors) == 1:
        return f"names collide: {files} all pair with {group.tensors[0]}"
    count = len(group.tensors)
    tensors = some(group.tensors) if count <= _MOST_NAMED else f"{count:,} tensors"
    return f"names collide: {tensors} all land in {files}"


def some(names: Sequence[str]) -> str:
    if len(names) > _MOST_NAMED:
        return f"{names[0]}, {names[1]} and {len(names) - 2:,} more"
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))

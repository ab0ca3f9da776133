"""Telling a wrong node from a tensor that only looks like the original's.

One exporter scales an attention's query by s, and another scales both query and key by the root of
s. The two Mul nodes are twins with different values, but the product after them is the same again.
Neither is wrong, so the tensors in between are unpaired.
"""

from __future__ import annotations

from collections.abc import Container

from tracediff.core.dtypes import Value
from tracediff.sources.converted.closeness import dissimilarity
from tracediff.sources.converted.pairs import FLOAT32_DISTANCE, QUANTISED_DISTANCE, Pairs
from tracediff.sources.fusion import READS_SHAPE_ONLY

# How far a difference is followed: in nodes, and in paired tensors that still show it.
_MOST_NODES = 600
_MOST_PAIRS = 24
# A difference that later nodes ignore must be gone after this many paired tensors.
_MOST_PAIRS_IGNORED = 3
# A later suspect is cleared if the original's own values bring it this many times closer.
_CLEARLY_BETTER = 4


def drop_other_tensors(pairs: Pairs, suspects: set[str], by_name: Container[str]) -> None:
    """Unpair each suspect whose difference the converted model makes up for soon after.

    One whose difference the next nodes merely ignore, as a Softmax ignores how a mask is written,
    is unpaired too, unless it is among those paired `by_name`.
    """
    for name in sorted(suspects, key=pairs.original.made_at.__getitem__):
        if name in suspects and not pairs.original.is_final(name):
            _LookAhead(pairs, suspects, name).unpair_if_harmless(needs_proof=name in by_name)


class _LookAhead:
    """Runs the original on from a suspect, with its own values in the place of every suspect's."""

    def __init__(self, pairs: Pairs, suspects: set[str], start: str) -> None:
        self._pairs, self._suspects, self._start = pairs, suspects, start
        self._values: dict[str, Value] = {}
        # For each of those values, the suspects that make it differ from the converted model's.
        self._origins: dict[str, set[str]] = {}
        # Later suspects that turn out right, with their values, and the earlier ones that made them
        # look wrong.
        self._cleared: dict[str, Value] = {}
        self._misleading: set[str] = set()
        # How many paired tensors differ, and whether a choice like ArgMax's hides a difference.
        self._passed = 0
        self._ends_in_indices = False

    def unpair_if_harmless(self, needs_proof: bool) -> None:
        """Unpair the suspect if its difference goes away.

        With `needs_proof`, later nodes must make up for it, and not merely ignore it.
        """
        if not self._rejoins():
            return
        is_ignored = self._passed <= _MOST_PAIRS_IGNORED and not self._ends_in_indices
        if self._start not in self._misleading and (needs_proof or not is_ignored):
            return
        others = {self._start, *self._misleading}
        for name, origins in self._origins.items():
            if (
                name in self._pairs
                and origins <= others
                and name not in self._pairs.original.outputs
            ):
                self._pairs.drop(name)
                self._suspects.discard(name)
        for name, value in self._cleared.items():
            self._pairs.measure(name, value)
            self._suspects.discard(name)

    def _rejoins(self) -> bool:
        """Whether every path from the suspect comes back to the converted model's values."""
        pairs, original = self._pairs, self._pairs.original
        first = open_until = original.made_at[self._start]
        for index, node in enumerate(original.nodes[first : first + _MOST_NODES], first):
            if index > open_until:
                return True
            origins = set[str]().union(*(self._origins.get(read, ()) for read in node.reads))
            if node.op in READS_SHAPE_ONLY or (
                not origins and self._suspects.isdisjoint(node.outputs)
            ):
                continue
            names = [name for name in node.outputs if name in original.trace]
            made = pairs.replay(original.region(names[0], pairs, self._values), self._values)
            for name in names:
                if name not in made:
                    return False
                if origins and name in pairs and self._agrees(name, made[name], origins):
                    self._ends_in_indices |= not original.holds_reals(name)
                    continue
                self._values[name] = made[name]
                self._origins[name] = origins | ({name} & self._suspects)
                if self._start in self._origins[name]:
                    self._passed += name in pairs
                    if original.is_final(name) or self._passed > _MOST_PAIRS:
                        return False
                    open_until = max(open_until, original.last_read[name])
        return open_until < first + _MOST_NODES

    def _agrees(self, name: str, value: Value, origins: set[str]) -> bool:
        pairs = self._pairs
        root, before = pairs[name].root, pairs.losses[name].distance
        apart, is_quantised = dissimilarity(value, pairs.passed_on(name)), pairs.is_quantised(root)
        if name not in self._suspects:
            # Quantising is coarse enough to hide a real fault that has faded a little.
            return apart <= 2 * before * (not is_quantised) + FLOAT32_DISTANCE / 10
        rounding = QUANTISED_DISTANCE if is_quantised else pairs.float_distance(root)
        if apart > min(rounding, before / _CLEARLY_BETTER):
            return False
        self._cleared[name] = value
        self._misleading |= origins
        return True

"""What each tensor passes on to the nodes that read it, and what that lets the scan clear."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tracediff.core.dtypes import computable
from tracediff.core.forms import as_array
from tracediff.core.precision import Precision
from tracediff.core.scan import Scan
from tracediff.verdict.backend import BackendTensor

# The scan never clears a tensor whose worst element is further off than this many eps. A product
# may instead reach `_MOST_ALLOWANCES` times its node's limit, since a replay allows about as much.
_HIGHEST_CLEARED_PEAK = 64
_MOST_ALLOWANCES = 4
# The error has jumped at a node if it is more than these factors times that of the inputs: for the
# worst element, and in relative L2.
_PEAK_GROWTH = 4
_LEVEL_GROWTH = 2
# The relative L2 error, in eps, that a node may add on top of that.
_LEVEL_ADDED = 4
# In eps. A tensor after a cause or a flip still matches if its worst element is within this.
_FAINT_PEAK = 64
_FAINT_PEAK_NARROW = 8
# In eps. With nothing wrong before it, a relative L2 error past this is drift and not rounding.
_DRIFT_LEVEL = 8192
_DRIFT_LEVEL_NARROW = 32
# Values past this count as overflowing, since their squares are near the limit of float32.
_POISON = 1e18


class Origin(NamedTuple):
    """Where a difference began. Causes sort before rounding flips, and earlier before later."""

    is_rounding: bool
    step: int
    name: str


class Lineage(NamedTuple):
    # The piled-up error in eps: of the worst element, and in relative L2.
    peak: float = 0.0
    level: float = 0.0
    origin: Origin | None = None
    # A NaN, an infinity or a value near overflow that the reference does not have.
    poisoned: bool = False
    # Whether the error is a guess, since an undumped node that rounds lies on the way.
    estimated: bool = False

    @classmethod
    def joined(cls, parents: Iterable[Lineage]) -> Lineage:
        joined = CLEAN
        for parent in parents:
            if joined is CLEAN:
                joined = parent
            elif parent is not CLEAN:
                joined = cls(
                    max(joined.peak, parent.peak),
                    max(joined.level, parent.level),
                    min(filter(None, (joined.origin, parent.origin)), default=None),
                    joined.poisoned or parent.poisoned,
                    joined.estimated or parent.estimated,
                )
        return joined

    @classmethod
    def of(cls, found: Scan, shown: BackendTensor, origin: Origin | None) -> Lineage:
        if origin:
            return cls(origin=origin, poisoned=found.largest > _POISON and _holds_poison(shown))
        precision = shown.precision
        if found.identical or not precision.eps or precision.is_narrow:
            return CLEAN
        return cls(found.peak / precision.eps, found.relative / precision.eps)

    def through_missing(self, limit: float) -> Lineage:
        """The lineage of an undumped tensor, made by a node that may add `limit` eps."""
        if not limit:
            return self
        return self._replace(
            peak=self.peak + limit / 4, level=self.level + _LEVEL_ADDED / 2, estimated=True
        )

    def clears(self, found: Scan, precision: Precision, limit: float, is_product: bool) -> bool:
        """Whether the error is small, and has not jumped at this node, which may add `limit`.

        Such a tensor is right by definition, on every path: a replay never overrules this.
        """
        if not precision.eps or precision.is_narrow or not (limit or self.estimated):
            return False
        peak, level = found.peak / precision.eps, found.relative / precision.eps
        if peak <= limit / 2:
            return True
        has_jumped = peak > _PEAK_GROWTH * self.peak + limit / 2 or (
            level > _LEVEL_GROWTH * self.level + _LEVEL_ADDED
        )
        highest = max(_HIGHEST_CLEARED_PEAK, limit * (_MOST_ALLOWANCES if is_product else 1))
        return peak <= highest and not has_jumped

    def differs(self, found: Scan, precision: Precision) -> bool:
        """Whether a tensor that is right for its inputs is further off than rounding."""
        if not precision.eps:
            return not found.identical
        if self.origin:
            faint = _FAINT_PEAK_NARROW if precision.is_narrow else _FAINT_PEAK
            return found.peak > faint * precision.eps
        drift = (_DRIFT_LEVEL_NARROW if precision.is_narrow else _DRIFT_LEVEL) * precision.eps
        return found.relative > drift and found.largest > precision.tiny


CLEAN = Lineage()


def _holds_poison(shown: BackendTensor) -> bool:
    """A wrong shape or type is infinitely far off too, and excuses nothing."""
    values = computable(as_array(shown.value))
    if values.dtype.kind == "c":
        values = np.abs(values)
    is_float = values.dtype.kind == "f"
    return is_float and not -_POISON <= values.min(initial=0) <= values.max(initial=0) <= _POISON

"""The pairs of tensors found so far, and the original's nodes replayed on them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from tracediff.core.dtypes import Array, Value, is_integer
from tracediff.core.errors import OperatorError
from tracediff.core.graph import Node
from tracediff.core.precision import precision_of
from tracediff.core.scan import scan
from tracediff.reference.region import run_region
from tracediff.sources.converted.closeness import HUGE_MASK, dissimilarity
from tracediff.sources.converted.converted_run import ConvertedRun
from tracediff.sources.converted.families import quantises
from tracediff.sources.converted.grid import Grid
from tracediff.sources.converted.run import RecordedRun, in_type_of, is_reals
from tracediff.sources.fusion import READS_SHAPE_ONLY
from tracediff.sources.sentinels import is_narrowed_sentinel

# As `dissimilarity` measures it: what a few float32 operators may lose, and what quantising may.
FLOAT32_DISTANCE = 2e-5
QUANTISED_DISTANCE = 0.25
# How many roundings of a narrow float type two partners may be apart.
_ROUNDINGS = 4


class Pair(NamedTuple):
    """Where the converted model holds one of the original's tensors."""

    # The tensor as its node made it. Later nodes read this or copies of it.
    root: str
    # The copy that is compared. It is the root, unless a rounded copy is what leaves the graph.
    judged: str
    # The grid that `judged` lies on. Where a quantiser has removed a Relu or a Clip, it is the grid
    # that comes next, whose range does that node's work.
    grid: Grid | None = None


class Loss(NamedTuple):
    """The error that one converted node adds, against the original's node on the same inputs."""

    # As `dissimilarity` measures it.
    distance: float
    # Relative L2.
    error: float


class Pairs(dict[str, Pair]):
    """Each tensor's Pair, by the original's name for it. The graph's inputs are among them."""

    def __init__(self, original: RecordedRun, converted: ConvertedRun) -> None:
        super().__init__()
        self.original, self.converted = original, converted
        # The original's name for each root.
        self.roots: dict[str, str] = {}
        self.losses: dict[str, Loss] = {}

    def add(self, name: str, pair: Pair) -> None:
        self[name] = pair
        self.roots.setdefault(pair.root, name)

    def drop(self, name: str) -> None:
        root = self.pop(name).root
        if self.roots[root] == name:
            del self.roots[root]
        self.losses.pop(name, None)

    def measure(self, name: str, replayed: Value) -> float:
        """Store the tensor's Loss against `replayed`, and return its distance."""
        passed_on: Array = self.passed_on(name)
        apart = dissimilarity(replayed, passed_on)
        error = apart
        if is_reals(passed_on) and is_reals(replayed) and FLOAT32_DISTANCE < apart < np.inf:
            unmasked = np.where(replayed < -HUGE_MASK, replayed, passed_on)
            error = scan(replayed, np.asarray(unmasked)).relative
        self.losses[name] = Loss(apart, error)
        return apart

    def judged(self, name: str) -> Value:
        """The converted model's value of a tensor, in its own float type."""
        pair = self[name]
        value = self.converted[pair.judged]
        if pair.grid and value.dtype == pair.grid.codes:
            return pair.grid.dequantize(value)
        if pair.grid and pair.judged == pair.root:
            return np.clip(value, pair.grid.low, pair.grid.high).astype(value.dtype)
        return _widened(value, self.original[name])

    def passed_on(self, name: str) -> Value:
        """The value that later nodes read, after any rounding, in the original's type."""
        original, pair = self.original[name], self[name]
        if not is_reals(original):
            return self.judged(name)
        # What rounding does to an input is the loss of its readers.
        copy = (
            self.converted.passed_on(pair.judged)
            if name in self.original.producers
            else pair.judged
        )
        chain = self.converted.chain(copy, [pair.judged])[:-1]
        # A copy that the original has too is a tensor of its own.
        last = max((at + 1 for at, own in enumerate(chain) if own in self.roots), default=0)
        return in_type_of(self.converted.floats([*chain, pair.judged][last]), original)

    def replay(self, nodes: Iterable[Node], changed: Mapping[str, Value]) -> dict[str, Value]:
        """Run the original's nodes on the converted model's values. Empty if they cannot run."""
        try:
            return run_region(nodes, self.original.reference.run_node, self.operand, dict(changed))
        except OperatorError:  # The judge meets the same error, and reports it.
            return {}

    def replayed(self, name: str) -> Value:
        """What the original makes of the converted model's values before `name`."""
        return self.replay(self.original.region(name, self), {}).get(name)

    def operand(self, name: str) -> Value:
        """What a replay reads for a tensor: its partner's value, or else the original's."""
        is_given = name not in self or name in self.original.constants
        return self.original[name] if is_given else self.passed_on(name)

    def converted_region(self, root: str) -> list[Node]:
        """The converted nodes that compute a tensor's values from the paired tensors before it."""
        converted = self.converted
        found, waiting = set(), [root] if root in converted.producers else []
        while waiting:
            index = converted.made_at[waiting.pop()]
            node = converted.nodes[index]
            if index not in found and node.op not in READS_SHAPE_ONLY:
                found.add(index)
                waiting += (
                    read
                    for read in node.reads
                    if read in converted.made_at and read not in converted.constants
                    if read not in self.roots
                )
        return [converted.nodes[index] for index in sorted(found)]

    def float_distance(self, root: str) -> float:
        """The distance that rounding to the tensor's float type explains."""
        copies = self.converted.chain(self.converted.passed_on(root))
        types = (self.converted[name].dtype for name in copies if self.converted.holds_reals(name))
        return max([FLOAT32_DISTANCE, *(_ROUNDINGS * precision_of(dtype).eps for dtype in types)])

    def is_quantised(self, root: str) -> bool:
        """Whether quantising has a part in making the tensor or in passing it on."""
        converted, nodes = self.converted, self.converted_region(root)
        weights = (name for node in nodes for name in node.reads if name in converted.constants)
        touched = [
            converted.passed_on(root),
            *(s for w in weights for s in converted.back_to_stored(w)),
        ]
        nodes += (converted.producers[name] for name in touched if name in converted.producers)
        return any(quantises(node.op) for node in nodes)


def _widened(value: Value, original: Value) -> Value:
    """Narrower integers in the original's type.

    A limit of int32, as in the end of a Slice, stands for the same limit of int64.
    """
    if not _are_integers(value, original) or value.itemsize >= original.itemsize:
        return value
    wide: Array = value.astype(original.dtype)
    if value.shape == original.shape and value.dtype == np.int32 and original.dtype == np.int64:
        return np.where(is_narrowed_sentinel(value, original), original, wide)
    return wide


def _are_integers(*values: Value) -> bool:
    return all(isinstance(value, np.ndarray) and is_integer(value.dtype) for value in values)

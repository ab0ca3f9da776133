"""Which of the converted model's tensors stands for each of the original's.

The original is walked in order, and each node is replayed on the converted model's values, so
that neither drift nor a fault upstream hides a tensor's partner. Three things speak for one:

- its *name*, which counts for more where the two models agree on their other names;
- being a *twin*: it is made by the same kind of operator, from the same paired tensors;
- having the replayed *values*.

A partner that lacks the values is a *suspect*: its node is wrong, or it is another tensor.
Without a trusted name, a suspect is taken only if the nodes after it bear that out.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tracediff.core.dtypes import Value
from tracediff.core.graph import Node
from tracediff.sources.converted.closeness import is_distinctive
from tracediff.sources.converted.pairs import FLOAT32_DISTANCE, QUANTISED_DISTANCE, Pair, Pairs
from tracediff.sources.converted.run import RecordedRun, is_reals
from tracediff.sources.converted.search import Search
from tracediff.sources.converted.suspects import drop_other_tensors
from tracediff.sources.converted.tensors import PRODUCTS, ConvertedRun, family
from tracediff.sources.fusion import CLEARLY_CLOSER, fusion_ends

_MOST_TWINS_TRIED = 4


class _Partner(NamedTuple):
    """Ordered from the best."""

    distance: float
    is_unnamed: bool
    is_no_twin: bool
    order: int
    root: str


class Pairing:
    def __init__(self, original: RecordedRun, converted: ConvertedRun, inputs: Mapping[str, str]):
        """`inputs` gives the converted model's name for each of the original's inputs."""
        self._original, self._converted = original, converted
        self.pairs = Pairs(original, converted)
        # Names that an optimiser kept for a later tensor, with the original's name for that one.
        self.moved: dict[str, str] = {}
        self._search = Search(self.pairs)
        self._suspects: set[str] = set()
        # For unpaired tensors that are yet to be read: their replayed values, and the nearest
        # paired tensors that those come from.
        self._estimates: dict[str, Value] = {}
        self._sources: dict[str, frozenset[str]] = {}
        for name, own_name in inputs.items():
            self.pairs.add(name, Pair(own_name, own_name))
        self._pair_outputs()
        for index, node in enumerate(original.nodes):
            self._visit(node)
            for name in (*node.reads, *node.outputs):
                if original.last_read.get(name, index) <= index:
                    self._estimates.pop(name, None)
                    self._sources.pop(name, None)
        by_name = {
            name
            for name in self._suspects
            if self._search.trusts_names and self._search.named(name)
        }
        drop_other_tensors(self.pairs, self._suspects, by_name)

    def _pair_outputs(self) -> None:
        """By name, and those that were renamed in order."""
        ours, theirs = self._original.trace.outputs, self._converted.trace.outputs
        names = {name: name for name in ours if name in theirs}
        gone, new = ([name for name in side if name not in names] for side in (ours, theirs))
        if len(gone) == len(new):
            names |= zip(gone, new, strict=True)
        for name, own_name in names.items():
            if name not in self.pairs and name in self._original.trace:
                root = self._search.root(own_name, self._original.producers.get(name))
                self._add(name, root, own_name)

    def _visit(self, node: Node) -> None:
        original, pairs = self._original, self.pairs
        names = [name for name in node.outputs if name in original.trace]
        if original.constants.issuperset(names):
            for name in names:
                self._pair_constant(name)
            return
        reads = (name for name in node.reads if name in original.data)
        sources = frozenset().union(*(self._sources.get(name, [name]) for name in reads))
        sources = frozenset(filter(pairs.__contains__, sources))
        made = pairs.replay(
            [node], {n: self._estimates[n] for n in node.reads if n in self._estimates}
        )
        for name in names:
            replayed = made.get(name, original[name])
            if name not in pairs and (root := self._partner(name, replayed, sources)):
                self._add(name, root)
            if name not in pairs:
                self._estimates[name], self._sources[name] = replayed, sources
            elif self._is_suspect(name, replayed):
                self._look_upstream(name)

    def _add(self, name: str, root: str, final: str | None = None) -> None:
        converted, node = self._converted, self._original.producers.get(name)
        carried = converted.carried(root)
        if final is None and self._original.is_final(name) and converted.is_final(carried):
            final = carried
        chain = converted.chain(final or root, [root])
        # A graph output that is cast back to float32 still has the precision of its narrow type.
        while len(chain) > 1 and _widens(converted, chain[1], chain[0]):
            chain.pop(0)
        gridded = converted.grid_along(chain) if self._original.holds_reals(name) else None
        worker = converted.worker(root)
        if not gridded and node and node.op in ("Relu", "Clip") and worker and worker.op != node.op:
            gridded = converted.grid_along(converted.chain(carried, [root]))
        self.pairs.add(name, Pair(root, chain[0], gridded[1] if gridded else None))

    def _pair_constant(self, name: str) -> None:
        """One that differs is left unpaired, and is judged where it is read, as a weight is."""
        root = None if name in self.pairs else self._search.named(name)
        if root is None or not self._search.has_form(root, self._original[name]):
            return
        original, value = self._original[name], self._converted[root]
        if not isinstance(value, np.ndarray) or is_reals(value) != is_reals(original):
            return
        with np.errstate(over="ignore"):
            stored = original.astype(value.dtype) if is_reals(value) else original
        if np.array_equal(stored, value) and root not in self.pairs.roots:
            self.pairs.add(name, Pair(root, root))

    def _partner(self, name: str, replayed: Value, sources: frozenset[str]) -> str | None:
        named = self._search.named(name)
        if named and (
            named in self.pairs.roots or not self._search.has_form(named, replayed, name)
        ):
            named = None
        if name not in self._original.data:
            # An optimiser may spell a shape otherwise, so a wrong one is blamed where it is used.
            is_trusted = named and self._search.trusts_names and is_reals(replayed)
            return (
                named if named and (is_trusted or self._search.is_exact(named, replayed)) else None
            )
        if named and self._search.trusts_names and self._search.is_twin(name, named, sources):
            root: str | None = named
        else:
            root = self._likeliest(name, replayed, sources, named)
        later = root and self._swallowed_up_to(name, root, replayed, named == root)
        if later and root and named == root:
            self.moved[name] = later
        if later and root:
            self._add(later, root)
        return None if later else root

    def _likeliest(
        self, name: str, replayed: Value, sources: frozenset[str], named: str | None
    ) -> str | None:
        node, search = self._original.producers[name], self._search
        roots = [
            root
            for root in self._search.nearby(node, sources)
            if self._search.has_form(root, replayed)
        ]
        candidates = sorted(
            _Partner(
                # Below rounding, closer is not better.
                max(self._search.distance(root, replayed), FLOAT32_DISTANCE),
                root != named,
                not self._search.is_twin(name, root, sources),
                order,
                root,
            )
            for order, root in enumerate(dict.fromkeys([*filter(None, [named]), *roots]))
        )
        for found in candidates:
            is_plausible = not (found.is_unnamed and found.is_no_twin) or is_distinctive(replayed)
            if is_plausible and found.distance <= self.pairs.float_distance(found.root):
                return found.root
        twins = [found for found in candidates if not found.is_no_twin]
        best = twins[0].distance if twins else np.inf
        is_trusted = named and search.trusts_names
        if named and is_trusted and search.distance(named, replayed) <= CLEARLY_CLOSER * best:
            return named
        for found in candidates:
            may_be_rounded = not found.is_no_twin or node.op in ("Gemm", "Add")
            is_near = may_be_rounded and found.distance <= QUANTISED_DISTANCE
            if is_near and search.is_near(name, found.root, sources, not found.is_no_twin):
                return found.root
        # The nearest twins first: a later layer may have the same weights.
        suspects = sorted(twins, key=lambda found: (found.distance > best * 1.2, found.order))
        roots = [found.root for found in suspects[:_MOST_TWINS_TRIED]]
        return next((root for root in roots if search.is_borne_out(name, root)), None)

    def _swallowed_up_to(self, name: str, root: str, replayed: Value, is_named: bool) -> str | None:
        """The later tensor that `root` holds, if its node has swallowed the ones after it."""
        original, first = self._original, name
        own = self._search.distance(root, replayed)
        best, least = None, own / CLEARLY_CLOSER if is_named else own
        # A fused operator stands for the last of its nodes, even if a bias of zero changes nothing.
        worker = self._converted.worker(root)
        node = original.producers[name]
        is_fused = not is_named and worker and family(worker) != family(node)
        # An unchanged operator can absorb only another of its kind, or a Relu through its range.
        is_plain = worker and worker.op == node.op and family(node) not in PRODUCTS
        ends = fusion_ends(original.trace, name, original.readers, self.pairs.__contains__)
        for later, (*_, reader) in ends if own > FLOAT32_DISTANCE or is_fused else ():
            if not original.constants.issuperset({*reader.reads} - {name}):
                break
            if is_plain and reader.op not in (node.op, "Relu", "Clip"):
                break
            named = self._search.named(later)
            if named == root and (first not in self._converted or not is_named):
                return later
            replayed = self.pairs.replay([reader], {name: replayed}).get(later)
            if (
                (named and self._search.trusts_names)
                or replayed is None
                or self._search.follows(root, reader)
            ):
                break
            if (apart := self._search.distance(root, replayed)) < least or (
                is_fused and apart == least
            ):
                best, least = later, apart
            name = later
        return best

    def _is_suspect(self, name: str, replayed: Value) -> bool:
        pairs, root = self.pairs, self.pairs[name].root
        apart = pairs.measure(name, replayed)
        is_sound = apart <= FLOAT32_DISTANCE or apart <= pairs.float_distance(root)
        if is_sound or (apart <= QUANTISED_DISTANCE and pairs.is_quantised(root)):
            self._suspects.discard(name)
            return False
        self._suspects.add(name)
        return True

    def _look_upstream(self, name: str) -> None:
        """A suspect that is right for its twin's own input: pair that input, and suspect it."""
        original, converted, pairs = self._original, self._converted, self.pairs
        while True:
            node, worker = original.producers[name], converted.worker(pairs[name].root)
            unpaired = [read for read in node.inputs if read in original.data and read not in pairs]
            if len(unpaired) != 1 or worker is None or family(worker) != family(node):
                return
            read, maker = unpaired[0], original.producers.get(unpaired[0])
            roots = (
                self._search.root(own, maker) for own in worker.inputs if own in converted.data
            )
            free = [root for root in roots if root not in pairs.roots]
            if (
                maker is None
                or len(free) != 1
                or not self._search.has_form(free[0], original[read])
            ):
                return
            before = pairs.losses[name]
            self._add(read, free[0])
            if self._is_suspect(name, pairs.replayed(name)):
                pairs.drop(read)
                pairs.losses[name] = before
                return
            self._estimates.pop(read, None)
            self._sources.pop(read, None)
            if not self._is_suspect(name := read, pairs.replayed(read)):
                return


def _widens(run: RecordedRun, before: str, after: str) -> bool:
    return run.producers[after].op == "Cast" and run[before].itemsize <= run[after].itemsize

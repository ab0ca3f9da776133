"""Which of the converted model's tensors stands for each of the original's: its *partner*.

The original is walked in order, and each node is replayed on the converted model's values, so that
neither drift nor an earlier fault hides a partner. Three things speak for a candidate:

- It has the same *name*. That counts for more if the two models agree on their other names.
- It is a *twin*: the same kind of operator makes it, from the same paired tensors.
- It has the replayed *values*.

A partner that lacks the values is a *suspect*: either its node is wrong, or it is really another
tensor. Without a trusted name, a suspect is taken only if the nodes after it confirm it. A tensor
with no partner is `missing`, and the nodes around it are judged as a region.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tracediff.core.dtypes import Value
from tracediff.core.graph import Node
from tracediff.sources.converted.closeness import is_distinctive
from tracediff.sources.converted.converted_run import ConvertedRun
from tracediff.sources.converted.families import PRODUCTS, family
from tracediff.sources.converted.pairs import FLOAT32_DISTANCE, QUANTISED_DISTANCE, Pair, Pairs
from tracediff.sources.converted.partner_search import PartnerSearch
from tracediff.sources.converted.run import RecordedRun, is_reals
from tracediff.sources.converted.suspects import drop_other_tensors
from tracediff.sources.fusion import CLEARLY_CLOSER, fusion_ends

_MOST_TWINS_TRIED = 4


class _Partner(NamedTuple):
    """A candidate for a partner. The best one sorts first."""

    distance: float
    is_unnamed: bool
    is_no_twin: bool
    order: int
    root: str


class Pairing:
    """Pairs the tensors of two runs. The results are `pairs` and `moved`."""

    def __init__(self, original: RecordedRun, converted: ConvertedRun, inputs: Mapping[str, str]):
        """`inputs` gives the converted model's name for each of the original's inputs."""
        self._original, self._converted = original, converted
        self.pairs = Pairs(original, converted)
        # Names that an optimiser kept for a later tensor, with the original's name for that one.
        self.moved: dict[str, str] = {}
        self._search = PartnerSearch(self.pairs)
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
            results = (original.branch_results.get(name, name) for name in node.outputs)
            for name in (*node.reads, *node.outputs, *results):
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
        """Graph outputs pair by name, and renamed ones by their order."""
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
        made = self._replay(node)
        for name in names:
            replayed = made.get(name, original[name])
            if name not in pairs and (root := self._partner(name, replayed, sources)):
                self._add(name, root)
            if name not in pairs:
                self._estimates[name], self._sources[name] = replayed, sources
            elif self._is_suspect(name, replayed):
                self._look_upstream(name)

    def _replay(self, node: Node) -> dict[str, Value]:
        """The node's outputs on the converted model's values, or on estimates where it has none."""
        estimates, results = self._estimates, self._original.branch_results
        if node.outputs[0] not in results:
            return self.pairs.replay(
                [node], {n: estimates[n] for n in node.reads if n in estimates}
            )
        # The nodes of an If's branch have been replayed one by one already.
        passed_on = {name: results[name] for name in node.outputs}
        return {
            name: estimates[result] if result in estimates else self.pairs.operand(result)
            for name, result in passed_on.items()
        }

    def _add(self, name: str, root: str, final: str | None = None) -> None:
        """Pair `name` with `root`. `final` is the copy that leaves the graph, if it is known."""
        converted, node = self._converted, self._original.producers.get(name)
        passed_on = converted.passed_on(root)
        if final is None and self._original.is_final(name) and converted.is_final(passed_on):
            final = passed_on
        chain = converted.chain(final or root, [root])
        # A graph output that is cast back to float32 still has the precision of its narrow type.
        while len(chain) > 1 and _widens(converted, chain[1], chain[0]):
            chain.pop(0)
        gridded = converted.grid_along(chain) if self._original.holds_reals(name) else None
        computing = converted.computing_node(root)
        if (
            not gridded
            and node
            and node.op in ("Relu", "Clip")
            and computing
            and computing.op != node.op
        ):
            gridded = converted.grid_along(converted.chain(passed_on, [root]))
        self.pairs.add(name, Pair(root, chain[0], gridded[1] if gridded else None))

    def _pair_constant(self, name: str) -> None:
        """Pair a constant that is the same in both models.

        One that differs stays unpaired, and is judged where it is read, as a weight is.
        """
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
        """The root that stands for `name`, which comes from the paired tensors `sources`."""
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
            root = self._likeliest_partner(name, replayed, sources, named)
        later = root and self._swallowed_up_to(name, root, replayed, named == root)
        if later and root and named == root:
            self.moved[name] = later
        if later and root:
            self._add(later, root)
        return None if later else root

    def _likeliest_partner(
        self, name: str, replayed: Value, sources: frozenset[str], named: str | None
    ) -> str | None:
        """The best candidate, where no trusted name settles the matter.

        In order: one with the replayed values; the one with the name; one that is as near as
        quantising allows; and a twin with other values, if the nodes after it confirm it.
        """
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
        return next((root for root in roots if search.is_confirmed_later(name, root)), None)

    def _swallowed_up_to(self, name: str, root: str, replayed: Value, is_named: bool) -> str | None:
        """The later tensor that `root` really holds, if its node was fused with the ones after it.

        A Conv that has a BatchNormalization and a Relu folded in stands for the Relu's output.
        """
        original, first = self._original, name
        own = self._search.distance(root, replayed)
        best, least = None, own / CLEARLY_CLOSER if is_named else own
        # A fused operator stands for the last of its nodes, even if a bias of zero changes nothing.
        computing = self._converted.computing_node(root)
        node = original.producers[name]
        is_fused = not is_named and computing and family(computing) != family(node)
        # An unchanged operator can absorb only another of its kind, or a Relu through its range.
        is_plain = computing and computing.op == node.op and family(node) not in PRODUCTS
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
        """Measure a pair's error, and note whether it is more than rounding explains."""
        pairs, root = self.pairs, self.pairs[name].root
        apart = pairs.measure(name, replayed)
        is_sound = apart <= FLOAT32_DISTANCE or apart <= pairs.float_distance(root)
        if is_sound or (apart <= QUANTISED_DISTANCE and pairs.is_quantised(root)):
            self._suspects.discard(name)
            return False
        self._suspects.add(name)
        return True

    def _look_upstream(self, name: str) -> None:
        """Suspect an unpaired input instead, if the node is right for its twin's own input."""
        original, converted, pairs = self._original, self._converted, self.pairs
        while True:
            node, computing = original.producers[name], converted.computing_node(pairs[name].root)
            unpaired = [read for read in node.inputs if read in original.data and read not in pairs]
            if len(unpaired) != 1 or computing is None or family(computing) != family(node):
                return
            read, maker = unpaired[0], original.producers.get(unpaired[0])
            roots = (
                self._search.root(own, maker) for own in computing.inputs if own in converted.data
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

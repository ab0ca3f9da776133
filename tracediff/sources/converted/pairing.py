"""Which of the converted model's tensors stands for each of the original's.

The original is walked in order, and each node is replayed on the converted model's values, so
that neither drift nor a fault upstream hides a tensor's partner. Three things speak for one:

- its *name*, which counts for more where the two models agree on their other names;
- being a *twin*: it is made by the same kind of operator, from the same paired tensors;
- having the replayed *values*.

A partner that lacks the values is a *suspect*: its node is wrong, or it is another tensor.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tracediff.core.dtypes import Value, is_floats
from tracediff.core.graph import Node
from tracediff.sources.converted.closeness import dissimilarity, is_distinctive
from tracediff.sources.converted.pairs import FLOAT32_DISTANCE, QUANTISED_DISTANCE, Pair, Pairs
from tracediff.sources.converted.run import RecordedRun
from tracediff.sources.converted.suspects import drop_other_tensors
from tracediff.sources.converted.tensors import COPYING, PRODUCTS, ConvertedRun, family

# Of the names that both models use, this share must have one shape and operator in both.
_TRUSTWORTHY = 0.9
_CLEARLY_CLOSER = 2
# How many converted tensors are looked at for a partner, and how many nodes a fusion swallows.
_MOST_SEARCHED = 200
_LONGEST_FUSION = 8
# A twin's converted model may take this many more nodes to get there.
_MOST_EXTRA_NODES = 3
# A runtime's rounding may change how much these give.
_SIZED_BY_VALUES = ("NonMaxSuppression", "NonZero", "Unique", "Compress")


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
        self._by_node_name = {(n.scope, n.name, n.op): n for n in converted.nodes if n.name}
        self._trusts_names = self._names_agree()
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
        by_name = {name for name in self._suspects if self._trusts_names and self._named(name)}
        drop_other_tensors(self.pairs, self._suspects, by_name)

    def _names_agree(self) -> bool:
        original, converted = self._original, self._converted
        operators = {node.op for node in original.nodes}

        def agrees(name: str, node: Node) -> bool:
            worker = converted.worker(self._root(name, node)) or node
            # A new operator, or a product, may have several of the original's fused into it.
            is_fused = worker.op not in operators or family(worker) in PRODUCTS
            is_alike = is_fused or family(worker) == family(node)
            return is_alike and original.info(name).shape == converted.info(name).shape

        shared = original.data & original.producers.keys() & converted.producers.keys()
        agreeing = sum(agrees(name, original.producers[name]) for name in shared)
        return agreeing >= _TRUSTWORTHY * len(shared)

    def _pair_outputs(self) -> None:
        """By name, and those that were renamed in order."""
        ours, theirs = self._original.trace.outputs, self._converted.trace.outputs
        names = {name: name for name in ours if name in theirs}
        gone, new = ([name for name in side if name not in names] for side in (ours, theirs))
        if len(gone) == len(new):
            names |= zip(gone, new, strict=True)
        for name, own_name in names.items():
            if name not in self.pairs and name in self._original.trace:
                root = self._root(own_name, self._original.producers.get(name))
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
        gridded = converted.grid_along(chain) if self._original.holds_floats(name) else None
        worker = converted.worker(root)
        if not gridded and node and node.op in ("Relu", "Clip") and worker and worker.op != node.op:
            gridded = converted.grid_along(converted.chain(carried, [root]))
        self.pairs.add(name, Pair(root, chain[0], gridded[1] if gridded else None))

    def _pair_constant(self, name: str) -> None:
        """One that differs is left unpaired, and is judged where it is read, as a weight is."""
        root = None if name in self.pairs else self._named(name)
        if root is None or not self._has_form(root, self._original[name]):
            return
        original, value = self._original[name], self._converted[root]
        if not isinstance(value, np.ndarray) or is_floats(value) != is_floats(original):
            return
        with np.errstate(over="ignore"):
            stored = original.astype(value.dtype) if is_floats(value) else original
        if np.array_equal(stored, value) and root not in self.pairs.roots:
            self.pairs.add(name, Pair(root, root))

    def _partner(self, name: str, replayed: Value, sources: frozenset[str]) -> str | None:
        named = self._named(name)
        if named and (named in self.pairs.roots or not self._has_form(named, replayed, name)):
            named = None
        if name not in self._original.data:
            # An optimiser may spell a shape otherwise, so a wrong one is blamed where it is used.
            is_trusted = named and self._trusts_names and is_floats(replayed)
            return named if named and (is_trusted or self._is_exact(named, replayed)) else None
        if named and self._trusts_names and self._is_twin(name, named, sources):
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
        node = self._original.producers[name]
        roots = [root for root in self._nearby(node, sources) if self._has_form(root, replayed)]
        candidates = sorted(
            _Partner(
                # Below rounding, closer is not better.
                max(self._distance(root, replayed), FLOAT32_DISTANCE),
                root != named,
                not self._is_twin(name, root, sources),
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
        is_trusted = named and self._trusts_names
        if named and is_trusted and self._distance(named, replayed) <= _CLEARLY_CLOSER * best:
            return named
        # A quantiser splits a Gemm's bias off, so that its last node is no twin.
        near = min(QUANTISED_DISTANCE, best)
        for found in candidates if node.op in ("Gemm", "Add") else ():
            is_near = found.distance < near and sources <= self._sources_of(found.root)
            if is_near and self.pairs.is_quantised(found.root):
                return found.root
        return twins[0].root if twins else None

    def _swallowed_up_to(self, name: str, root: str, replayed: Value, is_named: bool) -> str | None:
        """The later tensor that `root` holds, if its node has swallowed the ones after it."""
        original, first = self._original, name
        own = self._distance(root, replayed)
        best, least = None, own / _CLEARLY_CLOSER if is_named else own
        for _ in range(_LONGEST_FUSION if own > FLOAT32_DISTANCE else 0):
            reader = original.sole_reader(name)
            if reader is None or not original.constants.issuperset({*reader.reads} - {name}):
                break
            later = reader.outputs[0]
            if later in self.pairs or later not in original.trace:
                break
            named = self._named(later)
            if named == root and (first not in self._converted or not is_named):
                return later
            replayed = self.pairs.replay([reader], {name: replayed}).get(later)
            if (named and self._trusts_names) or replayed is None or self._follows(root, reader):
                break
            if (apart := self._distance(root, replayed)) < least:
                best, least = later, apart
            name = later
        return best

    def _follows(self, root: str, node: Node) -> bool:
        """Whether the converted model still has a node like this one after `root`."""
        converted = self._converted
        return any(
            family(reader) == family(node)
            and sum(map(converted.data.__contains__, reader.reads)) == 1
            for reader in converted.readers(converted.carried(root))
        )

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
            roots = (self._root(own, maker) for own in worker.inputs if own in converted.data)
            free = [root for root in roots if root not in pairs.roots]
            if maker is None or len(free) != 1 or not self._has_form(free[0], original[read]):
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

    def _named(self, name: str) -> str | None:
        """The root of the tensor that has this name, or whose node has its node's."""
        node = self._original.producers[name]
        names = [name, f"{name}_quantized"]
        if same := self._by_node_name.get((node.scope, node.name, node.op)):
            names += same.outputs[node.outputs.index(name) :][:1]
        own = next(filter(self._converted.__contains__, names), None)
        return own and self._root(own, node)

    def _root(self, own_name: str, node: Node | None) -> str:
        """A copy is a tensor of its own if the original makes it too."""
        chain = self._converted.chain(own_name, self.pairs.roots)
        if node and node.op in COPYING:
            makers = (self._converted.producers.get(name) for name in chain)
            same = [n for n, m in zip(chain, makers, strict=True) if m and m.name == node.name]
            return same[0] if same and node.name else own_name
        is_taken = chain[-1] in self.pairs.roots and len(chain) > 1
        return chain[-2] if is_taken and own_name in self._converted.outputs else chain[-1]

    def _nearby(self, node: Node, sources: frozenset[str]) -> Iterator[str]:
        """Unpaired roots that are computed from the latest source, the nearest first."""
        converted, roots = self._converted, self.pairs.roots
        floats = [name for name in sources if self._original.holds_floats(name)]
        made_at = self._original.made_at
        latest = max(sorted(floats or sources), key=lambda name: made_at.get(name, -1), default="")
        waiting, seen = deque([self.pairs[latest].root] if latest else []), set[str]()
        while waiting and len(seen) < _MOST_SEARCHED:
            for reader in converted.readers(waiting.popleft()):
                for made in reader.outputs:
                    if made in converted.trace and made not in seen and made not in roots:
                        seen.add(made)
                        waiting.append(made)
                        if reader.op == node.op or not converted.copied_from(made):
                            yield made

    def _is_twin(self, name: str, root: str, sources: frozenset[str]) -> bool:
        node, worker = self._original.producers[name], self._converted.worker(root)
        if worker is None or family(worker) != family(node):
            return False
        if root in worker.outputs and worker.outputs.index(root) != node.outputs.index(name):
            return False
        if self._sources_of(root) != sources:
            return False
        theirs = (n for n in self.pairs.converted_region(root) if n.op not in COPYING)
        ours = self._original.region(name, self.pairs)
        return _count_data(self._converted, theirs) <= _MOST_EXTRA_NODES + _count_data(
            self._original, ours
        )

    def _sources_of(self, root: str) -> set[str]:
        """The nearest paired tensors that a converted one is computed from."""
        roots, data = self.pairs.roots, self._converted.data
        reads = (read for node in self.pairs.converted_region(root) for read in node.reads)
        return {roots[read] for read in reads if read in roots and read in data}

    def _has_form(self, root: str, value: Value, name: str | None = None) -> bool:
        converted = self._converted
        info = converted.info(root)
        if not isinstance(value, np.ndarray) or not info.is_tensor:
            return not isinstance(value, np.ndarray) and not info.is_tensor
        is_sized = name is not None and self._original.producers[name].op in _SIZED_BY_VALUES
        if info.shape != value.shape and not is_sized:
            return False
        if is_floats(value):
            return converted.holds_floats(root) or converted.grid_of(root) is not None
        return not converted.holds_floats(root)

    def _distance(self, root: str, replayed: Value) -> float:
        converted = self._converted
        if not is_floats(replayed):
            return dissimilarity(replayed, converted[root])
        return dissimilarity(replayed, converted.floats(converted.carried(root)))

    def _is_exact(self, root: str, replayed: Value) -> bool:
        if isinstance(replayed, np.ndarray) and not is_floats(replayed):
            return np.array_equal(replayed, self._converted[root])
        return self._distance(root, replayed) <= self.pairs.float_distance(root)


def _count_data(run: RecordedRun, nodes: Iterable[Node]) -> int:
    return sum(node.outputs[0] in run.data for node in nodes)


def _widens(run: RecordedRun, before: str, after: str) -> bool:
    return run.producers[after].op == "Cast" and run[before].itemsize <= run[after].itemsize

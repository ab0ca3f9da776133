"""The evidence for one converted tensor being a partner: its name, its node and its values."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection, Iterator

import numpy as np

from tracediff.core.dtypes import Value
from tracediff.core.graph import Node
from tracediff.sources.converted.closeness import dissimilarity, is_distinctive
from tracediff.sources.converted.families import COPYING, MOVING, PRODUCTS, family
from tracediff.sources.converted.pairs import FLOAT32_DISTANCE, QUANTISED_DISTANCE, Pairs
from tracediff.sources.converted.run import RecordedRun, in_type_of, is_reals

# Names are trusted if this share of those that both models use have the same shape and operator in
# both. Counters such as `val_183` in two exports fall short of that.
_TRUSTWORTHY = 0.9
# How many converted tensors are looked at for a partner.
_MOST_SEARCHED = 200
# To confirm a suspect, this many of the original's tensors are replayed from it, within this many
# nodes.
_MOST_FOLLOWED = 16
_HORIZON = 400
# A twin may read this many times the original's weights, since blocks may be padded.
_MOST_WEIGHTS = 1.25
# Operators whose output's size depends on values, so that rounding may change it.
_SIZED_BY_VALUES = ("NonMaxSuppression", "NonZero", "Unique", "Compress")


class PartnerSearch:
    """Answers Pairing's questions about the converted model's tensors."""

    def __init__(self, pairs: Pairs) -> None:
        self._pairs, self._original, self._converted = pairs, pairs.original, pairs.converted
        self._by_node_name = {(n.scope, n.name, n.op): n for n in pairs.converted.nodes if n.name}
        self.trusts_names = self._names_agree()

    def _names_agree(self) -> bool:
        original, converted = self._original, self._converted
        operators = {node.op for node in original.nodes}

        def agrees(name: str, node: Node) -> bool:
            computing = converted.computing_node(self.root(name, node)) or node
            # A new operator, or a product, may have several of the original's fused into it.
            is_fused = computing.op not in operators or family(computing) in PRODUCTS
            is_alike = is_fused or family(computing) == family(node)
            return is_alike and original.info(name).shape == converted.info(name).shape

        shared = original.data & original.producers.keys() & converted.producers.keys()
        agreeing = sum(agrees(name, original.producers[name]) for name in shared)
        return agreeing >= _TRUSTWORTHY * len(shared)

    def named(self, name: str) -> str | None:
        """The root of the converted tensor that has this name, or whose node has the same name."""
        node = self._original.producers[name]
        names = [name, f"{name}_quantized"]
        if same := self._by_node_name.get((node.scope, node.name, node.op)):
            names += same.outputs[node.outputs.index(name) :][:1]
        own = next(filter(self._converted.__contains__, names), None)
        return own and self.root(own, node)

    def root(self, own_name: str, node: Node | None) -> str:
        """The tensor that `own_name` is a copy of. `node` makes its partner in the original.

        If that node is itself a Cast or a quantiser, the copy is a tensor of its own.
        """
        chain = self._converted.chain(own_name, self._pairs.roots)
        if node and node.op in COPYING:
            makers = (self._converted.producers.get(name) for name in chain)
            same = [n for n, m in zip(chain, makers, strict=True) if m and _is_same(m, node)]
            return same[0] if same else own_name
        is_taken = chain[-1] in self._pairs.roots and len(chain) > 1
        return chain[-2] if is_taken and own_name in self._converted.outputs else chain[-1]

    def nearby(self, node: Node, sources: Collection[str]) -> Iterator[str]:
        """Unpaired roots that are computed from the latest source, the nearest first."""
        floats = [name for name in sources if self._original.holds_reals(name)]
        made_at = self._original.made_at
        if sources:
            latest = max(sorted(floats or sources), key=lambda name: made_at.get(name, -1))
            yield from self._after(self._pairs[latest].root, node.op)

    def _after(self, root: str, op: str | None) -> Iterator[str]:
        """The unpaired tensors computed from `root`. A copy counts only if `op` makes it."""
        converted, roots = self._converted, self._pairs.roots
        waiting, seen = deque([root]), set[str]()
        while waiting and len(seen) < _MOST_SEARCHED:
            for reader in converted.readers(waiting.popleft()):
                for made in reader.outputs:
                    if made in converted.trace and made not in seen and made not in roots:
                        seen.add(made)
                        waiting.append(made)
                        if reader.op == op or not converted.copied_from(made):
                            yield made

    def is_twin(self, name: str, root: str, sources: frozenset[str]) -> bool:
        """Whether `root` is made by the same kind of node as `name`, from the same `sources`."""
        node, computing = self._original.producers[name], self._converted.computing_node(root)
        if computing is None or family(computing) != family(node):
            return False
        if root in computing.outputs and computing.outputs.index(root) != node.outputs.index(name):
            return False
        if self.sources_of(root) != sources:
            return False
        # The same operator in a later layer comes from the same tensors, but by more weights.
        theirs = _weight_count(self._converted, self._pairs.converted_region(root))
        return not theirs or theirs <= _MOST_WEIGHTS * _weight_count(
            self._original, self._original.region(name, self._pairs)
        )

    def sources_of(self, root: str) -> set[str]:
        """The nearest paired tensors that a converted one is computed from."""
        roots, data = self._pairs.roots, self._converted.data
        reads = (read for node in self._pairs.converted_region(root) for read in node.reads)
        return {roots[read] for read in reads if read in roots and read in data}

    def follows(self, root: str, node: Node) -> bool:
        """Whether the converted model still has a node like this one after `root`."""
        converted = self._converted
        return any(
            family(reader) == family(node)
            and sum(map(converted.data.__contains__, reader.reads)) == 1
            for reader in converted.readers(converted.passed_on(root))
        )

    def has_form(self, root: str, value: Value, name: str | None = None) -> bool:
        """Whether `root` has a shape and a type that could stand for `value`."""
        converted = self._converted
        info = converted.info(root)
        if not isinstance(value, np.ndarray) or not info.is_tensor:
            return not isinstance(value, np.ndarray) and not info.is_tensor
        is_sized = name is not None and self._original.producers[name].op in _SIZED_BY_VALUES
        if info.shape != value.shape and not is_sized:
            return False
        if is_reals(value):
            return converted.holds_reals(root) or converted.grid_of(root) is not None
        # An optimiser may turn int8 codes into uint8 ones, with another zero point.
        is_recoded = {info.dtype, value.dtype.name} == {"int8", "uint8"}
        return not converted.holds_reals(root) and not is_recoded

    def distance(self, root: str, replayed: Value) -> float:
        converted = self._converted
        if not is_reals(replayed):
            return dissimilarity(replayed, converted[root])
        return dissimilarity(replayed, converted.floats(converted.passed_on(root)))

    def is_exact(self, root: str, replayed: Value) -> bool:
        if isinstance(replayed, np.ndarray) and not is_reals(replayed):
            return np.array_equal(replayed, self._converted[root])
        return self.distance(root, replayed) <= self._pairs.float_distance(root)

    def is_near(self, name: str, root: str, sources: frozenset[str], is_twin: bool) -> bool:
        """Whether quantising explains a moderate distance, as both come of the same work.

        `root` need not be a twin: a quantiser splits a Gemm's bias off, so that it ends in an Add.
        """
        original, pairs = self._original, self._pairs
        ours = [node for node in original.region(name, pairs) if node.outputs[0] in original.data]
        theirs = pairs.converted_region(root)
        products = [sum(family(node) in PRODUCTS for node in side) for side in (ours, theirs)]
        is_weighted = products[0] or any(node.op == "Gather" for node in ours)
        is_alike = products[0] == products[1] and sources <= self.sources_of(root)
        return bool(is_twin or is_weighted) and is_alike and pairs.is_quantised(root)

    def is_confirmed_later(self, name: str, root: str) -> bool:
        """Whether the original, run on from `root`, soon gives another converted tensor."""
        original, converted, pairs = self._original, self._converted, self._pairs
        values = {name: in_type_of(converted.floats(converted.passed_on(root)), original[name])}
        later = list(self._after(root, None))
        # Moving elements, or adding a zero, would agree with too many tensors to prove anything.
        computed: set[str] = set()
        first = original.made_at[name] + 1
        for node in original.nodes[first : first + _HORIZON]:
            made = node.outputs[0]
            if made not in original.data or values.keys().isdisjoint(node.reads):
                continue
            outputs = pairs.replay(original.region(made, pairs, values), values)
            if made not in outputs or len(values) > _MOST_FOLLOWED:
                return False
            value, inputs = outputs[made], [values[read] for read in node.reads if read in values]
            values |= {output: outputs[output] for output in node.outputs if output}
            is_new = all(dissimilarity(given, value) > FLOAT32_DISTANCE for given in inputs)
            if (is_new and node.op not in MOVING) or not computed.isdisjoint(node.reads):
                computed.update(node.outputs)
            if made in pairs:
                known = [pairs[made].root]
            else:
                known = later if made in computed and is_distinctive(value) else []
            if any(self._agrees(other, node, value) for other in known):
                return True
        return original.is_final(name)

    def _agrees(self, root: str, node: Node, value: Value) -> bool:
        apart = self.distance(root, value) if self.has_form(root, value) else np.inf
        if apart > QUANTISED_DISTANCE:
            return False
        computing = self._converted.computing_node(root)
        is_alike = computing is not None and family(computing) == family(node)
        is_exact = apart <= self._pairs.float_distance(root)
        return is_exact or (is_alike and self._pairs.is_quantised(root))


def _is_same(converted: Node, original: Node) -> bool:
    """Whether two nodes are one. Only its name tells the original's Cast from an inserted one."""
    is_named = bool(original.name) and converted.name == original.name
    return converted.op == original.op and (is_named or original.op != "Cast")


def _weight_count(run: RecordedRun, nodes: list[Node]) -> int:
    """The number of weights that the products among `nodes` read."""
    return sum(
        max(
            (math.prod(run.info(name).shape) for name in node.reads if name in run.constants),
            default=0,
        )
        for node in nodes
        if family(node) in (*PRODUCTS, "Attention") and node.outputs[0] in run.data
    )

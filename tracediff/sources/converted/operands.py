"""What the converted nodes behind one paired tensor really read, and what is wrong with it.

They read rounded copies of the original's operands. The judge replays the original's nodes on those
copies, so that their rounding is no error.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tracediff.core.dtypes import Array, Value, computable
from tracediff.core.errors import OperatorError
from tracediff.core.graph import Node
from tracediff.core.masks import SMALLEST_STAND_IN, is_deep_mask
from tracediff.reference.ops.quantisation import dequantise, dynamic_quantize_linear
from tracediff.reference.readings import rounded_activations
from tracediff.reference.region import run_region
from tracediff.sources.converted.closeness import dissimilarity
from tracediff.sources.converted.counterparts import (
    ConvertedConstant,
    Counterpart,
    find_counterpart,
)
from tracediff.sources.converted.families import family
from tracediff.sources.converted.pairs import Pairs
from tracediff.sources.converted.run import in_type_of, is_reals
from tracediff.sources.converted.weights import underflow

# A faulty weight is proven if a replay with it comes this many times closer than one without.
_CLEARLY_BETTER = 10
# Operators that keep a value away from zero with an epsilon.
_GUARDING = ("Add", "Max", "Clip")


class ConstantFlaw(NamedTuple):
    """A constant that the conversion has changed by more than rounding."""

    reader: Node
    sentence: str
    # The converted model's name for the stored constant, which several nodes may read.
    stored: str
    # False for a constant that underflows, but changes no result on these inputs.
    is_fault: bool = True
    # Whether it has become zero.
    is_flushed: bool = False


class Operands:
    """The operands of the nodes that compute `name` from the paired tensors before it."""

    def __init__(self, pairs: Pairs, name: str) -> None:
        self._pairs, self.name = pairs, name
        original, converted = pairs.original, pairs.converted
        self.nodes = original.region(name, pairs)
        self.converted_nodes = pairs.converted_region(pairs[name].root)
        # The converted nodes that do more than copy. One with a body is left to the nodes inside
        # it.
        self.computing_nodes = [
            node
            for node in self.converted_nodes
            if not converted.copied_from(node.outputs[0]) and not converted.has_inner_nodes(node)
        ]
        # By the original's name for an operand, then by the family of its reader: the values read.
        self._read: dict[str, dict[str, Array]] = {}
        # The converted tensors whose rounding those values include.
        self.accounted: set[str] = set()
        self.flaws: list[ConstantFlaw] = []
        self.constants = list(self._converted_constants())
        self._read_activations()
        self._read_weights()

    def as_read(self, node: Node, name: str, known: Value) -> Value:
        """What the converted form of `node` read for the operand `name`; by default, `known`."""
        forms = self._read.get(name, {})
        value = forms.get(family(node), next(iter(forms.values()), None))
        if value is None or not is_reals(known) or value.shape != known.shape:
            return known
        return in_type_of(value, known)

    @cached_property
    def replayed(self) -> Value:
        """The original's nodes, run on the operands as they were read; None if they cannot run."""
        return self._replay({})

    def _replay(self, changed: Mapping[str, Array]) -> Value:
        pairs, original = self._pairs, self._pairs.original

        def known(name: str) -> Value:
            return (
                in_type_of(pairs.judged(name), original[name]) if name in pairs else original[name]
            )

        def run(node: Node, inputs: list[Value], captured: list[Value]) -> list[Value]:
            read = [
                in_type_of(changed[name], value)
                if name in changed
                else self.as_read(node, name, value)
                for name, value in zip(node.inputs, inputs, strict=True)
            ]
            return original.reference.run_node(node, read, captured)

        try:
            return run_region(self.nodes, run, known, {})[self.name]
        except OperatorError:  # The judge meets the same error, and reports it.
            return None

    def _distance(self, changed: Mapping[str, Array]) -> float:
        """How far the converted tensor is from a replay with some operands changed."""
        pairs, pair, replayed = self._pairs, self._pairs[self.name], self._replay(changed)
        judged = pairs.judged(self.name)
        if pair.grid and is_reals(replayed) and replayed.shape == judged.shape:
            replayed, judged = pair.grid.nearest(replayed), pair.grid.nearest(judged)
        elif is_reals(judged):
            replayed = in_type_of(replayed, judged)
        return dissimilarity(replayed, judged)

    def _read_activations(self) -> None:
        pairs, converted = self._pairs, self._pairs.converted
        for computing in self.computing_nodes:
            for position, own_name in enumerate(computing.inputs):
                if not own_name or own_name in converted.constants:
                    continue
                chain = converted.chain(own_name, pairs.roots)
                name = pairs.roots.get(chain[-1])
                if name is None or not pairs.original.holds_reals(name):
                    continue
                # A reader must use the scale and zero point that made the codes.
                codes, _ = converted.grid_along(chain) or (own_name, None)
                value = converted.floats(codes)
                self.accounted.update(chain)
                forms = self._read.setdefault(name, {})
                forms[family(computing)] = _with_masks_of(pairs.judged(name), value)
                if position == 0 and is_reals(value):
                    forms[family(computing)] = self._as_kernel_rounds(
                        computing, forms[family(computing)]
                    )

    def _as_kernel_rounds(self, computing: Node, value: Array) -> Array:
        """The first operand, rounded as it is by a kernel that quantises its own input."""
        if computing.op in ("DynamicQuantizeMatMul", "DynamicQuantizeLSTM"):
            return dequantise(*dynamic_quantize_linear(value))
        if (
            computing.op != "MatMulNBits"
            or self._pairs.converted.trace.header.producer == "reference"
        ):
            return value
        # `accuracy_level` lets a runtime round it in one of a few ways, or not at all.
        choices = [rounded for _, rounded in rounded_activations(value, computing.attributes)]
        converted, made = self._pairs.converted, computing.outputs[0]

        def misfit(choice: Array) -> float:
            result = converted.rerun([computing], {computing.inputs[0]: choice})[made]
            return dissimilarity(result, converted[made])

        return min([value, *choices], key=misfit) if choices else value

    def _converted_constants(self) -> Iterator[ConvertedConstant]:
        converted = self._pairs.converted
        for computing in self.computing_nodes:
            for position, name in enumerate(computing.inputs):
                if name in converted.constants and (
                    rounded := converted.weight(computing, position)
                ):
                    yield ConvertedConstant(computing, name, rounded)

    def _read_weights(self) -> None:
        original = self._pairs.original
        doubted: dict[str, tuple[Node, Counterpart]] = {}
        underflowed = []
        for node in self.nodes if self.constants else ():
            for name in node.inputs:
                if name not in original.constants or not original.holds_reals(name):
                    continue
                found = find_counterpart(original, node, name, self.nodes, self.constants)
                if found is None:
                    continue
                if found.fault:
                    doubted[name] = node, found
                    continue
                self._accept(node, name, found)
                if lost := underflow(original[name], found.rounded):
                    underflowed.append((node, name, found, lost))
        for name in self._proven_faulty(doubted):
            node, found = doubted[name]
            self._accept(node, name, found)
            self.flaws.append(ConstantFlaw(node, f"{name} {found.fault}", self._stored(found)))
        for node, name, found, lost in underflowed:
            is_flushed = not found.as_read.any()
            is_fault = self._underflow_matters(node, name, is_flushed)
            self.flaws.append(
                ConstantFlaw(node, f"{name} {lost}", self._stored(found), is_fault, is_flushed)
            )

    def _accept(self, node: Node, name: str, found: Counterpart) -> None:
        values = _with_masks_of(self._pairs.original[name], found.as_read)
        self._read.setdefault(name, {})[family(node)] = values
        self.accounted.add(found.constant.name)

    def _proven_faulty(self, doubted: Mapping[str, tuple[Node, Counterpart]]) -> list[str]:
        """Of the weights that look faulty, those that reproduce the converted tensor in a replay.

        Any other was changed on purpose, as when a converter moves a factor from one node to
        another. Then only the node's result is judged.
        """
        if not doubted:
            return []
        judged = self._pairs.judged(self.name)
        rounding = self._pairs.float_distance(self._pairs[self.name].root)
        enough = max(rounding if is_reals(judged) else 0, self._distance({}) / _CLEARLY_BETTER)
        groups = [[name] for name in doubted] + [list(doubted)] * (len(doubted) > 1)
        for names in reversed(groups):
            if self._distance({name: doubted[name][1].as_read for name in names}) <= enough:
                return names
        return []

    def _underflow_matters(self, node: Node, name: str, is_flushed: bool) -> bool:
        """Whether an underflow changes the node's result by half or more.

        An epsilon in an Add, a Max or a Clip may grow, but must not become zero.
        """
        if not is_flushed and node.op in _GUARDING:
            return False
        right, actual = self._replay({name: self._pairs.original[name]}), self.replayed
        if not is_reals(right) or not is_reals(actual) or right.shape != actual.shape:
            return dissimilarity(right, actual) > 0
        with np.errstate(all="ignore"):
            changed = np.isfinite(right) & ~(np.abs(actual - right) <= np.abs(right) / 2)
        return bool(changed.any() if is_flushed else changed.mean() > 0.5)

    def _stored(self, found: Counterpart) -> str:
        return [*self._pairs.converted.back_to_stored(found.constant.name)][-1]


def _with_masks_of(known: Value, read: Value) -> Value:
    """`read`, with `known`'s masks put back where a narrow type could not hold them.

    The judge allows for the values that stand in for such masks.
    """
    if not is_reals(known) or not is_reals(read) or known.shape != read.shape:
        return read
    is_mask = is_deep_mask(computable(known))
    return (
        np.where(is_mask & (read < -SMALLEST_STAND_IN), known, computable(read))
        if is_mask.any()
        else read
    )

"""A converted model's tensors under the original's names.

The judge replays each of the original's nodes on what its converted form really read, so a
conversion's rounding needs no allowance. What a replay cannot show, because it is in the
operands themselves, is judged here: weights against the original's, and ranges against the
values that they must hold.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tracediff.core.dtypes import Value, computable
from tracediff.core.graph import Node
from tracediff.core.source import FULL_RESOLUTION, Resolution, Source, Unjudgeable
from tracediff.models.nodes import all_nodes
from tracediff.sources.converted.converted_run import ConvertedRun
from tracediff.sources.converted.families import family, quantises
from tracediff.sources.converted.operands import ConstantFlaw, Operands
from tracediff.sources.converted.pairing import Pairing
from tracediff.sources.converted.ranges import Ranges
from tracediff.sources.converted.run import RecordedRun, is_reals
from tracediff.sources.converted.unseen_rounding import unseen_rounding

# How many tensors' operands are kept, since the judge asks about one node many times over.
_KEPT = 4


class ConversionFault(NamedTuple):
    """Why a node is a cause whatever it gave: it reads a wrong weight, or a range does not fit."""

    node: Node
    sentence: str
    # The tensor that does not fit its range, if that is the fault.
    out_of_range: str | None = None


class ConvertedSource(Source):
    ran_on_given_inputs = True
    types_are_declared = True

    def __init__(
        self, original: RecordedRun, converted: ConvertedRun, inputs: Mapping[str, str], label: str
    ) -> None:
        """`inputs` gives the converted model's name for each of the original's inputs."""
        pairing = Pairing(original, converted, inputs)
        self.original, self.converted = original, converted
        self.pairs, self.moved = pairing.pairs, pairing.moved
        judged = {
            name: None for name in self.pairs if name not in inputs or name in original.outputs
        }
        super().__init__(judged, label)
        self.ranges = Ranges(self.pairs)
        # These fill as the tensors are judged.
        self.faults: dict[str, ConversionFault] = {}
        self.harmless_flaws: dict[str, ConstantFlaw] = {}
        # The narrow float type that a tensor overflowed, if one did.
        self.overflowed: np.dtype[Any] | None = None
        # A faulty weight or input is blamed on its first reader alone. This gives that node's
        # tensor.
        self._blamed_at: dict[str, str] = {}
        self._first_pair_after = self._first_paired_tensors()
        self._operands = lru_cache(_KEPT)(lambda name: Operands(self.pairs, name))
        self._resolution = lru_cache(_KEPT)(self._find_resolution)

    def _first_paired_tensors(self) -> dict[tuple[str, ...], str]:
        """By each node's outputs, the first paired tensor that it helps to compute."""
        original = self.original
        found: dict[tuple[str, ...], str] = {}
        done: set[str] = set()
        for name in original.producers:
            if name in self.pairs and name not in original.constants:
                for node in original.region(name, self.pairs, done):
                    found.setdefault(node.outputs, name)
                    done.update(node.outputs)
        return found

    def __getitem__(self, name: str) -> Value:
        if self._hides_quantised_nodes(name):
            raise Unjudgeable(
                "it is quantised inside a body, which a runtime does not show; compare without "
                "--runtime"
            )
        return self.pairs.judged(name)

    def _hides_quantised_nodes(self, name: str) -> bool:
        converted = self.converted
        node = converted.producers.get(self.pairs[name].root)
        if node is None or converted.trace.header.producer == "reference":
            return False
        inner = list(all_nodes([converted.reference.definition(node)]))[1:]
        return any(quantises(proto.op_type) for proto in inner)

    def as_read(self, node: Node, name: str, known: Value) -> Value:
        tensor = self._first_pair_after.get(node.outputs)
        if tensor is None or not is_reals(known):
            return known
        return self._operands(tensor).as_read(node, name, known)

    def read_resolution(self, name: str) -> Resolution:
        return FULL_RESOLUTION

    def resolution(self, name: str) -> Resolution:
        return self._resolution(name) if name in self else FULL_RESOLUTION

    def _find_resolution(self, name: str) -> Resolution:
        """The rounding that a replay on the operands as they were read does not include."""
        pair, judged = self.pairs[name], self.pairs.judged(name)
        if not is_reals(judged) or not judged.size:
            return FULL_RESOLUTION
        error: Any = 0.0
        is_computed = self._is_computed(name)
        # An If adds no rounding to a result of its branch that has been judged itself.
        if is_computed and self.original.branch_results.get(name) not in self:
            error = unseen_rounding(self.pairs, self._operands(name))
        if grid := pair.grid:
            rounding = grid.rounding(judged)
            if pair.judged != pair.root or self.converted[pair.root].dtype == grid.codes:
                error = error + rounding
            # Whether a range clips too much is judged on the original's values, in `Ranges`.
            at_limit = (judged <= grid.low + rounding) | (judged >= grid.high - rounding)
            replayed: Value = (
                self._operands(name).replayed if is_computed and at_limit.any() else None
            )
            if is_reals(replayed) and replayed.shape == judged.shape:
                error = error + grid.excess(computable(replayed))
        if not np.any(error):
            return FULL_RESOLUTION
        return Resolution(absolute=float(error) if np.ndim(error) == 0 else error)

    def _is_computed(self, name: str) -> bool:
        return name in self.original.producers and name not in self.original.constants

    def fault_at(self, name: str) -> str | None:
        if name not in self or not self._is_computed(name):
            return None
        for key, fault in self._faults(name, self._operands(name)):
            if self._blamed_at.setdefault(key, name) == name:
                self.faults.setdefault(name, fault)
        return self.faults[name].sentence if name in self.faults else None

    def _faults(self, name: str, operands: Operands) -> Iterator[tuple[str, ConversionFault]]:
        """The faults of a tensor's nodes, each after a key for the weight or tensor at fault."""
        for flaw in operands.flaws:
            if flaw.is_fault:
                yield f"weight {flaw.stored}", ConversionFault(flaw.reader, flaw.sentence)
            else:
                self.harmless_flaws[flaw.reader.outputs[0]] = flaw
        for node in operands.nodes:
            for read in node.inputs:
                if read in self.ranges.faults and read not in self.original.producers:
                    yield read, ConversionFault(node, f"{read} {self.ranges.faults[read]}", read)
        node = operands.nodes[-1]
        if fault := self.ranges.faults.get(name):
            yield name, ConversionFault(node, f"the output {fault}", name)
        yield from self._overflows(name, operands)

    def _overflows(self, name: str, operands: Operands) -> Iterator[tuple[str, ConversionFault]]:
        """The fp16 tensors that become infinite here first: the result, or a copy that is read."""
        converted, roots = self.converted, self.pairs.roots
        copies = [
            self.pairs[name].judged,
            *(read for n in operands.computing_nodes for read in n.reads),
        ]
        for copy in copies:
            if converted.info(copy).dtype != "float16" or copy in converted.constants:
                continue
            tensor = roots.get(converted.chain(copy, roots)[-1])
            if tensor is None or (tensor != name and copy in roots):
                continue
            if np.isfinite(converted[copy]).all():
                continue
            reads = (read for node in operands.converted_nodes for read in node.reads)
            given = (read for read in reads if read in roots and converted.holds_reals(read))
            is_first = all(np.isfinite(converted[read]).all() for read in given)
            if is_first and (fault := self.ranges.overflow(tensor, converted[copy].dtype)):
                self.overflowed = converted[copy].dtype
                subject = "the output" if tensor == name else tensor
                yield tensor, ConversionFault(operands.nodes[-1], f"{subject} {fault}", tensor)

    def maker(self, name: str) -> Node | None:
        if name not in self or not self._is_computed(name):
            return None
        node = self.faults[name].node if name in self.faults else self.computing_node(name)
        return None if node is self.original.producers[name] else node

    def computing_node(self, name: str) -> Node:
        """The original's node that does the work: a Conv, and not the Relu that it swallowed."""
        nodes, own = (
            self.original.region(name, self.pairs),
            self.converted.computing_node(self.pairs[name].root),
        )
        same = (node for node in reversed(nodes) if own and family(node) == family(own))
        return next(same, nodes[-1])

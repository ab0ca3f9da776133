"""A converted model's tensors, seen through the nodes that round them.

A Cast between float types, a QuantizeLinear and a DequantizeLinear each make a *copy* of a
tensor. The tensor at the start of a chain of copies is their *root*.
"""

from __future__ import annotations

from collections.abc import Container, Iterator

import numpy as np

from tracediff.core.dtypes import Value, computable, dtype_named
from tracediff.core.graph import Node
from tracediff.sources.converted.families import COPYING, MOVING
from tracediff.sources.converted.grid import Grid
from tracediff.sources.converted.packing import (
    INTEGER_PRODUCTS,
    RoundedConstant,
    operand_grid,
    output_grid,
    packed_weight,
)
from tracediff.sources.converted.run import RecordedRun


class ConvertedRun(RecordedRun):
    def copied_from(self, name: str) -> str | None:
        """The tensor that `name` is a direct copy of, if it is a copy."""
        node = self.producers.get(name)
        if node is None or node.op not in COPYING or name != node.outputs[0]:
            return None
        if node.op == "Cast" and not (self.holds_reals(name) and self.holds_reals(node.inputs[0])):
            return None
        return node.inputs[0]

    def chain(self, name: str, roots: Container[str] = ()) -> list[str]:
        """`name` and what it is a copy of, back to its root or to one of `roots`."""
        chain = [name]
        while chain[-1] not in roots and (before := self.copied_from(chain[-1])):
            chain.append(before)
        return chain

    def copies(self, name: str) -> Iterator[str]:
        """The direct copies of a tensor, but for those whose scale is chosen as the model runs."""
        for node in self.readers(name):
            if node.op != "DynamicQuantizeLinear" and self.copied_from(node.outputs[0]) == name:
                yield node.outputs[0]

    def passed_on(self, name: str) -> str:
        """The copy that later nodes work on: the tensor itself if any of them reads that."""
        while name not in self.outputs and (copies := list(self.copies(name))):
            # The owner of a body counts as a reader of whatever the body reads.
            if len(copies) < sum(name in node.inputs for node in self.readers(name)):
                break
            name = copies[0]
        return name

    def grid_of(self, name: str) -> Grid | None:
        """The grid of a tensor of codes, by the node that made them or else by their readers."""
        if not self._may_be_codes(name):
            return None
        made = name
        while (node := self.producers.get(made)) and made not in self.constants:
            if made == node.outputs[0] and (grid := output_grid(self, node)):
                return grid if made == name or not grid.scale.ndim else None
            if node.op not in MOVING:
                return None
            made = node.inputs[0]
        return self._grid_as_read(name)

    def _may_be_codes(self, name: str) -> bool:
        dtype = self.info(name).dtype
        return dtype.startswith(("int", "uint", "float8", "float4")) and "64" not in dtype

    def _grid_as_read(self, name: str) -> Grid | None:
        for node in self.readers(name):
            if name in node.inputs and (grid := operand_grid(self, node, node.inputs.index(name))):
                return grid
            if node.op in MOVING and node.inputs[0] == name:
                grid = self._grid_as_read(node.outputs[0])
                # Rows of a table keep the scales of its columns.
                if grid and grid.scale.ndim <= (node.op == "Gather"):
                    return grid
        return None

    def floats(self, name: str) -> Value:
        """A tensor's value; for codes, what they stand for."""
        grid = self.grid_of(name)
        return grid.dequantize(self[name]) if grid else self[name]

    def grid_along(self, chain: list[str]) -> tuple[str, Grid] | None:
        """The last codes in a chain of copies, and their grid."""
        return next(((name, grid) for name in chain if (grid := self.grid_of(name))), None)

    def computing_node(self, name: str) -> Node | None:
        """The node that computes a tensor.

        An integer product is followed by a Cast, a Mul and perhaps an Add, and counts for all of
        them.
        """
        node = step = self.producers.get(name)
        for op in ("Add", "Mul", "Cast"):
            if step and step.op == op:
                step = self.producers.get(step.inputs[0])
        if step is None or node is None or step.op not in INTEGER_PRODUCTS:
            return node
        return step if node.op == "Mul" or (node.op, step.op) == ("Add", "ConvInteger") else node

    def weight(self, node: Node, position: int) -> RoundedConstant | None:
        """A constant operand as the floats that it stands for, if it stands for any."""
        name = node.inputs[position]
        if packed := packed_weight(self, node, position):
            return packed
        if self._may_be_codes(name):
            grid = operand_grid(self, node, position)
            if grid is None and node.op in MOVING and position == 0:
                grid = self._grid_as_read(name)
            return RoundedConstant(grid.dequantize(self[name]), grid) if grid else None
        return self._restored(name) if self.holds_reals(name) else None

    def _restored(self, name: str) -> RoundedConstant:
        """A float constant, with the narrow type or the grid that nodes have restored it from."""
        values, grid = self[name], None
        for step in self.back_to_stored(name):
            node = self.producers.get(step)
            if node and node.op == "Cast" and self.holds_reals(node.inputs[0]):
                before = dtype_named(self.info(node.inputs[0]).dtype)
                values = values.astype(before) if before.itemsize < values.itemsize else values
            elif node and node.op not in MOVING and node.op != "Cast":
                grid = self._dequantising_grid(node)
                if grid and step not in self.chain(name):
                    grid = self._moved_grid(grid, step, name)
                break
        return RoundedConstant(values, grid)

    def _dequantising_grid(self, node: Node) -> Grid | None:
        """The grid of a DequantizeLinear, also if it is written out as Cast, Sub and Mul."""
        if node.op == "DequantizeLinear":
            return operand_grid(self, node, 0)
        step, zero = self.producers.get(node.inputs[0]) if node.op == "Mul" else None, np.zeros(())
        if step and step.op == "Sub":
            zero, step = self[step.inputs[1]], self.producers.get(step.inputs[0])
        if step is None or step.op != "Cast" or not self._may_be_codes(step.inputs[0]):
            return None
        scale, codes = self[node.inputs[1]], self[step.inputs[0]]
        return Grid(scale.astype(np.float32), zero.astype(np.float32), codes.dtype)

    def _moved_grid(self, grid: Grid, start: str, end: str) -> Grid:
        """The grid of `start`, moved as its elements are on their way to `end`."""
        back_to_stored = list(self.back_to_stored(end))
        nodes = [
            self.producers[name] for name in reversed(back_to_stored[: back_to_stored.index(start)])
        ]
        return grid.rearranged(
            lambda values: computable(self.rerun(nodes, {start: values})[end]),
            self.info(start).shape,
        )

    def back_to_stored(self, name: str) -> Iterator[str]:
        """A constant, then its node's first input, and so on back to the one that is stored."""
        yield name
        while (node := self.producers.get(name)) and node.reads:
            name = node.reads[0]
            yield name

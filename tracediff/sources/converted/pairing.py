"""Which of the converted model's tensors stands for each of the original's."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tracediff.core.dtypes import is_float, is_floats
from tracediff.core.graph import Node
from tracediff.core.scan import scan
from tracediff.sources.converted.tensors import Converted, Stored, readers_of
from tracediff.trace.reader import Trace

# A name has changed its meaning if it lies this many times closer to a later tensor.
_CLEARLY_CLOSER = 2


class TensorPairing:
    """Pairs by name, then by the name of the node, and checks that names kept their meaning."""

    def __init__(self, trace: Trace, converted: Converted) -> None:
        self._trace, self._converted = trace, converted
        self.nodes = [node for node in trace.nodes if not node.scope]
        self.readers = readers_of(self.nodes)
        # Names that an optimiser kept for a later tensor, with the original's name for that one.
        self.moved: dict[str, str] = {}
        self.tensors: dict[str, Stored] = {}
        # The converted model's own name for each paired tensor.
        self.names: dict[str, str] = {}
        for name, own_name in self._candidates():
            stored = converted.find(own_name) if name not in self.tensors else None
            if stored and (name in trace.outputs or self._has_form_of(name, stored)):
                self.tensors[name], self.names[name] = stored, own_name
        for name in list(self.tensors):
            self._follow_fusion(name)
        for name, stored in list(self.tensors.items()):
            # Codes alone cannot show what a quantiser has clipped ahead of a Relu.
            if stored.grid and not stored.raw and self.clipped_into(name) in self.tensors:
                del self.tensors[name], self.names[name]

    def sole_reader(self, name: str) -> Node | None:
        readers = self.readers.get(name, ())
        return readers[0] if len(readers) == 1 and name not in self._trace.outputs else None

    def clipped_into(self, name: str) -> str | None:
        """The output of the Relu or Clip that is the tensor's only reader."""
        reader = self.sole_reader(name)
        clips = reader is not None and reader.op in ("Relu", "Clip") and reader.inputs[0] == name
        return reader.outputs[0] if reader and clips else None

    def is_rescaled(self, node: Node) -> bool:
        """Whether a factor after the node has vanished, and so may be folded into its weight."""
        reader = self.sole_reader(node.outputs[0])
        scales = reader is not None and reader.op in ("BatchNormalization", "Mul", "Div")
        return scales and node.outputs[0] not in self.tensors

    def counterpart(self, node: Node) -> Node | None:
        """The converted node that does this node's work, and perhaps that of the next ones."""
        made = node.outputs[0]
        chain = [made] if made in self.tensors else [*self._vanished_after(made, through=True)]
        stored = self.tensors.get(chain[-1]) if chain else None
        maker = self._converted.maker(stored) if stored else None
        return maker if maker and maker.op == node.op else None

    def op_making(self, name: str) -> str:
        """The operator that computes the tensor in the converted model, if one does."""
        maker = self._converted.maker(self.tensors[name]) if name in self.tensors else None
        return maker.op if maker else ""

    def _candidates(self) -> Iterator[tuple[str, str]]:
        """The original's names with the converted model's, best guesses first."""
        trace, model = self._trace, self._converted.model
        names = [name for node in self.nodes for name in node.outputs if name]
        yield from zip(names, names, strict=True)
        if len(model.outputs) == len(trace.outputs):
            pairs = zip(trace.outputs, model.outputs, strict=True)
            yield from (pair for pair in pairs if pair[1] not in trace)
        by_name = {(node.name, node.op): node for node in model.nodes if node.name}
        taken = {stored.raw or stored.name for stored in self.tensors.values()}
        for node in self.nodes:
            if same := by_name.get((node.name, node.op)):
                for name, own_name in zip(node.outputs, same.outputs, strict=False):
                    if name and own_name and own_name not in trace and own_name not in taken:
                        yield name, own_name

    def _has_form_of(self, name: str, stored: Stored) -> bool:
        """An optimiser may reuse an inner name for another layout. Later tensors show a bug."""
        value, info = self._converted.values[stored.name], self._trace.info(name)
        readers = self.readers.get(name, ())
        if not isinstance(value, np.ndarray):
            return not info.is_tensor
        if any(node.op == "Reshape" and node.inputs[1:] == (name,) for node in readers):
            # An optimiser spells the same shape with 0 and -1.
            return np.array_equal(value, self._trace[name])
        floats = bool(stored.grid) or is_float(value.dtype)
        return value.shape == info.shape and floats == is_floats(self._trace[name])

    def _follow_fusion(self, name: str) -> None:
        """A Conv that swallowed a BatchNormalization or a Relu may keep its own output's name."""
        later = list(self._vanished_after(name))
        if not later or not is_floats(self._trace[name]):
            return
        value = self._converted.read(self.tensors[name])
        errors = {other: scan(self._trace[other], value).error_square for other in (name, *later)}
        closest = min(errors, key=errors.__getitem__)
        if errors[closest] * _CLEARLY_CLOSER**2 < errors[name]:
            self.tensors[closest] = self.tensors.pop(name)
            self.names[closest] = self.names.pop(name)
            self.moved[name] = closest

    def _vanished_after(self, name: str, through: bool = False) -> Iterator[str]:
        """The chain of unpaired tensors of one form after `name`; `through` adds the next one."""
        info = self._trace.info(name)
        while (reader := self.sole_reader(name)) and reader.outputs[0] in self._trace:
            name = reader.outputs[0]
            if self._trace.info(name) != info or (name in self.tensors and not through):
                return
            yield name
            if name in self.tensors:
                return

"""A converted model's tensors, seen through the nodes that the converter inserted."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from tracediff.core.dtypes import Array, Value, is_floats
from tracediff.core.graph import Node
from tracediff.models.model import Model
from tracediff.sources.converted.grid import Grid

# onnxruntime's operators that quantise their first input to uint8.
_QUANTISING = ("DynamicQuantizeMatMul", "DynamicQuantizeLSTM")


class Stored(NamedTuple):
    """Where the converted model holds one of the original's tensors."""

    # The value that later nodes read: floats, or the codes of `grid`.
    name: str
    grid: Grid | None = None
    # The value before it was quantised.
    raw: str | None = None


def readers_of(nodes: Iterable[Node]) -> dict[str, list[Node]]:
    """The nodes that read each tensor's values, as opposed to its shape."""
    readers = defaultdict(list)
    for node in nodes:
        if node.op not in ("Shape", "Size"):
            for name in dict.fromkeys(node.reads):
                readers[name].append(node)
    return dict(readers)


class Converted:
    """`original` holds the original's names: a node that touches another name is new."""

    def __init__(self, model: Model, tensors: dict[str, Value], original: Container[str]) -> None:
        self.model = model
        self.values: Mapping[str, Value] = ChainMap(tensors, model.weights)  # type: ignore[arg-type]
        self.producers = {name: node for node in model.nodes for name in node.outputs if name}
        self._readers = readers_of(model.nodes)
        self._original = original
        self._outputs = set(model.outputs)
        self.is_quantised = any("quantize" in node.op.lower() for node in model.nodes)
        self.is_narrowed = any(
            is_floats(value) and value.itemsize < 4 for value in tensors.values()
        )

    def find(self, name: str) -> Stored | None:
        """The form of `name` that the rest of the model works on."""
        if name not in self.values:
            return self._by_convention(name)
        producer = self.producers.get(name)
        if producer and producer.inputs and producer.inputs[0] not in self._original:
            before = producer.inputs[0]
            if producer.op == "DequantizeLinear" and before in self.values:
                quantizer = self.producers.get(before)
                if quantizer and quantizer.op == "QuantizeLinear":
                    return Stored(name, self._grid(quantizer), quantizer.inputs[0])
                return Stored(name, self._grid(producer))
            if producer.op == "Cast" and self._is_narrower(before, name):
                return Stored(before)
        forms = self.read_forms(name)
        if name in self._outputs or not forms or len(forms) < len(self._readers[name]):
            return Stored(name)
        return forms[0]

    def read_forms(self, name: str) -> list[Stored]:
        """The rounded copies of `name` that inserted nodes make for their readers."""
        forms = []
        for node in self._readers.get(name, ()):
            made = node.outputs[0]
            if node.inputs[:1] != (name,) or made not in self.values:
                continue
            if node.op == "Cast" and made not in self._original and self._is_narrower(made, name):
                forms.append(Stored(made))
            elif node.op == "QuantizeLinear" and made not in self._original:
                restored = (n for n in self._readers.get(made, ()) if n.op == "DequantizeLinear")
                read = next((n.outputs[0] for n in restored if n.outputs[0] in self.values), made)
                forms.append(Stored(read, self._grid(node), name))
        return forms

    def dynamic_error(self, name: str) -> Array | None:
        """What quantising adds to `name`, if a node quantises it to uint8 as it runs."""
        value: Value = self.values.get(name)
        for node in self._readers.get(name, ()):
            is_new = node.op == "DynamicQuantizeLinear" and node.outputs[0] not in self._original
            if (is_new or node.op in _QUANTISING) and node.inputs[0] == name and is_floats(value):
                step = (value.max(initial=0) - value.min(initial=0)) / 255
                return np.rint(value / step) * step - value if 0 < step < np.inf else None
        return None

    def read(self, stored: Stored) -> Value:
        value = self.values[stored.name]
        if stored.grid and value.dtype == stored.grid.codes:
            return stored.grid.dequantize(value)
        return value

    def maker(self, stored: Stored) -> Node | None:
        """The node that computed the tensor, before any rounding."""
        node = self.producers.get(stored.raw or stored.name)
        if node and node.op == "Cast" and node.outputs[0] not in self._original:
            return self.producers.get(node.inputs[0])
        return node

    def _by_convention(self, name: str) -> Stored | None:
        """onnxruntime's quantiser keeps x as x_quantized, with x_scale and x_zero_point."""
        codes = f"{name}_quantized"
        if codes not in self.values:
            return None
        operands = (f"{name}_scale", f"{name}_zero_point")
        for node in self._readers.get(codes, ()):
            if node.op == "DequantizeLinear":
                return Stored(codes, self._grid(node))
            if node.op.startswith(("QLinear", "QGemm")):
                operands = node.inputs[node.inputs.index(codes) + 1 :][:2]  # type: ignore[assignment]
        if len(operands) < 2 or operands[0] not in self.values:
            return None
        scale, zero = self.values[operands[0]], self.values.get(operands[1])
        shape = self.values[codes].shape
        axes = [axis for axis, size in enumerate(shape) if size == scale.size]
        if scale.size > 1 and not axes:
            return None
        # Channels come last in a matrix, and first in a convolution's weight.
        axis = (axes[-1] if len(shape) == 2 else axes[0]) if axes else 0
        return Stored(codes, Grid.of(self.values[codes], scale, zero, axis, 0))

    def _grid(self, node: Node) -> Grid | None:
        """None if a runtime withheld the codes or the scale."""
        codes = node.outputs[0] if node.op == "QuantizeLinear" else node.inputs[0]
        scale, zero = (self.values.get(name) for name in (*node.inputs, "")[1:3])
        if scale is None or codes not in self.values:
            return None
        axis, block = node.attributes.get("axis", 1), node.attributes.get("block_size", 0)
        return Grid.of(self.values[codes], scale, zero, axis, block)

    def _is_narrower(self, name: str, than: str) -> bool:
        one, other = self.values.get(name), self.values.get(than)
        return is_floats(one) and is_floats(other) and one.itemsize < other.itemsize  # type: ignore[union-attr]


def as_float32(value: Array) -> Array:
    return value if value.dtype == np.float64 else value.astype(np.float32, copy=False)

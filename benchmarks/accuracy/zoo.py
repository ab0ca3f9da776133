"""Two small models with the operators of known bugs that the real models lack."""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class _Builder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self._random = np.random.default_rng(0)

    def weight(self, *shape: int) -> np.ndarray:
        deviation = max(np.prod(shape[1:]), 8) ** -0.5
        return self._random.normal(0, deviation, shape).astype(np.float32)

    def add(self, op: str, *inputs: Any, **attributes: Any) -> str:
        name = f"{op.lower()}{len(self.nodes)}"
        names = [value if isinstance(value, str) else self._held(value) for value in inputs]
        self.nodes.append(helper.make_node(op, names, [f"{name}_out"], name, **attributes))
        return f"{name}_out"

    def model(self, name: str, outputs: list[str], opset: int) -> onnx.ModelProto:
        image = helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 4, 20, 20])
        declared = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, name, [image], declared, self.weights)
        opsets = [helper.make_opsetid("", opset)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
        return onnx.shape_inference.infer_shapes(model)

    def _held(self, value: Any) -> str:
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        self.weights.append(numpy_helper.from_array(array, f"weight{len(self.weights)}"))
        return self.weights[-1].name


def recent_zoo() -> onnx.ModelProto:
    builder = _Builder()
    add, weight = builder.add, builder.weight
    x = add("Conv", "image", weight(16, 4, 3, 3), weight(16), pads=[1, 1, 1, 1])
    x = add("BatchNormalization", x, 1 + weight(16), weight(16), weight(16), 1 + weight(16) ** 2)
    x = add("AveragePool", add("Relu", x), kernel_shape=[3, 3], pads=[1, 1, 1, 1], strides=[2, 2])
    x = add("Pad", add("Gelu", x, approximate="tanh"), [0, 0, 2, 2, 0, 0, 2, 2], mode="reflect")
    x = add("DepthToSpace", add("Conv", x, weight(32, 16, 3, 3)), blocksize=2, mode="CRD")
    x = add("Resize", x, "", np.float32([1, 1, 0.5, 0.5]), mode="nearest")
    x = add("Resize", x, "", np.float32([1, 1, 2, 2]), mode="linear")
    x = add("InstanceNormalization", x, 1 + weight(8), weight(8))
    # Halves, and negative integers.
    halves = add("Div", add("Floor", add("Mul", x, 8.0)), 2.0)
    remainder = add("Mod", add("Cast", add("Round", halves), to=TensorProto.INT64), 3)
    steps = add("Reshape", add("Tanh", add("Pow", x, 3.0)), [24, 1, 192])
    gates = weight(48, 192)[None], weight(48, 16)[None], weight(96)[None]
    states = add("GRU", steps, *gates, hidden_size=16, linear_before_reset=1)
    x = add("LayerNormalization", add("Reshape", states, [24, 16]), 1 + weight(16), weight(16))
    return builder.model(
        "recent", [add("Gemm", x, weight(16, 16), weight(16), alpha=0.5), remainder], 20
    )


def old_zoo() -> onnx.ModelProto:
    builder = _Builder()
    add, weight = builder.add, builder.weight
    # Nothing reads this one, since reading its pads in another order changes its shape.
    uneven = add("Conv", "image", weight(8, 4, 3, 3), pads=[1, 0, 2, 1])
    x = add("Conv", "image", weight(8, 4, 3, 3), weight(8), pads=[1, 1, 1, 1])
    x = add("Sub", add("Erf", x), add("ReduceMean", x, axes=[1]))
    return builder.model("old", [add("Softmax", x, axis=1), uneven], 11)


def plain_zoo() -> onnx.ModelProto:
    """Only operators that every runtime has, with convolutions wide enough for Winograd."""
    builder = _Builder()
    add, weight = builder.add, builder.weight
    same = {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}
    stem = add("Relu", add("Conv", "image", weight(32, 4, 3, 3), weight(32), **same))
    x = add("Relu", add("Conv", stem, weight(32, 32, 3, 3), weight(32), **same))
    x = add("Add", add("Conv", x, weight(32, 32, 3, 3), weight(32), **same), stem)
    x = add("MaxPool", add("Mul", x, add("Sigmoid", x)), strides=[2, 2], **same)
    x = add("Conv", x, weight(32, 1, 3, 3), weight(32), group=32, **same)
    x = add("Tanh", add("Conv", x, weight(24, 32, 1, 1), weight(24), kernel_shape=[1, 1]))
    return builder.model("plain", [add("Softmax", add("AveragePool", x, **same), axis=1)], 17)

"""The built-in model: ResNet-18's graph, with seeded weights in place of trained ones."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper

from tracediff.core.dtypes import Array

DESCRIPTION = "ResNet-18, with seeded, untrained weights"
_WIDTHS = (64, 128, 256, 512)
_CLASSES = 1000


def build_resnet18() -> ModelProto:
    """Each node's output bears the node's name, but for the last: `logits`."""
    net = _Builder()
    x = net.convolve("input", "conv1", "bn1", 3, _WIDTHS[0], kernel=7, stride=2)
    x = net.add("Relu", "relu", x)
    x = net.add("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    channels = _WIDTHS[0]
    for layer, width in enumerate(_WIDTHS, 1):
        x = _block(net, f"layer{layer}_0", x, channels, width)
        x = _block(net, f"layer{layer}_1", x, width, width)
        channels = width
    x = net.add("Flatten", "flatten", net.add("GlobalAveragePool", "avgpool", x))
    weight = net.weight("fc.weight", net.centred(channels**-0.5, _CLASSES, channels))
    bias = net.weight("fc.bias", net.centred(0.1, _CLASSES))
    graph = net.model.graph
    graph.node.append(helper.make_node("Gemm", [x, weight, bias], ["logits"], "fc", transB=1))
    graph.input.append(helper.make_tensor_value_info("input", TensorProto.FLOAT, [1, 3, 224, 224]))
    graph.output.append(helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, _CLASSES]))
    return net.model


def _block(net: _Builder, name: str, x: str, channels: int, width: int) -> str:
    stride = 1 if channels == width else 2
    y = net.convolve(x, f"{name}/conv1", f"{name}/bn1", channels, width, kernel=3, stride=stride)
    y = net.add("Relu", f"{name}/relu1", y)
    # A weak branch keeps the sum from growing block by block.
    y = net.convolve(y, f"{name}/conv2", f"{name}/bn2", width, width, kernel=3, gain=0.35)
    if stride > 1:
        shortcut = f"{name}/downsample"
        x = net.convolve(x, shortcut, f"{shortcut}_bn", channels, width, kernel=1, stride=stride)
    return net.add("Relu", f"{name}/relu", net.add("Add", f"{name}/add", y, x))


class _Builder:
    def __init__(self) -> None:
        # An opset and a file version that even old runtimes load.
        self.model = ModelProto(ir_version=7, producer_name="tracediff", doc_string=DESCRIPTION)
        self.model.opset_import.add(domain="", version=14)
        self.model.graph.name = "resnet18"
        self._random = np.random.default_rng(18)

    def add(self, op: str, name: str, *inputs: str, **attributes: Any) -> str:
        self.model.graph.node.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def weight(self, name: str, values: Array) -> str:
        tensor = self.model.graph.initializer.add(name=name, data_type=TensorProto.FLOAT)
        tensor.dims.extend(values.shape)
        tensor.raw_data = values.astype("<f4", copy=False).tobytes()
        return name

    def centred(self, deviation: float, *shape: int) -> Array:
        """Uniform numbers, which are drawn several times faster than normal ones."""
        values = self._random.random(shape, np.float32)
        values -= 0.5
        values *= deviation * math.sqrt(12)
        return values

    def convolve(
        self,
        x: str,
        name: str,
        norm_name: str,
        channels: int,
        width: int,
        kernel: int,
        stride: int = 1,
        gain: float = 1.0,
    ) -> str:
        """A Conv and its BatchNormalization, whose statistics fit what the Conv puts out."""
        # Channels differ in spread, as trained ones do, so that a mixed-up channel shows.
        spread = 0.5 + self.centred(0.15, width)
        filters = self.centred(
            math.sqrt(2 / (channels * kernel**2)), width, channels, kernel, kernel
        )
        filters *= spread[:, None, None, None]
        x = self.add(
            "Conv",
            name,
            x,
            self.weight(f"{name}.weight", filters),
            kernel_shape=[kernel] * 2,
            strides=[stride] * 2,
            pads=[kernel // 2] * 4,
        )
        statistics = {
            "scale": gain * (0.8 + self.centred(0.1, width)),
            "bias": self.centred(0.1, width),
            "mean": spread * self.centred(0.1, width),
            "var": spread * spread,
        }
        names = [self.weight(f"{norm_name}.{key}", values) for key, values in statistics.items()]
        return self.add("BatchNormalization", norm_name, x, *names, epsilon=1e-5)

"""A small ONNX backend in numpy, with two bugs for docs/tutorial.md to find."""

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view


def windows(x, kernel_shape, pads, strides, fill):
    top, left, bottom, right = pads
    padded = np.pad(x, [(0, 0), (0, 0), (top, bottom), (left, right)], constant_values=fill)
    return sliding_window_view(padded, kernel_shape, (2, 3))[:, :, :: strides[0], :: strides[1]]


def conv(x, weight, *, kernel_shape, pads=(0, 0, 0, 0), strides=(1, 1)):
    patches = windows(x, kernel_shape, pads, strides, fill=0)
    return np.einsum("nchwij,fcij->nfhw", patches, weight, optimize=True)


def max_pool(x, *, kernel_shape, pads=(0, 0, 0, 0), strides=(1, 1)):
    return windows(x, kernel_shape, pads, strides, fill=0).max(axis=(4, 5))


def batch_normalization(x, *weights, epsilon=1e-5):
    scale, bias, mean, variance = (each.reshape(-1, 1, 1) for each in weights)
    return (x - mean) / np.sqrt(variance + 1e-3) * scale + bias


KERNELS = {
    "Add": np.add,
    "BatchNormalization": batch_normalization,
    "Conv": conv,
    "Flatten": lambda x, axis=1: x.reshape(np.prod(x.shape[:axis], dtype=int), -1),
    "Gemm": lambda a, b, c, transB=0: a @ (b.T if transB else b) + c,
    "GlobalAveragePool": lambda x: x.mean(axis=(2, 3), keepdims=True),
    "MaxPool": max_pool,
    "Relu": lambda x: np.maximum(x, 0),
}


def load(model_path):
    """Load a model, and return a function from its inputs to its outputs."""
    graph = onnx.load(model_path).graph
    weights = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}

    def run(inputs):
        tensors = {**weights, **inputs}
        for node in graph.node:
            attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
            operands = [tensors[name] for name in node.input]
            (output,) = node.output
            tensors[output] = KERNELS[node.op_type](*operands, **attributes)
        return {each.name: tensors[each.name] for each in graph.output}

    return run

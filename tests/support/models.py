"""Small models for tests."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

node = helper.make_node


def make_model(nodes, feeds, outputs=None, weights=None, opset=20, domains=(), functions=()):
    """A model with inputs like `feeds`. By default, its outputs are those of the last node."""
    graph = helper.make_graph(
        nodes,
        "test",
        [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape
            )
            for name, value in feeds.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in outputs or filter(None, nodes[-1].output)],
        [numpy_helper.from_array(np.asarray(v), name) for name, v in (weights or {}).items()],
    )
    opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(d, 1) for d in domains)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10, functions=functions)
    return onnx.shape_inference.infer_shapes(model)


def normal(*shape, seed=0, scale=1.0, dtype=np.float32):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(dtype)


def small_cnn():
    """A model and its feeds. Each node is named after its output, less `_out`."""
    feeds = {"image": normal(1, 3, 12, 10)}
    weights = {
        "w1": normal(8, 3, 3, 3, seed=1, scale=0.3),
        "b1": normal(8, seed=2, scale=0.1),
        "w2": normal(8, 8, 3, 3, seed=3, scale=0.15),
        "b2": normal(8, seed=4, scale=0.1),
        "w3": normal(5, 8, seed=5, scale=0.3),
        "b3": normal(5, seed=6, scale=0.1),
    }

    def step(op, name, *inputs, **attributes):
        return node(op, list(inputs), [f"{name}_out"], name=name, **attributes)

    nodes = [
        step("Conv", "conv1", "image", "w1", "b1", pads=[1, 1, 1, 1]),
        step("Relu", "relu1", "conv1_out"),
        step("MaxPool", "pool", "relu1_out", kernel_shape=[2, 2], strides=[2, 2]),
        step("Conv", "conv2", "pool_out", "w2", "b2", pads=[1, 1, 1, 1]),
        step("Add", "add", "conv2_out", "pool_out"),
        step("Tanh", "tanh", "add_out"),
        step("GlobalAveragePool", "average", "tanh_out"),
        step("Flatten", "flatten", "average_out"),
        step("Gemm", "dense", "flatten_out", "w3", "b3", transB=1),
        step("Softmax", "softmax", "dense_out"),
    ]
    return make_model(nodes, feeds, weights=weights), feeds

"""Runtimes that cannot run some nodes, built on onnxruntime. `--runtime` finds them by name."""

import os
import sys
import time

import onnx

from tests.support.backend import run_onnxruntime

TROUBLES = {
    "refuse": lambda op: _raise(NotImplementedError(f"no kernel for {op}")),
    "mute": lambda op: _raise(RuntimeError("error 17")),
    "panic": lambda op: _raise(type("PanicException", (BaseException,), {})("index out of bounds")),
    "abort": lambda op: (print("heap corrupted", file=sys.stderr, flush=True), os.abort()),
    "hang": lambda op: time.sleep(1000),
}


def _raise(error):
    raise error


def load(path, **troubles):
    """Settings such as `MaxPool=refuse` or `Tanh=wrong` hold at any depth of the model."""
    model = onnx.load(path)
    for nodes in _node_lists(model):
        for node in list(nodes):
            if troubles.get(node.op_type) == "wrong":
                node.op_type = {"Tanh": "Softsign", "Sin": "Cos", "Flatten": "Identity"}[
                    node.op_type
                ]
            elif node.op_type in troubles:
                TROUBLES[troubles[node.op_type]](node.op_type)
    return lambda feeds: run_onnxruntime(model, feeds)


def _node_lists(model):
    pending = [model.graph.node, *(function.node for function in model.functions)]
    while pending:
        yield (nodes := pending.pop())
        pending += [a.g.node for node in nodes for a in node.attribute if a.HasField("g")]


def floats_only(path, **troubles):
    """Takes and gives nothing but typed float32 tensors of known shape."""
    graph = onnx.load(path).graph
    for value in (*graph.input, *graph.output):
        tensor = value.type.tensor_type
        if tensor.elem_type != onnx.TensorProto.FLOAT or not tensor.HasField("shape"):
            raise TypeError("unsupported tensor")
    return load(path, **troubles)


def without_shapes(path, **troubles):
    run = load(path, **troubles)
    return lambda feeds: {name: value.ravel() for name, value in run(feeds).items()}


def stale_shape(path):
    """Keeps what a Shape gave in the first run."""
    model = onnx.load(path)
    outputs = [value.name for value in model.graph.output]

    def run(feeds):
        for node in [node for node in model.graph.node if node.op_type == "Shape"]:
            if node.output[0] not in outputs:
                model.graph.output.add(name=node.output[0])
            first = run_onnxruntime(model, feeds)[node.output[0]]
            value = onnx.numpy_helper.from_array(first)
            node.CopyFrom(onnx.helper.make_node("Constant", [], node.output, value=value))
        del model.graph.value_info[:]
        return {name: v for name, v in run_onnxruntime(model, feeds).items() if name in outputs}

    return run


def crashes_later(path):
    run, count = load(path), iter(range(3))
    return lambda feeds: run(feeds) if next(count, None) is not None else os.abort()

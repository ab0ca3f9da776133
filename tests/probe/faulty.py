"""Runtimes on onnxruntime whose faults are dormant: plain random inputs do not show them."""

import os
import time

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support.backend import run_backend, run_onnxruntime
from tracediff.backends.plug_in import load_function

correct = load_function("onnxruntime,optimize=none")


def with_faults(**by_operator):
    """Each fault is `fault(right_value, *inputs, **attributes)`."""

    def load(path):
        model = onnx.load(path)
        faults = {
            node.output[0]: _with_attributes(by_operator[node.op_type], node)
            for node in model.graph.node
            if node.op_type in by_operator
        }
        if not faults:
            return correct(path)
        names = [output.name for output in model.graph.output]

        def run(feeds):
            with np.errstate(all="ignore"):
                tensors = run_backend(model, feeds, faults)
            return {name: tensors[name] for name in names}

        return run

    return load


def _with_attributes(fault, node):
    attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    return lambda *values: fault(*values, **attributes)


def negative_is_zero(right, data, indices, axis=0):
    return np.take(data, np.maximum(indices, 0), axis)


def refuse(*values, **attributes):
    raise NotImplementedError("no such operator here")


def _abort_on_empty(right, x):
    return right if x.size else os.abort()


def _sleep_on_int8(right, x):
    time.sleep(60 * (x.dtype == np.int8 and x.ndim > 0))
    return right


def _allocate_on_int8(right, x):
    held = []
    while x.dtype == np.int8 and len(held) < 100:
        held.append(np.ones(2**20))
        time.sleep(0.05)
    return right


allocates = with_faults(Neg=_allocate_on_int8)
gather = with_faults(Gather=negative_is_zero)
aborts = with_faults(Relu=_abort_on_empty)
sleeps = with_faults(Neg=_sleep_on_int8)


def first_bias_only(path):
    """Folds an Add of a constant into the MatMul before it, and takes any bias for one a column."""
    model = onnx.load(path)
    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    products = {node.output[0] for node in graph.node if node.op_type == "MatMul"}
    for node in graph.node:
        if node.op_type == "Add" and node.input[0] in products and node.input[1] in weights:
            bias = numpy_helper.to_array(weights[node.input[1]])
            if bias.ndim == 2 and bias.shape[1] == 1:
                weights[node.input[1]].CopyFrom(numpy_helper.from_array(bias.T, node.input[1]))
    return lambda feeds: run_onnxruntime(model, feeds)


def merges_like_nodes(path):
    """Takes two LeakyRelu nodes of one model to have the same alpha."""
    model = onnx.load(path)
    nodes = [node for node in model.graph.node if node.op_type == "LeakyRelu"]
    for node in nodes[1:]:
        del node.attribute[:]
        node.attribute.extend(nodes[0].attribute)
    return lambda feeds: run_onnxruntime(model, feeds)


def holds_int32(path):
    run = correct(path)

    def narrowed(value):
        return value.astype(np.int32).astype(np.int64) if value.dtype == np.int64 else value

    return lambda feeds: run({name: narrowed(value) for name, value in feeds.items()})

"""A real backend for tests: onnxruntime, one node at a time, with faults planted between."""

from urllib.parse import quote

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper


def run_onnxruntime(model, feeds):
    """The graph's outputs by name, with optimisations off."""
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def run_backend(model, feeds, faults=None):
    """Every node's outputs. `faults` maps a tensor's name to `fault(right_value, *node_inputs)`.

    Later nodes compute on the faulty values, as in a real backend. Subgraphs must not read
    outer tensors.
    """
    values = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    values |= feeds
    tensors = {}
    for node in model.graph.node:
        inputs = {name: values[name] for name in node.input if name}
        graph = helper.make_graph(
            [node],
            "node",
            [
                helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
                for n, v in inputs.items()
            ],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        alone = helper.make_model(
            graph, opset_imports=model.opset_import, ir_version=10, functions=model.functions
        )
        for name, value in run_onnxruntime(alone, inputs).items():
            if name in (faults or {}):
                value = np.asarray(faults[name](value.copy(), *map(values.get, node.input)))
            values[name] = tensors[name] = value
    return tensors


def write_dump(folder, tensors):
    """One .npy file a tensor, named so that no two collide."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in tensors.items():
        np.save(folder / f"{quote(name, safe='')}.npy", value)
    return folder

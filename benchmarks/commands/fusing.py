"""A plug-in with a faulty fusion: a Relu or Erf is 10% too large unless its input is exposed."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


def load(path):
    model = onnx.load(path)
    graph = model.graph
    hidden = {name for node in graph.node for name in node.output}
    hidden -= {value.name for value in graph.output}
    graph.initializer.append(numpy_helper.from_array(np.float32(1.1), "excess"))
    for node in list(graph.node):
        if node.op_type in ("Relu", "Erf") and node.input[0] in hidden:
            name, node.output[0] = node.output[0], f"{node.output[0]} before"
            graph.node.append(helper.make_node("Mul", [node.output[0], "excess"], [name]))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [value.name for value in graph.output]
    return lambda feeds: dict(zip(names, session.run(names, feeds), strict=True))

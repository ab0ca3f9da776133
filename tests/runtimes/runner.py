"""A command with no dump code, for a few operators. Its arguments choose its habits."""

import os
import sys
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import onnx

OPERATORS = {"Neg": np.negative, "Sub": np.subtract, "Exp": np.exp, "Relu": lambda x: x.clip(0)}
habits = sys.argv[1:]
model, inputs, dump = (Path(os.environ[f"TRACEDIFF_{n}"]) for n in ("MODEL", "INPUTS", "DUMP"))
graph = onnx.load("fixed.onnx" if "fixed" in habits else model).graph
if "feeds-every-file" in habits:
    values = {unquote(path.stem): np.load(path) for path in inputs.glob("*.npy")}
    assert set(values) == {value.name for value in graph.input}
else:
    values = {v.name: np.load(inputs / f"input_{k}.npy") for k, v in enumerate(graph.input)}
for node in graph.node:
    if node.op_type not in OPERATORS:
        print(f"thread 'main' (7) panicked at src/ops.rs:1:1:\nno {node.op_type}", file=sys.stderr)
        print("stack backtrace:\n   0: unwind\n             at src/lib.rs:2:2", file=sys.stderr)
        sys.exit(101)
    result = OPERATORS[node.op_type](*map(values.get, node.input))
    values[node.output[0]] = result * 2 if node.op_type in habits else result
    if "dumps-beside-model" in habits:
        np.save((model.parent / node.output[0]).with_suffix(".npy"), values[node.output[0]])
for k, value in enumerate([] if "dumps-beside-model" in habits else graph.output):
    if "raw" in habits:
        values[value.name].tofile(dump / f"output_{k}.bin")
    else:
        np.save(Path("place" if "own-place" in habits else dump, f"output_{k}"), values[value.name])

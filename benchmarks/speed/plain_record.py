"""The plain alternative to record: plain_record.py MODEL INPUTS FOLDER"""

import os
import sys
from pathlib import Path
from urllib.parse import quote

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime

model_path, inputs, folder = sys.argv[1:]
model = onnx.load(model_path)
outputs = {output.name for output in model.graph.output}
for node in model.graph.node:
    model.graph.output.extend(
        onnx.ValueInfoProto(name=name) for name in node.output if name and name not in outputs
    )
session = onnxruntime.InferenceSession(model.SerializeToString())
values = session.run(None, dict(np.load(inputs)))
Path(folder).mkdir(exist_ok=True)
for output, value in zip(session.get_outputs(), values, strict=True):
    np.save(Path(folder, quote(output.name, safe="") + ".npy"), value)

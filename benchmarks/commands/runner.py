"""An --exec command with no dump code: onnxruntime, which writes the graph's outputs."""

import os
from pathlib import Path

import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession(os.environ["TRACEDIFF_MODEL"])
feeds = {
    value.name: np.load(Path(os.environ["TRACEDIFF_INPUTS"], f"input_{index}.npy"))
    for index, value in enumerate(session.get_inputs())
}
for index, output in enumerate(session.run(None, feeds)):
    np.save(Path(os.environ["TRACEDIFF_DUMP"], f"output_{index}.npy"), output)

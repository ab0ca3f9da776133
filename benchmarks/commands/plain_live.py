"""A backend's own share of a live comparison: plain_live.py BACKEND MODEL ...

It loads each model and runs it once on the recorded inputs. BACKEND is a runtime or a command.
The run on a second shape is left out, and so counts as tracediff's own cost.
"""

import os
import subprocess
import sys
import tempfile


def run_command(command, path):
    with tempfile.TemporaryDirectory() as dump:
        variables = {"TRACEDIFF_MODEL": path, "TRACEDIFF_INPUTS": "inputs", "TRACEDIFF_DUMP": dump}
        subprocess.run(command, env=os.environ | variables, check=True)


def run_runtime(runtime, path):
    import numpy as np

    feeds = dict(np.load("inputs.npz"))
    if runtime == "onnxruntime":
        import onnxruntime

        onnxruntime.InferenceSession(path).run(None, feeds)
    else:
        from tracediff.backends.runtimes import tract  # tract must be told the inputs' shapes.

        tract.load(path)(feeds)


backend, *models = sys.argv[1:]
for model in models:
    (run_command if "/" in backend else run_runtime)(backend, model)

"""A backend's own share of a live comparison: plain_live.py BACKEND EXPOSED MODEL

BACKEND is a runtime or a command. It does the loads and runs that tracediff asks of it: the model
with every tensor exposed, then the untouched one, which also runs on a second shape if it has one.
"""

import os
import subprocess
import sys
import tempfile


def run_command(command, path, input_sets):
    for inputs in input_sets:
        with tempfile.TemporaryDirectory() as dump:
            given = {"TRACEDIFF_MODEL": path, "TRACEDIFF_INPUTS": inputs, "TRACEDIFF_DUMP": dump}
            subprocess.run(command, env=os.environ | given, check=True)


def run_runtime(runtime, path, input_sets):
    import numpy as np

    if runtime == "onnxruntime":
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        run = lambda feeds: session.run(None, feeds)  # noqa: E731
    else:
        from tracediff.backends.runtimes import tract  # tract must be told the inputs' shapes.

        run = tract.load(path)
    for inputs in input_sets:
        run(dict(np.load(f"{inputs}.npz")))


backend, exposed, untouched = sys.argv[1:]
run_backend = run_command if "/" in backend else run_runtime
run_backend(backend, exposed, ["inputs"])
run_backend(backend, untouched, ["inputs", "second"] if os.path.isdir("second") else ["inputs"])

"""A runtime's own share of a live comparison: plain_live.py RUNTIME MODEL ...

It loads each model and runs it once on inputs.npz.
"""

import sys

import numpy as np

runtime, *models = sys.argv[1:]
feeds = dict(np.load("inputs.npz"))
for path in models:
    if runtime == "onnxruntime":
        import onnxruntime

        onnxruntime.InferenceSession(path).run(None, feeds)
    else:
        from tracediff.backends.runtimes import tract  # tract must be told the inputs' shapes.

        tract.load(path)(feeds)

"""The Python calls of a test: calls.py MODEL, in a folder of fixtures."""

import sys
from pathlib import Path
from urllib.parse import unquote

import numpy as np

import tracediff

tensors = {unquote(path.stem): np.load(path, "r") for path in Path("correct").iterdir()}
tracediff.assert_matches(tracediff.record(sys.argv[1], "inputs.npz"), tensors)

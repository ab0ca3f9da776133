"""The plain alternative to compare: plain_compare.py EXPECTED ACTUAL"""

import sys
from pathlib import Path

import numpy as np

expected, actual = map(Path, sys.argv[1:])
failed = sum(
    not np.allclose(np.load(actual / file.name), np.load(file), rtol=1e-5, atol=1e-5)
    for file in expected.iterdir()
    if (actual / file.name).exists()
)
print(failed, "tensors differ")

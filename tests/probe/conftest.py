import os
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def with_faulty_runtimes(monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)

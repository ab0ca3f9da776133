import compileall
import os
import sys
from pathlib import Path

import pytest

# Both report usage to their makers unless told otherwise before they load.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None


def pytest_configure():
    """Hundreds of commands start quicker from bytecode, and one on a full disk would cut it off."""
    compileall.compile_dir(Path(__file__).parents[1] / "tracediff", quiet=2)
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    """Defaults such as traces/ and outputs/ are relative to the current folder."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def with_onnxruntime(request):
    """Every test in these folders needs it."""
    if {"probe", "runtimes"} & set(request.path.relative_to(Path(__file__).parent).parts):
        pytest.importorskip("onnxruntime")


@pytest.fixture(autouse=True)
def with_faulty_runtimes(monkeypatch):
    """A command names them as modules of the tests."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)

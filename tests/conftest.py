import os
import sys

import pytest

# Both report usage to their makers unless told otherwise before they load.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    """Defaults such as traces/ and outputs/ are relative to the current folder."""
    monkeypatch.chdir(tmp_path)

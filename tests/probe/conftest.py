import pytest


@pytest.fixture(autouse=True)
def with_onnxruntime():
    pytest.importorskip("onnxruntime")

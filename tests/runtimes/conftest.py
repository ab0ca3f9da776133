import onnx
import pytest

import tracediff
from tests.support.models import small_cnn

MINILM = "Xenova/all-MiniLM-L6-v2"


@pytest.fixture
def cnn():
    """The trace of the small CNN, which is also saved as cnn.onnx with an open batch size."""
    model, feeds = small_cnn()
    del model.graph.value_info[:]
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.save(model, "cnn.onnx")
    return tracediff.record("cnn.onnx", inputs=feeds, path="traces/cnn.h5")


@pytest.fixture(scope="session")
def minilm():
    """A function from a file's name to its path, or a skip where the hub cannot be reached."""
    hub = pytest.importorskip("huggingface_hub")

    try:  # One try for the whole session: a download retries for a long time.
        hub.get_hf_file_metadata(hub.hf_hub_url(MINILM, "onnx/model.onnx"), timeout=5)
        offline = False
    except Exception:
        offline = True

    def download(name):
        try:
            return hub.hf_hub_download(MINILM, f"onnx/{name}", local_files_only=offline)
        except Exception as error:
            pytest.skip(f"MiniLM cannot be had from the hub: {type(error).__name__}")

    return download

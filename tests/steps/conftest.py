import pytest

import tracediff
from tests.steps.decoders import PROMPT, optimum_decoder


@pytest.fixture(scope="session")
def decoder():
    return optimum_decoder()


@pytest.fixture(scope="session")
def trace(decoder, tmp_path_factory):
    """Seven steps from a prompt of three tokens."""
    path = tmp_path_factory.mktemp("steps") / "decoder.h5"
    return tracediff.record(decoder, {"input_ids": PROMPT}, path, steps=7)

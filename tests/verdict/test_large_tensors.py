"""A wrong tensor is judged in blocks."""

import tracemalloc

import numpy as np
import pytest

import tracediff
from tests.support.models import make_model, node, normal

ROWS, COLUMNS = 1000, 25_000
CASES = {
    "Add": ({"a": normal(ROWS, 1), "b": normal(1, COLUMNS)}, np.add),
    "MatMul": ({"a": normal(ROWS, 4), "b": normal(4, COLUMNS)}, np.matmul),
}


@pytest.mark.parametrize("op", CASES)
@pytest.mark.parametrize("error", [1e-3, np.nan])
def test_one_wrong_element_takes_at_most_twice_the_tensor(op, error):
    feeds, kernel = CASES[op]
    trace = tracediff.record(make_model([node(op, ["a", "b"], ["y"])], feeds), feeds)
    actual = kernel(*feeds.values())
    actual[777, 12_345] += error
    tracemalloc.start()
    report = tracediff.compare(trace, {"y": actual})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    mismatch = report.causes[0].mismatch
    assert (mismatch.wrong, mismatch.worst.index) == (1, (777, 12_345))
    assert peak < 2 * actual.nbytes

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


@pytest.mark.parametrize(("error", "hint"), [(4e-4, "fp16"), (4e-3, "bf16"), (9e-2, None)])
def test_a_large_region_is_a_cause_with_a_note_on_the_precision_that_errs_as_much(error, hint):
    feeds, nodes = {"h0": normal(16, 64)}, []
    weights = {f"w{at}": normal(64, 64, seed=at + 1, scale=0.1) for at in range(6)}
    for at in range(6):
        nodes += [
            node("MatMul", [f"h{at}", f"w{at}"], [f"p{at}"]),
            node("Softsign", [f"p{at}"], [f"h{at + 1}"]),
        ]
    trace = tracediff.record(make_model(nodes, feeds, weights=weights), feeds)
    noisy = trace["h6"] * (1 + normal(16, 64, seed=9, scale=error))
    report = tracediff.compare(trace, {"h6": noisy})
    assert report.exit_status == 1 and not report.accept
    notes = [note for note in report.notes if "too many undumped nodes" in note]
    assert [f"arithmetic in {hint}" in note for note in notes] == [True] * bool(hint)

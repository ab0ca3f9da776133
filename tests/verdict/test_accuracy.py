"""A small seeded part of the accuracy benchmark."""

import numpy as np
import pytest

import tracediff
from benchmarks.accuracy.rows import ROWS
from benchmarks.accuracy.trials import Score, Trials
from benchmarks.accuracy.zoo import old_zoo, plain_zoo, recent_zoo
from tracediff.backends.runtime import Runtime


def scored(build, row, runtime, counts):
    pytest.importorskip("onnxruntime")
    pytest.importorskip(runtime)
    score, random = Score(), np.random.default_rng(0)
    trace = row.expected(tracediff.record(build()))
    with Runtime(row.runtimes[runtime]) as backend, Runtime("onnxruntime") as judge:
        trials = Trials(trace, row, backend, judge, score)
        trials.correct(runtime)
        for count in counts:
            trials.faulty(count, random, check_scan=row is ROWS[0])
    assert score.errors == []
    assert (score.false_passes, score.changed_by_replay) == (0, 0)
    return score


@pytest.mark.parametrize("runtime", ["onnxruntime", "tract"])
@pytest.mark.parametrize("build", [recent_zoo, old_zoo])
def test_planted_faults_are_blamed_exactly_and_the_scan_hides_none(build, runtime):
    score = scored(build, ROWS[0], runtime, [1, 3] * 10)
    assert score.exact["tracediff"] == score.faults >= 35


@pytest.mark.parametrize("row", [r for r in ROWS[1:] if r.name != "bf16"], ids=lambda row: row.name)
def test_every_row_finds_its_faults(row):
    score = scored(plain_zoo, row, "onnxruntime", [1] * 5)
    assert score.exact["tracediff"] == score.faults >= 3

"""A small seeded part of the accuracy benchmark."""

import pytest

import tracediff
from benchmarks.accuracy.trials import Score, Trials
from benchmarks.accuracy.zoo import old_zoo, recent_zoo


@pytest.mark.parametrize("runtime", ["onnxruntime", "tract"])
@pytest.mark.parametrize("build", [recent_zoo, old_zoo])
def test_planted_faults_are_blamed_exactly_and_the_scan_hides_none(build, runtime):
    pytest.importorskip("onnxruntime")
    pytest.importorskip(runtime)
    score = Score()
    trials = Trials(tracediff.record(build()), score, seed=0, check_scan=True)
    trials.correct(runtime)
    for count in [1, 3] * 10:
        trials.faulty(runtime, count)
    assert score.errors == []
    assert score.exact["tracediff"] == score.faults >= 35
    assert score.hidden_by_scan == 0

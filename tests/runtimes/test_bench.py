import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.runtimes.test_live import FAULTY, need
from tests.support.cli import tracediff_command
from tests.support.models import make_model, node, normal, small_cnn


def bench(runtime, *flags, model="cnn.onnx"):
    result = tracediff_command(
        "bench", "-m", model, "--runtime", runtime, "--json", "b.json", *flags
    )
    return result, json.loads(Path("b.json").read_text()).get("rows")


def verdicts(rows):
    return [row["verdict"] for row in rows]


def test_each_batch_size_has_a_row_with_times_and_a_verdict(cnn):
    result, rows = bench("onnxruntime", "--batch", "1,8", "--runs", "7", "--concurrency", "2")
    assert result.returncode == 0 and result.stdout.count("match") == 2
    assert [(row["batch"], row["runs"]) for row in rows] == [(1, 7), (8, 7)]
    for row in rows:
        assert len(row["first_runs_ms"]) == 3 and row["load_ms"] > 0 and row["throughput"] > 0
        assert 0 < row["median_ms"] <= row["p95_ms"]


def test_a_fixed_batch_size_is_opened_where_the_graph_allows():
    onnx.save(small_cnn()[0], "fixed.onnx", save_as_external_data=True, size_threshold=0)
    result, rows = bench(FAULTY + "wrong_past_one", "--batch", "1,3", model="fixed.onnx")
    assert verdicts(rows) == ["match", "wrong"] and "a copy with an open one" in result.stdout


def test_stale_inputs_are_caught_and_named(cnn):
    result, rows = bench(FAULTY + "stale")
    assert result.returncode == 1 and "stale inputs" in result.stdout
    assert rows[0]["wrong_runs"] == rows[0]["runs"]


def test_a_stale_single_token_is_caught():
    feeds, weights = {"token": np.zeros((1, 1), np.int64)}, {"table": normal(9, 4)}
    lookup = make_model([node("Gather", ["table", "token"], ["y"])], feeds, weights=weights)
    onnx.save(lookup, "lookup.onnx")
    assert bench(FAULTY + "stale", model="lookup.onnx")[0].returncode == 1


def test_every_timed_run_is_checked(cnn):
    result, rows = bench(FAULTY + "flaky", "--runs", "100")
    assert result.returncode == 1 and rows[0]["wrong_runs"] == 2


def test_one_wrong_row_gives_status_1(cnn):
    result, rows = bench(FAULTY + "wrong_past_one", "--batch", "4,1")
    assert result.returncode == 1 and verdicts(rows) == ["wrong", "match"]


def test_requests_really_overlap(cnn):
    assert bench(FAULTY + "shared_buffer", "--runs", "4")[0].returncode == 0
    assert bench(FAULTY + "shared_buffer", "--concurrency", "4")[0].returncode == 1


def test_fp16_is_allowed_its_rounding_but_not_an_overflow(cnn):
    assert verdicts(bench("onnxruntime", "--fp16")[1]) == ["match"]
    feeds, weights = {"x": normal(2, 8)}, {"past_fp16": np.float32(1e5), "gain": np.float32(0.01)}
    nodes = [node("Mul", ["x", "gain"], ["small"]), node("Mul", ["small", "past_fp16"], ["y"])]
    onnx.save(make_model(nodes, feeds, weights=weights), "overflow.onnx")
    assert verdicts(bench("onnxruntime", "--fp16", model="overflow.onnx")[1]) == ["wrong"]


def test_a_random_result_is_no_pass():
    feeds = {"x": normal(2, 8)}
    onnx.save(make_model([node("RandomNormalLike", ["x"], ["y"])], feeds), "random.onnx")
    result, rows = bench("onnxruntime", "--runs", "2", model="random.onnx")
    assert result.returncode == 2 and verdicts(rows) == ["unchecked"]


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["tract", "openvino", "tinygrad", "tinygrad-jit"])
def test_built_in_runtimes_take_batches_and_several_callers(cnn, runtime):
    need(runtime)
    result, rows = bench(runtime, "--batch", "1,3", "--concurrency", "2", "--runs", "4")
    assert verdicts(rows) == ["match", "match"], result.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--batch", "1,8"], "one batch size only"),
        (["--batch", "1;8"], "Write --batch 1,8,64"),
        (["--runs", "0"], "1 or more"),
    ],
)
def test_bad_flags_are_refused(flags, message):
    flatten = [node("Reshape", ["x", "shape"], ["y"])]
    onnx.save(make_model(flatten, {"x": normal(1, 4)}, weights={"shape": [1, -1]}), "fixed.onnx")
    result, _ = bench("onnxruntime", *flags, model="fixed.onnx")
    assert result.returncode == 2 and message in result.stderr

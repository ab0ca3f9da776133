from pathlib import Path

import numpy as np
import onnx
import pytest

import tracediff
from tests.support.backend import run_backend, write_dump
from tests.support.cli import tracediff_command as run
from tests.support.models import make_model, node, normal, small_cnn


@pytest.fixture
def golden(tmp_path):
    model, feeds = small_cnn()
    onnx.save(model, "cnn.onnx")
    write_dump(tmp_path / "inputs", feeds)
    flags = "--outputs-only", "--variant", "fp32", "--inputs", "inputs"
    assert run("record", "-m", "cnn.onnx", *flags).returncode == 0
    return model, feeds


def test_a_golden_passes_a_right_backend_and_fails_a_wrong_one(golden, tmp_path):
    write_dump(tmp_path / "right", run_backend(*golden))
    write_dump(tmp_path / "wrong", run_backend(*golden, {"conv1_out": lambda v, *_: v * 1.01}))
    compare = "compare", "-m", "cnn.onnx", "--variant", "fp32"
    assert run(*compare, "right").returncode == 0
    assert run(*compare, "wrong").returncode == 1
    assert run(*compare, "--runtime", "onnxruntime").returncode == 0


def test_a_missing_golden_is_an_error(golden):
    result = run("compare", "-m", "cnn.onnx", "--variant", "fp16", "--runtime", "onnxruntime")
    assert result.returncode == 2
    assert "--variant fp16" in result.stderr


def test_a_changed_model_is_named(golden):
    model, _ = golden
    model.graph.node[1].op_type = "Sigmoid"
    onnx.save(model, "cnn.onnx")
    result = run("compare", "traces/cnn.fp32.h5", "--runtime", "onnxruntime")
    assert result.returncode == 2
    assert "has changed" in result.stderr


def test_a_golden_of_resnet_holds_little_more_than_its_input(tmp_path):
    assert run("record", "-m", "resnet", "--outputs-only").returncode == 0
    assert (tmp_path / "traces/resnet.h5").stat().st_size < 700_000


def test_a_model_that_has_moved_is_named_with_m():
    onnx.save(small_cnn()[0], "cnn.onnx")
    run("record", "-m", "cnn.onnx", "--outputs-only", "-o", "golden.h5")
    Path("cnn.onnx").rename("moved.onnx")
    compare = "compare", "golden.h5", "--runtime", "onnxruntime"
    assert "Name the model with -m" in run(*compare).stderr
    assert run(*compare, "-m", "moved.onnx").returncode == 0


def test_the_work_on_many_outputs_grows_with_the_model_and_not_with_its_square():
    calls = []

    @tracediff.register_operator("Counted", domain="golden.test")
    def counted(x):
        calls.append(1)
        return np.tanh(x)

    def calls_for(depth):
        feeds, nodes = {"h0": normal(4, 64)}, []
        for at in range(depth):
            nodes += [
                node("Counted", [f"h{at}"], [f"y{at}"], domain="golden.test"),
                node("Add", [f"h{at}", f"y{at}"], [f"h{at + 1}"]),
            ]
        outputs = [f"y{at}" for at in range(depth)]
        model = make_model(nodes, feeds, outputs, domains=["golden.test"])
        onnx.save(model, f"{depth}.onnx")
        trace = tracediff.record(f"{depth}.onnx", feeds, f"{depth}.h5", outputs_only=True)
        calls.clear()
        wrong = {name: trace[name] * np.float32(1.02) for name in outputs}
        assert len(tracediff.compare(trace, wrong, "continue").causes) == depth
        return len(calls)

    assert calls_for(32) < 6 * calls_for(8)

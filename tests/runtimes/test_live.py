import importlib.util
import json
import shlex
import shutil
import sys
import tomllib
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto

import tracediff
from tests.runtimes import faulty
from tests.support.cli import tracediff_command
from tests.support.models import make_model, node, normal, small_cnn
from tracediff import TracediffError
from tracediff.backends.plug_in import BUILT_INS, load_function
from tracediff.backends.runtime import Runtime
from tracediff.models.model import Model

FAULTY = "tests.runtimes.faulty:"
# On large models, MNN takes shortcuts and OpenCV withholds the tensors that it fuses.
EXACT_RUNTIMES = ["onnxruntime", "tract", "openvino", "tinygrad", "tinygrad-jit"]
RUNTIMES = [*EXACT_RUNTIMES, "mnn", "opencv"]


def need(runtime):
    if not importlib.util.find_spec(BUILT_INS[runtime].package):
        pytest.skip(f"{runtime} is not installed")
    if runtime.startswith("tinygrad") and not shutil.which("clang"):
        pytest.skip("tinygrad's CPU device needs clang")


def assert_all_match(report):
    assert report.passed, str(report)
    assert report.counts["match"] == len(report.tensors), str(report)
    assert any("untouched model" in note for note in report.notes)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_built_in_runtime_passes_with_weights_in_another_file(runtime):
    need(runtime)
    model, feeds = small_cnn()
    Path("m").mkdir()
    onnx.save(model, "m/cnn.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    trace = tracediff.record("m/cnn.onnx", inputs=feeds, path="cnn.h5")
    assert_all_match(tracediff.compare(trace, runtime=runtime))


@pytest.mark.slow
@pytest.mark.parametrize("runtime", EXACT_RUNTIMES)
def test_a_built_in_runtime_passes_on_resnet(runtime):
    need(runtime)
    assert_all_match(tracediff.compare("resnet", runtime=runtime))


@pytest.mark.slow
@pytest.mark.parametrize("runtime", EXACT_RUNTIMES)
def test_a_built_in_runtime_passes_on_minilm(runtime, minilm):
    need(runtime)
    assert_all_match(tracediff.compare(minilm("model.onnx"), runtime=runtime))


def test_a_wrong_operator_is_the_one_cause(cnn):
    report = tracediff.compare(cnn, runtime=FAULTY + "bad_tanh", on_failure="continue")
    assert [cause.node.name for cause in report.causes] == ["tanh"]


def test_a_fault_that_vanishes_when_exposed_is_blamed_on_its_nodes(cnn):
    result = tracediff_command("compare", "--runtime", FAULTY + "bad_fusion", "--json", "r.json")
    report = json.loads(Path("r.json").read_text())
    assert (result.returncode, report["passed"], report["counts"]["cause"]) == (1, False, 0)
    (fault,) = report["backend_faults"]
    assert (fault["kind"], fault["when"]) == ("wrong", "fused")
    assert [each["node"] for each in fault["nodes"]] == ["conv2", "add"]
    assert "conv2 (Conv)" in result.stdout and "1.01" in fault["words"]


def test_a_selection_exposes_only_its_nodes(cnn):
    from tests.runtimes import faulty

    faulty.loaded.clear()
    result = tracediff.compare(cnn, runtime=faulty.bad_tanh, op_types=["Tanh"])
    assert [cause.node.name for cause in result.causes] == ["tanh"]
    exposed = {value.name for value in faulty.loaded[0].graph.output}
    assert exposed == {"add_out", "tanh_out", "dense_out", "softmax_out"}


def test_repeat_counts_the_wrong_runs_and_names_the_first(cnn):
    assert tracediff.compare(cnn, runtime=FAULTY + "flaky").passed
    report = tracediff.compare(cnn, runtime=FAULTY + "flaky", repeat=120)
    assert [cause.node.name for cause in report.causes] == ["tanh"]
    assert "2 of 120 runs went wrong; the first is run 50" in report.failures[0]
    assert "varies is 'tanh_out'" in report.failures[0]


def test_repeat_checks_the_untouched_model_too(cnn):
    report = tracediff.compare(cnn, runtime=FAULTY + "flaky_fusion", repeat=60)
    assert not report.passed and not report.causes
    assert "1 of 60 runs went wrong; the first is run 50" in report.failures[0]


def test_runs_that_vary_by_rounding_pass_and_say_where(cnn):
    report = tracediff.compare(cnn, runtime=FAULTY + "jittery", repeat=4)
    assert report.passed
    assert any("varies is 'conv1_out'" in note for note in report.notes)


def test_a_runtime_may_overwrite_inputs_and_reuse_outputs(cnn):
    assert_all_match(tracediff.compare(cnn, runtime=FAULTY + "vandal", repeat=3))


def test_a_runtime_that_exposes_nothing_is_run_node_by_node(cnn):
    report = tracediff.compare(cnn, runtime=FAULTY + "no_inner_tensors")
    assert (report.counts["match"], report.counts["missing"]) == (10, 0)
    assert any("one output only" in note for note in report.notes)


def test_a_type_that_onnxruntime_cannot_return_is_missing():
    feeds = {"x": normal(4)}
    nodes = [
        node("Cast", ["x"], ["narrow"], to=TensorProto.BFLOAT16),
        node("Cast", ["narrow"], ["y"], to=TensorProto.FLOAT),
    ]
    trace = tracediff.record(make_model(nodes, feeds), inputs=feeds, path="t.h5")
    report = tracediff.compare(trace, runtime="onnxruntime")
    assert [tensor.verdict for tensor in report.tensors] == ["missing", "match"]


def test_golden_outputs_are_checked_on_the_untouched_model(cnn):
    tracediff_command("record", "-m", "cnn.onnx", "--outputs-only", "-o", "golden.h5")
    assert tracediff.compare("golden.h5", runtime="onnxruntime").passed
    assert tracediff.compare("golden.h5", runtime=FAULTY + "bad_fusion").exit_status == 1


def test_record_takes_a_runtime_as_the_expected_side(cnn):
    for name in ("bad_tanh", "withholds_tanh"):
        tracediff.record("cnn.onnx", inputs=cnn.inputs, path=f"{name}.h5", runtime=FAULTY + name)
    wrong, filled = (tracediff.open_trace(f"{n}.h5") for n in ("bad_tanh", "withholds_tanh"))
    np.testing.assert_allclose(wrong["tanh_out"], cnn["tanh_out"] * 1.01, atol=1e-5)
    np.testing.assert_allclose(filled["tanh_out"], cnn["tanh_out"], atol=1e-5)
    assert list(wrong) == list(cnn)


def test_a_plug_in_is_found_in_the_current_folder_and_by_entry_point(cnn):
    Path("vendor.py").write_text("from tests.runtimes.faulty import bad_tanh as load\n")
    Path("vendor-1.dist-info").mkdir()
    Path("vendor-1.dist-info/METADATA").write_text("Name: vendor\nVersion: 1\n")
    Path("vendor-1.dist-info/entry_points.txt").write_text(
        "[tracediff.runtimes]\nnpu = vendor:load\n"
    )
    for spec in ("vendor:load", "npu"):
        result = tracediff_command("compare", "--runtime", spec)
        assert result.returncode == 1 and "tanh_out" in result.stdout


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("trakt", "no runtime 'trakt'. Choose from onnxruntime, tract"),
        ("no_such_module:load", "cannot import the runtime"),
        ("os:sep", "is not a function"),
        ("onnxruntime,provider=NoSuchProvider", "has no NoSuchProvider"),
        ("onnxruntime,optimize=max", "none, basic, extended, all"),
        ("onnxruntime,level=1", "settings are: provider, optimize"),
        ("onnxruntime,basic", "KEY=VALUE"),
        (FAULTY + "crashes", "device 0 is on fire"),
        (FAULTY + "by_position", "must return a dict"),
        (FAULTY + "by_other_names", "none of the graph's outputs"),
    ],
)
def test_a_bad_runtime_is_an_error_that_says_why(cnn, spec, message):
    with pytest.raises(TracediffError, match=message):
        tracediff.compare(cnn, runtime=spec)


@pytest.mark.parametrize("runtime", BUILT_INS)
def test_a_missing_runtime_names_the_packages_of_its_extra(runtime, monkeypatch):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    monkeypatch.setitem(sys.modules, BUILT_INS[runtime].package, None)
    with pytest.raises(TracediffError, match="is not installed") as raised:
        tracediff.compare("unread.h5", runtime=runtime)
    packages = shlex.split(str(raised.value).partition("pip install")[2])
    assert packages == project["optional-dependencies"][BUILT_INS[runtime].extra]


def test_a_tensor_given_as_none_is_missing(cnn):
    def load(path):
        run = faulty.correct(path)
        return lambda feeds: run(feeds) | {"add_out": None}

    report = tracediff.compare(cnn, runtime=load)
    assert report.passed and report.counts["missing"] == 1


def test_the_drift_is_that_of_the_run_that_went_wrong(cnn):
    def load(path):
        run = faulty.correct(path)
        untouched = len(onnx.load(path).graph.output) == 1
        return lambda feeds: run({"image": -feeds["image"]} if untouched else feeds)

    report = tracediff.compare(cnn, runtime=load)
    assert report.failures and report.drift[0].difference.relative > 0.01


def test_a_plug_in_may_be_given_as_a_function(cnn):
    report = tracediff.compare(cnn, runtime=faulty.bad_tanh)
    assert report.causes[0].node.name == "tanh" and report.actual == FAULTY + "bad_tanh"
    recorded = tracediff.record("cnn.onnx", cnn.inputs, runtime=partial(faulty.correct))
    assert tracediff.compare(cnn, recorded).passed


@pytest.mark.parametrize("setting", [None, "", "0"])
def test_telemetry_is_off_before_a_runtime_loads(cnn, monkeypatch, setting):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    if setting is not None:
        monkeypatch.setenv("ORT_DISABLE_TELEMETRY", setting)
    Path("probe.py").write_text(
        "import os, sys\n"
        "assert os.environ['ORT_DISABLE_TELEMETRY'] == '1'\n"
        "assert sys.modules['openvino_telemetry'] is None\n"
        "from tests.runtimes.faulty import correct\n"
    )
    assert tracediff_command("compare", "--runtime", "probe:correct").returncode == 0


def test_tinyjit_sees_new_values_in_views_and_scalars():
    need("tinygrad-jit")
    feeds = {"x": normal(2, 3), "gain": np.array(3, np.float32)}
    nodes = [node("Flatten", ["x"], ["view"], axis=0), node("Mul", ["view", "gain"], ["y"])]
    trace = tracediff.record(make_model(nodes, feeds), inputs=feeds)
    assert_all_match(tracediff.compare(trace, runtime="tinygrad-jit"))


def test_a_random_model_passes():
    feeds = {"x": normal(2, 8)}
    nodes = [node("RandomNormalLike", ["x"], ["noise"]), node("Add", ["x", "noise"], ["y"])]
    report = tracediff.compare(make_model(nodes, feeds), runtime="onnxruntime")
    assert report.passed


def test_tract_runs_a_model_whose_inner_shapes_are_symbolic():
    need("tract")
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 20]>
        symbolic (float[batch, 4] x) => (float[batch, 4] y) <float[batch, 4] t> {
            t = Neg(x)
            y = Tanh(t)
        }""")
    assert_all_match(tracediff.compare(model, runtime="tract"))


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_inputs_of_types_that_numpy_lacks_arrive_whole(runtime, dtype):
    need(runtime)
    feeds = {"x": normal(2, 8, dtype=dtype)}
    model = make_model([node("Cast", ["x"], ["y"], to=TensorProto.FLOAT)], feeds)
    assert tracediff.compare(model, inputs=feeds, runtime=runtime).passed


def test_openvino_leaves_activations_unquantised_unless_told_otherwise():
    need("openvino")
    codes = np.random.default_rng(0).integers(0, 255, (256, 256), np.uint8)
    weights = {"w": codes, "s": np.full(256, 0.01, np.float32), "z": np.full(256, 128, np.uint8)}
    nodes = [
        node("DequantizeLinear", ["w", "s", "z"], ["d"], axis=1),
        node("MatMul", ["x", "d"], ["y"]),
    ]
    model = make_model(nodes, {"x": normal(1, 8, 256)}, weights=weights)
    assert tracediff.compare(model, runtime="openvino").passed
    with pytest.raises(TracediffError, match="NO_SUCH_PROPERTY"):
        tracediff.compare(model, runtime="openvino,NO_SUCH_PROPERTY=1")


@pytest.mark.parametrize(
    ("settings", "options"),
    [("", {"use_tf32": "0"}), (",use_tf32=1,device_id=2", {"use_tf32": "1", "device_id": "2"})],
)
def test_cuda_gets_its_options_with_tf32_off_by_default(monkeypatch, settings, options):
    import onnxruntime

    cuda, session = "CUDAExecutionProvider", MagicMock()
    session.return_value.get_providers.return_value = [cuda]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [cuda])
    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    load_function(f"onnxruntime,provider={cuda}{settings}")("model.onnx")
    assert session.call_args.args[2] == [(cuda, options)]


def test_large_tensors_cross_to_the_worker_and_back():
    feeds = {"x": normal(600, 600), "odd": normal(3)}
    nodes = [
        node("Transpose", ["x"], ["t"]),
        node("Neg", ["odd"], ["n"]),
        node("Neg", ["t"], ["y"]),
    ]
    model = make_model(nodes, feeds, ["n", "y"])
    assert_all_match(tracediff.compare(model, inputs=feeds, runtime=FAULTY + "vandal"))


def test_mnn_converts_again_after_it_has_refused_a_model(cnn):
    need("mnn")
    feeds = {"x": normal(2, 2)}
    unknown = make_model([node("Unknown", ["x"], ["y"], domain="own")], feeds, domains=["own"])
    with Runtime("mnn") as runtime:
        with pytest.raises(TracediffError, match="Not Support"):
            runtime.run(Model.from_proto(unknown), feeds)
        found = runtime.run(cnn.model, cnn.inputs)["softmax_out"]
    np.testing.assert_allclose(found, cnn["softmax_out"], rtol=1e-4)


def test_a_runtime_gets_no_rust_backtraces(cnn, monkeypatch):
    monkeypatch.setenv("RUST_BACKTRACE", "1")
    source = "import os\ndef load(path): raise OSError(os.environ['RUST_BACKTRACE'])"
    Path("told.py").write_text(source)
    with pytest.raises(TracediffError, match="OSError: 0"):
        tracediff.compare(cnn, runtime="told.py:load")

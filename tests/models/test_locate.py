import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper

import tracediff
from tests.models.folders import (
    A,
    B,
    data_set_folder,
    files_in,
    manifest_folder,
    said,
    save_model,
    save_tensor,
)
from tests.support.models import make_model, node, normal
from tracediff.core.errors import TracediffError


def result_of(model):
    return tracediff.record(model, path="t.h5")["y"].tolist()


@pytest.mark.parametrize(
    ("file", "spec", "name"),
    [
        ("nets/tiny.v2.onnx", "nets/tiny.v2.onnx", "tiny.v2"),
        ("nets/model.onnx", "nets/model.onnx", "model"),
        ("nets.v2/model.onnx", "nets.v2/", "nets.v2"),
        ("repo/onnx/model.onnx", "repo", "repo"),
        ("models/mine/model.onnx", "mine", "mine"),
        ("models/resnet/model.onnx", "resnet", "resnet"),
    ],
)
def test_each_form_finds_the_model_and_names_the_trace(file, spec, name):
    save_model(file)
    trace = tracediff.record(spec, path="t.h5")
    assert (trace.name, list(trace)) == (name, ["y"])


def test_a_folder_that_holds_no_model_does_not_hide_one_in_models():
    Path("mine").mkdir()
    data_set_folder("models/mine")
    assert result_of("mine") == [[4, 5]]


def test_what_is_no_model_is_refused_with_the_forms_or_the_files_at_hand():
    with pytest.raises(TracediffError, match=r"no model 'nope'.*hf:OWNER"):
        result_of("nope")
    save_model("voice/amy.onnx")
    with pytest.raises(TracediffError, match=r"not a model folder.*amy\.onnx"):
        result_of("voice")
    with pytest.raises(TracediffError, match="hf:OWNER/REPO"):
        result_of("hf:owner/../x")


def test_a_data_set_can_be_picked():
    data_set_folder(number=2)
    data_set_folder(number=10, a=A * 2)
    assert "--data-set picks one of 2, 10" in said("record", "-m", "case")
    assert tracediff.open_trace("traces/case.h5")["y"].tolist() == [[4, 5]]
    said("record", "-m", "case", "--data-set", 10)
    assert tracediff.open_trace("traces/case.h5")["y"].tolist() == [[9, 12]]
    assert "no test_data_set_3" in said("record", "-m", "case", "--data-set", 3, status=2)


def test_a_name_inside_a_file_outranks_its_position():
    folder = data_set_folder() / "test_data_set_0"
    save_tensor(folder / "input_0.pb", B, "b")
    save_tensor(folder / "input_1.pb", A, "a")
    assert result_of("case") == [[4, 5]]
    save_tensor(folder / "input_1.pb", A, "b")
    with pytest.raises(TracediffError, match="both hold 'b'"):
        result_of("case")


def external_tensor():
    tensor = TensorProto(data_type=TensorProto.FLOAT, dims=[1, 2])
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="secret.bin")
    return tensor


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"not a tensor",
        helper.make_tensor("a", TensorProto.FLOAT, [1, 2], [1, 2]).SerializeToString()[:-6],
        TensorProto(
            data_type=TensorProto.FLOAT, dims=[2**40], raw_data=b"1234"
        ).SerializeToString(),
        external_tensor().SerializeToString(),
    ],
)
def test_a_damaged_input_is_named(data):
    Path("secret.bin").write_bytes(A.tobytes())
    (data_set_folder() / "test_data_set_0/input_0.pb").write_bytes(data)
    with pytest.raises(TracediffError, match=r"input_0\.pb is cut off or is not an ONNX"):
        result_of("case")


def test_a_surplus_input_is_refused():
    save_tensor(data_set_folder() / "test_data_set_0/input_2.pb", A)
    with pytest.raises(TracediffError, match=r"input_2\.pb is one file too many"):
        result_of("case")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_inputs_json_as_windows_saves_it(encoding):
    path = manifest_folder() / "inputs.json"
    text = path.read_text("utf-8").replace("/", "\\\\").replace("\n", "\r\n\r\n")
    path.write_bytes(text.encode(encoding))
    assert result_of("case") == result_of("case/inputs.json") == [[4, 5]]


def test_accents_may_be_spelled_as_macos_stores_them():
    manifest_folder(inputs=["donne\u0301es/a.pb", "données/b.pb"])
    assert result_of("case") == [[4, 5]]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text.encode("cp1252"), "Save it as UTF-8"),
        (lambda text: text.replace("/a", "\\a").encode(), r"line 4.*Write / or"),
        (lambda text: text.replace("/b", "\\b").encode(), "In JSON, write / or"),
        (lambda text: text[:-2].encode(), "not valid JSON"),
        (lambda text: text.replace('"inputs"', '"Inputs"').encode(), 'Write "inputs"'),
        (lambda text: text.replace('"net.onnx"', "null").encode(), "null where a path belongs"),
        (lambda text: text.replace("net.onnx", "gone.onnx").encode(), "'gone.onnx'.*no such file"),
    ],
)
def test_a_broken_inputs_json_says_what_is_wrong(damage, message):
    path = manifest_folder() / "inputs.json"
    path.write_bytes(damage(path.read_text("utf-8")))
    with pytest.raises(TracediffError, match=message):
        result_of("case")


def test_only_an_absolute_path_leaves_the_folder_and_it_is_shown(tmp_path):
    save_tensor("private.pb", A * 2)
    manifest_folder(inputs=["..\\private.pb", "données/b.pb"])
    with pytest.raises(TracediffError, match="outside its folder"):
        result_of("case")
    Path("case/link.pb").symlink_to(tmp_path / "private.pb")
    manifest_folder(inputs=["link.pb", "données/b.pb"])
    with pytest.raises(TracediffError, match="a link that leaves"):
        result_of("case")
    manifest_folder(inputs=[str(tmp_path / "private.pb"), "données/b.pb"])
    assert "private.pb, outside its folder" in said("record", "-m", "case")
    assert tracediff.open_trace("traces/case.h5")["y"].tolist() == [[9, 12]]


def test_another_tools_inputs_json_is_passed_over():
    (data_set_folder() / "inputs.json").write_text('{"lst": [], "polygraphy_class": "Inputs"}')
    assert result_of("case") == [[4, 5]]


@pytest.fixture
def hub(tmp_path):
    """Serves the folder `repo` as the hub's owner/tiny; gives the environment that uses it."""
    pytest.importorskip("huggingface_hub")

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            revision, _, file = self.path.partition("/resolve/")[2].partition("/")
            data = files_in(tmp_path / ("repo" if revision == "main" else revision)).get(file)
            self.send_response(404 if data is None else 200)
            if data is None:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("X-Repo-Commit", hashlib.sha1(revision.encode()).hexdigest())
            self.send_header("ETag", hashlib.sha256(data or b"").hexdigest())
            self.send_header("Content-Length", len(data or b""))
            self.end_headers()
            return data or b""

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield {name: value for name, value in os.environ.items() if name[:3] != "HF_"} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        server.shutdown()


def test_a_hub_model_comes_with_its_weights_and_config(hub):
    weight = normal(512)
    model = make_model([node("Add", ["x", "w"], ["y"])], {"x": weight}, weights={"w": weight})
    model.graph.input[0].CopyFrom(
        helper.make_tensor_value_info("x", TensorProto.FLOAT, ["height", 512])
    )
    save_model("repo/onnx/model.onnx", model, save_as_external_data=True, location="w.data")
    Path("repo/config.json").write_text(json.dumps({"image_size": 7}))

    assert "hf:owner/tiny/onnx/model.onnx" in said("record", "-m", "hf:owner/tiny", env=hub)
    trace = tracediff.open_trace("traces/tiny.h5")
    assert trace["y"].shape == (7, 512)
    np.testing.assert_array_equal(trace["y"], trace["x"] + weight)
    # The cache is made of links, and is a model folder too.
    snapshot = next(Path("cache").glob("hub/*/snapshots/*"))
    assert result_of(snapshot) == trace["y"].tolist()
    assert "no such file" in said("record", "-m", "hf:owner/tiny/other.onnx", env=hub, status=2)


def test_a_hub_model_at_a_revision(hub):
    save_model("v2/model.onnx")
    assert "hf:owner/tiny@v2/model.onnx" in said("record", "-m", "hf:owner/tiny@v2", env=hub)
    assert os.listdir("traces") == ["tiny-v2.h5"]
    assert "no trace" in said("compare", "-m", "hf:other/tiny@v2", env=hub, status=2)

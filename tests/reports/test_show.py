import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, ValueInfoProto, helper

import tracediff
from tests.reports.runs import ODD_NAMES, chain, unwrapped
from tests.support.cli import tracediff_command
from tests.support.models import make_model, node, small_cnn


def recorded(model, feeds):
    return tracediff.record(model, inputs=feeds, path="traces/net.h5")


def show(*arguments, status=0):
    result = tracediff_command("show", *arguments)
    assert result.returncode == status, result.stderr
    return unwrapped(result.stderr if status else result.stdout)


def listed(text):
    return re.findall(r"\d (\w+) float32", text)


@pytest.fixture
def trace():
    return recorded(*small_cnn())


def test_the_listing_gives_node_operator_inputs_and_attributes_without_onnx(trace):
    command = [sys.executable, "-X", "importtime", "-m", "tracediff", "show"]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", check=True)
    text = unwrapped(result.stdout)
    assert "4 conv2_out float32[1,8,6,5] node conv2 Conv(pool_out, w2, b2) pads=[1,1,1,1]" in text
    assert listed(text) == list(trace)
    assert not re.search(r"\| +(onnx|jinja2|scipy)$", result.stderr, re.MULTILINE)


def test_filters(trace):
    assert listed(show("net", "--op-type", "Conv", "--only", "*2")) == ["conv2_out"]
    assert show("--only", "nothing*").endswith("0 tensors listed")


def test_statistics_find_what_fp16_cannot_hold():
    feeds = {"x": np.float32([-1, 0, 1, 300])}
    nodes = [
        node("Mul", ["x", "x"], ["square"]),
        node("Log", ["x"], ["log"]),
        node("Neg", ["x"], ["y"]),
    ]
    recorded(make_model(nodes, feeds, ["square", "log", "y"]), feeds)
    assert "Neg(x) min -300 max 1 mean -75 0 NaN 0 Inf fits fp16" in show("--stats")
    text = show("--unfit")
    assert listed(text) == ["square", "log"]
    assert "1 too large for fp16" in text
    assert "min 0 max 5.704 mean 2.852 1 NaN 1 Inf" in text


def test_a_slice_is_printed_and_saved_but_never_over_a_file(trace):
    part = trace["conv2_out"][0, -1, :2, 1:4]
    text = show("conv2_out", "--slice", "0,-1,:2,1:4", "--save", "part.npy")
    assert "read by add (Add)" in text
    assert all(f"{value:.5g}" in text for value in part.flat)
    assert "--force" in show("w2", "--save", "part.npy", status=2)
    np.testing.assert_array_equal(np.load("part.npy"), part)
    show("traces/net.h5", "w2", "--save", "part.npy", "--force")
    assert np.load("part.npy").shape == (8, 8, 3, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["conv2_ot"], "Did you mean 'conv2_out'"),
        (["conv2"], "is a node"),
        (["other.h5"], "there is no trace"),
        (["conv2_out", "--slice", "0,99"], "does not fit float32[1,8,6,5]"),
        (["conv2_out", "--slice", "0,a"], "cannot read the slice"),
        (["--save", "x.npy"], "need a tensor"),
    ],
)
def test_mistakes_get_a_message(trace, arguments, message):
    assert message in show(*arguments, status=2)
    assert not Path("x.npy").exists()


def test_values_that_numpy_files_lack():
    feeds = {"x": np.float32([1.5, -2]), "words": np.array(["a\x1b", "ü"], object)}
    nodes = [
        node("Cast", ["x"], ["half"], to=TensorProto.BFLOAT16),
        node("Identity", ["words"], ["text"]),
        node("SequenceConstruct", ["x", "x"], ["list"]),
    ]
    trace = recorded(make_model(nodes, feeds, ["half", "text", "list"]), feeds)
    assert trace["half"].dtype == ml_dtypes.bfloat16
    assert "saved float32[2]" in show("half", "--save", "half.npy")
    assert np.load("half.npy").tolist() == [1.5, -2]
    assert r"['a\x1b' 'ü']" in show("text", "--save", "text.npy")
    assert np.load("text.npy").tolist() == ["a\x1b", "ü"]
    assert "--slice" in show("list", "--save", "list.npy", status=2)
    assert show("list", "--slice", "1,0").endswith("fits fp16 1.5")


def test_tensors_of_a_loop_show_their_scope_and_iteration():
    scalar = helper.make_tensor_value_info
    body = helper.make_graph(
        [node("Neg", ["value"], ["next"])],
        "body",
        [
            scalar("i", TensorProto.INT64, []),
            scalar("go", TensorProto.BOOL, []),
            ValueInfoProto(name="value"),
        ],
        [scalar("go", TensorProto.BOOL, []), ValueInfoProto(name="next")],
    )
    feeds = {"count": np.array(2), "x": np.float32([3])}
    trace = recorded(
        make_model([node("Loop", ["count", "", "x"], ["y"], "loop", body=body)], feeds), feeds
    )
    first, second = (name for name in trace if name.endswith("next"))
    text = show("--op-type", "Neg")
    for name in first, second:
        assert f"{name} float32[1] in {trace.producers[name].scope}" in text
    assert show(first).endswith("[-3]")


def test_names_stay_text():
    recorded(*chain(ODD_NAMES))
    text = show() + show(ODD_NAMES[3])
    assert not re.search("[\x1b\x07\u202e]", text)
    assert all(name in text for name in ODD_NAMES[:3])

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import tracediff
from tests.reference.bodies import call, function, graph
from tests.reference.differential import reference_outputs
from tests.support.cli import tracediff_command
from tests.support.models import make_model, node, normal
from tracediff.reference import custom

FEEDS = {"x": normal(2, 3)}
OPS_FILE = """
import numpy as np
import tracediff

@tracediff.register_operator("Scale", domain="acme")
def scale(x, factor):
    return np.multiply(x, factor)
"""


@pytest.fixture(autouse=True)
def no_registered_operators(monkeypatch):
    monkeypatch.setattr(custom, "_operators", {})


@pytest.fixture
def scaling_model():
    scale = node("Scale", ["x"], ["y"], domain="acme", factor=3.0)
    onnx.save(make_model([scale], FEEDS, domains=["acme"]), "scale.onnx")
    return "scale.onnx"


def test_all_unsupported_operators_are_named_at_once():
    branch = graph([node("InBody", ["x"], ["b"], domain="acme")], [], ["b"])
    nodes = [
        node("Reshape", ["x", "impossible"], ["fails_if_run"]),
        node("First", ["x"], ["a"], domain="acme"),
        node("If", ["a"], ["c"], then_branch=branch, else_branch=branch),
        call("F", ["c"], ["y"]),
    ]
    functions = [function("F", ["a"], ["b"], [node("NotInOnnx", ["a"], ["b"])])]
    weights = {"impossible": [7]}
    model = make_model(
        nodes, FEEDS, weights=weights, domains=["acme", "local"], functions=functions
    )
    with pytest.raises(tracediff.TracediffError) as raised:
        tracediff.record(model, inputs=FEEDS, path="x.h5")
    for part in ("acme.First, acme.InBody, NotInOnnx.", "register_operator", "--ops", "--runtime"):
        assert part in str(raised.value)
    assert not Path("x.h5").exists()


def test_a_registered_function_records_and_blames(scaling_model):
    tracediff.register_operator("Scale", lambda x, factor: x * factor)
    trace = tracediff.record(scaling_model, inputs=FEEDS, path="x.h5")
    assert tracediff.compare(trace, {"y": FEEDS["x"] * 3}).passed
    assert not tracediff.compare(trace, {"y": FEEDS["x"] * 3.01}).passed


def test_it_overrides_a_built_in_and_may_work_in_place():
    @tracediff.register_operator("Softmax", domain="ai.onnx")
    def not_softmax(x):
        x += 1
        return x

    np.testing.assert_array_equal(reference_outputs("Softmax", [FEEDS["x"]])[0], FEEDS["x"] + 1)


@pytest.mark.parametrize(("exact_types", "right"), [(False, ("e", 4)), (True, ("d", 2))])
def test_types(exact_types, right):
    def width(x, omitted, y):
        assert omitted is None
        return np.float64(x.itemsize), y

    tracediff.register_operator("Width", width, exact_types=exact_types)
    size, same = reference_outputs("Width", [np.float16(1), None, 5], outputs=2, domain="acme")
    assert (size.dtype.char, size) == right
    assert (same.dtype, same) == (np.int64, 5)


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (lambda x, factor: 1 / 0, r"ZeroDivisionError.*test_custom_operators.py, line \d+"),
        (lambda x: x, "unexpected keyword argument 'factor'"),
        (lambda x, factor: None, "returned nothing"),
        (lambda x, factor: (), "gave 0 of 1 outputs"),
        (lambda x, factor: object(), "not an array"),
    ],
)
def test_a_broken_function_is_reported(scaling_model, broken, message):
    tracediff.register_operator("Scale", broken)
    with pytest.raises(tracediff.TracediffError, match=r"\(Scale\) on float32\[2,3\].*" + message):
        tracediff.record(scaling_model, inputs=FEEDS, path="x.h5")


@pytest.mark.parametrize("spec", ["my_ops.py", "my_ops"])
def test_ops_flag(scaling_model, spec):
    Path("my_ops.py").write_text(OPS_FILE)
    result = tracediff_command("record", "-m", scaling_model, "-o", "x.h5", "--ops", spec)
    assert result.returncode == 0, result.stderr
    trace = tracediff.open_trace("x.h5")
    np.testing.assert_array_equal(trace["y"], trace["x"] * 3)


@pytest.mark.parametrize(
    ("spec", "text", "message"),
    [
        ("absent.py", "", "no file absent.py"),
        ("absent_module", "", "No module named"),
        ("ops.py", "def (", "SyntaxError"),
        ("ops.py", "\nundefined", r"NameError.*ops.py, line 2"),
        ("ops.py", "", "registers no operator"),
    ],
)
def test_bad_operator_files(spec, text, message, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    Path("ops.py").write_text(text)
    with pytest.raises(tracediff.TracediffError, match=message):
        custom.load_operators(spec)


def test_registering_does_not_import_onnx():
    code = OPS_FILE + "import sys; assert 'onnx' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)

"""`tracediff probe`: its reports, its baseline and its answers to bad use."""

import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

import tracediff
from tests.probe import faulty
from tests.support.cli import tracediff_command
from tests.support.models import make_model, node, normal

GATHER = "tests.probe.faulty:gather"
RUNNER = """
import os, numpy as np, onnxruntime
session = onnxruntime.InferenceSession(os.environ["TRACEDIFF_MODEL"])
given = os.environ["TRACEDIFF_INPUTS"]
feeds = {v.name: np.load(f"{given}/input_{k}.npy") for k, v in enumerate(session.get_inputs())}
for k, value in enumerate(session.run(None, feeds)):
    np.save(f"{os.environ['TRACEDIFF_DUMP']}/output_{k}.npy", value)
"""


@pytest.fixture
def model():
    nodes = [node("Relu", ["x"], ["r"]), node("Gather", ["r", "i"], ["y"])]
    proto = make_model(nodes, {"x": normal(4, 6)}, weights={"i": np.array([0, 2])})
    onnx.save(proto, "m<b>.onnx")
    return "m<b>.onnx"


def test_every_report_has_the_table(model):
    files = ["--json", "r.json", "--junit", "r.xml", "--html", "r.html", "--markdown", "r.md"]
    result = tracediff_command("probe", model, "--runtime", GATHER, "-o", "bug", *files)
    assert result.returncode == 1
    assert "Gather, with negative indices" in result.stdout and "bug/Gather_1" in result.stdout
    report = json.loads(Path("r.json").read_text())
    gather, relu = report["operators"]
    assert (gather["op"], gather["status"], gather["repro"]) == ("Gather", "wrong", "bug/Gather_1")
    assert gather["explanation"] and gather["cases"] == sum(gather["counts"].values())
    assert (relu["status"], report["patterns"], report["passed"]) == ("right", [], False)
    suite = ElementTree.parse("r.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert "| Gather | wrong |" in Path("r.md").read_text()
    page = Path("r.html").read_text(encoding="utf-8")
    assert "negative indices" in page and "m<b>" not in page

    again = tracediff_command("probe", model, "--runtime", GATHER, "-o", "bug", *files)
    assert again.returncode == 2 and "--force" in again.stderr
    assert json.loads(Path("r.json").read_text())["exit_status"] == 2
    assert "Gather" not in Path("r.md").read_text().replace("Gather\\_1", "")


def test_the_table_does_not_overwrite_a_readme(model):
    Path("README.md").write_text("# My backend")
    result = tracediff_command("probe", model, "--runtime", GATHER, "--markdown", "README.md")
    assert result.returncode == 2 and Path("README.md").read_text() == "# My backend"


def test_a_command_is_a_backend_too(model):
    Path("runner.py").write_text(RUNNER)
    result = tracediff_command(
        "probe", model, "--exec", f'"{sys.executable}" runner.py', "--cases", "0"
    )
    assert result.returncode == 0 and "2 operators: 2 right" in result.stdout


def test_a_baseline_admits_what_is_known_and_nothing_else(model):
    def probe(runtime, **options):
        return tracediff.probe(model, runtime=runtime, baseline="known.toml", **options)

    assert probe(faulty.gather, update_baseline=True).passed
    known = probe(faulty.gather)
    assert known.passed and known.operators[0].status == "wrong" and "known" in str(known)
    worse = faulty.with_faults(Gather=faulty.negative_is_zero, Relu=lambda right, x: x)
    assert not probe(worse, cases=5).passed
    assert probe(faulty.correct).gone == ["Gather: wrong, negative indices"]
    probe(faulty.correct, op_types="Relu", update_baseline=True)
    assert "Gather" in Path("known.toml").read_text()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "needs a backend"),
        ({"runtime": faulty.correct, "op_types": "gather"}, "Did you mean Gather"),
        ({"runtime": faulty.correct, "op_types": "Conv"}, "no operator 'Conv'"),
        ({"runtime": faulty.correct, "cases": -1}, "--cases is -1"),
        ({"runtime": "no_such_module:load"}, "no_such_module"),
        ({"command": "exit 3", "cases": 0}, "ran none of the cases"),
        ({"output": "m<b>.onnx"}, "is a file"),
    ],
)
def test_bad_use_is_named(model, arguments, words):
    with pytest.raises(tracediff.TracediffError, match=words):
        tracediff.probe(model, **arguments)

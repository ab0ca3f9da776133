"""Known causes keep a run green, until they grow or a new one appears."""

import json
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

import tracediff
from tests.runtimes.faulty import bad_tanh
from tests.support.backend import run_backend, write_dump
from tests.support.cli import tracediff_command
from tests.support.models import make_model, node, normal, small_cnn

MODEL, FEEDS = small_cnn()
FILE = Path("known.toml")


def times(factor):
    return lambda value, *_: value * np.float32(factor)


def compare(faults, dropped=(), **flags):
    tensors = run_backend(MODEL, FEEDS, faults)
    dump = {name: value for name, value in tensors.items() if name not in dropped}
    return tracediff.compare(MODEL, dump, inputs=FEEDS, baseline=FILE, **flags)


@pytest.fixture
def known():
    faults = {"conv1_out": times(1.01), "tanh_out": times(1.1)}
    assert compare(faults, update_baseline=True).passed
    return faults


def listed():
    return [cause["name"] for cause in tomllib.loads(FILE.read_text()).get("cause", [])]


def test_known_causes_are_reported_and_do_not_fail(known):
    report = compare(known)
    assert listed() == [cause.name for cause in report.causes] == ["conv1_out", "tanh_out"]
    assert report.passed and "no new cause, 2 in the baseline" in str(report)


def test_a_new_cause_behind_a_known_one_fails(known):
    report = compare(known | {"dense_out": times(1.001)})
    assert report.exit_status == 1 and [cause.name for cause in report.new_causes] == ["dense_out"]


def test_a_cause_that_grows_fails(known):
    report = compare(known | {"conv1_out": times(1.02)})
    assert report.exit_status == 1 and "grew from 0.01 to 0.02" in str(report)
    assert compare(known | {"conv1_out": times(1.005)}).passed
    assert compare(known | {"tanh_out": lambda value, *_: value[:, :, 1:]}).exit_status == 1


def test_a_cause_that_spreads_to_more_elements_fails():
    def nans(count):
        def fault(value, *_):
            value.flat[:count] = np.nan
            return value

        return {"conv2_out": fault}

    compare(nans(2), update_baseline=True)
    assert compare(nans(2)).passed and not compare(nans(4)).passed


def test_a_cause_that_is_gone_is_reported_and_leaves_on_update(known):
    mended = {"tanh_out": known["tanh_out"]}
    report = compare(mended)
    assert report.passed and report.gone == ["conv1_out"] and "now right" in str(report)
    compare(mended, update_baseline=True)
    assert listed() == ["tanh_out"]


def test_an_update_keeps_what_it_could_not_see(known):
    report = compare({"tanh_out": known["tanh_out"]}, ["conv1_out"], update_baseline=True)
    assert not report.gone and listed() == ["conv1_out", "tanh_out"]
    before = FILE.read_bytes()
    assert compare({}, ["softmax_out"], update_baseline=True).exit_status == 2
    assert FILE.read_bytes() == before


def test_a_known_cause_does_not_excuse_a_missing_output(known):
    assert compare(known, ["softmax_out"]).exit_status == 2


def test_a_file_saved_on_windows_and_odd_names():
    name = 'a "b"\\\n\x7f é # [[cause]]'
    feeds = {"x": normal(8)}
    model, dump = make_model([node("Neg", ["x"], [name])], feeds), {name: feeds["x"]}
    tracediff.compare(model, dump, inputs=feeds, baseline=FILE, update_baseline=True)
    FILE.write_bytes(b"\xef\xbb\xbf" + FILE.read_bytes().replace(b"\n", b"\r\n"))
    assert tracediff.compare(model, dump, inputs=feeds, baseline=FILE).passed


@pytest.mark.parametrize(
    "text",
    [
        "notes\n",
        '[project]\nname = "x"\n',
        "[[cause]]\nname = 1\nop = 'A'\n",
        "cause = 3\n",
        "[[cause]]\n",
    ],
)
def test_another_file_is_refused_and_kept(text):
    FILE.write_text(text)
    with pytest.raises(tracediff.TracediffError, match="is not a valid baseline"):
        compare({}, update_baseline=True)
    assert FILE.read_text() == text


def test_the_command_line_and_the_report_files():
    onnx.save(MODEL, "cnn.onnx")
    tracediff.record("cnn.onnx", FEEDS, "cnn.h5")
    write_dump(Path("dump"), run_backend(MODEL, FEEDS, {"add_out": times(2)}))
    command = "compare", "cnn.h5", "dump"
    assert "--baseline FILE" in tracediff_command(*command, "--update-baseline").stderr
    absent = tracediff_command(*command, "--baseline", FILE)
    assert absent.returncode == 2 and "--update-baseline" in absent.stderr
    assert tracediff_command(*command, "--baseline", FILE, "--update-baseline").returncode == 0
    result = tracediff_command(*command, "--baseline", FILE, "--json", "r.json", "--junit", "r.xml")
    assert result.returncode == 0 and "known  add_out" in result.stdout
    assert json.loads(Path("r.json").read_text())["known"] == ["add_out"]
    assert ElementTree.parse("r.xml").getroot().get("failures") == "0"


def test_a_live_runtime_with_a_known_bug_passes():
    flags = {"runtime": bad_tanh, "inputs": FEEDS, "baseline": FILE}
    pytest.importorskip("onnxruntime")

    tracediff.compare(MODEL, update_baseline=True, **flags)
    assert listed() == ["tanh_out"]
    assert tracediff.compare(MODEL, **flags).passed


def test_a_known_nan_hides_no_growth_beside_it():
    def spoiled(count, factor):
        def fault(value, *_):
            value = value * np.float32(factor)
            value.flat[:count] = np.nan
            return value

        return {"tanh_out": fault}

    assert compare(spoiled(2, 1.01), update_baseline=True).passed
    assert compare(spoiled(2, 1.01)).passed and compare(spoiled(0, 1.01)).passed
    assert "error grew from 0.01 to 0.5" in str(compare(spoiled(2, 1.5)))
    assert "NaN and Inf grew" in str(compare(spoiled(9, 1.01)))

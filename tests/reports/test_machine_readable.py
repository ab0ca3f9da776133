import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.reports.runs import ODD_NAMES, chain, compared, dumped, one_element, one_nan, tripled
from tests.support.cli import tracediff_command
from tracediff.reports.json_report import to_json
from tracediff.reports.junit import to_junit

MANUAL = Path(__file__).parents[2] / "docs" / "reports.md"


def strict_loads(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"a bare {word}"))


def keys_in(value):
    if isinstance(value, dict):
        for key, item in value.items():
            yield key
            yield from () if key == "attributes" else keys_in(item)
    elif isinstance(value, list):
        for item in value:
            yield from keys_in(item)


def test_json_is_strict_and_every_key_is_documented():
    command = dumped({"tanh_out": one_nan})
    tracediff_command(*command, "-f", "continue", "--table", "--json", "report.json")
    report = strict_loads(Path("report.json").read_bytes())
    assert (report["format"], report["passed"], report["causes"]) == (1, False, ["tanh_out"])
    assert report["counts"] == {
        "match": 5,
        "cause": 1,
        "inherited": 4,
        "missing": 0,
        "unchecked": 0,
    }
    cause, heir = report["tensors"][5:7]
    assert (cause["node"], cause["op"], cause["verdict"]) == ("tanh", "Tanh", "cause")
    assert cause["mismatch"]["worst"]["actual"] == "NaN"
    assert heir["origin"] == "tanh_out"
    documented = set(re.findall(r"`(\w+)`", MANUAL.read_text(encoding="utf-8")))
    assert set(keys_in(report)) <= documented


def test_in_junit_only_causes_fail_and_missing_tensors_are_skipped():
    command = dumped({"conv2_out": one_element}, drop=["conv1_out"])
    tracediff_command(*command, "-f", "continue", "--junit", "report.xml")
    suite = ElementTree.parse("report.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors", "skipped")] == [
        "10",
        "1",
        "0",
        "1",
    ]
    assert [case.get("name") for case in suite.findall("testcase[failure]")] == ["conv2_out"]
    assert [case.get("name") for case in suite.findall("testcase[skipped]")] == ["conv1_out"]
    assert "1 of 240 elements" in suite.find("testcase/failure").text


def test_junit_of_a_run_that_did_not_pass_is_never_green():
    incomplete = ElementTree.fromstring(to_junit(compared(drop=["softmax_out"])))
    assert incomplete.get("errors") == "1"
    assert "softmax_out" in incomplete.find(".//error").text
    crashed = compared()
    crashed.failures.append("the backend crashed\n\x1b[31mpanic\x00")
    assert ElementTree.fromstring(to_junit(crashed)).get("failures") == "1"


def test_names_are_exact_in_json_and_text_in_xml():
    report = compared(dict.fromkeys(ODD_NAMES, tripled), chain(ODD_NAMES))
    assert strict_loads(to_json(report))["causes"] == ODD_NAMES
    cases = ElementTree.fromstring(to_junit(report).encode()).findall(".//testcase[failure]")
    assert [case.get("name") for case in cases] == [
        *ODD_NAMES[:3],
        r"clear\x1b[2J\x07\nnext line\u202e",
    ]

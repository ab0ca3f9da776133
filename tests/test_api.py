"""The public API. A program that uses it as released must keep working, so it may only grow."""

import inspect
import re

import pytest

import tracediff
from tests.support.models import small_cnn

# By position, then after `*` by keyword, with the defaults that are not None.
SIGNATURES = {
    "record": "model inputs= path= * seed= shapes= dims= fills= data_set= runtime= "
    "outputs_only=False force=False",
    "open_trace": "path *",
    "compare": "expected actual= on_failure='terminate' * runtime= repeat=1 precision= atol= rtol= "
    "decimal= op_types=() only=() every=1 allow_partial=False max_drift= names= layout= "
    "inputs= model= replay_all=False table=False",
    "assert_matches": "expected actual= on_failure='terminate' *",
    "probe": "models=() * runtime= command= op_types=() cases= seed= inputs= output= force=False "
    "precision= allow=() baseline= update_baseline=False timeout=",
    "register_operator": "op function= * domain= exact_types=False",
}
CLASSES = ["ProbeReport", "Report", "TensorResult", "Trace", "TracediffError", "Verdict"]


def spelled(parameters, kind):
    return [
        p.name if p.default is p.empty else f"{p.name}={p.default!r}".removesuffix("None")
        for p in parameters
        if p.kind is kind
    ]


def test_the_public_names():
    assert sorted(tracediff.__all__) == sorted([*SIGNATURES, *CLASSES, "__version__"])
    assert all(hasattr(tracediff, name) for name in tracediff.__all__)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    parameters = inspect.signature(getattr(tracediff, name)).parameters.values()
    positional, keywords = (part.split() for part in SIGNATURES[name].split("*"))
    assert spelled(parameters, inspect.Parameter.POSITIONAL_OR_KEYWORD) == positional
    assert set(spelled(parameters, inspect.Parameter.KEYWORD_ONLY)) >= set(keywords)


@pytest.mark.parametrize("name", [*SIGNATURES, "Trace"])
def test_every_argument_is_documented(name):
    function = getattr(tracediff, name)
    documented = re.findall(r"^    ([a-z_]+): ", inspect.getdoc(function), re.MULTILINE)
    assert set(documented) == set(inspect.signature(function).parameters)


def test_what_the_results_offer():
    model, feeds = small_cnn()
    with tracediff.record(model, feeds, "cnn.h5") as trace:
        assert (trace.path.name, list(trace.inputs)) == ("cnn.h5", ["image"])
        assert (trace.outputs, trace.nodes[0].op) == (["softmax_out"], "Conv")
        assert trace.info("dense_out").shape == (1, 5) and isinstance(trace.name, str)
        assert tracediff.assert_matches(trace, {k: v.copy() for k, v in trace.items()})
        tensors = dict(trace) | {"softmax_out": trace["softmax_out"] * 2}
        report = tracediff.compare(trace, tensors, "continue")
    assert isinstance(report, tracediff.Report)
    assert (bool(report), report.passed, report.exit_status) == (False, False, 1)
    assert (report.counts["match"], report.counts["cause"], len(report.tensors)) == (9, 1, 10)
    assert (report.problems, report.failures, type(report.notes)) == ([], [], list)
    assert report.drift[0].output == "softmax_out" and "softmax" in str(report)
    (cause,) = report.causes
    assert isinstance(cause, tracediff.TensorResult)
    assert (cause.name, cause.node.name, cause.node.op) == ("softmax_out", "softmax", "Softmax")
    assert (cause.verdict, cause.origin, cause.reason) == ("cause", None, None)
    assert cause.mismatch.wrong == 5 and cause.explanation
    assert cause.difference.relative == pytest.approx(1)


def test_verdicts_equal_their_names():
    for name in "MATCH", "CAUSE", "INHERITED", "MISSING", "UNCHECKED":
        assert tracediff.Verdict[name] == name.lower()

import ast
import os
import re

import numpy as np
import pytest

import tracediff
from tests.reports.runs import (
    ODD_NAMES,
    chain,
    compared,
    dumped,
    one_element,
    one_sunk,
    tripled,
    unwrapped,
)
from tests.support.backend import run_backend
from tests.support.cli import tracediff_command
from tests.support.models import make_model, node, normal, small_cnn
from tracediff.reports.terminal import format_report
from tracediff.reports.text import printable


def test_a_finding_names_everything_and_folds_what_inherits():
    result = tracediff_command(*dumped({"conv2_out": one_sunk}), "-f", "continue")
    text = unwrapped(result.stdout)
    assert result.returncode == 1
    assert "✗ cause conv2_out Conv (node 4 of 10) node conv2 pads=[1,1,1,1]" in text
    assert "inputs pool_out ✓ w2 [8,8,3,3] b2 [8]" in text
    assert "1 of 240 elements; worst at [0,2,4,0]: expected" in text
    assert "inherited by 6 tensors" in text
    assert "tanh_out" not in text
    assert "3 match · 1 cause · 6 inherited · 0 missing · 0 unchecked" in text
    assert "\x1b" not in result.stdout
    assert max(map(len, result.stdout.splitlines())) <= 80


def test_an_input_carries_its_own_verdict():
    text = unwrapped(str(compared({"pool_out": one_element, "add_out": tripled})))
    assert "inputs conv2_out (inherited) pool_out (cause)" in text


@pytest.mark.parametrize(("wrong", "title"), [(12, "all 12 Sin nodes"), (5, "5 of 12 Sin nodes")])
def test_causes_of_one_operator_and_explanation_fold(wrong, title):
    names = [f"t{number}" for number in range(12)]
    report = compared(dict.fromkeys(names[:wrong], tripled), chain(names, "Sin"))
    assert str(report).count("✗ cause") == 1
    assert title in str(report)
    assert set(names[:wrong]) <= set(re.findall(r"t\d+", str(report)))
    assert format_report(report, verbosity=1).count("  wrong ") == wrong


def test_many_unlike_causes_still_take_about_a_screen():
    names = [f"t{number}" for number in range(60)]
    report = compared(dict.fromkeys(names, tripled), chain(names))
    for cause in report.causes:
        cause.explanation, cause.is_reproduced = f"peculiar to {cause.name}", True
    assert len(str(report).splitlines()) < 50
    assert "44 further causes" in str(report)


def test_patterns_that_differ_only_in_their_figures_fold():
    names = ["a", "b", "c"]
    report = compared(dict.fromkeys(names, tripled), chain(names))
    for cause, figure in zip(report.causes, ["12", "1,300", "-2.5e-05"], strict=True):
        cause.explanation, cause.is_reproduced = f"the error is about {figure}", False
    assert "all 3 Tanh nodes" in str(report)


def test_a_golden_trace_blames_no_node():
    model, feeds = small_cnn()
    golden = tracediff.record(model, inputs=feeds, path="golden.h5", outputs_only=True)
    text = str(tracediff.compare(golden, run_backend(model, feeds, {"conv1_out": tripled})))
    assert "✗ cause  softmax_out  (a graph output)" in text
    assert "Softmax" not in text


def test_verbose_lists_every_tensor_and_quiet_only_the_summary():
    command = dumped({"dense_out": one_element})
    verbose = unwrapped(tracediff_command(*command, "-v", "-f", "continue").stdout)
    for step in small_cnn()[0].graph.node:
        assert re.search(rf"{step.output[0]} {step.op_type} .*? from {step.input[0]}", verbose)
    assert tracediff_command(*command, "-q").stdout.splitlines() == [
        "8 match · 1 cause · 0 inherited · 0 missing · 0 unchecked",
        "✗ failed: 1 cause so far; 9 of 10 tensors compared, 1 not reached",
    ]


def test_a_run_without_its_output_does_not_look_like_a_pass():
    result = tracediff_command(*dumped(drop=["softmax_out"]), "-q")
    assert result.returncode == 2
    assert "incomplete" in result.stdout
    assert "passed" not in result.stdout
    assert "softmax_out" in result.stderr


def test_a_failure_of_the_whole_run_keeps_its_lines():
    report = compared()
    report.failures.append("the backend crashed:\nthread 'main' panicked\n  at \x1b[31mconv.rs")
    assert "\n           thread 'main' panicked\n             at \\x1b[31mconv.rs" in str(report)
    assert "✗ failed" in format_report(report, verbosity=-1)


def test_coverage_names_missing_tensors_and_fused_regions():
    report = compared({"conv2_out": tripled}, drop=["conv1_out", "conv2_out"])
    text = unwrapped(str(report))
    assert "add_out Conv+Add" in text
    assert "any may be at fault: conv2" in text
    assert "2 tensors that the backend did not give: conv1_out, conv2_out" in text
    assert "2 regions" in text
    assert "8 of 10 tensors compared" in text


def test_unchecked_tensors_fold_by_reason():
    feeds = {"x": normal(3)}
    nodes = [node("RandomNormalLike", ["x"], [name], seed=float(ord(name))) for name in "ab"]
    report = compared(model=(make_model([*nodes, node("Add", ["a", "b"], ["y"])], feeds), feeds))
    assert f"unchecked 2 tensors ({report.tensors[0].reason}): a, b" in unwrapped(str(report))


def test_a_long_name_is_never_cut():
    name = "/encoder/layer 0/" * 9 + "out"
    report = compared({name: tripled}, chain([name, "y"]))
    assert format_report(report, verbosity=1, width=40).count(name) >= 4


def test_colour_changes_nothing_else():
    report = compared({"conv2_out": one_element})
    coloured = format_report(report, verbosity=1, colour=True)
    assert "\x1b[" in coloured
    assert re.sub("\x1b\\[[0-9;]*m", "", coloured) == format_report(report, verbosity=1)


def test_names_stay_text():
    report = compared(dict.fromkeys(ODD_NAMES, tripled), chain(ODD_NAMES))
    text = format_report(report, verbosity=1)
    assert not re.search("[\x1b\x07\u202e]", text)
    assert all(name in text for name in ODD_NAMES[:3])
    assert r"clear\x1b[2J\x07\nnext line\u202e" in text
    assert printable("größe\udcff") == "größe\\udcff"


def test_an_ascii_terminal_still_gets_the_verdict():
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    result = tracediff_command(*dumped({"conv2_out": one_element}), env=environment)
    assert result.returncode == 1
    assert "cause  conv2_out" in result.stdout


def test_the_table_gives_both_values_at_the_largest_difference():
    lines = tracediff_command(*dumped({"conv1_out": one_element}), "--table").stdout.splitlines()
    title = next(n for n, line in enumerate(lines) if "conv1_out  Conv  [1,8,12,10]" in line)
    largest, expected, actual, *_, mean, cosine, sqnr = map(float, lines[title + 1].split())
    assert (largest, actual - expected) == pytest.approx((1, 1), abs=1e-3)
    assert mean == pytest.approx(1 / 960, rel=0.05)
    assert 0.99 < cosine < 1
    assert 20 < sqnr < 50


def test_the_nodes_to_keep_in_float32_can_be_pasted_into_python():
    report = compared()
    report.ranking, report.keep_float32 = report.tensors[:1], ODD_NAMES
    text = str(report)
    assert re.search(r"ranking .*\n.*\n.* Conv +conv1\n", text)
    assert ast.literal_eval(text.split("float32:")[1].split("\n\n")[0].strip()) == ODD_NAMES


def test_assert_matches_fails_with_the_finding():
    model, feeds = small_cnn()
    trace = tracediff.record(model, inputs=feeds, path="net.h5")
    with pytest.raises(AssertionError, match=r"cause  conv2_out  Conv(.|\n)*1 of 240 elements"):
        tracediff.assert_matches(trace, run_backend(model, feeds, {"conv2_out": one_element}))


def test_a_large_region_is_named_by_a_few_of_its_nodes():
    names = [f"t{number}" for number in range(30)]
    report = compared({"t29": tripled}, chain(names), drop=names[:-1])
    assert "and 26 more" in unwrapped(str(report)).partition("fused")[2].partition("inputs")[0]


TORCH_STACK = """File "/app/net.py", line 9, in forward
    return self.block(x)
  File "/app/blocks.py", line 41, in forward
    y = self.act(x).int()
  File "/env/site-packages/torch/nn/modules/activation.py", line 434, in forward
    return torch.tanh(input)"""


def test_a_finding_names_its_pytorch_module_and_source_line():
    model, feeds = chain(["a", "b"])
    first, second = model.graph.node
    namespace = ": net.Net/block: blocks.Block/block.act: torch.nn.Tanh/tanh: aten.tanh.default"
    first.metadata_props.add(key="namespace", value=namespace)
    first.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=TORCH_STACK)
    second.doc_string = "/env/torch/nn/modules/module.py(1501): _call_impl\n/app/old.py(7): forward"
    text = unwrapped(str(compared({"a": tripled, "b": one_element}, (model, feeds))))
    assert "module block.act (Tanh) source /app/blocks.py:41 `y = self.act(x).int()`" in text
    assert "source /app/old.py:7" in text


def test_a_type_is_written_by_its_name():
    feeds = {"x": np.arange(6, dtype=np.float32)}
    model = make_model([node("Cast", ["x"], ["y"], to=6)], feeds)
    assert "to=int32" in str(compared({"y": tripled}, (model, feeds)))


def test_a_long_list_of_nodes_to_keep_is_shortened():
    report = compared()
    report.keep_float32 = [f"n{count}" for count in range(241)]
    assert "'n19' and 221 more" in unwrapped(format_report(report))
    assert "'n240']" in format_report(report, verbosity=1)

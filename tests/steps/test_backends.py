"""Runtimes, commands and conversions, on a trace of several steps."""

import shlex
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import tracediff
from tests.steps.decoders import PROMPT, genai_decoder, load, merged_decoder, optimum_decoder
from tests.support.cli import tracediff_command
from tracediff.workflows.conversion import advice
from tracediff.workflows.conversion.effect import Effects

pytest.importorskip("onnxruntime")

COMMAND = """
import os, sys
from pathlib import Path
import numpy as np
sys.path.insert(0, {root!r})
from tests.steps.decoders import generate, load, write_dump, write_steps

model, dump = os.environ["TRACEDIFF_MODEL"], Path(os.environ["TRACEDIFF_DUMP"])
files = Path(os.environ["TRACEDIFF_INPUTS"]).glob("*.npy")
feeds = {{file.stem: np.load(file) for file in files if not file.stem[-1].isdigit()}}
if sys.argv[1] == "loop":
    def slip(step, feeds, last):
        feeds["position_ids"] -= step == 2
    write_steps(dump, generate(model, feeds, int(os.environ["TRACEDIFF_STEPS"]), slip))
else:
    tensors = load(model, exposed=True)(feeds)
    tensors["logits"] *= 1 + (feeds["attention_mask"].size == 4)
    write_dump(dump, tensors)
"""


@pytest.mark.parametrize("build", [optimum_decoder, genai_decoder, merged_decoder])
def test_onnxruntime_passes_every_step(build):
    trace = tracediff.record(build(), {"input_ids": PROMPT}, steps=3)
    report = tracediff.compare(trace, runtime="onnxruntime")
    assert report.passed and not report.counts["inherited"], str(report)
    assert all(step.counts["match"] >= len(trace.outputs) for step in report.steps)


def test_a_selection_may_lie_in_the_branch_of_the_later_steps():
    trace = tracediff.record(merged_decoder(), {"input_ids": PROMPT}, steps=2)
    report = tracediff.compare(trace, runtime=load, only="*later_x")
    assert report.passed and any(t.name.endswith("later_x") for t in report.tensors)
    with pytest.raises(tracediff.TracediffError, match="matches no tensor"):
        tracediff.compare(trace, runtime=load, only="nothing")


def test_a_runtime_stays_loaded_and_is_fed_its_own_state(trace):
    sessions = []

    def runtime(path):
        run, calls = load(path), []
        sessions.append(calls)

        def watched(feeds):
            calls.append((feeds, run(feeds)))
            return calls[-1][1]

        return watched

    assert tracediff.compare(trace, runtime=runtime).passed
    assert [len(calls) for calls in sessions] == [7, 7]
    (_, fourth), (fifth, _) = sessions[1][4:6]
    assert np.array_equal(fifth["past_key_values.1.key"], fourth["present.1.key"])


def test_a_runtime_that_spoils_the_cache_it_is_given(trace):
    def runtime(path):
        run = load(path)

        def spoiling(feeds):
            past = feeds.get("past_key_values.0.key")
            if past is not None and past.shape[2] == 7:
                feeds = feeds | {"past_key_values.0.key": past[:, :, [0, 1, 2, 4, 3, 5, 6]].copy()}
            return run(feeds)

        return spoiling

    (cause,) = tracediff.compare(trace, on_failure="continue", runtime=runtime).causes
    assert (cause.name, cause.steps) == ("present.0.key", (5,))
    assert cause.explanation.endswith("step 4's present.0.key; positions 3 and 4 are exchanged")


def test_a_runtime_that_keeps_a_result_from_an_earlier_step(trace):
    def runtime(path):
        run, kept = load(path), {}

        def stale(feeds):
            tensors = run(feeds)
            if "logits" in tensors and len(tensors) == len(trace.outputs):
                tensors["logits"] = kept.setdefault(tensors["logits"].shape, tensors["logits"])
            return tensors

        return stale

    report = tracediff.compare(trace, runtime=runtime)
    assert report.exit_status == 1 and report.failures[0].startswith("step 2: ")


@pytest.mark.parametrize(("mode", "cause"), [("loop", "position_ids"), ("once", "logits")])
def test_a_command_generates_by_itself_or_is_run_for_each_step(decoder, mode, cause):
    trace = tracediff.record(decoder, {"input_ids": PROMPT}, "t.h5", steps=3)
    Path("backend.py").write_text(COMMAND.format(root=str(Path(__file__).parents[2])))
    command = shlex.join([sys.executable, "backend.py", mode])
    done = tracediff_command("compare", trace.path, "--exec", command)
    step = 2 if mode == "loop" else 1
    assert done.returncode == 1 and f"cause  {cause}" in done.stdout, done.stdout + done.stderr
    assert f"(step {step}, " in done.stdout


def test_a_conversions_measures_are_means_over_all_positions(decoder, trace):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(decoder, "int8.onnx")
    whole = tracediff.compare(trace, "int8.onnx")
    alone = [tracediff.compare(trace.run(step), "int8.onnx").drift[0] for step in range(7)]
    assert not whole.causes and whole.ranking[0].effect > 0
    weights = [PROMPT.size, *[1] * 6]
    assert whole.drift[0].kl == pytest.approx(np.average([d.kl for d in alone], weights=weights))
    assert whole.drift[0].difference.relative == max(d.difference.relative for d in alone)
    limited = tracediff.compare(trace, "int8.onnx", max_drift=1e-4)
    assert limited.failures[-1].startswith(f"step {whole.drift[0].step}: logits")
    assert limited.steps[whole.drift[0].step].outcome == "failed"


def test_later_steps_share_a_budget_and_an_unmeasured_one_is_no_zero(decoder, trace, monkeypatch):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(decoder, "int8.onnx")
    first = {t.name: t.effect for t in tracediff.compare(trace.run(0), "int8.onnx").ranking}
    measure, measured = Effects.measure, []
    monkeypatch.setattr(Effects, "measure", lambda *given: measured.append(1) or measure(*given))
    monkeypatch.setattr(Effects, "cost", lambda *_: 1)
    monkeypatch.setattr(advice, "_FEWEST_MEASURED", 0)
    for budget in "_BUDGET", "_BUDGET_IF_FAINT":
        monkeypatch.setattr(advice, budget, len(first))
    whole = tracediff.compare(trace, "int8.onnx")
    assert len(first) < len(measured) <= 2 * len(first)
    assert any(t.effect == pytest.approx(first[t.name]) for t in whole.ranking if t.effect)


def test_a_conversion_is_judged_in_the_branch_that_only_later_steps_take():
    model = merged_decoder()
    trace = tracediff.record(model, {"input_ids": PROMPT}, steps=3)
    converted = onnx.ModelProto.FromString(model.SerializeToString())
    sound = tracediff.compare(trace, model)
    assert sound.passed and sound.drift[0].top_1 == 1
    assert not any("not taken" in note for note in sound.notes)
    later = next(a.g for a in converted.graph.node[0].attribute if a.name == "then_branch")
    next(node for node in later.node if node.op_type == "Softmax").op_type = "Sigmoid"
    (cause,) = tracediff.compare(trace, converted).causes
    assert (cause.node.op, cause.step) == ("Softmax", 1)

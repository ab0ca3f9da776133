"""A backend that generates by itself, and dumps each step."""

import json
import os
import shutil
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest

import tracediff
from tests.steps.decoders import (
    CACHES,
    PROMPT,
    VOCABULARY,
    WIDTH,
    audio_stream,
    genai_decoder,
    generate,
    load,
    merged_decoder,
    optimum_decoder,
    write_steps,
)
from tests.support.backend import run_backend, write_dump
from tests.support.cli import tracediff_command
from tests.support.models import normal
from tracediff import TracediffError

PAST = "past_key_values.0.key"


def without(steps, names):
    return [{name: step[name] for name in step if name not in names} for step in steps]


def at(number, name, change):
    """A slip of one input in one step."""

    def slip(step, feeds, last):
        if step == number:
            feeds[name] = np.ascontiguousarray(change(feeds[name], last))

    return slip


def exchanged(past, last=None):
    return past[:, :, [0, 1, 2, 4, 3, *range(5, past.shape[2])]]


def with_faults(model, trace, faults):
    """A generation in which nodes are wrong. `faults(step)` is as for `run_backend`."""
    steps, feeds = [], trace.inputs
    for number in range(trace.run_count):
        steps.append(feeds | run_backend(model, feeds, faults(number)))
        feeds = dict(trace.run(min(number + 1, trace.run_count - 1)).inputs)
        feeds |= {f"past_key_values.{c}": steps[-1][f"present.{c}"] for c in CACHES}
        feeds["input_ids"] = steps[-1]["logits"][:, -1:].argmax(-1)
    return steps


@pytest.mark.parametrize("build", [optimum_decoder, genai_decoder, merged_decoder])
@pytest.mark.parametrize("exposed", [True, False])
@pytest.mark.parametrize("dumps_inputs", [True, False])
def test_a_right_generation_passes(build, exposed, dumps_inputs):
    model = build()
    trace = tracediff.record(model, {"input_ids": PROMPT}, steps=4)
    steps = generate(model, trace.inputs, 4, exposed=exposed)
    report = tracediff.compare(trace, without(steps, () if dumps_inputs else trace.inputs))
    assert report.passed, str(report)
    assert [step.outcome for step in report.steps] == ["passed"] * 4
    assert report.counts["inherited"] == 0 and "in 4 steps" in str(report)


def test_the_command_line_names_the_step_and_the_slip(decoder, trace):
    write_steps(Path("out"), generate(decoder, trace.inputs, 7, at(5, PAST, exchanged)))
    files = "--json", "r.json", "--html", "r.html", "--junit", "r.xml"
    done = tracediff_command("compare", trace.path, "out", *files)
    sentence = f"step 5: {PAST} is not step 4's present.0.key; positions 3 and 4 are exchanged"
    assert done.returncode == 1 and sentence in " ".join(done.stdout.split())
    report = json.loads(Path("r.json").read_text())
    assert report["causes"] == [PAST] and report["tensors"][0]["step"] == 5
    assert [step["outcome"] for step in report["steps"]][4:] == ["passed", "failed", "not reached"]
    for file in "r.html", "r.xml":
        assert "positions 3 and 4 are exchanged" in Path(file).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        (PAST, exchanged, "positions 3 and 4 are exchanged"),
        (PAST, lambda x, _: np.roll(x, 1, 2), "rotated by 1"),
        (PAST, lambda x, _: x * (np.arange(7) < 6)[:, None], "position 6 is all zeros"),
        (PAST, lambda x, _: x[:, :, [0, 1, 2, 3, 4, 5, 5]], "position 6 holds position 5"),
        (PAST, lambda x, _: x[:, ::-1], "along axis 1, positions 0 and 1 are exchanged"),
        (PAST, lambda x, _: x.swapaxes(1, 2).reshape(x.shape), "axes 1 and 2 are exchanged"),
        (PAST, lambda x, last: last["present.1.key"], "it is step 4's present.1.key"),
        (PAST, lambda x, _: x.astype(np.float16).astype(x.dtype), "rounded to fp16"),
        (PAST, lambda x, _: x + np.float32(1e-3) * (np.arange(7) == 2)[:, None], "at position 2"),
        ("position_ids", lambda x, _: x - 1, "is 6, but after step 4's it should be 7"),
        ("attention_mask", lambda x, _: x * (np.arange(8) > 0), "should be [1, 1"),
        ("input_ids", lambda x, last: last["logits"][:, -1:].argmin(-1), "it is number 40"),
    ],
)
def test_a_wrong_handover_is_the_only_cause(decoder, trace, name, change, words):
    steps = generate(decoder, trace.inputs, 7, at(5, name, change))
    report = tracediff.compare(trace, steps, "continue")
    assert [(cause.name, cause.steps) for cause in report.causes] == [(name, (5,))], str(report)
    assert words in report.causes[0].explanation and not report.problems
    assert report.steps[6].outcome == "passed"


def test_a_token_from_the_wrong_position_is_explained(decoder):
    trace = tracediff.record(decoder, {"input_ids": PROMPT + 1}, steps=2)
    first = at(1, "input_ids", lambda x, last: last["logits"][:, :1].argmax(-1))
    (cause,) = tracediff.compare(trace, generate(decoder, trace.inputs, 2, first)).causes
    assert "the best at position 0" in cause.explanation


def test_one_slip_in_every_layer_and_step_is_one_cause(decoder, trace):
    def drop_oldest(step, feeds, last):
        for name in feeds if step >= 3 else ():
            if name.startswith("past"):
                feeds[name] = feeds[name][:, :, 1:].copy()
                feeds["attention_mask"] = np.ones((1, feeds[name].shape[2] + 1), np.int64)

    report = tracediff.compare(trace, generate(decoder, trace.inputs, 7, drop_oldest), "continue")
    assert [cause.name for cause in report.causes] == ["attention_mask", PAST]
    assert report.causes[1].steps == (3, 4, 5, 6)
    assert "it lacks position 0" in report.causes[1].explanation


@pytest.mark.parametrize("build", [optimum_decoder, genai_decoder])
@pytest.mark.parametrize("exposed", [True, False])
def test_a_cache_that_is_not_dumped_shows_in_the_next_one(build, exposed):
    model = build()
    trace = tracediff.record(model, {"input_ids": PROMPT}, steps=7)
    steps = generate(model, trace.inputs, 7, at(5, PAST, exchanged), exposed)
    (cause,) = tracediff.compare(trace, without(steps, trace.inputs), "continue").causes
    assert (cause.name, cause.step) == (PAST, 5) and "3 and 4 are exchanged" in cause.explanation


def test_one_output_that_is_cut_short_blames_its_node(decoder, trace):
    steps = without(generate(decoder, trace.inputs, 7), trace.inputs)
    steps[2]["present.0.key"] = steps[2]["present.0.key"][:, :, 1:]
    assert [cause.node.op for cause in tracediff.compare(trace, steps).causes] == ["Concat"]


def test_a_step_that_ended_after_its_inputs_is_missing(decoder, trace):
    steps = generate(decoder, trace.inputs, 7)
    steps[6] = {name: steps[6][name] for name in trace.inputs}
    report = tracediff.compare(trace, write_steps(Path("out"), steps))
    assert report.exit_status == 2 and report.steps[6].outcome == "missing"


def test_an_encoders_cache_must_be_kept():
    model, name = merged_decoder(), "past_key_values.0.encoder.value"
    trace = tracediff.record(model, {"input_ids": PROMPT}, steps=4)
    steps = generate(model, trace.inputs, 4, at(2, name, lambda x, _: x * 0))
    (cause,) = tracediff.compare(trace, steps, "continue").causes
    assert cause.explanation == f"step 2: {name} is not step 1's {name}; it is all zeros"


def test_a_stream_that_forgets_its_state_is_a_cause():
    model = audio_stream()
    trace, run = tracediff.record(model, steps=4), load(model, exposed=True)
    for forgets in False, True:
        steps, state = [], trace["state"]
        for number in range(4):
            feeds = {"chunk": trace.run(number)["chunk"], "state": state}
            steps.append(feeds | run(feeds))
            state = state if forgets and number == 2 else steps[-1]["stateN"]
        report = tracediff.compare(trace, steps)
        assert report.passed != forgets
    assert report.causes[0].explanation.endswith("stateN; it is still what step 2 read")


@pytest.fixture(scope="module")
def tied(trace):
    """A decoder, its trace, and a token that all but ties with the one that step 2 chooses."""
    best = int(trace.run(3)["input_ids"].item())
    earlier = {int(trace.run(step)["input_ids"].item()) for step in (1, 2)}
    assert best not in earlier
    rival = next(token for token in range(VOCABULARY) if token not in {best, *earlier})
    head = normal(WIDTH, VOCABULARY, seed=1)
    head[:, rival] = head[:, best] * np.float32(1 - 2e-6)
    model = optimum_decoder(head=head)
    return model, tracediff.record(model, {"input_ids": PROMPT}, steps=7), best, rival


@pytest.mark.parametrize("dumps_inputs", [True, False])
@pytest.mark.parametrize("tips", [True, False])
def test_another_token_at_a_near_tie_is_followed(tied, dumps_inputs, tips):
    model, trace, best, rival = tied
    steps = generate(model, trace.inputs, 7, at(3, "input_ids", lambda x, _: x * 0 + rival))
    scores = steps[2]["logits"][0, -1]
    if tips:
        scores[rival] = np.nextafter(scores[best], np.float32(np.inf))
    steps = without(steps, () if dumps_inputs else trace.inputs)
    report = tracediff.compare(trace, steps)
    assert report.passed and report.counts["inherited"] == 0, str(report)
    assert any(f"In step 3 the backend takes the token {rival}" in note for note in report.notes)
    # The later steps are really judged.
    steps[5]["logits"] = steps[5]["logits"] * np.float32(1.01)
    assert [(c.name, c.step) for c in tracediff.compare(trace, steps).causes] == [("logits", 5)]


def test_a_backend_that_is_run_on_the_traces_inputs_passes_at_a_tie(tied):
    model, trace, best, rival = tied
    run = load(model, exposed=True)
    steps = [run(trace.run(number).inputs) for number in range(7)]
    scores = steps[2]["logits"][0, -1]
    scores[rival] = np.nextafter(scores[best], np.float32(np.inf))
    assert tracediff.compare(trace, steps).passed


def test_a_node_that_is_wrong_in_many_steps_is_one_cause(decoder, trace):
    fault = {"key1_flat": lambda y, *_: y * np.float32(1.5)}
    steps = with_faults(decoder, trace, lambda step: fault if step >= 2 else {})
    report = tracediff.compare(trace, steps, "continue")
    assert [(c.name, c.step, c.steps) for c in report.causes] == [("key1_flat", 2, (2, 3, 4, 5, 6))]
    assert "step 2, node" in str(report) and "also in steps 3 to 6" in str(report)
    stopped = tracediff.compare(trace, steps)
    assert stopped.not_reached and "logits" not in [tensor.name for tensor in stopped.tensors]
    assert tracediff.compare(trace, steps, step=1).passed
    assert tracediff.compare(trace, steps, step=4).causes[0].steps == (4,)

    write_steps(Path("out"), steps)
    assert "in step 2" in tracediff_command("repro", trace.path, "out", "-o", "bug").stdout
    (repro,) = Path("bug").iterdir()
    assert np.array_equal(tracediff.record(repro).inputs["x1"], steps[2]["x1"])


def test_a_baseline_holds_a_node_once_for_all_steps(decoder, trace):
    def dump(folder, error):
        def faults(step):
            return {"key1_flat": lambda y, *_: y * np.float32(1 + error(step))}

        return write_steps(Path(folder), with_faults(decoder, trace, faults))

    def status(folder, *flags):
        return tracediff_command("compare", trace.path, folder, "--baseline", "known.toml", *flags)

    assert status(dump("out", lambda step: 0.01 * (step + 1)), "--update-baseline").returncode == 0
    assert Path("known.toml").read_text().count("[[cause]]") == 1
    assert status("out").returncode == 0
    grown = status(dump("worse", lambda step: 0.3 if step == 4 else 0.01))
    assert grown.returncode == 1 and "step 4" in grown.stdout


def test_a_shortcut_is_one_finding_for_all_steps(decoder, trace):
    def in_fp16(y, x, weight):
        return x @ weight.astype(np.float16).astype(np.float32)

    weighted = [
        n.output[0] for n in decoder.graph.node if n.input[-1][0] == "w" and n.op_type == "MatMul"
    ]
    steps = with_faults(decoder, trace, lambda step: dict.fromkeys([*weighted, "logits"], in_fp16))
    report = tracediff.compare(trace, steps)
    assert len(report.shortcuts) == len(report.causes) == 1, str(report)
    assert all(step.counts for step in report.steps)
    assert tracediff.compare(trace, steps, allow=report.shortcuts[0].name).passed


@pytest.mark.parametrize("form", ["folders", "from 1", "archives", "one archive", "fp16", "text"])
def test_every_form_of_dump_is_judged_to_its_last_step(decoder, trace, form):
    def write(steps):
        shutil.rmtree("out", ignore_errors=True)
        Path("out").mkdir()
        if form == "one archive":
            parts = {f"turn_{n}/{k}": v for n, step in enumerate(steps) for k, v in step.items()}
            np.savez("out/steps.npz", **parts)
        for number, step in enumerate(steps):
            if form == "archives":
                np.savez(f"out/step_{number}.npz", **step)
            elif form in ("folders", "from 1"):
                write_dump(Path(f"out/Result_{number + (form == 'from 1')}"), step)
            elif form == "fp16":
                narrow = {k: v.astype(np.float16) for k, v in step.items() if v.dtype == np.float32}
                write_dump(Path(f"out/{number}"), narrow)
            elif form == "text":
                Path(f"out/step{number}").mkdir()
                for name in trace.outputs:
                    np.savetxt(f"out/step{number}/{quote(name)}.txt", step[name].ravel(), "%.6e")
        return tracediff.compare(trace, "out")

    steps = generate(decoder, trace.inputs, 7, exposed=False)
    report = write(steps)
    assert report.passed, str(report)
    steps[6]["logits"] = steps[6]["logits"] * np.float32(1.5)
    assert [(cause.name, cause.step) for cause in write(steps).causes] == [("logits", 6)]


@pytest.mark.parametrize("lost", [0, 3, 6])
def test_a_missing_step_is_no_match(decoder, trace, lost):
    shutil.rmtree(write_steps(Path("out"), generate(decoder, trace.inputs, 7)) / f"step_{lost}")
    report = tracediff.compare(trace, "out")
    assert report.exit_status == 2 and f"step {lost} is not in out" in report.problems[0]
    partial = tracediff.compare(trace, "out", allow_partial=True)
    assert partial.passed and "in 6 of 7 steps" in " ".join(str(partial).split())


def test_steps_past_the_trace_are_judged_too(decoder, trace):
    steps = generate(decoder, trace.inputs, 9)
    assert len(tracediff.compare(trace, steps).steps) == 9
    steps[8]["logits"] = -steps[8]["logits"]
    assert tracediff.compare(trace, steps).causes[0].step == 8


def test_a_step_left_from_an_earlier_run_is_no_match(decoder, trace):
    write_steps(Path("out"), generate(decoder, trace.inputs, 7))
    for file in Path("out/step_6").iterdir():
        os.utime(file, (file.stat().st_mtime - 60,) * 2)
    report = tracediff.compare(trace, "out")
    assert report.exit_status == 2 and "left from an earlier run" in report.problems[0]


def test_a_dump_of_one_step_must_say_which(decoder, trace):
    write_dump(Path("out"), generate(decoder, trace.inputs, 7)[4])
    with pytest.raises(TracediffError, match="--step N"):
        tracediff.compare(trace, "out")
    assert tracediff.compare(trace, "out", step=4).passed
    with pytest.raises(TracediffError, match="no run 7"):
        tracediff.compare(trace, "out", step=7)


def test_another_prompt_blames_nothing(decoder, trace):
    steps = generate(decoder, trace.inputs | {"input_ids": PROMPT + 1}, 7)
    report = tracediff.compare(trace, steps, "continue")
    assert report.exit_status == 2 and "other inputs" in report.problems[0]


@pytest.mark.parametrize("dumps_inputs", [True, False])
def test_several_runs_never_pass_on_a_trace_of_one(decoder, trace, dumps_inputs):
    steps = without(generate(decoder, trace.inputs, 2), () if dumps_inputs else trace.inputs)
    report = tracediff.compare(
        tracediff.record(decoder, trace.inputs), write_steps(Path("o"), steps)
    )
    assert report.exit_status == 2


def test_golden_outputs_follow_a_generation(decoder):
    golden = tracediff.record(decoder, {"input_ids": PROMPT}, steps=7, outputs_only=True)
    assert tracediff.compare(golden, generate(decoder, golden.inputs, 7, exposed=False)).passed
    steps = generate(decoder, golden.inputs, 7, at(5, PAST, exchanged), exposed=False)
    assert [cause.name for cause in tracediff.compare(golden, steps).causes] == [PAST]

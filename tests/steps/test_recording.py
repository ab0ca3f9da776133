"""`record --steps`, and what `show` and `export` make of such a trace."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest

import tracediff
from tests.steps.decoders import (
    HEAD_SIZE,
    HEADS,
    PROMPT,
    WIDTH,
    audio_stream,
    floats,
    genai_decoder,
    generate,
    integers,
    load,
    merged_decoder,
    model_of,
    optimum_decoder,
)
from tests.support.cli import tracediff_command
from tests.support.models import node, normal, small_cnn
from tracediff import TracediffError


@pytest.mark.parametrize("build", [optimum_decoder, genai_decoder, merged_decoder])
def test_each_step_is_fed_as_a_real_generation_feeds_it(build):
    model = build()
    trace = tracediff.record(model, {"input_ids": PROMPT}, steps=4)
    assert trace.run_count == 4
    for number, step in enumerate(generate(model, trace.inputs, 4, exposed=False)):
        run = trace.run(number)
        for name, value in step.items():
            assert run[name].shape == value.shape, name
            np.testing.assert_allclose(run[name], value, atol=2e-4, err_msg=name)


def test_the_cache_gives_what_the_whole_text_gives(decoder, trace):
    text = np.concatenate([trace.run(step)["input_ids"] for step in range(7)], 1)
    whole = tracediff.record(decoder, {"input_ids": text})
    np.testing.assert_allclose(trace.run(6)["logits"], whole["logits"][:, -1:], atol=2e-4)


@pytest.mark.parametrize("build", [optimum_decoder, genai_decoder, merged_decoder])
def test_a_given_prompt_gets_an_empty_past(build):
    for given in {"inputs": {"input_ids": PROMPT}}, {"fills": {"input_ids": "3,17,8"}}:
        inputs = tracediff.record(build(), **given).inputs
        past = next(value for name, value in inputs.items() if name.startswith("past"))
        assert past.shape == (1, HEADS, 0, HEAD_SIZE)
        assert np.array_equal(inputs["input_ids"], PROMPT)


def test_kv_cache_dim_is_a_head_size():
    assert tracediff.record(genai_decoder())["past_key_values.0.key"].shape[2:] == (4, HEAD_SIZE)
    past = floats("past_key_values.0.key", "batch_size", 3, "past_sequence_length", "kv_cache_dim")
    bare = model_of([node("Identity", [past.name], ["y"])], [past], [floats("y", *"abcd")], {})
    assert tracediff.record(bare)["y"].shape == (1, 3, 4, 64)
    assert tracediff.record(bare, dims={"kv_cache_dim": 32})["y"].shape == (1, 3, 4, 32)


def test_the_weights_are_stored_once_and_each_cache_once():
    model = optimum_decoder(places=normal(8192, WIDTH))
    prompt = {"input_ids": np.zeros((1, 200), np.int64)}
    short, long = (tracediff.record(model, prompt, f"{n}.h5", steps=n) for n in (2, 6))
    made = sum(long.run(step)[name].nbytes for step in range(2, 6) for name in long)
    grown = os.path.getsize(long.path) - os.path.getsize(short.path)
    carried = 4 * 4 * long["present.0.key"].nbytes
    # Each tensor costs a few hundred bytes of HDF5's own, and of the index.
    assert grown < made + 4 * 600 * len(long.header.tensors) < made + carried


@pytest.mark.parametrize(
    ("names", "carry"),
    [
        (("state", "stateN"), None),
        (("h0", "hn"), None),
        (("cached_key", "new_cached_key"), None),
        (("before", "after"), {"after": "before"}),
        (("before", "after"), {"before": "after"}),
    ],
)
def test_a_stream_carries_its_state_and_gets_a_new_chunk(names, carry):
    trace = tracediff.record(audio_stream(*names), steps=3, carry=carry)
    first, second, third = map(trace.run, range(3))
    assert not first[names[0]].any()
    assert np.array_equal(third[names[0]], second[names[1]])
    assert not np.array_equal(third["chunk"], second["chunk"])


def test_a_recurrent_state_has_the_chunks_batch_size():
    inputs = [floats("input", None, None), floats("state", 2, None, 8)]
    model = model_of(
        [node("Neg", ["state"], ["stateN"])], inputs, [floats("stateN", 2, None, 8)], {}
    )
    assert tracediff.record(model, shapes={"input": (3, 64)}, steps=2)["state"].shape == (2, 3, 8)


def test_a_stream_takes_its_chunks_from_a_folder():
    onnx.save(audio_stream("before", "after"), "vad.onnx")
    Path("chunks").mkdir()
    for number in range(11):
        np.savez(f"chunks/chunk_{number}.npz", chunk=normal(1, 12, seed=number))
    done = tracediff_command(
        "record", "-m", "vad.onnx", "--inputs", "chunks", "--carry", "after=before"
    )
    assert done.returncode == 0 and "11 steps" in done.stdout
    trace = tracediff.open_trace("traces/vad.h5")
    assert np.array_equal(trace.run(10)["chunk"], normal(1, 12, seed=10))
    assert np.array_equal(trace.run(10)["before"], trace.run(9)["after"])


def test_a_mask_of_a_fixed_length_fills_up_and_then_slides():
    nodes = [node("Gather", ["table", "input_ids"], ["logits"]), node("Neg", ["past"], ["present"])]
    inputs = [integers("input_ids", 1, 1), integers("attention_mask", 1, 3), floats("past", 2)]
    outputs = [floats("logits", 1, 1, 5), floats("present", 2)]
    model = model_of(nodes, inputs, outputs, {"table": normal(5, 5)})
    for first, second in ([1, 0, 0], [1, 1, 0]), ([0, 0, 1], [0, 1, 1]):
        trace = tracediff.record(model, {"attention_mask": [first]}, steps=4)
        masks = [trace.run(step)["attention_mask"][0].tolist() for step in range(4)]
        assert masks == [first, second, [1, 1, 1], [1, 1, 1]]


@pytest.mark.parametrize(
    ("model", "asked", "message"),
    [
        (small_cnn()[0], {"steps": 2}, "needs a state to carry"),
        (audio_stream(), {"steps": 0}, "1 or more"),
        (audio_stream(), {"steps": 10**9}, "at most 10,000"),
        (audio_stream(), {"carry": {"stateN": "state"}}, "--steps N"),
        (audio_stream(), {"steps": 2, "carry": {"nothing": "state"}}, "an output and an input"),
        (audio_stream(), {"steps": 2, "carry": {"speech": "state"}}, "step 1 cannot follow"),
        (optimum_decoder(), {"steps": 2, "inputs": [{"input_ids": PROMPT}] * 2}, "one prompt"),
        (optimum_decoder(), {"steps": 70, "inputs": {"input_ids": PROMPT}}, "in step 62"),
    ],
)
def test_what_cannot_be_generated_is_refused(model, asked, message):
    with pytest.raises(TracediffError, match=message):
        tracediff.record(model, path="t.h5", **asked)
    assert not os.listdir()


def test_show_and_export_reach_every_step(decoder, trace):
    shown = tracediff_command("show", trace.path, "present.0.key", "--step", 5).stdout
    assert f"float32[1,{HEADS},8,{HEAD_SIZE}]" in shown
    assert "step 0 of 0 to 6" in tracediff_command("show", trace.path, "--only", "x0").stdout
    assert tracediff_command("export", trace.path, "-o", "m").returncode == 0
    again = tracediff.record("m", "m")
    assert again.run_count == 7
    assert np.array_equal(again.run(6)["logits"], trace.run(6)["logits"])
    # What is expected is no backend's dump.
    with pytest.raises(TracediffError):
        tracediff.compare(trace, "m")
    assert tracediff_command("export", trace.path, "-o", "one", "--step", 5).returncode == 0
    fed = tracediff.record("one").inputs
    np.testing.assert_allclose(load(decoder)(fed)["logits"], trace.run(5)["logits"], atol=2e-4)


def test_a_folder_of_npy_files_has_one_for_each_step(decoder, trace):
    tracediff.record(decoder, {"input_ids": PROMPT}, "arrays", steps=2)
    assert np.array_equal(np.load("arrays/step_1/logits.npy"), trace.run(1)["logits"])

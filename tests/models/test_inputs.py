import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import tracediff
from tests.models.folders import A, B, data_set_folder, said, save_model, subtraction
from tests.support.backend import run_onnxruntime
from tests.support.models import make_model, node, normal
from tracediff.core.errors import TracediffError

FLOAT, INT, BOOL = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.BOOL


def model_of(inputs, nodes=(), weights=None):
    """`inputs` maps a name to its type and then its dimensions."""
    nodes = nodes or [node("Identity", [next(iter(inputs))], ["y"])]
    model = make_model(nodes, {}, weights=weights)
    for name, (element, *dims) in inputs.items():
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, element, dims))
    return model


def feeds_of(model, config=None, **options):
    save_model("repo/onnx/model.onnx", model)
    if config:
        Path("repo/config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    return tracediff.record("repo/onnx/model.onnx", path="t.h5", **options).inputs


def shapes_of(feeds):
    return [value.shape for value in feeds.values()]


def encoder():
    ids = (INT, "batch_size", "sequence_length")
    nodes = [
        node("Cast", ["input_ids"], ["narrow"], to=onnx.TensorProto.INT32),
        node("Gather", ["words", "narrow"], ["w"]),
        node("Gather", ["types", "token_type_ids"], ["t"]),
        node("Add", ["w", "t"], ["y"]),
    ]
    inputs = {"input_ids": ids, "attention_mask": ids, "token_type_ids": ids}
    return model_of(inputs, nodes, {"words": normal(5, 4), "types": normal(2, 4)})


def decoder(mask_length):
    """Joins the cache's keys and the new ones, whose length the mask must then have."""
    inputs = {
        "input_ids": (INT, "batch_size", "sequence_length"),
        "position_ids": (INT, "batch_size", "sequence_length"),
        "attention_mask": (INT, "batch_size", mask_length),
        "past_key_values.0.key": (FLOAT, "batch_size", 1, "past_sequence_length", 1),
    }
    nodes = [
        node("Gather", ["table", "input_ids"], ["new"]),
        node("Squeeze", ["past_key_values.0.key", "axes"], ["old"]),
        node("Concat", ["old", "new"], ["keys"], axis=1),
        node("Cast", ["attention_mask"], ["mask"], to=FLOAT),
        node("Sub", ["mask", "keys"], ["y"]),
    ]
    return model_of(inputs, nodes, {"table": normal(9), "axes": np.int64([1, 3])})


def test_ids_stay_inside_their_tables_and_the_mask_hides_nothing():
    feeds = feeds_of(encoder(), {"vocab_size": 30000}, dims={"sequence_length": 200})
    assert [np.unique(value).tolist() for value in feeds.values()] == [[0, 1, 2, 3, 4], [1], [0, 1]]


def test_the_seed_alone_decides_the_numbers():
    first, again, other = (feeds_of(subtraction(), seed=seed) for seed in (1, 1, 2))
    assert first["a"].tolist() == again["a"].tolist() != other["a"].tolist()
    assert first["a"].tolist() != first["b"].tolist()


@pytest.mark.parametrize(
    ("mask_length", "dims", "new", "past"),
    [
        ("total_sequence_length", {}, 16, 4),
        ("total_sequence_length", {"total_sequence_length": 9, "sequence_length": 2}, 2, 7),
        ("past_sequence_length + sequence_length", {"past_sequence_length": 0}, 16, 0),
        ("past_sequence_length + 1", {}, 1, 4),
        ("past_sequence_length + 1", {"sequence_length": 3}, 3, 4),
        ("sequence_length", {}, 16, 0),
        (None, {}, 16, 4),
    ],
)
def test_a_decoders_mask_and_positions_follow_its_cache(mask_length, dims, new, past):
    model = decoder(mask_length)
    feeds = feeds_of(model, dims=dims)
    assert shapes_of(feeds) == [(1, new), (1, new), (1, past + new), (1, 1, past, 1)]
    assert feeds["position_ids"].tolist() == [list(range(past, past + new))]
    assert run_onnxruntime(model, feeds)["y"].shape == (1, past + new)


@pytest.mark.parametrize(
    ("inputs", "config", "shapes"),
    [
        (
            {"pixel_values": (FLOAT, "N", "num_channels", "height", "width")},
            None,
            [(1, 3, 224, 224)],
        ),
        (
            {"pixel_values": (FLOAT, None, None, None, None)},
            {"vision_config": {"image_size": [6, 8], "num_channels": 2}},
            [(1, 2, 6, 8)],
        ),
        ({"image": (FLOAT, "unk__1", "unk__2", "unk__3", 3)}, None, [(1, 224, 224, 3)]),
        (
            {"input_features": (FLOAT, "batch_size", "feature_size", "encoder_sequence_length")},
            {"num_mel_bins": 128.0, "max_source_positions": "50"},
            [(1, 128, 100)],
        ),
        ({"input_values": (FLOAT, "batch_size", "sequence_length")}, None, [(1, 16000)]),
        ({"ids": (INT, "b", "seq")}, {"n_positions": 8}, [(1, 4)]),
        ({"ids": (INT, 2, 5), "mask": (INT, "?", "?")}, None, [(2, 5), (2, 5)]),
        ({"x": (FLOAT, "2*frames + 1"), "z": (FLOAT, "frames")}, None, [(33,), (16,)]),
        (
            {"past.0": (FLOAT, *(f"past.0_dynamic_axes_{axis}" for axis in range(4)))},
            {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 2},
            [(1, 2, 4, 8)],
        ),
    ],
)
def test_sizes_come_from_names_places_and_config(inputs, config, shapes):
    assert shapes_of(feeds_of(model_of(inputs), config)) == shapes


def test_sizes_fit_the_weights():
    nodes = [node("Conv", ["x", "w"], ["c"], group=2), node("MatMul", ["z", "m"], ["y"])]
    inputs = {"x": (FLOAT, "n", "channels", 4, 4), "z": (FLOAT, None, None)}
    model = model_of(inputs, nodes, {"w": normal(2, 5, 1, 1), "m": normal(11, 2)})
    assert shapes_of(feeds_of(model)) == [(1, 10, 4, 4), (1, 11)]


def test_settings_get_values_that_a_model_can_run_on():
    inputs = {
        "input": (INT, "batch_size", "phonemes"),
        "input_lengths": (INT, "batch_size"),
        "scales": (FLOAT, 3),
        "speed": (FLOAT, 1),
        "sr": (INT,),
        "key_padding_mask": (BOOL, 1, 2),
        "attention_mask": (FLOAT, 1, 2),
        "d": (FLOAT, 50, 2),
    }
    nodes = [node("Add", ["d", "attention_mask"], ["s"]), node("Div", ["s", "d"], ["y"])]
    feeds = feeds_of(model_of(inputs, nodes), dims={"phonemes": 7})
    settings = [value.tolist() for value in feeds.values()][1:-1]
    assert settings == [[7], [1, 1, 1], [1], 16000, [[False, False]], [[0, 0]]]
    assert feeds["d"].min() >= 0.5


def test_scalars_empty_tensors_and_sequences_can_be_generated():
    model = model_of({"f": (FLOAT,), "s": (onnx.TensorProto.STRING,), "mask": (BOOL, 0, 1)})
    model.graph.input.append(onnx.helper.make_tensor_sequence_value_info("list", INT, [2]))
    *tensors, items = feeds_of(model, fills={"mask": "rand"}).values()
    assert [value.shape for value in tensors + items] == [(), (), (0, 1), (2,), (2,), (2,)]


def test_every_element_type_can_be_generated():
    types = sorted(onnx.helper.get_all_tensor_dtypes())
    feeds = feeds_of(model_of({f"x{element}": (element, 2, 50) for element in types}))
    for element, value in zip(types, feeds.values(), strict=True):
        assert value.dtype == onnx.helper.tensor_dtype_to_np_dtype(element)
        assert len(set(value.ravel().tolist())) > 1


def test_flags_set_sizes_and_contents_and_guesses_are_printed():
    save_model("bert.onnx", encoder())
    flags = "--dim sequence_length=3 --fill attention_mask=1,1,0 --fill token_type_ids=zeros"
    output = said("record", "-m", "bert.onnx", *flags.split())
    assert "Guessed batch_size=1;" in output and "random in 0..4" in output
    feeds = tracediff.open_trace("traces/bert.h5").inputs
    assert feeds["attention_mask"].tolist() == [[1, 1, 0]]
    assert feeds["token_type_ids"].tolist() == [[0, 0, 0]]
    said("record", "-m", "bert.onnx", "--shape", "input_ids=2x5")
    assert shapes_of(tracediff.open_trace("traces/bert.h5").inputs) == [(2, 5)] * 3
    assert "--shape NAME=1x128" in said("record", "-m", "bert.onnx", "--shape", "2x5", status=2)


def test_given_inputs_outrank_the_folders_and_so_does_a_seed():
    data_set_folder()
    assert tracediff.record("case", path="t.h5", inputs={"a": B, "b": [[1, 1]]})["y"].sum() == 1
    assert tracediff.record("case", path="t.h5", seed=0)["a"].tolist() != A.tolist()


def test_inputs_left_out_are_generated_to_fit_the_given_ones():
    save_model("bert.onnx", encoder())
    np.savez("given.npz", input_ids=np.int64([[1, 2, 3], [4, 0, 1]]))
    output = said("record", "-m", "bert.onnx", "--inputs", "given.npz")
    assert "No value is given for attention_mask, token_type_ids" in output
    assert shapes_of(tracediff.open_trace("traces/bert.h5").inputs) == [(2, 3)] * 3


def test_an_initializer_listed_as_an_input_is_fed_only_if_given():
    model = make_model([node("Sub", ["a", "b"], ["y"])], {"a": A, "b": B}, weights={"b": B})
    assert list(feeds_of(model)) == ["a"]
    assert not tracediff.record(model, path="t.h5", inputs={"a": A, "b": A})["y"].any()


IDS = np.zeros((1, 3), np.int64)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"inputs": {"input_ids": IDS * 1.0}},
            r"int64\[batch_size,sequence_length\].*float64\[1,3\]",
        ),
        ({"inputs": {"input_ids": IDS[0]}}, r"int64\[batch_size,sequence_length\].*int64\[3\]"),
        ({"inputs": {"input_ids": [[0.5]]}}, "float64"),
        ({"inputs": {"input_ids": None}}, "empty optional"),
        ({"inputs": {"ids": IDS}}, "'ids'.*input_ids, attention_mask"),
        ({"inputs": {"input_ids": IDS, "attention_mask": IDS[:, :2]}}, "is 3 in.*but 2 in"),
        ({"inputs": {"input_ids": IDS}, "dims": {"batch_size": 2}}, "is 2 in --dim, but 1 in"),
        ({"inputs": {"input_ids": IDS}, "fills": {"input_ids": "ones"}}, "both"),
        ({"dims": {"seq": 2}}, "'seq'.*batch_size, sequence_length"),
        ({"dims": {"batch_size": -1}}, "negative"),
        ({"dims": {"batch_size": 10**12}}, "over the limit"),
        ({"shapes": {"ids": (1, 2)}}, "'ids'.*input_ids"),
        ({"shapes": {"input_ids": (2,)}}, r"sequence_length\], but --shape asks for \[2\]"),
        ({"fills": {"mask": "ones"}}, "'mask'.*attention_mask"),
        ({"fills": {"input_ids": "0.5"}}, "does not fit.*int64"),
        ({"fills": {"input_ids": "1,2"}}, r"2 numbers.*\[1, 16\]"),
    ],
)
def test_what_does_not_fit_the_model_is_refused_naming_both_sides(options, message):
    with pytest.raises(TracediffError, match=message):
        feeds_of(encoder(), **options)


def test_a_broken_config_is_named_and_passed_over():
    save_model("net/model.onnx")
    Path("net/config.json").write_text('{"image_size": 32,}')
    assert "config.json is not valid JSON" in said("record", "-m", "net")

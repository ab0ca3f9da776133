"""Arithmetic, logic, casts, constants, strings, sequences, optionals and maps."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

import tracediff
from tests.reference.differential import (
    SETTINGS,
    assert_agrees_with_onnxruntime,
    assert_model_agrees,
    reference_outputs,
    run_reference,
    shapes,
    single_node,
    tensors,
)
from tests.support.models import make_model, node, normal
from tracediff.reference.element_types import numbered_type

NUMBERS = [np.float32, np.float64, np.int32, np.int64]
# The first opset at which onnxruntime has all of the types.
BINARY = {
    **dict.fromkeys(["Add", "Sub", "Mul", "Div"], (7, NUMBERS)),
    **dict.fromkeys(["Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"], (12, NUMBERS)),
    **dict.fromkeys(["Max", "Min"], (12, [*NUMBERS, np.float16])),
    **dict.fromkeys(["Sum", "Mean"], (8, [np.float32])),
    **dict.fromkeys(["And", "Or", "Xor"], (7, [np.bool_])),
    **dict.fromkeys(["BitwiseAnd", "BitwiseOr", "BitwiseXor"], (18, [np.int8, np.uint32])),
    "Mod": (10, [*NUMBERS, np.uint8, np.int8]),
    "BitShift": (11, [np.uint8, np.uint64]),
}
CAST_TYPES = [*NUMBERS, np.float16, np.bool_, np.int8, np.int16]
ML = "ai.onnx.ml"


def strings(*texts):
    return np.array(texts, object)


@SETTINGS
@given(data=st.data(), shape=shapes(min_side=0))
@pytest.mark.parametrize("ops", [list(BINARY)[start::4] for start in range(4)], ids="+".join)
def test_binary_operators(ops, data, shape):
    for op in ops:
        since, types = BINARY[op]
        a = data.draw(tensors(shape, types))
        b = data.draw(tensors(shape[data.draw(st.integers(0, 4)) :], [a.dtype]))
        attributes = {}
        if op in ("Div", "Mod"):
            b = np.where(b == 0, 3, b).astype(a.dtype)
        if op == "Mod":
            attributes["fmod"] = int(a.dtype.kind == "f" or data.draw(st.booleans()))
        if op == "BitShift":
            attributes["direction"] = data.draw(st.sampled_from(["LEFT", "RIGHT"]))
        assert_agrees_with_onnxruntime(op, [a, b], attributes, data.draw(st.integers(since, 23)))


@pytest.mark.parametrize("op", ["Abs", "Neg", "Floor", "Ceil", "Round", "Sign", "IsNaN", "IsInf"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_unary_operators(op, dtype):
    x = np.array([-2.5, -0.5, 0, 0.5, 1.5, 2.4, np.inf, -np.inf], dtype)
    assert_agrees_with_onnxruntime(op, [x])
    assert_agrees_with_onnxruntime(op, [x[0]])


@SETTINGS
@given(data=st.data(), x=tensors(dtypes=NUMBERS), opset=st.integers(12, 23))
def test_clip_and_where(data, x, opset):
    low, high = (data.draw(st.none() | tensors([], [x.dtype])) for _ in range(2))
    assert_agrees_with_onnxruntime("Clip", [x, low, high], None, opset)
    other = data.draw(tensors(x.shape[1:], [x.dtype]))
    assert_agrees_with_onnxruntime("Where", [x > 0, x, other], None, opset)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_an_omitted_clip_bound_is_the_largest_finite_value(dtype):
    (y,) = reference_outputs("Clip", [np.array([np.inf, -1], dtype), np.zeros((), dtype)])
    assert (y.dtype, y.tolist()) == (dtype, [float(ml_dtypes.finfo(dtype).max), 0])


@SETTINGS
@given(x=tensors(dtypes=CAST_TYPES), to=st.sampled_from(CAST_TYPES), opset=st.integers(7, 23))
def test_cast(x, to, opset):
    element = helper.np_dtype_to_tensor_dtype(np.dtype(to))
    assert_agrees_with_onnxruntime("Cast", [x], {"to": element}, opset)


@pytest.mark.parametrize("top", [np.inf, np.finfo(np.float32).max])
def test_either_reading_of_an_omitted_clip_bound_passes(top):
    model, feeds = single_node("Clip", [np.float32([np.inf, -1]), np.float32(0)])
    assert tracediff.compare(tracediff.record(model, feeds), {"y0": np.float32([top, 0])}).passed


def test_cast_to_and_from_strings():
    for x in (np.array([True, False]), np.array([1, -2.5, np.nan, -np.inf], "f"), np.int64(2**62)):
        assert_agrees_with_onnxruntime("Cast", [x], {"to": TensorProto.STRING})
    for to in (TensorProto.INT64, TensorProto.BOOL, TensorProto.FLOAT, TensorProto.INT8):
        texts = strings("0", "-7", "100.5", str(2**62 + 1))
        assert_agrees_with_onnxruntime("Cast", [texts], {"to": to})


@pytest.mark.parametrize(("opset", "infinity"), [(19, np.nan), (24, 240)])
def test_saturation_of_infinity_follows_the_opset(opset, infinity):
    x = np.array([np.inf, 1e6], np.float32)
    (y,) = reference_outputs("Cast", [x], {"to": TensorProto.FLOAT8E4M3FNUZ}, opset)
    np.testing.assert_array_equal(y.astype(np.float32), [infinity, 240])


def test_cast_like_takes_a_round_mode():
    inputs = [np.float32([3]), np.ones(1, ml_dtypes.float8_e8m0fnu)]
    assert float(reference_outputs("CastLike", inputs, {"round_mode": "down"}, 24)[0][0]) == 2


@SETTINGS
@given(
    bounds=st.lists(st.integers(-40, 40), min_size=2, max_size=2),
    delta=st.sampled_from([1, 3, -1, -7]),
    dtype=st.sampled_from(NUMBERS),
)
def test_range(bounds, delta, dtype):
    unit = 0.1 if np.dtype(dtype).kind == "f" else 1
    assert_agrees_with_onnxruntime("Range", [dtype(value * unit) for value in (*bounds, delta)])


@pytest.mark.parametrize(
    "attributes",
    [
        {"value": numpy_helper.from_array(strings("a", "é"))},
        {"value_float": 1.5},
        {"value_floats": [1.5, 2.0]},
        {"value_int": 0},
        {"value_ints": [3]},
        {"value_string": "é"},
        {"value_strings": ["a", ""]},
    ],
    ids=lambda attributes: next(iter(attributes)),
)
def test_constant_forms(attributes):
    assert_agrees_with_onnxruntime("Constant", [], attributes)


def test_sparse_constants_and_initializers_are_dense():
    values, places = numpy_helper.from_array(np.float32([5]), "w"), np.array([2])
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(places), [2, 2])
    model = make_model(
        [node("Constant", [], ["c"], sparse_value=sparse), node("Add", "cw", "y")], {}
    )
    model.graph.sparse_initializer.append(sparse)
    assert run_reference(model, {})["y"].tolist() == [[0, 0], [10, 0]]


def test_string_operators():
    texts = strings("the café", "The", " ", "a,b,,c")
    assert_agrees_with_onnxruntime("StringConcat", [texts, np.array("!", object)])
    assert_agrees_with_onnxruntime("StringSplit", [texts], {"delimiter": ","}, outputs=2)
    assert_agrees_with_onnxruntime("StringSplit", [texts], {"maxsplit": 1}, outputs=2)
    assert_agrees_with_onnxruntime("RegexFullMatch", [texts], {"pattern": "[tT]he.*"})
    assert_agrees_with_onnxruntime("Equal", [texts, texts[1:2]])


def test_string_normalizer_drops_whole_elements_and_keeps_accents():
    attributes = {"stopwords": ["the"], "case_change_action": "UPPER"}
    (y,) = reference_outputs("StringNormalizer", [strings("the café", "The", "")], attributes)
    assert y.tolist() == ["THE CAFÉ", ""]


@SETTINGS
@given(data=st.data(), length=st.integers(1, 3), keepdims=st.sampled_from([0, 1]))
def test_sequences(data, length, keepdims):
    feeds = {
        "x": normal(2, length),
        "extra": normal(2, *[1] * keepdims, seed=1),
        "insert": np.array(data.draw(st.integers(-length, length))),
        "pick": np.array(data.draw(st.integers(-length - 1, length))),
    }
    nodes = [
        node("SplitToSequence", ["x"], ["parts"], axis=-1, keepdims=keepdims),
        node("SequenceInsert", ["parts", "extra", "insert"], ["more"]),
        node("SequenceAt", ["more", "pick"], ["one"]),
        node("SequenceErase", ["more", "pick"], ["fewer"]),
        node("SequenceLength", ["fewer"], ["length"]),
        node("ConcatFromSequence", ["more"], ["joined"], axis=-1, new_axis=1),
    ]
    assert_model_agrees(make_model(nodes, feeds, [n.output[0] for n in nodes]), feeds)


def test_an_optional_is_its_element_or_none():
    feeds = {"x": normal(2)}
    nodes = [
        node("Optional", [], ["empty"], type=helper.make_tensor_type_proto(1, [2])),
        node("Optional", ["x"], ["full"]),
        node("OptionalHasElement", ["empty"], ["no"]),
        node("OptionalHasElement", ["full"], ["yes"]),
        node("OptionalGetElement", ["full"], ["element"]),
    ]
    outputs = run_reference(make_model(nodes, feeds, ["empty", "no", "yes", "element"]), feeds)
    assert (outputs["empty"], outputs["no"], outputs["yes"]) == (None, False, True)
    np.testing.assert_array_equal(outputs["element"], feeds["x"], strict=True)


TABLE = normal(3, 2)
LINEAR = {"coefficients": [1.0, 2.0, -1.0, 0.5], "intercepts": [0.5, 0.0]}
CATEGORIES = {"cats_strings": ["a", "b"], "cats_int64s": [4, 5]}


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("ZipMap", [TABLE], {"classlabels_strings": ["a", "b"]}),
        ("ZipMap", [TABLE[0]], {"classlabels_int64s": [7, 3]}),
        ("CategoryMapper", [strings("b", "c")], CATEGORIES),
        ("CategoryMapper", [np.array([[4, 6]])], CATEGORIES),
        ("Binarizer", [TABLE], {"threshold": 0.2}),
        ("Scaler", [np.array([[1, 2]])], {"offset": [0.5, 1.0], "scale": [0.5, 3.0]}),
        ("Normalizer", [TABLE], {"norm": "L2"}),
        ("Normalizer", [np.array([[1, -4], [0, 0]])], {"norm": "L1"}),
        ("Normalizer", [np.float32([2, -4])], {"norm": "MAX"}),
        ("Imputer", [np.float32([[0, 1]])], {"imputed_value_floats": [4.0, 5.0]}),
        ("OneHotEncoder", [strings("b", "c")], {"cats_strings": ["a", "b"]}),
        ("ArrayFeatureExtractor", [TABLE, np.array([1])], {}),
        ("LinearRegressor", [TABLE], LINEAR | {"targets": 2}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_classical_machine_learning(op, inputs, attributes):
    assert_agrees_with_onnxruntime(op, inputs, attributes, domain=ML)


@pytest.mark.parametrize(("form", "right"), [("DENSE", [1, 7]), ("SPARSE", [1, 0, 7, 0])])
def test_cast_map(form, right):
    attributes = {"cast_to": "TO_INT64", "map_form": form, "max_map": 4}
    model, _ = single_node("CastMap", [0], attributes, domain=ML)
    assert run_reference(model, {"x0": {2: 7.5, 0: 1.0}})["y0"].tolist() == [right]


def test_every_element_type_has_the_number_that_onnx_gives_it():
    for number in TensorProto.DataType.values()[1:]:
        assert numbered_type(number) == helper.tensor_dtype_to_np_dtype(number)

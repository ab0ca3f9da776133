from itertools import pairwise

import numpy as np
import pytest
from onnx import TensorProto

from tests.dumps.cases import CONV1, CONV2, RELU, TANH, noted, result
from tests.dumps.writers import files, nhwc, quoted
from tests.support.backend import write_dump
from tests.support.cli import tracediff_command
from tests.support.models import make_model, node, normal


def batchless(value):
    return value[0] if value.shape[:1] == (1,) else value


def retyped(old, new):
    return lambda value: value.astype(new) if value.dtype == old else value


def each(change, tensors):
    return {name: change(value) for name, value in tensors.items()}


def raw(folder, tensors):
    return files(folder, tensors, quoted(".bin"), np.ndarray.tobytes)


CONVENTIONS = [
    (nhwc, "NHWC"),
    (np.ravel, "flat"),
    (batchless, "batch axis"),
    (np.atleast_1d, "Scalars"),
    (lambda value: batchless(nhwc(value)), "NHWC"),
    (lambda value: nhwc(value).ravel(), "NHWC"),
    (retyped(np.int64, np.int32), "int64 tensors are stored as int32"),
    (retyped(bool, np.uint8), "bool tensors are stored as uint8"),
    (retyped(np.float32, np.float64), "stored as float64"),
    (lambda value: value.astype(np.float32), "int64 tensors are stored as float32"),
    (lambda value: value.astype(value.dtype.newbyteorder(">")), ""),
]


@pytest.mark.parametrize(("change", "words"), CONVENTIONS)
def test_a_convention_is_stated_and_hides_no_fault(cnn, tmp_path, change, words):
    assert noted(cnn.assert_all_match(write_dump(tmp_path / "d", each(change, cnn.right))), words)
    cnn.assert_all_match(each(change, cnn.right | cnn.feeds))
    cnn.assert_blames(TANH, each(change, cnn.with_fault_in(TANH)))


@pytest.mark.parametrize("odd", [CONV1, CONV2])
@pytest.mark.parametrize("change", [nhwc, np.ravel, batchless, retyped(np.float32, np.int32)])
def test_one_tensor_in_another_form_is_a_cause(cnn, tmp_path, change, odd):
    cnn.assert_blames(odd, write_dump(tmp_path / "d", cnn.right | {odd: change(cnn.right[odd])}))


@pytest.mark.parametrize(
    ("change", "odd"),
    [(nhwc, CONV1), (nhwc, CONV2), (nhwc, TANH), (batchless, CONV1), (batchless, TANH)],
)
def test_the_one_tensor_that_breaks_the_convention_is_a_cause(cnn, tmp_path, change, odd):
    tensors = each(change, cnn.right) | {odd: cnn.right[odd]}
    cnn.assert_blames(odd, write_dump(tmp_path / "dump", tensors))


@pytest.mark.parametrize("change", [nhwc, np.ravel, batchless])
def test_a_wrong_size_is_a_cause_under_any_convention(cnn, change):
    tensors = each(change, cnn.right | {RELU: cnn.right[RELU][:, :, :-1]})
    cnn.assert_blames(RELU, tensors)


def test_a_raw_file_that_is_too_long_is_a_cause_only_among_files_that_fit(cnn, tmp_path):
    padded = each(lambda value: np.append(value, value.flat[:4]), cnn.right)
    cnn.assert_blames(RELU, raw(tmp_path / "one", cnn.right | {RELU: padded[RELU]}))
    assert cnn.compare(raw(tmp_path / "all", {RELU: padded[RELU]})).exit_status == 2


@pytest.mark.parametrize(
    ("first", "x"),
    [
        (node("Transpose", ["x"], ["a"], perm=[0, 3, 1, 2]), normal(1, 5, 6, 3)),
        (node("Transpose", ["x"], ["a"], perm=[0, 3, 1, 2]), normal(1, 6, 6, 6)),
        (node("Unsqueeze", ["x", "zero"], ["a"]), normal(5, 6)),
        (node("Cast", ["x"], ["a"], to=TensorProto.INT64), np.float32([1, 2, 3])),
    ],
)
def test_a_node_that_does_nothing_is_no_convention(case_of, first, x):
    nodes = [first, node("Neg", ["a"], ["b"])]
    case = case_of(make_model(nodes, {"x": x}, weights={"zero": np.array([0])}), {"x": x})
    assert case.compare({"a": x, "b": -x}).causes[0].name == "a"


def test_a_wrong_shape_that_spreads_is_no_convention(case_of):
    names = "xabcdefg"
    feeds = {"x": normal(1, 5, 6)}
    nodes = [node("Sin", [a], [b]) for a, b in pairwise(names)]
    case = case_of(make_model(nodes, feeds), feeds)
    assert case.compare(case.run({"c": lambda right, x: right[0]})).causes[0].name == "c"


def test_nhwc_where_no_shape_shows_it(case_of):
    feeds = {"x": normal(1, 6, 6, 6)}
    nodes = [node("Sin", ["x"], ["a"]), node("Exp", ["a"], ["b"]), node("Tanh", ["b"], ["c"])]
    case = case_of(make_model(nodes, feeds), feeds)
    assert noted(case.assert_all_match(each(nhwc, case.right)), "NHWC")
    case.assert_blames("b", each(nhwc, case.with_fault_in("b")))
    case.assert_blames("b", case.right | {"b": nhwc(case.right["b"])})


def test_an_unclear_layout_is_said_so_and_the_flag_settles_it(case_of, tmp_path):
    feeds = {"x": normal(1, 4, 9, 8)}
    case = case_of(
        make_model([node("Sin", ["x"], ["a"]), node("Tanh", ["a"], ["b"])], feeds), feeds
    )
    tensors = case.run({"a": lambda right, x: normal(*right.shape, seed=9)})
    dump = raw(tmp_path / "dump", each(nhwc, tensors))
    report = case.compare(dump)
    assert report.exit_status == 2 and "--layout" in result(report, "a").reason
    case.assert_blames("a", dump, layout="nhwc")
    right = raw(tmp_path / "right", each(nhwc, case.right))
    assert tracediff_command("compare", case.trace.path, right, "--layout", "nchw").returncode == 1


def test_int32_may_clamp_the_end_of_a_slice_but_not_overflow(case_of):
    feeds = {"x": np.array([np.iinfo(np.int64).max, 5]), "y": np.array([2**20, 5])}
    nodes = [node("Identity", ["x"], ["ends"]), node("Mul", ["y", "y"], ["square"])]
    case = case_of(make_model(nodes, feeds, ["ends", "square"]), feeds)
    case.assert_blames("square", {"ends": np.int32([2**31 - 1, 5]), "square": np.int32([0, 25])})

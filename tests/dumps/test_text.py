"""Text as programs print it."""

from pathlib import Path

import numpy as np
import pytest

import tracediff
from tests.dumps.cases import result
from tests.dumps.writers import as_text, put
from tests.support.models import make_model, node, normal


@pytest.fixture
def tanh(case_of):
    feeds = {"x": normal(3, 8)}
    return case_of(
        make_model([node("Sin", ["x"], ["a"]), node("Tanh", ["a"], ["y"])], feeds), feeds
    )


def dump_of(case, text, name="y"):
    np.save(put(Path("dump/a.npy"), ""), case.right["a"])
    return put(Path(f"dump/{name}.txt"), text).parent


def rows(value, word=str):
    return [",".join(map(word, row)) for row in value]


FORMS = {
    "ndarray": lambda v: (
        "[" + ",\n ".join(f"[{row}]" for row in rows(v)) + "], shape=[3, 8], strides=[8, 1], "
        "layout=Cc (0x5), const ndim=2\n"
    ),
    "numpy": repr,
    "torch": lambda v: f"tensor({np.array2string(v, precision=4)}, grad_fn=<TanhBackward0>)\n",
    "candle": lambda v: f"{np.array2string(v, precision=4, separator=', ')}\nTensor[[3, 8], f32]",
    "quoted commas": lambda v: "\n".join(rows(v, lambda x: f'"{x!s}"'.replace(".", ","))),
    "pandas": lambda v: "\n".join(["0,1,2,3,4,5,6,7", *rows(v)]),
    "pandas with its index": lambda v: "\n".join(
        [",0,1,2,3,4,5,6,7", *(f"{index},{row}" for index, row in enumerate(rows(v)))]
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_printed_tensors_read_like_clean_ones(tanh, form):
    tanh.assert_all_match(dump_of(tanh, FORMS[form](tanh.right["y"])))
    tanh.assert_blames("y", dump_of(tanh, FORMS[form](tanh.with_fault_in("y")["y"])))
    given = put(Path("x.txt"), FORMS[form](tanh.feeds["x"]))
    assert np.allclose(tracediff.record(tanh.model, given)["x"], tanh.feeds["x"], atol=1e-4)


@pytest.mark.parametrize(
    ("encode", "reason"),
    [
        (lambda v: as_text(v).encode("utf-16"), "Save it as UTF-8"),
        (lambda v: np.array2string(v, threshold=5), "Print them all"),
        (lambda v: "3 8\n" + as_text(v), "such as a shape"),
        (lambda v: as_text(v, "%.0f"), "too few digits"),
    ],
)
def test_text_that_cannot_be_judged_says_why(tanh, encode, reason):
    report = tanh.compare(dump_of(tanh, encode(tanh.right["y"])))
    assert report.exit_status == 2 and reason in result(report, "y").reason


def test_zeros_that_stand_for_small_values_are_no_match(case_of):
    feeds = {"x": normal(64, scale=1e-7)}
    case = case_of(make_model([node("Neg", ["x"], ["y"])], feeds), feeds)
    report = case.compare(put(Path("a/y.txt"), "0.000000\n" * 64).parent)
    assert report.exit_status == 2 and "too few digits" in result(report, "y").reason
    case.assert_blames("y", put(Path("b/y.txt"), "0.500000\n" * 64).parent)


def test_the_old_windows_spellings_of_infinity_and_nan(case_of):
    feeds = {"x": np.float32([50, 60, -55, -70, 0.5])}
    case = case_of(make_model([node("Tanh", ["x"], ["y"])], feeds), feeds)
    file = put(Path("dump/y.txt"), "1.#QNAN0 1.#INF00e+000 -1.#IND -1.#INF 0.462117 # the end\n")
    assert case.assert_blames("y", file.parent).causes[0].mismatch.wrong == 4
    read = tracediff.record(case.model, file)["x"]
    assert np.array_equal(read[:4], [np.nan, np.inf, np.nan, -np.inf], equal_nan=True)


def test_fractions_are_not_cut_to_integers(case_of):
    feeds = {"x": np.array([7, 9, 11])}
    case = case_of(make_model([node("Div", ["x", "k"], ["y"])], feeds, weights={"k": 2}), feeds)
    file = put(Path("dump/y.txt"), "3.5 4.5 5.5\n")
    case.assert_blames("y", file.parent)
    with pytest.raises(tracediff.TracediffError, match="cannot hold"):
        tracediff.record(case.model, file)

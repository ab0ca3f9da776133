import json
import unicodedata

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.dumps import writers
from tests.dumps.cases import CONV2, TANH, noted, result, verdicts
from tests.dumps.writers import files, put, stonnx_name
from tests.support.backend import write_dump
from tests.support.cli import tracediff_command
from tests.support.models import make_model, node, normal
from tracediff.core.errors import TracediffError


@pytest.fixture
def chain(case_of):
    def make(*names, ops=("Sin", "Exp", "Tanh", "Cos", "Sigmoid")):
        feeds = {"x": normal(4, 6)}
        nodes = [node(op, [a], [b]) for op, a, b in zip(ops, ("x", *names), names, strict=False)]
        return case_of(make_model(nodes, feeds), feeds)

    return make


def test_stonnx_names_without_collisions(chain, tmp_path):
    case = chain("/a/b.0/Sin", "c.1", "y")
    report = case.assert_all_match(files(tmp_path / "right", case.right, stonnx_name))
    assert noted(report, "cut at the last dot")
    case.assert_blames("c.1", files(tmp_path / "wrong", case.with_fault_in("c.1"), stonnx_name))


@pytest.mark.parametrize("last", ["input", "input.4", "input.8"])
def test_contents_settle_a_collision(chain, tmp_path, last):
    case = chain("input", "input.4", "input.8", "y")
    written = {name: case.right[name] for name in (last, "y")}
    report = case.compare(files(tmp_path / "dump", written, stonnx_name))
    assert report.passed
    assert verdicts(report) == dict.fromkeys(case.trace, "unchecked") | dict.fromkeys(
        written, "match"
    )
    reason = next(tensor.reason for tensor in report.tensors if tensor.reason)
    assert "input.npy" in reason and "input.4" in reason and noted(report, "--names")


def test_a_faulty_file_in_a_collision_is_not_blamed_on_a_guess(chain, tmp_path):
    case = chain("input.1", "input.4", "y")
    report = case.compare(files(tmp_path / "dump", case.with_fault_in("input.4"), stonnx_name))
    assert verdicts(report) == {"input.1": "unchecked", "input.4": "unchecked", "y": "cause"}
    assert "Exp" in [step.op for step in report.causes[0].region]


def test_a_fault_that_only_a_colliding_file_shows_does_not_pass(chain, tmp_path):
    case = chain("input.1", "input.4", "y", ops=("Sin", "Exp", "Sign"))
    report = case.compare(files(tmp_path / "dump", case.with_fault_in("input.4"), stonnx_name))
    assert report.exit_status == 2 and "input.npy" in report.problems[0]


def test_a_collision_after_a_fault_adds_no_cause(chain, tmp_path):
    case = chain("a", "input.1", "input.4", "y")
    dump = files(tmp_path / "dump", case.with_fault_in("a"), stonnx_name)
    assert not case.assert_blames("a", dump).problems


def test_equal_tensors_in_a_collision_are_both_unchecked(chain, tmp_path):
    case = chain("t.1", "t.2", "y", ops=("Sin", "Identity", "Exp"))
    report = case.compare(files(tmp_path / "dump", case.right, stonnx_name))
    assert verdicts(report) == {"t.1": "unchecked", "t.2": "unchecked", "y": "match"}


def test_an_index_keeps_colliding_names_apart(chain, tmp_path):
    case = chain("a/b", "a_b", "y")
    case.assert_all_match(writers.indexed(tmp_path / "dump", case.right, case))


def test_a_stale_file_does_not_hide_a_fault(chain, tmp_path):
    case = chain("a", "y")
    write_dump(tmp_path / "dump", {"0_a": case.right["a"], "1_y": case.right["y"]})
    dump = write_dump(tmp_path / "dump", {"2_y": case.with_fault_in("y")["y"]})
    report = case.compare(dump)
    assert verdicts(report)["y"] == "unchecked" and not report.passed


def test_names_that_differ_in_case_may_have_overwritten_each_other(chain, tmp_path):
    case = chain("Relu", "relu", "y")
    report = case.compare(
        write_dump(tmp_path / "dump", {"Relu": case.right["relu"], "y": case.right["y"]})
    )
    assert verdicts(report) == {"Relu": "unchecked", "relu": "match", "y": "match"}


def test_a_weight_does_not_collide_with_a_tensor_of_another_shape(case_of, tmp_path):
    feeds = {"x": normal(2, 3)}
    nodes = [node("MatMul", ["x", "fc.weight"], ["fc.out"])]
    case = case_of(make_model(nodes, feeds, weights={"fc.weight": normal(3, 4)}), feeds)
    case.assert_blames("fc.out", files(tmp_path / "d", case.with_fault_in("fc.out"), stonnx_name))


def test_nothing_pairs_by_substring_or_position(chain, tmp_path):
    case = chain("conv", "relu")
    dump = write_dump(tmp_path / "dump", {"my_conv": case.right["conv"], "1": case.right["relu"]})
    with pytest.raises(TracediffError, match=r"(?s)my_conv\.npy.*conv, relu.*--names"):
        case.compare(dump)


def test_absent_and_empty_dumps(cnn, tmp_path):
    with pytest.raises(TracediffError, match="nowhere"):
        cnn.compare(tmp_path / "nowhere")
    (tmp_path / "empty").mkdir()
    with pytest.raises(TracediffError, match="holds no tensors"):
        cnn.compare(tmp_path / "empty")


def test_two_dumps_in_one_folder_are_not_guessed_between(cnn, tmp_path):
    write_dump(tmp_path / "dump/golden", cnn.right)
    write_dump(tmp_path / "dump/device", cnn.with_fault_in(TANH))
    with pytest.raises(TracediffError, match="device/, golden/"):
        cnn.compare(tmp_path / "dump")


def test_inner_tensors_pair_by_bare_name_only_where_it_is_unique(case_of, tmp_path):
    def value(name, kind=TensorProto.FLOAT, shape=(3,)):
        return helper.make_tensor_value_info(name, kind, shape)

    def branch(op, name):
        return helper.make_graph([node(op, ["x"], [name])], name, [], [value(name)])

    body = helper.make_graph(
        [node("Identity", ["go"], ["on"]), node("Sin", ["v"], ["step"])],
        "body",
        [value("i", TensorProto.INT64, ()), value("go", TensorProto.BOOL, ()), value("v")],
        [value("on", TensorProto.BOOL, ()), value("step")],
    )
    branches = {"then_branch": branch("Exp", "grown"), "else_branch": branch("Neg", "flipped")}
    nodes = [
        node("If", ["yes"], ["chosen"], name="if", **branches),
        node("Loop", ["two", "yes", "chosen"], ["y"], name="loop", body=body),
    ]
    feeds = {"x": normal(3)}
    weights = {"yes": np.array(True), "two": np.array(2)}
    case = case_of(make_model(nodes, feeds, weights=weights), feeds)
    case.assert_all_match(writers.plain_script(tmp_path / "scoped", dict(case.trace), case))
    bare = {name.rpartition("/")[2]: value for name, value in case.trace.items()}
    report = case.compare(write_dump(tmp_path / "bare", bare))
    matched = [name for name, verdict in verdicts(report).items() if verdict == "match"]
    assert [name.rpartition("/")[2] for name in matched] == ["grown", "chosen", "y"]
    assert "step.npy" in report.unpaired


def _lines(separator, rows):
    return "".join(f"{name}{separator}{file}\n" for name, file in rows)


NAMES_FILES = {
    "json": lambda rows: "\ufeff" + json.dumps(dict(rows), ensure_ascii=False, indent=1),
    "json, files first": lambda rows: json.dumps({file: name for name, file in rows}),
    "tabs": lambda rows: _lines("\t", rows),
    "windows": lambda rows: "\ufeff" + _lines(", ", rows).replace("\n", "\r\n\r\n"),
    "backslashes": lambda rows: _lines(
        ";", [(n, "C:\\out\\" + f.replace("/", "\\")) for n, f in rows]
    ),
    "quoted": lambda rows: "# names\ntensor file\n" + "".join(f'"{n}"  "{f}"\n' for n, f in rows),
    "more columns": lambda rows: "".join(f"7,{name},{file},f32\n" for name, file in rows),
    "no extension": lambda rows: _lines("\t", [(n, f.removesuffix(".npy")) for n, f in rows]),
    "decomposed": lambda rows: unicodedata.normalize("NFD", _lines("\t", rows)),
}


@pytest.mark.parametrize("form", NAMES_FILES)
def test_names_files_as_people_save_them(cnn, tmp_path, form):
    file_of = {name: f"déjà vu/{index}.npy" for index, name in enumerate(cnn.right)}
    names = put(tmp_path / "names", NAMES_FILES[form](list(file_of.items())))
    cnn.assert_all_match(files(tmp_path / "right", cnn.right, file_of.get), names=names)
    wrong = files(tmp_path / "wrong", cnn.with_fault_in(CONV2), file_of.get)
    cnn.assert_blames(CONV2, wrong, names=names)


def test_a_names_file_may_cover_only_the_odd_names(cnn, tmp_path):
    tensors = cnn.with_fault_in(TANH)
    tensors["activation"] = tensors.pop(TANH)
    dump = writers.plain_script(tmp_path / "dump", tensors, cnn)
    put(tmp_path / "names.txt", "/block.0/Tanh activation.npy\n")
    run = tracediff_command("compare", cnn.trace.path, dump, "--names", "names.txt")
    assert run.returncode == 1 and "/block.0/Tanh" in run.stdout


def test_a_names_file_reaches_nothing_outside_the_dump(cnn, tmp_path):
    write_dump(tmp_path, {"outside": cnn.right["logits"]})
    dump = write_dump(tmp_path / "dump", {"17": cnn.right["17"]})
    report = cnn.compare(dump, names=put(tmp_path / "names.txt", "logits ../outside.npy"))
    assert result(report, "logits").verdict == "missing" and noted(report, "../outside.npy")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ('{"logits": "out\\logits.npy"}', "not valid JSON"),
        ('{"logits": 3}', "no pair of names"),
        ("logits\n", "no pair of names"),
        ("logits a.npy".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_names_file_is_named(cnn, tmp_path, data, message):
    with pytest.raises(TracediffError, match=message):
        cnn.compare(cnn.right, names=put(tmp_path / "names", data))


def test_the_rule_of_a_large_model(case_of, tmp_path):
    feeds = {"x": normal(2)}
    nodes = [node("Neg", ["x"], [f"/l.{i}/Neg_output_0"], name=f"/l.{i}/Neg") for i in range(1300)]
    case = case_of(make_model(nodes, feeds), feeds)
    tensors = {f"_l.{index}_Neg_0": -feeds["x"] for index in range(1300)}
    case.assert_all_match(tensors | {"scratch": feeds["x"]})
    assert case.compare({"_l.1299_Neg_0": -feeds["x"]}).counts["match"] == 1

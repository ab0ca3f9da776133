import json
import os

import h5py
import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import save_file

import tracediff
from tests.dumps import writers
from tests.dumps.cases import CONV1, CONV2, INDEX, MASK, SECOND_HALF, TANH, noted, verdicts
from tests.dumps.writers import WRITERS, as_text, files, put, quoted
from tests.support.backend import write_dump
from tests.support.cli import tracediff_command
from tests.support.models import make_model, node, normal
from tracediff.core.errors import TracediffError
from tracediff.sources.dumps.open import open_dump


@pytest.mark.parametrize("write", WRITERS)
def test_a_correct_dump_passes_with_full_coverage(cnn, tmp_path, write):
    cnn.assert_all_match(write(tmp_path / "dump", cnn.right, cnn))


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("faulty", [CONV1, SECOND_HALF, "logits"])
def test_a_fault_is_blamed_on_its_node(cnn, tmp_path, write, faulty):
    cnn.assert_blames(faulty, write(tmp_path / "dump", cnn.with_fault_in(faulty), cnn))


def test_the_command_states_the_rule_and_conventions(cnn, tmp_path):
    dump = writers.qnn(tmp_path / "dump", cnn.with_fault_in(CONV2), cnn)
    run = tracediff_command("compare", cnn.trace.path, dump, "--json", "report.json")
    assert run.returncode == 1
    output = " ".join(run.stdout.split())
    assert "NHWC" in output and "`_` before a leading digit" in output
    tensors = json.loads((tmp_path / "report.json").read_text())["tensors"]
    assert [tensor["name"] for tensor in tensors if tensor["verdict"] == "cause"] == [CONV2]


@pytest.mark.parametrize("named", [True, False])
def test_onnx_test_data_pairs_by_inner_name_or_order(cnn, tmp_path, named):
    def write(tensors):
        order = cnn.trace.outputs[::-1] if named else cnn.trace.outputs
        for index, name in enumerate(order):
            proto = numpy_helper.from_array(tensors[name], name if named else "")
            put(tmp_path / f"dump/test_data_set_0/output_{index}.pb", proto.SerializeToString())
        return tmp_path / "dump"

    report = cnn.compare(write(cnn.right))
    assert report.passed and report.counts["match"] == 4
    cnn.assert_blames("best", write(cnn.with_fault_in("best")))


def test_tensorprotos_may_list_their_values(cnn, tmp_path):
    def encode(value):
        kind = helper.np_dtype_to_tensor_dtype(value.dtype)
        return helper.make_tensor("", kind, value.shape, value.ravel()).SerializeToString()

    cnn.assert_all_match(files(tmp_path / "dump", cnn.right, quoted(".pb"), encode))


def test_a_polygraphy_runner_can_be_chosen(cnn, tmp_path):
    dump = writers.polygraphy(tmp_path, cnn.with_fault_in(TANH), cnn)
    assert noted(cnn.assert_blames(TANH, dump), "runner trt")
    cnn.assert_all_match(dump / "onnxrt")
    with pytest.raises(TracediffError, match="runners are trt, onnxrt"):
        cnn.compare(dump / "other")


def test_another_trace_and_array_likes_are_dumps(cnn):
    other = tracediff.record(cnn.model, cnn.feeds, "other.h5", runtime="onnxruntime")
    cnn.assert_all_match(other.path)
    report = cnn.assert_all_match({name: value.tolist() for name, value in cnn.right.items()})
    assert not noted(report, "Paired")


def test_terminate_reads_nothing_past_the_first_cause(cnn):
    read = []

    class Watched(dict):
        def __getitem__(self, name):
            read.append(name)
            return super().__getitem__(name)

    report = tracediff.compare(cnn.trace, Watched(cnn.with_fault_in(CONV1)))
    assert [cause.name for cause in report.causes] == [CONV1]
    assert set(read) == {CONV1}


def _packed(value):
    return numpy_helper.from_array(value).raw_data


def _safetensors(folder, tensors):
    stored = {n: v.astype(np.int8) if v.dtype == ml_dtypes.int4 else v for n, v in tensors.items()}
    save_file(stored, put(folder / "dump.safetensors", b""))
    return folder


def _hdf5_bits(folder, tensors):
    with h5py.File(put(folder / "dump.h5", b""), "w") as file:
        for name, value in tensors.items():
            file[name] = value.view(f"u{value.itemsize}")
    return folder / "dump.h5"


NARROW_WRITERS = {
    "npy": write_dump,
    "pb": lambda folder, tensors: files(
        folder, tensors, quoted(".pb"), lambda v: numpy_helper.from_array(v).SerializeToString()
    ),
    "raw": lambda folder, tensors: files(folder, tensors, quoted(".raw"), _packed),
    "text": lambda folder, tensors: files(folder, tensors, quoted(".txt"), as_text),
    "widened": lambda folder, tensors: write_dump(
        folder, {name: value.astype(np.float32) for name, value in tensors.items()}
    ),
    "safetensors": _safetensors,
    "hdf5": _hdf5_bits,
}


@pytest.mark.parametrize("form", NARROW_WRITERS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int4"])
def test_narrow_types(case_of, tmp_path, form, dtype):
    x = normal(3, 5, scale=2).astype(dtype)
    nodes = [node("Transpose", ["x"], ["y"]), node("Transpose", ["y"], ["z"])]
    case = case_of(make_model(nodes, {"x": x}, opset=21), {"x": x})
    write = NARROW_WRITERS[form]
    case.assert_all_match(write(tmp_path / "right", {"y": x.T.copy(), "z": x}))
    case.assert_blames("z", write(tmp_path / "wrong", {"y": x.T.copy(), "z": x[::-1].copy()}))


@pytest.mark.parametrize("dtype", [">f4", "f8", "f2"])
def test_raw_floats_of_another_width_or_byte_order(cnn, tmp_path, dtype):
    def encode(value):
        return (value.astype(dtype) if value.dtype == np.float32 else value).tobytes()

    cnn.assert_all_match(files(tmp_path / "dump", cnn.right, quoted(".bin"), encode))


def test_wrong_integers_in_float_files_are_blamed(cnn, tmp_path):
    tensors = cnn.run({INDEX: lambda right, x: right + 900})
    cnn.assert_blames(INDEX, writers.qnn(tmp_path / "dump", tensors, cnn))


@pytest.mark.parametrize(
    "encode",
    [
        lambda value: as_text(value, "%.4f", " "),
        lambda value: as_text(value, "%.3e", ", "),
        lambda value: as_text(value, "%.4g", ";").replace(".", ","),
        lambda value: "\ufeff# a tensor\n" + as_text(value, "%.9g").replace("\n", "\r\n\r\n"),
        lambda value: str(value.tolist()),
        lambda value: str(np.round(value.astype(float), 4).tolist()),
    ],
)
def test_text_is_judged_at_its_digits(cnn, tmp_path, encode):
    cnn.assert_all_match(files(tmp_path / "right", cnn.right, quoted(".txt"), encode))
    wrong = files(tmp_path / "wrong", cnn.with_fault_in(TANH), quoted(".txt"), encode)
    assert noted(cnn.assert_blames(TANH, wrong), "digits that it has")


def test_a_fault_that_rounds_does_not_pass_as_short_text(cnn, tmp_path):
    tensors = cnn.run({TANH: lambda right, x: np.round(right, 2)})
    cnn.assert_blames(TANH, files(tmp_path / "dump", tensors, quoted(".txt"), as_text))


def test_sequences(case_of, tmp_path):
    x = normal(3, 4)
    nodes = [
        node("SplitToSequence", ["x"], ["a/rows"]),
        node("ConcatFromSequence", ["a/rows"], ["y"], axis=0),
    ]
    case = case_of(make_model(nodes, {"x": x}), {"x": x})

    def forms(rows, folder):
        y = np.concatenate(rows)
        yield {"a/rows": rows, "y": y}
        yield write_dump(folder / "npy", {f"a/rows.{i}": r for i, r in enumerate(rows)} | {"y": y})
        put(folder / "pb/a_rows.pb", numpy_helper.from_list(rows).SerializeToString())
        yield write_dump(folder / "pb", {"y": y})

    for dump in forms(np.split(x, 3), tmp_path / "right"):
        assert not case.assert_all_match(dump).unpaired
    for dump in forms(np.split(x, 3)[::-1], tmp_path / "wrong"):
        case.assert_blames("a/rows", dump)


def test_strings(case_of, tmp_path):
    x = np.array(["é", "b c"], object)
    case = case_of(make_model([node("Identity", ["x"], ["y"])], {"x": x}), {"x": x})
    case.assert_all_match(write_dump(tmp_path / "npy", {"y": x.astype(str)}))
    case.assert_all_match(put(tmp_path / "text/y.txt", "é\r\nb c\r\n").parent)
    case.assert_blames("y", write_dump(tmp_path / "wrong", {"y": x[::-1].astype(str)}))


def test_stray_files_are_harmless_and_listed(cnn, tmp_path):
    tensors = {name: value for name, value in cnn.right.items() if name != "17"}
    weights = {w.name: numpy_helper.to_array(w) for w in cnn.model.graph.initializer}
    dump = write_dump(tmp_path / "dump", tensors | weights | cnn.feeds)
    strays = ["17.txt", "logits.txt", "run.log", "scratch.npy", "old/logits.npy"]
    for stray in [*strays, ".DS_Store", "._logits.npy"]:
        put(dump / stray, "ran in 3 ms")
    report = cnn.compare(dump)
    assert report.passed and verdicts(report)["17"] == "missing"
    assert sorted(report.unpaired) == sorted(strays)


def test_a_trace_in_the_folder_does_not_vouch_for_the_backend(cnn, tmp_path):
    put(tmp_path / "dump/reference.h5", cnn.trace.path.read_bytes())
    with pytest.raises(TracediffError, match=r"nothing in .* pairs"):
        cnn.compare(tmp_path / "dump")


def test_a_tensorproto_may_keep_its_data_beside_it(cnn, tmp_path):
    proto = numpy_helper.from_array(cnn.right[MASK], MASK)
    put(tmp_path / "dump/mask.data", proto.raw_data)
    onnx.external_data_helper.set_external_data(proto, "mask.data")
    proto.ClearField("raw_data")
    assert proto.data_location == TensorProto.EXTERNAL
    put(tmp_path / "dump/mask.pb", proto.SerializeToString())
    assert verdicts(cnn.compare(tmp_path / "dump"))[MASK] == "match"


def test_moved_values_in_text_may_be_rounded_twice(case_of, tmp_path):
    feeds = {"x": normal(100, 100)}
    case = case_of(make_model([node("Transpose", ["x"], ["y"])], feeds), feeds)
    case.assert_all_match(writers.rknn_text(tmp_path / "dump", case.right, case))


def test_many_large_files_do_not_use_up_descriptors(case_of, tmp_path):
    if not os.path.isdir("/dev/fd"):
        pytest.skip("needs /dev/fd to count descriptors")
    feeds = {"x": normal(1 << 16)}
    nodes = [node("Identity", ["x"], [f"y{index}"]) for index in range(200)]
    case = case_of(make_model(nodes, feeds), feeds)
    source = open_dump(write_dump(tmp_path / "dump", case.trace), case.trace)
    before = len(os.listdir("/dev/fd"))
    kept = list(source.values())
    assert len(os.listdir("/dev/fd")) - before < 150
    np.testing.assert_array_equal(kept[-1], feeds["x"])


def test_only_fresh_files_count(cnn, tmp_path):
    dump = write_dump(tmp_path / "dump", cnn.right)
    assert list(open_dump(dump, cnn.trace, fresh=lambda file: file.stem == "17")) == ["17"]
    with pytest.raises(TracediffError, match="holds no tensors"):
        open_dump(writers.hdf5(tmp_path, cnn.right, cnn), cnn.trace, fresh=lambda file: False)

"""The cases themselves: valid, seeded, and with no result that the spec leaves open."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import tracediff
from tests.probe import faulty


def tensors(folder, role):
    paths = sorted((folder / "test_data_set_0").glob(f"{role}_*.pb"))
    return [numpy_helper.to_array(onnx.load_tensor(path)) for path in paths]


def files_in(place):
    return {path.relative_to(place): path.read_bytes() for path in Path(place).rglob("*.*")}


def test_with_no_backend_the_cases_are_written_as_a_test_suite():
    report = tracediff.probe(op_types=["ScatterND", "CumSum"], output="suite", cases=20)
    folders = list(Path("suite").iterdir())
    assert report.passed and report.written == len(folders) > 80
    for folder in folders:
        onnx.checker.check_model(folder / "model.onnx", full_check=True)
        assert tensors(folder, "output")
    assert tracediff.compare("suite/CumSum_30", runtime=faulty.correct).passed


def test_a_seed_gives_the_same_cases_and_more_cases_can_be_bought():
    for place, seed in ("a", 1), ("b", 1), ("c", 2):
        tracediff.probe(op_types="Tile", output=place, seed=seed, cases=10)
    assert files_in("a") == files_in("b") != files_in("c")
    more = tracediff.probe(op_types="Tile", output="more", seed=1, cases=60)
    assert more.written > 3 * len(list(Path("a").iterdir()))


def test_nothing_is_made_that_overflows_or_leaves_the_domain():
    tracediff.probe(op_types=["Abs", "Log", "Mod", "ReduceProd"], output="suite", cases=60)
    seen = set()
    for folder in Path("suite").iterdir():
        model = onnx.load(folder / "model.onnx")
        inputs, (result, *_) = tensors(folder, "input"), tensors(folder, "output")
        op = model.graph.node[0].op_type
        is_varied = "random values" in model.doc_string and len(model.graph.node) == 1
        if not is_varied or not inputs:
            continue
        seen.add((op, result.dtype.kind))
        assert not np.isnan(result.astype(np.float64)).any()
        if op == "Mod":
            assert model.graph.initializer or inputs[-1].all()
        if op == "ReduceProd" and result.dtype.kind in "iu" and inputs[0].size:
            whole = np.prod(inputs[0].astype(object)), np.prod(result.astype(object))
            assert whole[0] == whole[1]
    assert {("Log", "f"), ("Mod", "i"), ("ReduceProd", "i")} <= seen


@pytest.mark.parametrize("ops", ["Conv,Pad,Slice,TopK", "Gemm,ReduceMax,Split,Transpose,Where"])
def test_onnxruntime_is_not_falsely_reported(ops):
    report = tracediff.probe(op_types=ops.split(","), runtime=faulty.correct, cases=8)
    assert report.passed and report.cases > 300, str(report)


def test_every_standard_operator_has_cases():
    report = tracediff.probe(runtime=faulty.correct, cases=0)
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    assert standard - {operator.op for operator in report.operators} == {"ImageDecoder"}

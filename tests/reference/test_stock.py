"""The shortcut past the stock evaluator's registry."""

import subprocess
import sys

import onnx

from tracediff.reference.registry import find_kernel
from tracediff.reference.stock import from_its_own_module, from_the_registry


def test_it_finds_the_class_that_the_registry_would():
    found = 0
    for schema in onnx.defs.get_all_schemas_with_history():
        for opset in schema.since_version, onnx.defs.onnx_opset_version():
            is_ours = find_kernel("", schema.name, opset)
            if not is_ours and (quick := from_its_own_module(schema.name, opset)):
                # The registry leaves out ReduceMin_11, a subclass that adds nothing.
                assert quick._run is from_the_registry("", schema.name, opset)._run, schema.name
                found += 1
    assert found > 300


def test_the_stock_evaluator_still_works_afterwards():
    program = """
import numpy, onnx, tracediff
model = onnx.parser.parse_model(
    '<ir_version: 9, opset_import: ["" : 20]> g (float[1] x) => (float[1] y) { y = Neg(x) }'
)
feeds = {"x": numpy.ones(1, "f")}
assert tracediff.record(model, feeds)["y"] == -1
assert onnx.reference.ReferenceEvaluator(model).run(None, feeds) == [-1]
"""
    subprocess.run([sys.executable, "-c", program], check=True)

"""The ways of running a model that the benchmark has a row for."""

import logging
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

import tracediff
from tracediff.backends.expose import tensor_names
from tracediff.backends.fp16 import convert_to_fp16
from tracediff.models.model import Model

NCNN = "benchmarks.accuracy.ncnn_runtime:load"
RUNTIMES = {name: name for name in ("onnxruntime", "tract", "openvino", "mnn", "opencv")}
RUNTIMES["ncnn"] = NCNN
_FLOAT32_SHORTCUTS = ("winograd", "strassen", "gpu-functions", "fitted-functions", "fp16-weights")
# What a backend folds into the kernel before it.
_FUSED_IN = frozenset(
    "Add BatchNormalization Clip Div Erf Gelu Mul Pow Relu Sigmoid Sqrt Sub Tanh".split()  # noqa: SIM905
)


def every_tensor(model: Model) -> list[str]:
    return tensor_names(model)


def ends_of_fusions(model: Model) -> list[str]:
    """Without the tensors whose only reader is elementwise, so that the runtime can fuse them."""
    readers = Counter(name for node in model.nodes for name in set(node.reads))
    folded = {name for node in model.nodes if node.op in _FUSED_IN for name in node.reads}
    return [name for name in tensor_names(model) if name not in folded or readers[name] > 1]


def quantised(trace: tracediff.Trace) -> tracediff.Trace:
    """The model with QuantizeLinear and DequantizeLinear around its products, as a trace."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = iter([{name: np.array(value) for name, value in trace.inputs.items()}])

        def get_next(self):
            return next(self.feeds, None)

    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        original, result = Path(folder, "original.onnx"), Path(folder, f"{trace.name}.onnx")
        onnx.save(
            onnx.shape_inference.infer_shapes(onnx.load_from_string(bytes(trace.model.data))),
            original,
        )
        products = ["Conv", "Gemm", "MatMul"]
        quantization.quantize_static(original, result, Reader(), op_types_to_quantize=products)
        return tracediff.record(result, trace.inputs)


class Row(NamedTuple):
    name: str
    # The --runtime of each runtime that has such a mode.
    runtimes: Mapping[str, str]
    # What the backend's precision is stated as.
    flags: Mapping[str, Any] = {}
    # That of one rounding to nearest, at most.
    rounding: float = 2.0**-24
    exposed: Callable[[Model], list[str]] = every_tensor
    # The trace to hold the runtime against, from that of the original model.
    expected: Callable[[tracediff.Trace], tracediff.Trace] = lambda trace: trace
    # The model that the runtime is given, from the expected one with its faults.
    converted: Callable[[Model], Model] = lambda model: model

    @property
    def is_full_dump(self) -> bool:
        return self.exposed is every_tensor


def _of(*names: str) -> dict[str, str]:
    return {name: RUNTIMES[name] for name in names}


ROWS = [
    Row("float32", RUNTIMES),
    Row("float32 under --allow", RUNTIMES, {"allow": _FLOAT32_SHORTCUTS}),
    Row(
        "fp16",
        _of("onnxruntime", "tract", "openvino"),
        {"precision": "fp16"},
        2.0**-11,
        converted=convert_to_fp16,
    ),
    Row(
        "bf16",
        {"openvino": "openvino,precision=bf16", "ncnn": f"{NCNN},storage=bf16"},
        {"precision": "bf16"},
        2.0**-8,
    ),
    Row("int8", _of("onnxruntime", "tract", "openvino", "opencv"), expected=quantised),
    Row("fused", RUNTIMES, exposed=ends_of_fusions),
    Row("outputs only", RUNTIMES, exposed=lambda model: []),
]

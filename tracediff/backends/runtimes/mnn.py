"""MNN, through its C extensions alone: `MNN.tools` logs to a remote service."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import threading
from functools import cache
from pathlib import Path
from typing import Any

import MNN
import numpy as np

from tracediff.backends.failure import BackendFailure, last_words
from tracediff.backends.plug_in import RunFunction
from tracediff.core.dtypes import Array, Value, is_float
from tracediff.core.errors import TracediffError
from tracediff.models.model import Model

_PRECISIONS = ("high", "normal", "low")
_INT32 = np.iinfo(np.int32)


def load(model_path: str, precision: str = "high", threads: str = "1") -> RunFunction:
    if precision not in _PRECISIONS or not threads.isdecimal():
        raise TracediffError(
            f"mnn takes precision={'|'.join(_PRECISIONS)}, and a number for threads."
        )
    model = Model.load(Path(model_path))
    read = {name for node in model.nodes for name in node.reads}.union(model.outputs)
    inputs, outputs = [value.name for value in model.inputs if value.name in read], model.outputs
    settings = {"backend": 0, "precision": precision, "numThread": int(threads)}
    manager = MNN.nn.create_runtime_manager((settings,))
    with tempfile.TemporaryDirectory(prefix="tracediff-") as folder:
        converted = os.path.join(folder, "model.mnn")
        _convert(model_path, converted)
        module = MNN.nn.load_module_from_file(converted, inputs, outputs, runtime_manager=manager)
    one_at_a_time = threading.Lock()

    # The module needs its manager, but does not keep it alive.
    def run(feeds: dict[str, Value], manager: Any = manager) -> dict[str, Value]:
        with one_at_a_time:
            results = module.forward([_variable(feeds[name]) for name in inputs])
            if len(results) != len(outputs):
                raise RuntimeError("MNN could not compute the outputs")
            return dict(zip(outputs, map(_array, results), strict=True))

    return run


def _convert(model_path: str, converted: str) -> None:
    converter, log = _converter(), Path(f"{converted}.log")
    assert converter.stdin and converter.stdout
    print(json.dumps([model_path, converted, str(log)]), file=converter.stdin, flush=True)
    if not (status := converter.stdout.readline()):
        _converter.cache_clear()
        with converter:  # Closes its pipes.
            status = converter.wait()
    if int(status) < 0:
        raise BackendFailure("crashed", f"its converter died of signal {-int(status)}")
    if not os.path.exists(converted):
        raise BackendFailure("refused", last_words(log.read_text(errors="replace")))


@cache
def _converter() -> subprocess.Popen[Any]:
    """It ends when its input does, which is when this process ends."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("mnn_converter.py"))]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)


def _variable(array: Array) -> Any:
    """MNN holds every float in float32, and every integer wider than a byte in int32."""
    expr = MNN.expr
    if is_float(array.dtype):
        array, kind = array.astype(np.float32), expr.float
    elif array.dtype in (np.uint8, np.int8):
        kind = expr.uint8 if array.dtype == np.uint8 else expr.int8
    else:
        array, kind = array.astype(np.int64).clip(_INT32.min, _INT32.max).astype(np.int32), expr.int
    return expr.const(np.ascontiguousarray(array), list(array.shape), expr.NCHW, kind)


def _array(variable: Any) -> Array:
    plain = MNN.expr.convert(variable, MNN.expr.NCHW)
    return np.array(plain.read()).reshape(plain.shape)

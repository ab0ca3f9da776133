"""tinygrad's ONNX runner, plain and under TinyJit. Its DEV variable chooses the device."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from tinygrad import Tensor, TinyJit
from tinygrad.nn.onnx import OnnxRunner

from tracediff.backends.plug_in import RunFunction
from tracediff.core.dtypes import Value

# tinygrad's state is global.
_ONE_AT_A_TIME = threading.Lock()


def load(model_path: str) -> RunFunction:
    return _load(model_path, lambda forward: forward)


def load_jit(model_path: str) -> RunFunction:
    return _load(model_path, TinyJit)


def _load(model_path: str, wrap: Callable[[Any], Any]) -> RunFunction:
    runner = OnnxRunner(model_path)

    def forward(*tensors: Any) -> dict[str, Any]:
        results = runner(dict(zip(runner.graph_inputs, tensors, strict=True)))
        # A mere view of an input would stay bound to the input that TinyJit captured.
        outputs = {
            name: value.clone() for name, value in results.items() if isinstance(value, Tensor)
        }
        if outputs:
            Tensor.realize(*outputs.values())
        return outputs

    call = wrap(forward)

    def run(feeds: dict[str, Value]) -> dict[str, Value]:
        with _ONE_AT_A_TIME:
            # TinyJit swaps only the inputs that have a buffer of their own, which scalars lack.
            arrays = [feeds[name] for name in runner.graph_inputs]
            tensors = [Tensor(array.ravel()).realize().reshape(array.shape) for array in arrays]
            return {name: value.numpy() for name, value in call(*tensors).items()}

    return run

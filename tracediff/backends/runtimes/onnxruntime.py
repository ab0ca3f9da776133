"""onnxruntime, with a chosen provider and optimisation level."""

from __future__ import annotations

import onnxruntime

from tracediff.backends.runtime import RunFunction
from tracediff.core.dtypes import Value
from tracediff.core.errors import TracediffError

_LEVELS = {
    "none": onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL,
}
# Parts of the names of the types that `InferenceSession.run` cannot return.
_NOT_IN_NUMPY = ("bfloat16", "float8", "float4", "int4)", "int2)", "sparse")
_FATAL_ONLY = 4


def load(
    model_path: str, provider: str = "CPUExecutionProvider", optimize: str = "all"
) -> RunFunction:
    available = onnxruntime.get_available_providers()
    if provider not in available:
        raise TracediffError(
            f"this onnxruntime has no {provider}, only {', '.join(available)}. "
            "Choose one of those, or install a build that has it."
        )
    if optimize not in _LEVELS:
        raise TracediffError(f"optimize={optimize} is unknown. Choose from {', '.join(_LEVELS)}.")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = _LEVELS[optimize]
    options.log_severity_level = _FATAL_ONLY  # Errors arrive as exceptions too.
    session = onnxruntime.InferenceSession(model_path, options, [provider], enable_fallback=0)
    if provider not in session.get_providers():
        raise TracediffError(
            f"onnxruntime could not start {provider}, and would run on the CPU instead. "
            "Check the device's driver and libraries."
        )
    names = [
        output.name
        for output in session.get_outputs()
        if not any(part in output.type for part in _NOT_IN_NUMPY)
    ]

    def run(feeds: dict[str, Value]) -> dict[str, Value]:
        return dict(zip(names, session.run(names, feeds), strict=True)) if names else {}

    return run

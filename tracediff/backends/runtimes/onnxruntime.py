"""onnxruntime, with a chosen provider and optimisation level."""

from __future__ import annotations

import numpy as np
import onnxruntime

from tracediff.backends.plug_in import RunFunction
from tracediff.core.dtypes import Value, is_extension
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
_CPU = "CPUExecutionProvider"
# By default, it fuses a MatMul on dequantised weights into one that quantises its activations.
_FULL_PRECISION = {"session.qdq_matmulnbits_accuracy_level": "1"}
# Its threads would spin on after a run, on the cores that tracediff then needs.
_NO_IDLE_SPINNING = {"session.force_spinning_stop": "1"}


def load(
    model_path: str, provider: str = _CPU, optimize: str = "all", **settings: str
) -> RunFunction:
    """Settings with a dot are the session's configuration entries, and others the provider's."""
    entries = _FULL_PRECISION | _NO_IDLE_SPINNING
    entries |= {key: value for key, value in settings.items() if "." in key}
    own = {key: value for key, value in settings.items() if "." not in key}
    if provider == "CUDAExecutionProvider":
        own.setdefault("use_tf32", "0")
    # It would ignore them in silence. It never uses TF32, so a script may turn that off anyway.
    if provider == _CPU and (unknown := own.keys() - {"use_tf32"}):
        raise TracediffError(
            f"{_CPU} has no option {min(unknown)!r}. onnxruntime's settings are: provider, "
            "optimize, another provider's options, and session entries such as session.x=1."
        )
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
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    session = onnxruntime.InferenceSession(
        model_path, options, [(provider, own)], enable_fallback=0
    )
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
        given = {name: _accepted(value) for name, value in feeds.items()}
        return dict(zip(names, session.run(names, given), strict=True)) if names else {}

    return run


def _accepted(value: Value) -> Value:
    """The types that numpy lacks go in as bits, with their ONNX type."""
    if not isinstance(value, np.ndarray) or not is_extension(value.dtype):
        return value
    from onnx import helper

    if not value.dtype.name.startswith(("bfloat16", "float8")):
        raise TypeError(f"onnxruntime's Python binding takes no {value.dtype.name} input")
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(
        value.view(f"u{value.itemsize}"), helper.np_dtype_to_tensor_dtype(value.dtype)
    )

"""Find the operators that an ONNX backend or a converted model gets wrong."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tracediff.core.errors import TracediffError
from tracediff.version import __version__

if TYPE_CHECKING:
    from tracediff.api import assert_matches, compare, open_trace, probe, record
    from tracediff.core.probe_report import ProbeReport
    from tracediff.core.report import Report, TensorResult, Verdict
    from tracediff.reference.custom import register_operator
    from tracediff.trace.reader import Trace

__all__ = [
    "ProbeReport",
    "Report",
    "TensorResult",
    "Trace",
    "TracediffError",
    "Verdict",
    "__version__",
    "assert_matches",
    "compare",
    "open_trace",
    "probe",
    "record",
    "register_operator",
]

# Imported on first use, so that `tracediff --help` loads no numpy.
_HOMES = {
    "ProbeReport": "core.probe_report",
    "Report": "core.report",
    "TensorResult": "core.report",
    "Trace": "trace.reader",
    "Verdict": "core.report",
    "assert_matches": "api",
    "compare": "api",
    "open_trace": "api",
    "probe": "api",
    "record": "api",
    "register_operator": "reference.custom",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tracediff' has no attribute {name!r}")
    return getattr(import_module(f"tracediff.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

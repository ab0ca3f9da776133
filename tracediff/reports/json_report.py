"""The report as strict JSON. docs/reports.md describes every key."""

from __future__ import annotations

import json
import math
from dataclasses import is_dataclass
from typing import TYPE_CHECKING, Any

from tracediff.core.report import BackendFault, Report, TensorResult
from tracediff.reports import summary
from tracediff.version import __version__

if TYPE_CHECKING:
    from tracediff.core.probe_report import ProbeReport

REPORT_FORMAT = 1


def to_json(report: Report) -> str:
    """Names are exact. NaN and the infinities become "NaN", "Infinity" and "-Infinity"."""
    compared, total = summary.compared(report)
    fields = {
        **run_fields(report),
        "model": report.model,
        "expected": report.expected,
        "actual": report.actual,
        "golden": report.is_golden,
        "counts": report.counts,
        "coverage": {
            "compared": compared,
            "total": total,
            "not_reached": report.not_reached,
            "not_selected": report.not_selected,
        },
        "causes": [cause.name for cause in report.causes],
        "known": [cause.name for cause in report.causes if cause.is_known],
        "gone": report.gone,
        "profile": report.profile,
        "shortcuts": report.shortcuts,
        "accept": report.accept,
        "uncompared_outputs": report.uncompared_outputs,
        "failures": report.failures,
        "backend_faults": list(map(_backend_fault, report.backend_faults)),
        "problems": report.problems,
        "notes": report.notes,
        "unpaired": report.unpaired,
        "steps": report.steps,
        "drift": report.drift,
        "ranking": [
            {"name": t.name, "node": t.node.label, "op": t.node.op}
            | {"effect": t.effect, "local_error": t.local_error}
            for t in report.ranking
        ],
        "keep_float32": report.keep_float32,
    }
    # One tensor a line: grep and diff work on it, and json's C encoder cannot indent.
    lines = [f' "{key}": {strict_json(value)},' for key, value in fields.items()]
    tensors = ",\n".join("  " + strict_json(_tensor(tensor)) for tensor in report.tensors)
    return "\n".join(["{", *lines, ' "tensors": [', tensors, " ]", "}", ""])


def run_fields(report: Report | ProbeReport) -> dict[str, Any]:
    """What every JSON report begins with."""
    return {
        "format": REPORT_FORMAT,
        "tracediff": __version__,
        "passed": report.passed,
        "exit_status": report.exit_status,
        "started": report.started.isoformat(timespec="seconds"),
        "seconds": round(report.seconds, 3),
        "command": report.command,
    }


def strict_json(value: Any, **options: Any) -> str:
    return json.dumps(_plain(value), allow_nan=False, **options)


def _backend_fault(fault: BackendFault) -> dict[str, Any]:
    nodes = [
        {"node": node.label, "op": node.op, "scope": node.scope, "outputs": node.outputs}
        for node in fault.nodes
    ]
    return {
        "kind": fault.kind,
        "when": fault.when,
        "nodes": nodes,
        "words": fault.words,
        "known": fault.is_known,
    }


def _tensor(tensor: TensorResult) -> dict[str, Any]:
    node = tensor.node
    return {
        "name": tensor.name,
        "node": node.label,
        "op": node.op,
        "verdict": tensor.verdict.value,
        "step": tensor.step,
        "steps": tensor.steps,
        "explanation": tensor.explanation,
        "reproduced": tensor.is_reproduced,
        "domain": node.domain,
        "position": node.position,
        "scope": node.scope,
        "inputs": node.reads,
        "attributes": dict(node.attributes),
        "dtype": tensor.info.dtype,
        "shape": tensor.info.shape,
        "difference": tensor.difference,
        "local_error": tensor.local_error,
        "origin": tensor.origin,
        "shortcut": tensor.shortcut,
        "known": tensor.is_known,
        "growth": tensor.growth,
        "reason": tensor.reason,
        "mismatch": tensor.mismatch,
        "region": [other.label for other in tensor.region],
        "statistics": tensor.statistics,
        "provenance": tensor.provenance,
    }


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if hasattr(value, "_asdict"):
        return _plain(value._asdict())
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if is_dataclass(value):
        return {name: _plain(getattr(value, name)) for name in value.__dataclass_fields__}
    # A numpy scalar, or a complex element.
    return _plain(value.item()) if hasattr(value, "item") else str(value)

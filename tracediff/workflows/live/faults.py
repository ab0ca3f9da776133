"""Adding findings about the backend itself to a report: as data, and as its sentences."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate

from tracediff.core.graph import Node
from tracediff.core.report import BackendFault, Report
from tracediff.verdict.baseline import Baseline, KnownCause

_LONGEST_LIST = 600
_VERBS = {"refused": "refuses", "crashed": "crashes on", "hung": "hangs on", "wrong": "is wrong on"}
_CIRCUMSTANCES = {
    "alone": "",
    "fused": " in the untouched model, but not with tensors exposed, which turns fusions off",
    "untouched": " with nothing exposed",
    "repeated": " in a later run, after a first that went well",
    "second shape": " with inputs of another shape",
    "second run": " in a run that follows one with inputs of another shape",
}


def add_faults(
    report: Report, faults: Iterable[BackendFault], baseline: Baseline | None = None
) -> None:
    """Single nodes of one operator that fail alike share a sentence."""
    alike: dict[object, list[BackendFault]] = {}
    for fault in faults:
        if baseline and fault.nodes:
            fault = _looked_up(fault, baseline, report)
        report.backend_faults.append(fault)
        is_single = len(fault.nodes) == 1
        key = (
            (fault.kind, fault.when, fault.is_known, fault.nodes[0].op) if is_single else id(fault)
        )
        alike.setdefault(key, []).append(fault)
    for group in alike.values():
        if group[0].is_known:
            report.notes.append(f"In the baseline: {_describe(group)}")
        else:
            report.failures.append(_describe(group))


def _looked_up(fault: BackendFault, baseline: Baseline, report: Report) -> BackendFault:
    """It stands in a baseline under its last node's output."""
    name = next(filter(None, fault.nodes[-1].outputs))
    ops = "+".join(node.op for node in fault.nodes)
    known = KnownCause(name, ops, fault.error, form=f"{fault.kind}, {fault.when}", why=fault.words)
    # With tensors exposed, a fused fault's tensor is right, but the fault has not gone.
    report.gone = [other for other in report.gone if other != name]
    return replace(fault, is_known=baseline.admits(known)[0])


def _describe(faults: Sequence[BackendFault]) -> str:
    first = faults[0]
    nodes = [node for fault in faults for node in fault.nodes]
    if not nodes:
        subject = "the model"
    elif len(faults) > 1:
        subject = f"{len(nodes):,} {nodes[0].op} nodes ({_listed(map(_label, nodes))})"
    else:
        together = f"{len(nodes):,} nodes together, " if len(nodes) > 1 else ""
        subject = together + _listed(f"{_label(node)} ({node.op})" for node in nodes)
        subject += "," * (len(nodes) > 1 and first.when != "alone")
    sentence = f"The backend {_VERBS[first.kind]} {subject}{_CIRCUMSTANCES[first.when]}"
    return f"{sentence}: {first.words.rstrip('.')}."


def _label(node: Node) -> str:
    return node.scope + node.label if node.name or not node.scope else node.outputs[0]


def _listed(names: Iterable[str]) -> str:
    every = list(names)
    lengths = accumulate(len(name) + 2 for name in every)
    shown = max(sum(length <= _LONGEST_LIST for length in lengths), 1)
    rest = f" and {len(every) - shown:,} more, which --json lists" * (shown < len(every))
    return ", ".join(every[:shown]) + rest

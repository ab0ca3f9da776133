"""Adding findings about the backend itself to a report: as data, and as its sentences."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate

from tracediff.core.graph import Node
from tracediff.core.report import BackendFault, Report
from tracediff.verdict.baseline import Baseline, KnownCause

_LONGEST_LIST = 600
VERBS = {"refused": "refuses", "crashed": "crashes on", "hung": "hangs on", "wrong": "is wrong on"}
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
    """Add the faults, and a sentence for each group of those that are alike."""
    added = [_looked_up(f, baseline, report) if baseline and f.nodes else f for f in faults]
    report.backend_faults += added
    for group in alike_faults(added):
        if group[0].is_known:
            report.notes.append(f"In the baseline: {_describe(group)}")
        else:
            report.failures.append(_describe(group))


def alike_faults(faults: Iterable[BackendFault]) -> list[list[BackendFault]]:
    """Single nodes of one operator that fail in one way form a group. Other faults stand alone."""
    groups: dict[object, list[BackendFault]] = {}
    for fault in faults:
        key: object = id(fault)
        if len(fault.nodes) == 1:
            key = fault.kind, fault.when, fault.is_known, fault.nodes[0].op
        groups.setdefault(key, []).append(fault)
    return list(groups.values())


def _looked_up(fault: BackendFault, baseline: Baseline, report: Report) -> BackendFault:
    """The fault, marked if the baseline lists it. It is listed under its last node's output."""
    name = next(filter(None, fault.nodes[-1].outputs))
    ops = "+".join(node.op for node in fault.nodes)
    known = KnownCause(name, ops, fault.error, form=f"{fault.kind}, {fault.when}", why=fault.words)
    # With tensors exposed, a fused fault's tensor is right, but the fault has not gone.
    report.gone = [other for other in report.gone if other != name]
    return fault._replace(is_known=baseline.admits(known)[0])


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
    sentence = f"The backend {VERBS[first.kind]} {subject}{_CIRCUMSTANCES[first.when]}"
    return f"{sentence}: {first.words.rstrip('.')}."


def _label(node: Node) -> str:
    return node.scope + node.label if node.name or not node.scope else node.outputs[0]


def _listed(names: Iterable[str]) -> str:
    every = list(names)
    lengths = accumulate(len(name) + 2 for name in every)
    shown = max(sum(length <= _LONGEST_LIST for length in lengths), 1)
    rest = f" and {len(every) - shown:,} more, which --json lists" * (shown < len(every))
    return ", ".join(every[:shown]) + rest

"""What the page's script draws from. All text in it is printable."""

from __future__ import annotations

from typing import Any

from tracediff.core.report import TensorResult
from tracediff.reports.findings import SIGNS, Findings, fused_ops, what_is_wrong, written_in
from tracediff.reports.pictures import element_row, pictures_of, worst_elements
from tracediff.reports.text import attribute_words, printable, ratio

# How many causes get heatmaps.
_MOST_DRAWN = 48
# The first cause of a finding gets this many times the cells of one folded under it.
_LEADER_SHARE = 4
_MOST_CELLS_FOR_ONE = 130_000


def page_data(findings: Findings, cells: int) -> dict[str, Any]:
    """Tensors refer to each other by their place in `tensors`. All heatmaps share `cells`."""
    report = findings.report
    places = {tensor.name: place for place, tensor in enumerate(report.tensors)}
    drawn = _pictures(findings, cells)
    return {
        "signs": SIGNS,
        "isGolden": report.is_golden,
        "notReached": report.not_reached,
        "tensors": [_tensor(tensor, findings, places) for tensor in report.tensors],
        "findings": [
            {
                "title": finding.title,
                "label": finding.label,
                "inherited": finding.inherited,
                "causes": [
                    {
                        "tensor": places[cause.name],
                        "place": findings.place(cause),
                        "wrong": " ".join(what_is_wrong(cause)),
                        "written": [
                            [label, " ".join(words)] for label, words in written_in(cause).items()
                        ],
                        "growth": printable(cause.growth or ""),
                        "worst": _worst_rows(cause),
                        "pictures": drawn.get(cause.name),
                    }
                    for cause in finding.causes
                ],
            }
            for finding in findings.folded
        ],
    }


def _tensor(tensor: TensorResult, findings: Findings, places: dict[str, int]) -> dict[str, Any]:
    fields = {
        "name": printable(tensor.name),
        "node": printable(tensor.node.label),
        "op": fused_ops(tensor),
        "type": printable(str(tensor.info)),
        "verdict": tensor.verdict.value,
        "number": tensor.node.position + 1,
        **_error("error", tensor.difference.relative if tensor.difference else None),
        **_error("local", tensor.local_error),
        "inputs": [
            places[name] if name in places else findings.input(name)
            for name in findings.reads(tensor)
        ],
        "attributes": attribute_words(tensor.node.attributes),
        "origin": places.get(tensor.origin) if tensor.origin else None,
        "why": printable(tensor.explanation or tensor.reason or ""),
        "region": ", ".join(printable(node.label) for node in tensor.region),
    }
    return {key: value for key, value in fields.items() if key == "name" or value not in (None, "")}


def _pictures(findings: Findings, cells: int) -> dict[str, Any]:
    leaders = [(finding.causes[0], _LEADER_SHARE) for finding in findings.folded]
    others = [(cause, 1) for finding in findings.folded for cause in finding.causes[1:]]
    chosen = [(c.name, c.evidence, share) for c, share in leaders + others if c.evidence]
    chosen = chosen[:_MOST_DRAWN]
    shares = sum(share for *_, share in chosen)
    return {
        name: pictures_of(evidence, min(cells * share // shares, _MOST_CELLS_FOR_ONE))
        for name, evidence, share in chosen
    }


def _worst_rows(cause: TensorResult) -> list[list[str]]:
    worst = worst_elements(cause.evidence) if cause.evidence else []
    if not worst and cause.mismatch and cause.mismatch.worst:
        worst = [cause.mismatch.worst]
    return list(map(element_row, worst))


def _error(key: str, value: float | None) -> dict[str, Any]:
    """Two fields for an error: a short number to plot and sort by, and its text in any report."""
    return {} if value is None else {key: float(f"{value:.4g}"), key + "Text": ratio(value)}

"""The cases that a probe starts from."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from tracediff.probing.case import ProbeCase
from tracediff.probing.validity import SolvedCase


@dataclass
class OperatorPlan:
    # Cases that run just as they were found: onnx's own, or a model's nodes.
    found: list[SolvedCase] = field(default_factory=list)
    # Small and valid cases, which run too, and from which the variations are made.
    starts: list[SolvedCase] = field(default_factory=list)


@dataclass
class Plan:
    operators: dict[str, OperatorPlan] = field(default_factory=lambda: defaultdict(OperatorPlan))
    # Groups of nodes, each with the share of the usual number of cases that it deserves.
    groups: list[tuple[SolvedCase, float]] = field(default_factory=list)
    # For each of the models' nodes, the models that have one like it.
    models: dict[ProbeCase, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

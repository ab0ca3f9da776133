"""How a backend computes: the one thing besides a node and its inputs that sets a bound."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tracediff.core.graph import Node
from tracediff.core.precision import EXACT, FP16, NAMED, TF32, Precision
from tracediff.core.report import ProfileSummary
from tracediff.verdict.rules import rule_for


class Profile(NamedTuple):
    """`EXACT` stands for the model's own types."""

    # The type of the backend's float tensors, as most of them show it.
    storage: Precision = EXACT
    # From --precision.
    compute: Precision = EXACT
    # From --allow.
    shortcuts: frozenset[str] = frozenset()

    @classmethod
    def stated(cls, precision: str | None, shortcuts: Iterable[str]) -> Profile:
        return cls().accepting(precision, shortcuts)

    def accepting(self, precision: str | None, shortcuts: Iterable[str] = ()) -> Profile:
        compute = NAMED[precision] if precision else self.compute
        return Profile(self.storage, compute, self.shortcuts.union(shortcuts))

    @property
    def between_nodes(self) -> Precision:
        """TF32 rounds the operands of a product, and no tensor that is handed on."""
        return max(self.storage, EXACT if self.compute is TF32 else self.compute)

    @property
    def in_products(self) -> Precision:
        return max(self.storage, self.compute)

    def of(self, node: Node) -> Precision:
        return self.in_products if rule_for(node).is_product else self.between_nodes

    def takes(self, shortcut: str, node: Node) -> bool:
        """Whether the shortcut is accepted and applies to this node."""
        if shortcut not in self.shortcuts:
            return False
        from tracediff.verdict.shortcuts import SHORTCUTS

        return SHORTCUTS[shortcut].applies_to(node)

    def summary(self, model_type: Precision, layout: str | None) -> ProfileSummary:
        """`model_type` is that of most of the model's float tensors."""
        storage, compute = max(model_type, self.storage), max(model_type, self.in_products)
        wide = "float64" if compute.name == "float64" else "float32"
        accumulator = FP16.name if "fp16-sums" in self.shortcuts else wide
        return ProfileSummary(
            storage.name, compute.name, accumulator, layout, tuple(sorted(self.shortcuts))
        )

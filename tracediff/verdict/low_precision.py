"""Recognising a backend that computes in less precision than it dumps."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from tracediff.verdict.precision import FLOAT32, NAMED
from tracediff.verdict.report import Report, Verdict
from tracediff.verdict.rules import rule_for

if TYPE_CHECKING:
    from tracediff.verdict.case import Case

# One or two operators in low precision are causes, unless the model has no others.
_FEWEST_SIGNS = 3
_LARGEST_ERROR = 0.1


def fitting_precision(case: Case, local_error: float | None) -> str | None:
    """The finest lower precision whose rounding would explain a cause, if there is one."""
    residual = case.residual
    if residual is None or case.bound.precision != FLOAT32 or (local_error or 0) > _LARGEST_ERROR:
        return None
    for name in ("fp16", "bf16"):
        bound = replace(case.bound, precision=NAMED[name], narrowed=True)
        with np.errstate(all="ignore"):
            allowed = bound.allowed()
            if (accumulator := bound.accumulator_allowance()) is not None:
                allowed = allowed + accumulator
        # A region's rounding adds up like a random walk.
        nodes = 1 + len(case.replay.region(case.index))
        if np.all(residual.error <= allowed * nodes**0.5, where=residual.wrong):
            return name
    return None


def fold_low_precision(
    report: Report, fitting: Mapping[str, str], walk_again: Callable[..., Report]
) -> None:
    """If most of the run is off by a lower precision's rounding, say so once."""
    if not fitting:
        return
    judged = [
        result
        for result in report.tensors
        if result.verdict in (Verdict.MATCH, Verdict.CAUSE, Verdict.INHERITED)
        and result.info.dtype == "float32"
        and (not rule_for(result.node).is_exact or result.name in fitting)
    ]
    products = [
        result
        for result in judged
        if any(rule_for(node).is_product for node in (result.node, *result.region))
    ]
    witnesses = products or judged
    signs = sum(result.name in fitting for result in witnesses)
    precision = "bf16" if "bf16" in fitting.values() else "fp16"
    if precision == "fp16" and fitting.keys() <= {result.name for result in products}:
        precision = "tf32"
    if report.not_reached or len(fitting) == 1:
        # Too little was seen to tell. An operator that was exact in float32 would have settled it.
        if all(result.name in fitting for result in products):
            names = "fp16 or --precision tf32" if precision == "tf32" else precision
            report.notes.append(
                f"This error is no larger than rounding in lower precision. If the whole backend "
                f"computes in that, pass --precision {names}."
            )
        return
    if signs <= len(witnesses) / 2 or (len(fitting) < _FEWEST_SIGNS and signs < len(witnesses)):
        return
    real = {cause.name for cause in walk_again(precision=precision).causes}
    explained = [cause for cause in report.causes if cause.name not in real]
    for cause in explained[1:]:
        report.withdraw(cause, f"right only at {precision} precision", explained[0].name)
    if explained:
        explained[0].explanation = f"the error is that of {precision} rounding"
        report.notes.append(
            f"The whole run looks computed in {precision}: {len(explained)} tensors are right only "
            f"at that precision. If that is intended, pass --precision {precision}."
        )

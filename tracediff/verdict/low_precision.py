"""Recognising a backend that computes in less precision than it dumps."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from tracediff.verdict.precision import FLOAT32, NAMED
from tracediff.verdict.report import Report, TensorResult, Verdict
from tracediff.verdict.rules import rule_for

if TYPE_CHECKING:
    from tracediff.verdict.case import Case

# One or two operators in low precision are causes, unless the model has no others.
_FEWEST_SIGNS = 3
_LARGEST_ERROR = 0.1
# These pick or negate a value, and so show no precision.
_NEVER_ROUND = ("Abs", "Clip", "Max", "Min", "Neg", "Relu")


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
    judged = [result for result in report.tensors if _must_round(result, fitting)]
    products = [result.name for result in judged if _has_product(result)]
    others = [result.name for result in judged if not _has_product(result)]
    low_products = [name for name in products if name in fitting]
    low_others = [name for name in others if name in fitting]
    if report.not_reached or len(fitting) == 1:
        # Too little was seen to tell, unless a product was right in float32.
        if low_products == products:
            name = "bf16" if "bf16" in fitting.values() else "fp16" + " or tf32" * bool(products)
            report.notes.append(
                "This error is no larger than rounding in lower precision. If the whole backend "
                f"computes in that, pass --precision {name}."
            )
        return
    signs = low_products + (low_others if 2 * len(low_others) > len(others) else [])
    most_products_are_low = 2 * len(low_products) > len(products) or not products
    is_every_product = signs == products and len(signs) > 1
    if not most_products_are_low or (len(signs) < _FEWEST_SIGNS and not is_every_product):
        return
    if sum(fitting[name] == "bf16" for name in signs) > len(signs) / 4:
        precision = "bf16"
    else:
        precision = "tf32" if signs == low_products else "fp16"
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


def _must_round(result: TensorResult, fitting: Mapping[str, str]) -> bool:
    """Whether a lower precision would show in this tensor."""
    if result.name in fitting:
        return True
    return (
        result.verdict in (Verdict.MATCH, Verdict.INHERITED)
        and result.info.dtype == "float32"
        and not rule_for(result.node).is_exact
        and result.node.op not in _NEVER_ROUND
    )


def _has_product(result: TensorResult) -> bool:
    return any(rule_for(node).is_product for node in (result.node, *result.region))

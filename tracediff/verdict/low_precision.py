"""Recognising a backend that computes in less precision than it dumps."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from tracediff.core.precision import BF16, FLOAT32, FP16
from tracediff.core.report import Report, TensorResult, Verdict
from tracediff.core.scan import typical_size
from tracediff.verdict.bounds import finite_or_zero
from tracediff.verdict.residual import Residual
from tracediff.verdict.rules import rule_for

if TYPE_CHECKING:
    from tracediff.verdict.case import Case

# One or two operators in low precision are causes, unless the model has no others.
_FEWEST_SIGNS = 3
_LARGEST_ERROR = 0.1
_LEAST_SHARE = 1 / 4
# These pick or negate a value, and so show no precision.
_NEVER_ROUND = ("Abs", "Clip", "Max", "Min", "Neg", "Relu")


def fits_lower_precision(case: Case, local_error: float | None) -> bool:
    """Whether rounding to bf16, the coarsest that a backend computes in, would explain a cause."""
    residual = case.residual
    if residual is None or case.bound.precision != FLOAT32 or (local_error or 0) > _LARGEST_ERROR:
        return False
    with np.errstate(all="ignore"):
        if not _looks_like_rounding(residual):
            return False
        allowed = replace(case.bound, precision=BF16, narrowed=True).allowed()
    # A region's rounding adds up like a random walk.
    nodes = 1 + len(case.replay.region(case.index))
    return bool(np.all(residual.error <= allowed * nodes**0.5, where=residual.wrong))


def _looks_like_rounding(residual: Residual) -> bool:
    """Rounding touches most elements, each in its own way: it is no lone error, and no factor."""
    sizes = np.abs(finite_or_zero(residual.expected))
    sizeable = np.count_nonzero(sizes > typical_size(residual.expected))
    if np.count_nonzero(residual.wrong) < _LEAST_SHARE * sizeable:
        return False
    ratios = finite_or_zero(residual.actual / residual.expected - 1)[residual.wrong]
    return len(np.unique(sizes[residual.wrong])) < 3 or ratios.std() > abs(ratios.mean()) / 20


def fold_low_precision(
    report: Report, fitting: Collection[str], walk_again: Callable[..., Report]
) -> None:
    """If most of the run is off by a lower precision's rounding, say so once."""
    if not fitting:
        return
    judged = [result for result in report.tensors if _must_round(result, fitting)]
    products = [result for result in judged if _has_product(result)]
    others = [result for result in judged if not _has_product(result)]
    low_products = [result for result in products if result.name in fitting]
    low_others = [result for result in others if result.name in fitting]
    is_every_product = len(low_products) == len(products)
    if report.not_reached or len(fitting) == 1:
        # Too little was seen to tell, unless a product was right in float32.
        if is_every_product:
            name = "bf16" if _is_bf16(low_products + low_others) else "fp16"
            report.notes.append(
                "This error is no larger than rounding in lower precision. If the whole backend "
                f"computes in that, pass --precision {name}"
                f"{' or tf32' if products and name == 'fp16' else ''}."
            )
        return
    if 2 * len(low_others) <= len(others):
        low_others = []
    if products and 2 * len(low_products) <= len(products):
        return
    fewest = 2 if is_every_product and not low_others else _FEWEST_SIGNS
    if len(low_products + low_others) < fewest:
        return
    # Products may sum in fp16 and look coarser than they are.
    precision = "bf16" if _is_bf16(low_others or low_products) else "fp16" if low_others else "tf32"
    real = {cause.name for cause in walk_again(precision=precision).causes}
    # Where only products are low, a fault elsewhere must not hide in the wider bound.
    excusable = report.causes if low_others else low_products
    explained = [cause for cause in excusable if cause.name not in real]
    if explained:
        withdrawal = f"right only at {precision} precision", explained[0].name
        report.withdraw({cause.name: withdrawal for cause in explained[1:]})
        explained[0].explanation = f"the error is that of {precision} rounding"
        report.notes.append(
            f"The whole run looks computed in {precision}: {len(explained)} tensors are right only "
            f"at that precision. If that is intended, pass --precision {precision}."
        )


def _must_round(result: TensorResult, fitting: Collection[str]) -> bool:
    """Whether a lower precision would show in this tensor."""
    if result.name in fitting:
        return True
    return (
        result.verdict in (Verdict.MATCH, Verdict.INHERITED)
        and result.info.dtype == "float32"
        and not rule_for(result.node).is_exact
        and result.node.op not in _NEVER_ROUND
    )


def _is_bf16(results: Sequence[TensorResult]) -> bool:
    """Rounding leaves a relative error of about a quarter of eps, and bf16's eps is 8 of fp16's."""
    return bool(np.median([result.local_error or 0 for result in results]) > FP16.eps)


def _has_product(result: TensorResult) -> bool:
    return any(rule_for(node).is_product for node in (result.node, *result.region))

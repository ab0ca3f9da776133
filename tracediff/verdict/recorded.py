"""Judging a tensor against the recorded one, with no replay: golden outputs and fixed rules."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from tracediff.core.dtypes import computable
from tracediff.core.errors import OperatorError
from tracediff.core.forms import as_array, form_difference
from tracediff.core.precision import Precision
from tracediff.core.report import Mismatch
from tracediff.core.scan import scan, typical_size
from tracediff.verdict.allowance import Allowance, Block, finite_or_zero, part_of
from tracediff.verdict.backend import BackendTensors
from tracediff.verdict.case import Case, Judgement, Question
from tracediff.verdict.residual import Residual
from tracediff.verdict.tolerance import Tolerance

if TYPE_CHECKING:
    from tracediff.verdict.replay import Replay

# Rounding that piles up through a whole model, in eps of |expected| + its typical size.
_PILED_UP = 512
_PILED_UP_NARROW = 8


def piled_up(precision: Precision) -> float:
    """How far rounding may move a model's output, as a share of its size."""
    return precision.eps * (_PILED_UP_NARROW if precision.is_narrow else _PILED_UP)


def judge_by_record(
    backend: BackendTensors,
    name: str,
    tolerance: Tolerance | None,
    whole_model: Callable[[], Replay] | None = None,
) -> Judgement:
    """With `whole_model`, a golden output may be off by what rounding does on its way through."""
    recorded, held = backend.trace[name], backend.read(name)
    expected, actual = as_array(recorded), as_array(held.value)
    if form := form_difference(recorded, held.value):
        return Judgement(mismatch=Mismatch(expected.size, expected.size, form=form))
    precision = max(held.precision, backend.profile.compute) if held.precision.eps else None

    def rounding(block: Block) -> Allowance:
        stored = Allowance.of_resolution(backend.source.resolution(name), expected, block)
        if precision is None:
            return stored
        limit = piled_up(precision)
        size = finite_or_zero(np.abs(computable(part_of(expected, block))))
        spacing = precision.tiny * min(1, limit)
        return stored.plus(Allowance(limit * (size + typical_size(computable(expected))) + spacing))

    with np.errstate(all="ignore"):
        relative = scan(expected, actual).relative
        allowance = partial(tolerance.allowance, expected) if tolerance else rounding
        residual = Residual(expected, actual, allowance)
        if residual and whole_model and not tolerance:
            with suppress(OperatorError):
                residual = _through_the_model(residual, whole_model(), name, relative)
    return Judgement(relative, residual.mismatch(), residual) if residual else Judgement(relative)


def _through_the_model(residual: Residual, replay: Replay, name: str, relative: float) -> Residual:
    """Some models, quantised ones above all, grow rounding far beyond the usual."""
    from tracediff.verdict.judge import judge, with_spread

    question = Question(replay.producer[name], name)
    case = Case.of(replay, question)
    if case.run.is_random:
        return judge(replay, question).residual or residual
    if as_array(case.expected).shape != residual.expected.shape:
        return residual
    return with_spread(residual, replace(case, residual=residual), relative)

"""Judging a graph output against a golden one, where there is nothing to replay from."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from tracediff.core.forms import as_array, form_difference
from tracediff.core.precision import NAMED
from tracediff.core.report import Mismatch
from tracediff.core.scan import scan, typical_size
from tracediff.core.source import Source
from tracediff.verdict.backend import BackendTensors
from tracediff.verdict.bounds import finite_or_zero
from tracediff.verdict.judgement import Judgement, Question
from tracediff.verdict.options import Options
from tracediff.verdict.residual import Residual

if TYPE_CHECKING:
    from tracediff.models.model import Model

# Rounding that piles up through a whole model, in eps of |expected| + its typical size.
_PILED_UP = 512
_PILED_UP_NARROW = 8


class GoldenJudge:
    def __init__(self, backend: BackendTensors, model: Model | None, options: Options) -> None:
        self.backend = backend
        self.model = model
        self.options = options

    def judge(self, question: Question) -> Judgement:
        golden, shown = self.backend.trace[question.name], question.shown
        expected, actual = as_array(golden), as_array(shown.value)
        if form := form_difference(golden, shown.value):
            return Judgement(mismatch=Mismatch(expected.size, expected.size, form=form))
        with np.errstate(all="ignore"):
            residual = Residual(expected, actual)
            if self.options.tolerance:
                residual.allow_tolerance(self.options.tolerance)
            else:
                self._allow_rounding(residual, question)
            relative = scan(expected, actual).relative
            if residual:
                return Judgement(relative, residual.mismatch(), residual)
        return Judgement(relative)

    def _allow_rounding(self, residual: Residual, question: Question) -> None:
        if residual.is_float:
            precision = question.shown.precision
            precision = max(precision, NAMED.get(self.options.precision or "", precision))
            limit = precision.eps * (_PILED_UP_NARROW if precision.is_narrow else _PILED_UP)
            size = finite_or_zero(np.abs(residual.expected))
            residual.allow(limit * (size + typical_size(residual.expected)) + precision.tiny)
        residual.allow_resolution(self.backend.source.resolution(question.name))
        if residual and self.model:
            self._allow_sensitivity(residual, question, self.model)

    def _allow_sensitivity(self, residual: Residual, question: Question, model: Model) -> None:
        """Some models, quantised ones above all, grow rounding far beyond the usual."""
        from tracediff.core.errors import OperatorError
        from tracediff.verdict.judge import allow_noise
        from tracediff.verdict.replay import Replay

        inputs_only = BackendTensors(
            self.backend.trace, Source({}, ""), self.options.precision, lambda: model
        )
        replay = Replay(inputs_only, model.nodes)
        index = replay.producer[question.name]
        output = model.nodes[index].outputs.index(question.name)
        try:
            exact = as_array(replay.run(index).outputs[output])
        except OperatorError:
            return
        if exact.shape == residual.expected.shape:
            allow_noise(residual, exact, replay, replace(question, index=index), output)

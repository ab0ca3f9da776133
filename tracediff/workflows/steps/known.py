"""A baseline over several steps, in which a node that is wrong in many is one known cause."""

from __future__ import annotations

import re

from tracediff.verdict.baseline import Baseline, KnownCause


class StepBaseline(Baseline):
    """An entry holds the worst that any step shows. It leaves out sizes, which grow each step."""

    @classmethod
    def over(cls, baseline: Baseline) -> StepBaseline:
        """It shares what it sees with `baseline`, which is the one that gets written."""
        return cls(**vars(baseline))

    def admits(self, cause: KnownCause) -> tuple[bool, str | None]:
        key = cause.name, cause.op
        cause = cause._replace(form=re.sub(r"(?<=[\[,])\d+", "N", cause.form))
        earlier = self.seen.get(key, cause)
        # Values may be wrong in one step, and the shape in another.
        listed = self.causes.get(key, cause)
        verdict = super().admits(cause._replace(form=cause.form or listed.form))
        self.seen[key] = earlier._replace(
            error=max(earlier.error, cause.error),
            wrong=max(earlier.wrong, cause.wrong),
            non_finite=max(earlier.non_finite, cause.non_finite),
            form=earlier.form or cause.form,
        )
        return verdict

"""--max-drift: failing a run whose float outputs are too far off, with or without a cause."""

from __future__ import annotations

from tracediff.core.errors import TracediffError
from tracediff.core.light_dataclass import light_dataclass
from tracediff.core.report import Report
from tracediff.trace.reader import Trace


@light_dataclass
class DriftLimit:
    # In relative L2. None for no limit.
    most: float | None

    def __post_init__(self) -> None:
        if self.most is not None and not self.most >= 0:
            raise TracediffError(f"--max-drift is {self.most}. Give a share, such as 0.05 for 5%.")

    def apply(self, report: Report, trace: Trace) -> None:
        if (most := self.most) is None:
            return
        floats = (d for d in report.drift if "float" in trace.info(d.output).dtype)
        if beyond := [drift for drift in floats if not drift.difference.relative <= most]:
            more = f", and so are {len(beyond) - 1:,} more outputs" * (len(beyond) > 1)
            for each in report.steps:
                each.outcome = "failed" if (each.drift or 0) > most else each.outcome
            step = "" if beyond[0].step is None else f"step {beyond[0].step}: "
            report.failures.append(
                f"{step}{beyond[0].output} is {beyond[0].difference.relative:.3g} off in "
                f"relative L2, which is more than --max-drift {most:g}{more}."
            )

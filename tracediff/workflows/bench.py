"""Timing a runtime, and judging the very runs that were timed."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tracediff.backends.decoys import decoy_feeds
from tracediff.backends.failure import BackendFailure
from tracediff.backends.fp16 import convert_to_fp16
from tracediff.backends.outputs import Outputs
from tracediff.backends.runtime import Runtime, RuntimeSession
from tracediff.core.dtypes import Value
from tracediff.core.errors import TracediffError
from tracediff.core.report import Report
from tracediff.verdict.options import Options
from tracediff.workflows.live.judge import LiveJudge, scratch_trace
from tracediff.workflows.live.repeat import Runs
from tracediff.workflows.recording.batches import Batcher

# Outputs are judged while the clock is stopped, whenever this many bytes of them have piled up.
_MOST_HELD_BYTES = 2**29
_MOST_IN_FLIGHT = 1024


@dataclass(frozen=True)
class BenchPlan:
    # Empty to take the inputs as they are.
    batches: Sequence[int] = ()
    runs: int = 20
    warmup: int = 3
    concurrency: int = 1
    fp16: bool = False

    def __post_init__(self) -> None:
        counts = {"runs": self.runs, "warmup": self.warmup, "concurrency": self.concurrency}
        for flag, count in (*counts.items(), *(("batch", size) for size in self.batches)):
            if count < 1:
                raise TracediffError(f"--{flag} is {count}. Give a number of 1 or more.")
        if self.concurrency > _MOST_IN_FLIGHT:
            raise TracediffError(
                f"--concurrency is over {_MOST_IN_FLIGHT:,}. Give a smaller number."
            )


@dataclass(frozen=True)
class Row:
    """One batch size. Times are in seconds."""

    batch: int
    load: float
    first_runs: list[float]
    latencies: list[float]
    # For all the steady runs together.
    wall: float
    wrong_runs: int
    # Whether a wrong result was the very one of the warm-up.
    stale: bool
    report: Report
    notes: list[str] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.latencies)

    @property
    def p95(self) -> float:
        return float(np.percentile(self.latencies, 95))

    @property
    def spread(self) -> float:
        """The interquartile range."""
        low, high = np.percentile(self.latencies, [25, 75])
        return float(high - low)

    @property
    def throughput(self) -> float:
        """Samples a second."""
        return self.batch * len(self.latencies) / self.wall


def bench_runtime(
    batcher: Batcher, runtime: Runtime, plan: BenchPlan, options: Options
) -> Iterator[Row]:
    """A row for each batch size, each from a fresh load, judged against the unconverted model."""
    model = batcher.model
    timed = convert_to_fp16(model) if plan.fp16 else model
    if plan.fp16 and options.precision != "bf16":
        options = replace(options, precision="fp16")
    for batch in plan.batches or [batcher.size]:
        feeds = batcher.feeds(batch)
        with (
            scratch_trace(model, feeds, outputs_only=True) as trace,
            runtime.load(timed) as session,
        ):
            runs = Runs(LiveJudge(runtime, trace, options, model).for_outputs())
            size = sum(getattr(trace[name], "nbytes", 0) for name in trace)
            warmup = max(plan.warmup, runtime.warm_runs)
            yield _measure(session, batch, feeds, replace(plan, warmup=warmup), runs, size)


def _measure(
    session: RuntimeSession,
    batch: int,
    feeds: Mapping[str, Value],
    plan: BenchPlan,
    runs: Runs[Outputs],
    size: int,
) -> Row:
    notes = []
    try:
        warm_up = session.timed(decoy_feeds(feeds), plan.warmup)
    except BackendFailure as failure:  # Shapes and lengths cannot be changed at will.
        if failure.kind != "refused":
            raise
        warm_up = session.timed(feeds, plan.warmup)
        notes.append(
            "The runtime failed on other values, so it warmed up on the checked inputs. "
            "Stale inputs would not show."
        )
    total = max(plan.runs, 2 * plan.concurrency if plan.concurrency > 1 else 1)
    wave = max(_MOST_HELD_BYTES // max(size, 1), plan.concurrency)
    latencies: list[float] = []
    wall = 0.0
    while count := min(wave, total - len(latencies)):
        timed = session.timed(feeds, count, plan.concurrency)
        latencies += timed.seconds
        wall += timed.wall
        for outputs in timed.outputs:
            runs.add(Outputs(outputs))
    stale = bool(runs.wrong) and not notes and runs.repeats(Outputs(warm_up.outputs[-1]))
    times = session.load_seconds, warm_up.seconds, latencies, wall
    return Row(batch, *times, runs.wrong, stale, runs.report, notes)

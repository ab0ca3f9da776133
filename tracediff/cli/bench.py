"""`tracediff bench`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tracediff.cli import options
from tracediff.cli.console import say, say_error
from tracediff.cli.report_files import ReportFiles, write_json
from tracediff.core.errors import TracediffError

if TYPE_CHECKING:
    from tracediff.workflows.bench import Row

_HEADINGS = ("batch", "load", "first run", "median", "p95", "spread", "samples/s")
_VERDICTS = ("match", "wrong", "unchecked")
_timing = options.in_panel("Timing")


def bench(
    *,
    source: options.ModelFlags,
    runtime: options.RequiredRuntimeFlag,
    batch: Annotated[str | None, _timing("--batch", "1,8,64", "A row for each size.")] = None,
    runs: Annotated[int, _timing("--runs", "N", "Steady runs for each row. Default: 20.")] = 20,
    warmup: Annotated[
        int, _timing("--warmup", "N", "First runs, on other inputs. Default: 3.")
    ] = 3,
    concurrency: Annotated[int, _timing("--concurrency", "N", "Requests in flight at once.")] = 1,
    fp16: Annotated[bool, _timing("--fp16", None, "Convert the model to fp16 first.")] = False,
    json: options.JsonFlag = None,
    operators: options.OperatorsFlag = None,
    verdicts: options.VerdictFlags,
    given: options.InputFlags,
) -> None:
    """Measure latency and throughput, and check every timed run against the reference.

    Exit status: 0 all results right, 1 a wrong result, 2 could not tell.
    """
    from tracediff.backends.runtime import Runtime
    from tracediff.models.places.locate import locate_model
    from tracediff.workflows.bench import BenchPlan, bench_runtime
    from tracediff.workflows.recording.batches import Batcher
    from tracediff.workflows.recording.schedule import Schedule

    with ReportFiles(json=json).recording_errors():
        spec = source.chosen()
        plan = BenchPlan(_sizes(batch), runs, warmup, concurrency, fp16)
        chosen = verdicts.chosen()
        options.register_operators(operators)
        found_runtime = Runtime(runtime, is_timed=True)
        wanted = given.chosen()
        located = locate_model(spec, given.data_set)
        if wanted.steps:
            raise TracediffError("bench times one run. Drop --steps; --dim sets a cache's length.")
        schedule = Schedule(located, wanted)
        feeds = schedule.first
        guesses = [*(f"Took the set {name}." for name in schedule.names[:1]), *schedule.notes]
        batcher = Batcher(located, feeds, wanted.request, given=given.inputs is not None)
        opened = batcher.allow(plan.batches)
        for note in filter(None, (*located.notes, *guesses, opened)):
            say(note)
        converted = " in fp16" if fp16 else ""
        say(f"{runtime} on {located.description}{converted}, {concurrency} in flight:")
        rows: list[Row] = []
        for row in bench_runtime(batcher, found_runtime, plan, chosen):
            if not rows:
                say(_line(_HEADINGS, "verdict"))
            rows.append(row)
            say(_line(_cells(row), _VERDICTS[row.report.exit_status]))
    statuses = {row.report.exit_status for row in rows}
    status = 1 if 1 in statuses else max(statuses)
    for sentence in dict.fromkeys(sentence for row in rows for sentence in _remarks(row)):
        say(sentence)
    if json:
        fields = {
            "format": 1,
            "passed": status == 0,
            "model": located.model.name,
            "runtime": runtime,
            "fp16": fp16,
            "concurrency": concurrency,
            "rows": list(map(_fields, rows)),
        }
        write_json(json, fields)
    for problem in dict.fromkeys(problem for row in rows for problem in row.report.problems):
        say_error(problem)
    raise typer.Exit(status)


def _sizes(text: str | None) -> list[int]:
    try:
        return [] if text is None else [int(size) for size in text.split(",")]
    except ValueError as error:
        raise TracediffError(f"cannot read --batch {text!r}. Write --batch 1,8,64.") from error


def _line(cells: tuple[str, ...], verdict: str) -> str:
    return cells[0].rjust(5) + "".join(cell.rjust(11) for cell in cells[1:]) + f"  {verdict}"


def _cells(row: "Row") -> tuple[str, ...]:
    times = (row.load, row.first_runs[0], row.median, row.p95, row.spread)
    shown = (f"{_digits(t)} s" if t >= 1 else f"{_digits(t * 1000)} ms" for t in times)
    return str(row.batch), *shown, _digits(row.throughput)


def _digits(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 1 else 3}f}"


def _remarks(row: "Row") -> Iterator[str]:
    from tracediff.workflows.live.judge import describe_cause

    yield from row.notes
    for found in (*map(describe_cause, row.report.causes[:1]), *row.report.failures):
        yield f"✗ batch {row.batch}: {row.wrong_runs} of {len(row.latencies)} runs: {found}."
    if row.stale:
        yield "The result is the one for the warm-up's inputs: the runtime keeps stale inputs."
    elif row.wrong_runs:
        yield "`tracediff compare` with this model and --runtime looks for the cause."


def _fields(row: "Row") -> dict[str, Any]:
    return {
        "batch": row.batch,
        "verdict": _VERDICTS[row.report.exit_status],
        "passed": row.report.passed,
        "runs": len(row.latencies),
        "wrong_runs": row.wrong_runs,
        "stale_inputs": row.stale,
        "load_ms": row.load * 1000,
        "first_runs_ms": [seconds * 1000 for seconds in row.first_runs],
        "median_ms": row.median * 1000,
        "p95_ms": row.p95 * 1000,
        "spread_ms": row.spread * 1000,
        "throughput": row.throughput,
        "drift": row.report.drift,
        "remarks": [*_remarks(row), *row.report.problems],
    }

"""Whole-process times beside the alternatives: python -m benchmarks.speed MODEL.onnx ...

This process imports no numpy and stays small, since a child's peak memory starts from its own.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
BIN = Path(sys.executable).parent
RECORD, COMPARE, FAULT = "record", "compare", "compare, first layer faulty"
PLAIN_RECORD, PLAIN_COMPARE = "plain record", "plain compare"
POLYGRAPHY_RECORD, POLYGRAPHY_COMPARE = "Polygraphy record", "Polygraphy compare"


class Job(NamedTuple):
    command: str
    statuses: tuple[int, ...] = (0,)
    # Removed before each run, so that no tool pays for deleting its last result.
    writes: str = ""


class Cost(NamedTuple):
    seconds: float
    mebibytes: float
    # With that of the children which it waited for.
    cpu: float


JOBS = {
    PLAIN_RECORD: Job("python {here}/plain_record.py {model} inputs.npz plain", writes="plain"),
    RECORD: Job("tracediff record -m {model} --inputs inputs.npz -o out/trace.h5", writes="out"),
    PLAIN_COMPARE: Job("python {here}/plain_compare.py plain correct"),
    COMPARE: Job("tracediff compare out/trace.h5 correct -f continue"),
    FAULT: Job("tracediff compare out/trace.h5 faulty -f continue", (1,)),
    "show": Job("tracediff show out/trace.h5"),
    "--help": Job("tracediff --help"),
}
POLYGRAPHY_JOBS = {
    POLYGRAPHY_RECORD: Job(
        "polygraphy run {model} --onnxrt --onnx-outputs mark all --load-inputs inputs.json "
        "--save-outputs expected.json"
    ),
    POLYGRAPHY_COMPARE: Job("polygraphy run --load-outputs expected.json correct.json", (0, 1)),
}


def measure(job: Job, model: Path, folder: Path) -> Cost:
    if job.writes:
        shutil.rmtree(folder / job.writes, ignore_errors=True)
    program, *arguments = (word.format(here=HERE, model=model) for word in job.command.split())
    with open(folder / "log", "w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen([BIN / program, *arguments], cwd=folder, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode not in job.statuses:
            log.seek(0)
            sys.exit(f"{job.command} gave status {process.returncode}:\n{log.read()[-2000:]}")
    return Cost(seconds, usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime)


def measure_model(model: Path, rounds: int, polygraphy: bool) -> dict[str, Cost]:
    """The median of each job, with the jobs taking turns so that noise hits all alike."""
    costs = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        fixtures = [sys.executable, "-m", "benchmarks.speed.fixtures", model, scratch]
        subprocess.run(fixtures + ["polygraphy"] * polygraphy, check=True)
        for name, job in [*JOBS.items()] * rounds + [*POLYGRAPHY_JOBS.items()] * polygraphy:
            costs[name].append(measure(job, model, Path(scratch)))
    return {
        name: Cost(*map(statistics.median, zip(*runs, strict=True))) for name, runs in costs.items()
    }


def print_tables(costs: dict[str, dict[str, Cost]]) -> None:
    def row(*cells: str) -> None:
        print("|", " | ".join(cells), "|")

    def ratio(label: str, above: list[str], below: list[str], measure: str = "seconds") -> None:
        ratios = [
            sum(getattr(jobs[name], measure) for name in above)
            / sum(getattr(jobs[name], measure) for name in below)
            for jobs in costs.values()
        ]
        row(label, *(f"{value:.2f}" for value in (*ratios, statistics.geometric_mean(ratios))))

    jobs = next(iter(costs.values()))
    row("seconds (peak MiB)", *costs)
    row(*["---"] * (1 + len(costs)))
    for name in jobs:
        row(name, *("{:.2f} ({:.0f})".format(*model[name]) for model in costs.values()))
    print()
    row("ratio", *costs, "geometric mean")
    row(*["---"] * (2 + len(costs)))
    ratio("plain scripts / tracediff", [PLAIN_RECORD, PLAIN_COMPARE], [RECORD, COMPARE])
    ratio("the same, record alone", [PLAIN_RECORD], [RECORD])
    ratio("the same, compare alone", [PLAIN_COMPARE], [COMPARE])
    if POLYGRAPHY_RECORD in jobs:
        ratio("Polygraphy / tracediff", [*POLYGRAPHY_JOBS], [RECORD, COMPARE])
    ratio("compare with a fault / record", [FAULT], [RECORD])
    ratio("memory of record / plain record", [RECORD], [PLAIN_RECORD], "mebibytes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--polygraphy", action="store_true", help="time it too, once a model")
    arguments = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    costs = {
        model.parent.name if model.stem == "model" else model.stem: measure_model(
            model.absolute(), arguments.rounds, arguments.polygraphy
        )
        for model in arguments.models
    }
    print_tables(costs)


if __name__ == "__main__":
    main()

"""The times of every command but `probe`: python -m benchmarks.commands MODEL.onnx ...

Each figure is a whole process with its children. A model of five nodes is timed first, which
shows what a command costs before it does any work. `--live` times only the live comparisons, and
needs no dumps.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.speed.__main__ import Cost, Job, measure

PLAIN_LIVE = "python {here}/../commands/plain_live.py"
CALLS = "python {here}/../commands/calls.py {model}"
COMPARE = "tracediff compare trace.h5"
RUNTIMES = ("onnxruntime", "tract")
FORMATS = ("npz", "safetensors", "h5", "pb", "bin", "txt")

# For each live comparison, its command and the backend's own loads and runs.
LIVE = {
    **{
        f"`--runtime {runtime}`": (
            Job(f"{COMPARE} --runtime {runtime}"),
            Job(f"{PLAIN_LIVE} {runtime} exposed.onnx {{model}}"),
        )
        for runtime in RUNTIMES
    },
    "`--exec`, onnxruntime in a script": (
        Job(f"{COMPARE} --exec ./run"),
        Job(f"{PLAIN_LIVE} ./run exposed.onnx {{model}}"),
    ),
}
ALONE = "{}: the backend alone"
LIVE_JOBS = {
    name: job
    for label, (live, alone) in LIVE.items()
    for name, job in ((ALONE.format(label), alone), (label, live))
}
JOBS = {
    "`show`": Job("tracediff show trace.h5"),
    "`show --stats`": Job("tracediff show trace.h5 --stats"),
    "`export`": Job("tracediff export trace.h5 -o out", writes="out"),
    "a right dump, `.npy`": Job(f"{COMPARE} correct"),
    **{f"the same as `.{form}`": Job(f"{COMPARE} as_{form}") for form in FORMATS},
    "a wrong dump": Job(f"{COMPARE} faulty -f continue", (1,)),
    "the same with `--json --junit`": Job(
        f"{COMPARE} faulty -f continue --json out/r.json --junit out/r.xml", (1,), "out"
    ),
    "the same with `--html`": Job(f"{COMPARE} faulty -f continue --html out/r.html", (1,), "out"),
    "its outputs alone": Job(f"{COMPARE} faulty_outputs", (1,)),
    "`repro`": Job("tracediff repro trace.h5 faulty -o out", writes="out"),
    **LIVE_JOBS,
    "`bisect`, nothing wrong": Job("tracediff bisect trace.h5 --runtime onnxruntime"),
    "`bisect`, a faulty fusion": Job("tracediff bisect trace.h5 --runtime fusing:load", (1,)),
    "`bench --runs 5`": Job("tracediff bench -m {model} --runtime onnxruntime --runs 5"),
    "a conversion to int8": Job(f"{COMPARE} int8.onnx"),
    "Python: `record`, `assert_matches`": Job(CALLS),
}


def measure_model(
    model: str, folder: Path, jobs: dict[str, Job], rounds: int, is_live: bool
) -> dict[str, Cost]:
    """The median of each job, with the jobs taking turns so that noise hits all alike."""
    if not folder.exists():
        fixtures = [sys.executable, "-m", "benchmarks.commands.fixtures", model, folder]
        subprocess.run(fixtures + ["live"] * is_live, check=True)
    path = (folder / "model.onnx").resolve()
    costs = [[measure(job, path, folder) for job in jobs.values()] for _ in range(rounds)]
    return {
        label: Cost(*map(statistics.median, zip(*runs, strict=True)))
        for label, runs in zip(jobs, zip(*costs, strict=True), strict=True)
    }


def print_tables(costs: dict[str, dict[str, Cost]]) -> None:
    def table(heading: str, rows: dict[str, list[tuple[float, float]]]) -> None:
        print(f"| {heading} |", " | ".join(costs), "|")
        print("| --- " * (1 + len(costs)) + "|")
        for label, cells in rows.items():
            print(f"| {label} |", " | ".join(f"{wall:.2f} ({cpu:.2f})" for wall, cpu in cells), "|")

    def ratio(above: Cost, below: Cost) -> tuple[float, float]:
        return above.seconds / below.seconds, above.cpu / below.cpu

    models = list(costs.values())
    times = {label: [(m[label].seconds, m[label].cpu) for m in models] for label in models[0]}
    table("wall seconds (CPU seconds)", times)
    ratios = {
        label: [ratio(model[label], model[ALONE.format(label)]) for model in models]
        for label in LIVE
        if label in times and ALONE.format(label) in times
    }
    if ratios:
        print()
        table("live comparison / the backend alone, wall (CPU)", ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", default="*", metavar="GLOB", help="the rows to time")
    parser.add_argument("--live", action="store_true", help="only the live comparisons")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the dumps for next time")
    arguments = parser.parse_args()
    # Each would slow only the backend alone down: tracediff sets the same for its own.
    os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENBLAS_THREAD_TIMEOUT="19", RUST_BACKTRACE="0")
    every = LIVE_JOBS if arguments.live else JOBS
    jobs = {label: job for label, job in every.items() if fnmatch(label, arguments.only)}
    models = {"tiny": "tiny"} | {
        model.parent.name if model.stem == "model" else model.stem: str(model.absolute())
        for model in arguments.models
    }
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(arguments.keep or scratch).absolute()
        costs = {
            name: measure_model(model, root / name, jobs, arguments.rounds, arguments.live)
            for name, model in models.items()
        }
    print_tables(costs)


if __name__ == "__main__":
    main()

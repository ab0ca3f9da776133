"""CPU seconds of every command but `probe`: python -m benchmarks.commands MODEL.onnx ...

Each figure is a whole process with its children. A model of five nodes is timed first, which
shows what a command costs before it does any work.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.speed.__main__ import Job, measure

PLAIN_LIVE = "python {here}/../commands/plain_live.py"
CALLS = "python {here}/../commands/calls.py {model}"
COMPARE = "tracediff compare trace.h5"
RUNTIMES = ("onnxruntime", "tract")
FORMATS = ("npz", "safetensors", "h5", "pb", "bin", "txt")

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
    **{
        label: job
        for runtime in RUNTIMES
        for label, job in {
            f"{runtime} alone": Job(f"{PLAIN_LIVE} {runtime} exposed.onnx {{model}}"),
            f"`--runtime {runtime}`": Job(f"{COMPARE} --runtime {runtime}"),
        }.items()
    },
    "`--exec`, onnxruntime in a script": Job(f"{COMPARE} --exec ./run"),
    "`bisect`, nothing wrong": Job("tracediff bisect trace.h5 --runtime onnxruntime"),
    "`bisect`, a faulty fusion": Job("tracediff bisect trace.h5 --runtime fusing:load", (1,)),
    "`bench --runs 5`": Job("tracediff bench -m {model} --runtime onnxruntime --runs 5"),
    "a conversion to int8": Job(f"{COMPARE} int8.onnx"),
    "Python: `record`, `assert_matches`": Job(CALLS),
}


def measure_model(model: str, folder: Path, jobs: dict[str, Job], rounds: int) -> list[float]:
    """The median of each job, with the jobs taking turns so that noise hits all alike."""
    if not folder.exists():
        fixtures = [sys.executable, "-m", "benchmarks.commands.fixtures", model, folder]
        subprocess.run(fixtures, check=True)
    path = (folder / "model.onnx").resolve()
    costs = [[measure(job, path, folder).cpu for job in jobs.values()] for _ in range(rounds)]
    return [statistics.median(runs) for runs in zip(*costs, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", default="*", metavar="GLOB", help="the rows to time")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the dumps for next time")
    arguments = parser.parse_args()
    # Idle BLAS threads spin, which would count as work.
    os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENBLAS_NUM_THREADS="1")
    jobs = {label: job for label, job in JOBS.items() if fnmatch(label, arguments.only)}
    models = {"tiny": "tiny"} | {
        model.parent.name if model.stem == "model" else model.stem: str(model.absolute())
        for model in arguments.models
    }
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(arguments.keep or scratch).absolute()
        columns = [
            measure_model(model, root / name, jobs, arguments.rounds)
            for name, model in models.items()
        ]
    print("| CPU seconds |", " | ".join(models), "|")
    print("| --- " * (1 + len(models)) + "|")
    for label, *costs in zip(jobs, *columns, strict=True):
        print(f"| {label} |", " | ".join(f"{cost:.2f}" for cost in costs), "|")


if __name__ == "__main__":
    main()

"""What `tracediff probe` finds in some backends, beside what onnx's own node cases find.

    python -m benchmarks.probing results/ onnxruntime tract "rten=--exec ./rten-runner"

A backend is a runtime's name, or NAME=FLAGS. Reports and repros go into the folder, and a report
that is there already is not made again.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

FAULTS = ("wrong", "crashed", "hung")
HEADINGS = (
    "backend",
    "operators that run",
    "faulty, by onnx's cases",
    "faulty, by probe",
    "of those, crash or hang",
    "faulty patterns",
    "cases",
    "CPU seconds",
    "wall seconds",
)


def probe(place, flags):
    """The JSON report, with the processor time of tracediff and the backend together."""
    path = place.with_suffix(".json")
    if not path.exists():
        before = os.times()
        command = [sys.executable, "-m", "tracediff", "probe", "-q", "--force", *flags]
        subprocess.run([*command, "-o", place, "--json", path], stdout=sys.stderr)
        spent = sum(os.times()[2:4]) - sum(before[2:4])
        path.write_text(json.dumps(json.loads(path.read_text()) | {"cpu_seconds": spent}))
    return json.loads(path.read_text())


def row(folder, backend):
    name, _, words = backend.partition("=")
    flags = shlex.split(words) or ["--runtime", name]
    full = probe(folder / name, flags)
    plain = probe(folder / f"{name}-onnx", [*flags, "--cases", "0"])
    # With no variations, an operator that onnx has no case for still runs one of ours.
    by_onnx = [
        operator
        for operator in plain["operators"]
        if any(
            f["status"] in FAULTS and f["origin"].startswith("test_") for f in operator["findings"]
        )
    ]
    counts = full["counts"]
    numbers = (
        len(full["operators"]) - counts["refused"],
        len(by_onnx),
        sum(counts[status] for status in FAULTS),
        counts["crashed"] + counts["hung"],
        len(full["patterns"]),
        full["cases"],
        round(full["cpu_seconds"]),
        round(full["seconds"]),
    )
    return [name, *(f"{number:,}" for number in numbers)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("backends", nargs="+")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    rows = [row(arguments.folder, backend) for backend in arguments.backends]
    for cells in HEADINGS, ["---"] * len(HEADINGS), *rows:
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()

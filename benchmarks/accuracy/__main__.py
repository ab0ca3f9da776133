"""How well faults are found and explained: python -m benchmarks.accuracy [MODEL ...]"""

import argparse
import sys
from collections import defaultdict

import numpy as np

import tracediff
from benchmarks.accuracy.faults import FAULTS
from benchmarks.accuracy.rows import ROWS, RUNTIMES, Row
from benchmarks.accuracy.trials import JUDGES, Score, Trials
from benchmarks.accuracy.zoo import old_zoo, plain_zoo, recent_zoo
from tracediff.backends.runtime import Runtime


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="real models, beside three small built-in ones")
    parser.add_argument("--runtimes", default=",".join(RUNTIMES))
    parser.add_argument("--rows", help="the starts of their names, with commas between")
    parser.add_argument("--runs", type=int, default=12, help="faulty runs a row and runtime")
    parser.add_argument("--real-runs", type=int, default=2, help="the same, for a real model")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--check-scan", action="store_true", help="also replay every node")
    arguments = parser.parse_args()
    rows = [row for row in ROWS if row.name.startswith(tuple((arguments.rows or "").split(",")))]
    scores: dict[str, Score] = defaultdict(Score)
    models = [(build(), arguments.runs) for build in (recent_zoo, old_zoo, plain_zoo)]
    models += [(model, arguments.real_runs) for model in arguments.models]
    random = np.random.default_rng(arguments.seed)
    for model, runs in models:
        original = tracediff.record(model, seed=arguments.seed)
        # By runtime, what its full float32 dump has shown.
        known: dict[str, Trials] = {}
        for row in rows:
            trace, score = row.expected(original), scores[row.name]
            for name in (name for name in arguments.runtimes.split(",") if name in row.runtimes):
                trials = run_trials(
                    trace, row, name, score, known.get(name), runs, random, arguments
                )
                if trials and row is ROWS[0]:
                    known[name] = trials
            print(f"{original.name}, {row.name}: {score.faults} faults so far", file=sys.stderr)
    print_rows(rows, scores)
    print_details(rows, scores, arguments.check_scan)
    return int(any(misses_its_goal(row, scores[row.name]) for row in rows))


def run_trials(
    trace: tracediff.Trace,
    row: Row,
    name: str,
    score: Score,
    full: Trials | None,
    runs: int,
    random: np.random.Generator,
    arguments: argparse.Namespace,
) -> Trials | None:
    with Runtime(row.runtimes[name]) as backend, Runtime("onnxruntime") as judge:
        trials = Trials(trace, row, backend, judge, score)
        if full:
            trials.bugs |= full.bugs
            trials.flags["allow"] = (*trials.flags["allow"], *full.flags["allow"])
        try:
            trials.correct(name)
        except tracediff.TracediffError as error:
            print(f"{trace.name}, {row.name}: {str(error)[:120]}", file=sys.stderr)
            return None
        # In a region, a real bug would be found in a planted one's place.
        for run in range(runs if row.is_full_dump or not trials.bugs else 0):
            # With full dumps, half of the runs have three faults at a time.
            count = 3 if run % 2 and row.is_full_dump else 1
            trials.faulty(count, random, arguments.check_scan)
    return trials


def misses_its_goal(row: Row, score: Score) -> bool:
    is_vague = row.is_full_dump and score.exact["tracediff"] < 0.99 * score.faults
    return bool(score.false_alarms["tracediff"] or score.false_passes or is_vague)


def print_rows(rows: list[Row], scores: dict[str, Score]) -> None:
    print("| row | runtimes | correct tensors | false alarms | faults | blamed exactly | passed |")
    print("|---|---|---|---|---|---|---|")
    for row in rows:
        score = scores[row.name]
        counts = score.correct_tensors, score.false_alarms["tracediff"], score.faults
        counts += score.exact["tracediff"], score.false_passes
        runtimes = ", ".join(name for name in RUNTIMES if name in score.runtimes)
        print(f"| {row.name} | {runtimes} |", " | ".join(f"{count:,}" for count in counts), "|")


def print_details(rows: list[Row], scores: dict[str, Score], checked_scan: bool) -> None:
    score = scores[rows[0].name]
    print(f"\nIn the row {rows[0].name}:\n")
    print("| judge | false alarms | faults flagged | with no other node | other tensors blamed |")
    print("|---|---|---|---|---|")
    for judge in JUDGES:
        counts = score.false_alarms, score.flagged, score.exact, score.bystanders
        print(f"| {judge} |", " | ".join(f"{count[judge]:,}" for count in counts), "|")
    print("\n| fault | from a real bug | found | explained as expected |\n|---|---|---|---|")
    for fault in FAULTS:
        explained = score.explained[fault] if fault.explanation else "-"
        known = "yes" if fault.is_known else ""
        print(f"| {fault.name} | {known} | {score.found[fault]} | {explained} |")
    print("", "Other hypotheses:", *score.other_hypotheses, sep="\n  ")
    for row in rows:
        score = scores[row.name]
        print(f"\n{row.name}: {score.within_rounding} more faults were within rounding, and")
        print(f"  a runtime refused {score.refused_runs} faulty models.")
        print("  Shortcuts accepted:", ", ".join(sorted(score.accepted)) or "none")
        if score.fainter:
            print(f"  Of those, {score.fainter.total()} move an element by 128 eps;", end=" ")
            print(f"{score.fainter[True]} of them were found.")
        if checked_scan:
            print(f"  Runs whose causes change when all is replayed: {score.changed_by_replay}")
        for title, lines in (
            ("Errors", score.errors),
            ("Real bugs of the runtimes", sorted(set(score.real_bugs))),
        ):
            print(f"  {title}: {len(lines)}", *lines, sep="\n    ")


if __name__ == "__main__":
    sys.exit(main())

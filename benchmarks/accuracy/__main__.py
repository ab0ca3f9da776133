"""How well faults are found and explained: python -m benchmarks.accuracy [MODEL ...]"""

import argparse
import sys

import tracediff
from benchmarks.accuracy.faults import FAULTS
from benchmarks.accuracy.trials import JUDGES, Score, Trials
from benchmarks.accuracy.zoo import old_zoo, recent_zoo


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="real models, beside two small built-in ones")
    parser.add_argument("--runtimes", default="onnxruntime,tract,openvino")
    parser.add_argument("--runs", type=int, default=24, help="faulty runs a model")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--check-scan", action="store_true", help="also replay every node")
    arguments = parser.parse_args()
    runtimes = arguments.runtimes.split(",")
    score = Score()
    for number, model in enumerate([recent_zoo(), old_zoo(), *arguments.models]):
        trace = tracediff.record(model, seed=arguments.seed)
        trials = Trials(trace, score, arguments.seed * 100 + number, arguments.check_scan)
        for runtime in runtimes:
            trials.correct(runtime)
        for run in range(arguments.runs):
            # Half of the runs have three faults at a time.
            runtime, count = runtimes[run % len(runtimes)], 1 + run // len(runtimes) % 2 * 2
            try:
                trials.faulty(runtime, count)
            except tracediff.TracediffError as error:
                print(f"skipped a run: {str(error)[:200]}", file=sys.stderr)
        print(f"{trace.name}: {score.faults} faults so far", file=sys.stderr)
    print_score(score, arguments.check_scan)
    return int(
        score.false_alarms["tracediff"] > 0 or score.exact["tracediff"] < 0.99 * score.faults
    )


def print_score(score: Score, checked_scan: bool) -> None:
    print(f"{score.correct_runs} correct runs of {score.correct_tensors:,} tensors in all.")
    print(f"{score.faults} faults; {score.within_rounding} more changed nothing beyond rounding.\n")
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
    if checked_scan:
        print(f"\nCauses that only a full replay finds: {score.hidden_by_scan}")
    for title, lines in (
        ("Errors", score.errors),
        ("Real bugs of the runtimes", score.real_bugs),
        ("Other hypotheses", score.other_hypotheses),
    ):
        print(f"\n{title}: {len(lines)}", *lines, sep="\n  ")


if __name__ == "__main__":
    sys.exit(main())

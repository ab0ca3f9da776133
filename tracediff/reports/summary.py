"""What a whole run comes to: its outcome, drift and coverage. All text here is printable."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from tracediff.core.report import Drift, Report, ShortcutFinding, TensorResult, Verdict
from tracediff.reports.findings import Findings
from tracediff.reports.text import counted, number, printable, ratio, some_of, step_ranges
from tracediff.reports.typesetter import words_of

OUTCOME_SIGNS = {"passed": "✓", "failed": "✗", "incomplete": "!"}


class Remark(NamedTuple):
    """A labelled sentence, as words that must each stay on one line."""

    label: str
    words: list[str]


def headline(report: Report) -> str:
    """What follows the outcome, such as "2 causes"."""
    known = sum(each.is_known for each in report.causes)
    known += sum(each.is_known for each in report.backend_faults)
    listed = f", {known:,} in the baseline" if known else ""
    shortcuts = sum(bool(cause.shortcut) for cause in report.new_causes)
    if report.new_causes:
        counts = {"cause": len(report.new_causes) - shortcuts, "shortcut": shortcuts}
        found = " and ".join(counted(count, noun) for noun, count in counts.items() if count)
        return found + (" so far" if _has_stopped(report) else "") + listed
    if report.failures and report.is_conversion:
        return "no cause, but too much drift"
    if failing := sum(len(fault.nodes) for fault in report.backend_faults if not fault.is_known):
        return f"the backend fails on {counted(failing, 'node')}"
    if report.failures:
        return "the backend is wrong, though no tensor can be blamed"
    if report.problems:
        return f"no verdict, {counted(len(report.problems), 'problem')}"
    return f"no new cause{listed}" if known else "no cause"


def compared(report: Report) -> tuple[int, int]:
    """How many tensors were judged, and how many there are."""
    counts = report.counts
    total = len(report.tensors) + report.not_reached + report.not_selected
    return counts["match"] + counts["cause"] + counts["inherited"], total


def coverage(report: Report) -> str:
    judged, total = compared(report)
    left_out = {"not reached": report.not_reached, "not selected": report.not_selected}
    if report.passed:  # A pass says what it left unseen.
        left_out |= {why: report.counts[why] for why in ("missing", "unchecked")}
    rest = "".join(f", {count:,} {why}" for why, count in left_out.items() if count)
    if report.passed and (outputs := report.uncompared_outputs):
        more = f" and {len(outputs) - 1:,} more" if len(outputs) > 1 else ""
        rest += f"; the output {printable(outputs[0])}{more} was not seen"
    return f"{judged:,} of {counted(total, 'tensor')} compared{_steps_covered(report)}{rest}"


def profile_remarks(report: Report) -> list[Remark]:
    """How the backend was taken to compute, and what has left the baseline."""
    remarks = []
    # A converted model declares the type of each tensor, so no one profile describes it.
    if (profile := report.profile) and (profile.shortcuts or not report.is_conversion):
        parts = [f"{profile.storage} tensors", f"{profile.compute} arithmetic"]
        if profile.compute == profile.storage:
            parts = [f"{profile.storage} tensors and arithmetic"]
        parts += [f"{profile.accumulator} sums"] * (profile.accumulator != profile.compute)
        parts += [profile.layout.upper()] if profile.layout else []
        parts += [f"allowing {name}" for name in profile.shortcuts]
        remarks.append(Remark("profile", words_of(", ".join(parts))))
    if report.gone:
        start = words_of(f"{counted(len(report.gone), 'cause')} in the baseline, now right:")
        remarks.append(Remark("gone", start + some_of(list(map(printable, report.gone)), None)))
    return remarks


def shortcut_sentence(shortcut: ShortcutFinding) -> str:
    return (
        f"{shortcut.description}, in {counted(len(shortcut.tensors), 'tensor')} from "
        f"{printable(shortcut.tensors[0])} on, and up to {ratio(shortcut.largest_error)} off."
    )


def drift_remarks(findings: Findings, most: int | None) -> list[Remark]:
    """The `most` outputs that moved furthest, and differences that began at no cause."""
    report = findings.report
    main = report.drift[: report.is_conversion]
    drifts = main + sorted(report.drift[len(main) :], key=_distance, reverse=True)
    remarks = [Remark("drift", _drift_words(drift)) for drift in drifts[:most]]
    if rest := drifts[len(remarks) :]:
        text = f"{counted(len(rest), 'more output')}, at most {ratio(rest[0].difference.relative)}"
        remarks.append(Remark("drift", words_of(text + " off")))
    causes = {cause.name for cause in report.causes}
    origins = [(name, n) for name, n in findings.heirs.most_common() if name not in causes]
    if origins:
        heirs = counted(sum(count for _, count in origins), "tensor")
        names = some_of([printable(name) for name, _ in origins if name], most)
        text = f"{heirs}, from differences with no cause" + (" that began at" if names else "")
        remarks.append(Remark("inherited", words_of(text) + names))
    return step_remarks(report) + remarks


def step_remarks(report: Report) -> list[Remark]:
    """How each of several runs came out."""
    by_outcome = defaultdict(list)
    for step in report.steps:
        by_outcome[step.outcome].append(step.number)
    parts = [f"{step_ranges(numbers)} {outcome}" for outcome, numbers in by_outcome.items()]
    return [Remark("steps", words_of("; ".join(parts)))] if parts else []


def _steps_covered(report: Report) -> str:
    if not report.steps:
        return ""
    judged = [step for step in report.steps if step.counts or step.causes]
    if judged and _has_stopped(report):
        return f" in step {judged[-1].number}, of {counted(len(report.steps), 'step')}"
    share = f"{len(judged):,} of " * (len(judged) < len(report.steps))
    return f" in {share}{counted(len(report.steps), 'step')}"


def _has_stopped(report: Report) -> bool:
    """Whether a finding has ended the comparison before its end."""
    is_cut_short = any(step.outcome == "not reached" for step in report.steps)
    return bool(report.not_reached) or (is_cut_short and report.exit_status == 1)


def coverage_remarks(findings: Findings, most: int | None) -> list[Remark]:
    """What was not judged, and why. At most `most` names stand for each kind."""
    report = findings.report
    missing = [printable(t.name) for t in report.tensors if t.verdict is Verdict.MISSING]
    ends = (t for t in report.tensors if missing and _ends_a_region(t, findings))
    fused = Counter(printable(t.node.op) for t in ends)
    unchecked = defaultdict(list)
    for tensor in report.tensors:
        if tensor.verdict is Verdict.UNCHECKED:
            unchecked[printable(tensor.reason or "no reason given")].append(printable(tensor.name))
    remarks = []
    if missing:
        start = words_of(f"{counted(len(missing), 'tensor')} that the backend did not give:")
        remarks.append(Remark("missing", start + some_of(missing, most)))
    if fused:
        each = "each " * (fused.total() > 1)
        start = words_of(f"{counted(fused.total(), 'region')}, {each}judged as a whole, ending in")
        kinds = [f"{op} ({count:,})" for op, count in fused.most_common()]
        remarks.append(Remark("fused", start + some_of(kinds, most)))
    reasons = sorted(unchecked.items(), key=lambda item: -len(item[1]))
    for reason, names in reasons[:most]:
        start = words_of(f"{counted(len(names), 'tensor')} ({reason.rstrip('.')}):")
        remarks.append(Remark("unchecked", start + some_of(names, most)))
    if most is not None and (rest := reasons[most:]):
        text = f"{counted(sum(len(names) for _, names in rest), 'more tensor')}; -v says why"
        remarks.append(Remark("unchecked", words_of(text)))
    if report.not_reached:
        text = f"at the first cause, with {counted(report.not_reached, 'tensor')} not reached;"
        remarks.append(Remark("stopped", words_of(f"{text} `-f continue` finds every cause")))
    return remarks


def unpaired_remarks(report: Report, most: int | None) -> list[Remark]:
    start = words_of(f"{counted(len(report.unpaired), 'name')} that no tensor has:")
    names = some_of(list(map(printable, report.unpaired)), most)
    return [Remark("unpaired", start + names)] if names else []


def ranking_rows(report: Report, most: int | None) -> list[list[str]]:
    """For a converted model: each node's effect, its own error, its operator and its name."""
    return [
        [ratio(t.effect), ratio(t.local_error), printable(t.node.op), printable(t.node.label)]
        for t in report.ranking[:most]
    ]


def python_list(names: list[str], most: int | None = None) -> list[str]:
    """The words of a list that can be pasted into a call to a converter.

    A shortened one has no brackets, so that it cannot be taken for the whole.
    """
    words = some_of([printable(repr(name)) for name in names], most)
    if most is not None and len(names) > most + 1:
        return [*words, *words_of("(-v, --json and --html list them all)")]
    words[0] = "[" + words[0]
    words[-1] += "]"
    return words


def _ends_a_region(tensor: TensorResult, findings: Findings) -> bool:
    """Whether the tensor was judged although the backend did not give all of its inputs."""
    if tensor.verdict in (Verdict.MISSING, Verdict.UNCHECKED):
        return False
    # The readers of a node that the backend cannot run were fed the trace's values.
    reads = (name for name in tensor.node.reads if name not in findings.unmade)
    parents = filter(None, map(findings.by_name.get, reads))
    return any(p.verdict is Verdict.MISSING and p.node.op != "Constant" for p in parents)


def _distance(drift: Drift) -> float:
    return math.inf if math.isnan(drift.difference.relative) else drift.difference.relative


def main_drift(report: Report) -> list[str]:
    """The words on a conversion's main output, and on the worst of the others."""
    if not report.is_conversion or not report.drift:
        return []
    main, *others = report.drift
    words = _drift_words(main._replace(began_at=None), cosine=False)
    if floats := [drift for drift in others if drift.agreement is None]:
        worst = ratio(max(map(_distance, floats)))
        words[-1] += ";"
        words += words_of(f"{counted(len(floats), 'more output')}, at most {worst} off")
    return words


def _drift_words(drift: Drift, cosine: bool = True) -> list[str]:
    difference = drift.difference
    if not difference.relative:
        text = "equals the expected output"
    elif drift.agreement is not None:
        text = f"has {drift.agreement:.1%} agreement in its indices"
    elif math.isfinite(difference.relative):
        text = f"is {ratio(difference.relative)} off (relative L2)"
        if drift.top_1 is not None and drift.kl is not None:
            text += f", top-1 agreement {drift.top_1:.1%}, KL {number(drift.kl, 2)}"
        elif cosine:
            text += f", cosine {number(difference.cosine, 6)}"
    else:
        text = "has a wrong shape, or a NaN or Inf where the reference has none"
    is_pooled = drift.step is None or not difference.relative or drift.kl is not None
    words = [printable(drift.output), *words_of(text + f", in step {drift.step}" * (not is_pooled))]
    if drift.began_at:
        size = f"as {ratio(drift.began_with)} " if drift.began_with is not None else ""
        words[-1] += ";"
        words += [*words_of(f"it began {size}at"), printable(drift.began_at)]
    return words

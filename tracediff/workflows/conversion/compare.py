"""Comparing a trace with a converted model."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from tracediff.backends.backend import Backend
from tracediff.backends.expose import runtime_producer
from tracediff.core.dtypes import Value
from tracediff.core.errors import OperatorError, TracediffError
from tracediff.core.report import Report
from tracediff.models.model import Model
from tracediff.reference.recording import record_trace
from tracediff.sources.converted.converted_run import ConvertedRun
from tracediff.sources.converted.feeds import converted_feeds, input_names
from tracediff.sources.converted.run import RecordedRun
from tracediff.sources.converted.source import ConvertedSource
from tracediff.sources.converted.validity import require_valid
from tracediff.trace.reader import Trace
from tracediff.verdict.options import Options
from tracediff.workflows.conversion.advice import add_advice
from tracediff.workflows.conversion.drift import add_conversion_drift
from tracediff.workflows.judging import compare_tensors

_MOST_NOTES_OF_A_KIND = 3


def compare_conversion(
    trace: Trace, converted: Model, options: Options, runtime: Backend | None = None
) -> Report:
    """Run `converted` on the trace's inputs, in the reference or in `runtime`, and judge it."""
    if trace.header.outputs_only:
        raise TracediffError(
            f"{trace.path} holds outputs only, and a conversion is judged node by node. "
            "Give the original model in its place."
        )
    names = input_names(trace.header.inputs, converted)
    feeds = converted_feeds(trace.inputs, converted, names)
    require_valid(converted, trace.model)
    label = str(converted.path or converted.name) + (f" on {runtime.name}" if runtime else "")
    with _recorded(converted, feeds, runtime) as run:
        source = ConvertedSource(RecordedRun(trace, trace.model), run, names, label)
        source.notes += _pairing_notes(trace, names, source.moved)
        source.notes += _branch_notes(source.original)
        report = compare_tensors(trace, source, options)
        report.notes += _range_notes(source)
        add_conversion_drift(report, source)
        add_advice(report, source)
    return report


@contextmanager
def _recorded(
    model: Model, feeds: Mapping[str, Value], runtime: Backend | None
) -> Iterator[ConvertedRun]:
    """The converted model's run. It goes into a temporary trace, so that memory stays small."""
    producer = (runtime.name, runtime_producer(runtime, model)) if runtime else None
    with tempfile.TemporaryDirectory(prefix="tracediff-", ignore_cleanup_errors=True) as folder:
        try:
            trace = record_trace(model, feeds, Path(folder, "converted.h5"), producer=producer)
        except OperatorError as error:
            raise OperatorError(
                f"in the converted model {model.path or model.name}, {error}"
            ) from error
        with trace:
            yield ConvertedRun(trace, model)


def _pairing_notes(trace: Trace, names: Mapping[str, str], moved: Mapping[str, str]) -> list[str]:
    notes = [
        f"The converted model takes the input {name!r} as {own_name!r}."
        for name, own_name in names.items()
        if name != own_name
    ]
    if dropped := [name for name in trace.header.inputs if name not in names]:
        notes.append(f"The converted model no longer takes {', '.join(dropped)}.")
    if moved:
        name, meaning = next(iter(moved.items()))
        others = _and_others(len(moved) - 1)
        notes.append(f"After a fusion, {name!r} holds what the original calls {meaning!r}.{others}")
    return notes


def _branch_notes(run: RecordedRun) -> list[str]:
    """Sentences on the branches that no execution of their If took, the largest first."""
    taken: dict[tuple[int, bytes], set[str]] = {}
    owners = {}
    for node in run.nodes:
        if node.op == "If" and not node.domain:
            taken.setdefault((node.position, node.definition), set()).add(run.taken_branch(node))
            owners[node.position, node.definition] = node
    untaken = [
        (len(attribute.g.node), attribute.name, node.label)
        for key, node in owners.items()
        for attribute in run.reference.definition(node).attribute
        if attribute.name not in taken[key]
    ]
    untaken.sort(key=lambda branch: -branch[0])
    notes = [
        f"The {branch} of {label} ({size:,} node{'s' * (size != 1)}) was not taken on these "
        "inputs, so it was not compared."
        for size, branch, label in untaken[:_MOST_NOTES_OF_A_KIND]
    ]
    if notes:
        notes[-1] += _and_others(len(untaken) - len(notes))
    return notes


def _range_notes(source: ConvertedSource) -> list[str]:
    """Sentences on doubtful scales, and on constants that underflow to no effect."""
    notes = source.ranges.doubts()[:_MOST_NOTES_OF_A_KIND]
    if any(fault.out_of_range in source.ranges.faults for fault in source.faults.values()):
        notes.append("Scales are judged on these inputs. Use inputs like the calibration data.")
    flaws = sorted(source.harmless_flaws.values(), key=lambda flaw: not flaw.is_flushed)
    sentences = list(dict.fromkeys(flaw.sentence for flaw in flaws))
    notes += [
        f"{sentence}. That made no node wrong on these inputs."
        for sentence in sentences[:_MOST_NOTES_OF_A_KIND]
    ]
    if sentences:
        notes[-1] += _and_others(len(sentences) - _MOST_NOTES_OF_A_KIND)
    return notes


def _and_others(count: int) -> str:
    return f" The same goes for {count:,} more." if count > 0 else ""

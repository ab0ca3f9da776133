"""Comparing a trace with a converted model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tracediff.backends.expose import run_exposed
from tracediff.backends.runtime import Runtime
from tracediff.core.dtypes import Value
from tracediff.core.errors import TracediffError
from tracediff.core.graph import Node
from tracediff.core.report import Report
from tracediff.models.model import Model
from tracediff.reference.evaluator import Reference
from tracediff.sources.converted.feeds import converted_feeds, input_names
from tracediff.sources.converted.source import ConvertedSource
from tracediff.sources.converted.tensors import Converted
from tracediff.trace.reader import Trace
from tracediff.verdict.options import Options
from tracediff.workflows.conversion_advice import keep_float32, rank, touched, under_its_worker
from tracediff.workflows.judging import compare_tensors


def compare_conversion(
    trace: Trace, converted: Model, options: Options, runtime: Runtime | None = None
) -> Report:
    """Run `converted` on the trace's inputs, in the reference or in `runtime`, and judge it."""
    if trace.header.outputs_only:
        raise TracediffError(
            f"{trace.path} holds outputs only, and a conversion is judged node by node. "
            "Give the original model in its place."
        )
    names = input_names(trace.header.inputs, converted)
    feeds = converted_feeds(trace.inputs, converted, names)
    tensors = run_exposed(runtime, converted, feeds) if runtime else _run(converted, feeds)
    original = {*trace.header.tensors, *trace.header.weights}
    label = str(converted.path or converted.name) + (f" on {runtime.name}" if runtime else "")
    seen = Converted(converted, feeds | tensors, original)
    source = ConvertedSource(trace, seen, names, label)
    source.notes += _pairing_notes(trace, names, source.pairing.moved)
    report = compare_tensors(trace, source, replace(options, replay_all=True))
    _explain_ranges(report, source.ranges.faults)
    report.notes += source.ranges.doubts()[:3]
    if report.causes and seen.is_quantised and source.ranges.faults:
        report.notes.append("Scales are judged on these inputs. Use some like the calibration's.")
    report.ranking = rank(report, source)
    kept = keep_float32(report, source) if seen.is_quantised or seen.is_narrowed else []
    report.keep_float32 = [node.name for node in kept if node.name]
    if unnamed := [node.label for node in kept if not node.name]:
        report.notes.append(
            f"{', '.join(unnamed[:5])} should stay in float32 too, but converters take nodes by "
            "name. Name the original's nodes."
        )
    _clear_swallowed_clips(report, source)
    return report


def _run(model: Model, feeds: Mapping[str, Value]) -> dict[str, Value]:
    tensors: dict[str, Value] = {}

    def visit(node: Node, inputs: Sequence[Value], outputs: list[Value]) -> list[Value]:
        if not node.scope:
            tensors.update(zip(node.outputs, outputs, strict=True))
        return outputs

    Reference(model).run(feeds, visit)
    tensors.pop("", None)
    return tensors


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
        others = f" {len(moved) - 1:,} more names have moved likewise." if len(moved) > 1 else ""
        notes.append(f"After a fusion, {name!r} holds what the original calls {meaning!r}.{others}")
    return notes


def _clear_swallowed_clips(report: Report, source: ConvertedSource) -> None:
    """A Relu or Clip that has become a quantised range is at fault only if that range is."""
    for cause in report.causes:
        stored = source.pairing.tensors.get(cause.name)
        if cause.node.op in ("Relu", "Clip") and stored and stored.grid:
            moved = under_its_worker(cause, source)
            cause.region = tuple(node for node in moved.region if node is not cause.node)
            cause.node = moved.node


def _explain_ranges(report: Report, faults: Mapping[str, str]) -> None:
    for cause in report.causes:
        if name := next((name for name in touched(cause) if name in faults), None):
            cause.explanation = f"{'the output' if name == cause.name else name} {faults[name]}"
    if not report.causes:
        report.notes += [
            f"{name} {fault}. That made no node wrong on these inputs."
            for name, fault in list(faults.items())[:3]
        ]

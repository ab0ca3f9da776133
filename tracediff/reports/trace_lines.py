"""A trace as text: a listing of its tensors, or one of them in full."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tracediff.core.dtypes import Value, describe, format_shape
from tracediff.core.graph import Node
from tracediff.models.feeds.generation import greedy_tokens
from tracediff.reports.text import attribute_words, counted, number, printable, some_of
from tracediff.reports.typesetter import Typesetter, words_of
from tracediff.reports.values import ValueRange, value_lines, value_range
from tracediff.trace.reader import Trace

_MOST_NAMES = 12
_MOST_TOKENS = 16


def header_lines(trace: Trace, layout: Typesetter) -> list[str]:
    header = trace.header
    what = f"{counted(len(trace), 'tensor')} from {printable(header.producer)}"
    what += ", outputs only" if header.outputs_only else ""
    title = [layout.paint(printable(trace.name), "bold"), printable(str(trace.path)), what]
    lines = layout.wrap("", title, 2, "  ")
    for label, names in ("inputs", header.inputs), ("outputs", header.outputs):
        typed = [_typed(trace, name, layout) for name in names]
        lines += layout.field(label, some_of(typed, _MOST_NAMES) or ["none"])
    if trace.run_count > 1:
        place = f"this is step {trace.run_number} of 0 to {trace.run_count - 1}"
        lines += layout.sentence(
            "steps", f"{place}; --step N shows another. {steps_sentence(trace)}"
        )
    return lines + [line for note in header.notes for line in layout.sentence("note", note)]


def steps_sentence(trace: Trace) -> str:
    """What sets a trace's runs apart: their sets of inputs, or the tokens that they chose."""
    if names := trace.header.run_names:
        return f"The sets of inputs are {' '.join(some_of(names, _MOST_NAMES))}."
    fields = trace.header.generation
    if not fields or not fields["tokens"]:
        return ""
    runs = map(trace.run, range(min(trace.run_count, _MOST_TOKENS)))
    chosen = (greedy_tokens(run[fields["logits"]], run[fields["tokens"]]) for run in runs)
    words = [str(tokens.squeeze().tolist()) for tokens in chosen]
    return f"The tokens are {', '.join(words)}{', ..' * (trace.run_count > len(words))}."


def listing_lines(
    trace: Trace, names: Sequence[str], layout: Typesetter, *, statistics: bool
) -> Iterator[str]:
    """Each tensor after its node's number; then the node, its inputs and its attributes."""
    digits = max(len(str(max((node.position + 1 for node in trace.nodes), default=0))), 2)
    indent = digits + 4
    for name in names:
        node = trace.producers.get(name)
        start = layout.paint(str(node.position + 1 if node else "in").rjust(digits), "dim") + "  "
        title = [layout.paint(printable(name), "bold"), printable(str(trace.info(name)))]
        if node and node.name not in ("", name):
            title.append(layout.paint(f"node {printable(node.name)}", "dim"))
        if node and node.scope:
            title.append(layout.paint(f"in {printable(node.scope)}", "dim"))
        yield from layout.wrap(start, title, indent, "  ")
        if node:
            call = [
                *_call_words(node),
                *(layout.paint(w, "dim") for w in attribute_words(node.attributes)),
            ]
            yield from layout.wrap(" " * indent, call, indent + 2)
        if statistics and (spread := value_range(trace[name])):
            yield from layout.wrap(" " * indent, _spread_words(spread, layout), indent, "  ")


def neighbour_lines(trace: Trace, name: str, value: Value, layout: Typesetter) -> list[str]:
    """Where a tensor, an input or a weight comes from and goes to."""
    lines = layout.wrap("", [layout.paint(printable(name), "bold"), describe(value)], 2, "  ")
    if node := trace.producers.get(name):
        place = f"(node {node.position + 1:,})"
        lines += layout.field("node", [printable(node.label), _operator(node), place], "  ")
        if node.scope:
            lines += layout.field("scope", [printable(node.scope)])
        if node.reads:
            lines += layout.field("inputs", [_typed(trace, n, layout) for n in node.reads], "   ")
        if node.attributes:
            lines += layout.field("attributes", attribute_words(node.attributes))
    else:
        lines += layout.field("source", ["a graph input" if name in trace else "a weight"])
    readers = [f"{printable(n.label)} ({_operator(n)})" for n in trace.nodes if name in n.reads]
    readers += ["the graph's outputs"] * (name in trace.outputs)
    return lines + layout.field("read by", some_of(readers, _MOST_NAMES) or ["nothing"])


def content_lines(value: Value, index: str | None, layout: Typesetter) -> list[str]:
    """The statistics and elements of a value, or of its slice by `index`."""
    lines = layout.field("slice", [printable(index), describe(value)], "  ") if index else []
    if spread := value_range(value):
        lines += layout.field("values", _spread_words(spread, layout), "  ")
        if spread.underflows:
            text = f"{counted(spread.underflows, 'element')} would round to zero in fp16"
            lines += layout.field("", words_of(text))
    return [*lines, "", *value_lines(value, layout.width, whole=bool(index))]


def _spread_words(spread: ValueRange, layout: Typesetter) -> list[str]:
    words = []
    if spread.low is not None and spread.high is not None and spread.mean is not None:
        words += [f"min {number(spread.low, 4)}", f"max {number(spread.high, 4)}"]
        words.append(f"mean {number(spread.mean, 4)}")
    for count, kind in (spread.nans, "NaN"), (spread.infinities, "Inf"):
        words.append(layout.paint(f"{count:,} {kind}", "failed" if count else "dim"))
    if spread.overflows:
        return [*words, layout.paint(f"{spread.overflows:,} too large for fp16", "failed")]
    return [*words, layout.paint("fits fp16", "dim")]


def _call_words(node: Node) -> list[str]:
    """Such as `Conv(x, w)`. An omitted input is written as `-`."""
    words = some_of([printable(name) or "-" for name in node.inputs + node.captures], None) or [""]
    words[0] = f"{_operator(node)}({words[0]}"
    words[-1] += ")"
    return words


def _operator(node: Node) -> str:
    return printable(f"{node.domain}.{node.op}" if node.domain not in ("", "ai.onnx") else node.op)


def _typed(trace: Trace, name: str, layout: Typesetter) -> str:
    info = trace.header.tensors.get(name) or trace.header.weights.get(name)
    if info is None:
        return printable(name)
    kind = str(info) if name in trace else "weight" + format_shape(info.shape)
    return f"{printable(name)} {layout.paint(printable(kind), 'dim')}"

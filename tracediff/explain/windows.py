"""Hypotheses: what is read outside the input, by Pad or by a kernel that overhangs."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from tracediff.core.dtypes import Array, Value
from tracediff.explain.hypothesis import Hypothesis
from tracediff.explain.suspect import Suspect
from tracediff.explain.target import Target
from tracediff.reference.ops.pooling import window_sums
from tracediff.reference.ops.sliding import Sweep, sweeps

# Convolutions, each with the position of its kernel.
_SLIDING = {"Conv": 1, "FusedConv": 1, "ConvInteger": 1, "QLinearConv": 3}
_POOLS = ("AveragePool", "MaxPool", "LpPool")
_FILLS = {
    "constant": "the padding counts as zeros",
    "edge": "the padding repeats the edge",
    "reflect": "the padding mirrors the input",
    "symmetric": "the padding mirrors the input, edge included",
    "wrap": "the padding wraps around to the other side",
}
_GEOMETRY = ("strides", "dilations", "pads", "auto_pad", "ceil_mode")


def sweeps_of(suspect: Suspect) -> list[Sweep]:
    op, attributes = suspect.node.op, suspect.attributes
    kernel = attributes["kernel_shape"] if op in _POOLS else suspect.inputs[_SLIDING[op]].shape[2:]
    geometry = {name: attributes[name] for name in _GEOMETRY if name in attributes}
    return sweeps(suspect.inputs[0].shape[2:], kernel, **geometry)


def other_padding(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    x = suspect.operands.get(0)
    if x is not None and suspect.node.op == "Pad" and suspect.attributes.get("mode") == "reflect":
        yield from _mirror_with_edge(suspect, x)
    if x is not None and suspect.node.op == "Pad" and (reader := suspect.reader):
        yield from _merged_into(reader, suspect, x)
    if x is None or suspect.node.op not in (*_SLIDING, *_POOLS):
        return
    if suspect.node.op == "AveragePool" and suspect.attributes.get("ceil_mode"):
        text = "every sum is divided by the whole kernel's size, also where ceil_mode cuts it short"
        size = np.prod(suspect.attributes["kernel_shape"])
        yield Hypothesis(
            text, suspect.with_output(lambda: window_sums(x, sweeps_of(suspect)) / size), "pads"
        )
    widths = [(0, 0), (0, 0), *((axis.before, axis.after) for axis in sweeps_of(suspect))]
    if not np.any(widths):
        return
    for mode, text in _FILLS.items():
        yield Hypothesis(
            text, partial(_on_padded, suspect, partial(_padded, x, widths, mode)), "pads"
        )
    text = "the padding at the ends of a row is read from the next or the previous row"
    yield Hypothesis(
        text, partial(_on_padded, suspect, partial(padded_from_next_rows, x, widths)), "pads"
    )


def _pads_of(suspect: Suspect) -> Array:
    return np.asarray(suspect.operands.get(1, suspect.attributes.get("pads")))


def _merged_into(reader: Suspect, suspect: Suspect, x: Array) -> Iterator[Hypothesis]:
    """An optimiser merges a Pad into its reader, which is right only if both pad alike."""
    if reader.node.op in (*_SLIDING, *_POOLS) and (pads := _pads_of(suspect)).size == 2 * x.ndim:
        own = np.array([(axis.before, axis.after) for axis in sweeps_of(reader)]).T
        merged = {"pads": (own + pads.reshape(2, -1)[:, 2:]).ravel().tolist(), "auto_pad": None}
        text = f"it is merged into the pads of {reader.node.label} ({reader.node.op})"
        yield Hypothesis(f"{text}, which pads in another way", reader.variant({0: x}, merged))


def _mirror_with_edge(suspect: Suspect, x: Array) -> Iterator[Hypothesis]:
    pads = _pads_of(suspect)
    if pads.size == 2 * x.ndim and pads.min() >= 0:
        text = f"only the border is wrong: {_FILLS['symmetric']}"
        mirrored = partial(_padded, x, pads.reshape(2, -1).T.tolist(), "symmetric")
        yield Hypothesis(text, suspect.with_output(mirrored))


def _padded(x: Array, widths: Any, mode: Any) -> Array:
    return np.pad(x, widths, mode)


def padded_from_next_rows(x: Array, widths: list[tuple[int, int]]) -> Array:
    """The input, padded as by a kernel that checks the bounds of every axis but the last."""
    (before, after), length = widths[-1], x.shape[-1]
    starts = np.arange(0, x.size, length).reshape(*x.shape[:-1], 1)
    rows = np.pad(x.ravel(), (before, after))[starts + np.arange(before + length + after)]
    return np.pad(rows, [*widths[:-1], (0, 0)])


def _on_padded(suspect: Suspect, padded: partial[Array]) -> Value:
    return suspect.variant({0: padded()}, {"pads": None, "auto_pad": None})()

"""A part of a large tensor, with the inputs that make it, small enough to try hypotheses on."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import numpy as np

from tracediff.core.dtypes import Array, Value, format_shape
from tracediff.core.errors import OperatorError
from tracediff.core.scan import scan
from tracediff.explain.target import Target, WrongElements
from tracediff.verdict.case import Case
from tracediff.verdict.residual import Residual

# In elements.
_EXCERPT = 1 << 18
# The node computes the part alone if it comes this close to the whole's result.
_SAME = 1e-5


def excerpt(case: Case, residual: Residual) -> tuple[str, Target] | None:
    """The part around the first wrong element, if the node can compute that part alone.

    It comes after its index in words, such as "[0:256,0:1024]".
    """
    run, right, wrong = case.run, case.expected, residual.wrong
    if len(run.outputs) > 1 or run.captured or not isinstance(right, np.ndarray):
        return None
    window = _window(wrong)
    # Cut every input, or else only the first: a product's weight may match an axis by chance.
    for count in (len(run.inputs), 1):
        inputs = [_cut(value, window, wrong.shape) for value in run.inputs[:count]]
        inputs += run.inputs[count:]
        if inputs and np.size(inputs[0]) > 16 * _EXCERPT:
            return None
        with suppress(OperatorError):
            (output,) = case.replay.reference.run_node(run.node, inputs)
            if output.shape == right[window].shape and scan(right[window], output).peak < _SAME:
                part = replace(run, inputs=inputs, outputs=[output])
                small = replace(case, run=part, actual=case.actual[window], residual=None)
                errors = WrongElements(wrong[window], residual.allowed_in(window))
                cuts = [f"{cut.start}:{cut.stop}" for cut in window]
                return format_shape(cuts), Target(small, errors, is_part=True)
    return None


def _window(wrong: Array) -> tuple[slice, ...]:
    """The part's slices. The outermost axes are cut first, since few operators work along those."""
    window, size = [], wrong.size
    for length, at in zip(wrong.shape, np.unravel_index(wrong.argmax(), wrong.shape), strict=True):
        kept = min(max(_EXCERPT * length // size, 1), length)
        start = min(int(at), length - kept)
        window.append(slice(start, start + kept))
        size = size // length * kept
    return tuple(window)


def _cut(value: Value, window: tuple[slice, ...], shape: tuple[int, ...]) -> Value:
    """The part of an input that lies in the window, with its axes lined up as in broadcasting."""
    if not isinstance(value, np.ndarray) or not 0 < value.ndim <= len(shape):
        return value
    axes = zip(window[-value.ndim :], value.shape, shape[-value.ndim :], strict=True)
    return value[tuple(cut if own == length else slice(None) for cut, own, length in axes)]

"""An LSTM with 8-bit weights."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracediff.core.dtypes import Array
from tracediff.reference.contrib import microsoft
from tracediff.reference.ops.quantisation import dequantise, dynamic_quantize_linear
from tracediff.reference.ops.recurrent import lstm


@microsoft("DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None,
    lengths: Array | None,
    hidden: Array | None,
    memory: Array | None,
    peepholes: Array | None,
    w_scale: Array,
    w_zero_point: Array,
    r_scale: Array,
    r_zero_point: Array,
    *,
    direction: str = "forward",
    **attributes: Any,
) -> tuple[Array, ...]:
    """The input is quantised as a whole, and the hidden state anew at every step."""
    steps, batch = x.shape[:2]
    if lengths is not None and (lengths != steps).any():
        raise NotImplementedError("sequences shorter than the input are not implemented")
    x, w, r = _rounded(x), _weights(w, w_scale, w_zero_point), _weights(r, r_scale, r_zero_point)
    zeros = np.zeros((len(w), batch, r.shape[2]), x.dtype)
    hidden, memory = (zeros if state is None else state for state in (hidden, memory))
    y = np.empty((steps, *zeros.shape), x.dtype)
    backwards = [direction == "reverse", True][: len(w)]
    for step in range(steps):
        rounded = np.stack([_rounded(own) for own in hidden])
        hidden, memory, previous = np.empty_like(zeros), np.empty_like(zeros), memory
        for number, backward in enumerate(backwards):
            at = steps - 1 - step if backward else step
            inputs = x[at : at + 1], w, r, bias, None, rounded, previous, peepholes
            _, *states = lstm(*inputs, direction=direction, **attributes)
            hidden[number], memory[number] = (state[number] for state in states)
            y[at, number] = hidden[number]
    return y, hidden, memory


def _rounded(x: Array) -> Array:
    return dequantise(*dynamic_quantize_linear(x)).astype(x.dtype, copy=False)


def _weights(levels: Array, scale: Array, zero_point: Array) -> Array:
    """As LSTM takes them: these are stored transposed."""
    shape = len(levels), 1, -1
    return dequantise(levels, scale.reshape(shape), zero_point.reshape(shape)).mT

"""Softmax and its relatives. Before opset 13 they span all the axes from `axis` on."""

from __future__ import annotations

import numpy as np

from tracediff.core.blocks import as_matrix, map_along
from tracediff.core.dtypes import Array
from tracediff.reference.registry import Call, operator


@operator("Softmax", since=13)
def softmax(x: Array, *, axis: int = -1) -> Array:
    return map_along(_softmax_rows, x, axis)


@operator("LogSoftmax", since=13)
def log_softmax(x: Array, *, axis: int = -1) -> Array:
    return map_along(_log_softmax_rows, x, axis)


@operator("Hardmax", since=13)
def hardmax(x: Array, *, axis: int = -1) -> Array:
    return map_along(_hardmax_rows, x, axis)


@operator("Softmax", "LogSoftmax", "Hardmax", until=12)
def over_trailing_axes(x: Array, *, axis: int, call: Call) -> Array:
    kernel = {"Softmax": softmax, "LogSoftmax": log_softmax, "Hardmax": hardmax}[call.op]
    # The default axis is 1, and exporters leave it on vectors too.
    return kernel(x[..., None] if axis == x.ndim else as_matrix(x, axis)).reshape(x.shape)


def _softmax_rows(rows: Array, out: Array) -> None:
    np.subtract(rows, rows.max(axis=1, keepdims=True), out=out)
    np.exp(out, out=out)
    out /= out.sum(axis=1, keepdims=True)


def _log_softmax_rows(rows: Array, out: Array) -> None:
    peaks = np.arange(len(rows)), rows.argmax(axis=1)
    np.subtract(rows, rows[peaks][:, None], out=out)
    # Without the peak's own 1, the sum keeps the digits of a probability near 1.
    terms = np.exp(out)
    terms[peaks] -= 1
    out -= np.log1p(terms.sum(axis=1, keepdims=True))


def _hardmax_rows(rows: Array, out: Array) -> None:
    out[:] = 0
    out[np.arange(len(rows)), rows.argmax(axis=1)] = 1

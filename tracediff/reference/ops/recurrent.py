"""RNN, GRU and LSTM: one loop over directions and steps, and a cell for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracediff.core.dtypes import Array
from tracediff.reference.ops.activations import ACTIVATIONS_BY_NAME
from tracediff.reference.ops.matmul import matmul
from tracediff.reference.registry import operator

Activation = Callable[[Array], Array]
State = tuple[Array, ...]

# Unlike the operator of that name, this one lets the threshold itself through.
_ACTIVATIONS = ACTIVATIONS_BY_NAME | {"thresholdedrelu": lambda x, alpha: np.where(x < alpha, 0, x)}
# The defaults of the alpha and the beta, for each activation that takes any.
_DEFAULTS = {
    "affine": (1, 0),
    "elu": (1,),
    "hardsigmoid": (0.2, 0.5),
    "leakyrelu": (0.01,),
    "scaledtanh": (1, 1),
    "thresholdedrelu": (1,),
}


class _Direction(NamedTuple):
    """What a cell needs of one direction."""

    number: int
    # Transposed: the hidden state multiplies it from the left.
    recurrence: Array
    recurrence_bias: Array
    activations: Sequence[Activation]
    clip: Activation


@operator("RNN", since=7)
def rnn(*inputs: Any, **attributes: Any) -> State:
    def cell(projected: Array, state: State, own: _Direction) -> State:
        total = projected + state[0] @ own.recurrence + own.recurrence_bias
        return (own.activations[0](own.clip(total)),)

    return _unroll(cell, ["Tanh"], 1, *inputs, **attributes)


@operator("GRU", since=7)
def gru(*inputs: Any, linear_before_reset: int = 0, **attributes: Any) -> State:
    def cell(projected: Array, state: State, own: _Direction) -> State:
        (hidden,), (f, g) = state, own.activations
        size = hidden.shape[1]

        def recur(values: Array, gates: slice) -> Array:
            return values @ own.recurrence[:, gates] + own.recurrence_bias[gates]

        first, last = slice(2 * size), slice(2 * size, None)
        gates = f(own.clip(projected[:, first] + recur(hidden, first)))
        update, reset = gates[:, :size], gates[:, size:]
        past = reset * recur(hidden, last) if linear_before_reset else recur(reset * hidden, last)
        return ((1 - update) * g(own.clip(projected[:, last] + past)) + update * hidden,)

    return _unroll(cell, ["Sigmoid", "Tanh"], 1, *inputs, **attributes)


@operator("LSTM", since=7)
def lstm(*inputs: Any, input_forget: int = 0, clip_cell: bool = False, **attributes: Any) -> State:
    """`clip_cell` is not an ONNX attribute: it reads `clip` as bounding the input of h() too."""
    peepholes = inputs[7] if len(inputs) > 7 else None

    def cell(projected: Array, state: State, own: _Direction) -> State:
        (hidden, memory), (f, g, h) = state, own.activations
        totals = projected + hidden @ own.recurrence + own.recurrence_bias
        totals = totals.reshape(len(hidden), 4, hidden.shape[1])

        def gate(number: int, seen: Array) -> Array:
            total = totals[:, number]
            if peepholes is not None:
                total = total + peepholes[own.number].reshape(3, -1)[number] * seen
            return f(own.clip(total))

        admit = gate(0, memory)
        keep = 1 - admit if input_forget else gate(2, memory)
        memory = keep * memory + admit * g(own.clip(totals[:, 3]))
        return gate(1, memory) * h(own.clip(memory) if clip_cell else memory), memory

    return _unroll(cell, ["Sigmoid", "Tanh", "Tanh"], 2, *inputs[:7], **attributes)


def _unroll(
    cell: Callable[[Array, State, _Direction], State],
    default_activations: list[str],
    state_count: int,
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    *initial: Array | None,
    direction: str = "forward",
    layout: int = 0,
    hidden_size: int | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
) -> State:
    """Every hidden state, then the last of each state. Steps past a sequence's end give 0."""
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    x = x.swapaxes(0, 1) if layout else x
    (steps, batch), size = x.shape[:2], r.shape[2]
    lengths = np.full(batch, steps) if lengths is None else lengths
    if lengths.shape != (batch,) or (lengths < 0).any() or (lengths > steps).any():
        raise ValueError(f"sequence_lens must be {batch} lengths from 0 to {steps}")
    bias = np.zeros((len(w), 2 * w.shape[1]), x.dtype) if bias is None else bias
    states = np.zeros((state_count, len(backwards), batch, size), x.dtype)
    for states_of_kind, given in zip(states, initial, strict=False):
        if given is not None:
            states_of_kind[:] = given.swapaxes(0, 1) if layout else given
    names = activations or default_activations * len(backwards)
    functions = _activations(names, activation_alpha, activation_beta)
    count, shortest = len(default_activations), lengths.min(initial=steps)

    def bound(values: Array) -> Array:
        return values if clip is None else values.clip(-clip, clip)

    y = np.zeros((steps, len(backwards), batch, size), x.dtype)
    for number, backward in enumerate(backwards):
        input_bias, recurrence_bias = np.split(bias[number], 2)
        projected = matmul(x, w[number].T) + input_bias
        chosen = functions[number * count : (number + 1) * count]
        own = _Direction(number, r[number].T, recurrence_bias, chosen, bound)
        state = tuple(states[:, number])
        for step in reversed(range(steps)) if backward else range(steps):
            following = cell(projected[step], state, own)
            if step < shortest:
                y[step, number], state = following[0], following
            else:
                live = (step < lengths)[:, None]
                y[step, number] = np.where(live, following[0], 0)
                state = tuple(np.where(live, following, state))
        states[:, number] = state
    states[:, :, lengths == 0] = 0
    if layout:
        y, states = y.transpose(2, 0, 1, 3), states.swapaxes(1, 2)
    return np.ascontiguousarray(y), *np.ascontiguousarray(states)


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Each function takes the next alpha and beta only if it has a use for them."""
    supplies = iter(alphas), iter(betas)

    def bind(name: str) -> Activation:
        if name.lower() not in _ACTIVATIONS:
            raise ValueError(f"unknown activation {name!r}")
        function, defaults = _ACTIVATIONS[name.lower()], _DEFAULTS.get(name.lower(), ())
        values = [float(next(s, default)) for s, default in zip(supplies, defaults, strict=False)]
        return lambda x: function(x, *values)

    return [bind(name) for name in names]

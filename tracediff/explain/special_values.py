"""Hypotheses: ties, NaN, and negative or repeated indices are dealt with in another way."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from tracediff.core.dtypes import Array, Value, computable, is_float
from tracediff.explain.hypothesis import Hypothesis
from tracediff.explain.suspect import Suspect
from tracediff.explain.target import Target

# Operators that choose an element, with the output that says where it lies.
_CHOOSING = {"ArgMax": 0, "ArgMin": 0, "Hardmax": 0, "TopK": 1, "MaxPool": 1}
_INDEX_INPUTS = ("indices", "starts", "ends", "position", "k")
_MISREADINGS: dict[str, Callable[[Array], Array]] = {
    "taken as 0, not counted from the end": np.zeros_like,
    "taken without their sign, not counted from the end": np.abs,
    "off by one: -1 is taken as -2": lambda index: index - 1,
    "off by one: -2 is taken as -1": lambda index: index + 1,
    "all taken as -1": lambda index: np.full_like(index, -1),
}


def other_end_of_ties(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    x, output = suspect.operands.get(0), _CHOOSING.get(suspect.node.op)
    if x is None or output is None or output >= len(suspect.outputs):
        return
    if "select_last_index" not in suspect.attributes:  # That attribute says it better.
        text = "a tie goes to the last of the equal elements, not the first"
        yield Hypothesis(text, partial(_with_ties_broken, suspect, x, output))


def _with_ties_broken(suspect: Suspect, x: Array, output: int) -> Value:
    """Run the node on its input's ranks, each nudged so that the later of two equals wins."""
    wants_least = suspect.node.op == "ArgMin" or not suspect.attributes.get("largest", 1)
    ranks = np.unique(computable(x), return_inverse=True)[1].reshape(x.shape)
    lead = np.arange(x.size).reshape(x.shape) / x.size
    outputs = suspect.run({0: ranks - lead if wants_least else ranks + lead})
    if outputs is None or suspect.outputs[output] is None:
        return None
    chosen = outputs[output].astype(suspect.outputs[output].dtype)
    return suspect.continued_from([*suspect.outputs[:output], chosen])


def skipped_nan(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    floats = {at: value for at, value in suspect.operands.items() if is_float(value.dtype)}
    with_nan = {at: value for at, value in floats.items() if np.isnan(value).any()}
    op = suspect.node.op
    if not with_nan:
        return
    if op in ("ReduceMean", "GlobalAveragePool"):
        x = computable(with_nan[0])
        means = np.nansum(x, suspect.axes) / np.sum(x == x, suspect.axes)
        yield Hypothesis(
            "NaN is skipped, also in the count", suspect.with_output(means.view), "NaN"
        )
    neutral = -np.inf if "max" in op.lower() else np.inf if "Min" in op else float("Prod" in op)
    for value in dict.fromkeys((neutral, 0.0, np.inf, -np.inf)):
        is_skipped = value == neutral and (suspect.axes or "Max" in op or "Min" in op)
        text = (
            "NaN is skipped" if is_skipped else f"NaN is taken as {value:g}".replace("inf", "Inf")
        )
        changed = {at: np.where(np.isnan(x), x.dtype.type(value), x) for at, x in with_nan.items()}
        yield Hypothesis(text, suspect.variant(changed), "NaN")


def misread_negative_indices(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    for position, indices in enumerate(suspect.inputs):
        name = suspect.formal_name(position)
        if name not in _INDEX_INPUTS or indices is None or indices.dtype.kind != "i":
            continue
        subject = "negative indices" if name == "indices" else f"negative values of input {name}"
        for how, misread in _MISREADINGS.items() if (indices < 0).any() else ():
            changed = np.where(indices < 0, misread(indices), indices)
            yield Hypothesis(
                f"{subject} are {how}", suspect.variant({position: changed}), "negative"
            )


def repeated_indices(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    if (
        suspect.node.op in ("ScatterElements", "ScatterND", "Scatter")
        and len(suspect.operands) == 3
    ):
        indices, updates = suspect.operands[1], suspect.operands[2]
        is_nd = suspect.node.op == "ScatterND"
        axes = tuple(range(indices.ndim - 1)) if is_nd else suspect.attributes["axis"]
        backwards = {1: np.flip(indices, axes), 2: np.flip(updates, axes)}
        text = "of the updates to one place, the first is kept, not the last"
        yield Hypothesis(text, suspect.variant(backwards))
        if suspect.attributes.get("reduction") == "add":
            text = "of the updates to one place, only the last is added"
            yield Hypothesis(text, partial(_last_update_added, suspect))


def _last_update_added(suspect: Suspect) -> Value:
    data = suspect.operands[0]
    placed = suspect.run({0: np.zeros_like(data)}, {"reduction": None})
    return placed and suspect.with_output(partial(np.add, data, placed[0]))()

"""Zones that are named by the inputs behind their elements, such as "negative inputs".

Only tensors that the backend is known to have held count as inputs: a tensor that was not dumped
may be the very one that is wrong.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from tracediff.core.dtypes import Array, computable
from tracediff.core.errors import OperatorError
from tracediff.explain.operators import ELEMENTWISE
from tracediff.explain.suspect import known_inputs
from tracediff.explain.zones import BITS_IF_FITTED, BITS_IF_FIXED, BITS_IF_NATURAL, Zone
from tracediff.verdict.case import Case
from tracediff.verdict.residual import distance

# A fitted range of inputs may hold at most this share of the elements. An error that grows with the
# input always spares the smallest inputs, so a wider range proves nothing.
_WIDEST_RANGE = 0.5
_LARGEST_RERUN = 1 << 20


def by_input(case: Case, wrong: Array, expected: Array) -> Iterator[Zone]:
    # Leaves out the elements that most faults would leave right, such as Relu's zeros.
    live = (expected != 0) | wrong if expected.dtype.kind in "fiu" else np.ones_like(wrong)
    among = int(np.count_nonzero(live))
    for text, mask, needed_bits in _by_same_place(case, wrong):
        size = int(np.count_nonzero(mask & live))
        if mask[wrong].all() and (needed_bits != BITS_IF_FITTED or size <= among * _WIDEST_RANGE):
            yield Zone(text, size, among, needed_bits, mask.view)
    for text, mask in _by_dependence(case, expected):
        if mask[wrong].all() and not mask.all():
            yield Zone(text, int(np.count_nonzero(mask)), wrong.size, BITS_IF_NATURAL, mask.view)


def _by_same_place(case: Case, wrong: Array) -> Iterator[tuple[str, Array, int]]:
    """Zones by the input at each element's own place: their words, masks and needed bits."""
    node, operands = case.run.node, {}
    for name, value in list(known_inputs(case).items())[:3]:
        is_broadcast = node.op in ELEMENTWISE and name in node.inputs and value.size > 1
        if computable(value).dtype.kind in "fiu" and (value.shape == wrong.shape or is_broadcast):
            operands[name] = np.broadcast_to(computable(value), wrong.shape)
    for name, x in operands.items():
        which = f" (in {name})"
        if name in node.inputs:
            position = node.inputs.index(name)
            which = f" (in input {position})" if position or len(operands) > 1 else ""
        for text, mask, needed_bits in _value_zones(x, x[wrong], node.op):
            yield f"only {text} are wrong{which}", np.asarray(mask), needed_bits
    if node.op in ELEMENTWISE and len(node.inputs) == 2 and operands.keys() == set(node.inputs):
        a, b = (operands[name] for name in node.inputs)
        for text, mask in ("equal inputs", a == b), ("inputs of unlike sign", (a < 0) != (b < 0)):
            yield f"only {text} are wrong", np.asarray(mask), BITS_IF_FIXED


def _value_zones(x: Array, failed: Array, op: str) -> Iterator[tuple[str, Array, int]]:
    low, high = float(failed.min()), float(failed.max())
    sizes, failed_sizes = np.abs(x, dtype=np.float64), np.abs(failed, dtype=np.float64)
    least = failed_sizes.min()
    if np.all(failed_sizes % 1 == 0.5):
        yield "inputs at x.5", sizes % 1 == 0.5, BITS_IF_NATURAL if op == "Round" else BITS_IF_FIXED
    if np.isnan(failed).all():
        yield "NaN inputs", np.isnan(x), BITS_IF_NATURAL
    elif np.isinf(failed).all():
        yield "infinite inputs", np.isinf(x), BITS_IF_NATURAL
    elif not np.isfinite(failed).any():
        yield "NaN and infinite inputs", ~np.isfinite(x), BITS_IF_NATURAL
    if low == high == 0:
        yield "inputs of zero", x == 0, BITS_IF_NATURAL
    if high < 0:
        yield "negative inputs", x < 0, BITS_IF_NATURAL if op in ("Pow", "Mod") else BITS_IF_FIXED
    if low > 0:
        yield "positive inputs", x > 0, BITS_IF_FIXED
    if not np.isfinite(least):
        return
    if low > 0 and (bound := _bound_below(sizes * (x > 0), low)):
        yield f"inputs above {bound:g}", x > bound, BITS_IF_FITTED
    elif high < 0 and (bound := _bound_below(sizes * (x < 0), -high)):
        yield f"inputs below {-bound:g}", x < -bound, BITS_IF_FITTED
    elif low < 0 < high and least and (bound := _bound_below(sizes, least)):
        yield f"inputs above {bound:g} or below {-bound:g}", sizes > bound, BITS_IF_FITTED
    if 0 < (most := failed_sizes.max()) < math.inf:
        unit = 10.0 ** math.floor(math.log10(most))
        bound = float(f"{(most // unit + 1) * unit:g}")
        yield f"inputs between {-bound:g} and {bound:g}", sizes < bound, BITS_IF_FITTED


def _bound_below(x: Array, least_wrong: float) -> float | None:
    """A short number between the least wrong input and the positive inputs below it."""
    below = float(x.max(where=x < least_wrong, initial=0))
    if not below:
        return None
    for digits in range(3):
        unit = 10.0 ** (math.floor(math.log10(least_wrong)) - digits)
        bound = float(f"{(math.ceil(least_wrong / unit) - 1) * unit:g}")
        if below <= bound:
            break
    return bound if bound < least_wrong else None


def _by_dependence(case: Case, expected: Array) -> Iterator[tuple[str, Array]]:
    """Zones of the results that depend on special inputs, such as a NaN or a negative index.

    They are the results that change when those inputs are replaced by ordinary ones.
    """
    run, known = case.run, known_inputs(case)
    if run.node.op in ELEMENTWISE or run.node.captures:
        return
    if sum(value.size for value in known.values()) > _LARGEST_RERUN:
        return
    for position, name in enumerate(run.node.inputs[:3]):
        for text, other in _made_ordinary(run.node.op, position, known.get(name)):
            inputs = [*run.inputs[:position], other, *run.inputs[position + 1 :]]
            try:
                result = case.replay.reference.run_node(run.node, inputs)[case.output]
            except OperatorError:
                continue
            if isinstance(result, np.ndarray) and result.shape == expected.shape:
                changed = np.asarray(distance(computable(result), expected) > 0)
                yield f"only results that depend on {text} are wrong", changed


def _made_ordinary(op: str, position: int, x: Array | None) -> Iterator[tuple[str, Array]]:
    if x is None or not x.size:
        return
    is_index = position == 1 if op.startswith(("Gather", "Scatter")) else op == "OneHot"
    if is_index and x.dtype.kind == "i" and (x < 0).any() and (op != "OneHot" or not position):
        yield "a negative index", np.asarray(x + (x < 0), x.dtype)
    if computable(x).dtype.kind != "f" or x.size == 1:
        return
    values = computable(x)
    special = {"a NaN": np.isnan(values), "an infinity": np.isinf(values)}
    if x.shape[-1] > 2 and not position:
        special["a row of equal values"] = (values == values[..., :1]).all(-1, keepdims=True)
    for text, mask in special.items():
        if mask.any():
            largest = np.abs(values[np.isfinite(values)]).max(initial=1)
            ordinary = largest * np.random.default_rng(0).uniform(1, 1.5, x.shape)
            yield text, np.where(mask, ordinary, values).astype(x.dtype)

"""Hypotheses: an attribute ignored, at another value or in another order."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import islice, permutations
from typing import Any

import numpy as np

from tracediff.explain.choices import string_choices
from tracediff.explain.hypothesis import Hypothesis, shown
from tracediff.explain.suspect import Suspect
from tracediff.explain.target import Target
from tracediff.reference.schemas import attribute_values, default_attributes

_LONGEST_LIST = 16
_MOST_ORDERS = 24
# Attributes that later opsets turned into inputs.
_LIST_INPUTS = ("pads", "axes", "split")
_MOST_GROWTH = 16


def other_settings(step: Suspect, target: Target) -> Iterator[Hypothesis]:
    node = step.node
    defaults = attribute_values(default_attributes(node.domain, node.op, step.opset))
    # Explicit pads say more than the auto_pad that equals them.
    for name, value in sorted(step.attributes.items(), key=lambda item: item[0] == "auto_pad"):
        # Other strides give another shape, often a far larger one.
        if name == "strides" and target.residual is not None:
            continue
        default = defaults.get(name)
        if name in node.attributes and _can_be_ignored(step, name, value, default):
            effect = "" if default is None else f": behaves as {name}={shown(default)}"
            text = f"attribute {name} ignored{effect}"
            yield Hypothesis(text, step.variant(attributes={name: None}), _group(name))
        for other, text in _alternatives(step, name, value, default):
            yield Hypothesis(text, step.variant(attributes={name: other}), _group(name))
    for position, operand in step.operands.items():
        name = step.formal_name(position)
        if operand.dtype.kind == "i" and (name in _LIST_INPUTS or name == "axis"):
            for other, text in _alternatives(step, name, operand.tolist(), None):
                variant = step.variant({position: np.array(other, operand.dtype)})
                yield Hypothesis(text, variant, _group(name))
    alpha, beta = (step.attributes.get(name, 1) for name in ("alpha", "beta"))
    if node.op in ("Gemm", "FusedGemm") and alpha != 1:
        text = f"alpha also scales the bias: behaves as beta={shown(alpha * beta)}"
        yield Hypothesis(text, step.variant(attributes={"beta": float(alpha * beta)}))


def _group(name: str) -> str:
    return "pads" if name in ("pads", "auto_pad") else ""


def _can_be_ignored(step: Suspect, name: str, value: Any, default: Any) -> bool:
    if not isinstance(value, int | np.floating | str | list) or name == "kernel_shape":
        return False
    formal = step.schema.attributes.get(name) if step.schema else None
    if (formal and formal.required) or value == default:
        return False
    if name == "dilations" and set(value) == {1}:  # type: ignore[arg-type]
        return False
    return not (name == "axis" and default is not None and _grows(step, default))


def _alternatives(step: Suspect, name: str, value: Any, default: Any) -> Iterator[tuple[Any, str]]:
    """Values other than the right one and the default, each with its explanation."""
    node, rank = step.node, _rank(step)
    others: list[Any] = []
    if isinstance(value, str):
        others = string_choices(node.domain, node.op, step.opset, name)
    elif isinstance(value, int) and name.endswith("axis"):
        known = {axis % rank for axis in (value, default) if axis is not None and rank}
        others = [axis for axis in range(rank) if axis not in known and not _grows(step, axis)]
    elif isinstance(value, int):
        others = [1 - value] if value in (0, 1) else [value - 1, value + 1]
    elif _is_short_list(value):
        if name == "axes":
            own = sorted(axis % rank for axis in value) if rank else []
            shifted = ([axis + shift for axis in own] for shift in range(-rank, rank))
            others = [axes for axes in shifted if axes != own and set(axes) <= set(range(rank))]
        for order in _without_repeats(_orders(name, value), value):
            yield order, f"{name} in another order: behaves as {name}={shown(order)}"
        if name == "pads":
            others = _shifted_pads(value)
    for other in _without_repeats(others, value, default):
        yield other, f"behaves as {name}={shown(other)}"


def _orders(name: str, value: list[int]) -> list[list[int]]:
    if name == "axes":
        return []
    if name == "perm":
        inverse = np.argsort(value).tolist()
        return [inverse, *map(list, islice(permutations(sorted(value)), _MOST_ORDERS))]
    if name != "pads":
        return [value[::-1]]
    begins, ends = value[: len(value) // 2], value[len(value) // 2 :]
    return [
        value[0::2] + value[1::2],  # Read as pairs of begin and end.
        [pad for pair in zip(begins, ends, strict=False) for pad in pair],
        ends + begins,
        begins[::-1] + ends[::-1],
        value[-2::-2] + value[::-2],  # As pairs, from the last axis on, like PyTorch's.
    ]


def _shifted_pads(pads: list[int]) -> list[list[int]]:
    begins, ends = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    totals = [begin + end for begin, end in zip(begins, ends, strict=False)]
    moved = [[0] * len(totals), totals]
    for shift in (-1, 1):
        for axes in (range(len(totals)), *([axis] for axis in range(len(totals)))):
            starts = [
                b + shift * (axis in axes and totals[axis] > 0) for axis, b in enumerate(begins)
            ]
            if all(0 <= start <= total for start, total in zip(starts, totals, strict=False)):
                moved.append(starts)
    kept_size = [s + [t - start for start, t in zip(s, totals, strict=False)] for s in moved]
    return [*kept_size, begins + begins, ends + ends]


def _without_repeats(values: list[Any], *known: Any) -> list[Any]:
    return [value for at, value in enumerate(values) if value not in (*known, *values[:at])]


def _is_short_list(value: Any) -> bool:
    is_short = isinstance(value, list) and 0 < len(value) <= _LONGEST_LIST
    return is_short and all(isinstance(item, int) for item in value)


def _rank(step: Suspect) -> int:
    tensors = (*step.inputs[:1], *step.outputs[:1])
    ranks = [value.ndim for value in tensors if isinstance(value, np.ndarray)]
    return (ranks[0] if step.node.op == "Gather" else max(ranks)) if ranks else 0


def _grows(step: Suspect, axis: int) -> bool:
    """Gather along a short axis can give far more than it did along a long one."""
    if step.node.op != "Gather":
        return False
    data, indices = step.inputs
    size = math.prod(np.delete(data.shape, axis).tolist()) * indices.size
    return bool(size > _MOST_GROWTH * step.outputs[0].size)

"""Hypotheses: an attribute ignored, at another value or in another order."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from itertools import combinations, islice, permutations, product
from typing import Any

import numpy as np

from tracediff.core.graph import named_type
from tracediff.explain.attribute_choices import string_choices
from tracediff.explain.hypothesis import Hypothesis
from tracediff.explain.suspect import MOST_GROWTH, Suspect
from tracediff.explain.target import Target
from tracediff.explain.wording import shown
from tracediff.reference.schemas import attribute_values, default_attributes

_LONGEST_LIST = 16
_MOST_ORDERS = 24
_HIGHEST_RANK = 5
# Attributes for which a negative value makes sense.
_SIGNED = ("k", "start", "end", "ignore_index")
# The extra evidence for two attributes that are both guessed.
_PAIR_BITS = 6
# Attributes that later opsets turned into inputs.
_LIST_INPUTS = ("pads", "axes", "split")


def other_settings(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    node = suspect.node
    defaults = attribute_values(default_attributes(node.domain, node.op, suspect.opset))
    # Explicit pads say more than the auto_pad that equals them.
    for name, value in sorted(suspect.attributes.items(), key=lambda item: item[0] == "auto_pad"):
        # Other strides give another shape, often a far larger one.
        if name == "strides" and target.errors is not None and suspect.is_heavy:
            continue
        default = defaults.get(name)
        if name in node.attributes and _can_be_ignored(suspect, name, value, default):
            effect = (
                "" if default is None else f": behaves as {name}={shown(named_type(name, default))}"
            )
            text = f"attribute {name} ignored{effect}"
            yield Hypothesis(text, suspect.variant(attributes={name: None}), _group(name))
        for other, text in _alternatives(suspect, name, value, default):
            yield Hypothesis(text, suspect.variant(attributes={name: other}), _group(name))
    for name, value in _implied_lists(suspect).items():
        for other, text in _alternatives(suspect, name, value, None):
            yield Hypothesis(text, suspect.variant(attributes={name: other}))
    for position, operand in suspect.operands.items():
        name = suspect.formal_name(position)
        if operand.dtype.kind == "i" and (name in _LIST_INPUTS or name == "axis"):
            for other, text in _alternatives(suspect, name, operand.tolist(), None):
                variant = suspect.variant({position: np.array(other, operand.dtype)})
                yield Hypothesis(text, variant, _group(name))
    if (kernel := suspect.attributes.get("kernel_shape")) and "strides" not in node.attributes:
        text = f"the strides default to the kernel's shape: behaves as strides={shown(kernel)}"
        yield Hypothesis(text, suspect.variant(attributes={"strides": kernel}))
    alpha, beta = (suspect.attributes.get(name, 1) for name in ("alpha", "beta"))
    if node.op in ("Gemm", "FusedGemm") and alpha != 1:
        text = f"alpha also scales the bias: behaves as beta={shown(alpha * beta)}"
        yield Hypothesis(text, suspect.variant(attributes={"beta": float(alpha * beta)}))


def _implied_lists(suspect: Suspect) -> dict[str, list[int]]:
    """Defaults that depend on the rank, which schemas give only in their prose."""
    every = list(range(_rank(suspect)))
    formals = suspect.schema.attributes if suspect.schema else {}
    implied = {"perm": every[::-1], "axes": every}
    return {
        name: implied[name]
        for name in implied
        if name in formals and name not in suspect.attributes
    }


def pairs_of_settings(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    """One mistake can touch several attributes: a parser may read none, or mix up the axes."""
    node = suspect.node
    defaults = attribute_values(default_attributes(node.domain, node.op, suspect.opset))
    own = {name: suspect.attributes[name] for name in node.attributes if name in suspect.attributes}
    ignorable = [
        n for n, value in own.items() if _can_be_ignored(suspect, n, value, defaults.get(n))
    ]
    for names in dict.fromkeys([*combinations(ignorable, 2), tuple(ignorable)]):
        if len(names) > 1:
            text = f"attributes {', '.join(names[:-1])} and {names[-1]} ignored"
            yield Hypothesis(text, suspect.variant(attributes=dict.fromkeys(names)), "pair")
    for (first, a), (second, b) in combinations(suspect.attributes.items(), 2):
        is_alike = isinstance(a, np.floating | list) and np.shape(a) == np.shape(b)
        if is_alike and type(a) is type(b) and a != b and "kernel_shape" not in (first, second):
            text = f"attributes {first} and {second} are exchanged"
            yield Hypothesis(text, suspect.variant(attributes={first: b, second: a}), "pair")
    by_axis: dict[str, Any] = {
        name: own[name][::-1] for name in ("strides", "dilations", "kernel_shape") if name in own
    }
    if node.op.startswith("Conv"):
        by_axis.pop("kernel_shape", None)
    if by_axis:
        if pads := own.get("pads"):
            by_axis["pads"] = pads[: len(pads) // 2][::-1] + pads[len(pads) // 2 :][::-1]
        text = f"the spatial axes are exchanged in {', '.join(by_axis)}"
        yield Hypothesis(text, suspect.variant(attributes=by_axis), "pair")
    words = {name: value for name, value in suspect.attributes.items() if _is_choice(name, value)}
    for first, second in combinations(words if not suspect.is_heavy else (), 2):
        choices: list[list[Any]] = [
            string_choices(node.domain, node.op, suspect.opset, name)
            if isinstance(words[name], str)
            else [0, 1]
            for name in (first, second)
        ]
        for a, b in product(*choices):
            if a != words[first] and b != words[second]:
                text = f"behaves as {first}={a} with {second}={b}"
                yield Hypothesis(
                    text,
                    suspect.variant(attributes={first: a, second: b}),
                    "pair",
                    choice_bits=_PAIR_BITS,
                )


def other_sizes(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    """Lengths, bounds and scales that the backend worked out for itself."""
    op, x, y = suspect.node.op, suspect.operands.get(0), suspect.outputs[0]
    if x is None:
        return
    if op == "Split" and suspect.is_last:
        yield from _other_split(suspect, target)
    if op == "Slice":
        for position in suspect.operands.keys() & {1, 2}:
            text = f"input {suspect.formal_name(position)} wraps around at 32 bits, as int32 does"
            yield Hypothesis(
                text,
                suspect.with_input(position, partial(suspect.operands[position].astype, np.int32)),
            )
            for change, how in (1, "late"), (-1, "early"):
                text = f"the slice {suspect.formal_name(position)} one element too {how}"
                yield Hypothesis(
                    text, suspect.variant({position: suspect.operands[position] + change})
                )
    if op == "Resize" and suspect.opset >= 11 and "axes" not in suspect.attributes:
        scales, sizes = suspect.operands.get(2), np.array(y.shape)
        if scales is not None:
            ratios = shown(list(sizes / x.shape))
            text = f"the scales are recomputed from the sizes: behaves as scales={ratios}"
            yield Hypothesis(text, suspect.variant({2: None, 3: sizes}), "sizes")
            for how, rounded in ("up", np.ceil), ("to nearest", lambda v: np.floor(v + 0.5)):
                text = f"the output's sizes are rounded {how}, not down"
                other = rounded(x.shape * scales).astype(np.int64)
                yield Hypothesis(text, suspect.variant({2: None, 3: other}), "sizes")
        whole = np.maximum(sizes // x.shape, 1).astype(np.float32)
        text = f"the scales are cut to whole numbers: behaves as scales={shown(list(whole))}"
        yield Hypothesis(text, suspect.variant({2: whole, 3: None}), "sizes")


def _other_split(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    x, axis, count = suspect.operands[0], suspect.attributes["axis"], len(suspect.outputs)
    right = [part.shape[axis] for part in suspect.outputs if part is not None]
    size, rest = divmod(x.shape[axis], count)
    ways = {
        "the remainder goes to the last part": [size] * (count - 1) + [size + rest],
        "the remainder goes to the first part": [size + rest] + [size] * (count - 1),
        "the remainder is spread over the first parts": [size + (k < rest) for k in range(count)],
        "the remainder is dropped": [size] * count,
        "the sizes are reversed": right[::-1],
    }
    for how, sizes in ways.items() if len(right) == count else ():
        text = f"{how if rest or 'rem' not in how else 'the parts are equal'}: "
        text += f"behaves as split={shown(sizes)}, not {shown(right)}"
        parts = np.split(x, np.cumsum(sizes), axis)[:count]
        yield Hypothesis(text, partial(suspect.continued_from, parts), "sizes")


def _is_choice(name: str, value: Any) -> bool:
    """Whether an attribute is a word or a flag, so that it has few values."""
    is_flag = isinstance(value, int) and value in (0, 1) and named_type(name, value) == value
    return isinstance(value, str) or (is_flag and name not in ("axis", "group"))


def _group(name: str) -> str:
    return "pads" if name in ("pads", "auto_pad") else ""


def _can_be_ignored(suspect: Suspect, name: str, value: Any, default: Any) -> bool:
    if not isinstance(value, int | np.floating | str | list) or name == "kernel_shape":
        return False
    formal = suspect.schema.attributes.get(name) if suspect.schema else None
    if (formal and formal.required) or value == default:
        return False
    if name == "dilations" and set(value) == {1}:  # type: ignore[arg-type]
        return False
    return not (name == "axis" and default is not None and _grows(suspect, default))


def _alternatives(
    suspect: Suspect, name: str, value: Any, default: Any
) -> Iterator[tuple[Any, str]]:
    """Values other than the right one and the default, each with its explanation."""
    node, rank = suspect.node, _rank(suspect)
    others: list[Any] = []
    if isinstance(value, str):
        others = string_choices(node.domain, node.op, suspect.opset, name)
    elif isinstance(value, int) and name.endswith("axis"):
        known = {axis % rank for axis in (value, default) if axis is not None and rank}
        others = [axis for axis in range(rank) if axis not in known and not _grows(suspect, axis)]
    elif isinstance(value, int) and named_type(name, value) == value:
        others = [1 - value] if value in (0, 1) else [value - 1, value + 1, -value]
        if name == "size":  # Other frameworks give a window by its radius.
            others += [value // 2, 2 * value + 1, value - 2, value + 2]
        # The reference runs a negative size or count, but no backend has one.
        others = [other for other in others if other >= 0 or value < 0 or name in _SIGNED]
    elif _is_short_list(value):
        if name == "axes":
            own = sorted(axis % rank for axis in value) if rank else []
            counts = dict.fromkeys((len(own), *range(1, rank + 1))) if rank <= _HIGHEST_RANK else ()
            others = [list(axes) for count in counts for axes in combinations(range(rank), count)]
            others = [axes for axes in others if axes != own]
        elif name in ("strides", "dilations"):
            others = [value[:1] * len(value), value[-1:] * len(value)]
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
    """Pads with the same total on each axis but split otherwise, and symmetric ones."""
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
    return [*kept_size, begins + begins, ends + ends, [max(pad, 0) for pad in pads]]


def _without_repeats(values: list[Any], *known: Any) -> list[Any]:
    return [value for at, value in enumerate(values) if value not in (*known, *values[:at])]


def _is_short_list(value: Any) -> bool:
    is_short = isinstance(value, list) and 0 < len(value) <= _LONGEST_LIST
    return is_short and all(isinstance(item, int) for item in value)


def _rank(suspect: Suspect) -> int:
    tensors = (*suspect.inputs[:1], *suspect.outputs[:1])
    ranks = [value.ndim for value in tensors if isinstance(value, np.ndarray)]
    return (ranks[0] if suspect.node.op == "Gather" else max(ranks)) if ranks else 0


def _grows(suspect: Suspect, axis: int) -> bool:
    """Whether a Gather along this axis would give far more elements than it does along its own."""
    if suspect.node.op != "Gather":
        return False
    data, indices = suspect.inputs
    size = math.prod(np.delete(data.shape, axis).tolist()) * indices.size
    return bool(size > MOST_GROWTH * suspect.outputs[0].size)

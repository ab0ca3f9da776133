"""Hypotheses: integers that wrap, saturate, pass through a float, or are rounded another way."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from tracediff.core.dtypes import Array, Value, computable
from tracediff.explain.hypothesis import Hypothesis
from tracediff.explain.suspect import Suspect
from tracediff.explain.target import Target

_NARROWER = [np.dtype(name) for name in ("int32", "uint32", "int16", "int8", "uint8")]
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "toward zero": np.trunc,
    "down": np.floor,
    "to nearest": np.rint,
    "to nearest with ties away from zero": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "to nearest with ties up": lambda x: np.floor(x + 0.5),
    "up": np.ceil,
}
_MAY_HAVE_FRACTIONS = ("Div", "ReduceMean", "ReduceL2", "Pow", "Mean", "Resize", "Reciprocal")
_MAY_OVERFLOW = ("Add", "Sub", "Mul", "Neg", "Abs", "Sum", "ReduceSum", "ReduceProd", "MatMul")
_MOST_PAIRED_PRODUCTS = 1 << 24


def other_integer_types(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    right = suspect.outputs[0]
    if not isinstance(right, np.ndarray) or not right.size:
        return
    integers = {
        at: value
        for at, value in suspect.operands.items()
        if value.dtype.kind in "iu" and not suspect.is_setting(at)
    }
    if right.dtype.kind in "iu":
        for dtype in _NARROWER:
            if dtype.itemsize < right.itemsize and not _fits(right, dtype):
                text = f"the result wraps around at {8 * dtype.itemsize} bits, as {dtype.name} does"
                yield Hypothesis(text, suspect.with_output(partial(right.astype, dtype)), "width")
                text = f"the result saturates at the limits of {dtype.name}"
                yield Hypothesis(
                    text, suspect.with_output(partial(_saturated, right, dtype)), "width"
                )
    changes: dict[str, Callable[[Array], Array]] = {
        "wrap around at 32 bits, as int32 does": lambda x: x.astype(np.int32),
        "saturate at the limits of int32": lambda x: _saturated(x, np.dtype(np.int32)),
        "pass through float32, which holds 24 bits": lambda x: x.astype(np.float32),
        "pass through fp16, which holds 11 bits": lambda x: x.astype(np.float16),
        "pass through float64, which holds 53 bits": lambda x: x.astype(np.float64),
        "wrap around at 32 bits, and then pass through float32": lambda x: np.asarray(
            x.astype(np.int32), np.float32
        ),
    }
    for how, change in changes.items():
        if right.dtype.kind in "iu" and not np.array_equal(
            change(right).astype(right.dtype), right
        ):
            yield Hypothesis(
                f"the results {how}", suspect.with_output(partial(change, right)), "width"
            )
        changed = {at: change(value).astype(value.dtype) for at, value in integers.items()}
        if any((changed[at] != value).any() for at, value in integers.items()):
            yield Hypothesis(f"the operands {how}", suspect.variant(changed), "width")
        if "pass" in how and integers:
            text = f"the operands and the result {how}"
            yield Hypothesis(text, partial(_computed_in, suspect, integers, change), "width")
    yield from _other_signedness(suspect, integers)
    yield from _wrapped_steps(suspect)
    if suspect.node.op == "MatMulInteger":
        text = "each pair of products saturates at int16, as x86's vpmaddubsw does"
        yield Hypothesis(text, partial(_saturating_pairs, suspect))


def _wrapped_steps(suspect: Suspect) -> Iterator[Hypothesis]:
    """An intermediate result is held in the operand's own type, which is too narrow for it."""
    x = suspect.operands.get(0)
    if x is None or x.dtype.kind not in "iu":
        return
    zero = suspect.operands.get(2)
    if "zero_point" in suspect.formal_name(2) and zero is not None and zero.size == 1:
        text = f"the zero point is subtracted in {x.dtype.name}, which wraps around"
        yield Hypothesis(text, suspect.variant({0: x - zero.reshape(()), 2: np.zeros_like(zero)}))
    if suspect.node.op == "ReduceMean" and suspect.axes:
        sums = x.sum(suspect.axes, x.dtype)
        text = f"the sum wraps around in {x.dtype.name} before it is divided"
        yield Hypothesis(text, suspect.with_output(partial(np.divide, sums, x.size // sums.size)))


def _other_signedness(suspect: Suspect, integers: dict[int, Array]) -> Iterator[Hypothesis]:
    for dtype in dict.fromkeys(value.dtype for value in integers.values()):
        other = np.dtype(f"{'i' if dtype.kind == 'u' else 'u'}{dtype.itemsize}")
        alike = {at: value for at, value in integers.items() if value.dtype == dtype}
        if not all(_fits(value, other) for value in alike.values()):
            text = f"its {dtype.name} operands are read as {other.name}"
            yield Hypothesis(text, partial(_computed_in, suspect, alike, partial(_as_type, other)))


def _as_type(dtype: np.dtype[Any], values: Array) -> Array:
    return values.astype(dtype)


def _computed_in(suspect: Suspect, operands: dict[int, Array], change: Any) -> Value:
    outputs = suspect.run({at: change(value) for at, value in operands.items()})
    if outputs is None or not all(isinstance(value, np.ndarray) for value in outputs):
        return None
    pairs = zip(outputs, suspect.outputs, strict=True)
    return suspect.continued_from([value.astype(right.dtype) for value, right in pairs])


def other_roundings(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    """The integer is taken from the exact result in another way."""
    right = suspect.outputs[0]
    if (
        not isinstance(right, np.ndarray)
        or right.dtype.kind not in "iu"
        or 0 not in suspect.operands
    ):
        return
    exact, offset = _exact_result(suspect)
    if exact is None:
        return
    is_quantising = suspect.node.op == "QuantizeLinear"
    own = "to nearest" if is_quantising else "toward zero"
    usual, limits = _ROUNDINGS[own](exact) + offset, np.iinfo(right.dtype)
    if not _fits(usual, right.dtype):
        name = right.dtype.name
        text = f"the result saturates at the limits of {name}, where it should wrap around"
        yield Hypothesis(
            text, suspect.with_output(partial(_saturated, usual, right.dtype)), "width"
        )
        text = f"the result wraps around in {name}, where it should saturate"
        yield Hypothesis(text, suspect.with_output(partial(usual.astype, np.int64)), "width")
    for how, rounding in _ROUNDINGS.items():
        if how != own and (exact % 1).any():
            rounded = partial(_saturated, rounding(exact) + offset, right.dtype)
            text = f"rounds {how}, not {own}{' with ties to even' * is_quantising}"
            yield Hypothesis(text, suspect.with_output(rounded), "rounding")
    if is_quantising:
        text = "the zero point is added before the rounding, which moves ties"
        rounded = partial(_saturated, np.rint(exact + offset), right.dtype)
        yield Hypothesis(text, suspect.with_output(rounded), "rounding")
        text = f"the result is clamped at {limits.min + 1}, not {limits.min}"
        yield Hypothesis(
            text, suspect.with_output(partial(np.maximum, right, limits.min + 1)), "width"
        )


def _exact_result(suspect: Suspect) -> tuple[Array | None, Any]:
    """The result before it is rounded, and the zero point that is added afterwards."""
    op, x = suspect.node.op, computable(suspect.operands[0])
    if x.dtype.kind not in "fiu":
        return None, 0
    if op in ("Cast", "CastLike"):
        return x.astype(np.float64), 0
    if op == "QuantizeLinear" and not suspect.attributes.get("block_size"):
        axis = suspect.attributes.get("axis", 1) % max(x.ndim, 1)
        scale, zero = (
            value.reshape(-1, *[1] * (x.ndim - 1 - axis)) if value.size > 1 else value.reshape(())
            for value in (computable(suspect.operands.get(at, np.zeros(()))) for at in (1, 2))
        )
        return (x / scale).astype(np.float64), zero
    if op.startswith("QLinear") or op == "QGemm":
        # The result takes its zero point's type, so a wider one shows it before the clamp.
        at = max(at for at in suspect.operands if "zero_point" in suspect.formal_name(at))
        outputs = suspect.run({at: suspect.operands[at].astype(np.int32)})
        return outputs[0].astype(np.float64) if outputs else None, 0
    if op not in _MAY_HAVE_FRACTIONS + _MAY_OVERFLOW:
        return None, 0
    data = {at: value for at, value in suspect.operands.items() if not suspect.is_setting(at)}
    outputs = suspect.run({at: value.astype(np.float64) for at, value in data.items()})
    return outputs[0] if outputs else None, 0


def _fits(values: Array, dtype: np.dtype[Any]) -> bool:
    return bool(
        np.iinfo(dtype).min <= values.min().item() and values.max().item() <= np.iinfo(dtype).max
    )


def _saturated(values: Array, dtype: np.dtype[Any]) -> Array:
    limits = np.iinfo(dtype)
    inside = np.where(values <= limits.min, limits.min, values.astype(dtype))
    return np.where(values >= limits.max, limits.max, inside)


def _saturating_pairs(suspect: Suspect) -> Value:
    a, b = (suspect.inputs[at].astype(np.int32) for at in range(2))
    if min(a.ndim, b.ndim) < 2 or suspect.outputs[0].size * a.shape[-1] > _MOST_PAIRED_PRODUCTS:
        return None
    products = a[..., :, None, :] * b.mT[..., None, :, :]
    pairs = np.add.reduceat(products, np.arange(0, a.shape[-1], 2), -1)
    lost = (pairs - _saturated(pairs, np.dtype(np.int16))).sum(-1)
    return suspect.with_output(lambda: suspect.outputs[0] - lost)()

"""The values that break backends, drawn within each operator's domain."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from tracediff.core.dtypes import Array, DType, Shape
from tracediff.probing.case import ProbeCase
from tracediff.probing.roles import Operand, Role, operands, words
from tracediff.probing.validity import TAKE_INFINITIES, TAKE_NAN


class Style(NamedTuple):
    label: str
    draw: Callable[[Generator, Shape, DType], Array]
    # Of the first data operand: numpy's letters for the kinds of type, and the fewest bytes.
    kinds: str = "fiu"
    least_bytes: int = 1
    # Whether the other data operands get it too, or keep their values.
    is_for_all: bool = True
    # The operators that it is for, if not all.
    ops: frozenset[str] = frozenset()
    not_for: frozenset[str] = frozenset()


def _random(rng: Generator, shape: Shape, dtype: DType) -> Array:
    if dtype.kind == "f":
        return rng.standard_normal(shape)
    return rng.integers(-7, 8, shape) if dtype.kind != "b" else rng.integers(0, 2, shape)


def _among(*values: float) -> Callable[[Generator, Shape, DType], Array]:
    return lambda rng, shape, dtype: rng.choice(values, shape)


def _between(low: float, high: float) -> Callable[[Generator, Shape, DType], Array]:
    return lambda rng, shape, dtype: rng.uniform(low, high, shape)


def _constant_rows(rng: Generator, shape: Shape, dtype: DType) -> Array:
    """Constant over the last axis, or over all but the first two, as a channel is."""
    kept = shape[: min(len(shape) - 1, 2)]
    levels = rng.integers(1000, 3000, kept + (1,) * (len(shape) - len(kept)))
    return np.broadcast_to(levels, shape)


def _just_past(limit: int) -> Callable[[Generator, Shape, DType], Array]:
    """Neighbours, which become equal or change their sign on the way through a narrower type."""
    return lambda rng, shape, dtype: limit + rng.integers(1, 8, shape)


def _whole_range(rng: Generator, shape: Shape, dtype: DType) -> Array:
    limits = np.iinfo(dtype)
    return rng.integers(limits.min + (dtype.kind == "i"), limits.max, shape, dtype, endpoint=True)


def _sprinkled(*values: float) -> Callable[[Generator, Shape, DType], Array]:
    def draw(rng: Generator, shape: Shape, dtype: DType) -> Array:
        return np.where(
            rng.random(shape) < 0.3, rng.choice(values, shape), _random(rng, shape, dtype)
        )

    return draw


# Shrink's bounds are floats, so the spec may mean it to compute in floats.
_IN_FLOATS = words("Shrink")
# A running sum over the channels is a sound way to compute it, and loses digits after large values.
_RUNNING = words("LRN")
RANDOM = Style("random values", _random, "fiub")
PAST_FLOAT32 = Style("integers past 2^24", _just_past(2**24), "iu", 4, not_for=_IN_FLOATS)
PAST_INT32 = Style("integers past 2^31", _just_past(2**32), "iu", 8, not_for=_IN_FLOATS)
WHOLE_RANGE = Style("integers of the type's whole range", _whole_range, "iu", not_for=_IN_FLOATS)
EQUAL = Style("equal values", _among(0.1), "f", 4, False)
CONSTANT_ROWS = Style("constant rows", _constant_rows, "f", 4, False)
STYLES = (
    RANDOM,
    Style("ties", _among(-1, 0, 1, 2)),
    Style("halves", _among(*np.arange(-4.5, 5)), "f"),
    Style("whole numbers", _among(*range(-6, 7)), "f"),
    Style("some zeros", _sprinkled(0)),
    Style("all zeros", _among(0), "fiub", is_for_all=False),
    Style("negative values", _between(-6, -1), "fi"),
    CONSTANT_ROWS,
    Style("values up to 10", _between(-10, 10), "f", 4),
    Style("values up to 100", _between(-100, 100), "f", 4, False, not_for=_RUNNING),
    Style("values up to 10,000", _between(-1e4, 1e4), "f", 4, False, not_for=_RUNNING),
    Style("values near 0", _between(-2e-3, 2e-3), "f", 4, False),
    # Where a small result is the point of the function, as a probability's logarithm is.
    Style("values far below 0", _between(-14, -11), "f", 4, ops=words("Exp Softmax Softplus")),
    Style("infinities", _sprinkled(-np.inf, np.inf), "f", 2, False, TAKE_INFINITIES),
    Style("a mask of -Inf", _sprinkled(-np.inf), "f", 2, False, words("Softmax")),
    Style("NaN", _sprinkled(np.nan, np.inf), "f", ops=TAKE_NAN),
    EQUAL,
    PAST_FLOAT32,
    PAST_INT32,
    WHOLE_RANGE,
    # A product of two large operands would overflow.
    PAST_FLOAT32._replace(is_for_all=False),
    PAST_INT32._replace(is_for_all=False),
)


def _not_zero(x: Array) -> Array:
    return np.where(x == 0, 1, x)


def _positive(x: Array) -> Array:
    return _not_zero(np.abs(x))


def _within_one(x: Array) -> Array:
    return x / (1 + np.abs(x)) if np.abs(x).max(initial=0) >= 1 else x


# By operator and input: what brings any values into its domain.
_DOMAINS: dict[str, Callable[[Array], Array]] = {
    **dict.fromkeys(("Div.B", "Mod.B", "Reciprocal.X"), _not_zero),
    **dict.fromkeys(("Log.input", "ReduceLogSum.data"), _positive),
    **dict.fromkeys(("BatchNormalization.input_var", "BatchNormalization.var"), _positive),
    **dict.fromkeys(("Acos.input", "Asin.input", "Atanh.input"), _within_one),
    **dict.fromkeys(("Cosh.input", "Expm1.input", "Sinh.input"), lambda x: np.clip(x, -80, 80)),
    "Acosh.input": lambda x: np.abs(x) + 1,
    "Bernoulli.input": lambda x: np.abs(_within_one(x)),
    "Exp.input": lambda x: np.where(np.isinf(x), x, np.clip(x, -80, 80)),
    "GridSample.grid": lambda x: np.clip(x, -3, 3),
    "Log1p.input": lambda x: np.where(x <= -1, -x, x),
    "Pow.Y": lambda x: np.clip(np.round(x), 0, 4),
    "Sqrt.X": np.abs,
}


def drawn(style: Style, operand: Operand, dtype: DType, rng: Generator) -> Array:
    is_suited = dtype.kind in style.kinds and dtype.itemsize >= style.least_bytes
    values = np.asarray((style if is_suited else RANDOM).draw(rng, operand.value.shape, dtype))
    if dtype.kind != "f" and values.dtype.kind == "f":
        values = np.round(values)
    values = np.abs(values) if dtype.kind == "u" else values
    into_domain = _DOMAINS.get(f"{operand.op}.{operand.formal}", np.asarray)
    return np.array(into_domain(values), dtype, order="C")


def in_style(style: Style, case: ProbeCase, rng: Generator) -> ProbeCase | None:
    """A group's weights are its constants, and stay."""
    data = [o for o in operands(case, Role.DATA) if not (case.nodes[1:] and o.name in case.weights)]
    # Where's condition is not what is to be varied.
    data.sort(key=lambda operand: operand.value.dtype == np.bool_)
    op = case.node.op_type
    if not data or (style.ops and op not in style.ops) or op in style.not_for:
        return None
    dtype = data[0].value.dtype
    if dtype.kind not in style.kinds or dtype.itemsize < style.least_bytes:
        return None
    chosen = data if style.is_for_all else data[:1]
    values = {o.name: drawn(style, o, o.value.dtype, rng) for o in chosen}
    return case.with_values(values).noting(style.label)


def index_limits(case: ProbeCase) -> dict[str, Array]:
    """For each given tensor of indices, the sizes of the axes that it indexes."""
    limits = {}
    for node in case.nodes:
        if not node.op_type.startswith(("Gather", "Scatter")) or node.domain:
            continue
        data, indices = (case.given.get(name) for name in node.input[:2])
        settings = {attribute.name: attribute.i for attribute in node.attribute}
        if data is None or indices is None or not data.size:
            continue
        if node.op_type.endswith("ND"):
            sizes = data.shape[settings.get("batch_dims", 0) :]
            if indices.ndim and indices.shape[-1] <= len(sizes):
                limits[node.input[1]] = np.array(sizes[: indices.shape[-1]], np.int64)
        elif -data.ndim <= (axis := settings.get("axis", 0)) < data.ndim:
            limits[node.input[1]] = np.array(data.shape[axis])
    return limits


def with_indices_in_range(case: ProbeCase) -> ProbeCase:
    fitted = {}
    for name, limit in index_limits(case).items():
        indices = case.given[name]
        inside = (indices >= -limit) & (indices < limit)
        fitted[name] = np.where(inside, indices, indices % limit).astype(indices.dtype)
    return case.with_values(fitted)


def with_negative_indices(case: ProbeCase, rng: Generator) -> ProbeCase | None:
    """The same elements, most of them counted from the end."""
    values = {}
    for name, limit in index_limits(case).items():
        indices = case.given[name]
        is_turned = rng.random(indices.shape) < (0.7 if indices.size > 4 else 1)
        values[name] = np.array(indices % limit - limit * is_turned, indices.dtype)
    return case.with_values(values).noting("negative indices") if values else None


def with_other_indices(case: ProbeCase, rng: Generator) -> ProbeCase | None:
    values = {
        name: np.array(rng.integers(0, limit, case.given[name].shape), case.given[name].dtype)
        for name, limit in index_limits(case).items()
    }
    return case.with_values(values).noting("other indices") if values else None

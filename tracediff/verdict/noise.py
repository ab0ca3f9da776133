"""Rounding-sized noise, whose spread through a replay shows what rounding can do to a result."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Container
from functools import cache

import numpy as np

from tracediff.core.blocks import block_maxima, evenly_spaced
from tracediff.core.dtypes import Array, Value, computable, finite_or, is_floats
from tracediff.core.graph import Node
from tracediff.core.precision import EXACT, FLOAT32, FP16, Precision, precision_of
from tracediff.core.scan import typical_size
from tracediff.core.source import FULL_RESOLUTION
from tracediff.verdict.backend import BackendTensor, BackendTensors
from tracediff.verdict.bounds import Bound
from tracediff.verdict.rules import ARITHMETIC, rule_for

# The noise repeats after this many elements. A prime does not fall in step with a tensor's rows.
_PERIOD = 262_139
# Whole numbers get no noise, since they are sizes and masks. If they are less than this share of a
# tensor's nonzero values, they are whole by chance and do get it.
_LEAST_WHOLE = 1 / 4
# A tensor with no more elements than this may be a list of sizes.
_MOST_SIZES = 8
# By MatMulNBits's `accuracy_level` (2 is fp16, 3 is bf16, 4 is int8): how far it may round an
# activation, as a share of the largest value in that block.
_INT8_LEVEL = 4
_ACCURACY_LEVELS = {2: 2.0**-11, 3: 2.0**-8, _INT8_LEVEL: 1 / 254}
# Amplitudes are the same in every perturbed run, and cost as much as the node to find.
_KEPT_AMPLITUDE_BYTES = 256 << 20


class RoundingNoise:
    """Adds noise to the inputs and results of a perturbed replay.

    A value that gets no noise is returned as the same object, which callers test with `is`.
    """

    def __init__(
        self, backend: BackendTensors, made: Container[str], is_weight: Callable[[str], bool]
    ) -> None:
        self._backend, self._made, self._is_weight = backend, made, is_weight
        self._amplitudes: dict[tuple[str, Precision], Array | float] = {}
        self._room = _KEPT_AMPLITUDE_BYTES

    def of_operands(
        self,
        node: Node,
        operands: list[BackendTensor],
        run: int,
        precision: Precision,
        is_judged: bool,
    ) -> list[Value]:
        """Each input, moved by as much as what the backend really read may differ from it."""
        values, rule = [operand.value for operand in operands], rule_for(node)
        is_narrow = any(o.precision.is_narrow and not o.precision.is_quantised for o in operands)
        if not is_narrow and _has_exact_ties(node, values):
            return values
        names = (node.inputs + node.captures)[: rule.first_setting]
        for position, (name, operand) in enumerate(zip(names, operands, strict=False)):
            if _holds_floats(operand.value):
                amplitude = self._doubt(node, name, operand, precision, is_judged)
                if np.any(amplitude):
                    values[position] = perturbed(operand.value, amplitude, name, run)
        return values

    def of_result(
        self,
        key: tuple[str, Precision],
        value: Value,
        bound: Callable[[], Bound],
        run: int,
        is_stored: bool,
    ) -> Value:
        """An undumped tensor, moved by its node's own error.

        The rounding of a narrow result is left to its readers, unless `is_stored`.
        """
        if not key[0] or not _holds_floats(value):
            return value
        amplitude = self._amplitudes.get(key)
        if amplitude is None or np.shape(amplitude) not in ((), value.shape):
            amplitude = self._own_error(key[0], value, bound(), is_stored)
            if self._room > 0:
                self._amplitudes[key] = amplitude
                self._room -= np.asarray(amplitude).nbytes
        is_exact = not (np.ndim(amplitude) or amplitude)
        return value if is_exact else perturbed(value, amplitude, f"{key[0]} as made", run)

    def _own_error(self, name: str, value: Array, bound: Bound, is_stored: bool) -> Array | float:
        amplitude = 0.0 if _scales_exactly(bound) else bound.likely_error()
        if is_stored and bound.precision.is_narrow and not bound.rule.picks:
            amplitude = amplitude + bound.precision.eps / 2 * bound.size
        # A function that saturates gives whole numbers too, and its approximations do not.
        is_arithmetic = bound.rule.limit <= ARITHMETIC.limit
        if np.any(amplitude) and (is_arithmetic or _are_whole(value, *bound.operation.inputs)):
            amplitude = _unless_whole(value, amplitude, bound.precision)
        if resolution := self._backend.source.read_resolution(name):
            amplitude = amplitude + resolution.at(bound.size)
        return amplitude

    def _doubt(
        self, node: Node, name: str, operand: BackendTensor, precision: Precision, is_judged: bool
    ) -> Array | float:
        """How far each element that the backend's node really read may be from `operand`."""
        profile, own = self._backend.profile, precision_of(operand.value.dtype)
        is_estimate = operand.precision is EXACT
        held = max(own, operand.precision, precision, profile.of(node))
        rule = rule_for(node)
        relative = rule.nudge * min(own.eps, FLOAT32.eps)
        if self._may_read_otherwise(node, name, held, own, is_judged, is_estimate):
            relative += held.eps / 2
        elif not is_judged and profile.takes("fp16-weights", node) and self._is_weight(name):
            # A node alone is replayed on rounded weights. A fusion may have changed them first.
            relative += FP16.eps / 2
        # An estimate has been moved by its resolution already.
        resolution = FULL_RESOLUTION if is_estimate else self._backend.source.read_resolution(name)
        level = 0
        if name in node.inputs[:1] and profile.takes("int8-activations", node):
            level = _INT8_LEVEL
        elif name in node.inputs[:1] and (is_estimate or held.is_narrow or not is_judged):
            # On the very input that the backend read, the node's own quantising is replayed.
            level = node.attributes.get("accuracy_level", 0)
        if not (relative or resolution or level):
            return 0.0
        sizes = np.abs(computable(operand.value))
        rounding = _unless_whole(operand.value, relative * sizes, held)
        if rule.jumps and rule.nudge and name in node.inputs[:1]:
            # A quantiser may add its zero point before it rounds, which costs small values digits.
            rounding = rounding + rule.nudge * FLOAT32.eps * typical_size(sizes)
        if resolution or level:
            rounding = rounding + resolution.at(sizes) + _activation_rounding(node, sizes, level)
        return rounding

    def _may_read_otherwise(
        self,
        node: Node,
        name: str,
        held: Precision,
        own: Precision,
        is_judged: bool,
        is_estimate: bool,
    ) -> bool:
        """Whether a narrow operand may have been rounded, or spared its rounding, on its way."""
        rule = rule_for(node)
        if held.is_quantised or not (held.is_narrow or held.eps > own.eps):
            return False
        if rule.picks:  # Rounding before it is the same as rounding after it.
            return is_judged and is_estimate
        if is_judged and rule.is_plain_product:  # Its bound covers that.
            return False
        is_given_exactly = name not in self._made and held.eps == own.eps
        return not (rule.is_exact and is_given_exactly)


def perturbed(value: Array, amplitude: Array | float, name: str, run: int) -> Array:
    """`value`, each element moved by one to two times `amplitude`.

    Runs n and -n move the opposite way, so one of them carries a near tie to its other side.
    """
    if value.size > _PERIOD and np.isfortran(value):  # Going across its memory is far slower.
        return perturbed(value.T, np.broadcast_to(amplitude, value.shape).T, name, run).T
    start = zlib.crc32(f"{abs(run)} {name}".encode(errors="replace")) % _PERIOD
    period = _signed_sizes()[start : start + min(value.size, _PERIOD)]
    wide = computable(value)
    moved = np.resize(period if run > 0 else -period, value.shape).astype(wide.dtype, copy=False)
    moved *= amplitude
    moved += wide
    return finite_or(moved.astype(value.dtype, copy=False), value)


@cache
def _signed_sizes() -> Array:
    values = np.random.default_rng(0).random(_PERIOD, np.float32) * 2 - 1
    return np.tile(values + np.copysign(np.float32(1), values), 2)


def _unless_whole(value: Array, amplitude: Array | float, precision: Precision) -> Array | float:
    """Small whole numbers are sizes, exponents and masks, which no rounding has touched."""
    wide = computable(value)
    sample = evenly_spaced(wide, 1021)
    sample = sample[sample != 0]
    if np.count_nonzero(np.rint(sample) == sample) < _LEAST_WHOLE * sample.size:
        return amplitude
    # In bf16, rounding alone makes many values above 16 whole. Sizes are told by being few.
    eps = min(precision.eps, FP16.eps) if wide.size <= _MOST_SIZES else precision.eps
    whole = (np.rint(wide) == wide) & (np.abs(wide) * eps <= 1 / 8)
    return np.where(whole, wide.dtype.type(0), amplitude)


def _scales_exactly(bound: Bound) -> bool:
    """Whether the node multiplies or divides by a power of two, which never rounds.

    So 5 / 2 is exactly 2.5 in every backend, and noise must not carry it across that tie.
    """
    op, inputs = bound.operation.node.op, bound.operation.inputs
    factors = inputs if op == "Mul" else inputs[1:] if op == "Div" else ()
    return any(factor.size == 1 and _are_powers_of_two(factor) for factor in factors)


def _are_powers_of_two(values: Array) -> bool:
    return bool(np.all(np.frexp(computable(values))[0] == 0.5))


def _has_exact_ties(node: Node, inputs: list[Value]) -> bool:
    """Whether no step rounds before the node's own, so that a tie is one in every backend."""
    if node.op == "QuantizeLinear":
        return _are_powers_of_two(inputs[1])
    if node.op == "GridSample":
        return not np.any(computable(inputs[1]) * 2**10 % 1)
    return False


def _activation_rounding(node: Node, sizes: Array, level: int) -> Array | float:
    """What a product that quantises its first input, block by block, may move that by."""
    if level not in _ACCURACY_LEVELS or not sizes.ndim:
        return 0.0
    maxima = block_maxima(sizes, node.attributes.get("block_size", sizes.shape[-1]))
    # Nothing moves further than to zero.
    return np.minimum(_ACCURACY_LEVELS[level] * maxima, sizes)


def _holds_floats(value: Value) -> bool:
    return is_floats(value) and value.size > 0


def _are_whole(*values: Value) -> bool:
    floats = [value for value in values if is_floats(value)]
    # Remainders are slow, and the first few nearly always tell.
    parts = (*(value.flat[:64] for value in floats), *floats)
    return not any(np.any(computable(part) % 1) for part in parts)

"""Weights of 2, 4 or 8 bits, packed into bytes, with a scale for each block."""

from __future__ import annotations

import numpy as np

from tracediff.core.blocks import blocks
from tracediff.core.dtypes import Array
from tracediff.reference.contrib import microsoft
from tracediff.reference.contrib.activations import plus
from tracediff.reference.ops.matmul import matmul
from tracediff.reference.ops.quantisation import dequantise

# Weights are dequantised this many at a time: a whole matrix would be eight times its file.
_WEIGHT_ELEMENTS = 1 << 20
# What the 16 codes of bitsandbytes' FP4 and NF4 stand for.
_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_NF4_BELOW_ZERO = -1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036
_NF4_ABOVE_ZERO = 0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1
_CODES = np.array([[*_FP4, *-_FP4], [*_NF4_BELOW_ZERO, 0, *_NF4_ABOVE_ZERO]], np.float32)


@microsoft("MatMulNBits")
def matmul_n_bits(
    a: Array,
    b: Array,
    scales: Array,
    zero_points: Array | None = None,
    group_of_row: Array | None = None,
    bias: Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Array:
    """`accuracy_level` allows a backend to round `a` further; see `readings.py`."""
    if weight_prepacked:
        raise NotImplementedError("weights prepacked for a GPU are not implemented")
    y = np.zeros((*a.shape[:-1], N), a.dtype)
    if not b.size:  # This stands for an omitted projection.
        return plus(y, bias)
    groups = -(-K // block_size)
    packed, scales = b.reshape(N, -1), scales.reshape(N, groups)
    if zero_points is None:
        zero_points = np.broadcast_to(np.uint8(1 << (bits - 1)), scales.shape)
    elif zero_points.dtype == np.uint8:
        zero_points = unpack(zero_points.reshape(N, -1), bits)[:, :groups]
    zero_points = zero_points.reshape(N, groups)
    for (columns,) in blocks((N,), K, _WEIGHT_ELEMENTS):
        codes, parameters = unpack(packed[columns], bits), (scales[columns], zero_points[columns])
        if group_of_row is None:
            codes = codes[:, : groups * block_size].reshape(len(codes), groups, block_size)
            weights = dequantise(codes, *(each[..., None] for each in parameters))
        else:
            rows = group_of_row[:K]
            weights = dequantise(codes[:, :K], *(each.take(rows, axis=1) for each in parameters))
        y[..., columns] = matmul(a, weights.reshape(len(codes), -1)[:, :K].T)
    return plus(y, bias)


@microsoft("MatMulBnb4")
def matmul_bnb4(
    a: Array,
    b: Array,
    scales: Array,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Array:
    """The blocks run on across the rows of the weights, and a byte's high half comes first."""
    if not transB:
        raise NotImplementedError("transB=0 is not implemented")
    codes = unpack(b.reshape(-1, 1), 4)[:, ::-1].reshape(-1)[: N * K]
    weights = _CODES[quant_type][codes]
    weights *= scales.repeat(block_size)[: N * K]
    return matmul(a, weights.reshape(N, K).T)


@microsoft("GatherBlockQuantized")
def gather_block_quantized(
    data: Array,
    indices: Array,
    scales: Array,
    zero_points: Array | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Array:
    """Only what is gathered is dequantised. An index out of range gives zeros."""
    gather_axis, quantize_axis = gather_axis % data.ndim, quantize_axis % data.ndim
    length, wanted = data.shape[gather_axis], indices.reshape(-1).astype(np.int64)
    valid = (wanted >= -length) & (wanted < length)
    wanted = np.where(valid, wanted % length, 0)
    values = data.take(wanted, gather_axis)
    shape = list(data.shape)
    if data.dtype == np.uint8:
        if bits < 8 and data.ndim - 1 == gather_axis:
            raise NotImplementedError("gathering along the packed axis is not implemented")
        values = unpack(values, bits)
        shape[-1] *= 8 // bits
        if zero_points is None:
            zero_points = np.broadcast_to(np.uint8(1 << (bits - 1)), scales.shape)
        else:
            zero_points = unpack(zero_points, bits)[..., : scales.shape[-1]]
    group = np.arange(shape[quantize_axis]) // (block_size or shape[quantize_axis])
    shape[quantize_axis] = group[-1] + 1

    def for_each_value(parameter: Array) -> Array:
        parameter = np.broadcast_to(parameter, shape)
        if gather_axis == quantize_axis:
            return parameter.take(group[wanted], gather_axis)
        return parameter[(slice(None),) * gather_axis + (wanted,)].take(group, quantize_axis)

    offsets = None if zero_points is None else for_each_value(zero_points)
    y = dequantise(values, for_each_value(scales), offsets).astype(scales.dtype, copy=False)
    np.moveaxis(y, gather_axis, 0)[~valid] = 0
    return y.reshape(*y.shape[:gather_axis], *indices.shape, *y.shape[gather_axis + 1 :])


def unpack(packed: Array, bits: int) -> Array:
    """The fields of every byte along the last axis, lowest bits first."""
    if bits not in (2, 4, 8):
        raise NotImplementedError(f"weights of {bits} bits are not implemented")
    fields = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(fields, axis=-1).reshape(*packed.shape[:-1], packed.shape[-1] * len(fields))

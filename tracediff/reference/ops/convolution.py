"""Convolutions, as matrix products over blocks of unfolded patches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tracediff.core.blocks import Index, blocks
from tracediff.core.dtypes import Array
from tracediff.reference.ops.matmul import for_blas, product
from tracediff.reference.ops.sliding import Ints, Sweep, all_taps, sweeps, transposed_sweeps
from tracediff.reference.registry import operator

# Patches are unfolded this many elements at a time. BLAS repacks the weights for every block,
# so a block also has at least _MIN_PATCHES patches.
_PATCH_ELEMENTS = 1 << 19
_MIN_PATCHES = 1024


@operator("Conv")
def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = None,
    **geometry: Any,
) -> Array:
    """`geometry` is any of strides, dilations, pads and auto_pad."""
    if x.shape[1] != w.shape[1] * group or len(w) % group:
        raise ValueError(f"the channels do not divide into {group} groups as the weights say")
    axes = sweeps(x.shape[2:], w.shape[2:], **geometry)
    stops = [axis.stops for axis in axes]
    maps, depth = len(w) // group, math.prod(w.shape[1:])
    filters = for_blas(w.reshape(group, maps, depth))
    patches = _patches(x, axes, group)
    y = np.empty((len(x), group, maps, *stops), x.dtype)

    budget = max(_PATCH_ELEMENTS, _MIN_PATCHES * depth)
    if all(axis.kernel == axis.stride == 1 for axis in axes):
        budget = max(budget, patches.size)  # The patches are the input itself: nothing to unfold.
    for images, groups, *places in blocks((len(x), group, *stops), depth, budget):
        out = y[images, groups, :, *places]
        count = math.prod(out.shape[3:])
        out = out.reshape(*out.shape[:3], count, copy=False)
        columns = patches[images, groups, ..., *places].reshape(*out.shape[:2], depth, count)
        product(filters[groups], for_blas(columns), out)
        if bias is not None:
            out += bias.reshape(group, maps, 1)[groups]
    return y.reshape(len(x), len(w), *stops)


def _patches(x: Array, axes: Sequence[Sweep], group: int) -> Array:
    """A view of padded `x`, indexed [image, group, channel, *kernel element, *stop]."""
    if any(axis.before or axis.after for axis in axes):
        sizes = [axis.before + axis.size + axis.after for axis in axes]
        padded = np.zeros((*x.shape[:2], *sizes), x.dtype)
        inside: Index = tuple(slice(axis.before, axis.before + axis.size) for axis in axes)
        padded[..., *inside] = x
        x = padded
    channels = x.shape[1] // group
    steps = list(zip(axes, x.strides[2:], strict=True))
    return as_strided(
        x,
        (len(x), group, channels, *(axis.kernel for axis in axes), *(axis.stops for axis in axes)),
        (
            *(x.strides[0], x.strides[1] * channels, x.strides[1]),
            *(step * axis.dilation for axis, step in steps),
            *(step * axis.stride for axis, step in steps),
        ),
        writeable=False,
    )


@operator("ConvTranspose")
def conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = None,
    **geometry: Any,
) -> Array:
    if x.shape[1] != len(w) or len(w) % group:
        raise ValueError(f"the channels do not divide into {group} groups as the weights say")
    axes = transposed_sweeps(x.shape[2:], w.shape[2:], **geometry)
    channels, maps, kernel = len(w) // group, w.shape[1], w.shape[2:]
    filters = for_blas(w.reshape(group, channels, math.prod(w.shape[1:]))).swapaxes(1, 2)
    grouped = x.reshape(len(x), group, channels, *x.shape[2:])
    y = np.zeros((len(x), group, maps, *(axis.size for axis in axes)), x.dtype)

    depth = filters.shape[1]
    budget = max(4 * _PATCH_ELEMENTS, _MIN_PATCHES * depth)
    for images, groups, *places in blocks((len(x), group, *x.shape[2:]), depth, budget):
        piece = grouped[images, groups, :, *places]
        flat = piece.reshape(*piece.shape[:3], math.prod(piece.shape[3:]))
        patches = product(filters[groups], for_blas(flat))
        shifted = [
            axis._replace(before=axis.before - at.start * axis.stride, stops=at.stop - at.start)
            for axis, at in zip(axes, places, strict=True)
        ]
        patches = patches.reshape(*piece.shape[:2], maps, *kernel, *piece.shape[3:])
        _fold(patches, shifted, y[images, groups])
    if bias is not None:
        y += bias.reshape(group, maps, *[1] * len(axes))
    return y.reshape(len(x), group * maps, *y.shape[3:])


def _fold(patches: Array, axes: Sequence[Sweep], image: Array) -> None:
    """Add patches, indexed [..., *kernel element, *stop], to the places that they cover."""
    for tap, stops, covered in all_taps(axes):
        image[..., *covered] += patches[..., *tap, *stops]

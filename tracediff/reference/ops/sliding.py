"""The geometry that convolutions and pools share: a kernel that slides over padded axes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from tracediff.core.blocks import Index

Ints: TypeAlias = Sequence[int] | None


class Sweep(NamedTuple):
    """How the kernel moves along one spatial axis of `size` elements."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    # The number of places where the kernel stops.
    stops: int

    def taps(self) -> Iterator[tuple[int, slice, slice]]:
        """For each kernel element: its index, the stops where it reads no padding, and its input.

        The last two are slices, of the output's axis and of the input's.
        """
        for tap in range(self.kernel):
            offset = tap * self.dilation - self.before
            first = max(0, -(offset // self.stride))
            last = min(self.stops - 1, (self.size - 1 - offset) // self.stride)
            if first <= last:
                start, stop = first * self.stride + offset, last * self.stride + offset + 1
                yield tap, slice(first, last + 1), slice(start, stop, self.stride)


def sweeps(
    sizes: Sequence[int],
    kernel_shape: Sequence[int],
    *,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> list[Sweep]:
    """One Sweep for each spatial axis, from an operator's attributes."""
    if auto_pad not in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ValueError(f"unknown auto_pad {auto_pad!r}")
    rank = len(sizes)
    pads = _per_axis(None if auto_pad == "VALID" else pads, 2 * rank, 0)
    columns = _per_axis(kernel_shape, rank), _per_axis(strides, rank), _per_axis(dilations, rank)
    result = []
    for size, kernel, stride, dilation, before, after in zip(
        sizes, *columns, pads[:rank], pads[rank:], strict=True
    ):
        span = (kernel - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            stops = -(-size // stride)
            before, after = _split_padding(max(0, (stops - 1) * stride + span - size), auto_pad)
        else:
            slack = size + before + after - span
            stops = (-(-slack // stride) if ceil_mode else slack // stride) + 1
            if ceil_mode and (stops - 1) * stride >= size + before:
                stops -= 1
            if stops < 0:
                raise ValueError(f"a kernel that spans {span} does not fit an axis of {size}")
        result.append(Sweep(size, kernel, stride, dilation, before, after, stops))
    return result


def transposed_sweeps(
    sizes: Sequence[int],
    kernel_shape: Sequence[int],
    *,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
    output_padding: Ints = None,
    output_shape: Ints = None,
) -> list[Sweep]:
    """The sweeps of the convolution whose output has `sizes`."""
    rank = len(sizes)
    strides, dilations = _per_axis(strides, rank), _per_axis(dilations, rank)
    pads = _per_axis(None if auto_pad == "VALID" else pads, 2 * rank, 0)
    extra = _per_axis(output_padding, rank, 0)
    result = []
    for i, (stops, kernel) in enumerate(zip(sizes, kernel_shape, strict=True)):
        full = strides[i] * (stops - 1) + extra[i] + (kernel - 1) * dilations[i] + 1
        before, after = pads[i], pads[rank + i]
        size = full - before - after
        if output_shape or auto_pad.startswith("SAME"):
            size = output_shape[i - rank] if output_shape else stops * strides[i]
            before, after = _split_padding(max(0, full - size), auto_pad)
        result.append(Sweep(size, kernel, strides[i], dilations[i], before, after, stops))
    return result


def all_taps(axes: Sequence[Sweep]) -> Iterator[tuple[Index, Index, Index]]:
    """`Sweep.taps` over all axes at once, in row-major order."""
    for parts in itertools.product(*(axis.taps() for axis in axes)):
        tap, stops, covered = zip(*parts, strict=True)
        yield tap, stops, covered


def _split_padding(total: int, auto_pad: str) -> tuple[int, int]:
    """Before and after. Only SAME_UPPER puts the odd element at the end."""
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


def _per_axis(values: Ints, count: int, default: int = 1) -> list[int]:
    if values is None or not len(values):
        return [default] * count
    if len(values) != count:
        raise ValueError(f"expected {count} values, got {list(values)}")
    return [int(value) for value in values]

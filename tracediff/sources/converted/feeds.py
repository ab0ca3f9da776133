"""The original's inputs, in the names, types and shapes that the converted model takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tracediff.core.dtypes import Value, describe, is_float, is_integer
from tracediff.core.errors import TracediffError
from tracediff.models.feeds.declared import DeclaredInput
from tracediff.models.feeds.request import InputRequest
from tracediff.models.model import Model


def conversion_request(
    converted: Model, request: InputRequest, original: Model | None = None
) -> InputRequest:
    """`request`, plus the sizes that the converted model fixes and the user did not choose.

    Given `original`, only the sizes that it leaves open are added, and the converted model's inputs
    may have other names.
    """
    fixed = {value.name: DeclaredInput.of(value).dims for value in converted.inputs}
    shapes: dict[str, tuple[int, ...]] = {}
    dims: dict[str, int] = {}
    declared = {value.name: DeclaredInput.of(value) for value in (original or converted).inputs}
    for name, own_name in input_names(list(declared), converted).items():
        sizes, open_sizes = fixed[own_name], declared[name].dims
        if sizes is None or (original and sizes == open_sizes):
            continue
        numbers = tuple(size for size in sizes if isinstance(size, int))
        if len(numbers) == len(sizes):
            shapes[name] = numbers
        else:
            pairs = zip(open_sizes or (), sizes, strict=False)
            dims |= {dim: size for dim, size in pairs if isinstance(dim, str) and type(size) is int}
    return replace(request, shapes={**shapes, **request.shapes}, dims={**dims, **request.dims})


def input_names(original: Sequence[str], converted: Model) -> dict[str, str]:
    """The converted model's name for each input that it kept. Renamed ones pair in order."""
    own = [value.name for value in converted.inputs]
    listed = {value.name for value in converted.proto.graph.input}
    names = {name: name for name in original if name in listed}
    new = [name for name in own if name not in names]
    gone = [name for name in original if name not in names]
    if new and len(new) != len(gone):
        raise TracediffError(
            f"{converted.path or converted.name} takes {new[0]!r}, and the original's inputs are "
            f"{', '.join(original) or 'none'}. Check that it was converted from this model."
        )
    return names | dict(zip(gone, new, strict=False))


def converted_feeds(
    feeds: Mapping[str, Value], converted: Model, names: Mapping[str, str]
) -> dict[str, Value]:
    """The original's `feeds` in the converted model's names and types. `names` maps the names."""
    declared = {value.name: DeclaredInput.of(value) for value in converted.proto.graph.input}
    return {own: _as_declared(feeds[name], declared[own]) for name, own in names.items()}


def _as_declared(value: Value, declared: DeclaredInput) -> Value:
    if isinstance(value, list):
        return [_as_declared(item, replace(declared, dims=None)) for item in value]
    if not isinstance(value, np.ndarray):
        return value
    subject = f"the converted model's input {declared.name!r} is {declared}"
    if not declared.allows(value.shape):
        raise TracediffError(
            f"{subject}, but the original ran on {describe(value)}. Record the original in that "
            "shape, with --shape or --dim."
        )
    dtype = declared.dtype
    if dtype is None or dtype == value.dtype:
        return value
    if is_float(dtype) and is_float(value.dtype):
        with np.errstate(over="ignore"):
            return value.astype(dtype)
    if is_integer(value.dtype) or value.dtype == np.bool_:
        cast = value.astype(dtype)
        if np.array_equal(cast, value):
            return cast
    raise TracediffError(
        f"{subject}, which cannot hold the original's {describe(value)}. "
        "Convert the model with its input types kept."
    )

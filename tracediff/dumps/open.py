"""Opening a backend's dump, and reading inputs from one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from tracediff.dtypes import Value
from tracediff.errors import TracediffError
from tracediff.graph import TensorInfo
from tracediff.source import Source
from tracediff.trace.reader import Trace, is_trace


def open_dump(
    actual: Path | Mapping[str, Any],
    trace: Trace,
    *,
    names: Path | None = None,
    layout: str | None = None,
    fresh: Callable[[Path], bool] | None = None,
) -> Source:
    if isinstance(actual, Mapping):
        return Source(actual, "the given tensors")
    tensors = _tensors(actual, fresh)
    if not any(name in trace for name in tensors):
        raise TracediffError(f"nothing in {actual} pairs with a tensor of the trace.")
    return Source(tensors, str(actual))


def read_inputs(
    path: Path | Mapping[str, Any], wanted: Mapping[str, TensorInfo]
) -> dict[str, Value]:
    tensors = path if isinstance(path, Mapping) else _tensors(path, None)
    return {name: tensors[name] for name in wanted if name in tensors}


def _tensors(path: Path, fresh: Callable[[Path], bool] | None) -> Mapping[str, Value]:
    if path.is_file() and is_trace(path):
        return Trace(path)
    files = filter(fresh, path.glob("*.npy"))
    return {unquote(file.stem): np.load(file) for file in files}

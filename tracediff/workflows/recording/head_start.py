"""Copying a large model into its trace while onnx is imported, when the other core is idle."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from tracediff.core.errors import TracediffError
from tracediff.models.places.names import find_place
from tracediff.models.storage.external import MappedFile
from tracediff.trace.storage import is_trace
from tracediff.trace.writer import Draft

# In bytes. A smaller model is copied in the time that is left anyway.
_SMALLEST = 16 << 20


class HeadStart(NamedTuple):
    model_file: MappedFile
    draft: Draft


@contextmanager
def head_start(spec: str, trace_path: Callable[[Path], Path]) -> Iterator[HeadStart | None]:
    """None in all but the plain case. Whatever is wrong is reported when the model is loaded.

    `trace_path` gives the path of a model file's trace. An unfinished draft is removed at the end.
    """
    with ExitStack() as stack:
        started, place = None, find_place(spec)
        with suppress(OSError, TracediffError):
            if place and place.form == "file" and place.path.suffix == ".onnx":
                file, path = MappedFile.of(place.path), trace_path(place.path)
                is_free = path.suffix == ".h5" and (not path.exists() or is_trace(path))
                if is_free and len(file.data) >= _SMALLEST:
                    started = HeadStart(file, Draft(path, file.data))
                    stack.callback(started.draft.discard)
        yield started

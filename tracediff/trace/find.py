"""Which trace a command means."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from tracediff.core.errors import TracediffError
from tracediff.trace.reader import Trace

TRACES = Path("traces")


def default_path(name: str, variant: str | None = None) -> Path:
    if variant and Path(variant).name != variant:
        raise TracediffError(f"the variant {variant!r} is a path. Use a plain name, such as fp16.")
    return TRACES / (f"{name}.{variant}.h5" if variant else f"{name}.h5")


def path_to_record(name: str, variant: str | None, model: Path | None) -> Path:
    """The default path, unless it holds another model of that name which still exists.

    Then b/model.onnx gets traces/model@b.h5, and a/model.onnx keeps traces/model.h5.
    """
    usual = default_path(name, variant)
    if model is None:
        return usual
    if own := trace_of_file(name, variant, model):
        return own
    with suppress(TracediffError), Trace(usual) as trace:
        if trace.model_file and not trace.holds_model(model):
            return next(path for path in _tagged(usual, model) if not os.path.lexists(path))
    return usual


def trace_of_file(name: str, variant: str | None, model: Path) -> Path | None:
    """Of the traces of one name, that which was recorded from this file."""
    for path in namesakes(name, variant):
        with suppress(TracediffError, OSError), Trace(path) as trace:
            if trace.model_file and trace.model_file.samefile(model):
                return path
    return None


def namesakes(name: str, variant: str | None = None) -> list[Path]:
    """The traces of the models of one name, newest first."""
    import glob

    usual = default_path(name, variant)
    with suppress(OSError):  # As for a name that is too long.
        return _newest_first([usual, *TRACES.glob(f"{glob.escape(usual.stem)}@*.h5")])
    return []


def find_trace(path_or_name: str | None, dump: Path | None = None) -> Trace:
    """The trace at a path, else traces/<name>.h5.

    With no argument: the one that `dump` is named after, else the newest in traces/.
    """
    if path_or_name is not None:
        path, named = Path(path_or_name), default_path(path_or_name)
        return Trace(named if not os.path.isfile(path) and os.path.isfile(named) else path)
    names = (dump.name, dump.stem, *(folder.name for folder in dump.parents)) if dump else ()
    traces = next(filter(None, map(namesakes, filter(None, names))), None)
    traces = traces or _newest_first(list(TRACES.glob("*.h5")))
    if not traces:
        raise TracediffError(
            f"there is no trace in {TRACES}/. Make one with `tracediff record -m MODEL`."
        )
    return Trace(traces[0])


def _newest_first(paths: list[Path]) -> list[Path]:
    return sorted(filter(os.path.isfile, paths), key=lambda path: -path.stat().st_mtime_ns)


def _tagged(usual: Path, model: Path) -> Iterator[Path]:
    tag = re.sub(r"[^\w.-]", "_", Path(os.path.abspath(model)).parent.name)[:40]
    return (usual.with_stem(f"{usual.stem}@{tag}{f'-{n}' * (n > 1)}") for n in count(1))

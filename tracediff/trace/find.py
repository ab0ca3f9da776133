"""Which trace a command means."""

from __future__ import annotations

from pathlib import Path

from tracediff.core.errors import TracediffError
from tracediff.trace.reader import Trace

TRACES = Path("traces")


def default_path(name: str, variant: str | None = None) -> Path:
    if variant and Path(variant).name != variant:
        raise TracediffError(f"the variant {variant!r} is a path. Use a plain name, such as fp16.")
    return TRACES / (f"{name}.{variant}.h5" if variant else f"{name}.h5")


def find_trace(path_or_name: str | None) -> Trace:
    """The trace at a path, else traces/<name>.h5; with no argument, the newest in traces/."""
    if path_or_name is None:
        traces = [path for path in TRACES.glob("*.h5") if path.is_file()]
        if not traces:
            raise TracediffError(
                f"there is no trace in {TRACES}/. Make one with `tracediff record -m MODEL`."
            )
        return Trace(max(traces, key=lambda path: path.stat().st_mtime_ns))
    path = Path(path_or_name)
    named = default_path(path_or_name)
    return Trace(named if not path.is_file() and named.is_file() else path)

"""From what the user named to a Backend."""

from __future__ import annotations

from tracediff.backends.plug_in import (
    BUILT_INS,
    LoadFunction,
    require_installed,
    split_spec,
    turn_off_telemetry,
)
from tracediff.backends.runtime import Runtime


def find_runtime(spec: str | LoadFunction, timeout: float | None = None) -> Runtime:
    """The text after --runtime, or a `load` function itself.

    The worker starts at once and imports the runtime in the background, so a name or a setting
    that is wrong shows at the first load.
    """
    turn_off_telemetry()
    if callable(spec):
        named = spec if hasattr(spec, "__qualname__") else type(spec)
        return Runtime(f"{named.__module__}:{named.__qualname__}", function=spec)
    built_in = BUILT_INS.get(split_spec(spec)[0])
    if built_in:
        require_installed(built_in)
    return Runtime(spec, timeout=timeout, warm_runs=built_in.warm_runs if built_in else 0)

"""From the text after --runtime to a Runtime."""

from __future__ import annotations

import inspect
import os
import pkgutil
import sys
from functools import partial
from importlib import import_module, metadata, util
from typing import Any, NamedTuple

from tracediff.backends.runtime import LoadFunction, Runtime
from tracediff.core.errors import TracediffError, first_line

ENTRY_POINT_GROUP = "tracediff.runtimes"


class _BuiltIn(NamedTuple):
    # The runtime's package, our extra and our module all have this name.
    package: str
    function: str = "load"
    warm_runs: int = 0


_BUILT_INS = {
    "onnxruntime": _BuiltIn("onnxruntime"),
    "tract": _BuiltIn("tract"),
    "openvino": _BuiltIn("openvino"),
    "tinygrad": _BuiltIn("tinygrad"),
    # TinyJit runs plainly once, captures on the second run and replays from the third.
    "tinygrad-jit": _BuiltIn("tinygrad", "load_jit", warm_runs=2),
}


def find_runtime(spec: str | LoadFunction) -> Runtime:
    """A built-in name, an entry point or `package.module:function`, then any `,key=value`.

    The settings reach the `load` function as keywords, with text for values. From Python,
    `spec` may be that function itself.
    """
    turn_off_telemetry()
    if callable(spec):
        named = spec if hasattr(spec, "__qualname__") else type(spec)
        return Runtime(f"{named.__module__}:{named.__qualname__}", spec)
    name, *settings = (part.strip() for part in spec.split(","))
    built_in = _BUILT_INS.get(name)
    if built_in:
        require_extra(built_in.package)
    try:
        load = _function(name)
    except TracediffError:
        raise
    except Exception as error:
        raise TracediffError(
            f"cannot import the runtime {name}: {type(error).__name__}: {first_line(error)}. "
            "Check its name, and that it imports in Python from this folder."
        ) from error
    if not callable(load):
        raise TracediffError(f"{name} is no function. Name a function `load(model_path) -> run`.")
    keywords = _keywords(name, load, settings)
    return Runtime(spec, partial(load, **keywords), built_in.warm_runs if built_in else 0)


def turn_off_telemetry() -> None:
    """onnxruntime and OpenVINO report usage to their makers, unless told before they load."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # OpenVINO falls back to a stub when this import fails.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]


def require_extra(package: str) -> None:
    if util.find_spec(package) is None:
        raise TracediffError(
            f'{package} is not installed. In tracediff\'s folder, run: pip install ".[{package}]"'
        )


def _function(name: str) -> Any:
    if built_in := _BUILT_INS.get(name):
        return getattr(
            import_module(f"tracediff.backends.runtimes.{built_in.package}"), built_in.function
        )
    if ":" in name:
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        return pkgutil.resolve_name(name)
    plug_ins = metadata.entry_points(group=ENTRY_POINT_GROUP)
    if name in plug_ins.names:
        return plug_ins[name].load()
    known = ", ".join([*_BUILT_INS, *sorted(plug_ins.names)])
    raise TracediffError(
        f"there is no runtime {name!r}. Choose from {known}, or give package.module:function."
    )


def _keywords(name: str, load: Any, settings: list[str]) -> dict[str, str]:
    keywords = {}
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not equals:
            raise TracediffError(f"{setting!r} is no setting of {name}. Write {name},KEY=VALUE.")
        keywords[key] = value
    if keywords:
        signature = inspect.signature(load)
        try:
            signature.bind("model.onnx", **keywords)
        except TypeError as error:
            known = ", ".join(list(signature.parameters)[1:]) or "none"
            raise TracediffError(f"{name} {error}. Its settings are: {known}.") from error
    return keywords

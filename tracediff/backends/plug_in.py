"""From the text after --runtime to the function that loads a model."""

from __future__ import annotations

import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module, util
from types import ModuleType
from typing import Any, NamedTuple

from tracediff.core.errors import TracediffError, first_line

# Takes the feeds, and returns the graph's outputs by name.
RunFunction = Callable[[dict[str, Any]], Mapping[str, Any]]
LoadFunction = Callable[[str], RunFunction]

ENTRY_POINT_GROUP = "tracediff.runtimes"


class BuiltIn(NamedTuple):
    # Our extra and our module both have this name.
    extra: str
    # What Python imports the runtime as.
    package: str
    # What pip installs for the extra.
    requirements: str
    function: str = "load"
    warm_runs: int = 0


BUILT_INS = {
    "onnxruntime": BuiltIn("onnxruntime", "onnxruntime", "onnxruntime sympy"),
    "tract": BuiltIn("tract", "tract", "tract>=0.23"),
    "openvino": BuiltIn("openvino", "openvino", "openvino"),
    "tinygrad": BuiltIn("tinygrad", "tinygrad", "tinygrad>=0.12"),
    # TinyJit runs plainly once, captures on the second run and replays from the third.
    "tinygrad-jit": BuiltIn("tinygrad", "tinygrad", "tinygrad>=0.12", "load_jit", warm_runs=2),
    "mnn": BuiltIn("mnn", "MNN", "mnn>=3.6"),
    "opencv": BuiltIn("opencv", "cv2", "opencv-python-headless>=5.1"),
}


def split_spec(spec: str) -> list[str]:
    """The runtime's name, then its settings."""
    return [part.strip() for part in spec.split(",")]


def load_function(spec: str) -> LoadFunction:
    """A built-in name, an entry point, `module:function` or `FILE.py:function`, then `,key=value`.

    It is imported into this process. The settings reach it as keywords, with text for values.
    """
    turn_off_telemetry()
    name, *settings = split_spec(spec)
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
        raise TracediffError(f"{name} is not a function. Name one like `load(model_path) -> run`.")
    return partial(load, **_keywords(name, load, settings))


def turn_off_telemetry() -> None:
    """onnxruntime and OpenVINO report usage to their makers, unless told before they load."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # OpenVINO falls back to a stub when this import fails.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]


def require_installed(built_in: BuiltIn) -> None:
    if util.find_spec(built_in.package) is None:
        quoted = " ".join(f'"{requirement}"' for requirement in built_in.requirements.split())
        raise TracediffError(
            f"{built_in.extra} is not installed. In tracediff's environment, run: "
            f"pip install {quoted}"
        )


def _function(name: str) -> Any:
    if built_in := BUILT_INS.get(name):
        return getattr(
            import_module(f"tracediff.backends.runtimes.{built_in.extra}"), built_in.function
        )
    if ":" in name:
        place, _, function = name.rpartition(":")
        is_file = place.endswith(".py") and os.path.isfile(place)
        # As under `python FILE` and `python -m MODULE`, it may import its neighbours.
        folder = os.path.dirname(os.path.abspath(place)) if is_file else os.getcwd()
        if folder not in sys.path:
            sys.path.append(folder)
        if is_file:
            return getattr(_module_at(place), function)
        return pkgutil.resolve_name(name)
    from importlib import metadata

    plug_ins = metadata.entry_points(group=ENTRY_POINT_GROUP)
    if name in plug_ins.names:
        return plug_ins[name].load()
    known = ", ".join([*BUILT_INS, *sorted(plug_ins.names)])
    raise TracediffError(
        f"there is no runtime {name!r}. Choose from {known}, or give FILE.py:function."
    )


def _module_at(path: str) -> ModuleType:
    spec = util.spec_from_file_location("tracediff_plug_in", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _keywords(name: str, load: Any, settings: list[str]) -> dict[str, str]:
    keywords = {}
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not equals:
            raise TracediffError(f"{setting!r} is not a setting of {name}. Write {name},KEY=VALUE.")
        keywords[key] = value
    if keywords:
        signature = inspect.signature(load)
        try:
            signature.bind("model.onnx", **keywords)
        except TypeError as error:
            known = ", ".join(list(signature.parameters)[1:]) or "none"
            raise TracediffError(f"{name} {error}. Its settings are: {known}.") from error
    return keywords

"""From an EXPECTED argument to a trace."""

from __future__ import annotations

import os
from dataclasses import field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tracediff.core.errors import TracediffError
from tracediff.core.light_dataclass import light_dataclass
from tracediff.models.places.folder import read_model_folder
from tracediff.models.places.names import (
    HUB_PREFIX,
    find_place,
    is_model,
    model_name,
    split_hub_spec,
)
from tracediff.trace.find import default_path, find_trace, namesakes, trace_of_file
from tracediff.trace.reader import Trace
from tracediff.trace.storage import is_trace
from tracediff.workflows.recording.inputs import Inputs

if TYPE_CHECKING:
    from tracediff.models.model import Model
    from tracediff.reference.recording import Progress


@light_dataclass
class Expected:
    trace: Trace
    # A golden trace's model, if it is at hand.
    model: Model | None = None
    notes: list[str] = field(default_factory=list)


def split_arguments(
    first: str | None, second: str | None, has_model: bool, is_live: bool
) -> tuple[Any, Any]:
    """EXPECTED and ACTUAL. A lone argument is EXPECTED if it is a trace or a model.

    Beside -m it is ACTUAL, unless it is a trace and a live backend is the actual side already.
    """
    if first is None or second is not None:
        return first, second
    if has_model:
        is_expected = is_live and os.path.isfile(first) and is_trace(Path(first))
        return (first, None) if is_expected else (None, first)
    if os.path.isfile(first):
        return (first, None) if is_model(first) or not _is_dump_file(Path(first)) else (None, first)
    is_named = not os.path.exists(first) and os.path.isfile(default_path(first))
    return (first, None) if is_named or is_model(first) or first.endswith(".h5") else (None, first)


def open_expected(
    expected: Any,
    inputs: Inputs,
    *,
    model: str | None = None,
    variant: str | None = None,
    converted: Model | None = None,
    dump: Any = None,
    progress: Progress | None = None,
) -> Expected:
    """Open a trace, or record a model on the spot.

    `model` is the value of -m. With neither, the name of `dump` may tell which trace is meant.
    """
    if isinstance(expected, os.PathLike):
        expected = os.fspath(expected)
    if not isinstance(expected, Trace | str | None) or (
        isinstance(expected, str) and is_model(expected) and not variant
    ):
        return _recorded(expected, inputs, converted, progress)
    if inputs:
        raise TracediffError(
            "a trace has its inputs already. Choose them with `tracediff record`, or give the "
            "model as EXPECTED."
        )
    if variant and not (model or expected):
        raise TracediffError("--variant needs the model that it is a variant of. Add -m MODEL.")
    if isinstance(expected, Trace):
        trace = expected
    elif (name := expected or model) and (variant or not expected):
        trace = _trace_of(name, variant)
    else:
        trace = find_trace(expected, Path(dump) if isinstance(dump, str | os.PathLike) else None)
    trace.check_if_touched()
    if trace.header.outputs_only:
        return _golden(trace, model)
    if model and (file := _model_file(model)) and not trace.holds_model(file):
        raise TracediffError(
            f"{model} has changed, or is not the model that {trace.path} holds. Record it again, "
            "or drop -m and name the trace."
        )
    is_named = isinstance(expected, Trace) or (expected and os.path.isfile(expected))
    return Expected(trace, notes=check_model_unchanged(trace, bool(is_named)))


def check_model_unchanged(trace: Trace, is_named: bool) -> list[str]:
    """A trace works without its model. If the model has changed, the trace must be named."""
    if trace.model_file is None or trace.holds_model(trace.model_file):
        return []
    change = f"{trace.model_file} has changed since {trace.path} was recorded"
    if is_named:
        return [f"The model {change}. The trace holds the old one."]
    raise TracediffError(
        f"{change}. Record it again, or give the trace's path to use the old model."
    )


def open_named_trace(spec: str | None) -> Trace:
    """A TRACE argument, where a model stands for its trace in traces/."""
    return _trace_of(spec, None) if spec and is_model(spec) else find_trace(spec)


def _is_dump_file(path: Path) -> bool:
    """A damaged .h5 file is more likely a trace, and is reported as one."""
    if is_trace(path):
        return False
    import h5py

    return path.suffix != ".h5" or (os.access(path, os.R_OK) and h5py.is_hdf5(path))


def _trace_of(model: str, variant: str | None) -> Trace:
    name, file = model_name(model), _model_file(model)
    path = default_path(name, variant)
    traces = namesakes(name, variant)
    if model.startswith(HUB_PREFIX):
        traces = [other for other in traces if _may_be_of(split_hub_spec(model)[0], other)]
        path = traces[0] if traces else path
    elif file:
        # `record -m dino` writes traces/dino.h5 for dino/model.onnx or dino/onnx/model.onnx.
        folders = (folder.name for folder in Path(os.path.abspath(file)).parents[:2])
        others = [f for f in folders if f != name and os.path.isfile(default_path(f, variant))]
        for each in (name, *others) if others or traces != [path] else ():
            if own := trace_of_file(each, variant, file):
                return Trace(own)
    if path not in traces:
        flags = f" --outputs-only --variant {variant}" if variant else ""
        raise TracediffError(
            f"there is no trace {path} of that model. "
            f"Make it with `tracediff record -m {model}{flags}`."
        )
    return Trace(path)


def _may_be_of(repository: str, path: Path) -> bool:
    """Two owners may give their repositories one name. The hub's cache has both in its paths."""
    with Trace(path) as trace:
        recorded = trace.header.model_path or ""
    return "models--" not in recorded or f"models--{repository.replace('/', '--')}/" in recorded


def _recorded(
    spec: Any, inputs: Inputs, converted: Model | None, progress: Progress | None
) -> Expected:
    from tracediff.models.places.locate import locate_model
    from tracediff.workflows.record import record_model

    located = locate_model(spec, inputs.data_set)
    if converted and inputs.given is None and (inputs.request or not located.inputs):
        from tracediff.sources.converted.feeds import conversion_request

        inputs = replace(
            inputs, request=conversion_request(converted, inputs.request, located.model)
        )
    recorded = record_model(located, inputs, None, progress=progress)
    notes = [*recorded.trace.header.notes, *filter(None, [recorded.disagreement])]
    return Expected(recorded.trace, notes=notes)


def _golden(trace: Trace, spec: str | None) -> Expected:
    from tracediff.models.places.locate import locate_model

    found = Expected(trace)
    if spec is None:
        recorded = trace.header.model_path
        spec = os.path.normpath(trace.path.parent / recorded) if recorded else trace.name
    if not is_model(spec) or find_place(spec) is None:
        found.notes.append(
            f"The model {spec} was not found, so a change to it would go unseen. Name it with -m."
        )
        return found
    found.model = locate_model(spec).model
    if found.model.digest != trace.header.model_digest:
        raise TracediffError(
            f"the model {spec} has changed since {trace.path} was recorded. If that is intended, "
            "record the golden outputs again."
        )
    return found


def _model_file(spec: str) -> Path | None:
    place = find_place(spec)
    if place is None or place.form not in ("file", "folder"):
        return None
    return place.path if place.form == "file" else read_model_folder(place.path, None).model

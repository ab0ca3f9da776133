"""Running the reference into a trace."""

from __future__ import annotations

import math
import os
from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from tracediff.core.dtypes import Value, dtype_named, is_extension
from tracediff.core.errors import OperatorError
from tracediff.core.graph import Node, TensorInfo
from tracediff.models.feeds.generation import Generation
from tracediff.models.model import Model
from tracediff.models.storage.external import WeightFile
from tracediff.trace.header import Header
from tracediff.trace.reader import Trace
from tracediff.trace.writer import Draft

if TYPE_CHECKING:
    from tracediff.reference.program import Visit

# Small weights are copied into the trace's index: up to this many elements each, and in all. More
# would make the index slow to read.
_SMALL_WEIGHT = 1 << 13
_SMALL_WEIGHTS_IN_ALL = 1 << 18

# Runs a model on feeds, and shows every node's outputs to the visitor in execution order.
Producer = Callable[[Mapping[str, Value], "Visit"], object]
# Told how many nodes of the main graph are done, and how many there are.
Progress = Callable[[int, int], None]


class LaterRuns(Protocol):
    """The runs that follow the first."""

    # How many runs there are, the first included, and the names of their sets of inputs, if any.
    count: int
    names: list[str]
    generation: Generation | None

    def next_feeds(self, outputs: Mapping[str, Value]) -> Mapping[str, Value] | None:
        """Given a run's graph outputs, the feeds of the next run, or None after the last."""


def record_trace(
    model: Model,
    feeds: Mapping[str, Value],
    path: Path,
    *,
    notes: Sequence[str] = (),
    outputs_only: bool = False,
    producer: tuple[str, Producer] | None = None,
    progress: Progress | None = None,
    later: LaterRuns | None = None,
    borrows_model: bool = False,
    draft: Draft | None = None,
) -> Trace:
    """Write the trace of `model` on `feeds`. `producer` names a runtime to use instead.

    With `borrows_model` the file has no copy of the model, and serves only as the returned Trace.
    `draft` is the file at `path`, if it has been begun with the model.
    """
    # A golden trace has no model, so it holds the outputs that are weights.
    listed = (name for name in model.weights if not outputs_only or name in model.outputs)
    weights = {name: model.weights.info(name) for name in listed}
    header = Header(
        name=model.name,
        inputs=list(feeds),
        outputs=model.outputs,
        weights=weights,
        small_weights={} if outputs_only else _small_weights(model, weights),
        producer=producer[0] if producer else "reference",
        outputs_only=outputs_only,
        model_path=_relative(model.path, path.parent) if model.path else None,
        model_digest=model.digest if outputs_only else None,
        model_stamp=None if outputs_only else model.stamp,
        generation=vars(later.generation) if later and later.generation else None,
        run_names=later.names if later else [],
        notes=list(notes),
    )
    wanted = set(model.outputs) if outputs_only else None
    results: dict[str, Value] = {}
    # The nodes of the runs that are over.
    done = 0
    holds_model = not (outputs_only or borrows_model)
    draft = draft or Draft(path, model.data if holds_model else None, is_timeless=outputs_only)
    with draft, ThreadPoolExecutor(1) as hasher:
        writer = draft.writer
        writer.begin(header)

        def visit(node: Node, inputs: Sequence[Value], outputs: list[Value]) -> list[Value]:
            if wanted is None or wanted.intersection(node.outputs):
                writer.add_node(node)
            for name, value in zip(node.outputs, outputs, strict=False):
                if name and (wanted is None or name in wanted):
                    writer.add(name, value)
                if later and name in model.outputs:
                    results[name] = value
            if progress and not node.scope:
                progress(done + node.position + 1, len(model.nodes) * (later.count if later else 1))
            return outputs

        files = model.weight_files if holds_model else {}
        hashed = hasher.map(WeightFile.of, files.values())
        if producer:
            produce = producer[1]
        else:
            # This slow import comes late, so that it overlaps with the copying of the model.
            from tracediff.reference.evaluator import Reference

            reference = Reference(model)
            produce = reference.run
            if holds_model:
                header.opset = model.opsets.get("", 0)
                header.default_attributes = reference.default_attributes()
                header.weight_offsets = model.weights.offsets_in(model.data)
        while True:
            held = {name: model.weights[name] for name in weights if outputs_only}
            for name, value in {**held, **feeds}.items():
                writer.add(name, value)
            try:
                produce(feeds, visit)
            except OperatorError as error:
                if not done:
                    raise
                raise OperatorError(f"in step {done // len(model.nodes)}, {error}") from error
            following = later.next_feeds(results) if later else None
            if following is None:
                break
            feeds, done = following, done + len(model.nodes)
            writer.begin_run(list(feeds))
        header.weight_files = dict(zip(files, hashed, strict=True))
    trace = Trace(path)
    if borrows_model:
        trace.model = model
    return trace


def _small_weights(model: Model, weights: Mapping[str, TensorInfo]) -> dict[str, str]:
    """In base64. They are biases, scales and settings such as axes."""
    copies, room = {}, _SMALL_WEIGHTS_IN_ALL
    for name, info in sorted(weights.items(), key=lambda item: math.prod(item[1].shape)):
        size = math.prod(info.shape)
        if _is_plain(info) and size <= min(_SMALL_WEIGHT, room):
            copies[name] = b64encode(model.weights[name].tobytes()).decode()
            room -= size
    return copies


def _is_plain(info: TensorInfo) -> bool:
    return info.dtype != "string" and not is_extension(dtype_named(info.dtype))


def _relative(path: Path, folder: Path) -> str:
    try:
        return Path(os.path.relpath(path, folder)).as_posix()
    except ValueError:  # On another Windows drive.
        return path.absolute().as_posix()

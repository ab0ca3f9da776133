"""Running the reference into a trace."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tracediff.core.dtypes import Value
from tracediff.core.graph import Node
from tracediff.models.model import Model
from tracediff.models.storage.external import WeightFile
from tracediff.reference.evaluator import Reference, Visit
from tracediff.trace.header import Header
from tracediff.trace.reader import Trace
from tracediff.trace.writer import write_trace

# Runs a model on feeds, and shows every node's outputs to the visitor in execution order.
Producer = Callable[[Mapping[str, Value], Visit], object]
# Given a run's graph outputs, the feeds of the next run, or None after the last.
NextFeeds = Callable[[Mapping[str, Value]], Mapping[str, Value] | None]
# Told how many nodes of the main graph are done, and how many there are.
Progress = Callable[[int, int], None]


def record_trace(
    model: Model,
    feeds: Mapping[str, Value],
    path: Path,
    *,
    notes: Sequence[str] = (),
    outputs_only: bool = False,
    producer: tuple[str, Producer] | None = None,
    progress: Progress | None = None,
    next_feeds: NextFeeds | None = None,
) -> Trace:
    """Write the trace of `model` on `feeds`. `producer` names a runtime to use instead."""
    producer_name, produce = producer or ("reference", Reference(model).run)
    # A golden trace has no model, so it holds the outputs that are weights.
    weights = [name for name in model.weights if not outputs_only or name in model.outputs]
    header = Header(
        name=model.name,
        inputs=list(feeds),
        outputs=model.outputs,
        weights={name: model.weights.info(name) for name in weights},
        producer=producer_name,
        outputs_only=outputs_only,
        model_path=_relative(model.path, path.parent) if model.path else None,
        model_digest=model.digest if outputs_only else None,
        model_stamp=None if outputs_only else model.stamp,
        notes=list(notes),
    )
    wanted = set(model.outputs) if outputs_only else None
    results: dict[str, Value] = {}
    with write_trace(path, header) as writer, ThreadPoolExecutor(1) as hasher:

        def visit(node: Node, inputs: Sequence[Value], outputs: list[Value]) -> list[Value]:
            if wanted is None or wanted.intersection(node.outputs):
                writer.add_node(node)
            for name, value in zip(node.outputs, outputs, strict=False):
                if name and (wanted is None or name in wanted):
                    writer.add(name, value)
                if next_feeds and name in model.outputs:
                    results[name] = value
            if progress and not node.scope:
                progress(node.position + 1, len(model.nodes))
            return outputs

        files = {} if outputs_only else model.weight_files
        hashed = hasher.map(WeightFile.of, files.values())
        if not outputs_only:
            writer.add_model(model.data)
        while True:
            held = {name: model.weights[name] for name in weights if outputs_only}
            for name, value in {**held, **feeds}.items():
                writer.add(name, value)
            produce(feeds, visit)
            following = next_feeds(dict(results)) if next_feeds else None
            if following is None:
                break
            feeds = following
            writer.begin_run(list(feeds))
        header.weight_files = dict(zip(files, hashed, strict=True))
    return Trace(path)


def _relative(path: Path, folder: Path) -> str:
    try:
        return Path(os.path.relpath(path, folder)).as_posix()
    except ValueError:  # On another Windows drive.
        return path.absolute().as_posix()

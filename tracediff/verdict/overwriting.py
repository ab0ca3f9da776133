"""Nodes that write their result over their input, which the dump or a later node still needed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tracediff.core.dtypes import Array, Value
from tracediff.core.errors import OperatorError
from tracediff.core.scan import scan
from tracediff.core.source import Unjudgeable
from tracediff.verdict.case import Question
from tracediff.verdict.judge import is_shown_right
from tracediff.verdict.replay import Replay
from tracediff.verdict.rules import READ_NO_VALUES, rule_for

_VIEWS = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
# How many tensors are tried as a buffer's later contents.
_MOST_WRITERS = 8
# A relative L2 error. A dump this near to a later tensor of the trace may really be that tensor.
_ALIKE = 0.1


class Overwrite(NamedTuple):
    # The tensor whose buffer was written over, and the output of the first node to do so.
    lost: str
    writer: str
    # What the buffer held in the end.
    contents: Array


def read_overwritten(replay: Replay, question: Question) -> Overwrite | None:
    """The overwrite that explains a wrong node, if it is right for what the buffer held later.

    For example, a Relu works in place on x, and a later Add that needs x reads Relu(x).
    """
    steps = [question.index, *reversed(replay.region(question.index))]
    own = {*steps, *(inner for step in steps for inner in replay.undumped_inside(step))}

    def contents(name: str) -> Value:
        """The value of a result that was made before this node, and is right or undumped."""
        index = replay.producer[name]
        if index >= question.index or name in question.wrong:
            return None
        if held := replay.backend.find(name):
            return held.value
        if index in own:  # Its region and its bodies are blamed with it anyway.
            return None
        with suppress(OperatorError, Unjudgeable):
            return replay.supposing().run(index).outputs[0]
        return None

    for name in dict.fromkeys(name for step in steps for name in replay.nodes[step].reads):
        for overwrite in _possible_overwrites(replay, name, contents):
            supposed = replay.supposing(replaced={name: overwrite.contents})
            if overwrite.writer not in question.wrong and is_shown_right(supposed, question):
                return overwrite
    return None


def dumped_too_late(
    replay: Replay, question: Question, actual: Array, is_usual: bool
) -> Overwrite | None:
    """The overwrite that explains a wrong tensor, if the dump holds a reader's result instead.

    For example, a Relu works in place on a Conv's output, and the backend dumps both after the run.
    `is_usual` says that an earlier tensor of this dump was late too.
    """
    name, backend = question.name, replay.backend

    def contents(later: str) -> Value:
        """Before the first fault, the trace's values serve, so no later tensor need be read."""
        is_first = not question.wrong or set(question.wrong) == {name}
        if is_first and scan(backend.trace[later].reshape(actual.shape), actual).relative >= _ALIKE:
            return None
        return held.value if (held := backend.find(later)) else None

    for overwrite in _possible_overwrites(replay, name, contents):
        first = backend.find(overwrite.writer)
        if first is None or not np.array_equal(np.ravel(first.value), actual.ravel()):
            continue
        reader = Question(replay.producer[overwrite.writer], overwrite.writer)
        if not is_shown_right(replay.supposing(hidden={name}), reader):
            continue
        # A Relu is also right after a node that wrongly applies one, so that takes more evidence.
        uses = len(replay.readers[name]) + (name in backend.trace.outputs)
        is_proven = uses > 1 or not is_shown_right(replay, reader)
        if is_usual or is_proven or _happens_elsewhere(replay, reader.index):
            return overwrite
    return None


def _possible_overwrites(
    replay: Replay, name: str, contents: Callable[[str], Value]
) -> Iterator[Overwrite]:
    """The results that may lie in the tensor's buffer, directly or through views and each other."""
    trace = replay.backend.trace
    if name not in trace or not (info := trace.info(name)).is_tensor:
        return
    size = int(np.prod(info.shape))
    owner = name
    while owner in replay.producer and replay.nodes[replay.producer[owner]].op in _VIEWS:
        owner = replay.nodes[replay.producer[owner]].inputs[0]
    waiting: list[tuple[str, str | None]] = [(name, None)]
    waiting += [(owner, None)] * (owner != name and owner in trace)
    for buffer, first_writer in waiting:
        for index in replay.readers.get(buffer, ()):
            node = replay.nodes[index]
            made = node.outputs[0]
            if len(waiting) > _MOST_WRITERS:
                return
            if (
                made == name
                or made not in trace
                or node.op in READ_NO_VALUES
                or rule_for(node).is_product
            ):
                continue
            if trace.info(made).dtype != info.dtype or np.prod(trace.info(made).shape) != size:
                continue
            writer = first_writer if node.op in _VIEWS else first_writer or made
            waiting.append((made, writer))
            held = contents(made) if node.op not in _VIEWS else None
            if writer and isinstance(held, np.ndarray) and held.size == size:
                yield Overwrite(name, writer, held.reshape(info.shape))


def _happens_elsewhere(replay: Replay, index: int) -> bool:
    """Whether another such node's dumped input equals its output, though not in the trace."""
    backend, op = replay.backend, replay.nodes[index].op
    others = [node for at, node in enumerate(replay.nodes) if node.op == op and at != index]
    for node in others[:_MOST_WRITERS]:
        names = node.inputs[0], node.outputs[0]
        before, after = map(backend.find, names)
        are_equal = before and after and np.array_equal(before.value, after.value)
        if are_equal and not np.array_equal(*(backend.trace[name] for name in names)):
            return True
    return False

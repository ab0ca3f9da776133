"""Scanning the next large tensors in a second thread, while the walk is busy with this one.

Only time is at stake. The walk takes a scan from here only for the very array that it has read
itself, and an error here is met again when the walk gets to that tensor.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from tracediff.core.dtypes import Array, Value
from tracediff.core.scan import Scan, scan
from tracediff.core.source import Source
from tracediff.trace.reader import Trace

# In elements. For less, the two threads would only wait for each other.
_SMALLEST = 1 << 15
# A tensor that was scanned ahead stays mapped, and each map holds a file descriptor.
_MOST_TENSORS_AHEAD = 64
_MOST_ELEMENTS_AHEAD = 1 << 28


class _Task:
    def __init__(self, name: str, size: int) -> None:
        self.name, self.size = name, size
        self.is_done = threading.Event()
        self.result: tuple[Array, Scan] | None = None


class LookAhead:
    """Use it in a `with`. `names` are in the order in which the walk will ask for them."""

    def __init__(self, trace: Trace, source: Source, names: Iterable[str]) -> None:
        self._trace, self._source = trace, source
        sizes = ((name, math.prod(trace.info(name).shape)) for name in names)
        large = (_Task(name, size) for name, size in sizes if size >= _SMALLEST)
        self._waiting = deque(task for task in large if source.is_mapped(task.name))
        self._begun: deque[_Task] = deque()
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._names = {task.name for task in self._waiting}

    def __enter__(self) -> LookAhead:
        if len(self._waiting) > 1:
            self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._changed:
            self._waiting.clear()
            self._changed.notify()
        if self._thread.is_alive():
            self._thread.join()
        self._begun.clear()

    def reach(self, name: str) -> None:
        """Call it before reading a tensor. Instead of waiting for the other thread, this helps."""
        if name not in self._names:
            return
        with self._changed:
            for tasks in self._begun, self._waiting:
                while tasks and tasks[0].name != name:
                    tasks.popleft()
                if tasks:
                    break
            self._changed.notify()
        while not (self._begun and self._begun[0].is_done.is_set()):
            with self._changed:
                task = self._begin_next()
            if task:
                self._run(task)
            else:
                self._begun[0].is_done.wait()

    def scan_of(self, name: str, value: Value) -> Scan | None:
        """For the tensor that was reached last, unless a convention has changed its value."""
        result = self._begun[0].result if name in self._names else None
        return result[1] if result and result[0] is value else None

    def _work(self) -> None:
        while True:
            with self._changed:
                while not (task := self._begin_next()):
                    if not self._waiting:
                        return
                    self._changed.wait()
            self._run(task)

    def _begin_next(self) -> _Task | None:
        is_far_ahead = (
            len(self._begun) >= _MOST_TENSORS_AHEAD
            or sum(task.size for task in self._begun) >= _MOST_ELEMENTS_AHEAD
        )
        if is_far_ahead or not self._waiting:
            return None
        self._begun.append(self._waiting.popleft())
        return self._begun[-1]

    def _run(self, task: _Task) -> None:
        try:
            with suppress(Exception):
                actual, expected = self._source.peek(task.name), self._trace[task.name]
                if (actual.dtype, actual.shape) == (expected.dtype, expected.shape):
                    task.result = actual, scan(expected, actual)
        finally:
            task.is_done.set()

"""Telling a backend that hangs from one that is slow.

It hangs if all of its processes are idle for long, or if they compute for very long with no sign
of progress: no input or output, no new process and no change in memory. A compiler shows such
signs all the time, and a slow build is given time by the size of its model. A loop that allocates
would pass for progress, so it also hangs if it takes gigabytes for a tiny model.
"""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from tracediff.core.dtypes import Value
    from tracediff.models.model import Model

# Until a run has ended well, a backend may be idle, or busy with no progress, for so many seconds.
_FIRST_IDLE, _FIRST_BUSY = 30.0, 120.0
# After that the limits are multiples of its longest run. The first never grows past _FIRST_IDLE.
_IDLE_FACTOR, _BUSY_FACTOR = 4, 50
_LEAST_IDLE, _LEAST_BUSY = 3.0, 10.0
# Added to the busy limit, for debug builds: an unoptimised convolution takes about ten seconds
# for each megabyte of its operands.
_BUSY_PER_BYTE = 30 / 2**20
# While it has a connection open or waits for a lock, the work may be going on elsewhere.
_WAITING = 900.0
# Below this size, the time of a run does not depend on the model.
_SMALL = 2**16
# Less processor time than this is the ticking of idle threads.
_WORK = 0.05
# Once a backend has run, it may not grow by 3 GiB on a job of up to 256 KiB, even under --timeout.
_TINY, _MOST_GROWTH = 2**18, 3 * 2**30


class Patience:
    """How long to wait for one backend. A `timeout` in seconds replaces the limits on time."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._longest: float | None = None
        self._largest = _SMALL

    def learn(self, seconds: float, size: int) -> None:
        """Take note of a run that ended well, on a job of `size` bytes."""
        self._longest = max(self._longest or 0.0, seconds)
        self._largest = max(self._largest, size)

    def watch(self, pid: int, size: int) -> Watch:
        idle, busy = _FIRST_IDLE, _FIRST_BUSY
        if self._longest is not None:
            usual = self._longest * max(size / self._largest, 1)
            idle = min(max(_IDLE_FACTOR * usual, _LEAST_IDLE), idle)
            busy = max(_BUSY_FACTOR * usual, _LEAST_BUSY)
        growth = _MOST_GROWTH if self._longest is not None and size <= _TINY else math.inf
        return Watch(pid, self._timeout, idle, busy + _BUSY_PER_BYTE * size, growth)


def size_of(model: Model, feeds: Mapping[str, Value]) -> int:
    """The bytes of a model and its inputs, as a rough measure of the work."""
    weights = sum(path.stat().st_size for path in model.weight_files.values())
    return len(model.data) + weights + sum(getattr(feed, "nbytes", 0) for feed in feeds.values())


class _Sample(NamedTuple):
    processor_time: float
    is_runnable: bool
    memory: int
    # It changes as long as there is progress.
    state: list[tuple[int, ...]]


class Watch:
    """Watches a process and its descendants while they do one job."""

    def __init__(
        self, pid: int, timeout: float | None, idle: float, busy: float, growth: float
    ) -> None:
        self._pid, self._timeout, self._most_idle, self._most_busy = pid, timeout, idle, busy
        self._start = self._looked = time.monotonic()
        self._last = _Sample(0.0, False, 0, [])
        self._most_growth, self._least_memory = growth, math.inf
        self._worked_at = self._idle = self._busy = 0.0

    def hang(self) -> str | None:
        """A description of the hang, if there is one. Call this about twice a second."""
        now = time.monotonic()
        processes = _family(self._pid)
        sample, last = _sample(processes), self._last
        self._last = sample
        self._least_memory = min(self._least_memory, sample.memory)
        if (grown := sample.memory - self._least_memory) > self._most_growth:
            return f"kept taking memory, {grown / 2**30:.1f} GiB for a tiny model"
        if self._timeout is not None:
            is_late = now > self._start + self._timeout
            return f"timed out after {self._timeout:g} s" if is_late else None
        # A longer gap between looks means that the machine was suspended.
        passed, self._looked = min(now - self._looked, 1.0), now
        if sample.is_runnable or abs(sample.processor_time - self._worked_at) >= _WORK:
            self._idle, self._worked_at = 0.0, sample.processor_time
        else:
            self._idle += passed
        spent = min(sample.processor_time - last.processor_time, passed)
        self._busy = self._busy + spent if sample.state == last.state else 0.0
        if self._busy > self._most_busy:
            return f"computed for {self._most_busy:.0f} s with no sign of progress"
        if self._idle > self._most_idle:
            limit = _WAITING if _waits_for_another(processes) else self._most_idle
            return f"was idle for {limit:.0f} s" if self._idle > limit else None
        return None


def _family(pid: int) -> list[Any]:
    import psutil  # Most jobs are over before they are first looked at.

    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


def _sample(processes: list[Any]) -> _Sample:
    import psutil

    total, is_runnable, memory = 0.0, False, 0
    state: list[tuple[int, ...]] = []
    for process in processes:
        with suppress(psutil.Error), process.oneshot():
            total += sum(process.cpu_times()[:4])
            is_runnable |= process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
            resident = process.memory_info().rss
            memory += resident
            state.append((process.pid, resident))
            if hasattr(process, "io_counters"):  # macOS has none.
                state.append(tuple(process.io_counters()))
    # Only Linux tells a sleeping process from a running one.
    return _Sample(total, is_runnable and psutil.LINUX, memory, state)


def _waits_for_another(processes: list[Any]) -> bool:
    """As ssh and adb wait for a device, and cargo for another build in its folder."""
    import psutil

    with suppress(OSError):
        locks = (line.split() for line in Path("/proc/locks").read_text().splitlines())
        waiting = {fields[5] for fields in locks if fields[1] == "->"}
        if any(str(process.pid) in waiting for process in processes):
            return True
    for process in processes:
        with suppress(psutil.Error):
            if any(link.status == psutil.CONN_ESTABLISHED for link in process.net_connections()):
                return True
    return False

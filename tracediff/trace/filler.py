"""Writing bytes at known offsets of a file, while the caller computes on."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import BinaryIO

from tracediff.core.dtypes import Array

# Handing work to the other thread costs more than a small write, so those go in batches.
_BATCH_BYTES = 1 << 20
_MOST_PENDING_BYTES = 64 << 20
_SPARE_PIECE_BYTES = 16 << 20
# Linux caches a larger write in huge pages. A virtual machine has often handed those back to its
# host, and getting them again doubles the time of a recording.
_WRITTEN_AT_ONCE = 256 << 10


class BackgroundWriter:
    """All writes come from one thread: a file system would make a second one wait anyway."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._thread = ThreadPoolExecutor(1)
        self._batch: list[tuple[int, Array]] = []
        self._batch_bytes = 0
        self._newest = self._batch
        self._pending: deque[tuple[Future[None], int]] = deque()
        self._pending_bytes = 0
        self._spare_work: deque[tuple[int, Array]] = deque()

    def put(self, offset: int, array: Array) -> None:
        """The bytes must not change afterwards. Waits if too much memory is held for writing."""
        self._batch.append((offset, array))
        self._batch_bytes += array.nbytes
        if self._batch_bytes >= _BATCH_BYTES:
            self._submit()

    def put_when_idle(self, offset: int, data: Array) -> None:
        """For bytes that are in memory anyway, and must not hold up the rest."""
        step = _SPARE_PIECE_BYTES
        self._spare_work += (
            (offset + at, data[at : at + step]) for at in range(0, len(data), step)
        )
        self._submit()

    def compute(self, function: Callable[[memoryview], str], data: memoryview) -> Future[str]:
        """Other work for the writing thread."""
        return self._thread.submit(function, data)

    def finish(self) -> None:
        """Wait for every write, and raise the error of any."""
        self._submit()
        self._wait(-1)

    def close(self) -> None:
        self._spare_work.clear()
        self._thread.shutdown(cancel_futures=True)

    def _submit(self) -> None:
        self._newest = batch = self._batch
        self._wait(_MOST_PENDING_BYTES)
        self._pending.append((self._thread.submit(self._work, batch), self._batch_bytes))
        self._pending_bytes += self._batch_bytes
        self._batch, self._batch_bytes = [], 0

    def _wait(self, most_bytes: int) -> None:
        while self._pending and (self._pending_bytes > most_bytes or self._pending[0][0].done()):
            writing, held_bytes = self._pending.popleft()
            self._pending_bytes -= held_bytes
            writing.result()

    def _work(self, batch: list[tuple[int, Array]]) -> None:
        self._write(batch)
        while self._spare_work and batch is self._newest:
            self._write([self._spare_work.popleft()])

    def _write(self, batch: list[tuple[int, Array]]) -> None:
        for offset, array in batch:
            # ext4 then writes a third faster. The write itself reports a full disk.
            if array.nbytes >= _WRITTEN_AT_ONCE and hasattr(os, "posix_fallocate"):
                with suppress(OSError):
                    os.posix_fallocate(self._file.fileno(), offset, array.nbytes)
            self._file.seek(offset)
            for at in range(0, array.nbytes, _WRITTEN_AT_ONCE):
                self._file.write(array.data[at : at + _WRITTEN_AT_ONCE])
        batch.clear()

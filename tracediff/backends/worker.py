"""A process that hosts a runtime, as tracediff sees it."""

from __future__ import annotations

import json
import os
import queue
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from tracediff.backends.channel import receive, send
from tracediff.backends.child import LOOK_EVERY, Child
from tracediff.backends.failure import BackendFailure, with_last_words
from tracediff.backends.hangs import Watch
from tracediff.core.errors import TracediffError

# The worker finds modules where this process does.
_PROGRAM = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); "
    "from tracediff.backends.worker_main import serve; serve(*sys.argv[1:])"
)
# The seconds that a runtime gets to remove its temporary files.
_TIME_TO_END = 2
# A third or more of a large model's load is the kernel handing out fresh memory. This has glibc's
# malloc keep up to 2 GiB of what one model frees, for the next. Other C libraries ignore it.
_KEEP_MEMORY = ":".join(
    f"glibc.malloc.{setting}"
    for setting in (f"mmap_threshold={2**30}", f"trim_threshold={2**31}", f"top_pad={2**24}")
)


class Worker:
    """It ends with `close`, with this object or with this process, whichever is first."""

    def __init__(self, spec: str, keeps_memory: bool) -> None:
        self._folder = tempfile.mkdtemp(prefix="tracediff-")
        tunables = {"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", _KEEP_MEMORY)}
        command = [sys.executable, "-P", "-c", _PROGRAM, spec, self._folder]
        self._child = Child(
            [*command, json.dumps(sys.path, default=str)],
            tunables if keeps_memory else {},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._end = weakref.finalize(self, _end, self._child, self._folder)
        self.pid = self._child.process.pid
        self._unloaded: list[int] = []
        self._owes_a_reply = False
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        pipe = self._child.process.stdout
        threading.Thread(target=_pass_on, args=(pipe, self._replies), daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self._end.alive

    def close(self) -> None:
        """A worker that is still at work is killed, and an idle one may end by itself."""
        if self._owes_a_reply and self.is_alive:
            self._child.kill()
        self._end()

    def unload(self, number: int) -> None:
        """The session is dropped with the next request, which spares it a message of its own."""
        self._unloaded.append(number)

    def request(self, method: str, arguments: tuple[Any, ...]) -> None:
        """Have a method of the worker's Host called. `reply` waits for its result."""
        if not self.is_alive:
            return
        assert self._child.process.stdin
        unloaded, self._unloaded, self._owes_a_reply = self._unloaded, [], True
        # After an OSError it has died, as `reply` will find.
        with self._closing_on_errors(), suppress(OSError):
            send(self._child.process.stdin, (unloaded, method, arguments), self._folder)

    def reply(self, watch: Watch) -> Any:
        """Raises BackendFailure. After any failure but a refusal, the worker is gone."""
        if not self.is_alive:
            raise BackendFailure("crashed", "its process has ended")
        with self._closing_on_errors():
            reply = self._wait(watch)
            if isinstance(reply, BackendFailure) and reply.kind == "crashed":
                raise reply  # A panic may have left locks held and memory half written.
        self._owes_a_reply = False
        if isinstance(reply, TracediffError):
            raise reply
        return reply

    @contextmanager
    def _closing_on_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _wait(self, watch: Watch) -> Any:
        child = self._child
        while True:
            try:
                reply = self._replies.get(timeout=LOOK_EVERY)
            except queue.Empty:
                if not child.has_ended(0):
                    if hang := watch.hang():
                        child.kill()
                        raise BackendFailure("hung", with_last_words(hang, child.log())) from None
                    continue
                reply = EOFError()  # It has ended, but a process that it started holds the pipe.
            if isinstance(reply, EOFError):
                child.has_ended(_TIME_TO_END)
                child.kill()
                raise BackendFailure("crashed", with_last_words(child.ending, child.log()))
            if isinstance(reply, Exception) and not isinstance(reply, TracediffError):
                raise TracediffError(f"cannot read the runtime's outputs: {reply}. Return arrays.")
            child.forget_log()
            return reply


def _pass_on(pipe: IO[bytes], replies: queue.SimpleQueue[Any]) -> None:
    with pipe:
        try:
            while True:
                replies.put(receive(pipe))
        except Exception as error:
            replies.put(error)


def _end(child: Child, folder: str) -> None:
    assert child.process.stdin
    with suppress(OSError):
        child.process.stdin.close()
    if not child.has_ended(_TIME_TO_END):
        child.kill()
    shutil.rmtree(folder, ignore_errors=True)

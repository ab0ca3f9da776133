"""A process that hosts a runtime, as tracediff sees it."""

from __future__ import annotations

import json
import queue
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from contextlib import suppress
from typing import IO, Any

from tracediff.backends.channel import receive, send
from tracediff.backends.child import LOOK_EVERY, Child
from tracediff.backends.failure import BackendFailure, last_words
from tracediff.backends.hangs import Watch
from tracediff.core.errors import TracediffError

# The worker finds modules where this process does.
_PROGRAM = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); "
    "from tracediff.backends.worker_main import serve; serve(*sys.argv[1:])"
)
# The seconds that a runtime gets to remove its temporary files.
_TIME_TO_END = 2


class Worker:
    """It ends with `close`, with this object or with this process, whichever is first."""

    def __init__(self, spec: str) -> None:
        self._folder = tempfile.mkdtemp(prefix="tracediff-")
        command = [sys.executable, "-P", "-c", _PROGRAM, spec, self._folder]
        self._child = Child(
            [*command, json.dumps(sys.path, default=str)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.close = weakref.finalize(self, _end, self._child, self._folder)
        self.pid = self._child.process.pid
        # Sessions to drop. They go with the next call, which spares each a message of its own.
        self.unloaded: list[int] = []
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        pipe = self._child.process.stdout
        threading.Thread(target=_pass_on, args=(pipe, self._replies), daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self.close.alive

    def call(self, watch: Watch, method: str, *arguments: Any) -> Any:
        """Call a method of the Host. After any failure but a refusal, the worker is gone."""
        try:
            reply = self._ask(watch, (self.unloaded, method, arguments))
            self.unloaded.clear()
            if isinstance(reply, BackendFailure) and reply.kind == "crashed":
                raise reply  # A panic may have left locks held and memory half written.
        except BaseException:
            self._child.kill()
            self.close()
            raise
        if isinstance(reply, TracediffError):
            raise reply
        return reply

    def _ask(self, watch: Watch, request: Any) -> Any:
        child = self._child
        assert child.process.stdin
        with suppress(OSError):  # It has died, as the end of its replies shows.
            send(child.process.stdin, request, self._folder)
        while True:
            try:
                reply = self._replies.get(timeout=LOOK_EVERY)
            except queue.Empty:
                if not child.has_ended(0):
                    if how := watch.verdict():
                        child.kill()
                        raise BackendFailure("hung", self._with_last_words(how)) from None
                    continue
                reply = EOFError()  # A process that it started keeps the pipe open.
            if isinstance(reply, EOFError):
                child.has_ended(_TIME_TO_END)
                child.kill()
                raise BackendFailure("crashed", self._with_last_words(child.ending))
            if isinstance(reply, Exception) and not isinstance(reply, TracediffError):
                raise TracediffError(f"cannot read the runtime's outputs: {reply}. Return arrays.")
            child.forget_log()
            return reply

    def _with_last_words(self, ending: str) -> str:
        words = last_words(self._child.log())
        return f"it {ending}" + (f": {words}" if words else "")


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

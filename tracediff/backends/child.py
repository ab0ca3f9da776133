"""A backend's process: the end of its log, how it ended, and ending all that it started."""

from __future__ import annotations

import os
import signal
import subprocess
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import IO, Any

from tracediff.core.errors import TracediffError

# How often a running job is looked at, in seconds.
LOOK_EVERY = 0.5
# Room for a panic's message and the backtrace after it.
_LOG_BYTES = 2**16
# Rust's backtraces would not be shown. Capturing one for each error, even those that a runtime
# handles itself, can take several times as long as all its work.
_NO_BACKTRACES = {"RUST_BACKTRACE": "0", "RUST_LIB_BACKTRACE": "0"}
# What a shell's exit statuses mean.
_SHELL_ERRORS = {
    126: "the command names a program that cannot be run",
    127: "a program in it was not found",
}
# A shell reports a signal as this plus the signal's number.
_SHELL_SIGNALS = 128
_SIGNALS = {number.value: number.name for number in signal.Signals}
# Windows reports an access violation, and the like, as a status from here up.
_WINDOWS_CRASHES = 0xC0000000


class Child:
    """A process in a group of its own, which does not outlive this object.

    Its standard error is its log.
    """

    def __init__(
        self, command: str | Sequence[str], variables: Mapping[str, str], **options: Any
    ) -> None:
        """`variables` are added to this process's environment. `options` are those of Popen."""
        env = {**os.environ, **variables, **_NO_BACKTRACES}
        options |= {"stderr": subprocess.PIPE, "start_new_session": True, "env": env}
        # Ctrl-C does not reach a group of its own, and would lose the process if it interrupted
        # Popen. It interrupts only the main thread.
        started: Future[subprocess.Popen[bytes]] = Future()
        weakref.finalize(self, _kill_if_running, started)
        self._waiter = _thread(_start_and_wait, command, options, started)
        try:
            self.process = started.result()
        except (OSError, ValueError) as error:
            raise TracediffError(f"cannot start {command!r}: {error}.") from error
        self._log = bytearray()
        self._reader = _thread(_keep_tail, self.process.stderr, self._log)

    def has_ended(self, within: float) -> bool:
        self._waiter.join(within)
        return self.process.returncode is not None

    def kill(self) -> None:
        _kill_group(self.process)

    def forget_log(self) -> None:
        self._log.clear()

    def log(self) -> str:
        """The end of the log, once the process has ended."""
        # A server that it started, such as a compiler cache, may hold the pipe for good.
        self._reader.join(1)
        return bytes(self._log).decode(errors="replace")

    @property
    def died_of_a_signal(self) -> bool:
        status = self.process.returncode
        return status < 0 or status - _SHELL_SIGNALS in _SIGNALS or status >= _WINDOWS_CRASHES

    @property
    def ending(self) -> str:
        """Such as "exited with status 3"."""
        status = self.process.returncode
        if status < 0:
            return f"was killed by signal {_SIGNALS.get(-status, -status)}"
        meaning = _SHELL_ERRORS.get(status) or _SIGNALS.get(status - _SHELL_SIGNALS)
        return f"exited with status {status}{f' ({meaning})' if meaning else ''}"


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError):
        if os.name == "posix":
            os.killpg(process.pid, signal.SIGKILL)
        else:
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True)
    process.wait()


def _start_and_wait(
    command: str | Sequence[str], options: dict[str, Any], started: Future[subprocess.Popen[bytes]]
) -> None:
    """One thread does both: a process that asks to die with its parent dies with this thread."""
    if not started.set_running_or_notify_cancel():
        return
    try:
        process = subprocess.Popen(command, **options)
    except Exception as error:
        started.set_exception(error)
        return
    started.set_result(process)
    process.wait()  # With a time limit it polls, which can double the time of a short command.


def _kill_if_running(started: Future[subprocess.Popen[bytes]]) -> None:
    if not (started.cancel() or started.exception()) and started.result().returncode is None:
        _kill_group(started.result())


def _thread(target: Callable[..., object], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread


def _keep_tail(pipe: IO[bytes], tail: bytearray) -> None:
    with pipe:
        while data := os.read(pipe.fileno(), _LOG_BYTES):
            tail += data
            del tail[:-_LOG_BYTES]

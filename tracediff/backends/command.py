"""Running a backend's own command on a trace's model and inputs."""

from __future__ import annotations

import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from tracediff.core.errors import TracediffError
from tracediff.core.files import write_error, write_files
from tracediff.models.model import Model
from tracediff.models.places.export import DATA_SET, write_model_folder
from tracediff.models.places.folder import MODEL_FILE
from tracediff.trace.npy_folder import npy_files
from tracediff.trace.reader import Trace

_TAIL_BYTES = 8192
_TAIL_LINES = 40
_SECOND = 10**9
# How long a file system may give the same time to all writes: FAT's step, and a kernel's tick.
_COARSE_STEP = 2 * _SECOND
_FINE_STEP = _SECOND // 40
# What a shell's exit statuses mean.
_SHELL_ERRORS = {126: "a program in it cannot be run", 127: "a program in it was not found"}
_SHELL_SIGNALS = 128


@dataclass(frozen=True)
class CommandRun:
    dump: Path
    # For a dump at a fixed path: whether this run wrote the given file.
    fresh: Callable[[Path], bool] | None
    # If the command did not end well: a sentence, then the end of its standard error.
    failure: str | None


@contextmanager
def run_command(
    command: str,
    trace: Trace,
    dump: Path | None,
    timeout: float | None,
    model: Model | None = None,
) -> Iterator[CommandRun]:
    """Run a shell command to its end. Without `dump`, it gets a folder that lasts for the block.

    `model` stands in for the trace's own, which a golden trace lacks.
    """
    if not command.strip():
        raise TracediffError('--exec has no command. Write it in quotes: --exec "cargo run".')
    with tempfile.TemporaryDirectory(prefix="tracediff-", ignore_cleanup_errors=True) as temporary:
        scratch = Path(temporary).absolute()
        folder = scratch / "model"
        write_model_folder(folder, model or trace.model, trace.inputs, {})
        write_files(folder / DATA_SET, npy_files(trace.inputs)[0], force=False)
        fresh = _watch(dump) if dump else None
        dump = dump or scratch / "dump"
        # A path with a suffix may be a file that the backend has yet to write.
        if not dump.suffix and not dump.exists():
            try:
                dump.mkdir(parents=True)
            except OSError as error:
                raise write_error(dump, error) from error
        variables = {
            "TRACEDIFF_MODEL": str(folder / MODEL_FILE),
            "TRACEDIFF_INPUTS": str(folder / DATA_SET),
            "TRACEDIFF_DUMP": str(dump.absolute()),
        }
        status, stderr = _run(command, variables, timeout)
        failure = _failure(status, timeout)
        yield CommandRun(dump, fresh, failure and f"{failure}\n{stderr}".rstrip())


def _watch(dump: Path) -> Callable[[Path], bool]:
    """Tells the files written from now on by their times, touching none of them."""
    paths = [Path(root, name) for root, _, names in os.walk(dump) for name in names]
    before = set(filter(None, map(_stamp, [dump, *paths])))
    if before:
        # Wait until a write, even of the same bytes, must get a later time than any there now.
        whole_seconds = any(changed % _SECOND == 0 for changed, *_ in before)
        step = _FINE_STEP + (_COARSE_STEP if whole_seconds else 0)
        age = max(time.time_ns() - max(before)[0], 0)
        time.sleep(max(step - age, 0) / _SECOND)
    return lambda path: _stamp(path) not in before


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    # Copying can keep the time of modification, but not the time of the last change.
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino


def _run(command: str, variables: dict[str, str], timeout: float | None) -> tuple[int | None, str]:
    """The status, negative for a signal and None after a timeout, and the end of stderr."""
    try:
        process = subprocess.Popen(
            command,
            shell=True,
            bufsize=0,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        raise TracediffError(f"cannot start {command!r}: {error}.") from error
    tail = bytearray()
    reader = threading.Thread(target=_keep_tail, args=(process.stderr, tail), daemon=True)
    status = None
    try:
        reader.start()
        with suppress(subprocess.TimeoutExpired):
            status = process.wait(timeout)
    finally:
        if status is None:
            _kill_group(process)
    # A server that the command started, such as a compiler cache, may hold the pipe for good.
    reader.join(1)
    lines = bytes(tail).decode(errors="replace").rstrip().splitlines()
    return status, "\n".join(lines[-_TAIL_LINES:])


def _keep_tail(pipe: IO[bytes], tail: bytearray) -> None:
    with pipe:
        while data := pipe.read(1 << 16):
            tail += data
            del tail[:-_TAIL_BYTES]


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError):
        if os.name == "posix":
            os.killpg(process.pid, signal.SIGKILL)
        else:
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True)
    process.wait()


def _failure(status: int | None, timeout: float | None) -> str | None:
    if status == 0:
        return None
    if status is None:
        return f"The command timed out after {timeout:g} s and was killed."
    names = {number.value: number.name for number in signal.Signals}
    if status < 0:
        return f"The command was killed by signal {names.get(-status, -status)}."
    meaning = _SHELL_ERRORS.get(status) or names.get(status - _SHELL_SIGNALS)
    return f"The command exited with status {status}{f' ({meaning})' if meaning else ''}."

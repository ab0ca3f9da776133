"""Messages and progress on the terminal."""

from __future__ import annotations

import codecs
import io
import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TextIO

from tracediff.reports.text import printable

_QUIET_SECONDS = 1.0
_PLAIN_SIGNS = str.maketrans(
    {"✓": "+", "✗": "x", "≈": "~", "○": "o", "·": "-", "±": "+-", "…": "..."}
)


def prepare_streams() -> None:
    """Make printing safe where a stream is closed, or its encoding lacks a character."""
    codecs.register_error("plain", _plainly)
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:
            setattr(sys, name, io.StringIO())
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="plain")


def drop_unwritable_output() -> None:
    """Discard what cannot be written, or Python would retry at exit and end with status 120."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _plainly(error: Any) -> tuple[str, int]:
    text = error.object[error.start : error.end].translate(_PLAIN_SIGNS)
    return text.encode("ascii", "backslashreplace").decode(), error.end


def say(text: str, stream: TextIO | None = None) -> None:
    print("\n".join(map(printable, text.split("\n"))), file=stream or sys.stdout)


def say_error(text: str) -> None:
    with suppress(OSError):
        sys.stdout.flush()
    with suppress(OSError):
        say(f"error: {text}", sys.stderr)


def shell_line(words: list[str]) -> str:
    """A command as this system's shell takes it."""
    if os.name == "nt":
        from subprocess import list2cmdline

        return list2cmdline(words)
    return shlex.join(words)


def wants_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.getenv("TERM") != "dumb"


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """A bar on stderr that appears once a run has proved long. None unless that is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    start = time.monotonic()
    bars: list[Any] = []
    with ExitStack() as stack:

        def update(done: int, total: int) -> None:
            if not bars and done < total and time.monotonic() - start > _QUIET_SECONDS:
                from rich.console import Console
                from rich.progress import Progress

                bars.append(
                    stack.enter_context(Progress(console=Console(stderr=True), transient=True))
                )
                bars[0].add_task(label, total=total)
            if bars:
                bars[0].update(bars[0].task_ids[0], completed=done)
            if done == total:
                stack.close()

        yield update

"""Messages and progress on the terminal."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TextIO

from tracediff.reports.text import printable

_QUIET_SECONDS = 1.0


def say(text: str, stream: TextIO | None = None) -> None:
    print("\n".join(map(printable, text.split("\n"))), file=stream or sys.stdout)


def say_error(text: str) -> None:
    sys.stdout.flush()
    say(f"error: {text}", sys.stderr)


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

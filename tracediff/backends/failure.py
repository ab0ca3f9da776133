"""How a backend fails to run a model, and its last words."""

from __future__ import annotations

import re
from typing import Literal

from tracediff.core.errors import TracediffError

FailureKind = Literal["refused", "crashed", "hung"]

_LONGEST_QUOTE = 400
_LAST_LINES = 3
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
# The backtraces of Rust and of Python, each a heading and the indented lines under it, and
# Rust's numbered frames where a library prints them bare.
_BACKTRACE = re.compile(
    r"^[^\S\n]*(stack backtrace:|Traceback \(most recent call last\):)\r?\n(?:[ \t].*\n?)*"
    r"|^(?: {3}\d| {2}\d\d| \d{3}): .*\n?(?: +at .*\n?)*"
    r"|^note: .*(RUST_BACKTRACE|verbose backtrace).*\n?",
    re.IGNORECASE | re.MULTILINE,
)
# Without the thread's id, which differs from run to run.
_PANIC = re.compile(
    r"^thread .*? (panicked at .*(?:\n(?!note: |stack backtrace:|thread ).+){0,3})", re.MULTILINE
)
# Where cargo keeps the sources of crates.
_CRATES_FOLDER = re.compile(r"\S*[/\\]registry[/\\]src[/\\][^/\\]+[/\\]")


class BackendFailure(TracediffError):
    """A backend refused a model with an error of its own, crashed on it, or hung.

    `words` is one line: what became of it, and what it said last.
    """

    def __init__(self, kind: FailureKind, words: str, message: str | None = None) -> None:
        super().__init__(message or words)
        self.kind, self.words = kind, words

    def __reduce__(self) -> tuple[type, tuple[str, ...]]:
        return type(self), (self.kind, self.words, str(self))


def without_backtraces(log: str) -> str:
    return _BACKTRACE.sub("", _COLOURS.sub("", log)).rstrip()


def has_panicked(log: str) -> bool:
    return _PANIC.search(log) is not None


def last_words(log: str) -> str:
    """The first panic, since later ones follow from it, or else the last lines."""
    if panic := _PANIC.search(log):
        return one_line(_CRATES_FOLDER.sub("", panic[1]))
    log = without_backtraces(log)
    return one_line("\n".join([line for line in log.splitlines() if line.strip()][-_LAST_LINES:]))


def with_last_words(ending: str, log: str) -> str:
    """Such as "it exited with status 3: no such operator"."""
    words = last_words(log)
    return f"it {ending}: {words}" if words else f"it {ending}"


def one_line(text: str) -> str:
    """Both ends of a long text are kept: runtimes give the node first and the root cause last."""
    words = " ".join(text.partition("Stack backtrace:")[0].split())
    if len(words) > _LONGEST_QUOTE:
        return f"{words[: _LONGEST_QUOTE // 2]} ... {words[-_LONGEST_QUOTE // 2 :]}"
    return words

"""Wiping an earlier run's reports before anything can go wrong, even a mistyped flag.

This runs before the flags are parsed, and imports nothing that takes time.
"""

import os
from contextlib import suppress
from itertools import pairwise

_FLAGS = ("--json", "--html", "--junit")
_MARKS = (b'"passed":', b'"tracediff":', b"<testsuite", "· tracediff</title>".encode())


def wipe_earlier_reports(arguments: list[str]) -> list[tuple[str, str]]:
    """Empty each report that the arguments name. Gives their flags and paths."""
    named = [*pairwise(arguments), *(word.partition("=")[::2] for word in arguments)]
    wiped = []
    for flag, path in named:
        if flag in _FLAGS and _is_report(path):
            with suppress(OSError):  # A file that cannot be written to may still be replaced.
                os.truncate(path, 0)
            wiped.append((flag, path))
    return wiped


def _is_report(path: str) -> bool:
    """Whether a file is one of tracediff's reports. Others stay until the flags are checked."""
    try:
        if not os.path.isfile(path):
            return False
        with open(path, "rb") as file:
            head = file.read(4096)
    except OSError:
        return False
    return any(mark in head for mark in _MARKS)

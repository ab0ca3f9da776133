"""The files of --json, --html and --junit."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tracediff.core.errors import TracediffError, first_line
from tracediff.core.files import replacing, write_error

if TYPE_CHECKING:
    from tracediff.core.report import Report

_DATA_SUFFIXES = (".h5", ".onnx", ".npy", ".npz", ".pb", ".safetensors")


@dataclass(frozen=True)
class ReportFiles:
    json: Path | None = None
    html: Path | None = None
    junit: Path | None = None
    # The files that the command reads.
    reads: Sequence[str | Path | None] = ()

    def __post_init__(self) -> None:
        taken = {os.path.realpath(path) for path in self.reads if path}
        for flag, path in (("json", self.json), ("html", self.html), ("junit", self.junit)):
            if path is None:
                continue
            # `compare --json trace.h5 dump` would otherwise write the report over the trace.
            if path.is_dir() or path.suffix in _DATA_SUFFIXES or path == Path("-"):
                raise TracediffError(f"{path} is no place for a report. Write --{flag} FILE.")
            if os.path.realpath(path) in taken:
                raise TracediffError(f"{path} is named twice. Give --{flag} a file of its own.")
            taken.add(os.path.realpath(path))

    def write(self, report: Report) -> None:
        if self.json:
            from tracediff.reports.json_report import to_json

            write_text(self.json, to_json(report))
        if self.junit:
            from tracediff.reports.junit import to_junit

            write_text(self.junit, to_junit(report))
        if self.html:
            from tracediff.reports.html import to_html

            write_text(self.html, to_html(report))

    @contextmanager
    def recording_errors(self) -> Iterator[None]:
        """Report a run that could not compare, so that CI never reads an earlier run's pass."""
        try:
            yield
        except Exception as error:
            from tracediff.core.report import Report

            problem = str(error) if isinstance(error, TracediffError) else first_line(error)
            with suppress(TracediffError):
                self.write(Report("", "", "", problems=[problem]))
            raise


def write_text(path: Path, text: str) -> None:
    data = text.encode(errors="replace")
    if not path.is_symlink() and (path.is_file() or not path.exists()):
        with replacing(path) as partial:
            partial.write_bytes(data)
        return
    try:  # A link, a pipe or /dev/stdout must stay what it is.
        path.write_bytes(data)
    except OSError as error:
        raise write_error(path, error) from error

"""The files of --json, --html and --junit."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from tracediff.cli.console import say_error, shell_line
from tracediff.core.errors import TracediffError, first_line
from tracediff.core.files import replacing, write_error
from tracediff.core.light_dataclass import light_dataclass

if TYPE_CHECKING:
    from tracediff.core.probe_report import ProbeReport
    from tracediff.core.report import Report

_DATA_SUFFIXES = (".h5", ".onnx", ".npy", ".npz", ".pb", ".safetensors")
_STARTED, _CLOCK_AT_START = datetime.now().astimezone(), time.monotonic()


@light_dataclass
class ReportFiles:
    json: Path | None = None
    html: Path | None = None
    junit: Path | None = None
    # The files that the command reads.
    reads: Sequence[str | Path | None] = ()

    # For each flag, the module that has its function `to_FLAG`.
    _writers: ClassVar[dict[str, str]] = {
        "json": "tracediff.reports.json_report",
        "junit": "tracediff.reports.junit",
        "html": "tracediff.reports.html",
    }

    def __post_init__(self) -> None:
        taken = {os.path.realpath(path) for path in self.reads if path}
        for flag, path in self._paths.items():
            # `compare --json trace.h5 dump` would otherwise write the report over the trace.
            if path.is_dir() or _holds_data(path) or path == Path("-"):
                raise TracediffError(
                    f"a report cannot go to {path}. Give --{flag} a file of its own."
                )
            if os.path.realpath(path) in taken:
                raise TracediffError(f"{path} is named twice. Give --{flag} a file of its own.")
            taken.add(os.path.realpath(path))

    def publish(self, report: Report | ProbeReport, text: str) -> None:
        """Write the files, then print the report's text and its problems."""
        try:
            self._write(report)
        finally:  # A long run's verdict is worth having even if its file cannot be written.
            print(text.rstrip("\n"))
        for problem in report.problems:
            say_error(problem)

    def _write(self, report: Report | ProbeReport) -> None:
        """Write each file that can be written. If one cannot, the others say so too."""
        if errors := self._write_each(report):
            self._write_each(replace(report, problems=[*report.problems, str(errors[0])]))
            raise errors[0]

    def _write_each(self, report: Report | ProbeReport) -> list[TracediffError]:
        report.command = shell_line(["tracediff", *sys.argv[1:]])
        report.started, report.seconds = _STARTED, time.monotonic() - _CLOCK_AT_START
        errors = []
        for flag, path in self._paths.items():
            module, function = self._writers[flag], f"to_{flag}"
            try:
                _write_text(path, getattr(import_module(module), function)(report))
            except TracediffError as error:
                errors.append(error)
        return errors

    @property
    def _paths(self) -> dict[str, Path]:
        paths = {flag: getattr(self, flag) for flag in self._writers}
        return {flag: path for flag, path in paths.items() if path is not None}

    def write_problem(self, problem: str) -> None:
        from tracediff.core.report import Report

        self._write_each(Report("", "", "", problems=[problem]))

    @contextmanager
    def recording_errors(self) -> Iterator[None]:
        """Put the reason why a run could not compare into its files."""
        try:
            yield
        except Exception as error:
            if self._paths:
                self.write_problem(
                    str(error) if isinstance(error, TracediffError) else first_line(error)
                )
            raise


@light_dataclass
class ProbeFiles(ReportFiles):
    markdown: Path | None = None

    _writers: ClassVar[dict[str, str]] = dict.fromkeys(
        (*ReportFiles._writers, "markdown"), "tracediff.reports.probe_files"
    )

    def __post_init__(self) -> None:
        from tracediff.reports.probe_text import MARKDOWN_START

        super().__post_init__()
        if self.markdown and self.markdown.is_file():
            with self.markdown.open("rb") as file:
                start = file.read(len(MARKDOWN_START))
            if start not in (b"", MARKDOWN_START.encode()):
                raise TracediffError(
                    f"{self.markdown} holds other text than a probe's table. "
                    "Give --markdown a file of its own."
                )

    def write_problem(self, problem: str) -> None:
        from tracediff.core.probe_report import ProbeReport

        self._write_each(ProbeReport(None, problems=[problem]))


def mark_unfinished(reports: Iterable[tuple[str, str]]) -> None:
    """Write "not finished" into each (flag, path), so that a killed run leaves no old pass."""
    for flag, path in reports:
        with suppress(TracediffError):
            files = ReportFiles(**{flag.removeprefix("--"): Path(path)})  # type: ignore[arg-type]
            files.write_problem(
                "tracediff has not finished: it is still running, was stopped, or was given "
                "wrong arguments. See its output."
            )


def _holds_data(path: Path) -> bool:
    """Whether a file is one that tracediff reads: a manifest, a model's config, or a dump."""
    if path.suffix in _DATA_SUFFIXES:
        return True
    if path.suffix != ".json" or not os.path.isfile(path):
        return False
    from tracediff.models.places.folder import MANIFEST
    from tracediff.sources.dumps.listing import is_polygraphy

    is_config = path.name == "config.json" and any(path.parent.glob("*.onnx"))
    return path.name == MANIFEST or is_config or is_polygraphy(str(path))


def write_json(path: Path, fields: dict[str, Any]) -> None:
    from tracediff.reports.json_report import strict_json

    _write_text(path, strict_json(fields, indent=2) + "\n")


def _write_text(path: Path, text: str) -> None:
    data = text.encode(errors="replace")
    if not path.is_symlink() and (path.is_file() or not path.exists()):
        with replacing(path) as partial:
            partial.write_bytes(data)
        return
    try:  # A link, a pipe or /dev/stdout must stay what it is.
        path.write_bytes(data)
    except OSError as error:
        raise write_error(path, error) from error

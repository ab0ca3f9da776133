"""Running one loaded model many times, and judging each distinct result once."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np

from tracediff.backends.failure import BackendFailure
from tracediff.core.dtypes import Value, describe, is_string
from tracediff.core.report import BackendFault, Report
from tracediff.core.source import Unjudgeable
from tracediff.trace.reader import Trace
from tracediff.workflows.live.faults import add_faults

Tensors = TypeVar("Tensors", bound=Mapping[str, Value])


class Runs(Generic[Tensors]):
    """The verdicts of the runs of one model on one set of inputs. Runs are numbered from 1."""

    def __init__(self, judge: Callable[[Tensors], Report]) -> None:
        self._judge = judge
        self.count = self.wrong = 0
        self.first_wrong: int | None = None
        # The failure that ended the runs early.
        self.failure: BackendFailure | None = None
        # The tensors that were not the same, bit for bit, in every run.
        self._varying: set[str] = set()
        self._statuses: dict[bytes, int] = {}

    def add(self, tensors: Tensors) -> None:
        self.count += 1
        if self.count == 1:
            # A later run replaces this report if its own is worse.
            self.report = self._judge(tensors)
            self._first, status = tensors, self.report.exit_status
            self._first_status = status
        else:
            status = self._status_of_later(tensors)
        if status == 1:
            self.wrong += 1
            self.first_wrong = self.first_wrong or self.count

    def add_runs(self, run: Callable[[], Tensors], count: int) -> None:
        if count:
            _ = self._first_digests  # The next run may overwrite the files of the first.
        try:
            for _ in range(count):
                self.add(run())
        except BackendFailure as failure:
            self.failure = failure

    def repeats(self, tensors: Tensors) -> bool:
        """Whether a wrong run gave these very tensors."""
        return self._known_status(_digests(tensors)) == 1

    @property
    def tally(self) -> str:
        return (
            f"{self.wrong:,} of {self.count:,} runs went wrong; the first is run {self.first_wrong}"
        )

    @property
    def fault(self) -> BackendFault:
        assert self.failure
        words = f"in run {self.count + 1:,}, {self.failure.words}"
        return BackendFault(self.failure.kind, "repeated", (), words)

    def concluded(self, trace: Trace, how: str = "") -> Report:
        """The report, with what the runs show together."""
        report = self.report
        if self.failure:
            add_faults(report, [self.fault])
        elif self.count > 1:
            earliest = next((name for name in trace if name in self._varying), None)
            variation = "All were identical, bit for bit."
            if earliest is not None:
                node = trace.producers[earliest]
                variation = f"The earliest tensor that varies is {earliest!r}, from {node.label}."
            if self.wrong:
                report.failures.append(f"{self.tally}, which this report shows. {variation}")
            else:
                report.notes.append(f"None of {self.count:,} runs went wrong{how}. {variation}")
        return report

    @cached_property
    def _first_digests(self) -> dict[str, bytes]:
        """A single run needs none, and hashing takes longer than judging."""
        return _digests(self._first)

    def _known_status(self, digests: Mapping[str, bytes]) -> int | None:
        is_first = digests == self._first_digests
        return self._first_status if is_first else self._statuses.get(_key(digests))

    def _status_of_later(self, tensors: Tensors) -> int:
        digests = _digests(tensors)
        self._varying.update(name for name, _ in digests.items() ^ self._first_digests.items())
        if (status := self._known_status(digests)) is None:
            report = self._judge(tensors)
            status = self._statuses[_key(digests)] = report.exit_status
            if _badness(report) > _badness(self.report):
                self.report = report
        return status


def _key(digests: Mapping[str, bytes]) -> bytes:
    return hashlib.sha256(repr(sorted(digests.items())).encode()).digest()


def _digests(tensors: Mapping[str, Value]) -> dict[str, bytes]:
    digests = {}
    for name in tensors:
        with suppress(Unjudgeable):
            digests[name] = _digest(tensors[name])
    return digests


def _digest(value: Value) -> bytes:
    digest = hashlib.sha256(describe(value).encode())
    if isinstance(value, list):
        digest.update(b"".join(map(_digest, value)))
    elif not isinstance(value, np.ndarray):
        digest.update(repr(value).encode())
    elif is_string(value.dtype):
        digest.update(repr(value.tolist()).encode())
    else:
        digest.update(value.ravel().view(np.uint8).data)
    return digest.digest()


def _badness(report: Report) -> int:
    """A wrong run is worse than one that could not be judged, and that is worse than a pass."""
    return (0, 2, 1).index(report.exit_status)

"""Running one loaded model many times, and judging each distinct result once."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from tracediff.core.dtypes import Value, describe, is_string
from tracediff.core.report import Report

RunJudge = Callable[[Mapping[str, Value]], Report]


@dataclass
class Runs:
    """The verdicts of the runs of one model on one set of inputs. Runs are numbered from 1."""

    judge: RunJudge
    count: int = 0
    wrong: int = 0
    first_wrong: int | None = None
    # The tensors that were not the same, bit for bit, in every run.
    varying: set[str] = field(default_factory=set)
    _worst: Report | None = None
    _first: dict[str, bytes] = field(default_factory=dict)
    _statuses: dict[bytes, int] = field(default_factory=dict)

    @property
    def report(self) -> Report:
        """That of the first wrong run, else the first that could not be judged, else the first."""
        assert self._worst is not None
        return self._worst

    def add(self, tensors: Mapping[str, Value]) -> None:
        self.count += 1
        digests = _digests(tensors)
        if self.count == 1:
            self._first = digests
        self.varying.update(name for name, _ in digests.items() ^ self._first.items())
        key = _key(digests)
        if key not in self._statuses:
            report = self.judge(tensors)
            self._statuses[key] = report.exit_status
            if self._worst is None or _gravity(report) > _gravity(self._worst):
                self._worst = report
        if self._statuses[key] == 1:
            self.wrong += 1
            self.first_wrong = self.first_wrong or self.count

    def repeats(self, tensors: Mapping[str, Value]) -> bool:
        """Whether a wrong run gave these very tensors."""
        return self._statuses.get(_key(_digests(tensors))) == 1


def _key(digests: Mapping[str, bytes]) -> bytes:
    return hashlib.sha256(repr(sorted(digests.items())).encode()).digest()


def _digests(tensors: Mapping[str, Value]) -> dict[str, bytes]:
    return {name: _digest(value) for name, value in tensors.items()}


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


def _gravity(report: Report) -> int:
    return (0, 2, 1).index(report.exit_status)

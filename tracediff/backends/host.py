"""Calling a runtime's own functions, in whichever process it lives."""

from __future__ import annotations

import copy
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from tracediff.backends.failure import BackendFailure, FailureKind, one_line
from tracediff.backends.plug_in import LoadFunction, RunFunction
from tracediff.core.dtypes import Value
from tracediff.core.errors import TracediffError


class Timed(NamedTuple):
    """Some runs on one set of inputs."""

    outputs: list[dict[str, Value]]
    # The time of each run inside the runtime.
    seconds: list[float]
    # The seconds of all the runs together, copies included.
    wall: float


class Host:
    """Holds a runtime's loaded models by number. If `is_shared`, it is in tracediff's process."""

    def __init__(self, name: str, load: LoadFunction, is_shared: bool) -> None:
        self._name, self._load, self._is_shared = name, load, is_shared
        self._sessions: dict[int, RunFunction] = {}

    def load(self, number: int, path: str) -> float:
        """Load a model, and return the seconds that it took."""
        start = time.perf_counter()
        with self._catching():
            run = self._load(path)
        if not callable(run):
            raise TracediffError(
                f"{self._name} returned {type(run).__name__}. "
                "It must return a function `run(feeds)`."
            )
        self._sessions[number] = run
        return time.perf_counter() - start

    def run(self, number: int, feeds: Mapping[str, Value], count: int, in_flight: int) -> Timed:
        # Runtimes write to their inputs and reuse their outputs. A worker's single run needs no
        # copies, since its tensors are copied on their way in and out.
        copies = self._is_shared or count > 1

        def once(_: int) -> tuple[dict[str, Value], float]:
            own = {name: _owned(value, copies) for name, value in feeds.items()}
            with self._catching():
                start = time.perf_counter()
                outputs = self._sessions[number](own)
                seconds = time.perf_counter() - start
                if not isinstance(outputs, Mapping):
                    raise TracediffError(
                        f"the run function of {self._name} returned {type(outputs).__name__}. "
                        "It must return a dict of the graph's outputs by name."
                    )
                return {str(key): _owned(value, copies) for key, value in outputs.items()}, seconds

        start = time.perf_counter()
        if in_flight == 1:  # Some runtimes demand the thread that loaded the model.
            results = list(map(once, range(count)))
        else:
            from concurrent.futures import ThreadPoolExecutor

            with ThreadPoolExecutor(in_flight) as pool:
                results = list(pool.map(once, range(count)))
        wall = time.perf_counter() - start
        return Timed([outputs for outputs, _ in results], [took for _, took in results], wall)

    def unload(self, number: int) -> None:
        self._sessions.pop(number, None)

    @contextmanager
    def _catching(self) -> Iterator[None]:
        try:
            yield
        except (TracediffError, KeyboardInterrupt):
            raise
        except BaseException as error:
            if self._is_shared and _is_stop_signal(error):
                raise
            # pyo3 raises a Rust panic as a BaseException, so that it is not handled by accident.
            kind: FailureKind = "refused" if isinstance(error, Exception) else "crashed"
            raise BackendFailure(kind, f"{type(error).__name__}: {one_line(str(error))}") from error


def _is_stop_signal(error: BaseException) -> bool:
    """A handler of SIGTERM conventionally exits with 128 and the signal's number."""
    return isinstance(error, SystemExit) and isinstance(error.code, int) and error.code > 128


def _owned(value: Value, copies: bool) -> Value:
    if isinstance(value, list):
        return [_owned(item, copies) for item in value]
    if value is None or isinstance(value, dict):
        return copy.copy(value)
    array = np.asarray(value, order="C")
    # The pickle of a read-only array is read-only too, and some runtimes refuse those.
    return array.copy() if copies or not array.flags.writeable else array

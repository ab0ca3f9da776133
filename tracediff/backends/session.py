"""A model loaded into a runtime, whose failures become messages."""

from __future__ import annotations

import copy
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, ValueInfoProto

from tracediff.backends.decoys import decoy_feeds
from tracediff.backends.runtime import Runtime
from tracediff.core.dtypes import Value
from tracediff.core.errors import TracediffError
from tracediff.models.model import Model
from tracediff.models.splice import model_file

_LONGEST_QUOTE = 600


class RuntimeFailure(TracediffError):
    """A runtime could not load or run a model."""


class WarmUp(NamedTuple):
    seconds: list[float]
    # Those of the last run on other values. None if the model ran on no such values.
    outputs: dict[str, Value] | None


class Session:
    """One loaded model. `run` may be called from several threads if the runtime allows it."""

    def __init__(self, runtime: Runtime, path: Path, model_name: str) -> None:
        self.runtime = runtime
        self._model_name = model_name
        start = time.perf_counter()
        with self._quoting("load"):
            self._run = runtime.load(str(path))
        self.load_seconds = time.perf_counter() - start
        if not callable(self._run):
            raise TracediffError(
                f"{runtime.name} returned {type(self._run).__name__}. "
                "It must return a function `run(feeds)`."
            )

    def warm_up(self, feeds: Mapping[str, Value], runs: int = 0) -> WarmUp:
        """Run on other values than `feeds`: `runs` times, or as often as the runtime needs."""
        count = max(runs, self.runtime.warm_runs)
        decoys = decoy_feeds(feeds) if count else {}
        seconds, outputs = [], None
        try:
            for _ in range(count):
                outputs, took = self.timed_run(decoys)
                seconds.append(took)
        except RuntimeFailure:  # Shapes and lengths cannot be changed at will.
            return WarmUp([self.timed_run(feeds)[1] for _ in range(count)], None)
        return WarmUp(seconds, outputs)

    def run(self, feeds: Mapping[str, Value]) -> dict[str, Value]:
        return self.timed_run(feeds)[0]

    def timed_run(self, feeds: Mapping[str, Value]) -> tuple[dict[str, Value], float]:
        """The outputs, and the seconds spent in the runtime.

        Values are copied both ways: runtimes write to their inputs and reuse their outputs.
        """
        own = {name: _copied(value) for name, value in feeds.items()}
        with self._quoting("run"):
            start = time.perf_counter()
            outputs = self._run(own)
            seconds = time.perf_counter() - start
            if not isinstance(outputs, Mapping):
                raise TracediffError(
                    f"the run function of {self.runtime.name} returned {type(outputs).__name__}. "
                    "It must return a dict of the graph's outputs by name."
                )
            return {name: _copied(value) for name, value in outputs.items()}, seconds

    @contextmanager
    def _quoting(self, action: str) -> Iterator[None]:
        try:
            yield
        except TracediffError:
            raise
        except (Exception, SystemExit) as error:
            # Runtimes give the root cause last.
            words = " ".join(str(error).partition("Stack backtrace:")[0].split())
            if len(words) > _LONGEST_QUOTE:
                words = f"{words[: _LONGEST_QUOTE // 2]} ... {words[-_LONGEST_QUOTE // 2 :]}"
            raise RuntimeFailure(
                f"{self.runtime.name} cannot {action} {self._model_name}. "
                f"It says: {type(error).__name__}: {words}"
            ) from error


@contextmanager
def open_session(runtime: Runtime, model: Model, exposed: Sequence[str] = ()) -> Iterator[Session]:
    """Load `model` with the tensors in `exposed` as further graph outputs."""
    present = set(model.outputs)
    added = [name for name in dict.fromkeys(exposed) if name not in present]
    outputs = GraphProto(output=[ValueInfoProto(name=name) for name in added])
    # Some runtimes read the file as late as a run.
    with model_file(model, outputs) as path:
        yield Session(runtime, path, model.name)


def _copied(value: Value) -> Value:
    if isinstance(value, list):
        return [_copied(item) for item in value]
    if value is None or isinstance(value, dict):
        return copy.copy(value)
    return np.asarray(value).copy()

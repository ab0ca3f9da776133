"""A built-in runtime or a plug-in, as a Backend."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tracediff.backends.backend import Backend, Session
from tracediff.backends.failure import BackendFailure
from tracediff.backends.hangs import Patience, size_of
from tracediff.backends.host import Host, Timed
from tracediff.backends.outputs import Outputs
from tracediff.backends.plug_in import LoadFunction
from tracediff.backends.worker import Worker
from tracediff.core.dtypes import Value
from tracediff.sources.dumps.provenance import Provenance

if TYPE_CHECKING:
    from onnx import ValueInfoProto

    from tracediff.models.model import Model

_SESSION_NUMBERS = itertools.count()
_VERBS = {
    "refused": "cannot {}",
    "crashed": "crashed as it tried to {}",
    "hung": "hung as it tried to {}",
}


class Runtime(Backend):
    """It lives in a worker process, which is kept for many models and replaced after a crash.

    A `function` is called in this process instead, since it may close over anything here.
    """

    provenance = Provenance.RUNTIME

    def __init__(
        self,
        name: str,
        *,
        function: LoadFunction | None = None,
        timeout: float | None = None,
        warm_runs: int = 0,
    ) -> None:
        self.name, self.warm_runs = name, warm_runs
        self._patience = Patience(timeout)
        self._home = Host(name, function, is_shared=True) if function else Worker(name)

    @contextmanager
    def load(
        self, model: Model, exposed: Sequence[ValueInfoProto] = ()
    ) -> Iterator[RuntimeSession]:
        from onnx import GraphProto

        from tracediff.models.splice import model_file

        # Some runtimes read the file as late as a run.
        with model_file(model, GraphProto(output=exposed)) as path:
            if isinstance(self._home, Worker) and not self._home.is_alive:
                self._home = Worker(self.name)
            session = RuntimeSession(self.name, self._home, self._patience, model)
            session.load(str(path.absolute()))
            try:
                yield session
            finally:
                session.unload()

    def close(self) -> None:
        if isinstance(self._home, Worker):
            self._home.close()


class RuntimeSession(Session):
    def __init__(self, name: str, home: Host | Worker, patience: Patience, model: Model) -> None:
        self._name, self._home, self._patience, self._model = name, home, patience, model
        self._number = next(_SESSION_NUMBERS)
        self.load_seconds = 0.0

    def load(self, path: str) -> None:
        self.load_seconds = self._call("load", size_of(self._model, {}), path)

    def unload(self) -> None:
        if isinstance(self._home, Worker):
            self._home.unloaded.append(self._number)
        else:
            self._home.unload(self._number)

    def run(self, feeds: Mapping[str, Value]) -> Outputs:
        return Outputs(self.timed(feeds).outputs[0])

    def timed(self, feeds: Mapping[str, Value], count: int = 1, in_flight: int = 1) -> Timed:
        """Run `count` times, from `in_flight` threads, by the clock of the runtime's process."""
        size = size_of(self._model, feeds) * count
        timed: Timed = self._call("run", size, dict(feeds), count, in_flight)
        self._patience.learn(self.load_seconds + timed.wall, size)
        return timed

    def _call(self, action: str, size: int, *arguments: Any) -> Any:
        home = self._home
        try:
            if isinstance(home, Host):
                return getattr(home, action)(self._number, *arguments)
            if not home.is_alive:
                raise BackendFailure("crashed", "its process has ended")
            watch = self._patience.watch(home.pid, size)
            return home.call(watch, action, self._number, *arguments)
        except BackendFailure as failure:
            what = _VERBS[failure.kind].format(action)
            message = f"{self._name} {what} {self._model.name}: {failure.words}"
            raise BackendFailure(failure.kind, failure.words, message) from failure.__cause__

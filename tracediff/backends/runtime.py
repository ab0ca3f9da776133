"""A built-in runtime or a plug-in, as a Backend."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tracediff.backends.backend import Backend, Session
from tracediff.backends.failure import BackendFailure
from tracediff.backends.hangs import Patience, size_of
from tracediff.backends.host import Host, Timed
from tracediff.backends.model_files import ModelFiles, original_file
from tracediff.backends.outputs import Outputs
from tracediff.backends.plug_in import (
    BUILT_INS,
    LoadFunction,
    require_installed,
    split_spec,
    turn_off_telemetry,
)
from tracediff.backends.worker import Worker
from tracediff.core.dtypes import Value
from tracediff.sources.dumps.provenance import Provenance

if TYPE_CHECKING:
    from onnx import ValueInfoProto

    from tracediff.models.model import Model

_SESSION_NUMBERS = itertools.count()
_DEATHS_BEFORE_A_SPARE = 3
_FAILED_TO = {
    "refused": "cannot {}",
    "crashed": "crashed as it tried to {}",
    "hung": "hung as it tried to {}",
}


class Runtime(Backend):
    """A runtime in a worker process, which is kept for many models and replaced after a crash.

    The worker starts at once and imports the runtime in the background, so a wrong name or
    setting shows at the first load.

    Args:
        spec: The text after --runtime, or a `load` function. A function is called in this
            process, since it may close over anything here.
        timeout: The most seconds for one load or run.
        is_timed: Whether its speed is being measured, so that nothing may be done to improve it.
    """

    provenance = Provenance.RUNTIME

    def __init__(
        self, spec: str | LoadFunction, timeout: float | None = None, *, is_timed: bool = False
    ) -> None:
        turn_off_telemetry()
        self._patience, self._files = Patience(timeout), ModelFiles()
        self._is_timed, self._is_built_in = is_timed, False
        # The session that `preload` has begun to load.
        self._preloading: RuntimeSession | None = None
        self._deaths = 0
        self._spare: Worker | None = None
        self._home: Host | Worker
        if callable(spec):
            named = spec if hasattr(spec, "__qualname__") else type(spec)
            self.name = f"{named.__module__}:{named.__qualname__}"
            self._home = Host(self.name, spec, is_shared=True)
            return
        if built_in := BUILT_INS.get(split_spec(spec)[0]):
            require_installed(built_in)
            self.warm_runs, self._is_built_in = built_in.warm_runs, True
        self.name = spec
        self._home = self._new_worker()

    def preload(self, model: Model) -> None:
        """Only for a built-in runtime, since a load that is not wanted after all is killed."""
        if path := self._is_built_in and original_file(model):
            self._preloading = self._start_loading(model, path)

    @contextmanager
    def load(
        self, model: Model, exposed: Sequence[ValueInfoProto] = ()
    ) -> Iterator[RuntimeSession]:
        if not exposed and self._preloading and self._preloading.model is model:
            session, self._preloading = self._preloading, None
            with session:
                yield session
            return
        # Some runtimes read the file as late as a run.
        with self._file(model, exposed) as path, self._start_loading(model, path) as session:
            yield session

    def close(self) -> None:
        for worker in (self._home, self._spare):
            if isinstance(worker, Worker):
                worker.close()
        self._preloading, self._spare, self._deaths = None, None, 0

    def _new_worker(self) -> Worker:
        return Worker(self.name, keeps_memory=not self._is_timed)

    @property
    def _wants_a_spare(self) -> bool:
        """A runtime that crashes often, as in a probe, has its next worker started in advance.

        Not so a plug-in, whose import may take a device for itself.
        """
        return self._is_built_in and self._deaths >= _DEATHS_BEFORE_A_SPARE

    def _file(
        self, model: Model, exposed: Sequence[ValueInfoProto]
    ) -> AbstractContextManager[Path]:
        from onnx import GraphProto

        # A plug-in may write to the file or beside it, so it gets a copy of a trace's model.
        own = model.path or (self._is_built_in and original_file(model))
        if own and not exposed:
            return nullcontext(own)
        return self._files.written(model, GraphProto(output=exposed))

    def _start_loading(self, model: Model, path: Path) -> RuntimeSession:
        if isinstance(self._home, Worker):
            has_died = not self._home.is_alive
            if self._preloading or has_died:
                self._preloading = None
                self._home.close()
                self._deaths += has_died
                self._home = self._spare or self._new_worker()
                self._spare = self._new_worker() if self._wants_a_spare else None
        return RuntimeSession(self.name, self._home, self._patience, model, path)


class RuntimeSession(Session):
    """A worker begins to load the model at once. `with` waits for that, and unloads at its end."""

    def __init__(
        self, name: str, home: Host | Worker, patience: Patience, model: Model, path: Path
    ) -> None:
        self._name, self._home, self._patience, self.model = name, home, patience, model
        self._number = next(_SESSION_NUMBERS)
        self.load_seconds = 0.0
        self._request("load", str(path.absolute()))

    def __enter__(self) -> RuntimeSession:
        self.load_seconds = self._result(size_of(self.model, {}))
        return self

    def __exit__(self, *exception: object) -> None:
        self._home.unload(self._number)

    def run(self, feeds: Mapping[str, Value]) -> Outputs:
        return Outputs(self.timed(feeds).outputs[0])

    def timed(self, feeds: Mapping[str, Value], count: int = 1, in_flight: int = 1) -> Timed:
        """Run `count` times, from `in_flight` threads, by the clock of the runtime's process."""
        size = size_of(self.model, feeds) * count
        self._request("run", dict(feeds), count, in_flight)
        timed: Timed = self._result(size)
        self._patience.learn(self.load_seconds + timed.wall, size)
        return timed

    def _request(self, method: str, *arguments: Any) -> None:
        self._method, self._arguments = method, (self._number, *arguments)
        if isinstance(self._home, Worker):
            self._home.request(method, self._arguments)

    def _result(self, size: int) -> Any:
        """Of the last request. `size` stands for how long that may take."""
        home = self._home
        try:
            if isinstance(home, Host):
                return getattr(home, self._method)(*self._arguments)
            return home.reply(self._patience.watch(home.pid, size))
        except BackendFailure as failure:
            what = _FAILED_TO[failure.kind].format(self._method)
            message = f"{self._name} {what} {self.model.name}: {failure.words}"
            raise BackendFailure(failure.kind, failure.words, message) from failure.__cause__

"""A backend that keeps one model loaded from step to step, as a real generation does."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from onnx import ValueInfoProto

from tracediff.backends.backend import Backend, Session
from tracediff.backends.expose import with_open_sizes
from tracediff.backends.failure import BackendFailure
from tracediff.backends.outputs import Outputs
from tracediff.core.dtypes import Value
from tracediff.models.model import Model


class KeptSessions(Backend):
    """A backend whose sessions of `model` stay open, to test what it keeps from run to run.

    Any other model is loaded afresh.
    """

    def __init__(self, backend: Backend, model: Model) -> None:
        self._backend, self._model = backend, model
        self.name, self.provenance = backend.name, backend.provenance
        self.layout, self.warm_runs = backend.layout, backend.warm_runs
        # What the last run of `model` gave.
        self.latest: Outputs | None = None
        self._sessions: dict[tuple[str, ...], Session] = {}
        self._loaded = ExitStack()
        # False once it has refused exposed outputs without sizes. Each step then loads its own.
        self._takes_open_sizes = True

    @contextmanager
    def load(self, model: Model, exposed: Sequence[ValueInfoProto] = ()) -> Iterator[Session]:
        is_own = model is self._model
        try:
            with ExitStack() as stack:
                # A JIT is captured for one shape, so its sessions are not kept.
                session = self._kept(exposed) if is_own and not self.warm_runs else None
                session = session or stack.enter_context(self._backend.load(model, exposed))
                yield _WatchedSession(self, session, is_own)
        except BackendFailure as failure:
            self.note(failure)
            raise

    def note(self, failure: BackendFailure) -> None:
        """Forget the sessions after a crash or a hang, which ends the process that held them."""
        if failure.kind != "refused":
            self.close()

    def close(self) -> None:
        self._sessions.clear()
        self._loaded.close()

    def _kept(self, exposed: Sequence[ValueInfoProto]) -> Session | None:
        key = tuple(value.name for value in exposed)
        if key not in self._sessions and (self._takes_open_sizes or not exposed):
            try:
                loading = self._backend.load(self._model, list(map(with_open_sizes, exposed)))
                self._sessions[key] = self._loaded.enter_context(loading)
            except BackendFailure as failure:
                if not exposed:
                    raise
                self.note(failure)
                self._takes_open_sizes = False
        return self._sessions.get(key)


class _WatchedSession(Session):
    def __init__(self, owner: KeptSessions, session: Session, is_own: bool) -> None:
        self._owner, self._session, self._is_own = owner, session, is_own

    def run(self, feeds: Mapping[str, Value]) -> Outputs:
        try:
            outputs = self._session.run(feeds)
        except BackendFailure as failure:
            self._owner.note(failure)
            raise
        if self._is_own:
            self._owner.latest = outputs
        return outputs

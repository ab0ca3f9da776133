"""The one kind of backend: give it a model and inputs, and get outputs or a `BackendFailure`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import TYPE_CHECKING, Self

from tracediff.backends.decoys import decoy_feeds
from tracediff.backends.failure import BackendFailure
from tracediff.backends.outputs import Outputs
from tracediff.core.dtypes import Value
from tracediff.sources.dumps.provenance import Provenance

if TYPE_CHECKING:
    from onnx import ValueInfoProto

    from tracediff.backends.relu import ReluAnswer
    from tracediff.models.model import Model


class Session(ABC):
    """One loaded model. It is of no more use once it has crashed or hung."""

    @abstractmethod
    def run(self, feeds: Mapping[str, Value]) -> Outputs:
        """The graph's outputs, less those that the backend withholds. Raises BackendFailure."""


class Backend(ABC):
    """A built-in runtime, a plug-in or a command. It outlives any failure of a model."""

    name: str
    provenance: Provenance
    # The axis order of the files that do not show theirs, if the user gave it.
    layout: str | None = None
    # Warm-up runs that it needs first, as a JIT does to capture its kernels.
    warm_runs = 0
    # Whether the runs of a session share anything. Those of a command do not.
    keeps_state = True

    @abstractmethod
    def load(
        self, model: Model, exposed: Sequence[ValueInfoProto] = ()
    ) -> AbstractContextManager[Session]:
        """Load `model`, with `exposed` as further graph outputs. Raises BackendFailure."""

    def preload(self, model: Model) -> None:  # noqa: B027
        """A hint that `load(model)` is likely to come next, so that it may begin meanwhile."""

    @abstractmethod
    def close(self) -> None:
        """End any process that is kept. The next load starts another."""

    def run(
        self, model: Model, feeds: Mapping[str, Value], exposed: Sequence[ValueInfoProto] = ()
    ) -> Outputs:
        """Load a model and run it once."""
        with self.load(model, exposed) as session:
            self.warm_up(session, feeds)
            return session.run(feeds)

    def warm_up(self, session: Session, feeds: Mapping[str, Value]) -> None:
        """Warm up on other values, so that a JIT which keeps stale inputs is caught."""
        given: Mapping[str, Value] = decoy_feeds(feeds) if self.warm_runs else {}
        for _ in range(self.warm_runs):
            try:
                session.run(given)
            except BackendFailure as failure:  # Shapes and lengths cannot be changed at will.
                if failure.kind != "refused":
                    raise
                given = feeds
                session.run(given)

    @cached_property
    def relu_answer(self) -> ReluAnswer:
        from tracediff.backends.relu import ask_relu

        return ask_relu(self.run)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

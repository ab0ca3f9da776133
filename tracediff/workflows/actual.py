"""The ACTUAL side of a comparison, as the user named it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tracediff.core.errors import TracediffError
from tracediff.core.light_dataclass import light_dataclass
from tracediff.core.source import Source
from tracediff.sources.dumps.dump import Dump
from tracediff.sources.dumps.listing import Listing
from tracediff.sources.dumps.open import open_dump
from tracediff.sources.dumps.provenance import Provenance
from tracediff.trace.reader import Trace

if TYPE_CHECKING:
    from tracediff.backends.backend import Backend
    from tracediff.backends.plug_in import LoadFunction
    from tracediff.models.model import Model


@light_dataclass
class Actual:
    """Where the backend's tensors come from."""

    # A dump's path, a mapping of tensors, or a converted model; by default outputs/<name>/.
    place: Any = None
    runtime: str | LoadFunction | None = None
    repeat: int = 1
    command: str | None = None
    timeout: float | None = None
    names: Path | None = None
    layout: str | None = None

    def __post_init__(self) -> None:
        given = {"ACTUAL": self.place, "--runtime": self.runtime, "--exec": self.command}
        for name, value in given.items():
            if isinstance(value, str) and not value:
                raise TracediffError(f"{name} is empty. Name the backend, or leave it out.")
        is_dump = self.place is not None and not self.is_model
        if self.runtime and (self.command or is_dump):
            raise TracediffError("--runtime and a dump or --exec are two backends. Give one.")
        if self.command and self.is_model:
            raise TracediffError("--exec and a converted model are two backends. Give one.")
        if (self.names or self.layout) and (self.runtime or self.is_model):
            raise TracediffError("--names and --layout describe a dump. Here, leave them out.")
        is_live = bool(self.runtime or self.command)
        if self.repeat < 1:
            raise TracediffError(f"--repeat is {self.repeat}. Give a number of 1 or more.")
        if self.repeat != 1 and (not is_live or self.is_model):
            raise TracediffError("--repeat runs the model again. Give --runtime or --exec alone.")
        if self.timeout is not None and not (is_live and 0 < self.timeout < float("inf")):
            raise TracediffError(
                "--timeout limits --runtime or --exec. Give it seconds above zero."
            )

    @property
    def is_model(self) -> bool:
        if isinstance(self.place, str | os.PathLike):
            spec = os.fspath(self.place)
            return spec.lower().endswith(".onnx") or spec.startswith("hf:")
        return hasattr(self.place, "opset_import")

    def converted_model(self) -> Model | None:
        if not self.is_model:
            return None
        from tracediff.models.places.locate import locate_model

        return locate_model(self.place).model

    def backend(self) -> Backend | None:
        """The runtime or the command, if there is one."""
        if self.runtime:
            from tracediff.backends.runtime import Runtime

            return Runtime(self.runtime, self.timeout)
        if self.command:
            from tracediff.backends.command import Command

            place = None if self.place is None else Path(self.place)
            return Command(
                self.command,
                place=place,
                timeout=self.timeout,
                names=self.names,
                layout=self.layout,
            )
        return None

    def open_dump(
        self,
        place: Any,
        trace: Trace,
        fresh: Callable[[Path], bool] | None = None,
        earlier: Source | None = None,
    ) -> Dump:
        is_listed = isinstance(place, list) and place and isinstance(place[0], Listing)
        provenance = Provenance.COMMAND if self.command else Provenance.STORED
        return open_dump(
            place if is_listed else dump_place(place),
            trace,
            provenance=provenance,
            earlier=earlier,
            names=self.names,
            layout=self.layout,
            fresh=fresh,
        )


def dump_place(place: Any) -> Path | Mapping[str, Any]:
    if isinstance(place, list | tuple) and len(place) == 1 and isinstance(place[0], Mapping):
        return place[0]
    if not isinstance(place, Mapping | str | os.PathLike):
        raise TracediffError(
            f"ACTUAL is a {type(place).__name__}. Give a path, or a mapping from names to arrays."
        )
    return place if isinstance(place, Mapping) else Path(place)

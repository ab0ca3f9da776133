"""An --exec command, as a Backend: each run is a process, with files for its inputs and outputs."""

from __future__ import annotations

import copy
import os
import shutil
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from onnx import GraphProto, ValueInfoProto

from tracediff.backends.backend import Backend, Session
from tracediff.backends.child import LOOK_EVERY, Child
from tracediff.backends.failure import (
    BackendFailure,
    FailureKind,
    has_panicked,
    last_words,
    with_last_words,
    without_backtraces,
)
from tracediff.backends.hangs import Patience, size_of
from tracediff.backends.model_files import ModelFiles, ScratchFolder
from tracediff.backends.outputs import Outputs
from tracediff.backends.written import files_at, watching
from tracediff.core.dtypes import Value
from tracediff.core.errors import TracediffError
from tracediff.core.files import write_error, write_files
from tracediff.core.graph import plain_tensor_names
from tracediff.models.model import Model
from tracediff.models.places.export import DATA_SET, write_model_folder
from tracediff.models.places.folder import MODEL_FILE
from tracediff.models.rename import renamed
from tracediff.models.splice import spliced_model
from tracediff.sources.dumps.entry import Entry
from tracediff.sources.dumps.naming.pairing import Group
from tracediff.sources.dumps.naming.targets import Targets
from tracediff.sources.dumps.open import pair_command_dump
from tracediff.sources.dumps.provenance import Provenance
from tracediff.trace.npy_folder import npy_files

_LOG_LINES = 20


@dataclass
class CommandRun:
    """One process of a command. Its temporary files last as long as this object."""

    model: Model
    scratch: ScratchFolder
    dump: Path
    # For a dump at a fixed path: the files that this run wrote.
    written: set[Path] | None
    failure: BackendFailure | None

    def is_fresh(self, path: Path) -> bool:
        return self.written is None or path in self.written


class Command(Backend):
    """A shell command. `place` is the folder or file that it dumps to, if the user named one."""

    provenance = Provenance.COMMAND
    keeps_state = False

    def __init__(
        self,
        command: str,
        *,
        place: Path | None = None,
        timeout: float | None = None,
        names: Path | None = None,
        layout: str | None = None,
    ) -> None:
        if not command.strip():
            raise TracediffError('--exec has no command. Write it in quotes: --exec "cargo run".')
        self.name, self.layout = command, layout
        self._place, self._names = place, names
        self._patience, self._files = Patience(timeout), ModelFiles()
        # How many steps it is told to make, if it is one that generates by itself.
        self.steps = 1
        # Set for good once its file names have collided.
        self.needs_plain_names = False
        # Whether it accepts input_K.npy beside the named files. None until a run has shown that.
        self._takes_numbered: bool | None = None

    @contextmanager
    def load(self, model: Model, exposed: Sequence[ValueInfoProto] = ()) -> Iterator[Session]:
        yield _CommandSession(self, spliced_model(model, GraphProto(output=exposed)))

    def close(self) -> None:
        """No process is kept."""

    def execute(self, model: Model, feeds: Mapping[str, Value], keep: bool = False) -> CommandRun:
        """Run it on the model as it is. With `keep`, it is told to dump at the fixed place.

        Some commands feed every .npy file that they find, under that file's name, and so fail on
        input_K.npy. If the first run fails, a Relu shows whether to leave those files out.
        """
        run = self._execute(model, feeds, keep, self._takes_numbered is not False)
        if self._takes_numbered is not None:
            return run
        if not run.failure:
            self._takes_numbered = True
        elif run.failure.kind != "hung" and _numbered(model, feeds):
            _set_aside(run)
            self._takes_numbered = True
            if self.relu_answer.is_right:
                return run
            self._takes_numbered = False
            del self.relu_answer
            again = self._execute(model, feeds, keep, numbered=False)
            if not again.failure or self.relu_answer.is_right:
                return again
            self._takes_numbered = True
        return run

    def pair(self, run: CommandRun) -> dict[str, Group]:
        """The files of each tensor, by name or else by position."""
        model = run.model
        inputs = [value.name for value in model.inputs]
        sequences = (v.name for v in model.proto.graph.output if v.type.HasField("sequence_type"))
        targets = Targets(inputs, model.outputs, (), model.nodes, frozenset(sequences))
        return pair_command_dump(run.dump, targets, self._names, run.is_fresh)

    def outputs_of(self, run: CommandRun) -> tuple[dict[str, Entry], bool]:
        """The files of the graph's outputs, and whether the names of any collide."""
        _set_aside(run)
        groups = self.pair(run)
        wanted = {name: groups[name] for name in run.model.outputs if name in groups}
        entries = {name: group.entries[0] for name, group in wanted.items() if is_alone(group)}
        return entries, len(entries) < len(wanted)

    def _execute(
        self, model: Model, feeds: Mapping[str, Value], keep: bool, numbered: bool
    ) -> CommandRun:
        scratch = ScratchFolder()
        folder, own_dump = scratch.path / "model", scratch.path / "dump"
        bare = copy.copy(model)
        bare.weight_files = {}  # `weights_in` puts them there.
        write_model_folder(folder, bare, feeds, {})
        arrays = {**(_numbered(model, feeds) if numbered else {}), **feeds}
        write_files(folder / DATA_SET, npy_files(arrays)[0], force=False)
        own_dump.mkdir()
        dump = self._place if keep and self._place else own_dump
        # A path with a suffix may be a file that the backend has yet to write.
        if self._place and self._place.suffix and not self._place.is_dir():
            dump = dump if keep else own_dump / self._place.name
        elif not dump.exists():
            try:
                dump.mkdir(parents=True)
            except OSError as error:
                raise write_error(dump, error) from error
        variables = {
            "TRACEDIFF_MODEL": str(folder / MODEL_FILE),
            "TRACEDIFF_INPUTS": str(folder / DATA_SET),
            "TRACEDIFF_DUMP": str(dump.absolute()),
            "TRACEDIFF_STEPS": str(self.steps),
        }
        with self._files.weights_in(folder, model):
            given = set(files_at(folder))
            with watching(self._place) if self._place else nullcontext() as written:
                failure = self._run_to_its_end(variables, size_of(model, feeds))
        # What it wrote into the model's folder is part of its dump.
        for path in set(files_at(folder)) - given:
            if not (target := own_dump / path.relative_to(folder)).exists():
                os.renames(path, target)
        shutil.rmtree(folder, ignore_errors=True)
        if self._place and (written or not files_at(own_dump)):
            return CommandRun(model, scratch, self._place, written, failure)
        return CommandRun(model, scratch, own_dump, None, failure)

    def _run_to_its_end(self, variables: dict[str, str], size: int) -> BackendFailure | None:
        start = time.monotonic()
        child = Child(
            self.name,
            variables,
            shell=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
        )
        hang = None
        try:
            watch = self._patience.watch(child.process.pid, size)
            while not hang and not child.has_ended(LOOK_EVERY):
                hang = watch.hang()
        finally:
            if child.process.returncode is None:
                child.kill()
        if child.process.returncode == 0:
            self._patience.learn(time.monotonic() - start, size)
            return None
        log = child.log()
        has_crashed = child.died_of_a_signal or has_panicked(log)
        kind: FailureKind = "hung" if hang else "crashed" if has_crashed else "refused"
        ending = hang or child.ending
        said = last_words(log)
        is_telling = has_panicked(log) or (said and kind == "refused")
        words = said if is_telling else with_last_words(ending, log)
        lines = without_backtraces(log).splitlines()[-_LOG_LINES:]
        sentence = f"The command {ending}{' and was killed' if hang else ''}."
        return BackendFailure(kind, words, "\n".join([sentence, *lines]))


class _CommandSession(Session):
    def __init__(self, command: Command, model: Model) -> None:
        self._command, self._model = command, model

    def run(self, feeds: Mapping[str, Value]) -> Outputs:
        command, model = self._command, self._model
        names = misleading_names(model)
        if command.needs_plain_names:
            names |= plain_tensor_names(model.nodes)
        run = command.execute(
            renamed(model, names), {names.get(name, name): value for name, value in feeds.items()}
        )
        if run.failure:
            raise run.failure
        entries, collide = command.outputs_of(run)
        if collide and not command.needs_plain_names:
            command.needs_plain_names = True
            return self.run(feeds)
        if not entries:
            raise BackendFailure("refused", "it wrote none of the graph's outputs")
        own = {new: old for old, new in names.items()}
        return Outputs({own.get(name, name): one for name, one in entries.items()}, [run])


def is_alone(group: Group) -> bool:
    """Whether one file pairs with one tensor, so that no names have collided."""
    return len(group.tensors) == len(group.entries) == 1


def misleading_names(model: Model) -> dict[str, str]:
    """New names for tensors such as an `input_1` that is not the second input."""
    places = {f"input_{index}": value.name for index, value in enumerate(model.inputs)}
    places |= {f"output_{index}": name for index, name in enumerate(model.outputs)}
    names = [*places.values(), *(name for node in model.nodes for name in node.outputs)]
    return {name: name.replace("_", "_named_") for name in names if places.get(name, name) != name}


def _numbered(model: Model, feeds: Mapping[str, Value]) -> dict[str, Value]:
    """The inputs as `input_K`, less those that have such a name already."""
    values = {f"input_{index}": feeds[value.name] for index, value in enumerate(model.inputs)}
    return {name: value for name, value in values.items() if name not in feeds}


def _set_aside(run: CommandRun) -> None:
    """Copy what a run wrote at the fixed place, where the next run will overwrite it."""
    if run.written is None:
        return
    folder = run.dump.parent if run.dump.is_file() else run.dump
    aside = run.scratch.path / "kept"
    try:
        for path in run.written:
            target = aside / path.relative_to(folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target, follow_symlinks=False)
    except OSError as error:
        raise write_error(aside, error) from error
    run.dump, run.written = aside, None

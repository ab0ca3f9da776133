"""Getting a model and its external weights into files for a backend, with few copies."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from tracediff.core.files import write_error
from tracediff.models.storage.external import file_stamp, relative_location

if TYPE_CHECKING:
    from onnx import GraphProto

    from tracediff.models.model import Model


class ScratchFolder:
    """A temporary folder that is deleted when this object is."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="tracediff-")).absolute()
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


class ModelFiles:
    """Writes the models of one backend, each in a new folder.

    External weights must lie beside their model, and onnx and onnxruntime refuse links to them.
    So a weight file is copied once, and the copy is moved from each folder to the next.
    """

    def __init__(self) -> None:
        # The copies that no folder is using, by the file that each is a copy of.
        self._spares: dict[Path, Path] = {}

    @contextmanager
    def written(
        self, model: Model, added: GraphProto, dropped: Container[int] = ()
    ) -> Iterator[Path]:
        """A file of the model, changed as `spliced` does, that lasts for the block."""
        from tracediff.models.splice import spliced  # It imports onnx.

        with tempfile.TemporaryDirectory(prefix="tracediff-", ignore_cleanup_errors=True) as folder:
            path = Path(folder, "tracediff-model.onnx")
            try:
                with open(path, "wb") as file:
                    file.writelines(spliced(model.data, added, dropped))
            except OSError as error:
                raise write_error(path, error) from error
            with self.weights_in(path.parent, model):
                yield path

    @contextmanager
    def weights_in(self, folder: Path, model: Model) -> Iterator[None]:
        """The model's external weights lie in `folder` during the block."""
        sources = {folder / relative_location(n): path for n, path in model.weight_files.items()}
        for target, source in sources.items():
            try:
                target.parent.mkdir(parents=True, exist_ok=True)
                self._place(source, target)
            except OSError as error:
                raise write_error(target, error) from error
        try:
            yield
        finally:
            for target, source in sources.items():
                with suppress(OSError):  # The backend may have deleted it.
                    spare = self._shelf.path / str(target.stat().st_ino)
                    if source not in self._spares:
                        self._spares[source] = target.rename(spare)

    def _place(self, source: Path, target: Path) -> None:
        """A copy is dated as its source is, so a write to either of them shows."""
        status = source.stat()
        if spare := self._spares.pop(source, None):
            kept = spare.stat()
            if (kept.st_size, kept.st_mtime_ns) == (status.st_size, status.st_mtime_ns):
                spare.rename(target)
                return
            spare.unlink()
        shutil.copyfile(source, target)
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))

    @cached_property
    def _shelf(self) -> ScratchFolder:
        return ScratchFolder()


def original_file(model: Model) -> Path | None:
    """The file that a trace's model was recorded from, if a runtime can load it in a copy's place.

    It must be unchanged, with the recorded weights beside it as plain files.
    """
    path = model.recorded_from
    with suppress(OSError):
        if path and path.suffix == ".onnx" and file_stamp(path) == model.stamp:
            weights = model.weight_files.items()
            if all(_is_plainly(path.parent / relative_location(n), real) for n, real in weights):
                return path
    return None


def _is_plainly(path: Path, real: Path) -> bool:
    """Whether `path` is the file `real` itself, and no link to it."""
    return not path.is_symlink() and path.samefile(real) and path.stat().st_nlink == 1

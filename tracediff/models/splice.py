"""Changing a serialised model's inputs and outputs without parsing its weights."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path

from onnx import GraphProto, ModelProto

from tracediff.core.files import write_error
from tracediff.models.model import Model
from tracediff.models.storage.external import relative_location
from tracediff.models.storage.wire import field_header, fields_of


def spliced(
    model: memoryview, added: GraphProto, dropped: Container[int] = ()
) -> Iterator[bytes | memoryview]:
    """The model's bytes, with the graph's fields numbered in `dropped` out and `added`'s in."""
    extra = added.SerializeToString()
    for number, field, graph in fields_of(model):
        if number == ModelProto.GRAPH_FIELD_NUMBER:
            # A second graph field would do for protobuf, but tinygrad's parser keeps only the last.
            kept = [part for inner, part, _ in fields_of(graph) if inner not in dropped]
            yield field_header(number, sum(map(len, kept)) + len(extra))
            yield from (*kept, extra)
            extra = b""
        else:
            yield field


def spliced_model(model: Model, added: GraphProto, dropped: Container[int] = ()) -> Model:
    if not dropped and not added.ByteSize():
        return model
    data = memoryview(b"".join(spliced(model.data, added, dropped)))
    return Model(data, model.name, model.weight_files.__getitem__)


@contextmanager
def model_file(model: Model, added: GraphProto, dropped: Container[int] = ()) -> Iterator[Path]:
    """A file of the spliced model that lasts for the block: its own, if nothing changes."""
    if model.path and not dropped and not added.ByteSize():
        yield model.path
        return
    with tempfile.TemporaryDirectory(prefix="tracediff-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "tracediff-model.onnx")
        try:
            with open(path, "wb") as file:
                file.writelines(spliced(model.data, added, dropped))
            for location, source in model.weight_files.items():
                target = folder / relative_location(location)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, target)  # onnx and onnxruntime refuse links to weights.
        except OSError as error:
            raise write_error(path, error) from error
        yield path

"""Where a node was written, from what PyTorch's exporters leave in it."""

from __future__ import annotations

import re
from collections.abc import Iterable

from onnx import NodeProto

from tracediff.core.graph import SourceLocation
from tracediff.core.report import TensorResult
from tracediff.models.model import Model

# A Python traceback, outermost call first, as the dynamo exporter keeps it.
_FRAME = re.compile(r'^ *File "(.+)", line (\d{1,9})(?:, in .*)?(?:\n {4}(.+))?', re.MULTILINE)
# The TorchScript exporter's doc string, innermost call first.
_SCRIPT_FRAME = re.compile(r"^(.+\.py)\((\d{1,9})\): .*()$", re.MULTILINE)
# Every Linear comes to the same line of torch, which says nothing about the model.
_INSIDE_TORCH = re.compile(r"(^|[/\\])torch[/\\](nn|jit|onnx|export|fx|_\w+|functional\.py)")


def add_provenance(causes: Iterable[TensorResult], model: Model) -> None:
    for cause in causes:
        node = cause.node
        inner = node.definition and _provenance(NodeProto.FromString(node.definition))
        cause.provenance = inner or _provenance(model.proto.graph.node[node.position])


def _provenance(proto: NodeProto) -> SourceLocation | None:
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    # "path: class/path: class/.../node: aten operator", from the outermost module in.
    scopes = metadata.get("namespace", "").split("/")[:-1]
    module, _, kind = scopes[-1].partition(": ") if scopes else ("", "", "")
    frames = _FRAME.findall(metadata.get("pkg.torch.onnx.stack_trace", ""))[::-1]
    frames = frames or _SCRIPT_FRAME.findall(proto.doc_string)
    own = [frame for frame in frames if not _INSIDE_TORCH.search(frame[0])]
    if not (frames or kind):
        return None
    file, line, code = (own or frames or [("", "0", "")])[0]
    return SourceLocation(
        module or None, kind or None, file or None, int(line) or None, code or None
    )

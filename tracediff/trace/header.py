"""What a trace says about itself and its tensors."""

from __future__ import annotations

from binascii import a2b_base64, b2a_base64
from dataclasses import field
from typing import Any

from tracediff.core.graph import Node, TensorInfo
from tracediff.core.light_dataclass import light_dataclass
from tracediff.models.storage.external import WeightFile

TRACE_FORMAT = 2
FORMAT_ATTRIBUTE = "tracediff_format"


@light_dataclass
class Header:
    """The index of one run of a trace. Runs differ in `inputs` and from `notes` on."""

    name: str
    inputs: list[str]
    outputs: list[str]
    weights: dict[str, TensorInfo]
    # "reference", or the runtime that computed the tensors.
    producer: str = "reference"
    # A golden trace holds neither the model nor its intermediate tensors.
    outputs_only: bool = False
    # Where the model was, relative to the trace, and its digest if the trace does not hold it.
    model_path: str | None = None
    model_digest: str | None = None
    # The model file's stamp: while it is the same, the file need not be read to compare it.
    model_stamp: str | None = None
    weight_files: dict[str, WeightFile] = field(default_factory=dict)
    # For several runs: how each follows from the last, as the fields of a Generation, and the
    # names of their sets of inputs.
    generation: dict[str, Any] | None = None
    run_names: list[str] = field(default_factory=list)
    # What was chosen or guessed while recording, as sentences.
    notes: list[str] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    # In execution order, inputs first. Entry N describes /tensors/N.
    tensors: dict[str, TensorInfo] = field(default_factory=dict)
    # With the rest, plain nodes are replayed without parsing the model. They are copies in base64
    # of small weights, the places of others in /model, and what onnx's schemas would tell.
    small_weights: dict[str, str] = field(default_factory=dict)
    weight_offsets: dict[str, int] = field(default_factory=dict)
    opset: int = 0
    default_attributes: dict[str, dict[str, Any]] = field(default_factory=dict)

    def to_fields(self) -> dict[str, Any]:
        # Iterations of a loop share their definitions.
        definitions: dict[bytes, int] = {}
        nodes = [
            (*node[:-1], definitions.setdefault(node.definition, len(definitions)))
            for node in self.nodes
        ]
        return vars(self) | {
            "nodes": nodes,
            "definitions": [
                b2a_base64(definition, newline=False).decode() for definition in definitions
            ],
            "tensors": [(name, *info) for name, info in self.tensors.items()],
        }

    @classmethod
    def from_fields(cls, index: dict[str, Any]) -> Header:
        fields = {key: value for key, value in index.items() if key in cls.__dataclass_fields__}
        definitions = [a2b_base64(definition) for definition in index["definitions"]]
        fields["nodes"] = [
            Node(
                name, op, domain, tuple(inputs), tuple(outputs), attributes,
                position, tuple(captures), scope, definitions[definition],
            )
            for name, op, domain, inputs, outputs, attributes, position, captures, scope, definition
            in fields["nodes"]
        ]  # fmt: skip
        fields["tensors"] = {
            name: TensorInfo(dtype, tuple(shape)) for name, dtype, shape in fields["tensors"]
        }
        fields["weights"] = {
            name: TensorInfo(dtype, tuple(shape))
            for name, (dtype, shape) in fields["weights"].items()
        }
        fields["weight_files"] = {
            location: WeightFile(*entry) for location, entry in fields["weight_files"].items()
        }
        return cls(**fields)

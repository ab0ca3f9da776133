"""Getting a model's intermediate tensors out of a runtime."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from onnx import ValueInfoProto, helper, shape_inference

from tracediff.backends.backend import Backend
from tracediff.core.dtypes import Value, dtype_named
from tracediff.core.errors import TracediffError
from tracediff.models.cut import optional_names
from tracediff.models.model import Model
from tracediff.trace.reader import Trace

if TYPE_CHECKING:
    from tracediff.reference.evaluator import Visit
    from tracediff.reference.recording import Producer

# The sizes of their outputs depend on values, and so on a backend's rounding.
_SIZED_BY_VALUES = frozenset(("Compress", "NonMaxSuppression", "NonZero", "Unique"))


def tensor_names(model: Model) -> list[str]:
    """What the main graph's nodes make, in execution order."""
    return [name for node in model.nodes for name in node.outputs if name]


def exposed_outputs(
    model: Model, names: Sequence[str], trace: Trace | None = None
) -> list[ValueInfoProto]:
    """The graph outputs to add for `names`, with their types and shapes: many backends need them.

    They come from the model's trace, or else from shape inference, as far as that goes.
    """
    present = set(model.outputs)
    added = [name for name in dict.fromkeys(names) if name not in present]
    known = {}
    if trace is not None:
        unsure: set[str] = set()
        for node in model.nodes:
            if node.op in _SIZED_BY_VALUES or not unsure.isdisjoint(node.reads):
                unsure.update(node.outputs)
        optionals = optional_names(model)
        for name in added:
            if name in trace and name not in optionals and (info := trace.info(name)).is_tensor:
                element = helper.np_dtype_to_tensor_dtype(dtype_named(info.dtype))
                shape = [None] * len(info.shape) if name in unsure else info.shape
                known[name] = helper.make_tensor_value_info(name, element, shape)
    if len(known) < len(added):
        with suppress(shape_inference.InferenceError):
            inferred = shape_inference.infer_shapes(model.proto).graph.value_info
            known = {value.name: value for value in inferred} | known
    return [known.get(name) or ValueInfoProto(name=name) for name in added]


def with_open_sizes(value: ValueInfoProto) -> ValueInfoProto:
    """An exposed output for a session that will run on several shapes."""
    opened = ValueInfoProto.FromString(value.SerializeToString())
    for size in opened.type.tensor_type.shape.dim:
        size.Clear()
    return opened


def run_exposed(
    backend: Backend, model: Model, feeds: Mapping[str, Value], names: Sequence[str] | None = None
) -> dict[str, Value]:
    """The graph's outputs and `names` (by default, every tensor), less what the backend withholds.

    With no names, the model runs untouched.
    """
    exposed = exposed_outputs(model, tensor_names(model) if names is None else names)
    return dict(backend.run(model, feeds, exposed))


def runtime_producer(runtime: Backend, model: Model, *, outputs_only: bool = False) -> Producer:
    """Records a runtime's tensors. With `outputs_only` it runs the model untouched.

    A trace has no gaps, so the reference computes an inner tensor that the runtime withholds,
    from the runtime's own inputs to that node.
    """
    from tracediff.reference.evaluator import Reference

    def produce(feeds: Mapping[str, Value], visit: Visit) -> None:
        tensors = run_exposed(runtime, model, feeds, () if outputs_only else None)
        for name in model.outputs:
            if name not in tensors:
                raise TracediffError(
                    f"{runtime.name} did not return the output {name!r}. Record without --runtime."
                )
        values = ChainMap(tensors, dict(feeds), model.weights)  # type: ignore[arg-type]
        reference = Reference(model)
        for node in model.nodes:
            inputs = [values.get(name) for name in node.inputs]
            if not outputs_only and any(name not in tensors for name in node.outputs if name):
                made = reference.run_node(node, inputs, [values[name] for name in node.captures])
                for name, value in zip(node.outputs, made, strict=True):
                    if name:
                        tensors.setdefault(name, value)
            visit(node, inputs, [tensors.get(name) for name in node.outputs])

    return produce

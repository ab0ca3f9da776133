"""Getting a model's intermediate tensors out of a runtime."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence

from tracediff.backends.runtime import Runtime
from tracediff.backends.session import open_session
from tracediff.core.dtypes import Value
from tracediff.core.errors import TracediffError
from tracediff.models.model import Model
from tracediff.reference.evaluator import Reference, Visit
from tracediff.reference.recording import Producer


def tensor_names(model: Model) -> list[str]:
    """What the main graph's nodes make, in execution order."""
    return [name for node in model.nodes for name in node.outputs if name]


def run_exposed(
    runtime: Runtime, model: Model, feeds: Mapping[str, Value], names: Sequence[str] | None = None
) -> dict[str, Value]:
    """The graph's outputs and `names` (by default, every tensor), less what the runtime withholds.

    With no names, the model runs untouched.
    """
    with open_session(runtime, model, tensor_names(model) if names is None else names) as session:
        session.warm_up(feeds)
        return session.run(feeds)


def runtime_producer(runtime: Runtime, model: Model, *, outputs_only: bool = False) -> Producer:
    """Records a runtime's tensors. With `outputs_only` it runs the model untouched.

    A trace has no gaps, so the reference computes an inner tensor that the runtime withholds,
    from the runtime's own inputs to that node.
    """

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

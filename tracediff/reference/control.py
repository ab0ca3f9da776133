"""If, Loop, Scan and SequenceMap."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import repeat

import numpy as np
from onnx import NodeProto, ValueInfoProto

from tracediff.core.dtypes import Array, Value
from tracediff.reference import limits
from tracediff.reference.body import Body, MakeProgram, fixed_flag
from tracediff.reference.element_types import numbered_type
from tracediff.reference.ops.gather import gather, gather_nd
from tracediff.reference.program import Computation, Invocation, NamedValue, RunState
from tracediff.reference.schemas import attributes_of
from tracediff.reference.scopes import BODIES

# After this many iterations, a loop with no small trip count is tried unrecorded, to see if it
# ends.
_LONG_LOOP = 1000


def control_computation(
    proto: NodeProto, name: str, opset: int, compile: MakeProgram
) -> Computation:
    attributes = attributes_of(proto, opset)
    for key in BODIES[proto.op_type]:
        if key not in attributes:
            raise ValueError(f"it has no {key}")
        attributes[key] = Body(proto, f"{name}/{key}", attributes[key], compile)
    scan = _scan if opset >= 9 else _scan_batches
    run = {"If": _if, "Loop": _loop, "Scan": scan, "SequenceMap": _sequence_map}[proto.op_type]

    def compute(inputs: Sequence[Value], invocation: Invocation) -> Sequence[Value]:
        return run(invocation, *map(NamedValue, invocation.node.inputs, inputs), **attributes)  # type: ignore[operator]

    return compute


def _if(
    invocation: Invocation, condition: NamedValue, *, then_branch: Body, else_branch: Body
) -> list[Value]:
    body = then_branch if condition.value.item() else else_branch
    return _values(body.run(body.scope(invocation), body.enter(invocation)))


def _loop(invocation: Invocation, *inputs: NamedValue, body: Body) -> list[Value]:
    trips, condition = (*inputs, NamedValue("", None), NamedValue("", None))[:2]
    state = list(inputs[2:])
    body.expect_inputs(2 + len(state))
    counter_name, condition_name, *state_names = body.inputs
    most = math.inf if trips.value is None else trips.value.item()
    # A trip count alone makes a for loop, which ignores the condition that its body computes.
    counted = condition.value is None and trips.value is not None
    going = condition.value is None or bool(condition.value.item())
    flag = fixed_flag(body.graph, body.graph.output[0].name)
    if going and (counted or flag in (True, condition_name)):
        _refuse_too_many(invocation, body, most)

    shared, iteration = body.enter(invocation), 0
    steps: list[list[Value]] = []
    while going and iteration < most:
        if iteration == limits.MOST_ITERATIONS:
            raise limits.too_many_iterations(_label(invocation))
        if iteration == _LONG_LOOP and most > limits.MOST_ITERATIONS and invocation.run.visit:
            # Unrecorded, an endless loop meets the limit much sooner, and fills no disk.
            _loop(invocation._replace(run=RunState(None)), *inputs, body=body)
        scope = body.scope(invocation, iteration)
        fed = [scope.constant(counter_name, _as_declared(iteration, body.graph.input[0]))]
        if condition.value is None:
            fed.append(scope.constant(condition_name, _as_declared(True, body.graph.input[1])))
        else:
            fed.append(scope.identity(condition_name, condition))
        condition, *results = body.run(
            scope, shared, [*fed, *map(scope.identity, state_names, state)]
        )
        state = results[: len(state)]
        steps.append(_values(results[len(state) :]))
        going = counted or bool(condition.value.item())
        iteration += 1
    if steps:
        return _values(state) + _stacked(steps)
    first = [np.array(0, np.int64), np.array(True), *_values(state)]
    return _values(state) + _no_steps(invocation, body, first, 1 + len(state))


def _scan(
    invocation: Invocation,
    *inputs: NamedValue,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    body.expect_inputs(len(inputs))
    count = len(inputs) - num_scan_inputs
    state = list(inputs[:count])
    scanned = list(
        zip(
            body.inputs[count:],
            inputs[count:],
            scan_input_axes or repeat(0),
            scan_input_directions or repeat(0),
            strict=False,
        )
    )
    length = _common_length([x.value.shape[axis] for _, x, axis, _ in scanned])
    _refuse_too_many(invocation, body, length)
    shared, steps = body.enter(invocation), []
    for step in range(length):
        scope = body.scope(invocation, step)
        fed = list(map(scope.identity, body.inputs, state))
        for name, x, axis, backward in scanned:
            index = length - 1 - step if backward else step
            fed.append(scope.part(name, x, index, gather, "Gather", axis=axis))
        results = body.run(scope, shared, fed)
        state = results[:count]
        steps.append(_values(results[count:]))
    if steps:
        outputs = _stacked(steps)
    else:
        slices = [np.zeros(np.delete(x.value.shape, a), x.value.dtype) for _, x, a, _ in scanned]
        outputs = _no_steps(invocation, body, _values(state) + slices, count)
    layout = zip(
        outputs, scan_output_axes or repeat(0), scan_output_directions or repeat(0), strict=False
    )
    return _values(state) + [
        np.moveaxis(y[::-1] if backward else y, 0, axis) for y, axis, backward in layout
    ]


def _scan_batches(
    invocation: Invocation,
    lengths: NamedValue,
    *inputs: NamedValue,
    body: Body,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> list[Value]:
    """Scan 8: axis 0 is a batch, and each entry has a length of its own along axis 1."""
    body.expect_inputs(len(inputs))
    count = len(inputs) - num_scan_inputs
    batch = _common_length([len(x.value) for x in inputs])
    longest = _common_length([x.value.shape[1] for x in inputs[count:]])
    _refuse_too_many(invocation, body, batch * longest)
    shared, finals, steps = body.enter(invocation), [], {}
    for entry in range(batch):
        scope = body.scope(invocation, entry)
        state = [
            scope.part(name, x, entry, gather, "Gather")
            for name, x in zip(body.inputs, inputs[:count], strict=False)
        ]
        length = longest if lengths.value is None else int(lengths.value[entry])
        for step in range(length):
            scope = body.scope(invocation, f"{entry},{step}")
            fed = list(map(scope.identity, body.inputs, state))
            for name, x, backward in zip(
                body.inputs[count:], inputs[count:], directions or repeat(0), strict=False
            ):
                index = [entry, length - 1 - step if backward else step]
                fed.append(scope.part(name, x, index, gather_nd, "GatherND"))
            results = body.run(scope, shared, fed)
            state, steps[entry, step] = results[:count], _values(results[count:])
        finals.append(_values(state))
    if not steps:
        raise ValueError("all of its sequences are empty")
    outputs = []
    for stacked in _stacked(list(steps.values())):
        outputs.append(np.zeros((batch, longest, *stacked.shape[1:]), stacked.dtype))
        outputs[-1][tuple(zip(*steps, strict=True))] = stacked
    return _stacked(finals) + outputs


def _sequence_map(invocation: Invocation, *inputs: NamedValue, body: Body) -> list[Value]:
    body.expect_inputs(len(inputs))
    length = _common_length([len(x.value) for x in inputs if isinstance(x.value, list)])
    _refuse_too_many(invocation, body, length)
    shared = body.enter(invocation)
    outputs: list[list[Value]] = [[] for _ in body.graph.output]
    for index in range(length):
        scope = body.scope(invocation, index)
        fed = [
            scope.part(name, x, index, list.__getitem__, "SequenceAt")
            if isinstance(x.value, list)
            else scope.identity(name, x)
            for name, x in zip(body.inputs, inputs, strict=True)
        ]
        for sequence, result in zip(outputs, body.run(scope, shared, fed), strict=True):
            sequence.append(result.value)
    return outputs


def _refuse_too_many(invocation: Invocation, body: Body, iterations: float) -> None:
    if iterations > limits.MOST_ITERATIONS:
        raise limits.too_many_iterations(_label(invocation))
    if iterations * len(body.graph.node) > limits.MOST_INNER_NODES:
        raise limits.too_many_inner_nodes(_label(invocation))


def _no_steps(
    invocation: Invocation, body: Body, first_inputs: Sequence[Value], skipped: int
) -> list[Array]:
    """Scan outputs of length 0: as the body declares them, or else as a trial run gives them."""
    types = [value.type.tensor_type for value in body.graph.output[skipped:]]
    if all(t.elem_type and t.HasField("shape") for t in types):
        return [
            np.empty(
                (0, *(max(dim.dim_value, 0) for dim in t.shape.dim)),
                numbered_type(t.elem_type),
            )
            for t in types
        ]
    unseen = invocation._replace(run=RunState(None))
    fed = [NamedValue("", value) for value in first_inputs]
    trial = _values(body.run(body.scope(unseen, 0), body.enter(unseen), fed)[skipped:])
    return [np.empty((0, *value.shape), value.dtype) for value in trial]


def _as_declared(value: int | bool, declared: ValueInfoProto) -> Array:
    """Exporters declare a loop's counter and condition as scalars or as one-element vectors."""
    return np.full((1,) * len(declared.type.tensor_type.shape.dim), value)


def _common_length(lengths: Sequence[int]) -> int:
    if len(set(lengths)) != 1:
        raise ValueError(f"its inputs have different lengths, {list(lengths)}")
    return lengths[0]


def _stacked(steps: Sequence[Sequence[Array]]) -> list[Array]:
    return [np.stack(values) for values in zip(*steps, strict=True)]


def _values(tensors: Sequence[NamedValue]) -> list[Value]:
    return [tensor.value for tensor in tensors]


def _label(invocation: Invocation) -> str:
    return f"node {invocation.node.scope}{invocation.node.label} ({invocation.node.op})"

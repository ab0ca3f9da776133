"""The plan for every standard operator: onnx's node cases and function bodies, and our own."""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ValueInfoProto, helper, numpy_helper

from tracediff.core.dtypes import Value
from tracediff.core.errors import TracediffError
from tracediff.models.model import Model
from tracediff.probing.case import ProbeCase
from tracediff.probing.cutting import ModelCutter
from tracediff.probing.groups import share_of
from tracediff.probing.plan import Plan
from tracediff.probing.roles import Role, operands
from tracediff.probing.shapes import miniature
from tracediff.probing.validity import SolvedCase, solve
from tracediff.probing.values import RANDOM, drawn, in_style
from tracediff.probing.variations import generator
from tracediff.probing.versions import USUAL_OPSET, at_usual_opset

# Decoders of JPEG may differ, and by more than rounding.
_LEFT_OUT = ("ImageDecoder",)
_MOST_STARTS = 12
# Exporters seldom write a function's body just as onnx does.
_SHARE_OF_BODIES = 1 / 4


def standard_plan(is_wanted: Callable[[str], bool], seed: int) -> Plan:
    plan = Plan()
    cases, bodies = _onnx_cases()
    for op, found in cases.items():
        if is_wanted(op):
            plan.operators[op].found += filter(None, (solve(case, trusted=True) for case in found))
            plan.operators[op].starts += _starts(found, seed)
    for case in _own_cases(seed):
        if any(map(is_wanted, case.ops)) and (solved := solve(case, trusted=not case.nodes[1:])):
            if case.nodes[1:]:
                plan.groups.append((solved, 2.0))
            else:
                plan.operators[case.ops[0]].starts.append(solved)
    cutter = ModelCutter(is_wanted)
    for name, (proto, feeds) in bodies.items():
        if any(is_wanted(node.op_type) for node in proto.graph.node):
            try:
                groups = cutter.cut(Model.from_proto(proto, name), feeds).groups
            except TracediffError:
                continue
            for case in groups:
                if solved := _start(case, seed):
                    plan.groups.append((solved, share_of(case) * _SHARE_OF_BODIES))
    return plan


def _starts(cases: list[ProbeCase], seed: int) -> list[SolvedCase]:
    """Those in the common types come first."""
    shuffled = [cases[n] for n in generator(seed, cases[0].ops).permutation(len(cases))]
    shuffled.sort(key=lambda case: any(o.value.dtype.kind == "V" for o in operands(case)))
    starts: list[SolvedCase] = []
    for case in shuffled:
        if len(starts) < _MOST_STARTS and (start := _start(case, seed)):
            starts.append(start)
    return starts


def _start(case: ProbeCase, seed: int) -> SolvedCase | None:
    """The case with settings as weights and random values. onnx's feed both, often as all ones."""
    settings = {operand.name for operand in operands(case, Role.SETTING)}
    case = replace(case, weights=case.weights | settings)
    if not case.is_fixed:
        case = in_style(RANDOM, case, generator(seed, case.origin)) or case
    small = miniature(replace(case, changes=(), origin=f"{case.origin}, with random values"))
    return at_usual_opset(small.case) if small else None


@cache
def _onnx_cases() -> tuple[dict[str, list[ProbeCase]], dict[str, Any]]:
    """The cases of one node by operator, and for each function, one case of its body."""
    from onnx.backend.test.case.node import collect_testcases

    state = np.random.get_state()  # Collecting seeds numpy's global generator.
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        collected = collect_testcases()
    np.random.set_state(state)
    cases = defaultdict(list)
    bodies: dict[str, Any] = {}
    ops: dict[str, str] = {}
    for test in collected:
        assert test.model and test.data_sets
        graph = test.model.graph
        given = dict(
            zip((v.name for v in graph.input), map(_value, test.data_sets[0][0]), strict=True)
        )
        name, expanded, _ = test.name.partition("_expanded")
        if expanded:
            is_plain = all(getattr(v, "dtype", 0) in (np.float32, np.int64) for v in given.values())
            if is_plain and name in ops:
                bodies.setdefault(f"the body of {ops[name]}", (test.model, given))
        elif len(graph.node) == 1 and graph.node[0].op_type not in _LEFT_OUT:
            opsets = {entry.domain: entry.version for entry in test.model.opset_import}
            case = _case_of(graph, opsets, given, name)
            ops[name] = case.ops[0]
            cases[case.ops[0]].append(case)
    return dict(sorted(cases.items())), bodies


def _value(value: Any) -> Value:
    if isinstance(value, list):
        return list(map(_value, value))
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if value is None:
        return None
    array = np.asarray(value)
    return array.astype(object) if array.dtype.kind == "U" else array


def _case_of(
    graph: GraphProto, opsets: dict[str, int], given: dict[str, Value], origin: str
) -> ProbeCase:
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    declared = {
        value.name: value.type
        for value in (*graph.input, *graph.output)
        if value.type.HasField("optional_type") or _is_empty_sequence(given.get(value.name))
    }
    outputs = tuple(value.name for value in graph.output)
    return ProbeCase(
        tuple(graph.node), opsets, given | stored, frozenset(stored), outputs, origin, (), declared
    )


def _is_empty_sequence(value: Value) -> bool:
    return isinstance(value, list) and not value


def _own_cases(seed: int) -> Iterator[ProbeCase]:
    text = (files(__package__) / "own_cases.onnxtxt").read_text(encoding="utf-8")
    for source in filter(str.strip, re.sub("(?m)^#.*", "", text).split("\n\n")):
        graph = onnx.parser.parse_graph(source)
        rng = generator(seed, graph.name)
        blanks = {value.name: _blank(value, rng) for value in graph.input}
        case = _case_of(graph, {"": USUAL_OPSET}, blanks, graph.name)
        values = {o.name: drawn(RANDOM, o, o.value.dtype, rng) for o in operands(case)}
        case = case.with_values({name: values[name] for name in blanks.keys() & values.keys()})
        yield replace(case, weights=case.weights | {name for name in blanks if name[0] == "w"})


def _blank(declared: ValueInfoProto, rng: np.random.Generator) -> Value:
    is_sequence = declared.type.HasField("sequence_type")
    tensor = (declared.type.sequence_type.elem_type if is_sequence else declared.type).tensor_type
    shape = [dim.dim_value for dim in tensor.shape.dim]
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return list(rng.random((3, *shape)).astype(dtype)) if is_sequence else np.zeros(shape, dtype)

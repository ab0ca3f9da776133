"""Other values for a node's settings: its attributes, and the inputs that do an attribute's job."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from onnx import AttributeProto, NodeProto, TensorProto, helper

from tracediff.core.dtypes import Array
from tracediff.core.graph import named_type
from tracediff.probing.case import ProbeCase, edited
from tracediff.probing.roles import Role, formal_input, words
from tracediff.probing.values import Shape, with_indices_in_range
from tracediff.reference.schemas import attributes_of

_FLAGS = words(
    """align_corners allowzero antialias ceil_mode count_include_pad detect_negative detect_positive
    exclude_outside exclusive fmod interleaved is_causal keepdims largest
    linear_before_reset new_axis noop_with_empty_axes periodic reverse select_last_index sorted
    storage_order transA transB upper"""
)
_TYPES = [
    getattr(TensorProto, name)
    for name in ("FLOAT", "DOUBLE", "FLOAT16", "INT64", "INT32", "INT8", "UINT8", "BOOL")
]
# By the setting's name, alone or after the operator's. Floats are exact in any type.
_CHOICES: dict[str, list[Any]] = {
    "BitShift.direction": ["LEFT", "RIGHT"],
    "ConstantOfShape.input": [[], [1], [2, 1, 3]],
    "DepthToSpace.mode": ["DCR", "CRD"],
    "GridSample.padding_mode": ["zeros", "border", "reflection"],
    "LRN.size": [1, 3, 5],
    "LpNormalization.p": [1, 2],
    "NegativeLogLikelihoodLoss.reduction": ["none", "sum", "mean"],
    "Pad.mode": ["constant", "reflect", "edge", "wrap"],
    "Resize.coordinate_transformation_mode": [
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
    ],
    "Resize.mode": ["nearest", "linear", "cubic"],
    "RoiAlign.coordinate_transformation_mode": ["half_pixel", "output_half_pixel"],
    "ScatterElements.reduction": ["none", "add", "mul", "max", "min"],
    "ScatterND.reduction": ["none", "add", "mul", "max", "min"],
    "SoftmaxCrossEntropyLoss.reduction": ["none", "sum", "mean"],
    "Shape.end": [-9, -1, 0, 1, 9],
    "Shape.start": [-9, -1, 1, 9],
    "TopK.K": [1, 2, 3],
    "Trilu.k": [-9, -1, 1, 9],
    "EyeLike.k": [-1, 1, 2],
    "alpha": [0.25, 0.5, 2.0],
    "approximate": ["none", "tanh"],
    "auto_pad": ["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"],
    "beta": [0.25, 0.5, 2.0],
    "bias": [0.5, 2.0],
    "clip": [0.5],
    "constant_value": [1, 3],
    "cubic_coeff_a": [-0.5],
    "delta": [-2, -1, 0.5, 3],
    "epsilon": [2.0**-20, 0.125],
    "gamma": [0.5, 2.0],
    "lambd": [0.25, 1.5],
    "limit": [-7, 0, 8],
    "max": [0, 1, 6],
    "min": [-2, 0, 1],
    "nearest_mode": ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"],
    "p": [1, 2, 3],
    "sampling_ratio": [0, 1, 2],
    "scale": [0.25, 2.0],
    "softcap": [2.0],
    "spatial_scale": [0.5, 2.0],
    "to": _TYPES,
    **{flag: [0, 1] for flag in _FLAGS},
}
_END = 2**63 - 1


class _Place(NamedTuple):
    """What a draw may depend on."""

    op: str
    # Of the node's first input.
    shape: Shape
    old: Any


def _axis(rng: Generator, at: _Place) -> int:
    rank = max(len(at.shape), 1)
    return int(rng.integers(-rank, rank))


def _axes(rng: Generator, at: _Place) -> Array:
    """In any order, and counted from either end."""
    keeps_count = at.old is not None and not at.op.startswith(("Reduce", "Squeeze", "Unsqueeze"))
    count = np.size(at.old) if keeps_count else rng.integers(1, max(len(at.shape), 1) + 1)
    rank = len(at.shape) + count * (at.op == "Unsqueeze")
    axes = np.flatnonzero(np.equal(at.shape, 1)) if at.op == "Squeeze" else np.arange(rank)
    chosen = rng.permutation(axes)[:count]
    return chosen - rank * rng.integers(0, 2, len(chosen))


def _for_each_spatial_axis(low: int, high: int, each: int = 1) -> Callable[..., Array]:
    return lambda rng, at: rng.integers(low, high + 1, each * max(len(at.shape) - 2, 0))


def _pads(rng: Generator, at: _Place) -> Array:
    if at.op == "Pad":
        return rng.integers(-(rng.random() < 0.3), 3, np.size(at.old))
    return _for_each_spatial_axis(0, 2, 2)(rng, at)


def _bounds(rng: Generator, at: _Place) -> Array:
    """Inside the axis, from its end, and far beyond either."""
    return rng.choice([0, 1, 2, -1, -2, -3, 1000, -1000, _END, -_END], np.size(at.old))


def _new_shape(rng: Generator, at: _Place) -> Array | None:
    if at.op == "Expand":  # A 1 keeps the input's size, and so does an axis that is left out.
        sizes = [rng.choice([1, size if size > 1 else 3]) for size in at.shape]
        return np.array([2, *sizes][rng.integers(len(sizes) + 1) :])
    if at.op != "Reshape" or not at.shape:
        return None
    kept = rng.integers(len(at.shape))
    return np.array([*(rng.choice([0, size]) for size in at.shape[:kept]), -1, 1][: kept + 2])


def _resized(choices: list[float], keep: Callable[[_Place], Array]) -> Callable[..., Array | None]:
    """The last two axes, which every backend resizes."""

    def draw(rng: Generator, at: _Place) -> Array | None:
        if np.size(at.old) < 2 or at.old is None:
            return None
        return np.concatenate([keep(at)[: np.size(at.old) - 2], rng.choice(choices, 2)])

    return draw


_DRAWS: dict[str, Callable[[Generator, _Place], Any]] = {
    "axes": _axes,
    "axis": _axis,
    "dilations": _for_each_spatial_axis(1, 2),
    "ends": _bounds,
    "kernel_shape": _for_each_spatial_axis(1, 3),
    "output_padding": _for_each_spatial_axis(0, 1),
    "pads": _pads,
    "perm": lambda rng, at: rng.permutation(len(at.shape)),
    "repeats": lambda rng, at: rng.integers(rng.random() < 0.6, 4, len(at.shape)),
    "scales": _resized([0.5, 0.75, 1, 1.5, 2, 3], lambda at: np.ravel(at.old)),
    "shape": _new_shape,
    "sizes": _resized([2, 3, 4, 5, 8], lambda at: np.array(at.shape)),
    "split": lambda rng, at: None if at.old is None else rng.permutation(np.ravel(at.old)),
    "starts": _bounds,
    "steps": lambda rng, at: None if at.old is None else rng.choice([-2, -1, 2, 3], len(at.old)),
    "strides": _for_each_spatial_axis(1, 3),
}


def _input_positions(case: ProbeCase, node: NodeProto) -> dict[str, int]:
    schema, opset = case.schema(node), case.opsets.get(node.domain, 1)
    return {
        parameter.name: position
        for position, parameter in enumerate(schema.inputs if schema else ())
        if formal_input(node.domain, node.op_type, opset, position)[0] is Role.SETTING
    }


def setting_names(case: ProbeCase, node: NodeProto) -> list[str]:
    """Those for which other values are known."""
    schema = None if node.domain else case.schema(node)
    names = [*sorted(schema.attributes), *_input_positions(case, node)] if schema else []
    return [name for name in names if choices_for(node.op_type, name) or name in _DRAWS]


def choices_for(op: str, name: str) -> list[Any]:
    return _CHOICES.get(f"{op}.{name}") or _CHOICES.get(name, [])


def setting_of(case: ProbeCase, node: NodeProto, name: str) -> Any:
    position = _input_positions(case, node).get(name)
    if position is None:
        return attributes_of(node, case.opset).get(name)
    return case.given.get(node.input[position]) if position < len(node.input) else None


def other_value(
    case: ProbeCase, node: NodeProto, name: str, shape: Shape, rng: Generator
) -> Any | None:
    if choices := choices_for(node.op_type, name):
        return choices[rng.integers(len(choices))]
    return _DRAWS[name](rng, _Place(node.op_type, shape, setting_of(case, node, name)))


def with_setting(case: ProbeCase, index: int, name: str, value: Any) -> ProbeCase | None:
    """None if the node has this value already, or cannot take it."""
    node = case.nodes[index]
    schema, old = case.schema(node), setting_of(case, node, name)
    if schema is None or value is None or (name in schema.attributes and not np.size(value)):
        return None
    is_stated = name not in schema.attributes or any(a.name == name for a in node.attribute)
    if is_stated and np.array_equal(np.ravel(old), np.ravel(value)):
        return None
    if name in schema.attributes:
        typed = as_attribute(value, schema.attributes[name].type)
        # The two ways to pad exclude each other.
        others = {"pads": None} if name == "auto_pad" and value != "NOTSET" else {}
        others = {"auto_pad": None} if name == "pads" else others
        changed = case.with_node(index, edited(node, {name: typed, **others}))
    else:
        position = _input_positions(case, node)[name]
        shares_type = schema.inputs[position].type_str == schema.inputs[0].type_str
        like = old if old is not None else case.given.get(node.input[0]) if shares_type else 0
        if like is None:
            return None
        array = np.asarray(value).astype(np.asarray(like).dtype)
        is_boxed = np.shape(old) == (1,)
        changed = with_input(case, index, position, name, array.reshape(-1) if is_boxed else array)
    shown = named_type(name, np.asarray(value).tolist())
    words = f"{name}={shown}".replace(" ", "")
    if not case.nodes[1:]:  # An earlier value of this setting no longer holds.
        earlier = (c for c in changed.changes if not c.startswith(f"{name}=") and c != f"no {name}")
        changed = replace(changed, changes=tuple(earlier))
    where = f" in {node.op_type}" if case.nodes[1:] else ""
    return with_indices_in_range(changed).noting(words + where)


def as_attribute(value: Any, kind: Any) -> Any:
    numbers = np.ravel(value).tolist()
    if int(kind) in (AttributeProto.INTS, AttributeProto.FLOATS):
        return list(map(int if int(kind) == AttributeProto.INTS else float, numbers))
    return float(numbers[0]) if int(kind) == AttributeProto.FLOAT else numbers[0]


def with_input(case: ProbeCase, index: int, position: int, stem: str, value: Array) -> ProbeCase:
    """A node gets a weight of its own at this position."""
    node, name = case.nodes[index], case.unused_name(stem)
    inputs = [*node.input, *[""] * (position + 1 - len(node.input))]
    inputs[position] = name
    return case.with_weight(name, value).with_node(index, edited(node, inputs=inputs))


def omissions(case: ProbeCase, index: int) -> Iterator[tuple[str, ProbeCase]]:
    """The case without each attribute or input that the node can do without, by its name."""
    node = case.nodes[index]
    schema = case.schema(node)
    if schema is None:
        return
    for attribute in node.attribute:
        declared = schema.attributes.get(attribute.name)
        if declared and not declared.required:
            yield attribute.name, case.with_node(index, edited(node, {attribute.name: None}))
    for position, (name, parameter) in enumerate(zip(node.input, schema.inputs, strict=False)):
        if name and parameter.option == parameter.option.Optional:
            inputs = [own if at != position else "" for at, own in enumerate(node.input)]
            yield parameter.name, case.with_node(index, edited(node, inputs=inputs))


def stated_settings(case: ProbeCase, node: NodeProto) -> Iterator[str]:
    """The attributes that are not at their defaults. A flag or a mode comes with its value."""
    defaults = attributes_of(helper.make_node(node.op_type, [], [], domain=node.domain), case.opset)
    stated = attributes_of(node, case.opset)
    for name in sorted(attribute.name for attribute in node.attribute):
        value = stated[name]
        if name not in defaults or not np.array_equal(value, defaults[name]):
            is_named = isinstance(value, str) or name in _FLAGS or name == "to"
            yield f"{name}={named_type(name, value)}" if is_named else name

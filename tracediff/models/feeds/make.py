"""The values that a model runs on: given ones, a model folder's, or generated ones."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from tracediff.core.dtypes import Value, describe, format_shape, type_name
from tracediff.core.errors import TracediffError
from tracediff.core.graph import TensorInfo
from tracediff.models.feeds.carried import token_input
from tracediff.models.feeds.declared import DeclaredInput
from tracediff.models.feeds.fills import InputFiller
from tracediff.models.feeds.request import FILL_WORDS, InputRequest, some_names
from tracediff.models.feeds.sizes import InputShapes, NamedDimensions
from tracediff.models.feeds.usage import InputUsage
from tracediff.models.model import Model
from tracediff.models.places.locate import Located, overridable_inputs

_MOST_GENERATED_ELEMENTS = 2**30
_MOST_AXES = 32
# How many tensors a generated sequence has.
_SEQUENCE_LENGTH = 3


def make_feeds(
    located: Located,
    given: Mapping[str, Value] | None,
    request: InputRequest,
    carried: Collection[str] = (),
) -> tuple[dict[str, Value], list[str]]:
    """The feeds in the graph's order, and sentences on what was guessed.

    A model folder's inputs are used only if nothing is given and the request asks for nothing.
    Inputs with no value are generated: sizes.py gives their shapes, and fills.py their contents.
    The `carried` inputs are the state before a first step: empty where they can be, and else zeros.
    """
    model = located.model
    notes = []
    if given is None and located.inputs and not request:
        given = located.inputs
    elif located.inputs:
        notes.append("The model folder's own inputs are not used.")
    declared = {value.name: DeclaredInput.of(value) for value in model.proto.graph.input}
    inputs = [declared[value.name] for value in model.inputs]
    for name in given or ():
        if name not in declared:
            raise _no_such_input("a value is given for", name, inputs)
    feeds = {name: declared[name].accept(value) for name, value in (given or {}).items()}
    if overridden := [name for name in feeds if name in model.weights]:
        notes.append(f"Given values replace the model's own for {some_names(overridden)}.")

    symbols = NamedDimensions(inputs, request.dims)
    known = {name: value.shape for name, value in feeds.items() if hasattr(value, "shape")}
    for name, shape in known.items():
        symbols.bind_shape(declared[name], shape, "the input")
    _check_request(request, inputs, feeds)
    for name, shape in request.shapes.items():
        symbols.bind_shape(declared[name], shape, "--shape for")
    if lacking := [each.name for each in inputs if each.name not in feeds]:
        if feeds:
            notes.append(f"No value is given for {some_names(lacking)}.")
        usage = InputUsage(model)
        tokens = token_input(model) or ""
        prompt = request.fills.get(tokens, "rand")
        has_cache = any("past" in each.name for each in inputs)
        if has_cache and "," in prompt and tokens not in request.shapes:
            symbols.suggest_length(declared[tokens], prompt.count(",") + 1)
        starts_empty = bool(carried) or tokens in feeds or prompt not in FILL_WORDS
        shapes = {**known, **request.shapes}
        sizes = InputShapes(inputs, shapes, symbols, usage, located.config, starts_empty)
        request = replace(request, fills={**dict.fromkeys(carried, "zeros"), **request.fills})
        feeds |= _generate(
            located, [declared[name] for name in lacking], sizes, usage, request, notes
        )
    return {name: feeds[name] for name in declared if name in feeds}, notes


def expected_outputs(located: Located, feeds: Mapping[str, Value]) -> dict[str, Value]:
    """The model folder's outputs if `feeds` are that folder's inputs, and otherwise none."""
    own = located.inputs or {}
    same = own.keys() == feeds.keys() and all(_same(own[name], feeds[name]) for name in own)
    return (located.outputs or {}) if same else {}


def input_infos(model: Model, request: InputRequest | None = None) -> dict[str, TensorInfo]:
    """The inputs, then the initializers that may be given instead. -1 is an unknown size.

    The request's sizes count as known, which gives a headerless file its shape.
    """
    request = request or InputRequest()
    infos = {}
    for declared in map(DeclaredInput.of, model.inputs + overridable_inputs(model)):
        if declared.kind in ("sequence", "map"):
            infos[declared.name] = TensorInfo(declared.kind, (-1,))
        else:
            dims = (None,) if declared.dims is None else declared.dims
            shape = tuple(d if isinstance(d, int) else request.dims.get(d or "", -1) for d in dims)
            shape = request.shapes.get(declared.name, shape)
            dtype = "float32" if declared.dtype is None else type_name(declared.dtype)
            infos[declared.name] = TensorInfo(dtype, shape)
    return infos


def _check_request(
    request: InputRequest, inputs: Sequence[DeclaredInput], given: Mapping[str, Value]
) -> None:
    declared = {each.name: each for each in inputs}
    for flag, names in (("--shape", request.shapes), ("--fill", request.fills)):
        for name in names:
            if name not in declared:
                raise _no_such_input(f"{flag} names", name, inputs)
            if name in given and names[name] != getattr(given[name], "shape", None):
                raise TracediffError(
                    f"{name!r} has both a given value, {describe(given[name])}, and a {flag} "
                    "that says otherwise. Drop one."
                )
    for name, shape in request.shapes.items():
        if not declared[name].allows(shape):
            raise TracediffError(
                f"the model's input {name!r} is {declared[name]}, but --shape asks for "
                f"{format_shape(shape)}. Only the sizes that the model leaves open can be set."
            )


def _generate(
    located: Located,
    inputs: Sequence[DeclaredInput],
    sizes: InputShapes,
    usage: InputUsage,
    request: InputRequest,
    notes: list[str],
) -> dict[str, Value]:
    _check_can_generate(inputs, sizes, request)
    seed = request.seed or 0
    feeds: dict[str, Value] = {}
    # A decoder has dozens of cache inputs alike.
    alike: dict[str, list[str]] = defaultdict(list)
    for declared in inputs:
        filler = InputFiller(declared, sizes, usage, located.config, seed)
        count = _SEQUENCE_LENGTH if declared.kind == "sequence" else 1
        try:
            made = [filler.fill(request.fills.get(declared.name)) for _ in range(count)]
        except MemoryError as error:
            raise _too_large(declared.name, sizes, "more than fits in memory") from error
        feeds[declared.name], contents = made[0]
        text = f"{describe(feeds[declared.name])}, {contents}"
        if declared.kind == "sequence":
            feeds[declared.name] = [item for item, _ in made]
            text = f"a sequence of {count} {text}"
        alike[text].append(declared.name)
    notes.extend(filter(None, [sizes.note]))
    notes.extend(
        f"Generated {some_names(names)} (seed {seed}): {text}." for text, names in alike.items()
    )
    return feeds


def _check_can_generate(
    inputs: Sequence[DeclaredInput], sizes: InputShapes, request: InputRequest
) -> None:
    total = 0
    for declared in inputs:
        name, shape = declared.name, sizes.shapes[declared.name]
        if declared.dtype is None:
            raise TracediffError(
                f"cannot generate the input {name!r}, {declared} with no element type. "
                "Give it with --inputs, or in a model folder."
            )
        if declared.dims is None and name not in request.shapes:
            raise TracediffError(
                f"the model gives no shape for its input {name!r}. Set one: --shape {name}=1x8."
            )
        total += math.prod(max(size, 1) for size in shape)
        if total > _MOST_GENERATED_ELEMENTS or len(shape) > _MOST_AXES:
            limit = f"{_MOST_GENERATED_ELEMENTS:,} elements in all, and {_MOST_AXES} axes"
            raise _too_large(name, sizes, f"over the limit for generated inputs ({limit})")


def _too_large(name: str, sizes: InputShapes, reason: str) -> TracediffError:
    return TracediffError(
        f"the input {name!r} would have the shape {format_shape(sizes.shapes[name])}, {reason}. "
        "Set smaller sizes with --dim or --shape."
    )


def _no_such_input(subject: str, name: str, inputs: Sequence[DeclaredInput]) -> TracediffError:
    names = some_names([each.name for each in inputs], most=12) or "none"
    return TracediffError(f"{subject} {name!r}, but the model's inputs are: {names}.")


def _same(own: Value, fed: Value) -> bool:
    if isinstance(own, list):
        return isinstance(fed, list) and len(own) == len(fed) and all(map(_same, own, fed))
    # Strings are the only values that `accept` copies.
    return own is fed or (describe(own).startswith("string") and own.tolist() == fed.tolist())

"""Reading from a model's inputs and outputs how it is run step by step."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping

from tracediff.core.dtypes import Value, is_integer
from tracediff.core.errors import TracediffError
from tracediff.models.feeds.declared import DeclaredInput
from tracediff.models.feeds.generation import Generation
from tracediff.models.feeds.request import some_names
from tracediff.models.feeds.roles import name_words
from tracediff.models.model import Model

# The words by which a state's input and output differ in name, as `past` and `present` do.
_DIRECTIONS = (
    r"\b(past( key values?)?|present( key values?)?|new|next|prev|updated|(in|out)(put)?|n)\b"
)
# The words that show a name to be a state's.
_STATES = r"\b(past|present|cached?|states?|mem(ory)?|hidden|context|new|next|prev|[hc])\b"
_TOKENS = r"(decoder )?(input )?(ids|tokens?|token ids)"
# The inputs that keep count of the tokens. The first pattern that a name has gives its rule.
_COUNTERS = {
    "mask": r"\bmask\b",
    "cache flag": r"\buse cache\b",
    "past length": r"\bpast\b.*\blen(gth)?s?\b|^offset$",
    "total length": r"\btotal\b.*\blen(gth)?s?\b|\bseqlens k\b",
    "positions": r"\b(positions?|pos ids)\b",
}


def carried_tensors(model: Model, stated: Mapping[str, str]) -> dict[str, str]:
    """For each input that carries state, its output: as --carry states, or else by their names."""
    inputs = {value.name: DeclaredInput.of(value) for value in model.inputs}
    by_state = defaultdict(list)
    for value in model.proto.graph.output:
        by_state[_state_name(value.name)].append(DeclaredInput.of(value))
    carried = {}
    for name, declared in inputs.items():
        alike = [each for each in by_state[_state_name(name)] if _may_carry(each, declared)]
        if len(alike) == 1:
            carried[name] = alike[0].name
    for one, other in stated.items():
        output, name = (one, other) if other in inputs else (other, one)
        if name not in inputs or output not in model.outputs:
            raise TracediffError(
                f"--carry {one}={other} must name an output and an input. The model's outputs "
                f"are {some_names(model.outputs, 8)}, and its inputs {some_names(list(inputs), 8)}."
            )
        carried[name] = output
    return {name: carried[name] for name in inputs if name in carried}


def token_input(model: Model) -> str | None:
    """The input that takes a decoder's tokens. Of two, it is the one with `decoder` in its name."""
    names = [
        each.name
        for each in map(DeclaredInput.of, model.inputs)
        if each.dtype is not None and is_integer(each.dtype) and each.dims != ()
        if re.fullmatch(_TOKENS, name_words(each.name))
    ]
    return max(names, key=lambda name: "decoder" in name_words(name), default=None)


def plan_generation(
    model: Model, carried: dict[str, str], feeds: Mapping[str, Value]
) -> Generation:
    """How each step follows from the one before. `feeds` are those of the first step."""
    _check_cache_is_carried(model, carried)
    others = [name for name in model.outputs if name not in carried.values()]
    logits = next((name for name in others if "logit" in name.lower()), None)
    tokens = token_input(model)
    if tokens and not logits and len(others) == 1:
        logits = others[0]
    if tokens and logits and tokens not in carried:
        return Generation(carried, tokens, logits, _counters(model, carried, tokens))
    # With no token to choose, every step brings as many new ones as the first.
    fresh = tokens or next((name for name in feeds if "embeds" in name_words(name)), None)
    if fresh is None:
        return Generation(carried)
    stride = feeds[fresh].shape[-1 if tokens else -2]
    return Generation(carried, counters=_counters(model, carried, fresh), stride=stride)


def _state_name(name: str) -> str:
    """The same for `past_key_values.0.key` and `present.0.key`, or `h0` and `hn`."""
    words = re.sub(r"^([hc]) ?[n0]$", r"\1", name_words(name))
    return " ".join(re.sub(_DIRECTIONS, "", words).split())


def _may_carry(output: DeclaredInput, declared: DeclaredInput) -> bool:
    words = f"{name_words(output.name)} {name_words(declared.name)} {_state_name(output.name)}"
    ranks = {len(each.dims) for each in (output, declared) if each.dims is not None}
    is_typed_alike = output.dtype is None or output.dtype == declared.dtype
    return bool(re.search(_STATES, words)) and len(ranks) < 2 and is_typed_alike


def _check_cache_is_carried(model: Model, carried: Mapping[str, str]) -> None:
    if not carried:
        raise TracediffError(
            f"--steps needs a state to carry, and no input of {model.name} is named after one of "
            "its outputs, as `past` is after `present`. Name the pair with --carry OUTPUT=INPUT, "
            "or take an export with a cache, such as decoder_model_merged.onnx."
        )
    for declared in map(DeclaredInput.of, model.inputs):
        words = name_words(declared.name)
        is_cache = declared.holds_floats and re.match(r"past\b(?!.*\b(encoder|cross)\b)", words)
        if is_cache and declared.name not in carried:
            raise TracediffError(
                f"no output is named after the input {declared.name!r}, so it would not be "
                f"carried. Name its output: --carry OUTPUT={declared.name}."
            )


def _counters(model: Model, carried: Mapping[str, str], tokens: str) -> dict[str, str]:
    counters = {}
    for declared in map(DeclaredInput.of, model.inputs):
        words, length = name_words(declared.name), (declared.dims or [None])[-1]
        rule = next((rule for rule, found in _COUNTERS.items() if re.search(found, words)), None)
        is_encoders = "encoder" in f"{words} {length}" or (
            rule == "mask" and "decoder" in tokens and "decoder" not in words
        )
        if rule and not is_encoders and declared.name not in carried:
            is_fixed = rule == "mask" and isinstance(length, int)
            counters[declared.name] = "fixed mask" if is_fixed else rule
    return counters

"""The *role* of an input's axis, such as batch or sequence, and how large such an axis usually is.

config.json is Hugging Face's, from beside the model or one folder up.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from tracediff.models.feeds.declared import DeclaredInput

# The first pattern found in a dimension's words gives its role.
_NAMED = {
    "total": r"\btotal\b|\bmask (seq|len)|\bpast\b.*\+|\+.*\bpast\b",
    "batch": r"\b(batch|batchsize|bs)\b|^[nb]$",
    # onnxruntime-genai calls the head size `kv_cache_dim`.
    "past": r"\b(past|cache|kv)\b(?!.*\b(heads?|dim)\b)",
    "mel": r"\b(mels?|feature size)\b",
    "source": r"\b(encoder|source|src)\b",
    "heads": r"\bheads\b",
    "head size": r"\bhead (dim|size)\b|\bper head\b|\b(kv|cache) dim\b",
    "channels": r"\bchannels?\b|^c$",
    "height": r"\bheight\b|^h$",
    "width": r"\bwidth\b|^w$",
    "hidden": r"\b(hidden|embed|embedding|d model)\b",
    "samples": r"\bsamples\b",
    "sequence": r"\b(seq|seqlen|sequence|len|length|tokens|phonemes|time|frames|steps)\b|^[tls]$",
}
# The keys of config.json that give a role's size, and its size without them.
_SIZES: dict[str, tuple[tuple[str, ...], int]] = {
    "batch": ((), 1),
    "sequence": ((), 16),
    "source": ((), 12),
    "past": ((), 4),
    "samples": ((), 16000),
    "channels": (("num_channels", "in_channels"), 3),
    "height": (("image_size", "sample_size"), 224),
    "width": (("image_size", "sample_size"), 224),
    "mel": (("num_mel_bins", "feature_size"), 80),
    "frames": (("max_source_positions",), 3000),
    "hidden": (("hidden_size", "n_embd", "d_model"), 64),
    "heads": (("num_key_value_heads", "num_attention_heads", "n_head", "num_heads"), 4),
    "head size": (("head_dim", "d_kv", "head_size"), 64),
    "other": ((), 8),
}
_POSITION_KEYS = ("max_position_embeddings", "n_positions", "max_target_positions")
_WAVEFORM = r"\b(input values|audio|wave?|waveform|pcm|speech)\b"


def name_words(name: str) -> str:
    """`pastKey_values.0` as `past key values 0`, for patterns to search."""
    return " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+|\+", name)).lower()


def is_waveform(declared: DeclaredInput) -> bool:
    return declared.holds_floats and bool(re.search(_WAVEFORM, name_words(declared.name)))


def axis_roles(declared: DeclaredInput, rank: int, recurrent: bool) -> list[str]:
    """Each axis's role: from its name, or else from its place in an input of that name and rank.

    `recurrent` says that an LSTM, a GRU or an RNN reads the input.
    """
    roles = _usual_roles(declared, rank, recurrent)
    for axis, dim in enumerate(declared.dims or ()):
        # torch names a dimension after its input, `past_0_dynamic_axes_1`, if the user does not.
        text = name_words(dim) if isinstance(dim, str) and "dynamic_axes" not in dim else ""
        named = next((role for role, pattern in _NAMED.items() if re.search(pattern, text)), None)
        # Exporters call every time axis a sequence, though its sizes differ widely.
        vague = named in ("sequence", "source") and roles[axis] in ("samples", "frames", "total")
        if named and not vague:
            roles[axis] = named
    return roles


def usual_size(role: str, config: Mapping[str, Any]) -> tuple[int, str]:
    """A role's size, and a remark for the note if config.json had a part in it."""
    keys, default = _SIZES[role]
    size = configured_size(config, *keys, last=role == "width")
    if role == "frames" and size:
        size *= 2  # Speech encoders halve the frames before they add positions.
    elif role == "head size" and not size:
        hidden = configured_size(config, *_SIZES["hidden"][0])
        heads = configured_size(config, *_SIZES["heads"][0][1:])
        size = hidden // heads if hidden and heads else None
    elif role in ("sequence", "source", "past"):
        positions = configured_size(config, *_POSITION_KEYS)
        # Half of them, which leaves room for the past.
        size = max(positions // 2, 1) if positions and positions // 2 < default else None
    if size:
        return size, " (from config.json)"
    unusable = next((key for key in keys if config.get(key) is not None), None)
    return default, f" ({unusable} in config.json is not a size)" if unusable else ""


def configured_size(config: Mapping[str, Any], *keys: str, last: bool = False) -> int | None:
    """The first of these sizes that config.json has. Of a pair, the first, or the `last`."""
    parts = [config, *(config.get(part) for part in ("text_config", "vision_config"))]
    for part, key in ((part, key) for part in parts if isinstance(part, dict) for key in keys):
        value = part.get(key)
        if isinstance(value, list) and value:
            value = value[-1 if last else 0]
        if size := re.fullmatch(r"([1-9][0-9]{0,17})(\.0+)?", str(value)):
            return int(size[1])
    return None


def _usual_roles(declared: DeclaredInput, rank: int, recurrent: bool) -> list[str]:
    name = name_words(declared.name)
    if rank < 2:
        per_item = re.search(r"\b(lengths?|lens?|sid|speaker)\b", name)
        per_token = re.search(r"\b(ids|tokens|position)\b", name)
        role = "batch" if per_item else "sequence" if per_token else "other"
        return ["samples" if is_waveform(declared) else role] * rank
    middle = ["other"] * (rank - 2)
    if re.search(r"\b(past|cache)\b", name) and rank in (4, 5):
        length = "source" if "encoder" in name else "past"
        return ["other", "batch", "heads", length, "head size"][-rank:]
    if "mask" in name and (rank == 2 or re.search(r"\b(att\w*|causal)\b", name)):
        length = "source" if "encoder" in name else "total"
        return ["batch", *["batch", "sequence"][max(4 - rank, 0) :], *middle[2:], length]
    if rank == 3 and re.fullmatch(r"(state|h|c)( 0| in)?", name):  # As an LSTM takes its own.
        return ["other", "batch", "other"]
    if rank == 3 and recurrent:
        return ["sequence", "batch", "other"]
    if rank == 3 and re.search(r"\b(input features|mels?)\b", name):
        last = (declared.dims or (None,))[-1]
        bins_last = isinstance(last, int) and last <= 256
        return ["batch", "sequence", "mel"] if bins_last else ["batch", "mel", "frames"]
    if is_waveform(declared):
        return ["batch", *["batch"] * (rank - 2), "samples"]
    if rank == 3 and "pixel" in name:
        return ["batch", "height", "width"]
    if rank == 4:
        channels_last = (declared.dims or (None,))[-1] in (1, 3, 4)
        image = (
            ["height", "width", "channels"] if channels_last else ["channels", "height", "width"]
        )
        return ["batch", *image]
    if not declared.holds_floats:
        return ["batch", *middle, "sequence"]
    return ["batch", "sequence", "hidden"] if rank == 3 else ["batch", *middle, "other"]

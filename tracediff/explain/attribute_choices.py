"""The values of a string attribute. Schemas name them only in their prose."""

from __future__ import annotations

import re
from functools import cache

from tracediff.explain.operators import LATEST_OPSET
from tracediff.reference.schemas import find_schema

# The ways in which the prose marks a value, the surest first.
_MARKS = (r'"(\w+)"', r"'(\w+)'", r"`(\w+)`", r"\b([A-Z][A-Z_]{2,})\b")
_LIST_AFTER_DEFAULT = r"(\w+) \(default\)((?:,? (?:or |and )?\w+)+)"


@cache
def string_choices(domain: str, op: str, opset: int, attribute: str) -> list[str]:
    schema, latest = (find_schema(domain, op, version) for version in (opset, LATEST_OPSET))
    if schema is None or latest is None or attribute not in schema.attributes:
        return []
    prose = schema.attributes[attribute].description.partition("DEPRECATION")[0]
    # Later versions quote the values that earlier ones only list.
    marked = latest.attributes[attribute].description if attribute in latest.attributes else prose
    default = schema.attributes[attribute].default_value.s.decode()
    words = _values_in(prose, default) + _values_in(marked, default)
    taken = {*schema.attributes, *(formal.name for formal in schema.inputs)}
    # Another attribute's value, as in `valid only if "mode" is "nearest"`, or a formula's term.
    foreign = set(re.findall(r'(?:"\w+" is "|<=)(\w+)', prose + marked))
    named = set(re.findall(r"\w+", prose)) - taken - foreign
    return [word for word in dict.fromkeys(words) if word in named]


def _values_in(prose: str, default: str) -> list[str]:
    for mark in _MARKS:
        words = re.findall(mark, prose)
        if len(set(words)) > 1 and (not default or default in words):
            return words
    if listed := re.search(_LIST_AFTER_DEFAULT, prose):
        return [listed[1], *(w for w in re.findall(r"\w+", listed[2]) if w not in ("or", "and"))]
    return []

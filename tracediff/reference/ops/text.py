"""String operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tracediff.core.dtypes import Array
from tracediff.reference.registry import operator

_CASES: dict[str, Callable[[str], str]] = {"LOWER": str.lower, "UPPER": str.upper, "NONE": str}


@operator("StringNormalizer")
def string_normalizer(
    x: Array,
    *,
    case_change_action: str,
    is_case_sensitive: int,
    stopwords: Sequence[str] = (),
    locale: str = "",
) -> Array:
    """Cases follow Unicode in every locale."""
    key, change = _CASES["NONE" if is_case_sensitive else "LOWER"], _CASES[case_change_action]
    dropped = {key(word) for word in stopwords}
    kept = [change(text) for text in x.flat if key(text) not in dropped]
    return np.array(kept or [""], object).reshape(*x.shape[:-1], -1)

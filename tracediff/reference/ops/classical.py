"""Operators of the domain ai.onnx.ml."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tracediff.core.dtypes import Array, is_string
from tracediff.reference.element_types import FLOAT, INT64, STRING
from tracediff.reference.ops.cast import cast
from tracediff.reference.registry import Call, operator

ML = "ai.onnx.ml"


@operator("ZipMap", domain=ML)
def zip_map(
    x: Array, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> list[dict[Any, float]]:
    labels = classlabels_int64s or classlabels_strings
    return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(x).tolist()]


@operator("CastMap", domain=ML)
def cast_map(x: dict[int, Any], *, call: Call, cast_to: str, map_form: str, max_map: int) -> Array:
    keys = sorted(x) if map_form == "DENSE" else range(max_map)
    textual = any(isinstance(value, str) for value in x.values())
    values = np.array([[x.get(key, 0) for key in keys]], str if textual else np.float32)
    return cast(
        values, to={"TO_FLOAT": FLOAT, "TO_INT64": INT64, "TO_STRING": STRING}[cast_to], call=call
    )


@operator("DictVectorizer", domain=ML)
def dict_vectorizer(
    x: dict[Any, Any], int64_vocabulary: Sequence[int] = (), string_vocabulary: Sequence[str] = ()
) -> Array:
    """A map of Python floats does not say how wide they are, and most models take float32."""
    kind = np.asarray(list(x.values())).dtype.kind
    dtype, absent = {"U": (object, ""), "i": (np.int64, 0)}.get(kind, (np.float32, 0))
    return np.array([[x.get(key, absent) for key in int64_vocabulary or string_vocabulary]], dtype)


@operator("CategoryMapper", domain=ML)
def category_mapper(
    x: Array,
    *,
    cats_int64s: Sequence[int],
    cats_strings: Sequence[str],
    default_int64: int,
    default_string: str,
) -> Array:
    if is_string(x.dtype):
        numbers = dict(zip(cats_strings, cats_int64s, strict=True))
        return np.array([numbers.get(v, default_int64) for v in x.flat], np.int64).reshape(x.shape)
    texts = dict(zip(cats_int64s, cats_strings, strict=True))
    return np.array([texts.get(v, default_string) for v in x.flat], object).reshape(x.shape)


@operator("LabelEncoder", domain=ML, until=1)
def label_encoder(x: Array, *, classes_strings: Sequence[str], **defaults: Any) -> Array:
    numbers = range(len(classes_strings))
    return category_mapper(x, cats_int64s=numbers, cats_strings=classes_strings, **defaults)


@operator("Scaler", domain=ML)
def scaler(x: Array, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Array:
    return (x - np.array(offset, np.float32)) * np.array(scale, np.float32)


@operator("Normalizer", domain=ML)
def normalizer(x: Array, norm: str) -> Array:
    if norm == "MAX":
        divisor = x.max(axis=-1, keepdims=True)
    else:
        divisor = np.linalg.norm(x, {"L1": 1, "L2": 2}[norm], axis=-1, keepdims=True)
    return x / np.where(divisor == 0, 1, divisor)

"""Element types by their numbers in TensorProto. Kernels load without onnx: see `direct.py`."""

from __future__ import annotations

from tracediff.core.dtypes import TYPE_NAMES, DType, dtype_named

FLOAT, INT64, STRING, DOUBLE = map(TYPE_NAMES.index, ("float32", "int64", "string", "float64"))


def numbered_type(number: int) -> DType:
    if 0 < number < len(TYPE_NAMES):
        return dtype_named(TYPE_NAMES[number])
    # A later onnx may know more types.
    from onnx.helper import tensor_dtype_to_np_dtype

    return tensor_dtype_to_np_dtype(number)

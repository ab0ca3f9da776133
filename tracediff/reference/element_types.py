"""Element types by their numbers in TensorProto. Kernels load without onnx: see `direct.py`."""

from __future__ import annotations

import numpy as np

from tracediff.core.dtypes import DType

FLOAT, INT32, INT64, STRING, DOUBLE = 1, 6, 7, 8, 11


def numbered_type(number: int) -> DType:
    if number == FLOAT:
        return np.dtype(np.float32)
    from onnx.helper import tensor_dtype_to_np_dtype

    return tensor_dtype_to_np_dtype(number)

"""OpenVINO, held to the model's own precision unless told otherwise."""

from __future__ import annotations

import threading
from pathlib import Path

import numpy as np
import openvino
from onnx import numpy_helper

from tracediff.backends.failure import last_words
from tracediff.backends.plug_in import RunFunction
from tracediff.core.dtypes import Value, dtype_named, is_extension
from tracediff.core.errors import TracediffError
from tracediff.models.model import Model

# By default it quantises the activations of a product with quantised weights, and its cache.
_FULL_PRECISION = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "0", "KV_CACHE_PRECISION": "f32"}


def load(
    model_path: str, device: str = "CPU", precision: str = "f32", **properties: str
) -> RunFunction:
    core = openvino.Core()
    try:
        supported = core.get_property(device, "SUPPORTED_PROPERTIES")
        defaults = {key: value for key, value in _FULL_PRECISION.items() if key in supported}
        core.set_property(device, {"INFERENCE_PRECISION_HINT": precision} | defaults | properties)
    except RuntimeError as error:
        raise TracediffError(
            f"openvino refuses its settings: {last_words(str(error))}. "
            "They are device, precision, and the device's own properties."
        ) from error
    # OpenVINO merges the names of tensors that it finds equal, but keeps their order.
    names = Model.load(Path(model_path)).outputs
    compiled = core.compile_model(model_path, device)
    types = [output.get_element_type() for output in compiled.outputs]
    # A request serves one caller at a time.
    caller = threading.local()

    def run(feeds: dict[str, Value]) -> dict[str, Value]:
        if not hasattr(caller, "request"):
            caller.request = compiled.create_infer_request()
        read = {
            name: _accepted(feeds[name], port.get_element_type())
            for port in compiled.inputs
            for name in port.names
            if name in feeds
        }
        results = caller.request.infer(read)
        outputs = {}
        for index, (name, element) in enumerate(zip(names, types, strict=True)):
            if element == openvino.Type.bf16:
                outputs[name] = results[index].view(dtype_named("bfloat16"))
            elif not (element.bitwidth < 8 or (element.is_real() and element.bitwidth == 8)):
                outputs[name] = results[index]  # Narrower types arrive packed, as bytes.
        return outputs

    return run


def _accepted(value: Value, element: openvino.Type) -> Value:
    """The types that numpy lacks go in as bits. As arrays, their values would be converted."""
    if not is_extension(value.dtype):
        return value
    tensor = openvino.Tensor(element, value.shape)
    # ONNX and OpenVINO pack the types of under a byte alike.
    packed = np.frombuffer(numpy_helper.from_array(value).raw_data, np.uint8)
    tensor.data.reshape(-1).view(np.uint8)[:] = packed
    return tensor

"""OpenVINO, held to the model's own precision unless told otherwise."""

from __future__ import annotations

import threading
from pathlib import Path

import openvino

from tracediff.backends.runtime import RunFunction
from tracediff.core.dtypes import BFLOAT16, Value
from tracediff.models.model import Model


def load(model_path: str, device: str = "CPU", precision: str = "f32") -> RunFunction:
    # OpenVINO merges the names of tensors that it finds equal, but keeps their order.
    names = Model.load(Path(model_path)).outputs
    compiled = openvino.Core().compile_model(
        model_path, device, {"INFERENCE_PRECISION_HINT": precision}
    )
    types = [output.get_element_type() for output in compiled.outputs]
    # A request serves one caller at a time.
    caller = threading.local()

    def run(feeds: dict[str, Value]) -> dict[str, Value]:
        if not hasattr(caller, "request"):
            caller.request = compiled.create_infer_request()
        read = {
            name: feeds[name] for port in compiled.inputs for name in port.names if name in feeds
        }
        results = caller.request.infer(read)
        outputs = {}
        for index, (name, element) in enumerate(zip(names, types, strict=True)):
            if element == openvino.Type.bf16:
                outputs[name] = results[index].view(BFLOAT16)
            elif not (element.bitwidth < 8 or (element.is_real() and element.bitwidth == 8)):
                outputs[name] = results[index]  # Narrower types arrive packed, as bytes.
        return outputs

    return run

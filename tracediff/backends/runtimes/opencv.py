"""OpenCV's dnn module, on its own engine and not on a bundled onnxruntime."""

from __future__ import annotations

import threading
from pathlib import Path

import cv2

from tracediff.backends.plug_in import RunFunction
from tracediff.core.dtypes import Value
from tracediff.core.errors import TracediffError
from tracediff.models.model import Model


def load(model_path: str, winograd: str = "1", fusion: str = "1") -> RunFunction:
    if not {winograd, fusion} <= {"0", "1"}:
        raise TracediffError("opencv takes 0 or 1 for winograd and for fusion.")
    outputs = Model.load(Path(model_path)).outputs
    net = cv2.dnn.readNetFromONNX(model_path, cv2.dnn.ENGINE_OPENCV)
    net.enableWinograd(winograd == "1")
    net.enableFusion(fusion == "1")
    one_at_a_time = threading.Lock()

    def run(feeds: dict[str, Value]) -> dict[str, Value]:
        with one_at_a_time:
            for name, value in feeds.items():
                # Left to itself, the binding takes the last axis of three for colour channels.
                net.setInput(cv2.Mat(value, wrap_channels=False), name)
            return dict(zip(outputs, net.forward(outputs), strict=True))

    return run

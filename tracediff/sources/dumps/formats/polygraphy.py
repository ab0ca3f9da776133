"""The JSON that Polygraphy's --save-outputs and --save-inputs write.

Its own loader decodes every tensor at once, and hands some to torch's unpickler.
"""

from __future__ import annotations

import binascii
import json
from pathlib import Path
from typing import Any

from tracediff.core.dtypes import Array
from tracediff.core.graph import TensorInfo
from tracediff.sources.dumps.entry import Entry
from tracediff.sources.dumps.formats.npy import parse_npy


class EncodedArray(Entry):
    def __init__(self, label: str, name: str, encoded: Any) -> None:
        super().__init__(name, f"{name} in {label}")
        self._encoded = encoded

    def _read(self, expected: TensorInfo) -> Array:
        values = self._encoded.get("values", self._encoded)
        if "tensor" in values:
            raise ValueError("it is a pickled torch tensor, which is never loaded")
        return parse_npy(binascii.a2b_base64(values["array"], strict_mode=True))


def polygraphy_runners(label: str, path: str) -> dict[str, list[Entry]]:
    """Inputs have one runner, with no name. Several iterations are as folders, `iteration_0/`..."""
    document = json.loads(Path(path).read_bytes())
    try:
        if isinstance(document, dict) and "lst" in document:
            runs = {
                runner: _joined([run["outputs"] for run in runs])
                for runner, runs in document["lst"]
                if runs
            }
        else:
            runs = {"": _joined(document) if isinstance(document, list) else document}
        if all(isinstance(value, dict) for run in runs.values() for value in run.values()):
            return {
                runner: [EncodedArray(label, name, encoded) for name, encoded in run.items()]
                for runner, run in runs.items()
            }
    except (AttributeError, LookupError, TypeError, ValueError):
        pass
    raise ValueError("it is JSON, but not as Polygraphy's --save-outputs or --save-inputs write it")


def _joined(iterations: list[dict[str, Any]]) -> dict[str, Any]:
    if len(iterations) == 1:
        return iterations[0]
    return {
        f"iteration_{number}/{name}": encoded
        for number, tensors in enumerate(iterations)
        for name, encoded in tensors.items()
    }

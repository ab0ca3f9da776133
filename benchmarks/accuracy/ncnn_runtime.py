"""ncnn as a plug-in, converted by pnnx: --runtime benchmarks.accuracy.ncnn_runtime:load"""

import shutil
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

import ncnn
import numpy as np
import onnx


def load(path, weights="fp32", storage="fp32"):
    graph = onnx.load(path, load_external_data=False).graph
    shapes = {
        value.name: [size.dim_value or -1 for size in value.type.tensor_type.shape.dim]
        for value in graph.output
    }
    net = ncnn.Net()
    options = net.opt
    options.num_threads, options.use_vulkan_compute = 1, False
    options.use_fp16_storage = options.use_fp16_packed = False
    options.use_bf16_storage = storage == "bf16"
    converter = Path(find_spec("pnnx").submodule_search_locations[0], "pnnx")
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(path, Path(folder, "net.onnx"))
        command = [converter, "net.onnx", f"fp16={int(weights == 'fp16')}"]
        subprocess.run(command, cwd=folder, capture_output=True, check=True)
        stem = str(Path(folder, "net.ncnn"))
        if net.load_param(f"{stem}.param") or net.load_model(f"{stem}.bin"):
            raise RuntimeError("ncnn lacks a layer of this model")

    def run(feeds):
        outputs = {}
        with net.create_extractor() as extractor:
            for number, value in enumerate(feeds.values()):
                # ncnn has no batch axis.
                sample = np.array(value[0], np.float32 if value.dtype.kind == "f" else np.int32)
                extractor.input(f"in{number}", ncnn.Mat(sample).clone())
            for number, (name, shape) in enumerate(shapes.items()):
                failed, result = extractor.extract(f"out{number}")
                if not failed:
                    outputs[name] = np.array(result).reshape(shape)
        return outputs

    return run

"""Time and memory on very large models: python -m benchmarks.scale

Linux only. It writes about 25 GB of temporary files.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import tracediff

WIDTH = 4096


def save(folder: Path, nodes: list, shape: list[int], weights: list[TensorProto]) -> None:
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)
    y = onnx.ValueInfoProto(name=nodes[-1].output[0])
    graph = helper.make_graph(nodes, "large", [x], [y], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    (folder / "large.onnx").write_bytes(model.SerializeToString())


def chain(folder: Path, count: int) -> None:
    names = ["x", *(f"/block.{index}/out" for index in range(count))]
    nodes = [
        helper.make_node("Sin" if index % 2 else "Asinh", [names[index]], [names[index + 1]])
        for index in range(count)
    ]
    save(folder, nodes, [4, 16], [])


def loop(folder: Path, trips: int) -> None:
    body = onnx.parser.parse_graph("""
        body (int64 i, bool go, float[4,16] v) => (bool more, float[4,16] w) {
            more = Identity(go)
            s = Sin(v)
            w = Add(s, x)
        }""")
    node = helper.make_node("Loop", ["trips", "", "x"], ["y"], "loop", body=body)
    save(folder, [node], [4, 16], [numpy_helper.from_array(np.array(trips), "trips")])


def heavy(folder: Path, layers: int) -> None:
    """Each layer has 64 MiB of external weights, and makes ten tensors of 16 MiB."""
    random = np.random.default_rng(0)
    nodes, weights, last = [], [], "x"
    with open(folder / "weights.bin", "wb") as file:
        for layer in range(layers):
            weight = TensorProto(name=f"w{layer}", dims=[WIDTH] * 2, data_type=TensorProto.FLOAT)
            weight.data_location = TensorProto.EXTERNAL
            weight.external_data.add(key="location", value="weights.bin")
            weight.external_data.add(key="offset", value=str(file.tell()))
            weights.append(weight)
            ((random.random((WIDTH, WIDTH), np.float32) - 0.5) / 16).tofile(file)
            for step, op in enumerate(["MatMul", "Tanh", *["Neg"] * 8]):
                inputs = [last, weight.name] if op == "MatMul" else [last]
                last = f"t{layer}_{step}"
                nodes.append(helper.make_node(op, inputs, [last]))
    save(folder, nodes, [1024, WIDTH], weights)


def measure(folder: Path, *arguments: str) -> str:
    start, peak = time.perf_counter(), 0
    command = [sys.executable, "-m", "tracediff", *arguments]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                if line.startswith("RssAnon:"):
                    peak = max(peak, int(line.split()[1]))
            time.sleep(0.01)
    if process.returncode:
        sys.exit(f"{arguments} gave status {process.returncode}")
    return f"{time.perf_counter() - start:.1f} ({peak / 1024:.0f})"


def row(label: str, build: Callable[[Path, int], None], size: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        build(folder, size)
        cells = [measure(folder, "record", "-m", "large.onnx")]
        (folder / "dump").mkdir()
        trace = tracediff.open_trace(folder / "traces/large.h5")
        for name, node in trace.producers.items():
            if node.op not in ("Constant", "Identity"):
                # One step off, so that no tensor is cleared as identical.
                rounded = np.nextafter(trace[name], np.float32(0))
                np.save(folder / "dump" / f"{quote(name, safe='')}.npy", rounded)
        cells += [measure(folder, "compare", "dump", *flags) for flags in ([], ["--replay-all"])]
    print(f"| {label} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    print("| seconds (peak anonymous MiB) | record | compare | compare --replay-all |")
    print("|---|---|---|---|")
    row("5,000 nodes", chain, 5_000)
    row("50,000 nodes", chain, 50_000)
    row("a Loop of 1,000 iterations", loop, 1_000)
    row("a Loop of 10,000 iterations", loop, 10_000)
    row("4 GiB of weights, a 10 GiB trace", heavy, 64)

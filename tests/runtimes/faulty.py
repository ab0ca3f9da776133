"""Small runtimes with one fault each, built on onnxruntime. `--runtime` finds them by name."""

import itertools
import threading
import time

import numpy as np
import onnx

from tests.support.backend import run_onnxruntime
from tracediff.backends.plug_in import load_function

# The models that `bad_fusion` has loaded, for counting runs.
loaded = []


def correct(path):
    return load_function("onnxruntime,optimize=none")(path)


def bad_fusion(path, pattern="Conv+Add"):
    """Fuses a chain whose inner tensors nobody else reads, and makes its result 1% too large."""
    model = onnx.load(path)
    loaded.append(model)
    graph = model.graph
    outputs = {value.name for value in graph.output}
    for first in list(graph.node):
        chain = [first]
        while len(chain) <= pattern.count("+"):
            made = chain[-1].output[0]
            readers = [node for node in graph.node if made in node.input]
            if len(readers) != 1 or made in outputs:
                break
            chain.append(readers[0])
        if "+".join(node.op_type for node in chain) == pattern:
            _scale_output(graph, chain[-1])
    return lambda feeds: run_onnxruntime(model, feeds)


def bad_tanh(path):
    return bad_fusion(path, pattern="Tanh")


def _scale_output(graph, node):
    name = node.output[0]
    node.output[0] = f"{name}/fused"
    graph.initializer.append(onnx.numpy_helper.from_array(np.float32(1.01), f"{name}/factor"))
    graph.node.append(onnx.helper.make_node("Mul", [f"{name}/fused", f"{name}/factor"], [name]))


def _one_in_fifty(right, wrong):
    numbers = itertools.count(1)
    return lambda feeds: (right if next(numbers) % 50 else wrong)(feeds)


def flaky(path):
    return _one_in_fifty(correct(path), bad_tanh(path))


def flaky_fusion(path):
    return _one_in_fifty(correct(path), bad_fusion(path))


def wrong_once(path):
    return correct(path) if loaded else bad_fusion(path)


def jittery(path):
    """Right, though the last bit of its outputs changes from run to run."""
    run, numbers = correct(path), itertools.count()
    return lambda feeds: (
        {name: np.nextafter(v, v * 2) for name, v in run(feeds).items()}
        if next(numbers) % 2
        else run(feeds)
    )


def stale(path):
    """A JIT that has baked in the first inputs that it saw."""
    run, first = correct(path), {}
    return lambda feeds: run({name: first.setdefault(name, v) for name, v in feeds.items()})


def wrong_past_one(path):
    """Gives every sample of a batch the first one's result."""
    run = correct(path)
    return lambda feeds: {n: v[:1].repeat(len(v), 0) for n, v in run(feeds).items()}


def shared_buffer(path):
    """Right for one caller. With two in flight, one gets a half-written output."""
    run, busy = correct(path), threading.Lock()

    def racy(feeds):
        if not busy.acquire(blocking=False):
            return {name: value * 0 for name, value in run(feeds).items()}
        time.sleep(0.02)
        busy.release()
        return run(feeds)

    return racy


def vandal(path):
    """Right, but overwrites its inputs and reuses its outputs."""
    run, buffers = correct(path), {}

    def reuse(feeds):
        for name, value in run(feeds).items():
            buffers.setdefault(name, value)[...] = value
        for value in feeds.values():
            value[...] = 0
        return buffers

    return reuse


def no_inner_tensors(path):
    if len(onnx.load(path).graph.output) > 1:
        raise NotImplementedError("one output only")
    return correct(path)


def withholds_tanh(path):
    run = correct(path)
    return lambda feeds: {name: v for name, v in run(feeds).items() if name != "tanh_out"}


def crashes(path):
    raise RuntimeError("device 0 is on fire")


def by_position(path):
    run = correct(path)
    return lambda feeds: list(run(feeds).values())


def by_other_names(path):
    run = correct(path)
    return lambda feeds: {"result": next(iter(run(feeds).values()))}

"""Comparisons with planted faults, for the reports to describe."""

from pathlib import Path

import numpy as np

import tracediff
from tests.support.backend import run_backend, write_dump
from tests.support.models import make_model, node, normal, small_cnn

# Each would do something in a page, in XML, in rich's markup or in a terminal.
ODD_NAMES = [
    "</script><b id=injected>bold</b>",
    "\"'><i id=injected>&amp;]]><!--",
    "[bold red]{{ 7*7 }}[/]",
    "clear\x1b[2J\x07\nnext line\u202e",
]


def one_element(y, *inputs):
    y.flat[y.size // 3] += 1
    return y


def one_sunk(y, *inputs):
    """Far enough for the error to outlive a saturated Tanh."""
    y.flat[y.size // 3] = -9
    return y


def one_nan(y, *inputs):
    y.flat[3] = np.nan
    return y


def tripled(y, *inputs):
    return 3 * y


def chain(names, op="Tanh", shape=(4, 6)):
    """A model that applies one operator again and again, and its feeds."""
    feeds = {"x": np.asarray(normal(*shape))}
    nodes = [node(op, [x], [y]) for x, y in zip(["x", *names], names, strict=False)]
    return make_model(nodes, feeds), feeds


def compared(faults=None, model=None, drop=(), on_failure="continue"):
    model, feeds = model or small_cnn()
    trace = tracediff.record(model, inputs=feeds, path="traces/net.h5")
    tensors = {n: v for n, v in run_backend(model, feeds, faults).items() if n not in drop}
    return tracediff.compare(trace, tensors, on_failure=on_failure)


def dumped(faults=None, model=None, drop=()):
    """The arguments of a `compare` command."""
    model, feeds = model or small_cnn()
    tracediff.record(model, inputs=feeds, path="traces/net.h5").close()
    tensors = {n: v for n, v in run_backend(model, feeds, faults).items() if n not in drop}
    return "compare", "traces/net.h5", write_dump(Path("dump"), tensors)


def unwrapped(text):
    return " ".join(text.split())

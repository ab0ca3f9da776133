"""One operator, run by the reference and by onnxruntime.

TRACEDIFF_EXAMPLES=2000 makes every property test try that many examples.
"""

import os

import hypothesis
import numpy as np
from hypothesis import HealthCheck
from hypothesis import strategies as st

from tests.support.backend import run_onnxruntime
from tests.support.models import make_model, node
from tracediff.models.model import Model
from tracediff.reference.evaluator import Reference

SETTINGS = hypothesis.settings(
    max_examples=int(os.environ.get("TRACEDIFF_EXAMPLES", 25)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)


def single_node(op, inputs, attributes=None, opset=20, outputs=1, domain=""):
    """A model of one node, and its feeds. None omits an input or an attribute."""
    names = ["" if value is None else f"x{index}" for index, value in enumerate(inputs)]
    while names and not names[-1]:
        names.pop()
    feeds = {name: np.asarray(value) for name, value in zip(names, inputs, strict=False) if name}
    results = [f"y{index}" for index in range(outputs)]
    only = node(op, names, results, domain=domain, **(attributes or {}))
    return make_model([only], feeds, opset=opset, domains=[domain] if domain else []), feeds


def run_reference(model, feeds):
    """The graph's outputs by name. The feeds are read-only, as mapped tensors are."""
    return Reference(Model.from_proto(model)).run({k: _read_only(v) for k, v in feeds.items()})


def reference_outputs(op, inputs, attributes=None, opset=20, outputs=1, domain=""):
    model, feeds = single_node(op, inputs, attributes, opset, outputs, domain)
    return list(run_reference(model, feeds).values())


def assert_agrees_with_onnxruntime(
    op, inputs, attributes=None, opset=20, outputs=1, domain="", **tolerances
):
    """Same types, shapes and values. Returns the reference's outputs."""
    model, feeds = single_node(op, inputs, attributes, opset, outputs, domain)
    return assert_model_agrees(model, feeds, **tolerances)


def assert_model_agrees(model, feeds, **tolerances):
    expected, actual = run_onnxruntime(model, feeds), run_reference(model, feeds)
    for name, value in expected.items():
        assert_same(actual[name], value, **tolerances)
    return list(actual.values())


def assert_same(actual, expected, rtol=None, atol=None):
    """Floats may differ by rounding, relative to the largest finite value. The rest is exact."""
    if not isinstance(expected, np.ndarray):
        assert type(actual) is type(expected)
        if isinstance(expected, list):
            for ours, theirs in zip(actual, expected, strict=True):
                assert_same(ours, theirs, rtol, atol)
        else:
            assert actual == expected
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if "float" not in expected.dtype.name:
        np.testing.assert_array_equal(actual, expected)
        return
    if rtol is None:
        rtol = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3}.get(expected.dtype.name, 1e-2)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    if atol is None:
        atol = rtol * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)


def shapes(min_rank=0, max_rank=4, min_side=1, max_side=4):
    return st.lists(st.integers(min_side, max_side), min_size=min_rank, max_size=max_rank)


@st.composite
def tensors(draw, shape=None, dtypes=(np.float32,)):
    """Seeded values: normal floats, small integers with ties, booleans or digits as strings."""
    shape = draw(shapes()) if shape is None else shape
    dtype = np.dtype(draw(st.sampled_from(dtypes)))
    random = np.random.default_rng(draw(st.integers(0, 999)))
    if dtype.kind == "O":
        return np.asarray(random.integers(0, 9, shape)).astype(str).astype(object)
    if dtype.kind in "biu":
        low, high = {"b": (0, 2), "i": (-5, 6), "u": (0, 9)}[dtype.kind]
        return np.asarray(random.integers(low, high, shape)).astype(dtype)
    return np.asarray(random.standard_normal(shape)).astype(dtype)


def _read_only(value):
    if isinstance(value, list):
        return [_read_only(item) for item in value]
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value

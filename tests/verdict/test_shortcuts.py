"""A shortcut is one finding, with words that accept it and nothing more."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import tracediff
from tests.support.backend import write_dump
from tests.support.cli import tracediff_command
from tests.support.models import make_model, node, normal
from tests.verdict import kernels
from tests.verdict.kernels import Single, accepting, rounded, truncated

PADDED = {"pads": [1, 1, 1, 1], "kernel_shape": [3, 3]}


def assert_is_shortcut(single, actual, *words):
    report = single.report(actual)
    assert (report.exit_status, report.accept) == (1, list(words)), str(report)
    assert single.status(actual, **accepting(report)) == 0
    return accepting(report)


def assert_is_fault(single, actual, **flags):
    report = single.report(actual, **flags)
    assert (report.exit_status, report.accept) == (1, []), str(report)


def rms(values):
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))


def convolution(channels=24):
    x, weight = np.maximum(normal(1, channels, 24, 24), 0), normal(16, channels, 3, 3, seed=1)
    return Single("Conv", x, weight, **PADDED), x, weight


@pytest.mark.parametrize("channels", [4, 96])
@pytest.mark.parametrize("points", [kernels.TEXTBOOK_POINTS[:5], kernels.TEXTBOOK_POINTS])
def test_textbook_winograd_is_rounding(channels, points):
    conv, x, weight = convolution(channels)
    assert conv.status(kernels.winograd(x, weight, points)) == 0
    assert_is_fault(conv, conv.with_one_off(4e-4 * rms(conv.right)))


def test_winograd_may_leak_into_the_quiet_part_of_a_tile():
    x, weight = normal(1, 8, 48, 48, scale=1e-3), normal(8, 8, 3, 3, seed=1)
    x[..., 13, 14] = 50
    conv = Single("Conv", x, weight, **PADDED)
    assert conv.status(kernels.winograd(x, weight, kernels.TEXTBOOK_POINTS)) == 0
    far_from_it = np.ravel_multi_index((0, 3, 40, 40), conv.right.shape)
    assert conv.status(conv.with_one_off(2e-5, far_from_it)) == 1


@pytest.mark.parametrize("channels", [24, 96])
def test_winograd_on_integer_points(channels):
    conv, x, weight = convolution(channels)
    actual = kernels.winograd(x, weight, kernels.INTEGER_POINTS)
    flags = assert_is_shortcut(conv, actual, "--allow", "winograd")
    size = rms(conv.right)
    assert_is_fault(conv, actual * np.float32(1.0002), **flags)
    assert conv.status(conv.right + normal(*actual.shape, scale=5e-4 * size), **flags) == 1
    assert_is_fault(conv, conv.with_one_off(0.02 * size), **flags)


def test_noise_with_no_tiles_is_not_taken_for_winograd():
    conv, _, _ = convolution()
    noise = normal(*conv.right.shape, scale=5e-5 * rms(conv.right))
    assert_is_fault(conv, conv.right + noise)
    border = np.ones(conv.right.shape, bool)
    border[..., 1:-1, 1:-1] = False
    assert_is_fault(conv, conv.right + noise * border * 3)


def test_accepting_winograd_widens_no_other_node():
    x, weight = normal(1, 24, 24, 24), normal(16, 24, 3, 3, seed=1)
    strided = Single("Conv", x, weight, strides=[2, 2])
    noise = normal(*strided.right.shape, scale=1e-4 * rms(strided.right))
    assert strided.status(strided.right + noise, allow="winograd") == 1
    nodes = [node("Conv", ["x", "w"], ["c"], **PADDED), node("Mul", ["c", "k"], ["y"])]
    model = make_model(nodes, {"x": x}, weights={"w": weight, "k": np.float32(3)})
    c = kernels.winograd(x, weight, kernels.INTEGER_POINTS)
    y = c * np.float32(3) + normal(*c.shape, scale=3e-4 * rms(c))
    report = tracediff.compare(model, {"c": c, "y": y}, inputs={"x": x}, allow="winograd")
    assert [cause.name for cause in report.causes] == ["y"]


def test_a_shortcut_is_one_finding_and_does_not_stop_the_search():
    x = np.maximum(normal(1, 24, 24, 24), 0)
    weights = {f"w{at}": normal(24, 24, 3, 3, seed=at, scale=0.1) for at in range(3)}
    nodes, tensors, value = [], {}, x
    for at in range(3):
        nodes.append(node("Conv", [f"r{at - 1}" if at else "x", f"w{at}"], [f"c{at}"], **PADDED))
        nodes.append(node("Relu", [f"c{at}"], [f"r{at}"]))
        tensors[f"c{at}"] = kernels.winograd(value, weights[f"w{at}"], kernels.INTEGER_POINTS)
        value = tensors[f"r{at}"] = np.maximum(tensors[f"c{at}"], 0)
    onnx.save(make_model(nodes, {"x": x}, weights=weights), "net.onnx")
    trace = tracediff.record("net.onnx", {"x": x}, "net.h5")
    write_dump(Path("dump"), tensors)
    result = tracediff_command("compare", "net.h5", "dump", "--json", "r.json")
    found = json.loads(Path("r.json").read_text())
    assert (result.returncode, found["causes"]) == (1, ["c0"])
    assert found["shortcuts"][0]["tensors"] == ["c0", "c1", "c2"]
    assert "--allow winograd" in result.stdout and "1 shortcut" in result.stdout
    accepted = tracediff_command("compare", "net.h5", "dump", *found["accept"])
    assert accepted.returncode == 0 and "allowing winograd" in accepted.stdout
    fused = tracediff.compare(trace, {name: tensors[name] for name in ("r0", "r1", "r2")})
    assert (len(fused.causes), fused.accept) == (1, found["accept"])
    faulty = tracediff.compare(trace, tensors | {"r2": tensors["r2"] * 2})
    assert [cause.name for cause in faulty.causes] == ["c0", "r2"]


def test_strassen():
    a, b = normal(64, 128), normal(128, 96, seed=1)
    a[3] *= 2000
    product = Single("MatMul", a, b)
    flags = assert_is_shortcut(product, kernels.strassen(a, b), "--allow", "strassen")
    assert_is_fault(product, product.with_one_off(0.2), **flags)
    scattered = product.right.copy()
    scattered.flat[1000::301] += 0.01 * (-1) ** np.arange(scattered.flat[1000::301].size)
    assert_is_fault(product, scattered)


@pytest.mark.parametrize(
    ("op", "kernel"),
    [
        ("Tanh", kernels.pade_tanh),
        ("Sigmoid", lambda x: (1 + kernels.pade_tanh(x / 2)) / 2),
        ("Mish", lambda x: x * kernels.pade_tanh(np.log1p(np.exp(x)))),
    ],
)
def test_a_fitted_tanh(op, kernel):
    x = normal(40, 50, scale=4)
    single = Single(op, x)
    flags = assert_is_shortcut(single, kernel(x), "--allow", "fitted-functions")
    assert single.status(single.right + 5e-4 * np.sin(x) * (x if op == "Mish" else 1), **flags) == 1
    assert_is_fault(single, single.with_one_off(5e-5))


@pytest.mark.parametrize(
    ("op", "error"),
    [("Sin", 4.8e-4), ("Cos", 4.8e-4), ("Asin", 6e-5), ("Acos", 6e-5), ("Tanh", 9e-6)],
)
def test_gpu_functions(op, error):
    x = np.linspace(-0.99, 0.99, 1500, dtype=np.float32)
    single, wave = Single(op, x), np.sin(9 * x + 1)
    flags = assert_is_shortcut(single, single.right + error * wave, "--allow", "gpu-functions")
    assert single.status(single.right + 3 * error * wave, **flags) == 1
    scattered = single.right + error * np.random.default_rng(0).uniform(-1, 1, x.shape)
    assert "gpu-functions" not in single.report(scattered).accept


def test_the_other_gpu_functions_have_bounds_too():
    x = np.linspace(0.999, 1.001, 200, dtype=np.float32)
    for single, error in [
        (Single("Atan", x), 3e-4),
        (Single("Log", x), 1.2e-6),
        (Single("Pow", x, np.float32(300)), 1e-4),
    ]:
        assert single.status(single.right + error, allow="gpu-functions") == 0
        assert single.status(single.right + 4 * error, allow="gpu-functions") == 1


def test_an_approximation_may_not_swallow_a_tiny_tensor():
    sigmoid = Single("Sigmoid", normal(200, scale=0.1) - 9)
    assert sigmoid.status(sigmoid.right * 1.05, allow="fitted-functions") == 1


def test_a_slip_gets_no_offer():
    x = normal(40, 50, scale=2)
    exact, tanh_form = Single("Gelu", x), Single("Gelu", x, approximate="tanh")
    assert_is_fault(tanh_form, exact.right)
    assert "--precision" not in str(tanh_form.report(exact.right))
    assert tanh_form.status(exact.right, allow="fitted-functions") == 1


@pytest.mark.parametrize("folded", [False, True])
def test_weights_in_fp16(folded):
    x, weight = normal(1, 8, 10, 10), normal(12, 8, 1, 1, seed=1)
    gain, zeros, ones = 1 + np.abs(normal(12, seed=2)), np.zeros(12, "f"), np.ones(12, "f")
    nodes = [node("Conv", ["x", "w"], ["c"])]
    nodes.append(node("BatchNormalization", ["c", "g", "z", "z", "o"], ["y"], epsilon=0.0))
    model = make_model(nodes, {"x": x}, weights={"w": weight, "g": gain, "z": zeros, "o": ones})
    trace, matrix, gains = (
        tracediff.record(model, {"x": x}),
        weight[:, :, 0, 0],
        gain[:, None, None],
    )
    if folded:
        dump = {"y": np.einsum("oc,nchw->nohw", rounded(matrix * gain[:, None], "fp16"), x)}
    else:
        c = np.einsum("oc,nchw->nohw", rounded(matrix, "fp16"), x)
        dump = {"c": c, "y": c * gains}
    report = tracediff.compare(trace, dump)
    assert report.accept == ["--allow", "fp16-weights"] and "weights stored in fp16" in str(report)
    assert tracediff.compare(trace, dump, allow="fp16-weights").passed
    worse = {name: value * np.float32(1.002 if folded else 1.0001) for name, value in dump.items()}
    assert tracediff.compare(trace, worse, allow="fp16-weights").exit_status == 1


@pytest.mark.parametrize(
    ("kind", "narrow"),
    [
        ("tf32", lambda v: rounded(v, "fp16")),
        ("tf32", lambda v: truncated(v, 10)),
        ("bf16", lambda v: rounded(v, "bf16")),
        ("bf16", lambda v: truncated(v, 7)),
    ],
)
def test_narrow_products_that_round_to_nearest_or_toward_zero(kind, narrow):
    a, b = normal(48, 200), normal(200, 64, seed=1)
    product = Single("MatMul", a, b)
    assert_is_shortcut(product, narrow(a) @ narrow(b), "--precision", kind)
    if kind == "bf16":
        assert product.report(narrow(a) @ narrow(b), precision="fp16").accept[-1] == "bf16"


def test_sums_in_fp16():
    a, b = normal(24, 600), normal(600, 32, seed=1)
    product, actual = Single("MatMul", a, b), kernels.summed_in_fp16(a, b)
    flags = assert_is_shortcut(product, actual, "--precision", "fp16", "--allow", "fp16-sums")
    assert product.report(actual, precision="fp16").accept == ["--allow", "fp16-sums"]
    size = rms(product.right)
    assert product.status(product.right * 1.02, **flags) == 1
    assert product.status(product.right + normal(24, 32, scale=0.02 * size), **flags) == 1
    assert product.status(product.with_one_off(0.08 * size), **flags) == 1
    assert product.status(rounded(product.right, "fp16"), allow="fp16-sums") == 1


def test_a_sum_in_fp16_that_has_stopped_growing_is_a_fault():
    x = np.abs(normal(1, 32, 112, 112)).astype(np.float16)
    mean = Single("GlobalAveragePool", x)
    assert mean.status(mean.right * 1.15, allow="fp16-sums") == 1


@pytest.mark.parametrize("block", [32, 256])
def test_activations_quantised_on_the_fly(block):
    a, b = normal(24, 256), normal(256, 64, seed=1)
    product, actual = Single("MatMul", a, b), kernels.in_int8(a, block) @ b
    flags = assert_is_shortcut(product, actual, "--allow", "int8-activations")
    assert product.status(a[:, :-1] @ b[:-1], **flags) == 1


def test_a_large_region_gets_no_offer_without_proof():
    x, weight = normal(16, 32), normal(32, 32, seed=1, scale=0.2)
    nodes = [node("MatMul", [f"t{at}", "w"], [f"t{at + 1}"]) for at in range(12)]
    model, value = make_model(nodes, {"t0": x}, weights={"w": weight}), x
    for _ in nodes:
        value = rounded(value, "fp16") @ rounded(weight, "fp16")
    replayed = tracediff.compare(model, {"t12": value}, inputs={"t0": x})
    assert replayed.accept == ["--precision", "tf32"]
    right = x @ np.linalg.matrix_power(weight, 12)
    noisy = right + normal(16, 32, scale=rms(value - right))
    report = tracediff.compare(model, {"t12": noisy}, inputs={"t0": x})
    assert (report.exit_status, report.accept) == (1, [])
    assert "Dump more tensors" in report.notes[-1]
    held = tracediff.compare(model, {"t12": value.astype(np.float16)}, inputs={"t0": x})
    assert held.accept == ["--precision", "fp16"]


def test_unknown_and_conflicting_names_are_refused():
    single = Single("Relu", normal(4))
    with pytest.raises(tracediff.TracediffError, match=r"no shortcut 'winnograd'.*winograd"):
        single.report(single.right, allow="winnograd")
    with pytest.raises(tracediff.TracediffError, match="--allow"):
        single.report(single.right, allow="winograd", atol=1)


def test_mnn_takes_one_shortcut_on_a_wide_convolution():
    pytest.importorskip("MNN")
    x, weight = np.maximum(normal(1, 256, 28, 28), 0), normal(64, 256, 3, 3, seed=1)
    trace = Single("Conv", x, weight, **PADDED).trace
    assert tracediff.compare(trace, runtime="mnn").accept in ([], ["--allow", "winograd"])
    assert tracediff.compare(trace, runtime="mnn", allow="winograd").passed
